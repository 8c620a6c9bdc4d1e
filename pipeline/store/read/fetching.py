"""What makes a plan's bytes available to an executor."""

import abc
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.base.threads import Pool
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.read.budget import Share
from pipeline.store.read.extents import Extents
from pipeline.store.read.plan import ReadPlan
from pipeline.store.read.spans import Span, spans


class ShardFile(NamedTuple):
    directory: Location
    name: str
    size: int
    checksum: str = ""
    dataset: str = ""  # the same for all shards of a dataset, and after an append

    @property
    def location(self) -> Location:
        return self.directory / self.name

    @property
    def path(self) -> str:
        return f"{self.directory.path}/{self.name}"


# Some or all of a plan's rows, their bytes, and how many bytes fetching has moved, if it moves any.
Fetched = tuple[ReadPlan, Extents, int | None]

# The plans of one read, each of which follows from the bytes of those before it: fields of a fixed size and offsets,
# then listed records, then a video's packets. It is given the fetcher that has those bytes.
Stages = Callable[["Fetcher"], Iterator[ReadPlan]]


class FetchError(Exception):
    """A shard cannot be had. The cause is the OSError."""

    def __init__(self, shard: int) -> None:
        super().__init__(shard)
        self.shard = shard


class RowError(Exception):
    """One row cannot be read. Whoever knows the row's episode raises `kind`, with that before `problem`."""

    def __init__(self, row: int, kind: type[Exception], problem: str) -> None:
        super().__init__(row, kind, problem)
        self.row, self.kind, self.problem = row, kind, problem


class Means(NamedTuple):
    """What a head start may use: threads for whatever would block, and memory."""

    helpers: Pool
    share: Share


class HeadStart(Protocol):
    """The fetching for a read, begun before the read."""

    def wait(self) -> "Fetcher | None":
        """A fetcher that has the read's bytes, or None for the usual one. It may raise `FetchError`."""

    def cancel(self) -> None: ...


class Fetcher(abc.ABC):
    largest_hole = mmap.PAGESIZE  # between the records of a window, that is fetched with them

    def __init__(self, files: Sequence[ShardFile]) -> None:
        self.files = files

    @cached_property
    def sizes(self) -> Array:
        return np.array([file.size for file in self.files], np.int64)

    def spans(self, plan: ReadPlan) -> list[Span]:
        return spans(plan, self.sizes, self.largest_hole)

    @abc.abstractmethod
    def fetch(self, plan: ReadPlan) -> Iterable[Fetched]:
        """Covers each row once, or raises `FetchError`."""

    def begin(self, plan: ReadPlan, stages: Stages, means: Means) -> HeadStart | None:
        """Starts on a read that will come, if that is worth while. `plan` is its first stage."""
        return None

    def second_source(self) -> "Fetcher | None":
        """If its bytes are only copies: where to get those that turn out to be damaged."""
        return None

    def release(self) -> None:  # noqa: B027
        """Lets go of what it keeps between reads."""
