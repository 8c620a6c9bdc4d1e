"""What all kinds of storage offer. They know files and ranges, and nothing of episodes."""

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.files.storage.extents import Extent

if TYPE_CHECKING:
    from pipeline.files.storage.disk import DiskStorage


class StoredFile(NamedTuple):
    directory: Location
    name: str
    size: int
    checksum: str = ""
    dataset: str = ""  # the same for all files of a dataset, and after an append

    @property
    def location(self) -> Location:
        return self.directory / self.name

    @property
    def path(self) -> str:
        return f"{self.directory.path}/{self.name}"


class Range(NamedTuple):
    """Bytes of the storage's file of this number. `around` is the (start, stop) that later reads are likely to want."""

    file: int
    start: int
    stop: int
    around: tuple[int, int] | None = None


class Needs(Protocol):
    """What a read takes. Most storage can go by the files alone, so the rest is worked out on demand."""

    @property
    def files(self) -> Array:
        """Their numbers, with repeats. -1 stands for none."""

    def first_ranges(self) -> list[Range]: ...

    def bounds(self) -> Iterable[Range]:
        """Ranges that hold all of it, also what only the first bytes will show."""


class FetchError(Exception):
    """A file cannot be had. The cause is the OSError."""

    def __init__(self, file: int) -> None:
        super().__init__(file)
        self.file = file


class Storage(abc.ABC):
    """Threads may share it."""

    largest_hole: int  # between two ranges, that costs less to fetch with them than a request of its own
    is_cached = False  # whether a range that fails its check is worth asking for again, `past_cache`

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.files, self.sizes = files, np.array([file.size for file in files], np.int64)

    def in_place(self, needs: Needs, is_ahead: bool) -> "DiskStorage | None":
        """The local files in which these bytes can be read where they lie, or None if they are to be fetched."""
        return None

    @abc.abstractmethod
    async def fetch(self, ranges: Sequence[Range], turn: int, past_cache: bool = False) -> list[Extent]:
        """Brings them into memory, or raises `FetchError`. Lower turns go first. A file that ends early gives less."""

    def release(self) -> None:  # noqa: B027
        """Lets go of what it keeps between reads."""
