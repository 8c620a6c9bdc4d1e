"""What callers ask a store for."""

from collections.abc import Mapping
from typing import NamedTuple

from pipeline.base.types import Array
from pipeline.store.read.frame_cache import CachedField


class Request(NamedTuple):
    """Windows of some episodes, a row each.

    `steps` has the int64 (rows, steps) to read of each field, or None for a per-episode field. A step outside its
    episode gives zeros with `zero_pad`, and otherwise the nearest step. A row whose episode is -1 is left alone.
    `scalings` turn uint8 fields into float32 on the way; see `plan.scaling_table`.
    """

    episodes: Array
    steps: Mapping[str, Array | None]
    zero_pad: bool = False
    scalings: Mapping[str, Array] = {}
    numbers: Array | None = None  # what errors call the episodes, if the caller numbers them otherwise
    cached: Mapping[str, CachedField] = {}
    whole_groups: Array | None = None  # by row: whether a sink also gets the rest of each video group that is decoded

    def renumbered(self, episodes: Array) -> "Request":
        """The same request, for what lies beneath a view."""
        numbers = self.episodes if self.numbers is None else self.numbers
        return Request(episodes, self.steps, self.zero_pad, self.scalings, numbers, self.cached)
