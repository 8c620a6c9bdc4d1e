"""Finds the places where an episode is not one unbroken recording, and does there what --gaps says."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Gap, Item
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from pipeline.base.types import Array

_START_FLAG = r"(.*/)?is_first"
_COUNTER = r"(.*[/.])?((frame|step|time_?step)_?(index|idx|number|num|id|count)|frame|step|time_?step)s?"
_CLOCK = r"(.*[/.])?(time_?stamps?|time|t)(_(s|sec|ms|us|ns))?"
_WATCHED = re.compile(f"(?i)(?P<flag>{_START_FLAG})|(?P<counter>{_COUNTER})|(?P<clock>{_CLOCK})")
# Times the usual rise: for a counter that mostly rises evenly, for one that does not, and for a clock, which jitters.
_EVEN_GAP, _UNEVEN_GAP, _CLOCK_GAP = 1.5, 2.5, 5
_REMEMBERED = 256
_FIXES = (Fix("to begin another episode there", gaps="cut"), Fix("to take the steps for neighbours", gaps="join"))


def handled(items: Iterable[Item], options: Options, watches: bool = True) -> Iterator[Item]:
    """With --gaps cut there is a `Gap` at each such place, and otherwise none. It `watches` counters and clocks."""
    earlier: dict[str, Array] = {}  # of each watched field, the last values before this piece
    for item in items:
        if isinstance(item, Gap):
            earlier = {}
            yield _answer(item.problem, options, _FIXES)
        elif isinstance(item, Episode) and watches:
            found: dict[int, str] = {}
            for name, values in item.steps.items():
                if _is_watched(name, values, options):
                    numbers = np.concatenate([earlier.get(name, values[:0].ravel()), values.ravel()])
                    found |= _breaks(name, numbers, len(numbers) - len(values), options)
                    earlier[name] = numbers[-_REMEMBERED:]
            yield from _cut(item, found, options)
        else:
            yield item


def breaks_in(name: str, values: Any, options: Options) -> dict[int, str]:
    """Why rows of a whole column do not follow those before them."""
    return _breaks(name, values.ravel(), 0, options) if _is_watched(name, values, options) else {}


def _cut(piece: Episode, breaks: dict[int, str], options: Options) -> Iterator[Item]:
    start, fixes = 0, _FIXES[::-1] if 2 * len(breaks) > len(piece) > 2 else _FIXES
    for step in sorted(breaks)[: None if options.gaps == "cut" else 1]:
        if options.gaps == "cut" and step:
            yield piece[start:step]
            start = step
        yield _answer(breaks[step], options, fixes)
    yield piece[start:] if start else piece


def _answer(problem: str, options: Options, fixes: Iterable[Fix]) -> Item:
    if not options.gaps:
        raise BadInput(problem, fixes=fixes)
    return Gap(problem) if options.gaps == "cut" else Finding("--gaps join: steps around a gap or a restart are joined")


def _is_watched(name: str, values: Any, options: Options) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not 0 < values.size == len(values):
        return False
    return name == options.episode_counter or bool(_WATCHED.fullmatch(name))


def _breaks(name: str, numbers: Array, first: int, options: Options) -> dict[int, str]:
    """Why steps do not follow those before them, by their places in the piece, which begins at `numbers[first]`."""
    may_restart = options.episode_per_file  # the user has said where episodes end
    role = match.lastgroup if (match := _WATCHED.fullmatch(name)) else "counter"
    if role == "flag":
        starts = [] if may_restart else [at for at in numbers.nonzero()[0].tolist() if at >= max(first, 1)]
        return {at - first: f"{name!r} is set inside the episode, which may be several." for at in starts}
    rises = np.subtract(numbers[1:], numbers[:-1], dtype=np.float64)
    ordered = np.sort(rises)
    if not len(rises) or not (usual := ordered[(len(rises) - 1) // 2]) > 0:  # it counts no steps
        return {}
    if ordered[0] >= 0 and ordered[-1] <= _EVEN_GAP * usual:
        return {}
    if (rises < 0).sum() > max(len(rises) / 3, 2) and (rises == usual).mean() < 0.5:  # as the steps' durations do
        return {}
    is_even = (rises == usual).sum() >= max(0.75 * len(rises), 3)
    is_clock = role == "clock" or not rises.all()  # a counter that stands still at times is a sensor's, not the steps'
    most = usual * (_CLOCK_GAP if is_clock else _EVEN_GAP if is_even else _UNEVEN_GAP)
    found = {}
    for at in ((rises > most) | ((rises < -usual / 2) & (not may_restart))).nonzero()[0].tolist():
        moves, doubt = ("jumps", "steps are missing") if rises[at] > 0 else ("goes back", "it may be several")
        found[at + 1 - first] = f"{name!r} {moves} from {numbers[at]} to {numbers[at + 1]} in the episode, so {doubt}."
    return {step: problem for step, problem in found.items() if step >= 0}
