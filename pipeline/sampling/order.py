"""The endless stream of windows from one source."""

from functools import cached_property

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array
from pipeline.sampling.permutation import permute
from pipeline.sampling.window import Window

MODES = ("episode", "window", "tile")


class Order:
    """Holds a few integers per episode, however many windows there are."""

    def __init__(self, lengths: Array, window: Window, sampling: str, shuffle: bool, seed: int, name: str) -> None:
        self._window, self._sampling, self._shuffle = window, sampling, shuffle
        self._order_key, self._start_key = (hashing.make_key(seed, purpose, name) for purpose in ("order", "start"))
        first, count = window.valid_starts(lengths, tile=sampling == "tile")
        self._episodes = count.nonzero()[0]
        everything = len(self._episodes) == len(lengths)
        self._first, self._count = (first, count) if everything else (first[self._episodes], count[self._episodes])
        self._ends = None if sampling == "episode" else self._count.cumsum()
        self.left_out = len(lengths) - len(self._episodes)
        self.epoch_size = len(self._episodes) if sampling == "episode" else int(self._count.sum())

    @cached_property
    def starts_digest(self) -> str:
        """Names the valid starts themselves, so that two windows with the same starts share their states."""
        spacing = [self._window.length, self._window.stride] if self._sampling == "tile" else []
        return hashing.digest(self._episodes, self._first, self._count, np.array(spacing, np.int64))

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """The episode and start of each sample."""
        epochs, places = np.divmod(samples, self.epoch_size)
        if self._shuffle:
            places = permute(self._order_key, epochs, places, self.epoch_size)
        if self._ends is None:
            which, number = places, hashing.below(self._start_key, samples, self._count[places])
        else:
            which = self._ends.searchsorted(places, side="right")
            number = places - self._ends[which] + self._count[which]
        if self._sampling == "tile":
            number = self._window.tile_start(number)
        return self._episodes[which], self._first[which] + number
