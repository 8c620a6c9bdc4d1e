"""What `.zarray` (format 2) or `zarr.json` (format 3) says of an array."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from converters.readers.whole.reader import count
from converters.readers.zarr import chunks
from converters.readers.zarr.shards import ENTRY_BYTES, Sharding
from pipeline.base import limits
from pipeline.base.errors import DataError


class Description(NamedTuple):
    path: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: str
    fill: Any
    codecs: Sequence[chunks.Config]  # in the order of decoding
    prefix: tuple[str, ...]  # of a chunk's name
    separator: str
    sharding: Sharding | None = None

    @property
    def grid(self) -> list[int]:
        return [-(-side // chunk) for side, chunk in zip(self.shape, self.chunk_shape, strict=True)]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def holds_images(self) -> bool:
        return len(self.shape) > 3 or any(codec["id"] in chunks.IMAGES for codec in self.codecs)

    def key(self, position: Sequence[int]) -> str:
        """Of the file that holds a chunk."""
        position = self.sharding.place_of(position)[0] if self.sharding else position
        return f"{self.path}/{self.separator.join([*self.prefix, *map(str, position)])}"


def describe(path: str, given: dict[str, Any]) -> Description:
    found = _format_3(path, given) if given["zarr_format"] == 3 else _format_2(path, given)
    limits.check("The number of dimensions", len(found.shape), limits.NESTING)
    if len(found.shape) != len(found.chunk_shape) or 0 in found.chunk_shape or found.order not in ("C", "F"):
        raise DataError(f"its chunks {found.chunk_shape} do not fit its shape {found.shape}.")
    if found.separator not in (".", "/") or found.dtype.kind not in "biufcSUO" or not found.dtype.itemsize:
        raise DataError(f"its dtype {found.dtype} or its separator {found.separator!r} is not supported.")
    if unknown := [codec["id"] for codec in found.codecs if codec["id"] not in chunks.KNOWN]:
        raise DataError(f"its codec {unknown[0]!r} is not supported.")
    limits.check("The size in bytes of one step", found.row_bytes, limits.VALUE_BYTES)
    limits.check(
        "The size in bytes of a chunk", math.prod(found.chunk_shape) * found.dtype.itemsize, limits.VALUE_BYTES
    )
    return found


def _sides(given: Sequence[Any]) -> tuple[int, ...]:
    return tuple(count("A dimension", side) for side in given)


def _format_2(path: str, given: dict[str, Any]) -> Description:
    codecs = [codec for codec in (given["compressor"], *reversed(given.get("filters") or ())) if codec]
    dtype, separator = _dtype(given["dtype"]), given.get("dimension_separator") or "."
    shape, chunk_shape = _sides(given["shape"]), _sides(given["chunks"])
    return Description(path, shape, chunk_shape, dtype, given["order"], given["fill_value"], codecs, (), separator)


def _format_3(path: str, given: dict[str, Any]) -> Description:
    naming = given["chunk_key_encoding"]
    prefix, usual = (("c",), "/") if naming["name"] == "default" else ((), ".")
    separator = (naming.get("configuration") or {}).get("separator", usual)
    shape, chunk_shape = _sides(given["shape"]), _sides(given["chunk_grid"]["configuration"]["chunk_shape"])
    listed, sharding = given["codecs"], None
    if [codec["name"] for codec in listed] == ["sharding_indexed"]:
        inner = listed[0]["configuration"]
        sharding, chunk_shape, listed = _sharding(chunk_shape, inner), _sides(inner["chunk_shape"]), inner["codecs"]
    dtype, codecs = _decoding(_dtype("O" if given["data_type"] == "string" else given["data_type"]), listed)
    return Description(path, shape, chunk_shape, dtype, "C", given["fill_value"], codecs, prefix, separator, sharding)


def _decoding(dtype: np.dtype[Any], listed: Sequence[Any]) -> tuple[np.dtype[Any], list[chunks.Config]]:
    """The dtype as it is stored, and the codecs in the order of decoding."""
    codecs: list[chunks.Config] = []
    for codec in reversed(listed):
        name, settings = codec["name"].removeprefix("numcodecs."), codec.get("configuration") or {}
        if name != "bytes":
            codecs.append({**settings, "id": name})
        elif settings.get("endian") == "big":
            dtype = dtype.newbyteorder(">")
    return dtype, codecs


def _sharding(shard_shape: tuple[int, ...], inner: dict[str, Any]) -> Sharding:
    chunk_shape = _sides(inner["chunk_shape"])
    pairs = list(zip(shard_shape, chunk_shape, strict=True))
    if not all(0 < chunk <= shard and shard % chunk == 0 for shard, chunk in pairs):
        raise DataError(f"its chunks {chunk_shape} do not fit its shards {shard_shape}.")
    counts = tuple(shard // chunk for shard, chunk in pairs)
    limits.check("The size in bytes of a shard's index", math.prod(counts) * ENTRY_BYTES, limits.JSON_BYTES)
    dtype, codecs = _decoding(np.dtype("<u8"), inner["index_codecs"])
    if unknown := [codec["id"] for codec in codecs if codec["id"] != "crc32c"]:
        raise DataError(f"the codec {unknown[0]!r} of its shards' index is not supported.")
    return Sharding(counts, dtype, codecs, inner.get("index_location", "end") == "end")


def _dtype(name: Any) -> np.dtype[Any]:
    if not isinstance(name, str) or not name.lstrip("<>|=").isalnum():
        raise DataError(f"its dtype {name} is not supported.")
    return np.dtype(name)
