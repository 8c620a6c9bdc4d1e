"""One interface to files on a local disk and in an object store."""

import abc
import contextlib
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, Self

from pipeline.base import jsonfile, limits


class Stat(NamedTuple):
    is_dir: bool
    size: int
    stamp: str  # changes when the file does


@dataclass(frozen=True)
class Location(abc.ABC):
    path: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def read_json(self) -> dict[str, Any]:
        return jsonfile.parse_object(self.read(0, limits.JSON_BYTES + 1), self)

    def exists(self) -> bool:
        return self.stat() is not None

    @abc.abstractmethod
    def stat(self) -> Stat | None: ...

    @abc.abstractmethod
    def children(self) -> dict[str, Stat | None]:
        """What a directory holds, by name; nothing if there is no such directory. A broken link has no Stat."""

    @abc.abstractmethod
    def read(self, start: int = 0, size: int | None = None) -> bytes: ...

    @abc.abstractmethod
    def open(self, size: int | None = None) -> BinaryIO:
        """A `size` that is known already saves asking a bucket for it."""

    @abc.abstractmethod
    def write(self, data: bytes) -> None:
        """Writes the whole file or none of it, durably."""

    @abc.abstractmethod
    def create(self, data: bytes) -> bool:
        """`write`, but only if there is no such file. True if the file now holds `data`, whoever wrote it.

        Raises NotImplementedError where the store has no such write. Some stores ignore the condition instead.
        """

    @abc.abstractmethod
    def take(self, local_file: str) -> None:
        """Moves a finished local file here, whole or not at all."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Removes a file or a whole directory, if it exists."""

    def guarded(self, check: Callable[[], None]) -> "Location":
        """On a disk, this file, whose writes call `check` between making their temporary file and giving it its name.

        Whoever makes the check untrue, and then removes temporary files, has thus stopped all such writes.
        """
        return self

    def remove_if_empty(self) -> None:
        """Removes a directory, unless it holds something."""
        if self.exists() and not self.children():  # in a bucket, only a placeholder keeps an empty folder there
            self.remove()

    def lock(self, *, shared: bool = False, wait: bool = False) -> contextlib.AbstractContextManager[bool]:
        """Holds this name against other processes; raises BlockingIOError if one has it.

        Gives False where there are no locks, as in object stores.
        """
        return contextlib.nullcontext(False)


class RangeStream(io.RawIOBase):
    """A file of `size` bytes, whose every read is a call of `read(start, size)`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._at = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._read(self._at, max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._at)) or b""
