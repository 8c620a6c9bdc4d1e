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


def length_for(size: int, block: int = BLOCK) -> int:
    """The length of a copy of so many bytes."""
    return -(-size // block) * (block + 1)


def length_within(room: int, block: int) -> int:
    return room - room % (block + 1)


def create(path: Path, length: int, mode: int) -> None:
    path.unlink(missing_ok=True)  # those who have it open keep what they have
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        with contextlib.suppress(OSError):  # not every mount has modes
            os.fchmod(file.fileno(), mode)  # the umask may have taken the group's part
        file.truncate(length)


class Copy:
    """It has room for the first `capacity` bytes of the original. Threads and processes may use it at once."""

    def __init__(self, path: Path, block: int = BLOCK) -> None:
        self.path, self.block, self._found = path, block, path.stat()
        self._marks = bytearray(self._found.st_size // (block + 1))
        self.capacity = len(self._marks) * block
        with self._open(os.O_RDONLY) as descriptor:
            self.learn(descriptor, 0, self.capacity)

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

    def learn(self, descriptor: int, start: int, stop: int) -> None:
        """Reads the marks of a range within its capacity."""
        first, end = start // self.block, -(-stop // self.block)
        self._marks[first:end] = os.pread(descriptor, end - first, self.capacity + first).ljust(end - first, b"\0")

    def has(self, start: int, stop: int) -> bool:
        """As far as this process knows. No I/O."""
        return stop <= self.capacity and self._marks.find(0, start // self.block, -(-stop // self.block)) < 0

    def read(self, start: int, stop: int) -> bytes | None:
        with self._open(os.O_RDONLY) as descriptor:
            if not self.has(start, stop):  # another process may have brought it
                self.learn(descriptor, 0, self.capacity)
            data = os.pread(descriptor, stop - start, start) if self.has(start, stop) else b""
        return data if len(data) == stop - start else None

    def write(self, start: int, data: Bytes) -> None:
        """`data` begins with a block, and ends with one or with the original."""
        first, stop = start // self.block, -(-(start + len(data)) // self.block)
        marks = b"\1" * (stop - first)
        with self._open(os.O_WRONLY) as descriptor:
            _write_all(descriptor, data, start)
            _write_all(descriptor, marks, self.capacity + first)
        self._marks[first:stop] = marks


def _write_all(descriptor: int, data: Bytes, position: int) -> None:
    view, done = memoryview(data), 0
    while done < len(view):
        done += os.pwrite(descriptor, view[done:], position + done)
