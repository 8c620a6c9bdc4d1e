"""What every kind of input is turned into."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import DataError
from pipeline.store.toolkit import EncodedImages

PIECE_BYTES = 16 << 20
SKIP_ADVICE = "Pass --on-error skip to leave such episodes out."


@dataclass
class Episode:
    """Per-step values, each with a time axis, and per-episode values. `episode[:-1]` slices all the steps."""

    steps: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return min(map(len, self.steps.values()), default=0)

    def __getitem__(self, steps: slice) -> "Episode":
        if not isinstance(steps, slice):
            raise TypeError(f"An episode takes a slice. For a field, use episode.steps[{steps!r}] or .metadata.")
        return Episode({name: values[steps] for name, values in self.steps.items()}, dict(self.metadata))


Transform = Callable[[Episode], Episode | None]


class Entry(NamedTuple):
    """An episode that is not decoded yet. `load` gives it in consecutive pieces, or raises DataError."""

    where: str
    load: Callable[[], Iterable[Episode]]
    steps: int | None = None  # roughly, if it comes in several pieces


class LocatedError(DataError):
    """Moves the blame for its cause from the start of an episode to one of the episode's files or records."""

    def __init__(self, where: str, remark: str = "") -> None:
        super().__init__(where, remark)
        self.where, self.remark = where, remark


def failed(where: str, error: Exception) -> Entry:
    def load() -> Iterable[Episode]:
        raise error

    return Entry(where, load)


def joined(pieces: Iterable[Episode]) -> Episode:
    first, *rest = pieces
    if not rest:
        return first
    return Episode(
        {name: concatenated([p.steps[name] for p in (first, *rest)]) for name in first.steps}, first.metadata
    )


def concatenated(parts: Sequence[Any]) -> Any:
    if all(isinstance(part, EncodedImages) for part in parts):
        files = [file for part in parts for file in part.files]
        return EncodedImages(files, np.result_type(*{p.dtype for p in parts}), max(p.channels for p in parts))
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [value for part in parts for value in part]
