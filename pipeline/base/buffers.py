"""Memory for batches. An iterator's threads reuse a batch's memory once nothing refers to it any more.

Fresh memory must be faulted in and zeroed by the kernel, which costs as much as reading into it.
"""

import contextlib
import math
import mmap
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base.types import Array

_SMALLEST = 1 << 18
_SPARE = 2  # buffers of one size, for each thread
_WATCHED = 16  # likewise; a user who keeps more batches than this keeps their memory too
_SIZES = 16

# Memory, and the array that was last made of it. NumPy points all views at that array, so it outlives them.
_Lease = tuple[mmap.mmap, "weakref.ref[Array]"]


class Recycler:
    """The memory of some threads. What is spare goes when they have ended, or exceeds `most_spare` bytes."""

    def __init__(self, threads: int, most_spare: int | None = None) -> None:
        self._most_spare = most_spare
        self._spare, self._watched = _SPARE * threads, _WATCHED * threads
        self._by_size: dict[int, list[_Lease]] = {}
        self._turns = threading.Lock()

    def serve_this_thread(self) -> None:
        _local.recycler = self

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Serves this thread for a while."""
        earlier, _local.recycler = _local.recycler, self
        try:
            yield
        finally:
            _local.recycler = earlier

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
        with self._turns:
            free: list[_Lease] = []
            in_use: list[_Lease] = []
            for lease in self._by_size.pop(size, ()):
                (free if lease[1]() is None else in_use).append(lease)
            if len(self._by_size) >= _SIZES:
                del self._by_size[next(iter(self._by_size))]
            if not free and self._most_spare is not None:
                self._trim(self._most_spare)
            memory = free.pop()[0] if free else _allocate(size)
            array: Array = np.ndarray(shape, dtype, memory)
            self._by_size[size] = [*free[: self._spare], *in_use[-self._watched :], (memory, weakref.ref(array))]
        return array

    def _trim(self, room: int) -> None:
        """Keeps the free memory that was asked for last, as far as it fits."""
        for size, leases in reversed(self._by_size.items()):
            free = [lease for lease in leases if lease[1]() is None]
            for lease in free[room // size :]:
                leases.remove(lease)
            room -= size * min(len(free), room // size)


class _Local(threading.local):
    recycler: Recycler | None = None


_local = _Local()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    dtype, recycler = np.dtype(dtype), _local.recycler
    size = math.prod(shape) * dtype.itemsize
    if recycler is None or size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    return recycler.empty(shape, dtype, size)


def _allocate(size: int) -> mmap.mmap:
    """Whole pages, which JAX's CPU backend takes without a copy."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot allocate {size:,} bytes for a batch: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def scratch(size: int) -> Array:
    """Bytes for use within one read. Sizes are rounded up so that the memory can serve the next read too."""
    return empty((1 << (size - 1).bit_length(),), np.uint8)[:size]
