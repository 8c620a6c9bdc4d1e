"""A keyed permutation that is evaluated place by place.

Grain's shuffle is no bijection at some sizes, repeats itself between seeds and epochs, and may change its order.
"""

import math

import numpy as np

from pipeline.base.hashing import draw
from pipeline.base.types import Array

_SORTED_UP_TO = 256
_ROUNDS = 8


def permute(key: np.uint64, epochs: Array, places: Array, size: int) -> Array:
    """The element at each place of its epoch's permutation of range(size)."""
    if size <= _SORTED_UP_TO:
        # A Feistel network mixes tiny domains poorly; sorting random keys is exactly uniform.
        distinct, which = np.unique(epochs, return_inverse=True)
        orders = draw(draw(key, distinct)[:, None], np.arange(size)).argsort(axis=1, kind="stable")
        return np.asarray(orders[which, places])
    keys = draw(key, epochs)
    result = _feistel(keys, places.astype(np.uint64), size)
    # The network permutes a slightly larger rectangle. Walking on until back inside keeps it a bijection.
    while len(outside := (result >= size).nonzero()[0]):
        result[outside] = _feistel(keys[outside], result[outside], size)
    return result.astype(np.int64)


def _feistel(keys: Array, values: Array, size: int) -> Array:
    side = math.isqrt(size - 1) + 1
    height, width = np.uint64(side), np.uint64(-(-size // side))
    left, right = np.divmod(values, width)
    for turn in range(0, _ROUNDS, 2):
        left = (left + draw(keys, right + np.uint64(turn << 32)) % height) % height
        right = (right + draw(keys, left + np.uint64(turn + 1 << 32)) % width) % width
    return np.asarray(left * width + right)
