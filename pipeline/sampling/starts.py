"""Where the windows of each episode may start."""

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array
from pipeline.sampling.ranges import Ranges
from pipeline.sampling.window import Window


class Starts:
    """The valid starts of the `episodes` that have any. Each one's `counts` starts are numbered from 0, in order.

    `which` always indexes `episodes`.
    """

    def __init__(self, lengths: Array, window: Window, tile: bool, rates: Array | None) -> None:
        self._window, self._tile = window, tile
        first, counts = window.valid_starts(lengths, tile, rates)
        self.episodes = counts.nonzero()[0]
        everything = len(self.episodes) == len(lengths)
        self._first, self.counts = (first, counts) if everything else (first[self.episodes], counts[self.episodes])

    def at(self, which: Array, numbers: Array | int) -> Array:
        from_first = self._window.tile_start(np.asarray(numbers)) if self._tile else numbers
        return np.asarray(self._first[which] + from_first)

    def count_below(self, which: Array, steps: Array) -> Array:
        steps = (steps - self._first[which]).clip(0)
        return np.asarray(np.minimum(self._window.tiles_among(steps) if self._tile else steps, self.counts[which]))

    def digest(self) -> str:
        """Names the starts themselves, so that two windows with the same starts share their states."""
        return self.digest_of(self.episodes, self._first, self.counts)

    def digest_of(self, episodes: Array, firsts: Array, counts: Array) -> str:
        spacing = [self._window.length, self._window.stride] if self._tile else []
        return hashing.digest(episodes, firsts, counts, np.array(spacing, np.int64))


class SelectedStarts:
    """Those of the valid starts that lie in some ranges, with the methods of `Starts`.

    Numbered through all episodes, a valid start has a *place*, and a selected one also a *rank*. The selected ones
    form runs, in which both go up together.
    """

    def __init__(self, valid: Starts, selected: Ranges) -> None:
        self._valid, self._first_places = valid, valid.counts.cumsum() - valid.counts
        owners, first, stop = selected.of_episodes(valid.episodes)
        low, high = valid.count_below(owners, first), valid.count_below(owners, stop)
        has_starts = low < high
        owners, low, self._sizes = owners[has_starts], low[has_starts], (high - low)[has_starts]
        self._places, self._ranks = self._first_places[owners] + low, self._sizes.cumsum() - self._sizes
        self._digest = valid.digest_of(valid.episodes[owners], valid.at(owners, low), self._sizes)
        self._owners, first_runs = np.unique(owners, return_index=True)
        self._first_ranks = self._ranks[first_runs]
        self.episodes, self.counts = valid.episodes[self._owners], np.diff(self._first_ranks, append=self._sizes.sum())

    def at(self, which: Array, numbers: Array | int) -> Array:
        owners, ranks = self._owners[which], self._first_ranks[which] + numbers
        runs = self._ranks.searchsorted(ranks, side="right") - 1
        places = self._places[runs] + ranks - self._ranks[runs]
        return self._valid.at(owners, places - self._first_places[owners])

    def count_below(self, which: Array, steps: Array) -> Array:
        owners = self._owners[which]
        places = self._first_places[owners] + self._valid.count_below(owners, steps)
        runs = (self._places.searchsorted(places, side="right") - 1).clip(0)
        ranks = self._ranks[runs] + (places - self._places[runs]).clip(0, self._sizes[runs])
        return np.asarray(ranks - self._first_ranks[which])

    def digest(self) -> str:
        return self._digest
