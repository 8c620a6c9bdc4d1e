"""What lies behind an `EpisodeSource`."""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pipeline.base.types import Array
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Request

# Fills each field's (rows, steps, ...) array, or (rows, ...) if it is per episode, and returns the bytes read.
Reading = Callable[[Mapping[str, Array]], int]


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

    def plan(self, request: Request) -> Reading:
        """Does all of a read that needs no I/O."""
        return functools.partial(self.read_into, request)  # type: ignore[attr-defined]

    @abc.abstractmethod
    def scales(self, field: str) -> bool:
        """Whether a request may have a scaling for this field."""

    @abc.abstractmethod
    def close(self) -> None: ...


def in_turn(readings: Sequence[Reading]) -> Reading:
    return lambda out: sum(reading(out) for reading in readings)


def executors_of(backings: Iterable[Backing]) -> str:
    return ", ".join(sorted({backing.executor for backing in backings}))
