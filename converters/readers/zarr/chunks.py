"""Decodes a chunk into no more than its array declares. Only listed codecs run, since one of Zarr's is pickle."""

import bz2
import io
import lzma
import math
import struct
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import imagecodecs
import numpy as np
from crc32c import crc32c
from PIL import Image

from converters.readers.whole.reader import EXTRA
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError, import_extra
from pipeline.base.types import Array

Config = Mapping[str, Any]

_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_SIZE_AT = {"blosc": 4, "lz4": 0}  # where their headers state the decoded size
_FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "shuffle", "packbits")
_STRINGS = ("vlen-utf8", "vlen-bytes")
IMAGES = {f"imagecodecs_{name}": name for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")}
KNOWN = (*_STREAMS, *_SIZE_AT, "zstd", "crc32c", *_FILTERS, *_STRINGS, *IMAGES)
_ERRORS = (ValueError, RuntimeError, OSError, EOFError, TypeError, zlib.error, lzma.LZMAError, struct.error)
_TEXT_BYTES = 64 << 20  # of a chunk of strings, whose size is not declared


def most_bytes(codecs: Sequence[Config], shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    """The most that a chunk may take at any stage. A filter may widen its numbers, and a codec adds framing."""
    if dtype.hasobject:
        return _TEXT_BYTES
    may_widen = any(codec["id"] in (*_FILTERS, *IMAGES) for codec in codecs)
    item_bytes = max(dtype.itemsize, 8) if may_widen else dtype.itemsize
    return min(math.prod(shape) * item_bytes, limits.VALUE_BYTES) * 9 // 8 + (1 << 16)


def decode(data: Any, codecs: Sequence[Config], shape: Sequence[int], dtype: np.dtype[Any], order: Any) -> Array:
    """`codecs` are in the order of decoding."""
    try:
        for codec in codecs:
            data = _undo(codec, data, shape, dtype, most_bytes(codecs, shape, dtype))
        values: Array = data if dtype.hasobject else np.frombuffer(_flat(data), dtype)
        return values.reshape(shape, order=order)
    except UsageError:
        raise
    except (*_ERRORS, AttributeError, Warning, Image.DecompressionBombError) as error:
        raise DataError(f"is damaged ({str(error).rstrip('.')}).") from error


def _flat(data: Any) -> Any:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data if isinstance(data, np.ndarray) else data


def _undo(codec: Config, data: Any, shape: Sequence[int], dtype: np.dtype[Any], most: int) -> Any:
    name, data = codec["id"], _flat(data)
    if name in IMAGES:
        return _image(IMAGES[name], bytes(data), shape, dtype)
    if name in _STREAMS:
        stream = _STREAMS[name]()
        plain = stream.decompress(data, most)
        _require(stream.eof, "it is cut short, or larger than its array says")
        return plain
    if name == "zstd":
        return imagecodecs.zstd_decode(data, out=np.empty(most, np.uint8))
    if name == "crc32c":
        _require(crc32c(data[:-4]) == int.from_bytes(data[-4:], "little"), "its checksum is wrong")
        return data[:-4]
    if name in _SIZE_AT:
        _require(struct.unpack_from("<I", data, _SIZE_AT[name])[0] <= most, "it is larger than its array says")
        _require(name != "blosc" or struct.unpack_from("<I", data, 12)[0] == len(data), "it is cut short")
        codec = {"id": name}  # the header has all the settings
    if name in _STRINGS:
        _require(struct.unpack_from("<I", data)[0] == math.prod(shape), "it holds another number of strings")
    return import_extra("numcodecs", EXTRA, "Reading Zarr").get_codec(dict(codec)).decode(data)


def _image(name: str, data: bytes, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    if name == "jpeg2k":  # its decoder allocates by the file's header, before it looks at `out`
        with warnings.catch_warnings(action="error"), Image.open(io.BytesIO(data), formats=["jpeg2000"]) as image:
            _require(image.height * image.width <= math.prod(shape), "it is larger than its array says")
    out = np.empty([side for side in shape if side != 1], dtype)
    return np.asarray(getattr(imagecodecs, f"{name}_decode")(data, out=out))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
