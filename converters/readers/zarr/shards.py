"""Zarr 3 may pack many chunks into one file, with an index of where each lies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from converters.readers.zarr import chunks
from converters.readers.zarr.store import Store
from pipeline.base import jsonfile
from pipeline.base.errors import DataError
from pipeline.base.types import Array

ENTRY_BYTES = 16  # an offset and a size
_CHECKSUM_BYTES = 4
_ABSENT = 2**64 - 1


class Sharding(NamedTuple):
    counts: tuple[int, ...]  # of the chunks in a shard, along each axis
    index_dtype: np.dtype[np.generic]
    index_codecs: Sequence[chunks.Config]
    index_is_last: bool

    def place_of(self, position: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """A chunk's shard, and its position in that."""
        shard, inside = zip(*map(divmod, position, self.counts), strict=True)
        return shard, inside


class Shards:
    """Reads the chunks of one array. It keeps the last index, since the next chunk is likely listed there too."""

    def __init__(self, store: Store, sharding: Sharding) -> None:
        self._store, self._sharding = store, sharding
        self._key = ""
        self._index: Array | None = None

    def chunk(self, key: str, inside: tuple[int, ...], most: int) -> bytes | None:
        """At most so many bytes, or None if the chunk or its shard is absent."""
        if key != self._key:
            self._index, self._key = self._read_index(key), key
        if self._index is None or self._index[inside].tolist() == [_ABSENT, _ABSENT]:
            return None
        start, size = self._index[inside].tolist()
        if size > most or start + size > (self._store.size(key) or 0):
            raise DataError(f"the shard {key} is damaged: its index has {size:,} bytes at {start:,}.")
        return self._store.read(key, size, start)

    def _read_index(self, key: str) -> Array | None:
        sharding, total = self._sharding, self._store.size(key)
        if total is None:
            return None
        if self._store.read(key, len(jsonfile.LFS_POINTER)) == jsonfile.LFS_POINTER:
            raise DataError(f"the shard {key} {jsonfile.LFS_ADVICE}")
        size = math.prod(sharding.counts) * ENTRY_BYTES + len(sharding.index_codecs) * _CHECKSUM_BYTES
        data = self._store.read(key, size, max(total - size, 0) if sharding.index_is_last else 0)
        try:
            return chunks.decode(data, sharding.index_codecs, (*sharding.counts, 2), sharding.index_dtype, "C")
        except DataError as error:
            raise DataError(f"the index of the shard {key} {error}") from error
