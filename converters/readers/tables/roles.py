"""Tells which of a table's arrays follow the steps, and asks about those that do not."""

import math
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers import alignment, timeline, wording
from converters.readers.tables import axes, borders
from converters.readers.tables.table import Table
from converters.readers.timeline import Column
from pipeline.base import limits
from pipeline.base.errors import DataError, some

_BULK_VALUES = 1 << 12  # more than is worth repeating in every episode of a file


class Roles(NamedTuple):
    """Any array that is not named here is one value, which all episodes of the table share."""

    length: int
    timed: dict[str, Any]
    listed: dict[str, Any]  # with an entry per episode
    left_out: list[str]
    edges: list[int] | None  # from --episode-ends


def assign(table: Table, options: Options, findings: Findings) -> Roles:
    columns = _columns(table, options)
    length = _length(table, columns, options)
    limits.check("The number of steps", length, limits.STEPS)
    empty = _empty(table, columns, findings) if length > 1 else []
    slack = 1 if options.align else 0
    lengths = {name: own.shape[0] for name, own in columns.items() if abs(own.shape[0] - length) <= slack}
    edges = _edges(table, options, length)
    rest = [name for name in columns if name not in lengths and name not in empty]
    listed = {name: table.arrays[name] for name in rest if edges and columns[name].shape[0] == len(edges) - 1}
    if odd := [name for name in rest if name not in listed]:
        raise _disagreement(table, columns, odd, length, options)
    if not (options.axes or options.cut or edges):
        axes.check_first_is_time(table, {name: columns[name] for name in lengths}, findings)
    length = alignment.common_length(lengths, options.align, findings, table.file)
    left_out = [*empty, options.episode_ends] if options.episode_ends else empty
    return Roles(length, {name: table.arrays[name] for name in lengths}, listed, left_out, _fitted(edges, length))


def _empty(table: Table, columns: Mapping[str, Column], findings: Findings) -> list[str]:
    if empty := [name for name, own in columns.items() if not own.shape[0]]:
        findings.add(f"{some(map(repr, empty))} is empty, and is left out", table.file, is_loss=False)
    return empty


def _fitted(edges: list[int] | None, length: int) -> list[int] | None:
    """`--align` may have moved the end by a step."""
    return edges and [*(min(edge, length) for edge in edges[:-1]), length]


def _columns(table: Table, options: Options) -> dict[str, Column]:
    columns = {
        name: Column.of(array)
        for name, array in table.arrays.items()
        if array.shape and not options.is_per_episode(name) and name != options.episode_ends
    }
    if not columns:
        advice = " Pass --axes none if each file is one step." if table.has_siblings and not options.axes else ""
        raise DataError(
            f"it holds no array with a time axis, only {some(map(repr, table.arrays)) or 'nothing'}.{advice}"
        )
    return columns


def _length(table: Table, columns: Mapping[str, Column], options: Options) -> int:
    """That of the key which the user named, or the one that the arrays agree on."""
    key = options.steps_from or next((name for name in options.cut_keys if name in columns), None)
    if key is None:
        return timeline.ranked_lengths(columns)[0]
    if key in columns:
        return columns[key].shape[0]
    is_scalar = key in table.arrays and not table.arrays[key].shape
    count = table.arrays[key][()] if is_scalar else table.metadata.get(key)
    if not isinstance(count, int | np.integer) or all(own.shape[0] != count for own in columns.values()):
        raise DataError(f"{key!r} in --steps-from is neither an array of steps nor the length of one.")
    return int(count)


def _edges(table: Table, options: Options, length: int) -> list[int] | None:
    if not (name := options.episode_ends):
        return None
    if name not in table.arrays:
        raise DataError(f"it has no array {name!r} to cut episodes by.")
    return borders.from_offsets(name, table.arrays[name], length)


def _disagreement(
    table: Table, columns: Mapping[str, Column], odd: list[str], length: int, options: Options
) -> DataError:
    witness = next(name for name, own in columns.items() if own.shape[0] == length)
    seen = f"{odd[0]!r} has {columns[odd[0]].shape[0]:,} entries, but {witness!r} has {length:,} steps."
    advice = _structural_advice(table, columns, odd, length, options) + _advice_for_side_arrays(columns, odd, options)
    return DataError(" ".join([seen, *advice]))


def _structural_advice(
    table: Table, columns: Mapping[str, Column], odd: list[str], length: int, options: Options
) -> list[str]:
    """The flags under which the odd arrays are part of the steps, or say where episodes end."""
    advice = []
    if table.has_siblings and not options.axes and _looks_like_one_step(columns):
        advice.append("Pass --axes none if each file is one step.")
    if not options.has_boundary:
        offsets = [name for name in odd if borders.are_offsets(name, table.arrays[name], length)]
        advice += [f"Pass --episode-ends {shlex.quote(name)} to cut episodes there." for name in offsets[:1]]
    near = [name for name in odd if abs(columns[name].shape[0] - length) == 1]
    if not options.align and any(_may_follow_steps(name, columns[name]) for name in near):
        advice.append(wording.ALIGN_ADVICE)
    return advice


def _may_follow_steps(name: str, column: Column) -> bool:
    return len(column.shape) > 1 or column.holds_frames or column.shape[0] > 8 or timeline.is_named_like_steps(name)


def _looks_like_one_step(columns: Mapping[str, Column]) -> bool:
    if any(own.holds_frames and len(own.shape) != 3 for own in columns.values()):
        return False
    of_steps = [own.shape[0] for name, own in columns.items() if timeline.is_named_like_steps(name)]
    are_vectors = all(len(own.shape) == 1 for own in columns.values())
    disagree = bool(of_steps) and max(of_steps) - min(of_steps) > 1
    has_picture = any(own.is_one_picture for own in columns.values())
    has_table = any(len(own.shape) == 2 and own.shape[0] in of_steps for own in columns.values())
    return (has_picture and (disagree or not has_table)) or (are_vectors and disagree)


def _advice_for_side_arrays(columns: Mapping[str, Column], odd: list[str], options: Options) -> list[str]:
    usual = [name for name in columns if name not in odd]
    keep = f"{wording.flags_for('--per-episode', odd, usual)} to keep each whole as one value"
    drop = f"{wording.flags_for('--drop', odd, usual)} to leave that out"
    is_cut = options.has_boundary or any(map(borders.is_end_flag, usual))
    is_bulk = sum(math.prod(columns[name].shape) for name in odd) > _BULK_VALUES
    advice = [
        f"Pass {drop}, or {keep}."
        if is_cut and is_bulk and not options.episode_per_file
        else f"Pass {keep}, or {drop}."
    ]
    is_settled = options.steps_from or options.cut or any(map(timeline.is_named_like_steps, usual))
    if not is_settled and len({columns[name].shape[0] for name in odd}) == 1:
        advice.append(f"Pass {wording.flags_for('--per-episode', usual, odd)} if the others hold the steps.")
    return advice
