"""What callers ask a store for."""

from collections.abc import Mapping
from typing import NamedTuple

from pipeline.base.types import Array
from pipeline.store.read.frame_cache import CachedField


class Request(NamedTuple):
    """Windows of some episodes, a row each.

    `steps` has the int64 (rows, steps) to read of each field, or None for a per-episode field. A step outside its
    episode gives zeros with `zero_pad`, which may name only some fields, and otherwise the nearest step. A row whose
    episode is -1 is left alone.
    `scalings` turn uint8 fields into float32 on the way; see `plan.scaling_table`.
    """

    episodes: Array
    steps: Mapping[str, Array | None]
    zero_pad: bool | frozenset[str] = False
    scalings: Mapping[str, Array] = {}
    cached: Mapping[str, CachedField] = {}
    whole_groups: Array | None = None  # by row: whether a sink also gets the rest of each video group that is decoded

    def pads_with_zeros(self, field: str) -> bool:
        return self.zero_pad if isinstance(self.zero_pad, bool) else field in self.zero_pad
