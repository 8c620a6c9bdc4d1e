"""Every public class, function and method explains its arguments and shows a call, and the reference lists it."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import re
import textwrap

import pytest

import converters
import pipeline
from tests.helpers import ROOT, episodes

EXPORTS = {
    **{name: getattr(pipeline, name) for name in pipeline.__all__},
    "jasmine.get_dataloader": pipeline.jasmine.get_dataloader,
    **{f"converters.{name}": getattr(converters, name) for name in converters.__all__},
}


def members(cls):
    """The public methods and properties that this package gives a class, inherited ones included."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.split(".")[0] in ("pipeline", "converters")]
    found = {name: value for base in ours for name, value in vars(base).items() if not name.startswith("_")}
    kinds = (property, functools.cached_property, classmethod, staticmethod)
    return {name: getattr(cls, name) for name, v in found.items() if inspect.isfunction(v) or isinstance(v, kinds)}


# What the package's own modules, Grain or Orbax call. Any other member without an underscore is public.
INTERNAL = {
    "Batch": "by_row declare mask_key next_key of_rows random_keys rows_first with_values",
    "BatchTransform": "planned purpose",
    "Episode": "input_steps",
    "Field": "coder from_json",
    "FieldStats": "from_json to_json",
    "FieldTransform": "followed_by named scalings_of",
    "FrameTransform": "stage_for stage_in",
    "Loader": "hand_over mp_prefetch set_slice transfer",
    "LoaderIterator": "load save",
    "Normalize": "as_scaling_table is_per_channel keeps_padding only scaled scalings_of shape_of",
    "Plan": "of_rows",
    "ReadWindows": "over",
    "ValueType": "blank dtype_name empty fits is_fixed is_numeric known_shape nbytes type_name",
    "Window": "before draws_stride pad_of span spans steps steps_at strides tile_start tiles_among valid_starts",
}
# Users get these, catch them or derive from them, so their examples need not construct one.
NOT_CONSTRUCTED = {
    *("AlternateIterator", "Anomaly", "Excerpt", "ExplainedRow", "Explanation"),
    *("Converted", "FieldStats", "IteratorStats", "LoaderIterator", "Plan", "Verdict"),
    *("BatchTransform", "DataError", "DataWarning", "UsageError"),
}


def public_members():
    """By the class that first has them: an override keeps its base's contract."""
    found = {}
    for cls in filter(inspect.isclass, EXPORTS.values()):
        for name in members(cls):
            owner = next(base for base in reversed(cls.__mro__) if name in members(base))
            if name not in INTERNAL.get(owner.__name__, "").split():
                found[f"{owner.__name__}.{name}"] = getattr(owner, name)
    return found


MEMBERS = public_members()
HAS_TORCH = importlib.util.find_spec("torch") is not None
if HAS_TORCH:
    MEMBERS["torch.Loader"] = cls = pipeline.torch.Loader
    own = sorted(members(cls).keys() - members(pipeline.Loader))
    MEMBERS |= {f"torch.Loader.{name}": getattr(cls, name) for name in own}
CALLABLES = {name: value for name, value in (EXPORTS | MEMBERS).items() if callable(value)}
REFERENCE = (ROOT / "docs" / "api.md").read_text()


def parameters(function):
    is_error = inspect.isclass(function) and issubclass(function, Exception)
    return {} if is_error else {k: v for k, v in inspect.signature(function).parameters.items() if k != "self"}


def calls_in(text):
    """The calls in those paragraphs that are Python."""
    for paragraph in text.split("\n\n"):
        with contextlib.suppress(SyntaxError):
            yield from (node for node in ast.walk(ast.parse(textwrap.dedent(paragraph))) if isinstance(node, ast.Call))


def last_name(dotted):
    return dotted.rpartition(".")[2]


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_explains_every_argument(name):
    _, _, listed = inspect.cleandoc(CALLABLES[name].__doc__ or "").partition("\nArgs:\n")
    explained = re.findall(r"^    (\w+): \S", listed, re.MULTILINE)
    assert sorted(explained) == sorted(parameters(CALLABLES[name]))


@pytest.mark.parametrize("name", CALLABLES)
def test_a_docstring_shows_a_call_that_fits_the_signature(name):
    calls = list(calls_in(inspect.cleandoc(CALLABLES[name].__doc__ or "").partition("\nArgs:\n")[0]))
    own = [call for call in calls if last_name(ast.unparse(call.func)) == last_name(name)]
    assert calls if last_name(name) in NOT_CONSTRUCTED else own
    for call in own:
        signature = inspect.Signature(parameters(CALLABLES[name]).values())
        signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


def test_every_property_has_a_docstring():
    assert [name for name in MEMBERS.keys() - CALLABLES.keys() if not MEMBERS[name].__doc__] == []


def test_what_is_called_internal_exists():
    classes = {base.__name__: base for cls in filter(inspect.isclass, EXPORTS.values()) for base in cls.__mro__}
    assert [
        name for owner, names in INTERNAL.items() for name in names.split() if name not in vars(classes[owner])
    ] == []


def test_the_reference_gives_every_signature_as_it_is():
    text = "".join(re.findall(r"^```text\n(.*?)^```", REFERENCE, re.DOTALL | re.MULTILINE))
    listed = {}
    for name, arguments in re.findall(r"^([\w.]+)\((.*(?:\n +.*)*?)\)(?:  +#.*)?$", text, re.MULTILINE):
        if HAS_TORCH or not name.startswith("torch."):
            listed[name] = ast.unparse(ast.parse(f"def _({arguments}): pass").body[0].args)
    assert listed == {
        name: plain_signature(function)
        for name, function in CALLABLES.items()
        if last_name(name) not in NOT_CONSTRUCTED
    }


def plain_signature(function):
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(function).values()]
    return str(inspect.Signature(bare))[1:-1].replace("<factory>", "{}")


def test_the_reference_names_every_other_class_and_property():
    spans = set(re.findall(r"`([\w.]+)`", re.sub(r"^```.*?^```", "", REFERENCE, flags=re.DOTALL | re.MULTILINE)))
    properties = MEMBERS.keys() - CALLABLES.keys()
    assert {last_name(name) for name in properties | NOT_CONSTRUCTED} - set(map(last_name, spans)) == set()


def test_the_manual_has_every_flag():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = set(re.findall(r"--[a-z-]+", episodes("convert", "--help").out))
    assert flags - set(re.findall(r"--[a-z-]+", manual)) == {"--help"}
