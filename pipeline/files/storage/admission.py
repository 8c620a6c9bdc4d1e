"""A reader's hold on a cache: which of its shards have copies there, and the I/O on those. For use on the loop."""

import asyncio
import contextlib
import itertools
import math
import os
import time
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from pipeline.base.types import Bytes
from pipeline.files import background
from pipeline.files.cache import ASK_AGAIN_AFTER, Cache, Shelf
from pipeline.files.copies import Copy
from pipeline.files.local import Local
from pipeline.files.storage.base import StoredFile

T = TypeVar("T")

_DISK_CALLS_AT_ONCE = 8


class _Queues:
    """What coroutines wait in. They belong to one loop, and so to one process."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.asking, self.disk = asyncio.Lock(), asyncio.Semaphore(_DISK_CALLS_AT_ONCE)
        self.memory = background.Slots(background.MOST_REQUESTS)
        self.filling: weakref.WeakValueDictionary[tuple[int, int], asyncio.Lock] = weakref.WeakValueDictionary()


class Admission:
    def __init__(self, cache: Cache, files: Sequence[StoredFile]) -> None:
        self._cache, self._files, self._own_queues = cache, files, _Queues()
        self._failed_at = -math.inf
        self.release()

    def release(self) -> None:
        """Lets other datasets take the room, until the next read."""
        self.copies: dict[int, Copy] = {}
        self.complete = {-1}  # shards that are cached whole, and that of a row which needs none
        self._shelves: dict[str, Shelf] = {}
        self._asked_at: dict[int, float] = {}

    def as_files(self) -> list[StoredFile]:
        """The copies, whether or not they exist yet."""
        paths = [self._cache.entry(file.dataset, _identity(file)) for file in self._files]
        return [StoredFile(Local(str(p.parent)), p.name, file.size) for p, file in zip(paths, self._files, strict=True)]

    @property
    def _queues(self) -> _Queues:
        if self._own_queues.process != os.getpid():
            self._own_queues = _Queues()
        return self._own_queues

    @property
    def takes_writes(self) -> bool:
        return time.monotonic() - self._failed_at > ASK_AGAIN_AFTER

    async def ask_for(self, shards: set[int]) -> None:
        if self._due(shards):
            async with self._queues.asking:
                if due := self._due(shards):
                    # With the dicts of now, so that nothing is held if it is released before the thread runs.
                    await background.in_thread(self._admit, due, self.copies, self._shelves, self._asked_at)

    def _due(self, shards: set[int]) -> list[int]:
        long_ago = time.monotonic() - ASK_AGAIN_AFTER
        return sorted(s for s in shards if s not in self.copies and self._asked_at.get(s, -math.inf) < long_ago)

    def _admit(
        self, shards: list[int], copies: dict[int, Copy], shelves: dict[str, Shelf], asked_at: dict[int, float]
    ) -> None:
        for dataset, members in itertools.groupby(shards, lambda shard: self._files[shard].dataset):
            identities = {shard: _identity(self._files[shard]) for shard in members}
            with self._cache.only_slower():
                if dataset not in shelves:
                    sizes = {_identity(file): file.size for file in self._files if file.dataset == dataset}
                    shelves[dataset] = Shelf(self._cache, dataset, sizes)
                found = shelves[dataset].admit({name: self._files[shard].size for shard, name in identities.items()})
                copies.update({shard: found[name] for shard, name in identities.items() if name in found})
        self._note_complete(shards)
        asked_at.update(dict.fromkeys(shards, time.monotonic()))

    def _note_complete(self, shards: list[int]) -> None:
        complete, copies = self.complete, self.copies
        complete.update(s for s in shards if s in copies and copies[s].has(0, self._files[s].size))

    def filling(self, shard: int, start: int) -> asyncio.Lock:
        return self._queues.filling.setdefault((shard, start), asyncio.Lock())

    @contextlib.asynccontextmanager
    async def room_in_memory(self, turn: int, size: int) -> AsyncIterator[None]:
        """Bounds the bytes that wait for a disk that is slower than the source."""
        memory = self._queues.memory
        taken = await memory.take(turn, size)
        try:
            yield
        finally:
            memory.give_back(taken)

    async def read(self, shard: int, start: int, stop: int) -> bytes | None:
        return await self._on_disk(shard, lambda copy: copy.read(start, stop))

    async def write(self, shard: int, start: int, data: Bytes) -> None:
        await self._on_disk(shard, lambda copy: copy.write(start, data))

    async def _on_disk(self, shard: int, action: Callable[[Copy], T]) -> T | None:
        async with self._queues.disk:
            if (copy := self.copies.get(shard)) is None:
                return None
            with self._cache.only_slower():
                try:
                    result = await background.in_thread(action, copy)
                    self._note_complete([shard])
                    return result
                except FileNotFoundError:  # somebody has cleared the cache
                    self.release()
                except OSError:
                    self._failed_at = time.monotonic()
                    raise
        return None


def _identity(file: StoredFile) -> str:
    """By content, so that a replaced dataset cannot find the old one's bytes, and a moved one finds its own."""
    return f"{file.checksum} {file.size}"
