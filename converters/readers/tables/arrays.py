"""Turns a table of named arrays into episodes, which are read a piece at a time."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers import alignment
from converters.readers.tables import axes, borders, packed, roles
from converters.readers.tables.table import Table, plain, step_bytes
from pipeline.base import limits
from pipeline.base.errors import UsageError, some
from pipeline.store.toolkit import Field

_EPISODE_NAME = re.compile(r"(?i)(?:^|/)((?:demo|episode|traj|trajectory|rollout)[_-]?[0-9]+)(?=/|$)")


def entries(table: Table, options: Options, findings: Findings) -> Iterator[Entry]:
    limits.check("The number of fields", len(table.arrays), limits.FIELDS)
    wanted = {name: array for name, array in table.arrays.items() if options.reads(name) or borders.is_start_flag(name)}
    table = replace(table, arrays=wanted)
    _refuse_episodes_as_fields(table, options)
    for clip in axes.clips(table, options) if options.has_episode_axis else [table]:
        yield from _entries(packed.unpacked(clip, options, findings), options, findings)


def _entries(table: Table, options: Options, findings: Findings) -> Iterator[Entry]:
    length, timed, listed, left_out, edges = roles.assign(table, options, findings)
    whole = {name: array for name, array in table.arrays.items() if name not in (*timed, *listed, *left_out)}
    _check_sizes(timed | listed, skipped_axes=1)
    _check_sizes(whole, skipped_axes=0)
    shared = table.metadata | {name: plain(array[()]) for name, array in whole.items()}
    at_once = max(1, PIECE_BYTES // max(sum(map(step_bytes, timed.values())), 1))
    rates = {array.fps for array in timed.values() if isinstance(array, packed.Video)}
    fps = rates.pop() if len(rates) == 1 else None

    def pieces(number: int, begin: int, end: int) -> Iterator[Episode]:
        metadata = shared | {name: plain(array[number : number + 1])[0] for name, array in listed.items()}
        for at in range(begin, max(end, begin + 1), at_once):
            stop = min(at + at_once, end)
            steps = {
                name: _as_declared(_read(array, at, stop), options.declared(name)) for name, array in timed.items()
            }
            yield Episode(steps, metadata, fps=fps)

    edges = edges or [0, *(cut for cut in borders.from_flags(table, timed, options, findings) if cut < length), length]
    for number, (begin, end) in enumerate(itertools.pairwise(edges)):
        place = f"{table.where}, steps {begin} to {end}" if len(edges) > 2 else table.where
        yield Entry(place, functools.partial(pieces, number, begin, end), end - begin, table.file)


def _read(array: Any, begin: int, end: int) -> Any:
    """Steps past the array's end, which --align asks for, are filled up."""
    if end <= array.shape[0]:
        return plain(array[begin:end])
    first = max(0, min(begin, array.shape[0] - 1))
    return alignment.fitted(plain(array[first : array.shape[0]]), end - first)[begin - first :]


def _check_sizes(arrays: Mapping[str, Any], skipped_axes: int) -> None:
    for name, array in arrays.items():
        size = math.prod(array.shape[skipped_axes:]) * array.dtype.itemsize
        limits.check(f"The size in bytes of one value of {name!r}", size, limits.VALUE_BYTES)


def _as_declared(values: Any, field: Field | None) -> Any:
    """--field may give grey frames their channel axis."""
    return values[..., None] if field and field.shape == (*getattr(values, "shape", ())[1:], 1) else values


def _refuse_episodes_as_fields(table: Table, options: Options) -> None:
    numbered = {match[1] for match in map(_EPISODE_NAME.search, table.arrays) if match}
    if len(numbered) > 1 and not options.episode_per_file:
        raise UsageError(
            f"{table.where}: {some(sorted(numbered), 3)} would become fields of one episode. Save an episode per file "
            "or per HDF5 group (see --group). If they are fields, say so by --episode-per-file."
        )
