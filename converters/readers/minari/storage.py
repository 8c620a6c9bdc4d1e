"""What Minari's ways of storing episodes have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class StoredColumn(NamedTuple):
    length: int
    step_bytes: int
    read: Callable[[int, int], Any]


class EpisodeStorage(Protocol):
    def numbers(self) -> list[int]:
        """Those of the episodes that are there."""

    def attributes(self, number: int) -> dict[str, Any]: ...

    def columns(self, number: int) -> dict[str, Callable[[], StoredColumn]]:
        """By their names in the dataset. Each is opened by itself, so that a bad one can be dropped."""


def is_transition(name: str) -> bool:
    """Whether a field belongs between two observations, and so has one value less."""
    return name.partition("/")[0] in ("actions", "rewards", "terminations", "truncations")
