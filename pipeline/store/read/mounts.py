"""Reads ahead from a mount, such as FUSE, NFS or Lustre, on which advice to the kernel may do nothing."""

import contextlib
import math
import os
import time
from collections.abc import Sequence

from pipeline.base.types import Bytes
from pipeline.files import background, handles
from pipeline.files.handles import Handle
from pipeline.store.read.fetching import ShardFile
from pipeline.store.read.plan import ReadPlan
from pipeline.store.read.ranges import RangeFetcher

_PROBE_EVERY = 1.0  # seconds
_PROBES, _SLOW_PROBES, _SLOW = 16, 2, 200e-6  # a read of a cached byte takes a hundredth of that


class MountReads(RangeFetcher):
    largest_hole = 128 << 10

    def __init__(self, files: Sequence[ShardFile]) -> None:
        super().__init__(files)
        self._kept: dict[int, Handle] = {}
        self._probed_at, self._is_slow = -math.inf, False

    def release(self) -> None:
        self._kept, self._probed_at = {}, -math.inf

    def is_slow(self, plan: ReadPlan) -> bool:
        """Whether reads have to wait. Handing those that do not to other threads would only cost time."""
        if time.monotonic() - self._probed_at >= _PROBE_EVERY * (10 if self._is_slow else 1):
            self._probed_at = time.monotonic()
            with contextlib.suppress(OSError):
                self._is_slow = self._probe(plan)
        return self._is_slow

    def _probe(self, plan: ReadPlan) -> bool:
        needed, slow = self.spans(plan), 0
        for _, shard, start, stop in needed[:: max(1, len(needed) // _PROBES)]:
            handle, began = self._handle(shard), time.perf_counter()
            os.pread(handle.descriptor, 1, (start + stop) // 2)
            slow += time.perf_counter() - began > _SLOW
            if slow >= min(_SLOW_PROBES, len(needed)):
                return True
        return False

    async def request(self, shard: int, start: int, stop: int, turn: int) -> Bytes:
        slots = background.slots()
        # Each takes a thread, so it counts as several requests.
        taken = await slots.take(turn, stop - start, at_least=4)
        try:
            return await background.in_thread(self._read, shard, start, stop)
        finally:
            slots.give_back(taken)

    def _read(self, shard: int, start: int, stop: int) -> bytes:
        handle, data = self._handle(shard), b""
        while start + len(data) < stop and (
            more := os.pread(handle.descriptor, stop - start - len(data), start + len(data))
        ):
            data += more
        return data

    def _handle(self, shard: int) -> Handle:
        kept = self._kept
        if (handle := kept.get(shard)) is None:
            handle = Handle(self.files[shard].path)
            with contextlib.suppress(AttributeError, OSError):  # not every system takes advice
                os.posix_fadvise(handle.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            if handles.spare_descriptors() > 0:
                kept[shard] = handle
        return handle
