"""Puts a local cache in front of a slow source of shards."""

import bisect
import copy
from collections.abc import Iterator

import numpy as np

from pipeline.base.types import Bytes
from pipeline.files import background
from pipeline.files.cache import Cache
from pipeline.files.copies import BLOCK
from pipeline.store.read.admission import Admission
from pipeline.store.read.disk import OpenShards
from pipeline.store.read.extents import Extent
from pipeline.store.read.fetching import Fetched, Fetcher, FetchError, HeadStart, Means, Stages
from pipeline.store.read.plan import ReadPlan
from pipeline.store.read.ranges import RangeFetcher
from pipeline.store.read.spans import Span
from pipeline.store.read.stretches import Stretches, groups_read

# The next epoch takes other windows, so a miss fetches the group for the whole episode, or a piece of a long one.
_LARGEST_WHOLE, _PIECE = 32 << 20, 8 << 20


class Cached(RangeFetcher):
    """Episodes that the cache holds are read from its files like a local dataset. Others come through memory."""

    def __init__(self, origin: RangeFetcher, cache: Cache, stretches: Stretches, may_map: bool) -> None:
        super().__init__(origin.files)
        self.largest_hole, self._origin, self._stretches = origin.largest_hole, origin, stretches
        self._cache, self._admission = cache, Admission(cache, origin.files)
        self._local = OpenShards(self._admission.as_files(), may_map)
        self._trusts_copies = True

    def release(self) -> None:
        self._local.release()
        self._admission.release()
        self._origin.release()

    def second_source(self) -> Fetcher | None:
        if not self._trusts_copies:
            return None
        self.release()  # an entry may have been removed or replaced
        mending = copy.copy(self)
        mending._trusts_copies = False
        return mending

    def _holds(self, plan: ReadPlan) -> bool:
        if not self._trusts_copies:
            return False
        if self._admission.complete.issuperset(plan.shards.tolist()):
            return True
        if self._holds_all(plan, *self._stretches.of_episodes(plan).tolist()):
            return True
        borders = self._stretches.of_groups(plan).tolist()
        return all(self._holds_all(plan, borders[group], borders[group + 1]) for group in groups_read(plan))

    def _holds_all(self, plan: ReadPlan, starts: list[int], stops: list[int]) -> bool:
        copies = self._admission.copies
        return all(
            shard < 0 or ((found := copies.get(shard)) and found.has(start, stop))
            for shard, start, stop in zip(plan.shards.tolist(), starts, stops, strict=True)
        )

    def fetch(self, plan: ReadPlan) -> Iterator[Fetched]:
        if self._holds(plan):
            try:
                yield from self._local.fetch(plan)
                return
            except FetchError:  # somebody has cleared the cache
                self.release()
        yield from super().fetch(plan)

    def begin(self, plan: ReadPlan, stages: Stages, means: Means) -> HeadStart | None:
        return self._local.advise(stages, means) if self._holds(plan) else super().begin(plan, stages, means)

    async def request(self, shard: int, start: int, stop: int, turn: int) -> Bytes:
        return await self._origin.request(shard, start, stop, turn)

    async def gather(self, plan: ReadPlan, needed: list[Span], turn: int) -> list[Extent]:
        await self._admission.ask_for({shard for _, shard, _, _ in needed})
        borders = self._stretches.of_groups(plan).T.tolist()
        return await background.together(
            [self._through_the_cache(shard, start, stop, borders[row], turn) for row, shard, start, stop in needed]
        )

    async def _through_the_cache(self, shard: int, start: int, stop: int, borders: list[int], turn: int) -> Extent:
        kept = self._admission.copies.get(shard)
        if kept is None or stop > kept.capacity:
            return await self.extent(shard, start, stop, turn)
        low, high = _widened(start, stop, borders)
        high = min(high, kept.capacity, self.files[shard].size)
        # Windows of one episode come close together in a small dataset. The later ones wait, and find it cached.
        async with self._admission.filling(shard, low):
            data = await self._admission.read(shard, start, stop) if self._trusts_copies else None
            if data is None and not self._admission.takes_writes:
                return await self.extent(shard, start, stop, turn)
            if data is None:
                data = await self._fill(shard, low, high, slice(start - low, stop - low), turn)
        return Extent(shard, start, np.frombuffer(data, np.uint8))

    async def _fill(self, shard: int, start: int, stop: int, wanted: slice, turn: int) -> bytes:
        """Copies a stretch into the cache, and gives a part of it."""
        async with self._admission.room_in_memory(turn, stop - start):
            fetched = (await self.extent(shard, start, stop, turn)).memory
            assert fetched is not None
            if len(fetched) == stop - start:
                await self._admission.write(shard, start, fetched.data)
            return fetched[wanted].tobytes()


def _widened(start: int, stop: int, borders: list[int]) -> tuple[int, int]:
    """Whole blocks that hold the range, and as much of its group as is worth fetching with it."""
    group = min(max(bisect.bisect(borders, start), 1), len(borders) - 1)
    low, high = borders[group - 1], borders[group]
    if high - low > _LARGEST_WHOLE:
        low, high = max(low, start - start % _PIECE), min(high, stop + -stop % _PIECE)
    low, high = min(low, start), max(high, stop)
    return low - low % BLOCK, high + -high % BLOCK
