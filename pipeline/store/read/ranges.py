"""Fetches a plan's bytes from an object store, with many range requests at once."""

from collections.abc import Iterator

import numpy as np

from pipeline.base import threads
from pipeline.store.format import container
from pipeline.store.format.container import CHECK
from pipeline.store.read.extents import Extent, Extents
from pipeline.store.read.fetching import Fetched, Fetcher, FetchError
from pipeline.store.read.plan import ReadPlan, StepRead, records_of

REQUESTS_PER_READ = 32
_MAX_HOLE = 8 << 20  # a stride's skipped steps cost less than a request each


class RangeRequests(Fetcher):
    def fetch(self, plan: ReadPlan) -> Iterator[Fetched]:
        pool = threads.Pool(REQUESTS_PER_READ, "episodes-fetch")
        try:
            requests = [pool.submit(self._request, *byte_range) for byte_range in byte_ranges(plan)]
            extents = [request.result() for request in requests]
        finally:
            pool.cancel()
            threads.join(pool.threads, None)
        yield plan, Extents(extents), sum(extent.stop - extent.start for extent in extents)

    def _request(self, shard: int, start: int, stop: int) -> Extent:
        size = min(stop, self.files[shard].size) - start
        try:
            data = self.files[shard].location.read(start, size) if start >= 0 and size > 0 else b""
        except OSError as error:
            raise FetchError(shard) from error
        return Extent(shard, start, np.frombuffer(data, np.uint8))


def byte_ranges(plan: ReadPlan) -> list[list[int]]:
    """The [shard, start, stop] of each request: one per window and group, unless its holes are too large."""
    records = []
    for number, read in enumerate(plan.reads):
        group = read.group if isinstance(read, StepRead) else len(plan.groups) + number
        rows, starts, sizes = records_of(plan, read)
        first, last = container.position(starts - CHECK), container.position(starts + sizes + CHECK - 1)
        records += np.stack([np.full_like(rows, group), rows, first, last + 1], axis=1).tolist()
    ranges: list[list[int]] = []
    window = None
    for group, row, start, stop in sorted(records):
        if window == (group, row) and start - ranges[-1][2] <= _MAX_HOLE:
            ranges[-1][2] = stop
        else:
            window = group, row
            ranges.append([int(plan.shards[row]), start, stop])
    return ranges
