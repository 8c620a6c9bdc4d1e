"""A cache's entry: a sparse file with the original's blocks in their own places, then a byte per block as its mark.

A mark is written after its block, so a kill leaves no mark without one. Other damage is for the reader to find, by
the checksums in the data.
"""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.base.types import Bytes

BLOCK = 16 << 10


def length_for(size: int) -> int:
    """The length of a copy of so many bytes."""
    return -(-size // BLOCK) * (BLOCK + 1)


def length_within(room: int) -> int:
    return room - room % (BLOCK + 1)


def create(path: Path, length: int, mode: int) -> None:
    path.unlink(missing_ok=True)  # those who have it open keep what they have
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        with contextlib.suppress(OSError):  # not every mount has modes
            os.fchmod(file.fileno(), mode)  # the umask may have taken the group's part
        file.truncate(length)


class Copy:
    """It has room for the first `capacity` bytes of the original. Threads and processes may use it at once."""

    def __init__(self, path: Path) -> None:
        self.path, self._found = path, path.stat()
        self._marks = bytearray(self._found.st_size // (BLOCK + 1))
        self.capacity = len(self._marks) * BLOCK
        with self._open(os.O_RDONLY) as descriptor:
            self._learn(descriptor)

    @contextlib.contextmanager
    def _open(self, mode: int) -> Iterator[int]:
        descriptor = os.open(self.path, mode)
        try:
            found = os.fstat(descriptor)
            if not os.path.samestat(found, self._found) or found.st_size != self._found.st_size:
                raise FileNotFoundError(errno.ENOENT, "The entry was replaced", str(self.path))
            yield descriptor
        finally:
            os.close(descriptor)

    def _learn(self, descriptor: int) -> None:
        self._marks[:] = os.pread(descriptor, len(self._marks), self.capacity).ljust(len(self._marks), b"\0")

    def has(self, start: int, stop: int) -> bool:
        """As far as this process knows. No I/O."""
        return stop <= self.capacity and self._marks.find(0, start // BLOCK, -(-stop // BLOCK)) < 0

    def read(self, start: int, stop: int) -> bytes | None:
        with self._open(os.O_RDONLY) as descriptor:
            if not self.has(start, stop):  # another process may have brought it
                self._learn(descriptor)
            data = os.pread(descriptor, stop - start, start) if self.has(start, stop) else b""
        return data if len(data) == stop - start else None

    def write(self, start: int, data: Bytes) -> None:
        """`data` begins with a block, and ends with one or with the original."""
        first, stop = start // BLOCK, -(-(start + len(data)) // BLOCK)
        marks = b"\1" * (stop - first)
        with self._open(os.O_WRONLY) as descriptor:
            _write_all(descriptor, data, start)
            _write_all(descriptor, marks, self.capacity + first)
        self._marks[first:stop] = marks


def _write_all(descriptor: int, data: Bytes, position: int) -> None:
    view, done = memoryview(data), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], position + done)
