"""What Minari's ways of storing episodes have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Column(NamedTuple):
    length: int
    step_bytes: int
    read: Callable[[int, int], Any]


class Storage(Protocol):
    def numbers(self) -> list[int]:
        """Those of the episodes that are there."""

    def attributes(self, number: int) -> dict[str, Any]: ...

    def columns(self, number: int, wanted: Callable[[str], bool]) -> dict[str, Column | None]:
        """By their names in the dataset. One that is not wanted is not looked at, and is None."""

    def close(self) -> None: ...


def is_transition(name: str) -> bool:
    """Whether a field belongs between two observations, and so has one value less."""
    return name.partition("/")[0] in ("actions", "rewards", "terminations", "truncations")
