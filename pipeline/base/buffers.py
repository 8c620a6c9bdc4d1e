"""Memory for batches. A reading thread reuses a batch's memory once nothing refers to it any more.

Fresh memory must be faulted in and zeroed by the kernel, which costs as much as reading into it.
"""

import contextlib
import math
import mmap
import threading
import weakref

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base.types import Array

_SMALLEST = 1 << 18
_SPARE = 2
_WATCHED = 32  # buffers of one size; a user who keeps more batches than this keeps their memory too
_SIZES = 16

# Memory, and the array that was last made of it. NumPy points all views at that array, so it outlives them.
_Lease = tuple[mmap.mmap, "weakref.ref[Array]"]


class _Local(threading.local):
    leases: dict[int, list[_Lease]] | None = None  # by size


_local = _Local()


def recycle_in_this_thread() -> None:
    """Turns reuse on. The spare memory goes when the thread ends."""
    _local.leases = {}


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    dtype, by_size = np.dtype(dtype), _local.leases
    size = math.prod(shape) * dtype.itemsize
    if by_size is None or size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    leases = by_size.pop(size, [])
    if len(by_size) >= _SIZES:
        del by_size[next(iter(by_size))]
    free: list[_Lease] = []
    in_use: list[_Lease] = []
    for lease in leases:
        (free if lease[1]() is None else in_use).append(lease)
    memory = free.pop()[0] if free else _allocate(size)
    array: Array = np.ndarray(shape, dtype, memory)
    by_size[size] = [*free[:_SPARE], *in_use[-_WATCHED:], (memory, weakref.ref(array))]
    return array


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
