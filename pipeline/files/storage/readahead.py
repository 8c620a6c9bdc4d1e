"""Tells whether local reads have to wait for a disk or a mount, and has the kernel read pages ahead."""

import itertools
import mmap
import os
import resource
import time
from collections.abc import Callable, Iterable, Sequence

from pipeline.files.handles import Handle
from pipeline.files.storage.base import Range, StoredFile

_PIECE = 128 << 10  # the kernel ignores what goes beyond its readahead size, which may be as small as this
_FIRST_READS, _QUIET_READS = 4, 64
_PROBES, _SLOW_PROBES, _SLOW = 16, 2, 200e-6  # a read of a cached byte takes a hundredth of that


class Readahead:
    """It goes on for as long as this process reads from a disk. That counts itself, so it lasts until all is cached."""

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self._files, self._blocks, self._reads_left = files, _blocks_read(), _FIRST_READS

    def is_useful(self) -> bool:
        before, self._blocks = self._blocks, _blocks_read()
        if self._blocks > before:
            self._reads_left = _QUIET_READS
        return self._reads_left > 0

    def start(self, rounds: Iterable[list[Range]]) -> None:
        """For each round of one read."""
        for ranges in rounds:
            for file, own in itertools.groupby(sorted(ranges), lambda wanted: wanted.file):
                _advise(self._files[file].path, own)
        self._reads_left -= 1  # only now would this read show in the count of blocks


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _advise(path: str, ranges: Iterable[Range]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        for _, start, stop, _ in ranges:
            for at in range(start - start % mmap.PAGESIZE, stop, _PIECE):
                os.posix_fadvise(descriptor, at, min(_PIECE, stop - at), os.POSIX_FADV_WILLNEED)
    finally:
        os.close(descriptor)


def are_slow(ranges: Sequence[Range], open_file: Callable[[int], Handle]) -> bool:
    """Whether trial reads of some of these ranges have to wait. Handing quick ones to threads would only cost time."""
    slow = 0
    for file, start, stop, _ in ranges[:: max(1, len(ranges) // _PROBES)]:
        handle, began = open_file(file), time.perf_counter()
        os.pread(handle.descriptor, 1, (start + stop) // 2)
        slow += time.perf_counter() - began > _SLOW
        if slow >= min(_SLOW_PROBES, len(ranges)):
            return True
    return False
