"""Named arrays that lie together in a file, and the ways of reading them a piece at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES
from pipeline.base import limits
from pipeline.base.types import Array
from pipeline.store.toolkit import sniff_image


@dataclass
class Table:
    """The arrays need a shape, a dtype and slicing along the first two axes; `[()]` reads one whole."""

    where: str
    file: str
    arrays: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    is_episode: bool = False  # whether the format says so, and flags in it are therefore no borders
    has_siblings: bool = False  # whether other files lie beside it, so that each could be a step


class Member:
    """One field of a structured array."""

    def __init__(self, stored: Any, name: str) -> None:
        self._stored, self._name = stored, name
        self.step_bytes = step_bytes(stored)  # the other fields are read with it
        self.shape, self.dtype = (*stored.shape, *stored.dtype[name].shape), stored.dtype[name].base

    def __getitem__(self, steps: Any) -> Any:
        return self._stored[steps][self._name]


def stacked_slice(array: Any, index: Any, load: Callable[[slice], list[Array]]) -> Array:
    """`array[index]`, for an array whose steps `load` gives one by one."""
    steps, *rest = index if isinstance(index, tuple) and index else (index or slice(None),)
    values = load(steps)
    stacked = np.stack(values) if values else np.zeros((0, *array.shape[1:]), array.dtype)
    return stacked[:, *rest]


def members(name: str, array: Any) -> dict[str, Any]:
    """The array by its name, or the fields of a structured one by theirs."""
    if not array.dtype.names:
        return {name: array}
    return {f"{name}/{part}".removeprefix("/"): Member(array, part) for part in array.dtype.names}


def step_bytes(array: Any) -> int:
    if own := getattr(array, "step_bytes", 0):
        return int(own)
    if array.dtype == object:  # an item may be a whole image file
        return int(math.prod(array.shape[1:])) << 16
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def column(name: str, array: Any) -> Array:
    """A whole narrow array. Read in pieces, since it may be one field of a far wider structured one."""
    size = math.prod(array.shape) * array.dtype.itemsize
    limits.check(f"The size in bytes of {name!r}, which must be read whole,", size, limits.VALUE_BYTES)
    return np.concatenate(list(_pieces(array)))


def _pieces(array: Any) -> Iterator[Array]:
    at_once = max(1, PIECE_BYTES // max(step_bytes(array), 1))
    for at in range(0, max(array.shape[0], 1), at_once):
        yield np.array(array[at : at + at_once])


def plain(value: Any) -> Any:
    """Byte strings are image files, text if they are UTF-8, or else opaque bytes."""
    if not isinstance(value, np.ndarray | np.generic | str | bytes):
        return value
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind not in "OS":
        return value
    items = [item.tobytes() if _is_file(item) else item for item in array.ravel().tolist()]
    if not all(isinstance(item, bytes) for item in items):
        return value
    if not any(map(sniff_image, items)):
        with contextlib.suppress(UnicodeDecodeError):
            items = [item.decode() for item in items]
    return np.array(items, object).reshape(array.shape)[()]


def _is_file(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == np.uint8 and bool(sniff_image(item.data))
