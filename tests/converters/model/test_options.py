import inspect

import pytest

import converters
from converters.model.declaration import declared_in
from converters.model.options import Options
from converters.model.request import ConvertCall
from tests.helpers import episodes


def test_a_declared_option_is_a_keyword_and_a_flag():
    parameters, usage = inspect.signature(converters.convert).parameters, episodes("convert", "--help").out
    assert list(parameters)[:2] == ["inputs", "out"]
    for keyword, option in declared_in(ConvertCall).items():
        assert (parameters[keyword].default, parameters[keyword].kind.name) == (option.default, "KEYWORD_ONLY")
        assert f"  {option.flag_name} " in usage
    assert parameters["fps"].annotation == float | None


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match=r"convert\(\) got an unexpected keyword argument 'codec'"):
        converters.convert("in", "out", codec="raw")


def test_stored_options_are_plain_and_load_unchanged():
    request = ConvertCall("in", "out", codecs="lz4", resize="4x6", keep="a", fps=2, workers=3, dry_run=True)
    stored = request.options().to_json()
    assert stored == {"codecs": {"": "lz4"}, "resize": {"": [4, 6]}, "keep": ["a"], "fps": 2.0}
    assert Options(**stored) == request.options()
