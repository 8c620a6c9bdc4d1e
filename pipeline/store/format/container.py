"""Where a record lies in an ArrayRecord file written with `group_size:1,uncompressed`, and how it is checked.

Every 64 KiB block of the file starts with a header. An offset with those headers left out is *logical*.
"""

from typing import TypeVar

import numpy as np

from pipeline.base.hashing import draw, draw_one
from pipeline.base.types import Array

OPTIONS = "group_size:1,uncompressed"
SUFFIX = ".array_record"
BLOCK_HEADER = 24
BLOCK_DATA = 65536 - BLOCK_HEADER
FIRST_CHUNK = 40
CHECK = 4  # bytes of checksum before and after each payload
_CHUNK_HEADER = 42
_VARINT_STEPS = np.array([1 << 7, 1 << 14, 1 << 21, 1 << 28]) - 2 * CHECK

Offsets = TypeVar("Offsets", int, Array)


def lead(sizes: Array | int) -> Array:
    """The logical bytes from the start of a chunk to its payload."""
    return np.asarray(_VARINT_STEPS.searchsorted(sizes, side="right") + (_CHUNK_HEADER + 1 + CHECK))


def lead_of(size: int) -> int:
    """`lead`, for one size."""
    return _CHUNK_HEADER + -(-(size + 2 * CHECK).bit_length() // 7) + CHECK


def chunk_size(sizes: Array | int) -> Array:
    return np.asarray(lead(sizes) + sizes + CHECK)


def extent(lengths: Array, step_bytes: int, steps_per_record: int) -> Array:
    """The logical bytes that the records of so many steps take."""
    whole, rest = np.divmod(lengths, steps_per_record)
    return np.asarray(whole * chunk_size(steps_per_record * step_bytes) + (rest > 0) * chunk_size(rest * step_bytes))


def position(logical: Offsets) -> Offsets:
    """The place in the file of a logical byte."""
    place: Offsets = logical + BLOCK_HEADER * (logical // BLOCK_DATA + 1)
    return place


def masks(seals: Array | np.uint64, logical: Array) -> Array:
    """What the checksum word at a logical offset is XORed with.

    The mask ties a record to its episode and place: a valid record from anywhere else fails.
    """
    return draw(seals, logical).astype(np.uint32)


def mask_of(seal: int, logical: int) -> int:
    """`masks`, for one word."""
    return draw_one(seal, logical) & 0xFFFFFFFF
