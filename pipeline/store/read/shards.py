"""Runs read plans against a dataset's shards, and says what went wrong."""

import copy
import os
from collections.abc import Sequence

from pipeline.base.errors import DataError
from pipeline.files.cache import Cache
from pipeline.files.local import Local
from pipeline.store.read import executors, piecewise
from pipeline.store.read.caching import Cached
from pipeline.store.read.disk import OpenShards
from pipeline.store.read.fetching import Fetcher, FetchError, HeadStart, Means, RowError, ShardFile, Stages
from pipeline.store.read.mounts import MountReads
from pipeline.store.read.plan import BUS_ERROR, FAILS_CHECKSUM, Outputs, ReadPlan
from pipeline.store.read.ranges import RangeRequests
from pipeline.store.read.spans import size_of
from pipeline.store.read.stretches import Stretches

_RESTORE = "Restore the file from a copy, or convert again; `episodes verify` lists all damage."


class Shards:
    """All of them local, or none. A `cache` needs `stretches`. Threads may share it."""

    def __init__(
        self,
        files: Sequence[ShardFile],
        may_map: bool = True,
        cache: Cache | None = None,
        stretches: Stretches | None = None,
    ) -> None:
        self.files, self.executor = files, executors.chosen()
        is_local = bool(files) and isinstance(files[0].directory, Local)
        may_map = may_map and self.executor.survives_bus_errors
        self._fetcher: Fetcher
        if cache and stretches:
            self._fetcher = Cached(MountReads(files) if is_local else RangeRequests(files), cache, stretches, may_map)
        else:
            self._fetcher = OpenShards(files, may_map) if is_local else RangeRequests(files)
        self.sizes = self._fetcher.sizes

    def through(self, fetcher: Fetcher) -> "Shards":
        shards = copy.copy(self)
        shards._fetcher = fetcher
        return shards

    def bytes_to_fetch(self, plan: ReadPlan) -> int:
        return size_of(self._fetcher.spans(plan))

    def begin(self, plan: ReadPlan, stages: Stages, means: Means) -> HeadStart | None:
        return self._fetcher.begin(plan, stages, means)

    def after(self, head_start: HeadStart, plan: ReadPlan) -> "Shards":
        """These shards, with what was fetched ahead for the read that begins with `plan`."""
        try:
            return self.through(head_start.wait() or self._fetcher)
        except FetchError as error:
            raise self._unfetched(plan, error) from error.__cause__

    def release(self) -> None:
        """Closes the files. A later read opens them again."""
        self._fetcher.release()

    def run(self, plan: ReadPlan, out: Outputs) -> int:
        """Returns the bytes read, or raises `RowError`."""
        total = 0
        try:
            for part, extents, cost in self._fetcher.fetch(plan):
                bytes_read, failures = piecewise.execute(self.executor, part, extents, out)
                if failures and (second := self._fetcher.second_source()):
                    bytes_read = self.through(second).run(part, out)
                elif failures:
                    raise self._failure(part, out, *failures[0])
                total += bytes_read if cost is None else cost
        except FetchError as error:
            raise self._unfetched(plan, error) from error.__cause__
        return total

    def _unfetched(self, plan: ReadPlan, error: FetchError) -> RowError:
        self.release()
        assert isinstance(error.__cause__, OSError)
        return _unreadable(int((plan.shards == error.shard).argmax()), error.__cause__)

    def _failure(self, plan: ReadPlan, out: Outputs, row: int, code: int, position: int) -> RowError:
        self.release()  # the file may be put right before the next attempt, which must see the new one
        if code < 0:
            return _unreadable(row, OSError(-code, os.strerror(-code)))
        if code == BUS_ERROR:
            # A map cannot tell a truncated file from a failing disk, but pread can.
            Shards(self.files, may_map=False).run(plan, out)
            return _unreadable(row, OSError("it shrank, or its disk failed, while it was being read"))
        problem = "fails its checksum" if code == FAILS_CHECKSUM else "is cut short"
        return RowError(
            row, DataError, f"the record at byte {position:,} {problem}; the shard is damaged or another's. {_RESTORE}"
        )


def _unreadable(row: int, error: OSError) -> RowError:
    if isinstance(error, FileNotFoundError):
        return RowError(row, DataError, f"the shard is missing. {_RESTORE}")
    return RowError(row, type(error), f"cannot read the shard: {error}")
