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

_START_FLAG = re.compile(r"(.*/)?is_first")
_COUNTER = re.compile(
    r"(?i)(.*[/.])?((frame|step|time_?step)_?(index|idx|number|num|id|count)|frame|step|time_?step)s?"
)
_CLOCK = re.compile(r"(?i)(.*[/.])?(time_?stamps?|time|t)(_(s|sec|ms|us|ns))?")
# Times the usual rise: for a counter that mostly rises evenly, for one that does not, and for a clock, which jitters.
_EVEN_GAP, _UNEVEN_GAP, _CLOCK_GAP = 1.5, 2.5, 5
_FIXES = (Fix("to begin another episode there", gaps="cut"), Fix("to take the steps for neighbours", gaps="join"))


def handled(items: Iterable[Item], options: Options) -> Iterator[Item]:
    """With --gaps cut there is a `Gap` at each such place, and otherwise none."""
    last: dict[str, Array] = {}  # of each watched field, the end of the piece before
    for item in items:
        if isinstance(item, Gap):
            last = {}
            yield _answer(item.problem, options, _FIXES)
        elif isinstance(item, Episode):
            watched = {name: own for name, own in item.steps.items() if _is_watched(name, own, options)}
            found = {
                at: text for name, own in watched.items() for at, text in _breaks(name, own, last.get(name), options)
            }
            last = {name: own[-1:].copy() for name, own in watched.items()}
            start = 0
            for step in sorted(found) if options.gaps == "cut" else sorted(found)[:1]:
                if options.gaps == "cut" and step:
                    yield item[start:step]
                    start = step
                yield _answer(found[step], options, _FIXES[:: -1 if 2 * len(found) > len(item) else 1])
            yield item[start:] if start else item
        else:
            yield item


def _answer(problem: str, options: Options, fixes: Iterable[Fix]) -> Item:
    if not options.gaps:
        raise BadInput(problem, fixes=fixes)
    return Gap(problem) if options.gaps == "cut" else Finding("--gaps join: steps around a gap or a restart are joined")


def _is_watched(name: str, values: Any, options: Options) -> bool:
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf" or not 0 < values.size == len(values):
        return False
    return name == options.episode_counter or any(own.fullmatch(name) for own in (_START_FLAG, _COUNTER, _CLOCK))


def _breaks(name: str, values: Array, before: Array | None, options: Options) -> Iterator[tuple[int, str]]:
    """Each step of the piece that does not follow the one before it, and why."""
    first = int(before is None)  # the first step that has one before it
    numbers = values.ravel() if before is None else np.concatenate([before.ravel(), values.ravel()])
    may_restart = options.episode_per_file  # the user has said where episodes end
    if _START_FLAG.fullmatch(name):
        starts = [] if may_restart else numbers[1:].nonzero()[0].tolist()
        yield from ((at + first, f"{name!r} is set inside the episode, which may be several.") for at in starts)
        return
    rises = np.diff(numbers.astype(np.float64))
    if not len(rises) or not (usual := np.sort(rises)[(len(rises) - 1) // 2]) > 0:  # it counts no steps
        return
    is_even = (rises == usual).mean() >= 0.75
    most = usual * (_CLOCK_GAP if _CLOCK.fullmatch(name) else _EVEN_GAP if is_even else _UNEVEN_GAP)
    for at in ((rises > most) | ((rises < -usual / 2) & (not may_restart))).nonzero()[0].tolist():
        moves, doubt = ("jumps", "steps are missing") if rises[at] > 0 else ("goes back", "it may be several")
        yield at + first, f"{name!r} {moves} from {numbers[at]} to {numbers[at + 1]} inside the episode, so {doubt}."
