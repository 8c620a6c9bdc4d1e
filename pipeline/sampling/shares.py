"""Divides the places of an epoch among episodes."""

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array


class EqualShares:
    """Episode `i` has `counts[i]` items, or one if there are no counts. An epoch has each item once."""

    def __init__(self, episodes: int, counts: Array | None) -> None:
        self._counts, self._ends = counts, None if counts is None else counts.cumsum()
        self.size = episodes if counts is None else int(counts.sum())

    def items_at(self, epochs: Array, places: Array) -> tuple[Array, Array]:
        """Each place's episode, and the number of its item there."""
        if self._ends is None or self._counts is None:
            return places, np.zeros_like(places)
        which = self._ends.searchsorted(places, side="right")
        return which, places - self._ends[which] + self._counts[which]


class WeightedShares:
    """As `EqualShares`, but each item is as long as its episode's weight.

    The items lie end to end, and an epoch's places are evenly spaced along them from a random point. So an item comes
    as often as its share of the epoch says, rounded up or down: far more evenly than by independent draws.
    """

    def __init__(self, key: np.uint64, weights: Array, counts: Array | None) -> None:
        self._key, self._weights = key, weights / (weights.max(initial=0) or 1)
        self._counts = np.broadcast_to(1, len(weights)) if counts is None else counts
        self._edges = np.append(0, (self._weights * self._counts).cumsum())
        self.size = int(self._counts[weights > 0].sum())

    def items_at(self, epochs: Array, places: Array) -> tuple[Array, Array]:
        total = self._edges[-1]
        points = np.minimum((places + hashing.uniform(self._key, epochs)) * (total / self.size), np.nextafter(total, 0))
        which = self._edges.searchsorted(points, side="right") - 1
        numbers = ((points - self._edges[which]) / self._weights[which]).astype(np.int64)
        return which, np.minimum(numbers, self._counts[which] - 1)
