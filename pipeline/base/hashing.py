"""The counter hash behind every random choice and checksum mask. Its values are frozen."""

import functools

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from pipeline.base.types import Array

_GOLDEN, _FIRST, _SECOND = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_30, _27, _31 = np.uint64(30), np.uint64(27), np.uint64(31)
_ALL_BITS = (1 << 64) - 1


@functools.lru_cache(1024, typed=True)
def make_key(*parts: int | str) -> np.uint64:
    """Turns a seed and a purpose into a key that is unrelated to all others."""
    text = "".join(f"{len(str(part))}:{part}" for part in parts)
    return np.uint64(xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")))


def draw(key: np.uint64 | Array, counters: ArrayLike) -> Array:
    """Output number `counter` of the SplitMix64 generator seeded with `key`, for an array of counters."""
    x: Array = np.atleast_1d(counters).astype(np.uint64) * _GOLDEN + key
    x ^= x >> _30
    x *= _FIRST
    x ^= x >> _27
    x *= _SECOND
    x ^= x >> _31
    return x


def draw_one(key: int, counter: int) -> int:
    """`draw`, far faster for one counter."""
    x = counter * int(_GOLDEN) + key & _ALL_BITS
    x = (x ^ x >> 30) * int(_FIRST) & _ALL_BITS
    x = (x ^ x >> 27) * int(_SECOND) & _ALL_BITS
    return x ^ x >> 31


def below(key: np.uint64 | Array, counters: ArrayLike, bound: ArrayLike) -> Array:
    """Integers in [0, bound). The remainder's bias is under bound / 2**64."""
    result: Array = (draw(key, counters) % np.asarray(bound).astype(np.uint64)).astype(np.int64)
    return result


def uniform(key: np.uint64 | Array, counters: ArrayLike) -> Array:
    """Floats in [0, 1)."""
    return (draw(key, counters) >> np.uint64(11)) * 2.0**-53


def digest(*arrays: ArrayLike) -> str:
    """A short name for the contents of some arrays, of integers or of float64."""
    hasher = xxhash.xxh3_64()
    for array in arrays:
        values = np.ascontiguousarray(array)
        hasher.update(values.size.to_bytes(8, "little"))
        hasher.update(values.data if values.dtype.itemsize == 8 else values.astype(np.int64).data)
    return hasher.hexdigest()
