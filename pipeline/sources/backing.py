"""What lies behind an `EpisodeSource`."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.base.types import Array
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.store import Store


class Backing(abc.ABC):
    """Numbered episodes with the same fields: a dataset, or something made of others. It trusts its callers."""

    path: str
    fields: Mapping[str, Field]
    attributes: dict[str, Any]
    executor: str

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def lengths(self) -> Array: ...

    @property
    @abc.abstractmethod
    def ids(self) -> Array: ...

    @property
    @abc.abstractmethod
    def fps(self) -> Array: ...

    @property
    @abc.abstractmethod
    def earlier_sizes(self) -> list[int]:
        """How many episodes it would have had before each append, as far as it can tell."""

    def in_store(self) -> tuple[Store, Array] | None:
        """If these are all episodes of one dataset: that, and their numbers in it."""
        return None

    @abc.abstractmethod
    def plan(self, request: Request) -> Reading:
        """Does all of a read that needs no I/O."""

    @abc.abstractmethod
    def scales(self, field: str) -> bool:
        """Whether a request may have a scaling for this field."""

    def has_record_per_step(self, field: str) -> bool:
        """Whether a field's steps cost as little one by one as they do in windows."""
        found = self.in_store()
        group = found[0].layout.group_of.get(field) if found else None
        kind = self.fields[field]
        return group is not None and group.steps_per_record == 1 and kind.per_step and not kind.coder.holds_video

    @abc.abstractmethod
    def close(self) -> None: ...


def in_turn(readings: Sequence[Reading]) -> Reading:
    return lambda out: sum(reading(out) for reading in readings)


def executors_of(backings: Iterable[Backing]) -> str:
    return ", ".join(sorted({backing.executor for backing in backings}))
