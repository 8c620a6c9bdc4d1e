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
        middle = (low + high) // 2
        share = Fraction(sum(shares[low:middle]), sum(shares[low:high]))
        key = hashing.make_key(seed, "mixture", low, high)
        lighter, numbers[rows] = _choose(key, min(share, 1 - share), numbers[rows])
        left = lighter if 2 * share <= 1 else ~lighter
        split(low, middle, rows[left])
        split(middle, high, rows[~left])

    split(0, len(shares), np.arange(len(samples)))
    return sources, numbers


def _choose(key: np.uint64, share: Fraction, numbers: Array) -> tuple[Array, Array]:
    # Python's integers, since a rounded share would drift off over a long run.
    top, bottom = share.numerator, share.denominator
    exact = numbers.astype(object)
    stretch = exact * top // bottom
    begin, end = -(-stretch * bottom // top), -(-(stretch + 1) * bottom // top)
    stretch = stretch.astype(np.int64)
    place = begin + (hashing.draw(key, stretch).astype(object) * (end - begin) >> 64)
    lighter = place == exact
    return lighter, np.where(lighter, stretch, numbers - stretch - (place < exact))
