"""The endless stream of windows from one source."""

import functools

import numpy as np

from pipeline.base import hashing
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.sampling.exclusion import redrawn
from pipeline.sampling.permutation import permute
from pipeline.sampling.ranges import Ranges
from pipeline.sampling.shares import EqualShares, WeightedShares
from pipeline.sampling.starts import SelectedStarts, Starts
from pipeline.sampling.window import Window

MODES = ("episode", "window", "tile")


class Order:
    """Holds a few integers per episode and per selected range, however many windows there are.

    `rates` are the episodes' steps per second, for a window with `fps`.
    """

    def __init__(
        self,
        lengths: Array,
        window: Window,
        sampling: str,
        shuffle: bool,
        seed: int,
        name: str,
        *,
        rates: Array | None = None,
        selected: Ranges | None = None,
        weights: Array | None = None,
        excluded: Array | None = None,
    ) -> None:
        self._lengths, self._window, self._sampling, self._shuffle = lengths, window, sampling, shuffle
        self._keys = {
            use: hashing.make_key(seed, use, name) for use in ("order", "start", "stride", "weights", "exclude")
        }
        self._strides = np.array(window.strides)
        self._reaches = self._strides * (window.length - 1)
        valid = Starts(lengths, window, sampling == "tile", rates)
        self._starts = valid if selected is None else SelectedStarts(valid, selected)
        self.episodes = self._starts.episodes  # those that have a start
        counts = None if sampling == "episode" else self._starts.counts
        self._shares = (
            EqualShares(len(self.episodes), counts)
            if weights is None
            else WeightedShares(self._keys["weights"], weights[self.episodes], counts)
        )
        self.epoch_size, self._excluded = self._shares.size, excluded
        if excluded is not None:
            kept = np.where(excluded, 0.0, 1 if weights is None else weights)[self.episodes]
            self._shares_of_rest = WeightedShares(self._keys["weights"], kept, counts)

    @cached_property
    def starts_digest(self) -> str:
        return self._starts.digest()

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The episode and start of each sample."""
        return self.windows(samples)[:2]

    def windows(self, samples: Array) -> tuple[Array, Array, Array]:
        """The episode, start and stride of each sample."""
        epochs, places = np.divmod(samples, self.epoch_size)
        if self._shuffle:
            places = permute(self._keys["order"], epochs, places, self.epoch_size)
        return self._windows_of(samples, *self._shares.items_at(epochs, places))

    def replacements(self, samples: Array) -> Array:
        """As `windows`, for samples whose own episode is excluded. Each of the others keeps its share."""
        assert self._excluded is not None

        def draw(shares: EqualShares | WeightedShares, numbers: Array) -> tuple[Array, Array, Array]:
            return self._windows_of(numbers, *shares.items_at(*np.divmod(numbers, shares.size)))

        from_all, from_the_rest = (functools.partial(draw, own) for own in (self._shares, self._shares_of_rest))
        return redrawn(self._keys["exclude"], samples, self._excluded, from_all, from_the_rest)

    def _windows_of(self, samples: Array, which: Array, numbers: Array) -> tuple[Array, Array, Array]:
        if self._sampling == "episode":
            if self._window.draws_stride and self._window.starts == "fit":
                return self._stride_then_start(samples, which)
            numbers = hashing.below(self._keys["start"], samples, self._starts.counts[which])
        episodes, starts = self.episodes[which], self._starts.at(which, numbers)
        return episodes, starts, self._strides[self._choose_stride(samples, episodes, starts)]

    def _stride_then_start(self, samples: Array, which: Array) -> tuple[Array, Array, Array]:
        """Drawing the start first would favour the small strides, which fit at more starts."""
        episodes = self.episodes[which]
        choices = self._choose_stride(samples, episodes, self._starts.at(which, 0))
        fitting = self._starts.count_below(which, self._lengths[episodes] - self._reaches[choices])
        numbers = hashing.below(self._keys["start"], samples, fitting.clip(1))  # a padded episode has the start 0
        return episodes, self._starts.at(which, numbers), self._strides[choices]

    def _choose_stride(self, samples: Array, episodes: Array, starts: Array) -> Array:
        """The number of a random stride that fits at each start, or of the smallest where none does."""
        if len(self._strides) == 1:
            return np.zeros_like(samples)
        fitting = self._reaches.searchsorted(self._lengths[episodes] - starts)
        return hashing.below(self._keys["stride"], samples, fitting.clip(1))
