"""The codecs that may run, since one of Zarr's is pickle, and decompression within a limit, which zarr-python lacks."""

import bz2
import io
import lzma
import math
import struct
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_SIZE_AT = {"blosc": 4, "lz4": 0}  # where their headers state the decoded size
IMAGES = {f"imagecodecs_{name}": name for name in ("jpegxl", "jpeg2k", "jpeg", "png", "webp")}
COMPRESSORS = (*_STREAMS, *_SIZE_AT, *IMAGES, "zstd", "shuffle", "crc32c", "crc32", "adler32", "fletcher32")
FILTERS = ("delta", "fixedscaleoffset", "quantize", "bitround", "astype", "packbits")
LEFT_TO_ZARR = (*FILTERS, "bytes", "transpose", "vlen-utf8", "vlen-bytes")
# What the libraries raise for bytes that are not what they should be.
ERRORS = (ValueError, RuntimeError, OSError, EOFError, TypeError, AttributeError, Warning, zlib.error, lzma.LZMAError,
          struct.error, Image.DecompressionBombError)  # fmt: skip
_TOO_LARGE = "it is larger than its array says"


def decompress(codec: Mapping[str, Any], data: Any, shape: tuple[int, ...], dtype: np.dtype[Any], most: int) -> Any:
    """Undoes one of `COMPRESSORS` for a chunk of this shape, into at most so many bytes."""
    import numcodecs

    name = codec["id"]
    if name in IMAGES:
        if IMAGES[name] == "jpeg2k":  # its decoder allocates by the file's header, before it looks at `out`
            with warnings.catch_warnings(action="error"), Image.open(io.BytesIO(data), formats=["jpeg2000"]) as image:
                require(image.height * image.width <= math.prod(shape), _TOO_LARGE)
        out = np.empty([side for side in shape if side != 1], dtype)
        return getattr(imagecodecs, f"{IMAGES[name]}_decode")(bytes(data), out=out).tobytes()
    if name in _STREAMS:
        stream = _STREAMS[name]()
        plain = stream.decompress(data, most)
        require(stream.eof, "it is cut short, or larger than its array says")
        return plain
    if name == "zstd":
        return imagecodecs.zstd_decode(data, out=np.empty(most, np.uint8))
    if name in _SIZE_AT:
        require(struct.unpack_from("<I", data, _SIZE_AT[name])[0] <= most, _TOO_LARGE)
        require(name != "blosc" or struct.unpack_from("<I", data, 12)[0] == len(data), "it is cut short")
        return getattr(numcodecs, name).decompress(data)  # the header has all the settings
    return numcodecs.get_codec(dict(codec)).decode(data)


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
