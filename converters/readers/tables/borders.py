"""Where the episodes of one long table begin and end."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import Fix, Question, unknown_layout
from converters.readers.cuts import Cut
from converters.readers.tables import axes
from converters.readers.tables.table import Table, column
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array


def _named(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(?:.*[/.])?(?:{words})")


_SURE_START = re.compile(r"(.*/)?(is_first|episode_starts)")
_START = _named(r"(is_?)?(first|start|reset)s?|new_episode|(episode|ep|traj)_?(start|begin)s?")
_END = _named(
    r"(is_?|episode_?|ep_|traj_)?(last|end|done|terminal|terminated|termination|truncated|truncation|timeout)s?"
    r"(_?(float|flags?))?"
)
_GOES_ON = _named(r"(not|non)_?(done|terminal)s?")
_ID = _named(
    r"(?P<bare>traj|trajectory|demo|rollout|trial)s?|episodes?|ep|"
    r"(episode|ep|traj|trajectory|demo|rollout|trial|segment|run|clip|video|seq|sequence)s?"
    r"[_ -]?(ids?|idxs?|index|indices|num|number|no|name)"
)
_COUNTER = _named(
    r"t|time|timestamps?|(episode_|ep_)?(frame|step|time_?step)s?([_ -]?(index|idx|id|num|number|count))?"
)
_MOST_OFFSETS = 1 << 24  # that are read merely to see whether they are offsets
_WHOLE = Fix("to keep it as one", episode_per_file=True)


def edges(table: Table, timed: Mapping[str, Any], length: int, options: Options) -> tuple[list[int], list[Finding]]:
    """The first step of each episode and the end of the last, or nothing if the table is not cut."""
    if name := options.episode_ends or options.episode_lengths:
        if name not in table.arrays:
            raise DataError(f"it has no array {name!r} to cut episodes by.")
        find = _from_offsets if options.episode_ends else _from_lengths
        for own in sorted({array.shape[0] for array in timed.values()}) if table.arrays[name].shape else ():
            with contextlib.suppress(DataError):  # under --align, it may count the steps of any array
                return [*(min(edge, length) for edge in find(name, table.arrays[name], own)[:-1]), length], []
        return find(name, table.arrays[name], length), []
    if options.episode_per_file:
        return [], []
    if not options.cut and (start := next(filter(_SURE_START.fullmatch, timed), None)):
        options = replace(options, episode_start=start)
    if not options.cut:
        _check_unpadded(table, timed, length, options)
        return [], _check_uncut(table, timed, options)
    cut = Cut(options)
    if missing := [key for key in cut.keys if key not in timed]:
        raise DataError(f"it has no per-step {missing[0]!r} to cut episodes by.")
    marks = cut.marks({key: column(key, timed[key]) for key in cut.keys})
    starts = [int(step) + 1 for step in cut.between(marks[:-1], marks[1:]).nonzero()[0]]
    return [0, *(step for step in starts if step < length), length], list(map(Finding, _loose_ends(cut, marks, starts)))


def _whole_numbers(name: str, array: Any) -> list[int]:
    if array.dtype.kind in "iuf" and array.shape[1:] in ((), (1,)):
        values = column(name, array).ravel() if array.shape else np.ravel(array[()])
        if len(values) and np.isfinite(values).all() and (values == np.round(values)).all():
            return list(map(int, values))
    raise DataError(f"{name!r} is {array.dtype}{array.shape}, but a list of whole numbers is needed to cut episodes.")


def _from_offsets(name: str, array: Any, length: int) -> list[int]:
    """Cumulative ends, or offsets from 0 with or without the last end."""
    offsets = _whole_numbers(name, array)
    found = [0, *offsets] if offsets[0] else [*offsets, length] if offsets[-1] < length else offsets
    if found[-1] != length or found != sorted(found) or len(found) < 2:
        raise DataError(f"{name!r} holds {some(offsets)}, but the episodes' ends must rise to {length:,}.")
    return found


def _from_lengths(name: str, array: Any, length: int) -> list[int]:
    """A single number is the length of an episode that may be padded."""
    lengths = _whole_numbers(name, array)
    if min(lengths) < 0 or sum(lengths) > length or (array.shape and sum(lengths) < length):
        raise DataError(f"{name!r} holds {some(lengths)}, but the episodes' lengths must add up to {length:,}.")
    return [0, *itertools.accumulate(lengths)]


def fixes_by_array(name: str, array: Any, length: int) -> Iterator[Fix]:
    """For an array that may hold the episodes' lengths or offsets."""
    if not array.shape or array.shape[0] > min(length, _MOST_OFFSETS):
        return
    for keyword, find, words in (
        ("lengths", _from_lengths, "len|size|steps"),
        ("ends", _from_offsets, "offset|start|end"),
    ):
        try:
            found = find(name, array, length)
        except DataError:
            continue
        is_complete = keyword == "lengths" or _whole_numbers(name, array)[-1] == length
        if re.search(f"(?i){words}", name) or (len(found) > 2 and is_complete and array.dtype.kind != "f"):
            yield Fix("to cut episodes by that", False, **{f"episode_{keyword}": name})


def _loose_ends(cut: Cut, marks: Any, starts: list[int]) -> Iterator[str]:
    keys = some(map(repr, cut.keys))
    if cut.kind == "episode_start" and len(marks) and not marks[0]:
        yield f"{keys} is not set at the first step, so the first episode may be the rest of another file's last"
    if cut.kind == "episode_end" and starts and (marks[:-1] & marks[1:]).any():
        yield f"{keys} is set at consecutive steps, each of which becomes an episode of one step"
    if cut.kind == "episode_end" and starts and not marks[-1]:
        yield f"{keys} is not set at the last step, so the last episode may be unfinished"


def _check_unpadded(table: Table, timed: Mapping[str, Any], length: int, options: Options) -> None:
    """Asks if a single number that is named like a length says where the actions turn to zeros."""
    actions = next(filter(axes.ACTIONS.fullmatch, timed), None)
    for name, array in table.arrays.items() if actions and not options.axes else ():
        is_length = not array.shape and array.dtype.kind in "iu" and axes.LENGTHS.fullmatch(name)
        steps = int(array[()]) if is_length and not options.is_per_episode(name) else 0
        if actions and 0 < steps < length - 1 and not np.any(timed[actions][steps:length]):
            raise Question(
                f"{name!r} is {steps}, and the actions of the other {length - steps:,} steps are 0, as padding is.",
                fixes=[Fix("to end it there", episode_lengths=name), Fix("to keep all steps", per_episode=[name])],
            )


def _check_uncut(table: Table, timed: Mapping[str, Any], options: Options) -> list[Finding]:
    """Asks if a column seems to mark episodes. Where the file says what an episode is, that is only told."""
    columns = {
        name: column(name, array).ravel()
        for name, array in timed.items()
        if array.shape[0] > 1 and array.shape[1:] in ((), (1,))
        if (array.dtype.kind in "biuf" and any(own.fullmatch(name) for own in (_START, _END, _GOES_ON, _COUNTER)))
        or (
            not getattr(array, "holds_frames", False) and not getattr(array, "is_ragged", False) and _ID.fullmatch(name)
        )
        or name.endswith("step_type")
    }
    signs = [*_changing_ids(columns), *_set_flags(columns), *([] if options.gaps else _restarts(columns))]
    if table.is_episode:
        return [Finding(f"{sign}, but the episode is kept whole") for sign, _ in signs[:1]]
    if fixes := [fix for _, fix in signs if fix]:
        raise Question(f"{signs[0][0]}, so this may be several episodes.", fixes=[*fixes, _WHOLE])
    if signs:
        raise unknown_layout(f"{signs[0][0]} and comes back, so episodes may be interleaved.", fixes=[_WHOLE])
    return []


def _changing_ids(columns: Mapping[str, Array]) -> Iterator[tuple[str, Fix | None]]:
    for name, ids in columns.items():
        if not (match := _ID.fullmatch(name)) or (ids.dtype.kind == "f" and (ids != np.round(ids)).any()):
            continue
        firsts = [ids[0], *ids[1:][ids[1:] != ids[:-1]]]
        comes_back = len(set(map(str, firsts))) < len(firsts)
        if len(firsts) > 1 and not (match["bare"] and (comes_back or len(firsts) == len(ids))):
            is_interleaved = comes_back and 2 * len(firsts) > len(ids)
            yield f"{name!r} changes", None if is_interleaved else Fix("to cut there", episode_id=name)


def _set_flags(columns: Mapping[str, Array]) -> Iterator[tuple[str, Fix]]:
    flags = {
        name: own != 0 for name, own in columns.items() if own.dtype.kind in "biuf" and len(set(own[own != 0])) < 2
    }
    for name, values in columns.items():
        if name.endswith("step_type") and values.dtype.kind in "iu" and ((values[1:] == 0) & (values[:-1] > 0)).any():
            yield f"{name!r} returns to 0", Fix("to cut there", episode_start=f"{name}=0")
        if name in flags and _START.fullmatch(name) and (flags[name][1:] & ~flags[name][:-1]).any():
            yield f"{name!r} is set after the first step", Fix("to cut there", episode_start=name)
        if name in flags and _GOES_ON.fullmatch(name) and (flags[name][1:] & ~flags[name][:-1]).any():
            yield f"{name!r} is 0 before the last step", Fix("to cut there", episode_end=f"{name}=0")
    ends = {name: own for name, own in flags.items() if _END.fullmatch(name)}
    if early := [name for name, own in ends.items() if (own[:-1] & ~own[1:]).any()]:
        # A flag that stays set, as at AntMaze's goal, marks a state and would make many episodes of one step.
        single = [name for name, own in ends.items() if not (own[:-1] & own[1:]).any()]
        choices = [single, ends] if any(ends[name].any() for name in single) else [ends]
        for keys in dict.fromkeys(map(",".join, choices)):
            yield f"{early[0]!r} is set before the last step", Fix("to cut there", episode_end=keys)


def _restarts(columns: Mapping[str, Array]) -> Iterator[tuple[str, Fix]]:
    for name, counts in columns.items():
        if _COUNTER.fullmatch(name):
            falls = counts[1:] < counts[:-1]
            if falls.any() and (counts[1:][falls] <= counts[0]).all() and (counts[1:] > counts[:-1]).mean() >= 0.5:
                yield f"{name!r} starts anew", Fix("to cut there", episode_counter=name)
