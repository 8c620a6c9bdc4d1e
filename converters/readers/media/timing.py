"""When frames are on screen."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Protocol, TypeVar

UNEVEN = "the frame rate varies, and source.fps is its mean"
_USUAL_RATE = 30


class Timed(Protocol):
    @property
    def time(self) -> Fraction | None: ...


T = TypeVar("T", bound=Timed)


def resampled(frames: Iterable[T], fps: float, own_rate: Fraction | None, time_base: Fraction) -> Iterator[T]:
    """The frame on screen at 0, 1/fps, 2/fps, ... seconds."""
    rate, period = Fraction(fps).limit_denominator(100_000), 1 / Fraction(own_rate or _USUAL_RATE)
    slack = min(time_base, period / 4)  # timestamps are rounded to the time base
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


class Pace:
    """Notices frames that are not evenly spaced."""

    def __init__(self) -> None:
        self._last: Fraction | None = None
        self._gaps: set[Fraction] = set()

    def watch(self, frames: Iterable[T]) -> Iterator[T]:
        for frame in frames:
            if frame.time is not None and self._last is not None and frame.time > self._last:
                gaps = [*self._gaps, frame.time - self._last]
                self._gaps = {min(gaps), max(gaps)}
            self._last = frame.time
            yield frame

    @property
    def varies(self) -> bool:
        return bool(self._gaps) and max(self._gaps) > Fraction(7, 4) * min(self._gaps)
