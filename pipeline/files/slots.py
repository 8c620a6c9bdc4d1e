"""Limits on the requests in flight, for one store and for the whole process. For use on the loop."""

import asyncio
import heapq
import itertools
from typing import ClassVar

URGENT = 0  # the turn of a request that a caller is waiting for
_BYTES_PER_SLOT = 1 << 20  # a large request counts as several, which bounds the bytes in flight too
_HELD_PER_FREE = 8


class Slots:
    """A semaphore that serves the lowest turn first."""

    is_exiting: ClassVar[bool] = False  # then nothing is fetched ahead

    def __init__(self, count: int) -> None:
        self.count, self._taken = count, 0
        self._waiting: list[tuple[int, int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    async def take(self, turn: int, size: int, at_least: int = 1) -> int:
        """Waits for room for a request of `size` bytes. Returns the slots to give back."""
        if self.is_exiting and turn > URGENT:
            raise asyncio.CancelledError
        needed = min(at_least + size // _BYTES_PER_SLOT, self.count)
        if not self._waiting and self._has_room(needed):
            self._add(needed)
            return needed
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (turn, next(self._arrivals), needed, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else needed)
            raise
        return needed

    def give_back(self, count: int) -> None:
        self._add(-count)
        self._grant()

    def _has_room(self, needed: int) -> bool:
        return not self._taken or self._taken + needed <= self.count

    def _add(self, count: int) -> None:
        self._taken += count

    def _grant(self) -> None:
        while self._waiting:
            _, _, needed, granted = self._waiting[0]
            if not granted.cancelled():
                if not self._has_room(needed):
                    return
                self._add(needed)
                granted.set_result(None)
            heapq.heappop(self._waiting)


class ProcessSlots:
    """What all stores draw on: an eighth more than one store may take."""

    def __init__(self, per_store: int) -> None:
        self.per_store, self.free = per_store, per_store + -(-per_store // _HELD_PER_FREE)
        self.queued: dict[StoreSlots, None] = {}  # the stores that have requests waiting


class StoreSlots(Slots):
    """A store may hold eight times what it leaves free. So busy stores share evenly, and silent ones leave some."""

    def __init__(self, process: ProcessSlots) -> None:
        super().__init__(process.per_store)
        self._process = process

    def give_back(self, count: int) -> None:
        self._add(-count)
        for store in tuple(self._process.queued):
            store._grant()

    def _has_room(self, needed: int) -> bool:
        if not self._taken:
            return self._process.free > 0
        return self._taken + needed <= min(self.count, _HELD_PER_FREE * (self._process.free - needed))

    def _add(self, count: int) -> None:
        self._taken += count
        self._process.free -= count

    def _grant(self) -> None:
        super()._grant()
        if self._waiting:
            self._process.queued[self] = None
        else:
            self._process.queued.pop(self, None)
