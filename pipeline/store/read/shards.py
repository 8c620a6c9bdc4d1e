"""Executes plans on the shards' bytes, in place or as they have been fetched, and says what went wrong."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.base.errors import DataError
from pipeline.files import background
from pipeline.files.cache import Cache
from pipeline.files.local import Local
from pipeline.files.storage.base import FetchError, Range, Storage, StoredFile
from pipeline.files.storage.cached import CachedStorage
from pipeline.files.storage.disk import DiskStorage
from pipeline.files.storage.extents import Extent, Extents
from pipeline.files.storage.objects import ObjectStorage
from pipeline.store.read import executors
from pipeline.store.read.executors import Executor
from pipeline.store.read.plan import BUS_ERROR, FAILS_CHECKSUM, Outputs, ReadPlan, RowError
from pipeline.store.read.ranges import Borders, ranges_of

_RESTORE = "Restore the file from a copy, or convert again; `episodes verify` lists all damage."


@dataclass(frozen=True)
class Shards:
    """Where the bytes come from, and what checks and copies them. Only a cache needs `borders`."""

    storage: Storage
    executor: Executor
    borders: Borders | None = None

    @classmethod
    def of(cls, files: Sequence[StoredFile], cache: Cache | None, borders: Borders | None) -> "Shards":
        """The files are all local, or none is."""
        executor = executors.chosen()
        may_map = executor.survives_bus_errors
        storage = (
            DiskStorage(files, may_map) if files and isinstance(files[0].directory, Local) else ObjectStorage(files)
        )
        return cls(CachedStorage(storage, cache, may_map) if cache else storage, executor, borders)

    def ranges(self, plan: ReadPlan) -> list[Range]:
        return ranges_of(plan, self.storage.sizes, self.storage.largest_hole, self.borders)


class ShardBytes:
    """The bytes of one read: in place on a `disk`, or else in memory, where each round adds to them."""

    def __init__(self, shards: Shards, disk: DiskStorage | None) -> None:
        self._shards, self._disk = shards, disk
        self._extents: Extents | None = None
        self.count = 0  # that were read or fetched
        self.may_wait = True  # false on the event loop

    def add(self, extents: list[Extent]) -> None:
        self._extents = self._extents.plus(extents) if self._extents else Extents(extents)
        self.count += sum(extent.stop - extent.start for extent in extents)

    def provide(self, plan: ReadPlan, past_cache: bool = False) -> None:
        """Waits until the plan can be executed."""
        if self._disk is None:
            ranges = self._shards.ranges(plan)
            try:
                self.add(background.run(lambda: self._shards.storage.fetch(ranges, background.URGENT, past_cache)))
            except FetchError as error:
                raise unfetched(self._shards, plan, error) from error.__cause__

    def execute(self, plan: ReadPlan, out: Outputs) -> None:
        """Raises `RowError`. Bytes from a cache that fail are asked for once more, from their origin."""
        try:
            self._execute(plan, out)
        except RowError:
            if not self._shards.storage.is_cached or not self.may_wait:
                raise
            original = ShardBytes(self._shards, None)
            original.provide(plan, past_cache=True)
            original._execute(plan, out)
            self.count += original.count

    def _execute(self, plan: ReadPlan, out: Outputs) -> None:
        try:
            for chosen, extents in self._disk.open(plan.shards) if self._disk else [(None, self._extents)]:
                part = plan if chosen is None else plan._replace(shards=np.where(chosen, plan.shards, -1))
                bytes_read, failures = self._shards.executor.execute(part, extents or Extents(()), out)
                if failures:
                    raise self._failure(part, out, *failures[0])
                self.count += bytes_read if self._disk else 0
        except FetchError as error:
            raise unfetched(self._shards, plan, error) from error.__cause__

    def _failure(self, plan: ReadPlan, out: Outputs, row: int, code: int, position: int) -> RowError:
        self._shards.storage.release()  # the file may be put right before the next attempt, which must see the new one
        if code < 0:
            return _unreadable(row, OSError(-code, os.strerror(-code)))
        if code == BUS_ERROR and self._disk:
            # A map cannot tell a truncated file from a failing disk, but pread can.
            ShardBytes(self._shards, DiskStorage(self._disk.files, may_map=False))._execute(plan, out)
            return _unreadable(row, OSError("it shrank, or its disk failed, while it was being read"))
        problem = "fails its checksum" if code == FAILS_CHECKSUM else "is cut short"
        return RowError(
            row, DataError, f"the record at byte {position:,} {problem}; the shard is damaged or another's. {_RESTORE}"
        )


def unfetched(shards: Shards, plan: ReadPlan, error: FetchError) -> RowError:
    shards.storage.release()
    assert isinstance(error.__cause__, OSError)
    return _unreadable(int((plan.shards == error.file).argmax()), error.__cause__)


def _unreadable(row: int, error: OSError) -> RowError:
    if isinstance(error, FileNotFoundError):
        return RowError(row, DataError, f"the shard is missing. {_RESTORE}")
    return RowError(row, type(error), f"cannot read the shard: {error}")
