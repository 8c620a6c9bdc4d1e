"""Tells which of a table's arrays follow the steps, and asks about those that do not."""

import glob
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.model.findings import Finding
from converters.model.format import Item
from converters.model.options import Options
from converters.model.refusals import ALIGN, BadInput, Fix, Pattern, Question, per_episode_or_drop
from converters.readers import alignment, timeline
from converters.readers.tables import axes, borders
from converters.readers.tables.table import Table, TableDescription
from converters.readers.timeline import ArrayInfo
from pipeline.base import limits
from pipeline.base.errors import DataError, some

_BULK_VALUES = 1 << 12  # more than is worth repeating in every episode of a file
_INITIAL = re.compile(r"(?i)init(ial)?_")
_VECTOR = re.compile(r"(?i)(.*[/_])?(goal|target|origin|pos|position|pose|quat|xyz|low|high|mean|std)")
_LONGEST_VECTOR = 16


class Roles(NamedTuple):
    """`whole` arrays are one value, which all episodes of the table share. `listed` ones have an entry for each."""

    edges: list[int]
    timed: dict[str, Any]
    listed: dict[str, Any]
    whole: dict[str, Any]
    told: list[Item]


def surveyed(description: TableDescription, sample: Sequence[Table]) -> TableDescription:
    options = description.options
    voted = [(table, voters) for table in sample if (voters := _voters(table.arrays, options))]
    lengths = [timeline.ranked_lengths(voters)[0] for _, voters in voted]
    odd = Counter(
        name
        for (table, _), length in zip(voted, lengths, strict=True)
        for name, array in table.arrays.items()
        if array.shape and abs(array.shape[0] - length) > bool(options.align)
    )
    initial, longest = frozenset(filter(_INITIAL.match, odd)), voted[np.argmax(lengths)][0].arrays if voted else {}
    timed = {n: own for n, own in _candidates(longest, options).items() if 2 * odd[n] < len(voted) and n not in initial}
    is_open = len(set(lengths)) == 1 and not (options.axes or options.has_boundary or options.steps_from)
    if is_open and len(timed) > 1 and (vectors := [n for n, own in timed.items() if may_be_vector(n, own, options)]):
        raise Question(
            f"{vectors[0]!r} has {lengths[0]} numbers, as many as each sampled episode has steps, maybe by chance.",
            sample[0].where,
            [Fix("if it is one vector", per_episode=vectors), Fix("if it has a number per step", axes="step")],
        )
    return replace(
        description,
        outside_id=description.outside_id | initial,  # as it is under --drop or --per-episode
        initial_state=initial,
        no_steps={name: np.zeros((0, *array.shape[1:]), array.dtype) for name, array in timed.items()},
        lengths_vary=len(set(lengths[:-1])) > 1 or max(lengths, default=0) > max(lengths[:1], default=0),
    )


def may_be_vector(name: str, array: Any, options: Options) -> bool:
    """Whether a list of numbers that has one for each step or episode may well be a single position."""
    is_short = len(array.shape) == 1 and 1 < array.shape[0] <= _LONGEST_VECTOR and array.dtype.kind == "f"
    return is_short and bool(_VECTOR.fullmatch(name)) and name not in options.fields


def _candidates(arrays: Mapping[str, Any], options: Options) -> dict[str, Any]:
    keys = (options.episode_ends, options.episode_lengths)
    return {
        name: array
        for name, array in arrays.items()
        if array.shape and options.needs(name) and not options.is_per_episode(name) and name not in keys
    }


def _voters(arrays: Mapping[str, Any], options: Options) -> dict[str, ArrayInfo]:
    return {name: ArrayInfo.of(array) for name, array in _candidates(arrays, options).items()}


def assign(table: Table, description: TableDescription) -> Roles:
    """Dropped arrays get a role too, for the episode's id, but no say."""
    options, arrays = description.options, dict(table.arrays)
    arrays.pop(options.episode_ends or options.episode_lengths or "", None)
    whole = {
        name: arrays.pop(name)
        for name, array in list(arrays.items())
        if not array.shape or options.is_per_episode(name) or name in description.initial_state
    }
    columns, may_be_step = _voters(arrays, options), len(description.inputs) > 1 and not options.axes
    if not columns and not (table.is_episode and description.no_steps):
        problem = f"it holds no array with a time axis, only {some(map(repr, whole)) or 'nothing'}."
        raise BadInput(problem, fixes=[axes.STEP_FILES] * may_be_step)
    if not (length := _length(table, columns, options) if columns else 0):  # aborted
        empty = {name: description.no_steps.get(name, array) for name, array in arrays.items() if not array.shape[0]}
        arrays = {**description.no_steps, **arrays, **empty} if table.is_episode else arrays | empty
    limits.check("The number of steps", length, limits.STEPS)
    timed = {name: array for name, array in arrays.items() if abs(array.shape[0] - length) <= bool(options.align)}
    needed = {name: array for name, array in timed.items() if options.needs(name)}
    rest = {name: array for name, array in arrays.items() if name not in timed and (array.shape[0] or length < 2)}
    is_open = not (options.axes or options.cut or options.episode_ends or options.episode_lengths)
    odd = [name for name in rest if name in columns]
    if is_open and odd and (fixes := _other_layouts(table, columns, odd, length, description)):
        raise _disagreement(columns, odd, length, 0, description, fixes)
    if is_open and not odd:
        axes.check_first_is_time(table, needed, description)
    edges, findings = borders.edges(table, timed, length, options)
    listed = {name: array for name, array in rest.items() if array.shape[0] == len(edges) - 1}
    if odd := [name for name in odd if name not in listed]:
        raise _disagreement(columns, odd, length, len(edges) - 1, description, [])
    findings += _check_listed(listed, options)
    if blank := [name for name in columns if name not in timed and name not in rest]:
        findings.append(Finding(f"{some(map(repr, blank))} is empty, and is left out", is_harmless=True))
    end, told = alignment.common_length({name: array.shape[0] for name, array in needed.items()}, options.align)
    edges = [end if edge == length else min(edge, end) for edge in (edges or [0, length])[1:]]
    return Roles([0, *edges], timed, listed, whole, [*findings, *(told if edges[-1] == end else [])])


def _length(table: Table, columns: Mapping[str, ArrayInfo], options: Options) -> int:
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


def _other_layouts(
    table: Table, columns: Mapping[str, ArrayInfo], odd: list[str], length: int, description: TableDescription
) -> list[Fix]:
    """Under which the arrays of other lengths would fit, since the table is not one run of steps."""
    may_be_step = len(description.inputs) > 1 and not table.is_episode
    fixes = [axes.STEP_FILES] * (may_be_step and timeline.is_one_step(columns, ()))
    if not (table.is_episode or description.options.episode_per_file):
        near = sorted({own.shape[0] for own in columns.values() if abs(own.shape[0] - length) <= 1})
        fixes += [fix for name in odd for own in near for fix in borders.fixes_by_array(name, table.arrays[name], own)]
    shapes = [own.shape for own in columns.values() if math.prod(own.shape) > 1]
    firsts, lasts = ({shape[axis] for shape in shapes} for axis in (0, -1))
    return fixes + [axes.REVERSED] * (len(lasts) == 1 and min(lasts) > max(firsts - lasts, default=math.inf))


def _check_listed(listed: Mapping[str, Any], options: Options) -> list[Finding]:
    names = list(filter(options.keeps, listed))
    for name in names:
        if may_be_vector(name, array := listed[name], options):
            each = Fix("if each episode has one of them", fields={name: array.dtype.name})
            problem = f"{name!r} has {array.shape[0]} numbers, and there are as many episodes, maybe by chance."
            raise Question(problem, fixes=[Fix("if it is one vector", per_episode=[name]), each])
    return [Finding(f"each episode gets its own entry of {some(map(repr, names))}", is_harmless=True)] if names else []


def _disagreement(
    columns: Mapping[str, ArrayInfo], odd: list[str], length: int, count: int, about: TableDescription, fixes: list[Fix]
) -> BadInput:
    """`count` is the number of episodes that the table is cut into, and `fixes` come first."""
    options, usual = about.options, [name for name in columns if name not in odd]
    near = [name for name in odd if abs(columns[name].shape[0] - length) == 1]
    fixes = [*fixes, *ALIGN * (not options.align and any(_may_follow_steps(name, columns[name]) for name in near))]
    keep, drop = per_episode_or_drop(_patterns(odd, usual))
    if any(name in about.no_steps or axes.ACTIONS.fullmatch(name) for name in odd):  # those are no one value
        fixes.append(drop)
    else:
        is_bulk = sum(math.prod(columns[name].shape) for name in odd) > _BULK_VALUES
        fixes += [drop, keep] if count > 1 and is_bulk else [keep, drop]
    is_settled = options.steps_from or options.cut or any(map(timeline.is_named_like_steps, usual))
    if not is_settled and len({columns[name].shape[0] for name in odd}) == 1:
        fixes.append(Fix("if the others hold the steps", per_episode=_patterns(usual, odd)))
    witness = next(name for name, own in columns.items() if own.shape[0] == length)
    seen = f"{odd[0]!r} has {columns[odd[0]].shape[0]:,} entries, but {witness!r} has {length:,} steps"
    return BadInput(f"{seen}{f' in {count:,} episodes' if count > 1 else ''}.", fixes=fixes)


def _may_follow_steps(name: str, column: ArrayInfo) -> bool:
    return len(column.shape) > 1 or column.holds_frames or column.shape[0] > 8 or timeline.is_named_like_steps(name)


def _patterns(chosen: Collection[str], others: Collection[str]) -> list[str]:
    """The names, with a wildcard for each group that is chosen whole."""

    def pattern(name: str) -> str:
        group = name.partition("/")[0] + "/"
        is_whole = sum(own.startswith(group) for own in chosen) > 1 and not any(n.startswith(group) for n in others)
        return Pattern(f"{glob.escape(group)}*") if is_whole else name

    return list(dict.fromkeys(map(pattern, chosen)))
