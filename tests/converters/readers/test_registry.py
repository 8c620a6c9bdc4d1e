import numpy as np
import pytest

import converters
import pipeline
from converters.model.declaration import declared_in
from converters.model.options import Options
from converters.readers.registry import FORMATS


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_accepts_only_options_that_exist(format):
    assert set(format.accepts) <= declared_in(Options).keys()


@pytest.mark.parametrize(("option", "value"), [("group_cameras", True), ("by_position", "x")])
def test_an_option_of_another_format_is_refused(tmp_path, option, value):
    np.savez(tmp_path / "a.npz", x=np.arange(3))
    with pytest.raises(pipeline.UsageError, match=f"--{option.replace('_', '-')} does not apply to NumPy files"):
        converters.convert(tmp_path / "a.npz", tmp_path / "out", **{option: value})
