"""One array. Its chunks are fetched and checked here, and zarr-python makes values of them.

They reach it through a store in memory, since it takes an absent chunk for the fill value without a word, and
spends several times as long on a small chunk as reading it takes.
"""

import functools
import itertools
import json
import math
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.readers.metadata import EXTRA, count
from converters.readers.zarr import codecs
from converters.readers.zarr.store import ZarrStore
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError, import_extra
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array

Shape = tuple[int, ...]
_HELD_BYTES = 64 << 20  # of rows that are read ahead, and of a chunk of strings, whose size is not declared
_AHEAD_BYTES, _AHEAD_CHUNKS = 1 << 20, 128
_NO_CHUNK = 2**64 - 1  # in a shard's index


@dataclass(frozen=True)
class ZarrArray:
    path: str
    document: dict[str, Any]  # its metadata, as it would be without shards and compressors
    compressors: Sequence[dict[str, Any]]  # in the order of decoding
    shape: Shape
    chunks: Shape
    dtype: np.dtype[Any]
    fill: Any
    name_of: Callable[[Shape], str]  # the file at a position in the grid
    can_join: bool  # whether the bytes of consecutive chunks are those of one taller chunk
    per_shard: Shape  # how many chunks a file holds along each axis
    sharding: dict[str, Any] | None

    @property
    def holds_images(self) -> bool:
        return len(self.shape) > 3 or any(codec["id"] in codecs.IMAGES for codec in self.compressors)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @cached_property
    def most_bytes(self) -> int:
        """Of a chunk at any stage. A filter may widen its numbers, and a codec adds framing."""
        item = max(self.dtype.itemsize, 0 if self.can_join and not self.holds_images else 8)
        most = min(math.prod(self.chunks) * item, limits.VALUE_BYTES) * 9 // 8 + (1 << 16)
        return _HELD_BYTES if self.dtype.hasobject else most

    def key(self, position: Shape) -> str:
        place = tuple(map(int.__floordiv__, position, self.per_shard)) if self.sharding else position
        return f"{self.path}/{self.name_of(place)}"

    def columns(self) -> Iterator[Shape]:
        """The positions of the chunks that share a row."""
        return itertools.product(*(range(-(-n // c)) for n, c in zip(self.shape[1:], self.chunks[1:], strict=True)))


def describe(path: str, given: dict[str, Any]) -> ZarrArray:
    if not given:
        raise DataError(f"{path} has chunks, but its .zarray is missing.")
    given, sharding = {**given, "attributes": {}}, None
    if given["zarr_format"] == 3:
        outer, listed = given["chunk_grid"]["configuration"]["chunk_shape"], given["codecs"]
        if [codec["name"] for codec in listed] == ["sharding_indexed"]:
            sharding = listed[0]["configuration"]
        inner, listed = (sharding["chunk_shape"], sharding["codecs"]) if sharding else (outer, listed)
        chain = [{**(c.get("configuration") or {}), "id": c["name"].removeprefix("numcodecs.")} for c in listed]
    else:
        outer = inner = given["chunks"]
        listed = chain = [codec for codec in (*(given.get("filters") or ()), given["compressor"]) if codec]
    compressors = list(itertools.takewhile(lambda codec: codec["id"] in codecs.COMPRESSORS, reversed(chain)))
    rest = [codec["id"] for codec in chain[: len(chain) - len(compressors)]]
    if unknown := [name for name in rest if name not in codecs.LEFT_TO_ZARR]:
        among = " among these others" * (unknown[0] in (*codecs.COMPRESSORS, "sharding_indexed"))
        raise DataError(f"its codec {unknown[0]!r} is not supported{among}.")
    if set(rest) & set(codecs.FILTERS) and any(codec.get("endian") == "big" for codec in chain):
        raise DataError("it is big-endian and has a filter, which zarr-python misreads. Save it little-endian.")
    if given["zarr_format"] == 3:
        given["codecs"] = listed[: len(rest)] or [{"name": "bytes", "configuration": {"endian": "little"}}]
    else:
        given |= {"filters": listed[: len(rest)] or None, "compressor": None}
    shape, chunks, outer = (tuple(count("A dimension", n) for n in sides) for sides in (given["shape"], inner, outer))
    limits.check("The number of dimensions", len(shape), limits.NESTING)
    if not shape:
        raise DataError("it has no time axis.")
    if not len(shape) == len(chunks) == len(outer) or 0 in (*chunks, *outer) or np.mod(outer, chunks).any():
        raise DataError(f"its chunks {chunks} do not fit its shape {shape}{f' or shards {outer}' * bool(sharding)}.")
    opened = _open(given, shape, chunks, {})
    dtype = np.dtype(object) if opened.dtype.kind == "T" else opened.dtype.newbyteorder("=")
    if dtype.kind not in "biufcSUO" or not dtype.itemsize:
        raise DataError(f"its dtype {dtype} is not supported.")
    per_shard = tuple(map(int.__floordiv__, outer, chunks))
    limits.check("The size in bytes of one step", math.prod(shape[1:]) * dtype.itemsize, limits.VALUE_BYTES)
    limits.check("The size in bytes of a chunk", math.prod(chunks) * dtype.itemsize, limits.VALUE_BYTES)
    limits.check("The number of chunks in one step", math.prod(opened.cdata_shape[1:]), limits.FIELDS * 16)
    limits.check("The size in bytes of a shard's index", math.prod(per_shard) * 16, limits.JSON_BYTES)
    if sharding and [codec["name"] for codec in sharding["index_codecs"]] not in (["bytes"], ["bytes", "crc32c"]):
        raise DataError("the codecs of its shards' index are not supported.")
    can_join = rest in ([], ["bytes"]) and given.get("order", "C") == "C"
    fill = ("" if dtype.kind in "OSU" else 0) if opened.fill_value is None else opened.fill_value
    name_of = opened.metadata.encode_chunk_key
    return ZarrArray(path, given, compressors, shape, chunks, dtype, fill, name_of, can_join, per_shard, sharding)


def _open(document: dict[str, Any], shape: Shape, chunks: Shape, files: dict[str, Any]) -> Any:
    zarr, version = import_extra("zarr", EXTRA, "Reading Zarr"), document["zarr_format"]
    grid = {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}}}
    text = json.dumps({**document, "shape": shape, **(grid if version == 3 else {"chunks": chunks})})
    files = {**files, "zarr.json" if version == 3 else ".zarray": text.encode()}
    wrapped = import_extra("zarr.buffer.cpu", EXTRA, "Reading Zarr").Buffer.from_bytes
    buffers = {key: wrapped(data) for key, data in files.items()}
    with warnings.catch_warnings(action="ignore"):  # that other libraries may lack a codec or a type
        return zarr.open_array(zarr.storage.MemoryStore(buffers, read_only=True), mode="r", zarr_format=version)


class ChunkReader:
    """Reads an array up to row `end`. Chunks ignore episodes, so it keeps the rows that the next one needs.

    `on_absent` hears the key of an absent chunk, and raises unless that is to hold the fill value.
    """

    def __init__(self, store: ZarrStore, array: ZarrArray, end: int, on_absent: Callable[[str], None]) -> None:
        self._store, self._array, self._end, self._on_absent = store, array, min(end, array.shape[0]), on_absent
        self._first, self._held = 0, np.empty((0, *array.shape[1:]), array.dtype)
        self._index = functools.lru_cache(64)(functools.partial(_shard_index, store, array))

    def read(self, start: int, stop: int) -> Array:
        held = self._held[start - self._first : stop - self._first] if start >= self._first else self._held[:0]
        if (at := start + len(held)) == stop:
            return held
        array, tall = self._array, self._array.chunks[0]
        if stop > array.shape[0]:
            raise DataError(f"it ends at row {stop:,}, but {array.path} has only {array.shape[0]:,}.")
        most = at + _HELD_BYTES // max(array.row_bytes, 1)
        ahead = at + tall * min(_AHEAD_BYTES // (math.prod(array.chunks) * array.dtype.itemsize), _AHEAD_CHUNKS)
        ends = [max(stop, min(-(-row // tall) * tall, most, self._end)) for row in (max(stop, ahead), stop)]
        try:
            self._first, self._held = at, self._load(at, ends[0])
        except DataError:  # a bad chunk further on is another episode's trouble
            self._first, self._held = at, self._load(at, ends[1])
        return np.concatenate([held, self._held[: stop - at]]) if len(held) else self._held[: stop - at]

    def place(self, position: Shape) -> tuple[str, int, int] | None:
        """A chunk's file, offset and size, or None if it is absent."""
        key = self._array.key(position)
        if (total := self._store.sizes.get(key)) is None or not self._array.sharding:
            return None if total is None else (key, 0, total)
        start, size = self._index(key)[tuple(map(int.__mod__, position, self._array.per_shard))].tolist()
        if start + size > total and not start == size == _NO_CHUNK:
            raise DataError(f"the shard {key} is damaged: its index has {size:,} bytes at {start:,}.")
        return None if start == _NO_CHUNK else (key, start, size)

    def _load(self, start: int, stop: int) -> Array:
        array, tall = self._array, self._array.chunks[0]
        out = np.empty((stop - start, *array.shape[1:]), array.dtype)
        for column in array.columns():
            across = [slice(n * side, (n + 1) * side) for n, side in zip(column, array.chunks[1:], strict=True)]
            places = ((n, self.place((n, *column))) for n in range(start // tall, -(-stop // tall)))
            for is_absent, group in itertools.groupby(places, lambda pair: pair[1] is None):
                numbers, run = zip(*group, strict=True)
                top = numbers[0] * tall
                target = out[max(top - start, 0) : top + len(run) * tall - start, *across]
                if is_absent:
                    self._on_absent(array.key((numbers[0], *column)))
                    target[...] = array.fill
                    continue
                # Chunks at an edge are stored at full size.
                values = self._decoded(run)[max(start - top, 0) :][*map(slice, target.shape)]
                if values.shape == out.shape:
                    return np.ascontiguousarray(values, array.dtype)
                target[...] = values
        return out

    def _decoded(self, places: Sequence[tuple[str, int, int]]) -> Any:
        array, (tall, *sides) = self._array, self._array.chunks
        shape, plain = (tall * len(places), *sides), [self._decompressed(*place) for place in places]
        chunks, plain = (shape, [b"".join(plain)]) if array.can_join and plain[1:] else (array.chunks, plain)
        files = {array.name_of((n, *[0] * len(sides))): data for n, data in enumerate(plain)}
        try:
            return _open(array.document, shape, chunks, files)[:]
        except codecs.ERRORS as error:
            raise _damaged(places[0][0] + " or one after it" * (len(places) > 1), error) from error

    def _decompressed(self, key: str, start: int, size: int) -> Any:
        array, values = self._array, math.prod(self._array.chunks)
        data = self._store.read(key, start, min(size, array.most_bytes))
        if data.startswith(jsonfile.LFS_POINTER):
            raise DataError(f"the chunk {key} {jsonfile.LFS_ADVICE}")
        try:
            codecs.require(size <= array.most_bytes, "it is larger than its array says")
            for codec in array.compressors:
                data = codecs.decompress(codec, data, array.chunks, array.dtype, array.most_bytes)
            codecs.require(not array.can_join or len(data) == values * array.dtype.itemsize, "its size is wrong")
            if array.dtype.hasobject:
                codecs.require(struct.unpack_from("<I", data)[0] == values, "it holds another number of strings")
        except codecs.ERRORS as error:
            raise _damaged(key, error) from error
        return data


def _shard_index(store: ZarrStore, array: ZarrArray, key: str) -> Array:
    """Each chunk's offset and size. zarr-python does not tell which are absent."""
    assert array.sharding
    if store.sizes[key] < 200 and store.read(key, 0, 200).startswith(jsonfile.LFS_POINTER):
        raise DataError(f"the shard {key} {jsonfile.LFS_ADVICE}")
    order, *checksum = array.sharding["index_codecs"]
    size = math.prod(array.per_shard) * 16 + 4 * len(checksum)
    is_last = array.sharding.get("index_location", "end") == "end"
    data = store.read(key, max(store.sizes[key] - size, 0) * is_last, size)
    try:
        data = codecs.decompress({"id": "crc32c"}, data, (), array.dtype, size) if checksum else data
        dtype = ">u8" if order.get("configuration", {}).get("endian") == "big" else "<u8"
        return np.frombuffer(data, dtype).reshape(*array.per_shard, 2)
    except codecs.ERRORS as error:
        raise _damaged(f"index of {key}", error) from error


def _damaged(key: str, error: BaseException) -> DataError:
    return DataError(f"the chunk {key} is damaged ({str(error).rstrip('.')}).")
