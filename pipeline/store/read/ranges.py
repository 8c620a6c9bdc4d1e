"""Fetches a plan's bytes into memory, with many requests at once."""

import abc
import functools
from collections.abc import Awaitable, Iterator, Sequence

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.types import Bytes
from pipeline.files import background
from pipeline.files.remote import RangeFailure, Remote, read_ranges
from pipeline.store.read.budget import Share
from pipeline.store.read.extents import Extent, Extents
from pipeline.store.read.fetching import Fetched, Fetcher, FetchError, HeadStart, Means, RowError, ShardFile, Stages
from pipeline.store.read.plan import ReadPlan
from pipeline.store.read.spans import Span, size_of


class RangeFetcher(Fetcher):
    @abc.abstractmethod
    async def request(self, shard: int, start: int, stop: int, turn: int) -> Bytes:
        """Gives fewer bytes if the file ends early."""

    async def extent(self, shard: int, start: int, stop: int, turn: int) -> Extent:
        return await _as_extent(shard, start, self.request(shard, start, stop, turn))

    async def gather(self, plan: ReadPlan, needed: list[Span], turn: int) -> list[Extent]:
        """`needed` are the plan's spans."""
        return await background.together([self.extent(shard, start, stop, turn) for _, shard, start, stop in needed])

    def fetch(self, plan: ReadPlan) -> Iterator[Fetched]:
        needed = self.spans(plan)
        extents = background.run(lambda: self.gather(plan, needed, background.URGENT))
        yield plan, Extents(extents), sum(extent.stop - extent.start for extent in extents)

    def begin(self, plan: ReadPlan, stages: Stages, means: Means) -> HeadStart | None:
        return _Gathering(self, stages, means.share)


class RangeRequests(RangeFetcher):
    """From an object store, or any other URL."""

    largest_hole = 8 << 20  # a stride's skipped steps cost less than a request each

    def __init__(self, files: Sequence[ShardFile]) -> None:
        super().__init__(files)
        self._locations: dict[int, Remote] = {}

    def _location(self, shard: int) -> Remote:
        if shard not in self._locations:
            location = self.files[shard].location
            assert isinstance(location, Remote)
            self._locations[shard] = location
        return self._locations[shard]

    async def request(self, shard: int, start: int, stop: int, turn: int) -> Bytes:
        return await self._location(shard).fetch(start, stop - start, turn)

    async def gather(self, plan: ReadPlan, needed: list[Span], turn: int) -> list[Extent]:
        try:
            ranges = [(self._location(shard), start, stop - start) for _, shard, start, stop in needed]
            answers = await read_ranges(ranges, turn)
        except RangeFailure as failure:
            raise FetchError(needed[failure.number][1]) from failure.__cause__
        return [
            Extent(span[1], span[2], np.frombuffer(data, np.uint8)) for span, data in zip(needed, answers, strict=True)
        ]


async def _as_extent(shard: int, start: int, answer: Awaitable[Bytes]) -> Extent:
    try:
        return Extent(shard, start, np.frombuffer(await answer, np.uint8))
    except OSError as error:
        raise FetchError(shard) from error


class _InMemory(Fetcher):
    """The bytes that have been gathered for one read."""

    def __init__(self, origin: Fetcher) -> None:
        super().__init__(origin.files)
        self._origin, self._extents = origin, Extents(())
        self._uncounted, self._is_complete = 0, False

    def add(self, extents: list[Extent]) -> None:
        self._extents = self._extents.plus(extents)

    def complete(self) -> None:
        self._uncounted = sum(extent.stop - extent.start for extent in self._extents.ordered)
        self._is_complete = True

    def fetch(self, plan: ReadPlan) -> list[Fetched]:
        cost, self._uncounted = self._uncounted, 0
        return [(plan, self._extents, cost)]

    def second_source(self) -> Fetcher | None:
        return self._origin.second_source() if self._is_complete else None  # the loop cannot wait for a request

    def release(self) -> None:
        self._origin.release()


class _Gathering:
    def __init__(self, origin: RangeFetcher, stages: Stages, share: Share) -> None:
        self._job = background.Job(functools.partial(_gather_all, origin, stages, share, background.next_turn()))

    def wait(self) -> Fetcher | None:
        is_old_news = self._job.has_ended
        try:
            return self._job.result()
        except FetchError:
            if is_old_news:  # the outage may be over
                return None
            raise

    def cancel(self) -> None:
        self._job.cancel()


async def _gather_all(origin: RangeFetcher, stages: Stages, share: Share, turn: int) -> Fetcher | None:
    held = _InMemory(origin)
    try:
        for plan in stages(held):
            needed = origin.spans(plan)
            await share.take(size_of(needed))
            held.add(await origin.gather(plan, needed, turn))
    except (RowError, DataError):
        return None  # the read itself will meet the damage, and mend or explain it
    held.complete()
    return held
