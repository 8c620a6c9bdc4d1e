"""Open local files, mapped where that is fast and safe, within limits that hold for the whole process."""

import contextlib
import mmap
import os
import re
import resource
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline.base import arguments
from pipeline.base.cores import available_memory
from pipeline.base.types import Array

SWITCH = "EPISODE_PIPELINE_MMAP"
MOST_MAPPED = 128 << 30  # page tables take 2 MB for each GB that is touched
_MOST_OPEN = 4096
# On other mounts, such as NFS, Lustre and FUSE, a page fault is a small request that the thread waits for.
_LOCAL_FILE_SYSTEMS = {"btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs"}
_MOUNTS = Path("/proc/self/mounts")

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
    if switch == "0" or size > memory or not is_a_disk(directory):
        return 0
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(memory, MOST_MAPPED, sys.maxsize if address_space < 0 else address_space // 8)


def is_a_disk(directory: str) -> bool:
    """Whether it lies on a local file system, where the kernel reads ahead when it is advised to."""
    return _file_system(directory) in _LOCAL_FILE_SYSTEMS


def is_in_memory(directory: str) -> bool:
    return _file_system(directory) in ("ramfs", "tmpfs")


def _file_system(directory: str) -> str | None:
    try:
        mounts = [line.split()[1:3] for line in os.fsdecode(_MOUNTS.read_bytes()).splitlines()]
    except OSError:
        return None
    kinds = {re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point): kind for point, kind in mounts}
    path = Path(directory).resolve()
    return next((kinds[str(folder)] for folder in (path, *path.parents) if str(folder) in kinds), None)
