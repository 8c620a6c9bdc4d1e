"""What every kind of input is turned into."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.store.toolkit import EncodedImages, Field, video

PIECE_BYTES = 16 << 20
_VARIABLE_STEP = 1 << 18  # a guess at a step whose size varies, to size the reads


class Lineage(NamedTuple):
    """What slicing has made of a transform's input: which of its steps are left, and their rate."""

    steps: range | None  # unknown once the length was changed in another way
    fps: float | None

    def sliced(self, steps: slice, length: int) -> "Lineage":
        known = self.steps_for(length)
        return Lineage(None if known is None else known[steps], _rate_of(self.fps, steps))

    def steps_for(self, length: int) -> range | None:
        return self.steps if self.steps is not None and len(self.steps) == length else None


def _rate_of(fps: float | None, steps: slice) -> float | None:
    return fps and fps / abs(steps.step or 1)


@dataclass
class Episode:
    """What a `reader` yields, and a `transform` takes and returns. `len` counts steps, and `episode[:-1]` slices.

        converters.Episode({"latent": latents, "action": episode.steps["action"]}, episode.metadata, fps=episode.fps)

    Args:
        steps: The per-step values by name, each with a time axis.
        metadata: The per-episode values by name.
        file_name: The path of its input: the file where it begins, a folder of frames, or a dataset.
        fps: Its steps per second, where that is known.
        lineage: Which steps of the input it holds. The converter sets it, and slicing keeps it right.
    """

    steps: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    file_name: str = field(default="", compare=False)
    fps: float | None = field(default=None, compare=False)
    lineage: Lineage | None = field(default=None, compare=False, repr=False)

    def __len__(self) -> int:
        return min(map(len, self.steps.values()), default=0)

    def __getitem__(self, steps: slice) -> "Episode":
        if not isinstance(steps, slice):
            raise TypeError(f"An episode takes a slice. For a field, use episode.steps[{steps!r}] or .metadata.")
        sliced = {name: values[steps] for name, values in self.steps.items()}
        lineage = self.lineage and self.lineage.sliced(steps, len(self))
        return Episode(sliced, dict(self.metadata), self.file_name, _rate_of(self.fps, steps), lineage)

    @property
    def input_steps(self) -> range | None:
        """Which steps of a transform's input it holds, if it was only sliced."""
        return self.lineage and self.lineage.steps_for(len(self))


Transform = Callable[[Episode], Episode | Iterable[Episode] | None]
Reader = Callable[[Path], Episode | Iterable[Episode | Iterable[Episode]] | None]


def stretches(length: int, fields: Mapping[str, Field]) -> Iterator[tuple[int, int]]:
    """Cuts an episode into pieces, as (start, stop). An empty one has one piece."""
    step_bytes = sum(field.nbytes if field.is_fixed else _VARIABLE_STEP for field in fields.values() if field.per_step)
    at_once = max(1, PIECE_BYTES // max(step_bytes, 1))
    return ((start, min(start + at_once, length)) for start in range(0, max(length, 1), at_once))


def joined(pieces: Iterable[Episode]) -> Episode:
    first, *rest = pieces
    if not rest:
        return first
    return Episode(
        {name: concatenated([p.steps[name] for p in (first, *rest)]) for name in first.steps},
        first.metadata,
        fps=first.fps,
    )


def concatenated(parts: Sequence[Any]) -> Any:
    if all(isinstance(part, video.EncodedVideo) for part in parts):
        return video.EncodedVideo((clip for part in parts for clip in part.clips), codec=parts[0].codec)
    parts = [np.asarray(part) if isinstance(part, video.EncodedVideo) else part for part in parts]
    if all(isinstance(part, EncodedImages) for part in parts):
        files = [file for part in parts for file in part.files]
        turns = [turn for part in parts for turn in part.orientations]
        return EncodedImages(files, np.result_type(*{p.dtype for p in parts}), max(p.channels for p in parts), turns)
    if all(isinstance(part, np.ndarray) and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return np.concatenate(parts)
    return [value for part in parts for value in part]
