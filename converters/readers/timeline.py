"""What fields' shapes and files' numbers show of an episode's steps."""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

_STEP_WORDS = re.compile(
    r"(?i)(?<![a-z])(act(ion)?s?|obs(ervations?)?|states?|rewards?|discounts?|dones?|terminals?|timeouts?|terminat\w+|"
    r"truncat\w+|is_(first|last|terminal)|step_type|timestamps?|qpos|qvel|frames?|video)(?![a-z])"
)
_SIDE_WORDS = re.compile(r"(?i)(?<![a-z])(meta(data)?|weights?|bias|audio|sound|wave(form)?|calib\w*|init\w*)(?![a-z])")
_STRONG_VOTE = 4
_JITTER = Decimal("2.5")  # times the usual rise, where files' numbers are times
_LONGEST_VECTOR = 64  # a longer list is unlikely to have the episode's length by chance


class ArrayInfo(NamedTuple):
    """What is known of an array before it is read."""

    shape: tuple[int, ...]
    holds_frames: bool

    @classmethod
    def of(cls, array: Any) -> "ArrayInfo":
        is_pixels = array.dtype.name in ("uint8", "uint16") and len(array.shape) > 2
        return cls(tuple(array.shape), is_pixels or getattr(array, "holds_frames", False))

    @property
    def is_one_picture(self) -> bool:
        return self.holds_frames and len(self.shape) == 3 and self.shape[2] in (1, 3, 4) and min(self.shape[:2]) > 4


def is_named_like_steps(name: str) -> bool:
    return bool(_STEP_WORDS.search(name)) and not _SIDE_WORDS.search(name)


def step_words(name: str) -> tuple[str, ...]:
    return tuple(match[0].lower() for match in _STEP_WORDS.finditer(name))


def ranked_lengths(columns: Mapping[str, ArrayInfo]) -> list[int]:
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


def is_one_step(columns: Mapping[str, ArrayInfo], scalars: Iterable[str]) -> bool:
    """Whether these are a picture or vectors of one step, whose entries would otherwise be taken for steps."""
    of_steps = [column.shape for name, column in columns.items() if is_named_like_steps(name)]
    has_frames = any(column.holds_frames and not column.is_one_picture for column in columns.values())
    if has_frames or any(len(shape) == 2 for shape in of_steps):
        return False
    lengths = [shape[0] for shape in of_steps] or [0]
    has_picture = any(column.is_one_picture for column in columns.values())
    return has_picture or max(lengths) - min(lengths) > 1 or any(map(is_named_like_steps, scalars))


def gaps(numbers: Sequence[Decimal]) -> set[int]:
    """The steps whose files do not follow the one before. The numbers count, rise evenly, or are times that jitter."""
    rises = [after - before for before, after in itertools.pairwise(numbers)]
    forward = [rise for rise in rises if rise > 0] or [Decimal(1)]
    least = min(forward)
    is_regular = least == 1 or 2 * forward.count(least) > len(forward)
    most = least * 3 / 2 if is_regular else _JITTER * statistics.median_low(forward)
    return {step for step, rise in enumerate(rises, 1) if not 0 <= rise <= most}
