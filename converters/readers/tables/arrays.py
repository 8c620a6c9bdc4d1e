"""What NumPy and HDF5 files share: named arrays with time first, which are read a piece at a time."""

import contextlib
import functools
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.options import BOUNDARIES, Options
from converters.readers.base import Reader
from converters.readers.cuts import Cut
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError, some
from pipeline.store.toolkit import Field, sniff_image

OPTIONS = (*BOUNDARIES, "per_episode", "steps_from")  # those that `entries` obeys
_START_FLAGS = ("is_first", "episode_starts")
_END_FLAG = re.compile(
    r"(.*/)?(is_last|is_terminal|terminals?|terminated|terminations|truncated|truncations|timeouts|dones?)"
)
_EPISODE_NAME = re.compile(r"(?i)(?:^|/)((?:demo|episode|traj|trajectory|rollout)[_-]?[0-9]+)(?=/|$)")


def entries(where: str, arrays: Mapping[str, Any], metadata: Mapping[str, Any], options: Options) -> Iterator[Entry]:
    """`arrays` need a shape, a dtype and slicing along the first axis; `[()]` reads one whole."""
    limits.check("The number of fields", len(arrays), limits.FIELDS)
    arrays = {name: array for name, array in arrays.items() if options.reads(name) or _is_start_flag(name)}
    _refuse_episodes_as_fields(where, arrays, options)
    timed = _with_time_axis(arrays, options)
    length = _length(timed, options.steps_from)
    _check_sizes(arrays, timed)
    metadata = {**metadata, **{name: plain(array[()]) for name, array in arrays.items() if name not in timed}}
    at_once = max(1, PIECE_BYTES // max(sum(map(_step_bytes, timed.values())), 1))

    def pieces(begin: int, end: int) -> Iterator[Episode]:
        for at in range(begin, max(end, begin + 1), at_once):
            steps = {name: plain(array[at : min(at + at_once, end)]) for name, array in timed.items()}
            yield Episode(
                {name: _as_declared(values, options.declared(name)) for name, values in steps.items()}, metadata
            )

    edges = [0, *_cuts(where, timed, options), length]
    for begin, end in itertools.pairwise(edges):
        place = f"{where}, steps {begin} to {end}" if len(edges) > 2 else where
        yield Entry(place, functools.partial(pieces, begin, end), end - begin)


def _with_time_axis(arrays: Mapping[str, Any], options: Options) -> dict[str, Any]:
    timed = {name: array for name, array in arrays.items() if array.shape and not options.is_per_episode(name)}
    if not timed:
        raise DataError(f"it holds no array with a time axis, only {some(map(repr, arrays)) or 'nothing'}.")
    return timed


def _length(timed: Mapping[str, Any], steps_from: str | None) -> int:
    """The length of the array that the user named, or else of the largest. All others must have it too."""
    lengths: dict[str, int] = {name: array.shape[0] for name, array in timed.items()}
    largest = max(timed, key=lambda name: math.prod(timed[name].shape))
    length = lengths.get(steps_from or "", lengths[largest])
    if odd := [name for name in timed if lengths[name] != length]:
        flags = " ".join(f"--per-episode {shlex.quote(name)}" for name in odd)
        usual = next(name for name in timed if name not in odd)
        raise DataError(
            f"{odd[0]!r} has {lengths[odd[0]]:,} entries, but {usual!r} has {length:,} steps. Pass {flags} to keep it "
            "whole as one value, or use --drop or --steps-from."
        )
    return length


def _check_sizes(arrays: Mapping[str, Any], timed: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        shape = array.shape[1:] if name in timed else array.shape
        size = math.prod(shape) * array.dtype.itemsize
        limits.check(f"The size in bytes of one value of {name!r}", size, limits.VALUE_BYTES)


def _step_bytes(array: Any) -> int:
    if array.dtype == object:  # an item may be a whole image file
        return 1 << 16
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def _as_declared(values: Any, field: Field | None) -> Any:
    """--field may give grey frames their channel axis."""
    return values[..., None] if field and field.shape == (*values.shape[1:], 1) else values


def _is_start_flag(name: str) -> bool:
    return name.rpartition("/")[2] in _START_FLAGS


def _refuse_episodes_as_fields(where: str, arrays: Mapping[str, Any], options: Options) -> None:
    numbered = {match[1] for match in map(_EPISODE_NAME.search, arrays) if match}
    if len(numbered) > 1 and not options.episode_per_file:
        raise UsageError(
            f"{where}: {some(sorted(numbered), 3)} would become fields of one episode. Save an episode per file or per "
            "HDF5 group (see --group), or pass --episode-per-file if that is right."
        )


def _cuts(where: str, timed: Mapping[str, Any], options: Options) -> list[int]:
    """The steps at which an episode other than the first begins."""
    if not options.cut and (start := next(filter(_is_start_flag, timed), None)):
        options = replace(options, episode_start=start, episode_per_file=False)
    if not options.cut:
        if not options.episode_per_file:
            _refuse_ends_inside(where, timed)
        return []
    cut = Cut(options)
    if missing := [key for key in cut.keys if key not in timed]:
        raise DataError(f"it has no per-step {missing[0]!r} to cut episodes by.")
    marks = cut.marks({key: timed[key][:] for key in cut.keys})
    return [int(step) + 1 for step in cut.between(marks[:-1], marks[1:]).nonzero()[0]]


def _refuse_ends_inside(where: str, timed: Mapping[str, Any]) -> None:
    flags = [name for name in timed if _END_FLAG.fullmatch(name) and timed[name].dtype.kind in "biuf"]
    for name in flags:
        ends = np.asarray(timed[name][:]).reshape(-1) != 0
        if (ends[:-1] & ~ends[1:]).any():
            raise UsageError(
                f"{where}: {name!r} is set at step {ends.argmax()} of {len(ends)}, so this may be several episodes. "
                f"Pass --episode-end {','.join(flags)} to cut there, or --episode-per-file to keep it as one."
            )


def plain(value: Any) -> Any:
    """Byte strings are image files, text if they are UTF-8, or else opaque bytes."""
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


def counted(reader: Reader, size: int, found: Iterator[Entry]) -> Iterator[Entry]:
    """Shares `size` bytes of input out among the episodes, by their steps."""
    listed = list(found)
    total = sum(entry.steps or 1 for entry in listed)
    for entry in listed:
        reader.consumed += size * (entry.steps or 1) // total
        yield entry
