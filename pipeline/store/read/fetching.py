"""What makes a plan's bytes available to an executor."""

import abc
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipeline.files.location import Location
from pipeline.store.read.extents import Extents
from pipeline.store.read.plan import ReadPlan


class ShardFile(NamedTuple):
    directory: Location
    name: str
    size: int

    @property
    def location(self) -> Location:
        return self.directory / self.name


# Some or all of a plan's rows, their bytes, and how many bytes fetching has moved, if it moves any.
Fetched = tuple[ReadPlan, Extents, int | None]


class FetchError(Exception):
    """A shard cannot be had. The cause is the OSError."""

    def __init__(self, shard: int) -> None:
        super().__init__(shard)
        self.shard = shard


class Fetcher(abc.ABC):
    def __init__(self, files: Sequence[ShardFile]) -> None:
        self.files = files

    @abc.abstractmethod
    def fetch(self, plan: ReadPlan) -> Iterable[Fetched]:
        """Covers each row once, or raises `FetchError`."""

    def release(self) -> None:  # noqa: B027
        """Lets go of what it keeps between reads."""
