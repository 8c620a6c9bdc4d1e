"""The bytes of a value whose size varies: text, bytes, or an array with a free dimension."""

import math
import struct

import numpy as np

from pipeline.base import limits
from pipeline.base.dtypes import TEXT, ValueType
from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes


def pack(value: Array, kind: ValueType) -> bytes:
    """The dimensions, then the numbers, or else each string's length and the strings."""
    if kind.is_numeric:
        body = value.tobytes()
    else:
        items = [item.encode(errors="surrogatepass") if kind.dtype == TEXT else item for item in value.flat]
        body = struct.pack(f"<{len(items)}I", *map(len, items)) + b"".join(items)
    limits.check("The size in bytes of one value", len(body), limits.VALUE_BYTES)
    return struct.pack(f"<{value.ndim}I", *value.shape) + body


def unpack(data: Bytes, kind: ValueType, out: Array, slot: int) -> None:
    """Puts the value into an array from `kind.blank`."""
    try:
        shape = struct.unpack_from(f"<{len(kind.shape)}I", data)
        if not kind.fits(shape):
            raise ValueError(f"its shape is {shape}")
        body = data[4 * len(shape) :]
        if kind.is_numeric:
            items = np.frombuffer(body, np.uint8).copy().view(kind.dtype)
        else:
            items = _strings(body, math.prod(shape), kind.dtype == TEXT)
        value = items.reshape(shape)
    except (struct.error, ValueError) as error:
        raise DataError(f"A stored value is no {kind.type_name}: {error}.") from error
    out[slot] = value[()]  # a lone string must not stay wrapped in an array


def _strings(body: Bytes, count: int, is_text: bool) -> Array:
    sizes = struct.unpack_from(f"<{count}I", body)
    items, at = np.empty(count, object), 4 * count
    for i, size in enumerate(sizes):
        item = bytes(body[at : at + size])
        items[i] = item.decode(errors="surrogatepass") if is_text else item
        at += size
    if at != len(body):
        raise ValueError("its strings do not fill it")
    return items
