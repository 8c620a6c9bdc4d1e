"""Which source of a mixture each sample comes from.

The sources are halved again and again. At each split the stream is cut into stretches that each owe the lighter half
exactly one sample, and that sample takes a random place in its stretch. So the order has no period, and every prefix
holds each source's share to within one sample per split: ceil(log2(sources)) in all.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array


def interleave(seed: int, shares: Sequence[Fraction], samples: Array) -> tuple[Array, Array]:
    """Each sample's source, and its number in that source's own stream."""
    sources, numbers = np.zeros_like(samples), samples.copy()

    def split(low: int, high: int, rows: Array) -> None:
        if high - low == 1 or not len(rows):
            sources[rows] = low
            return
        left, numbers[rows] = _halve(seed, shares, low, high, numbers[rows])
        split(low, (low + high) // 2, rows[left])
        split((low + high) // 2, high, rows[~left])

    split(0, len(shares), np.arange(len(samples)))
    return sources, numbers


def counts_before(seed: int, shares: Sequence[Fraction], samples: Array) -> Array:
    """How many of the samples before each of these every source has, as (sources, samples)."""

    def split(low: int, high: int, counts: Array) -> list[Array]:
        if high - low == 1:
            return [counts]
        left, numbers = _halve(seed, shares, low, high, counts)
        on_the_left, middle = np.where(left, numbers, counts - numbers), (low + high) // 2
        return split(low, middle, on_the_left) + split(middle, high, counts - on_the_left)

    return np.array(split(0, len(shares), samples))


def _halve(seed: int, shares: Sequence[Fraction], low: int, high: int, numbers: Array) -> tuple[Array, Array]:
    """Which samples of `shares[low:high]` go to the left half, and each one's number in its half."""
    share = Fraction(sum(shares[low : (low + high) // 2]), sum(shares[low:high]))
    lighter, numbers = _choose(hashing.make_key(seed, "mixture", low, high), min(share, 1 - share), numbers)
    return lighter if 2 * share <= 1 else ~lighter, numbers


def _choose(key: np.uint64, share: Fraction, numbers: Array) -> tuple[Array, Array]:
    # A rounded share would drift off over a long run, so Python's integers step in where 64 bits are too few.
    top, bottom = share.numerator, share.denominator
    is_small = bottom < 2**31 and int(numbers.max()) * top < 2**62
    exact = numbers if is_small else numbers.astype(object)
    stretch = exact * top // bottom
    begin, end = -(-stretch * bottom // top), -(-(stretch + 1) * bottom // top)
    stretch = stretch.astype(np.int64)
    place = begin + _scaled(hashing.draw(key, stretch), end - begin)
    lighter = place == exact
    return lighter, np.where(lighter, stretch, numbers - stretch - (place < exact))


def _scaled(draws: Array, sizes: Array) -> Array:
    """`draws * sizes >> 64`, for sizes that are Python's integers or have at most 31 bits."""
    if sizes.dtype == object:
        return np.asarray(draws.astype(object) * sizes >> 64)
    high, low = (half.astype(np.int64) for half in np.divmod(draws, np.uint64(2**32)))
    return np.asarray(high * sizes + (low * sizes >> 32) >> 32)
