"""Turns unpickled dicts and lists into named arrays."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from converters.readers.tables.table import stacked_slice
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array


class _Steps:
    """One value per step. They are stacked a piece at a time, since a pickle can hold one array at every step."""

    def __init__(self, name: str, values: list[Any]) -> None:
        self._values = [_array(name, value) for value in values]
        shapes, dtypes = {value.shape for value in self._values}, {value.dtype for value in self._values}
        self._is_regular = len(shapes) == 1
        self.shape = (len(values), *(shapes.pop() if self._is_regular else ()))
        self.dtype = np.result_type(*dtypes) if self._is_regular else np.dtype(object)

    def __getitem__(self, index: Any) -> Any:
        if not self._is_regular:
            return self._values[index or slice(None)]
        return stacked_slice(self, index, self._values.__getitem__).astype(self.dtype, copy=False)


def of(value: Any, is_wanted: Callable[[str], bool]) -> tuple[dict[str, Any], list[str]]:
    """The arrays by their names, which are joined with "/", and the names that hold nothing but None."""
    if not isinstance(value, dict) and not _are_dicts(value):
        raise DataError(f"it holds a pickled {type(value).__name__}, not a list of step dicts or a dict of arrays.")
    arrays: dict[str, Any] = {}
    blank = []
    for name, item in _leaves(value, ""):
        name = name.removeprefix("steps/")
        if name in arrays:
            raise DataError(f"two of its values would be named {name!r}.")
        if item is None or (isinstance(item, list) and item and all(own is None for own in item)):
            blank.append(name)
        elif not is_wanted(name):
            arrays[name] = np.zeros(0)  # only its name is needed
        else:
            arrays[name] = _Steps(name, item) if isinstance(item, list) and item else _array(name, item)
    return arrays, blank


def _leaves(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if _are_dicts(value):
        keys = dict.fromkeys(key for step in value for key in step)
        limits.check("The number of fields", len(keys), limits.FIELDS)
        value = {key: [step.get(key) for step in value] for key in keys}
    if not isinstance(value, dict):
        yield prefix.removesuffix("/"), value
        return
    for key, item in value.items():
        yield from _leaves(item, f"{prefix}{key}/")


def _are_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _array(name: str, value: Any) -> Array:
    advice = f"Pass --drop {shlex.quote(name)} to do without."
    if value is None or isinstance(value, dict):
        raise DataError(f"some steps lack {name!r}, which others have. {advice}")
    limits.check(f"The size in bytes of one value of {name!r}", _size(value), limits.VALUE_BYTES)
    try:
        array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    except (ValueError, OverflowError) as error:
        raise DataError(f"{name!r} holds a value that is no array. {advice}") from error
    if array.dtype.kind == "S" and isinstance(value, list):  # NumPy's own strings drop the zeros at their end
        return np.array(value, object)
    return array.astype(object) if array.dtype.kind == "U" else array


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else getattr(value, "nbytes", 8)


def are_episodes(value: Any) -> bool:
    """Whether a list's dicts look like whole episodes: in each, a table and a list or more have one length."""
    if not _are_dicts(value):
        return False
    if all(_are_dicts(item.get("steps")) for item in value):
        return True
    return all(map(_has_time_axis, value[:8]))


def _has_time_axis(item: dict[Any, Any]) -> bool:
    shapes = [own.shape for _, own in _leaves(item, "") if isinstance(own, np.ndarray) and own.ndim]
    lengths = [shape[0] for shape in shapes]
    is_one_length = len(shapes) > 1 and max(lengths) - min(lengths) <= 1
    return is_one_length and any(len(shape) in (2, 4) for shape in shapes) and any(len(s) < 3 for s in shapes)
