"""Draws what takes the place of an excluded episode's rows and steps."""

from collections.abc import Callable, Sequence

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array

_ATTEMPTS = 64

Draw = Callable[[Array], Sequence[Array]]  # from random numbers to columns, of which the first has the episodes


def redrawn(key: np.uint64, counters: Array, excluded: Array, from_all: Draw, from_the_rest: Draw) -> Array:
    """The (columns, counters) of draws outside the `excluded` episodes.

    Drawing from all until one will do means that excluding a further episode changes only the draws that hit it.
    `from_the_rest` bounds the work where nearly all are excluded.
    """

    def numbers(attempt: int, some: Array) -> Array:
        return hashing.below(hashing.draw(key, attempt), some, 1 << 62)

    columns = np.array(from_all(numbers(0, counters)))
    for attempt in range(1, _ATTEMPTS + 1):
        if not len(rows := excluded[columns[0]].nonzero()[0]):
            break
        columns[:, rows] = (from_all if attempt < _ATTEMPTS else from_the_rest)(numbers(attempt, counters[rows]))
    return columns


class UniformSteps:
    """All steps of some episodes, each equally likely."""

    def __init__(self, lengths: Array, excluded: Array | None) -> None:
        self._lengths, self._ends, self._excluded = lengths, lengths.cumsum(), excluded
        if excluded is not None:
            self._rest: UniformSteps = UniformSteps(lengths * ~excluded, None)

    def draw(self, key: np.uint64, counters: Array) -> tuple[Array, Array]:
        """An episode and a step for each counter."""
        episodes, steps = self._at(hashing.below(key, counters, self._ends[-1]))
        if self._excluded is not None and (hit := self._excluded[episodes]).any():
            again = hashing.make_key(int(key), "exclude")
            episodes[hit], steps[hit] = redrawn(again, counters[hit], self._excluded, self._at, self._rest._at)
        return episodes, steps

    def _at(self, numbers: Array) -> tuple[Array, Array]:
        places = numbers % self._ends[-1]
        episodes = self._ends.searchsorted(places, side="right")
        return episodes, places - self._ends[episodes] + self._lengths[episodes]
