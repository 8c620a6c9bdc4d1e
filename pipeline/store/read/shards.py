"""Runs read plans against a dataset's shards, and says what went wrong."""

import os
from collections.abc import Sequence

import numpy as np

from pipeline.base.errors import DataError
from pipeline.files.local import Local
from pipeline.store.read import executors, piecewise
from pipeline.store.read.disk import OpenShards
from pipeline.store.read.fetching import Fetcher, FetchError, ShardFile
from pipeline.store.read.plan import BUS_ERROR, FAILS_CHECKSUM, Outputs, ReadPlan
from pipeline.store.read.ranges import RangeRequests

_RESTORE = "Restore the file from a copy, or convert again; `episodes verify` lists all damage."


class RowError(Exception):
    """One row cannot be read. Whoever knows the row's episode raises `kind`, with that before `problem`."""

    def __init__(self, row: int, kind: type[Exception], problem: str) -> None:
        super().__init__(row, kind, problem)
        self.row, self.kind, self.problem = row, kind, problem


class Shards:
    """All of them local, or none."""

    def __init__(self, files: Sequence[ShardFile], may_map: bool = True) -> None:
        self.files, self.sizes = files, np.array([file.size for file in files], np.int64)
        self.executor = executors.chosen()
        self._fetcher: Fetcher = RangeRequests(files)
        if files and isinstance(files[0].directory, Local):
            self._fetcher = OpenShards(files, may_map and self.executor.survives_bus_errors)

    def release(self) -> None:
        """Closes the files. A later read opens them again."""
        self._fetcher.release()

    def run(self, plan: ReadPlan, out: Outputs) -> int:
        """Returns the bytes read, or raises `RowError`."""
        total = 0
        try:
            for part, extents, cost in self._fetcher.fetch(plan):
                bytes_read, failures = piecewise.execute(self.executor, part, extents, out)
                if failures:
                    raise self._failure(part, out, *failures[0])
                total += bytes_read if cost is None else cost
        except FetchError as error:
            self.release()
            assert isinstance(error.__cause__, OSError)
            raise _unreadable(int((plan.shards == error.shard).argmax()), error.__cause__) from error.__cause__
        return total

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
