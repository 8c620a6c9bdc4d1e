"""Sets of steps, in memory that follows the number of ranges."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array


class Ranges(NamedTuple):
    """Steps `first` to `stop - 1` of an episode, an entry per range."""

    episode: Array
    first: Array
    stop: Array

    def of_episodes(self, chosen: Array) -> "Ranges":
        """The ranges of these episodes, which are numbered anew. They must be sorted, as `union` leaves them."""
        low, high = (self.episode.searchsorted(chosen, side=side) for side in ("left", "right"))
        kept = spread(low, high - low)
        return Ranges(np.repeat(np.arange(len(chosen)), high - low), self.first[kept], self.stop[kept])


def everything(lengths: Array) -> Ranges:
    episodes = lengths.nonzero()[0]
    return Ranges(episodes, np.zeros_like(episodes), lengths[episodes])


def where(episodes: Array, first: int, mask: Array) -> Ranges:
    """The true steps of a mask, whose rows are these episodes' steps from `first` on."""
    rows, edges = np.diff(mask, axis=1, prepend=False, append=False).nonzero()
    return Ranges(episodes[rows[::2]], first + edges[::2], first + edges[1::2])


def union(parts: Iterable[Ranges]) -> Ranges:
    """In order, and with no two that touch."""
    return _covered(parts, times=1)


def intersection(one: Ranges, other: Ranges) -> Ranges:
    """Of two unions."""
    return _covered([one, other], times=2)


def spread(firsts: Array, counts: Array) -> Array:
    """`range(first, first + count)` for each pair, end to end."""
    ends = counts.cumsum()
    return np.asarray((firsts - ends + counts).repeat(counts) + np.arange(ends[-1] if len(ends) else 0))


def _covered(parts: Iterable[Ranges], times: int) -> Ranges:
    """The steps that lie in at least that many ranges."""
    nothing = Ranges(*np.zeros((3, 0), np.int64))
    episode, first, stop = map(np.concatenate, zip(nothing, *parts, strict=True))
    episodes, edges, changes = np.tile(episode, 2), np.append(first, stop), np.repeat([1, -1], len(first))
    order = np.lexsort((edges, episodes))  # it is stable, so a range opens before one that it touches closes
    turns = order[np.diff(changes[order].cumsum() >= times, prepend=False)]
    opening, closing = turns[::2], turns[1::2]
    real = edges[opening] < edges[closing]
    return Ranges(episodes[opening[real]], edges[opening[real]], edges[closing[real]])
