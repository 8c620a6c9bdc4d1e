"""What reads have taken."""

from collections.abc import Sequence
from typing import NamedTuple


class Cost(NamedTuple):
    bytes_read: int = 0  # of the shards
    frames_decoded: int = 0
    frames_cached: int = 0
    bytes_cached: int = 0  # of those frames

    def share(self, number: int, count: int) -> "Cost":
        """One of `count` even shares that add up to it. The frames of both kinds together are shared evenly too."""
        read, decoded, _, cached_bytes = ((amount + number) // count for amount in self)
        frames = (self.frames_decoded + self.frames_cached + number) // count
        return Cost(read, decoded, frames - decoded, cached_bytes)


def total(costs: Sequence[Cost]) -> Cost:
    return costs[0] if len(costs) == 1 else Cost(*map(sum, zip(*costs, strict=True)))
