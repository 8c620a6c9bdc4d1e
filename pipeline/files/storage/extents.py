"""Bytes that are at hand: ranges of files, in memory or behind a descriptor."""

import bisect
import os
import struct
from collections.abc import Iterable

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.base.types import Array, Bytes

_UNKNOWN_END = 2**62  # a read through a descriptor finds the file's end by itself


class Extent:
    """Bytes `start` to `stop - 1` of a file. `owner` keeps the descriptor open."""

    __slots__ = ("_owner", "descriptor", "file", "memory", "packed", "start", "stop")

    def __init__(self, file: int, start: int, memory: Array | None, descriptor: int = -1, owner: object = None) -> None:
        self.file, self.start, self.memory, self.descriptor, self._owner = file, start, memory, descriptor, owner
        self.stop = _UNKNOWN_END if memory is None else start + len(memory)
        self.packed = struct.pack("5q", file, start, self.stop, descriptor, 0 if memory is None else memory.ctypes.data)

    @classmethod
    def of(cls, file: int, start: int, data: Bytes) -> "Extent":
        return cls(file, start, np.frombuffer(data, np.uint8))


class Extents:
    """Whoever holds this keeps the extents' memory and descriptors valid."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.ordered = sorted(extents, key=_place)
        self.files = {extent.file for extent in self.ordered}

    def plus(self, more: Iterable[Extent]) -> "Extents":
        return Extents([*self.ordered, *more])

    @cached_property
    def table(self) -> Array:
        """The extents as the kernel takes them."""
        return np.frombuffer(b"".join(extent.packed for extent in self.ordered), np.int64)

    def read(self, file: int, position: int, size: int) -> Bytes:
        """Gives fewer bytes than `size` if they are not all there."""
        if (extent := self._covering(file, position, size)) is None:
            return b""
        if extent.memory is not None:
            return extent.memory.data[position - extent.start :][:size]
        return pread(extent.descriptor, position, size)

    def _covering(self, file: int, position: int, size: int) -> Extent | None:
        # The extents of two windows may overlap, so the last to start need not reach furthest.
        for number in reversed(range(bisect.bisect(self.ordered, (file, position), key=_place))):
            extent = self.ordered[number]
            if extent.file != file:
                break
            if position + size <= extent.stop:
                return extent
        return None


def pread(descriptor: int, position: int, size: int) -> bytes:
    """Gives fewer bytes only if the file ends."""
    data = b""
    while len(data) < size and (more := os.pread(descriptor, size - len(data), position + len(data))):
        data += more
    return data


def _place(extent: Extent) -> tuple[int, int]:
    return extent.file, extent.start
