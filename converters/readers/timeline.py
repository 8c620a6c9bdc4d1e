"""Finds an episode's number of steps by what its fields agree on."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

_STEP_WORDS = re.compile(
    r"(?i)(?<![a-z])(act(ion)?s?|obs(ervations?)?|states?|rewards?|discounts?|dones?|terminals?|timeouts?|terminat\w+|"
    r"truncat\w+|is_(first|last|terminal)|step_type|timestamps?|qpos|qvel|frames?|video)(?![a-z])"
)
_SIDE_WORDS = re.compile(r"(?i)(?<![a-z])(meta(data)?|weights?|bias|audio|sound|wave(form)?|calib\w*|init\w*)(?![a-z])")
_STRONG_VOTE = 4
_LONGEST_VECTOR = 64  # a longer list is unlikely to have the episode's length by chance


class Column(NamedTuple):
    """What is known of an array before it is read."""

    shape: tuple[int, ...]
    holds_frames: bool

    @classmethod
    def of(cls, array: Any) -> "Column":
        is_pixels = array.dtype.name in ("uint8", "uint16") and len(array.shape) > 2
        return cls(tuple(array.shape), is_pixels or getattr(array, "holds_frames", False))

    @property
    def is_one_picture(self) -> bool:
        return self.holds_frames and len(self.shape) == 3 and self.shape[2] in (1, 3, 4) and min(self.shape[:2]) > 4


def is_named_like_steps(name: str) -> bool:
    return bool(_STEP_WORDS.search(name)) and not _SIDE_WORDS.search(name)


def step_words(name: str) -> tuple[str, ...]:
    return tuple(match[0].lower() for match in _STEP_WORDS.finditer(name))


def ranked_lengths(columns: Mapping[str, Column]) -> list[int]:
    """The lengths that occur, by their votes. The size of an array only breaks a tie."""
    ballots: dict[int, dict[str, float]] = {}
    for name, column in columns.items():
        is_strong = is_named_like_steps(name) or (column.holds_frames and not column.is_one_picture)
        vote = _STRONG_VOTE if is_strong else 0.1 if _SIDE_WORDS.search(name) else 1
        voter = name if is_strong else name.partition("/")[0]  # all the layers of a network have one voice
        ballots.setdefault(column.shape[0], {})[voter] = vote

    def support(length: int) -> tuple[bool, float, int]:
        sizes = (math.prod(column.shape) for column in columns.values() if column.shape[0] == length)
        return length > 0, sum(ballots[length].values()), max(sizes)

    return sorted(ballots, key=support, reverse=True)


def may_be_vector(name: str, steps: int) -> bool:
    """Whether a list with one number per step could as well be one vector for the episode."""
    return not is_named_like_steps(name) and steps > 1 and (steps <= _LONGEST_VECTOR or "goal" in name)
