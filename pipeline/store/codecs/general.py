"""Compression, and the bytes of values whose size varies."""

import math
import struct

import imagecodecs
import numpy as np

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.format.fields import TEXT, Field


def compress(data: Bytes, codec: str) -> Bytes:
    if codec == "raw":
        return data
    return bytes(imagecodecs.zstd_encode(data, level=3) if codec == "zstd" else imagecodecs.lz4_encode(data))


def decompress(data: Bytes, codec: str, out: Array) -> None:
    """Fills `out`, which bounds what a payload can expand to. Zstandard takes several records at once."""
    try:
        size = len((imagecodecs.zstd_decode if codec == "zstd" else imagecodecs.lz4_decode)(data, out=out))
    except (RuntimeError, ValueError) as error:
        raise DataError(f"A {codec} record cannot be decompressed: {error}.") from error
    if size != len(out):
        raise DataError(f"A {codec} record holds {size:,} bytes in place of {len(out):,}.")


def pack(value: Array, field: Field) -> bytes:
    """The dimensions, then the numbers, or else each string's length and the strings."""
    if field.is_numeric:
        body = value.tobytes()
    else:
        items = [item.encode(errors="surrogatepass") if field.dtype == TEXT else item for item in value.flat]
        body = struct.pack(f"<{len(items)}I", *map(len, items)) + b"".join(items)
    limits.check("The size in bytes of one value", len(body), limits.VALUE_BYTES)
    return struct.pack(f"<{value.ndim}I", *value.shape) + body


def unpack(data: Bytes, field: Field) -> Array:
    try:
        shape = struct.unpack_from(f"<{len(field.shape)}I", data)
        at = 4 * len(shape)
        if not field.fits(shape):
            raise ValueError(f"its shape is {shape}")
        if field.is_numeric:
            return np.frombuffer(data[at:], np.uint8).copy().view(field.dtype).reshape(shape)
        sizes = struct.unpack_from(f"<{math.prod(shape)}I", data, at)
        at += 4 * len(sizes)
        items = np.empty(len(sizes), object)
        for i, size in enumerate(sizes):
            item = bytes(data[at : at + size])
            items[i] = item.decode(errors="surrogatepass") if field.dtype == TEXT else item
            at += size
        if at != len(data):
            raise ValueError("its strings do not fill it")
        return items.reshape(shape)
    except (struct.error, ValueError) as error:
        raise DataError(f"A stored value is no {field.type_name}: {error}.") from error


def frame(packed: bytes, codec: str) -> bytes:
    """A record's payload for a packed value: its size, then its bytes in the codec."""
    return struct.pack("<I", len(packed)) + compress(packed, codec)


def unframe(payload: Bytes, codec: str) -> Bytes:
    if codec == "raw":
        return payload[4:]
    size = int.from_bytes(payload[:4], "little")
    limits.check("The size in bytes of one value", size, limits.VALUE_BYTES + 4 * limits.NESTING)
    out = np.empty(size, np.uint8)
    if size:
        decompress(payload[4:], codec, out)
    return out.data


def blank(shape: tuple[int, ...], field: Field) -> Array:
    """An array of the field's zero: 0, the empty string, or the empty array where the shape varies."""
    if field.is_fixed:
        return np.zeros((*shape, *field.known_shape), field.dtype)
    if None not in field.shape:
        return np.full((*shape, *field.known_shape), "" if field.dtype == TEXT else b"", object)
    result = np.empty(shape, object)
    result.fill(np.zeros(field.known_shape, field.dtype if field.is_numeric else object))
    return result
