"""What reads have taken."""

from collections.abc import Iterable
from typing import NamedTuple


class Cost(NamedTuple):
    bytes_read: int = 0  # of the shards
    frames_decoded: int = 0
    frames_cached: int = 0
    bytes_cached: int = 0  # of those frames


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))
