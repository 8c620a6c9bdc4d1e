"""Named arrays that lie together in a file, and the ways of reading them a piece at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES
from converters.model.findings import Finding
from converters.model.format import Description
from converters.model.refusals import BadInput, Fix
from converters.model.text import as_text
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import sniff_image


@dataclass(frozen=True)
class Table:
    """One episode or several.

    Args:
        size: The bytes of input that it stands for.
        arrays: They have a shape, a dtype and slices along the first two axes. `[()]` reads one whole.
        context: Values from around the episode, which are no part of its id.
        is_episode: Whether the file says so, and flags in it are therefore no borders.
        is_from_list: Whether it is an item of a list, which was the axis of episodes.
        gaps: By step, what is missing before it.
    """

    where: str
    size: int
    arrays: Mapping[str, Any]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    is_episode: bool = False
    is_from_list: bool = False
    is_compressed: bool = False
    gaps: Mapping[int, str] = field(default_factory=dict)

    def noting(self, *findings: Finding, **changes: Any) -> "Table":
        return replace(self, findings=(*self.findings, *findings), **changes)


@dataclass(frozen=True, kw_only=True)
class TableDescription(Description):
    """What a sample of tables shows, and no single one does.

    Args:
        initial_state: The arrays that hold it, and so are one value whatever their length.
        no_steps: What an episode holds that was aborted before its first step.
        lengths_vary: Whether the tables' first axes differ more than those of shards do.
    """

    initial_state: frozenset[str] = frozenset()
    no_steps: Mapping[str, Array] = field(default_factory=dict)
    lengths_vary: bool = False


@dataclass(frozen=True)
class Unreadable:
    """Stands for an array that cannot be read, which matters only if it is not dropped. `problem` follows its name."""

    problem: str
    shape = ()
    dtype = np.dtype(object)

    def __getitem__(self, steps: Any) -> Any:
        raise DataError(self.problem)

    def refusal(self, name: str) -> BadInput:
        return BadInput(f"{name!r} {self.problem}", fixes=[Fix("to do without", drop=[name])])


@dataclass(frozen=True)
class DerivedArray:
    """An array that `read` makes of others, given a slice of its steps."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Any], Any]
    step_bytes: int = 0  # that reading a step takes, if its shape does not tell
    holds_frames: bool = False
    fps: float | None = None

    def __getitem__(self, index: Any) -> Any:
        if not self.shape:
            return self.read(())
        steps, *rest = index if isinstance(index, tuple) and index else (index or slice(None),)
        values = self.read(slice(*steps.indices(self.shape[0])[:2]))
        return values[:, *rest] if rest else values


@dataclass(frozen=True)
class Items(DerivedArray):
    """A list of arrays. They are stacked a piece at a time, since a pickle can hold one array at every step."""

    items: Sequence[Array] = ()
    is_ragged: bool = False

    @classmethod
    def of(cls, items: list[Array]) -> "Items":
        if len({item.shape for item in items}) > 1:
            return cls((len(items),), np.dtype(object), items.__getitem__, items=items, is_ragged=True)
        shape, dtype = items[0].shape, np.result_type(*{item.dtype for item in items})
        return cls(
            (len(items), *shape), dtype, lambda at: stacked(items[at], shape).astype(dtype, copy=False), items=items
        )


class BlockReader:
    """Reads on to a multiple of `block` rows. Short episodes ask for few, and a structured array's fields for the same.

    Else HDF5 would decompress a chunk for each, and a zip would be inflated from its start for each step back.
    """

    def __init__(self, read: Callable[[slice], Any], length: int, block: int) -> None:
        self._read, self._length, self._block = read, length, block
        self._start, self._held = 0, np.zeros(0)

    def __getitem__(self, steps: slice) -> Any:
        begin, end, _ = steps.indices(self._length)
        start, held = self._start, self._held
        if not start <= begin < end <= start + len(held):
            kept = held[begin - start :] if start <= begin < end else held[:0]
            more = self._read(slice(begin + len(kept), min(-(-end // self._block) * self._block, self._length)))
            start, held = begin, np.concatenate([kept, more]) if len(kept) else more
        is_spent = end == start + len(held) and not held.dtype.names
        self._start, self._held = (0, np.zeros(0)) if is_spent else (start, held)
        return held[begin - start : end - start]


def stacked(steps: list[Array], shape: tuple[int, ...]) -> Array:
    return np.stack(steps) if steps else np.zeros((0, *shape))


def members(name: str, array: Any) -> dict[str, Any]:
    """The array by its name, or the fields of a structured one by theirs."""
    if not array.dtype.names:
        return {name or default_name(array): array}
    return {f"{name}/{part}".removeprefix("/"): _member(array, part) for part in array.dtype.names}


def _member(array: Any, name: str) -> DerivedArray:
    own = array.dtype[name]

    def read(steps: Any) -> Any:
        return array[steps][name] if array.shape else array[()][name][steps]

    return DerivedArray((*array.shape, *own.shape), own.base, read, step_bytes(array))


def default_name(array: Any) -> str:
    return "video" if array.dtype == np.uint8 and len(array.shape) > 2 else "data"


def step_bytes(array: Any) -> int:
    if own := getattr(array, "step_bytes", 0):
        return int(own)
    if array.dtype == object:  # an item may be a whole image file
        return int(math.prod(array.shape[1:])) << 16
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def steps_at_once(*arrays: Any) -> int:
    return max(1, PIECE_BYTES // max(sum(map(step_bytes, arrays)), 1))


def check_size(name: str, array: Any, skipped_axes: int = 0) -> None:
    size = math.prod(array.shape[skipped_axes:]) * array.dtype.itemsize
    limits.check(f"The size in bytes of what must be read at once of {name!r}", size, limits.VALUE_BYTES)


def column(name: str, array: Any) -> Array:
    """A whole narrow array. Read in pieces, since it may be one field of a far wider structured one."""
    check_size(name, array)
    at_once = steps_at_once(array)
    return np.concatenate([np.array(array[at : at + at_once]) for at in range(0, max(array.shape[0], 1), at_once)])


def plain(value: Any, keeps_bytes: bool = False) -> Any:
    """Byte strings are image files, text if they are UTF-8, or else opaque bytes."""
    if not isinstance(value, np.ndarray | np.generic | str | bytes):
        return value
    array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    if array.dtype.kind not in "OS":
        return value
    items = array.ravel().tolist()
    if any(map(_is_file, items)):
        items = [item.tobytes() if isinstance(item, np.ndarray) else item for item in items]
    if not all(isinstance(item, bytes) for item in items):
        return value
    if not keeps_bytes and not any(map(sniff_image, items)) and None not in (texts := list(map(as_text, items))):
        items = texts
    return np.array(items, object).reshape(array.shape)[()]


def _is_file(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == np.uint8 and bool(sniff_image(item.data))
