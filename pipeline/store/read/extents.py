"""The bytes that an executor may use: stretches of shards, in memory or behind a descriptor."""

import bisect
import os
import struct
from collections.abc import Iterable

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.base.types import Array, Bytes

_UNKNOWN_END = 2**62  # a read through a descriptor finds the file's end by itself


class Extent:
    """Bytes `start` to `stop - 1` of a shard. `owner` keeps the descriptor open."""

    __slots__ = ("_owner", "descriptor", "memory", "packed", "shard", "start", "stop")

    def __init__(
        self, shard: int, start: int, memory: Array | None, descriptor: int = -1, owner: object = None
    ) -> None:
        self.shard, self.start, self.memory, self.descriptor, self._owner = shard, start, memory, descriptor, owner
        self.stop = _UNKNOWN_END if memory is None else start + len(memory)
        self.packed = struct.pack(
            "5q", shard, start, self.stop, descriptor, 0 if memory is None else memory.ctypes.data
        )


class Extents:
    """Whoever holds this keeps the extents' memory and descriptors valid."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.ordered = sorted(extents, key=_place)
        self.shards = {extent.shard for extent in self.ordered}

    def plus(self, more: Iterable[Extent]) -> "Extents":
        return Extents([*self.ordered, *more])

    @cached_property
    def table(self) -> Array:
        """The extents as the kernel takes them."""
        return np.frombuffer(b"".join(extent.packed for extent in self.ordered), np.int64)

    def read(self, shard: int, position: int, size: int) -> Bytes:
        """Gives fewer bytes than `size` if they are not all there."""
        if (extent := self._covering(shard, position, size)) is None:
            return b""
        if extent.memory is not None:
            return extent.memory.data[position - extent.start :][:size]
        data = b""
        while len(data) < size and (more := os.pread(extent.descriptor, size - len(data), position + len(data))):
            data += more
        return data

    def _covering(self, shard: int, position: int, size: int) -> Extent | None:
        # The extents of two windows may overlap, so the last to start need not reach furthest.
        for number in reversed(range(bisect.bisect(self.ordered, (shard, position), key=_place))):
            extent = self.ordered[number]
            if extent.shard != shard:
                break
            if position + size <= extent.stop:
                return extent
        return None


def _place(extent: Extent) -> tuple[int, int]:
    return extent.shard, extent.start
