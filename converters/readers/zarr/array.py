"""Reads an array's rows from its chunks."""

import itertools
from collections.abc import Callable

import numpy as np

from converters.model.episode import SKIP_ADVICE
from converters.readers.zarr import chunks
from converters.readers.zarr.description import Description
from converters.readers.zarr.shards import Shards
from converters.readers.zarr.store import Store
from pipeline.base import jsonfile
from pipeline.base.errors import DataError
from pipeline.base.types import Array

_HELD_BYTES = 64 << 20


class Chunked:
    """`on_absent` hears the key of a chunk that is read as the fill value. Without it, that is an error."""

    def __init__(self, store: Store, about: Description, on_absent: Callable[[str], None] | None = None) -> None:
        self._store, self._about, self._on_absent = store, about, on_absent
        self._shards = about.sharding and Shards(store, about.sharding)
        self._held: dict[tuple[int, ...], Array] = {}  # chunks ignore episodes, so the next one needs them again

    def rows(self, start: int, stop: int) -> Array:
        about = self._about
        out = np.empty((stop - start, *about.shape[1:]), about.dtype.newbyteorder("="))
        if not out.size:
            return out
        tall = about.chunk_shape[0]
        for position in itertools.product(range(start // tall, -(-stop // tall)), *map(range, about.grid[1:])):
            top, *corner = (index * side for index, side in zip(position, about.chunk_shape, strict=True))
            across = (slice(at, at + side) for at, side in zip(corner, about.chunk_shape[1:], strict=True))
            first = max(start, top)
            target = out[(slice(first - start, top + tall - start), *across)]
            chunk = self._chunk(position)[first - top :]
            target[...] = chunk[tuple(map(slice, target.shape))]  # those at an edge are stored at full size
        return out

    def _chunk(self, position: tuple[int, ...]) -> Array:
        if position in self._held:
            return self._held[position]
        if self._held and next(iter(self._held))[0] != position[0]:
            self._held.clear()
        about, key = self._about, self._about.key(position)
        data = self._stored(key, position)
        if data is None:
            return self._filled(key)
        if data.startswith(jsonfile.LFS_POINTER):
            raise DataError(f"the chunk {key} {jsonfile.LFS_ADVICE}")
        try:
            chunk = chunks.decode(data, about.codecs, about.chunk_shape, about.dtype, about.order)
        except DataError as error:
            raise DataError(f"the chunk {key} {error}") from error
        if len(self._held) * chunk.nbytes < _HELD_BYTES:
            self._held[position] = chunk
        return chunk

    def _stored(self, key: str, position: tuple[int, ...]) -> bytes | None:
        about = self._about
        most = chunks.most_bytes(about.codecs, about.chunk_shape, about.dtype)
        if self._shards and about.sharding:
            return self._shards.chunk(key, about.sharding.place_of(position)[1], most)
        return self._store.read(key, most)

    def _filled(self, key: str) -> Array:
        about = self._about
        if self._on_absent is None or about.fill is None:
            may_fill = about.holds_images and about.fill is not None
            advice = f" {SKIP_ADVICE} Pass --absent-chunks fill if those frames really are blank." * may_fill
            raise DataError(f"the chunk {key} is absent, as after an unfinished copy.{advice}")
        try:
            fill = np.array(about.fill or ("" if about.dtype.kind in "OSU" else 0), about.dtype).reshape(())
        except jsonfile.MALFORMED as error:
            raise DataError(f"the chunk {key} is absent, and {about.fill!r} cannot fill it.") from error
        self._on_absent(key)
        return np.broadcast_to(fill, about.chunk_shape)
