"""Tells the kernel which bytes of a local disk the coming reads need, for as long as reads reach the disk."""

import contextlib
import itertools
import mmap
import operator
import os
import resource

from pipeline.base.errors import DataError
from pipeline.base.threads import CancelledError, Pool
from pipeline.store.read.fetching import Fetcher, RowError, Stages
from pipeline.store.read.spans import Span

_PIECE = 128 << 10  # the kernel ignores what goes beyond its read-ahead size, which may be as small as this
_FIRST_READS, _QUIET_READS = 4, 64


class DiskActivity:
    """Whether this process has lately read from a disk. Advice counts too, so it lasts until all is cached."""

    def __init__(self) -> None:
        self._blocks, self._reads_left = _blocks_read(), _FIRST_READS

    def is_recent(self) -> bool:
        before, self._blocks = self._blocks, _blocks_read()
        if self._blocks > before:
            self._reads_left = _QUIET_READS
        return self._reads_left > 0

    def count_a_read(self) -> None:
        """Once its advice has been given, since only then would it show."""
        self._reads_left -= 1


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Advice:
    """The head start of a read from `fetcher`."""

    def __init__(self, fetcher: Fetcher, stages: Stages, helpers: Pool, activity: DiskActivity) -> None:
        self._task = helpers.submit(_advise_all, fetcher, stages, activity)

    def wait(self) -> None:
        # A read that overtook its advice would make the kernel read around each page.
        with contextlib.suppress(CancelledError):
            self._task.result()

    def cancel(self) -> None:
        """It ends with its pool."""


def _advise_all(fetcher: Fetcher, stages: Stages, activity: DiskActivity) -> None:
    with contextlib.suppress(OSError, RowError, DataError):  # the read itself will meet it, and explain it
        for plan in stages(fetcher):
            by_shard = sorted(fetcher.spans(plan), key=operator.itemgetter(1, 2))
            for shard, own in itertools.groupby(by_shard, operator.itemgetter(1)):
                _advise(fetcher.files[shard].path, list(own))
    activity.count_a_read()


def _advise(path: str, needed: list[Span]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for _, _, start, stop in needed:
            for at in range(start - start % mmap.PAGESIZE, stop, _PIECE):
                os.posix_fadvise(descriptor, at, min(_PIECE, stop - at), os.POSIX_FADV_WILLNEED)
    finally:
        os.close(descriptor)
