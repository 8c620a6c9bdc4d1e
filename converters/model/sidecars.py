"""Sidecars: the files beside a video or a photo that hold its caption, its description or its log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from converters.model.tar import key_of
from pipeline.files.location import Location, Stat
from pipeline.store.toolkit import Field

ARRAYS = (".npy", ".npz")
LOGS = (".jsonl", ".ndjson", ".csv", ".tsv", *ARRAYS)
SUFFIXES = (".txt", ".json", ".cls", *LOGS)

Key = tuple[str, ...]  # of a value in a file: a column, or a path through JSON objects


def bases(media: str) -> tuple[str, str, str]:
    """What a sidecar's name may begin with. For a.left.mp4 that is itself, a.left, and a, which all cameras share."""
    return media, media.rpartition(".")[0] or media, key_of(media)


class Naming(NamedTuple):
    """How a sidecar's name follows from its video's."""

    base: int  # which of `bases`
    tag: str  # as in NAME.actions.npy
    suffix: str  # as it is written

    @property
    def is_shared(self) -> bool:
        return self.base == 2

    def beside(self, media: Location) -> Location:
        return media.parent / f"{bases(media.name)[self.base]}{self.tag and '.'}{self.tag}{self.suffix}"


class Sidecar(NamedTuple):
    name: str
    stat: Stat
    media: str  # the name of its video or photo
    naming: Naming


class Sidecars(tuple[Sidecar, ...]):
    """An input's. Workers are sent none, since there may be millions: they find each by its `Naming`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Sidecars, ()


@dataclass(frozen=True)
class SidecarKind:
    """All the sidecars that give the same fields, one for each episode."""

    camera: str
    tag: str
    suffix: str
    namings: Sequence[Naming] = ()
    fields: Mapping[Key, tuple[str, Field]] = field(default_factory=dict, compare=False)  # with their names
    is_sampled: bool = False  # whether some files have had no say in `fields`


class SidecarPlan(NamedTuple):
    kinds: Sequence[SidecarKind]
    blanks: Mapping[str, Field]  # the dataset's per-episode fields that an append has no values for
    unseen: Sequence[str]  # per-step fields that no log in the sample has
