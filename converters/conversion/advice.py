"""Tries a refusal's fixes before the user sees it, and puts first those that keep the most."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from converters.conversion.trial import Outcome
from converters.model.options import Options
from converters.model.refusals import SKIP, Fix, Refusal
from pipeline.base.errors import some

_TRIALS = 24
_SHOWN = 3
_ACTIONS = re.compile(r"(?i)(?<![a-z])(acs|acts?|actions?)(?![a-z])")
_OBSERVATIONS = re.compile(
    r"(?i)(?<![a-z])(obs(ervations?)?|states?|images?|img|rgb|depth|cam(era)?|left|right|front|top|wrist|video|frames?)"
    r"(?![a-z])"
)
_HALF = 0.5

Run = Callable[[Options, Refusal], Outcome]  # a trial with these options, for this refusal


class _Tried(NamedTuple):
    fix: Fix
    outcome: Outcome
    dropped: list[str]  # beyond what the user has dropped

    @property
    def loss(self) -> float:
        """Roughly what share of the data's worth it gives up."""
        if any(map(_ACTIONS.search, self.dropped)):
            return 1
        skipped = self.outcome.skipped / (self.outcome.skipped + len(self.outcome.lengths))
        may_invent = self.fix.options.get("absent_chunks") == "fill"  # wrong values are no better than none
        has_single_steps = max(self.outcome.lengths) < 2 and "episode_per_image" not in self.fix.options
        return max(skipped, _HALF * (may_invent or has_single_steps or any(map(_OBSERVATIONS.search, self.dropped))))

    def __str__(self) -> str:
        without = f" without {some(map(repr, self.dropped))}" if self.dropped and self.loss >= _HALF else ""
        return f"{self.fix.flags}, which gives {self.outcome}{without}{self.fix.purpose and f', {self.fix.purpose}'}."


@contextlib.contextmanager
def tried(options: Options, run: Run) -> Iterator[None]:
    """Gives a refusal that is raised inside the fixes that have worked, and words it anew."""
    try:
        yield
    except Refusal as refusal:
        refusal.fixes, advice = _advice(refusal, options, run)
        refusal.args = (refusal.worded(advice),)
        raise


def _advice(refusal: Refusal, options: Options, run: Run) -> tuple[tuple[Fix, ...], str]:
    if not _to_try(refusal):
        fixes = tuple(fix for fix in refusal.fixes if not any(map(_ACTIONS.search, fix.options.get("drop", ()))))
        return fixes, f"Pass {', or '.join(map(str, fixes))}." if fixes else ""
    trials = itertools.count(1)

    def follow(fix: Fix) -> _Tried | str:
        """Goes on as a user would: if a fix leads to another refusal, its fixes are added. Else gives the obstacle."""
        if next(trials) > _TRIALS and fix != SKIP:
            return ""
        try:
            outcome = run(fix.applied(options), refusal)
            return _Tried(fix, outcome, sorted(filter(options.keeps, outcome.dropped)))
        except Refusal as obstacle:
            further = [
                both for more in _to_try(obstacle) if SKIP not in (fix, more) and (both := fix.then(more)) != fix
            ]
            results = (follow(both) for both in further[:2] if both.applied(options) != fix.applied(options))
            text = obstacle.worded(f"Try {', or '.join(map(str, own))}." if (own := obstacle.fixes[:2]) else "")
            return next((result for result in results if isinstance(result, _Tried)), text)
        except Exception as error:  # whatever a trial meets, the user's own error matters more
            return str(error)

    results = [(fix, follow(fix)) for fix in _to_try(refusal)]
    working = {own.fix.flags: own for _, own in results if isinstance(own, _Tried)}
    ranked = sorted(working.values(), key=lambda own: own.loss)
    ranked = [own for own in ranked if own.loss <= _HALF] or ranked
    shown = ranked[:_SHOWN] + [own for own in ranked[_SHOWN:] if own.fix == SKIP]
    open_ones = [fix for fix in refusal.fixes if fix.has_placeholder]
    sentences = [f"{'Or pass' if n else 'Pass'} {own}" for n, own in enumerate([*shown, *(f"{f}." for f in open_ones)])]
    if not shown:
        fix, obstacle = results[0]
        failure = (
            "With --on-error skip, no episode is left." if fix == SKIP else f"{fix.flags} is not enough: {obstacle}"
        )
        sentences.append(failure)
    return (*(own.fix for own in shown), *open_ones), " ".join(sentences)


def _to_try(refusal: Refusal) -> list[Fix]:
    """None if the first needs what only the user knows, since the others are then mere ways round it."""
    if refusal.fixes and refusal.fixes[0].has_placeholder:
        return []
    return [fix for fix in refusal.fixes if not fix.has_placeholder]
