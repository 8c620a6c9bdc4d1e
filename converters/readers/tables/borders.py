"""Where the episodes of one long table begin and end."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.findings import Findings
from converters.model.options import Options
from converters.readers.cuts import Cut
from converters.readers.tables.table import Table, column
from pipeline.base.errors import DataError, UsageError, some

_START_FLAGS = ("is_first", "episode_starts")
_END_FLAG = re.compile(
    r"(.*/)?(is_last|is_terminal|terminals?|terminated|terminations|truncated|truncations|timeouts|dones?)"
)
_EPISODE_ID = re.compile(r"(.*/)?(episode|ep|traj|trajectory|segment)_(ids?|idx|index)")
_MOST_OFFSETS = 1 << 24  # that are read merely to see whether they are offsets


def is_start_flag(name: str) -> bool:
    return name.rpartition("/")[2] in _START_FLAGS


def is_end_flag(name: str) -> bool:
    return bool(_END_FLAG.fullmatch(name))


def from_offsets(name: str, array: Any, length: int) -> list[int]:
    """The edges that cumulative ends stand for, or offsets from 0, with or without the last end."""
    if array.dtype.kind not in "iu" or len(array.shape) != 1 or not array.shape[0]:
        raise DataError(f"--episode-ends needs a list of whole numbers, but {name!r} is {array.dtype}{array.shape}.")
    offsets: list[int] = column(name, array).tolist()
    are_ends = offsets[0] != 0
    edges = [0, *offsets] if are_ends else list(offsets)
    if not are_ends and edges[-1] < length:
        edges.append(length)
    if edges[-1] != length or edges != sorted(edges) or len(edges) < 2:
        raise DataError(f"{name!r} holds {some(offsets)}, but --episode-ends needs numbers that rise to {length:,}.")
    return edges


def are_offsets(name: str, array: Any, length: int) -> bool:
    if len(array.shape) != 1 or array.shape[0] > min(length, _MOST_OFFSETS):
        return False
    try:
        edges = from_offsets(name, array, length)
    except DataError:
        return False
    is_named_so = bool(re.search("(?i)offset|start|end", name))
    return is_named_so or (len(edges) > 2 and int(array[-1:][0]) == length)


def from_flags(table: Table, timed: Mapping[str, Any], options: Options, findings: Findings) -> list[int]:
    """The steps at which an episode other than the first begins."""
    if options.episode_per_file:
        return []
    if not options.cut and (start := next(filter(is_start_flag, timed), None)):
        options = replace(options, episode_start=start)
    if not options.cut:
        _check_uncut(table, timed, findings)
        return []
    cut = Cut(options)
    if missing := [key for key in cut.keys if key not in timed]:
        raise DataError(f"it has no per-step {missing[0]!r} to cut episodes by.")
    marks = cut.marks({key: column(key, timed[key]) for key in cut.keys})
    starts = [int(step) + 1 for step in cut.between(marks[:-1], marks[1:]).nonzero()[0]]
    if doubt := _loose_end(cut, marks, bool(starts)):
        findings.add(doubt, table.file, is_loss=True)
    return starts


def _loose_end(cut: Cut, marks: Any, was_cut: bool) -> str:
    keys = some(map(repr, cut.keys))
    if cut.kind == "episode_start" and len(marks) and not marks[0]:
        return f"{keys} is not set at the first step, so the first episode may be the rest of another file's last"
    if cut.kind == "episode_end" and was_cut and (marks[:-1] & marks[1:]).any():
        return f"{keys} is set at consecutive steps, each of which becomes an episode of one step"
    if cut.kind == "episode_end" and was_cut and not marks[-1]:
        return f"{keys} is not set at the last step, so the last episode may be unfinished"
    return ""


def _ways_to_cut(flags: list[str], timed: Mapping[str, Any]) -> str:
    """A flag that stays set, as at AntMaze's goal, marks a state and would make many episodes of one step."""
    marks = {name: column(name, timed[name]).reshape(-1) != 0 for name in flags}
    single = [name for name, ends in marks.items() if not (ends[:-1] & ends[1:]).any()]
    choices = [single, flags] if any(marks[name].any() for name in single) else [flags]
    keys = dict.fromkeys(shlex.quote(",".join(names)) for names in choices)
    return ", or ".join(f"--episode-end {key} to cut there" for key in keys)


def _check_uncut(table: Table, timed: Mapping[str, Any], findings: Findings) -> None:
    numbers = {name: array for name, array in timed.items() if array.dtype.kind in "biuf"}
    flags = list(filter(is_end_flag, numbers))
    for name in flags:
        ends = column(name, timed[name]).reshape(-1) != 0
        if not (ends[:-1] & ~ends[1:]).any():
            continue
        if not table.is_episode:
            raise UsageError(
                f"{table.where}: {name!r} is set at step {ends.argmax()} of {len(ends)}, so this may be several "
                f"episodes. Pass {_ways_to_cut(flags, timed)}, or --episode-per-file to keep it as one."
            )
        text = f"{name!r} is set inside an episode, which is kept whole. --episode-end {name} would cut there"
        findings.add(text, table.file, is_loss=True)
    for name in filter(_EPISODE_ID.fullmatch, numbers):
        if len(np.unique(column(name, timed[name]))) > 1:
            text = f"{name!r} changes inside an episode, which is kept whole. --episode-id {name} would cut there"
            findings.add(text, table.file, is_loss=True)
