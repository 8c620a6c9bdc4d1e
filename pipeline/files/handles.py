"""Open local files, mapped where that is fast and safe, within limits that hold for the whole process."""

import contextlib
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Callable

import numpy as np

from pipeline.base import arguments
from pipeline.base.cores import available_memory
from pipeline.base.types import Array
from pipeline.files import disks

SWITCH = "EPISODE_PIPELINE_MMAP"
MOST_MAPPED = 128 << 30  # page tables take 2 MB for each GB that is touched
_MOST_OPEN = 4096

# The mapped bytes of each open file. It has no lock for a fork to inherit, so threads may overshoot by a file each.
_open: dict[int, int] = {}


class Handle:
    """A descriptor or, with `mapped` and room to spare, a map. It closes when the last user lets go."""

    descriptor = -1
    memory: Array | None = None

    def __init__(self, path: str, mapped: int = 0) -> None:
        """`mapped` is the most bytes that the process may have mapped, with this file."""
        self.descriptor = os.open(path, os.O_RDONLY)
        size = os.fstat(self.descriptor).st_size if mapped else 0
        if size and size + sum(_open.copy().values()) <= mapped:
            with contextlib.suppress(OSError, ValueError):  # pread serves as well
                self.memory = np.frombuffer(mmap.mmap(self.descriptor, size, access=mmap.ACCESS_READ), np.uint8)
                self._close_descriptor()  # the map has one of its own
        _open[id(self)] = 0 if self.memory is None else size
        weakref.finalize(self, _open.pop, id(self)).atexit = False

    def _close_descriptor(self, close: Callable[[int], None] = os.close) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            close(descriptor)

    __del__ = _close_descriptor


def spare_descriptors() -> int:
    """How many more files may be kept open, of a quarter of the process's limit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (_MOST_OPEN if limit < 0 else min(_MOST_OPEN, limit // 4)) - len(_open)


def mapping_allowance(directory: str, size: int) -> int:
    """The `mapped` for the handles of a dataset of `size` bytes: 0 if it should not be mapped."""
    switch = os.environ.get(SWITCH) or "1"
    arguments.choice(f"value of {SWITCH}", switch, ("0", "1"))
    memory = available_memory()
    # Data that cannot stay cached would come from the disk a page fault at a time.
    if switch == "0" or size > memory or not disks.is_a_disk(directory):
        return 0
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(memory, MOST_MAPPED, sys.maxsize if address_space < 0 else address_space // 8)
