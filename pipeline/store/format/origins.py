"""The index's section that says where each episode came from.

Neighbours differ in little, so an entry holds how many bytes it shares with the one before, and then the rest.
"""

import os
import struct

import numpy as np

from pipeline.base.types import Array

_SIZES = struct.Struct("<HH")  # of what is shared, and of the rest
MOST_BYTES = 2**16 - 1
UNKNOWN = _SIZES.pack(0, 0)


def encoded(origin: str) -> bytes:
    return origin.encode(errors="surrogatepass")


def entry(origin: bytes, before: bytes) -> bytes:
    shared = len(os.path.commonprefix([origin, before]))  # noqa: RUF071
    return _SIZES.pack(shared, len(origin) - shared) + origin[shared:]


def parse(section: bytes, count: int) -> Array:
    """Raises ValueError or struct.error if it is malformed."""
    origins, at, origin = np.empty(count, object), 0, b""
    for episode in range(count):
        shared, rest = _SIZES.unpack_from(section, at)
        at += _SIZES.size + rest
        origin = origin[:shared] + section[at - rest : at]
        origins[episode] = origin.decode(errors="surrogatepass")
    return origins
