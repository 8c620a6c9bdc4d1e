"""Memory for batches. A reading thread reuses a batch's memory once nothing refers to it any more.

Fresh memory must be faulted in and zeroed by the kernel, which costs as much as reading into it.
"""

import math
import threading
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

from pipeline.base.types import Array

_SMALLEST = 1 << 18
_ALIGNMENT = 64  # JAX's CPU backend copies arrays that are aligned less
_SPARE = 2
_SIZES = 16
_local = threading.local()


def recycle_in_this_thread() -> None:
    """Turns reuse on. The spare memory goes when the thread ends."""
    _local.spare = {}


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    spare: dict[int, deque[Array]] | None = getattr(_local, "spare", None)
    if spare is None or size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    if size not in spare and len(spare) >= _SIZES:
        del spare[next(iter(spare))]
    free = spare.setdefault(size, deque(maxlen=_SPARE))
    memory = free.pop() if free else _aligned(size)
    # NumPy points every view at the first array whose base is no array, so `lease` outlives them all.
    lease = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(lease, _give_back, weakref.ref(free), memory).atexit = False
    return lease.view(dtype).reshape(shape)


def _aligned(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _give_back(free: "weakref.ref[deque[Array]]", memory: Array) -> None:
    if (target := free()) is not None:
        target.append(memory)


def scratch(shape: tuple[int, int]) -> Array:
    """Bytes for use within one read. Sizes are rounded up so that the memory can serve the next read too."""
    size = shape[0] * shape[1]
    return empty((1 << (size - 1).bit_length(),), np.uint8)[:size].reshape(shape)
