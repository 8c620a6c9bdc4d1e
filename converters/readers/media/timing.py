"""When frames are on screen: whether they have a rate, where the holes are, and `--fps`."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from converters.model.format import Gap
from converters.model.options import Options
from pipeline.base.types import Array

UNEVEN = "the frame rate varies, so none is stored"
_JITTER = 0.75  # of a period, since a frame that was dropped makes a whole one
_DRIFT = 0.05  # of a longer span
_HOLE_SECONDS, _HOLE_PERIODS = 0.5, 8  # a hole is longer than both


class Timed(Protocol):
    @property
    def time(self) -> Fraction | None: ...


T = TypeVar("T", bound=Timed)


class Pace(NamedTuple):
    tick: Fraction  # the seconds to which times are rounded
    rate: Fraction | None  # on average, between the holes
    is_even: bool = True  # between the holes
    hole: float = math.inf  # a wait of more seconds is one

    @property
    def has_holes(self) -> bool:
        return self.hole < math.inf

    @property
    def fps(self) -> float | None:
        """Of all the frames as they are."""
        return float(self.rate) if self.rate and self.is_even and not self.has_holes else None


def pace_of(ticks: Array, tick: Fraction, stated: Fraction | None, may_have_holes: bool = True) -> Pace:
    """`ticks` are the frames' times in order. The stated rate is taken where they bear it out, since it is exact."""
    waits = np.diff(ticks)
    if not waits.any():
        return Pace(tick, stated)
    usual = np.median(waits)
    hole = max(_HOLE_SECONDS / tick, _HOLE_PERIODS * usual)
    # Where frames come as they please, as from a screen recorder, a long wait is no sign that any are missing.
    has_holes = may_have_holes and waits.max() > hole and np.mean(abs(waits - usual) <= usual / 2) >= 0.75
    waits = waits[waits <= hole] if has_holes else waits
    times = np.cumsum([0, *waits])
    period, span = times[-1] / len(waits), Fraction(times[-1].item()) * tick
    is_even = all(
        abs(times[steps:] - times[:-steps] - steps * period).max() <= max(_JITTER, _DRIFT * steps) * period
        for steps in (1 << power for power in range(len(waits).bit_length()))
    )
    is_as_stated = stated and abs(span - len(waits) / stated) <= span / 100 + 1 / (2 * stated)
    return Pace(tick, stated if is_as_stated else len(waits) / span, is_even, hole * tick if has_holes else math.inf)


def stored_rate(pace: Pace, options: Options) -> float | None:
    """Of what `steps` gives."""
    return options.fps or (pace if options.gaps == "join" else pace._replace(hole=math.inf)).fps


def steps(frames: Iterable[T], pace: Pace, options: Options) -> Iterator[T | Gap]:
    """Under --fps a hole shows the frame before it, as a player would, unless --gaps says to cut there."""
    hole = math.inf if options.fps and options.gaps != "cut" else pace.hole
    for (number, problem), run in itertools.groupby(_in_runs(frames, hole), lambda pair: pair[0]):
        if number:
            yield Gap(problem)
        own = (frame for _, frame in run)
        yield from _resampled(own, options.fps, 1 / pace.rate, pace.tick) if options.fps and pace.rate else own


def _in_runs(frames: Iterable[T], hole: float) -> Iterator[tuple[tuple[int, str], T]]:
    """Each frame with the number of the frame that began its run, and why."""
    run, last = (0, ""), None
    for number, frame in enumerate(frames):
        if last is not None and frame.time is not None and not -_HOLE_SECONDS <= frame.time - last <= hole:
            run = number, f"its time jumps from {float(last):.2f} s to {float(frame.time):.2f} s at frame {number:,}."
        last = frame.time
        yield run, frame


def _resampled(frames: Iterable[T], fps: float, period: Fraction, tick: Fraction) -> Iterator[T]:
    """The frame on screen at 0, 1/fps, 2/fps, ... seconds."""
    rate, slack = Fraction(fps).limit_denominator(100_000), min(tick, period / 4)
    shown: T | None = None
    origin, time, step = Fraction(0), -period, 0
    for frame in frames:
        time = time + period if frame.time is None else frame.time
        origin = time if shown is None else origin
        while shown is not None and step / rate < time - origin - slack:
            yield shown
            step += 1
        shown = frame
    while shown is not None and step / rate < time - origin + period - slack:
        yield shown
        step += 1
