"""Checks the values of options, as flags and keywords give them, and turns them into plain JSON values."""

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle

from converters.model.declaration import Flag
from converters.model.episode import Reader
from pipeline.base import arguments
from pipeline.base.errors import UsageError, unknown
from pipeline.store.toolkit import PNG, Field

ALL_IMAGES = ""  # in place of a field's name
LINKED_ROOT = Flag("DIR", "Where the inputs of a linked dataset are now, if they have moved.", list)
READER = Flag("MODULE:FUNCTION", "Your function from a path to its episodes, for any other layout.")


def field_type(spec: str) -> Field:
    dtype, _, shape = spec.partition(":")
    sides = shape.lower().replace(",", "x").split("x") if shape else []
    if not all(side == "?" or side.isdecimal() for side in sides):
        raise UsageError(f"{spec!r} is no field type. Write DTYPE or DTYPE:SHAPE, as in uint8:64x64x3; ? may vary.")
    return Field(dtype, [None if side == "?" else int(side) for side in sides])


def _frame_size(size: Any) -> list[int]:
    if isinstance(size, str):
        sides = size.lower().split("x")
        if len(sides) != 2 or not all(side.isdecimal() for side in sides):
            raise UsageError(f"{size!r} is no frame size. Write HEIGHTxWIDTH, as in 64x64.")
        size = [int(side) for side in sides]
    height, width = arguments.frame_size("--resize", size)
    Field("uint8", (height, width, 1), codec=PNG.name)  # holds it to the pixel limit
    return [height, width]


class Declared(str):
    """A type that was given as a `Field`, whose other settings `Options` moves to where they belong."""

    field: Field


class OfResult(str):
    """A type in a conversion with a transform, whose field the input need not have."""


def field_types(fields: Mapping[str, str | Field] | None) -> dict[str, str]:
    def text(spec: str | Field) -> str:
        return _declared(spec) if isinstance(spec, Field) else spec if isinstance(spec, OfResult) else str(spec)

    return {name: text(spec) for name, spec in (fields or {}).items()}


def _declared(field: Field) -> Declared:
    spec = Declared(field.type_name)
    spec.field = field
    return spec


def by_name(setting: Any) -> dict[str, Any]:
    """A setting is a dict by field name, or one value for all images."""
    if setting is None:
        return {}
    return dict(setting) if isinstance(setting, Mapping) else {ALL_IMAGES: setting}


def frame_sizes(setting: Any) -> dict[str, list[int]]:
    return {name: _frame_size(size) for name, size in by_name(setting).items()}


def one_of(flag: str, given: str | Iterable[str] | None, known: Iterable[str]) -> str | None:
    if given is None:
        return None
    text = ",".join(arguments.names(given))
    arguments.choice(flag, text, tuple(known))
    return text


def names(given: str | Iterable[str]) -> list[str]:
    return list(arguments.names(given))


def pairs(flag: str, optional_name: bool = False) -> Callable[[list[str]], dict[str, str]]:
    """The parser of a flag that is repeated with NAME=VALUE."""

    def parse(texts: list[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        for text in texts:
            name, _, value = text.rpartition("=")
            if not value or not (name or optional_name):
                raise UsageError(f"{flag} takes NAME=VALUE, but is {text!r}. See `episodes convert --help`.")
            if found.setdefault(name, value) != value:
                raise UsageError(f"{flag} is given twice for {name or 'all images'}, with different values.")
        return found

    return parse


def shard_size(text: str) -> int:
    if (size := arguments.bytes_in(text)) is None:
        raise UsageError(f"--shard-size takes a size such as 64MiB, but is {text!r}.")
    return size


def reader(given: Reader | str | None) -> Reader | None:
    found = _imported(given) if isinstance(given, str) else given
    if found is not None and not callable(found):
        raise UsageError(f"A reader is a function from a path to its episodes, but {given!r} is no function.")
    return found


def _imported(text: str) -> Any:
    """MODULE:FUNCTION, or FILE.py:FUNCTION. As with `python -m`, a module may lie in the current folder."""
    module, _, name = text.rpartition(":")
    if not module or not name:
        raise UsageError(f"--reader takes MODULE:FUNCTION, as in my_data:read, but is {text!r}.")
    is_file = module.endswith(".py") and os.path.isfile(module)
    folder = os.path.dirname(os.path.abspath(module)) if is_file else os.getcwd()
    sys.path += [folder] * (folder not in sys.path)
    try:
        loaded = importlib.import_module(os.path.basename(module)[:-3] if is_file else module)
    except (ModuleNotFoundError, TypeError) as error:
        raise UsageError(f"--reader {text} cannot be imported ({error}). Run the command in its folder.") from error
    if os.path.dirname(loaded.__file__ or "") == folder:  # Beam's workers do not have it
        cloudpickle.register_pickle_by_value(loaded)
    if not hasattr(loaded, name):
        raise unknown(f"function in {module}", name, [key for key, own in vars(loaded).items() if callable(own)])
    return getattr(loaded, name)


def task(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match:
        raise UsageError(f"--task takes I/N, as in 0/8, but is {text!r}.")
    return int(match[1]), int(match[2])
