"""Image files as values: looking into them, decoding and encoding. All the heavy calls release the GIL."""

import io
import struct
import warnings
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import simplejpeg
from PIL import Image

from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs import jpeg, orientation
from pipeline.store.codecs.orientation import AS_STORED, TURNS

_DECODER_ERRORS = (ValueError, RuntimeError, OSError, EOFError, SyntaxError, struct.error, Image.DecompressionBombError)
_EXIF_MARKS = {"jpeg": b"Exif\0", "png": b"eXIf", "webp": b"EXIF"}
_ORIENTATION_TAG = 274


class Header(NamedTuple):
    format: str
    height: int
    width: int
    channels: int
    dtype: str
    orientation: int = AS_STORED  # the height and width are those after it


def sniff(data: Bytes) -> str | None:
    """Names the image format that the bytes start like."""
    start = bytes(data[:16])
    if start.startswith(b"\x89PNG\r\n\x1a\n"):
        return "png"
    if start.startswith(b"\xff\xd8\xff") and start[3:4] >= b"\xc0":
        return "jpeg"
    if start.startswith((b"GIF87a", b"GIF89a")):
        return "gif"
    if start.startswith(b"BM") and start[2:6] == struct.pack("<I", len(data)):
        return "bmp"
    return "webp" if start.startswith(b"RIFF") and start[8:12] == b"WEBP" else None


def probe(data: bytes, turn: int | None = AS_STORED) -> Header:
    """Reads an image's header, and checks that the file is whole and within the pixel limit.

    `turn` is the EXIF orientation to give it, or None for its own.
    """
    kind = sniff(data)
    if kind is None:
        raise DataError(f"Expected an image file, but found {len(data):,} bytes that start with {data[:8]!r}.")
    try:
        header = _header(kind, data)
    except _DECODER_ERRORS as error:
        raise DataError(f"A {kind.upper()} image is damaged: {error}.") from error
    pixels = header.height * header.width
    limits.check(f"The number of pixels in a {header.height}x{header.width} image", pixels, limits.IMAGE_PIXELS)
    ending = {"png": b"IEND", "jpeg": b"\xff\xd9"}.get(kind, b"")
    # An embedded thumbnail has an end marker too, and a phone may put a video after the picture.
    if not pixels or data.rfind(ending) < (jpeg.first_scan(data) if _has_no_plain_end(kind, data) else 0):
        raise DataError(f"A {kind.upper()} image of {len(data):,} bytes is cut short.")
    if (turn := turn or _stated_orientation(kind, data)) == AS_STORED:
        return header
    height, width = TURNS[turn].size(header.height, header.width)
    return header._replace(height=height, width=width, orientation=turn)


def _stated_orientation(kind: str, data: bytes) -> int:
    if kind not in _EXIF_MARKS or _EXIF_MARKS[kind] not in data:
        return AS_STORED
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
            stated = image.getexif().get(_ORIENTATION_TAG)
    except (*_DECODER_ERRORS, TypeError, LookupError):  # viewers ignore tags that they cannot read, too
        return AS_STORED
    return int(stated) if stated in TURNS else AS_STORED


def _has_no_plain_end(kind: str, data: bytes) -> bool:
    return kind == "jpeg" and not data.endswith(b"\xff\xd9")


def _header(kind: str, data: bytes) -> Header:
    if kind == "jpeg":
        return Header(kind, *jpeg.header(data), "uint8")
    if kind == "png":
        width, height, depth, colour = struct.unpack(">IIBB", data[16:26])
        if (at := data.find(b"acTL", 0, max(data.find(b"IDAT"), 0))) > 0 and data[at - 4 : at] == b"\0\0\0\x08":
            _refuse_if(int.from_bytes(data[at + 4 : at + 8], "big") > 1)
        channels = {0: 1, 4: 2, 6: 4}.get(colour, 3) + (colour in (0, 2, 3) and b"tRNS" in data[: data.find(b"IDAT")])
        return Header(kind, height, width, channels, "uint16" if depth == 16 else "uint8")
    if kind == "gif":  # Pillow warns about a huge image before we could refuse it
        width, height = struct.unpack("<HH", data[6:10])
        if width * height <= limits.IMAGE_PIXELS:
            _refuse_if(getattr(Image.open(io.BytesIO(data), formats=[kind]), "is_animated", False))
        return Header(kind, height, width, 3, "uint8")
    with Image.open(io.BytesIO(data), formats=[kind]) as image:
        _refuse_if(getattr(image, "is_animated", False))
        return Header(kind, image.height, image.width, {"L": 1, "RGBA": 4}.get(image.mode, 3), "uint8")


def _refuse_if(is_animated: bool) -> None:
    if is_animated:
        raise ValueError("it is an animation, not one frame; convert it apart from the frames, as a video")


def decode(record: Bytes, dtype: np.dtype[Any], channels: int, out: Array | None = None) -> Array:
    """Decodes to (height, width, channels), converting the channels as TensorFlow does."""
    turn, data = orientation.split(record)
    kind = sniff(data)
    try:
        if kind == "jpeg" and dtype == np.uint8 and channels in (1, 3):
            pixels = jpeg.decode(data, channels, out if turn == AS_STORED else None)
            if out is not None and turn == AS_STORED and pixels.shape == out.shape:
                return out
        elif dtype == np.float32:
            # TFDS keeps the four bytes of a float in the four channels of a PNG.
            pixels = np.ascontiguousarray(_convert(_decode_any(kind, data), np.dtype(np.uint8), 4)).view(np.float32)
        else:
            pixels = _convert(_decode_any(kind, data), dtype, channels)
    except _DECODER_ERRORS as error:
        raise jpeg.undecodable(error) from error
    if turn != AS_STORED:
        pixels = np.ascontiguousarray(TURNS[turn].view(pixels))
    if out is None:
        return pixels
    if pixels.shape != out.shape:
        raise DataError(f"An image has the shape {pixels.shape}, but its field has {out.shape}.")
    out[...] = pixels
    return out


def check(data: bytes) -> None:
    """Raises for damage that only decoding shows."""
    try:
        jpeg.reduced(data, 1, 8) if (kind := sniff(data)) == "jpeg" else _decode_any(kind, data)
    except _DECODER_ERRORS as error:
        raise jpeg.undecodable(error) from error


def _decode_any(kind: str | None, data: Bytes) -> Array:
    if kind == "jpeg":
        return jpeg.decode(data, 3)
    if kind == "png":
        return np.atleast_3d(imagecodecs.png_decode(data))
    with Image.open(io.BytesIO(data), formats=["gif", "bmp", "webp"]) as image:
        if getattr(image, "n_frames", 1) > 1:
            raise ValueError("it is an animation, not one frame")
        return np.atleast_3d(np.array(image if image.mode in ("L", "RGBA") else image.convert("RGB")))


def _convert(pixels: Array, dtype: np.dtype[Any], channels: int) -> Array:
    if pixels.dtype != dtype:
        pixels = (pixels >> 8).astype(dtype) if dtype == np.uint8 else pixels.astype(dtype) * np.uint16(257)
    found = pixels.shape[2]
    if found == channels:
        return pixels
    colour = pixels[..., : 3 if found > 2 else 1]
    if channels > 2:
        colour = np.broadcast_to(colour, (*pixels.shape[:2], 3))
    elif found > 2:
        colour = ((colour @ np.array([9797, 19234, 3737])) >> 15).astype(dtype)[..., None]  # libpng's weights
    if channels % 2:
        return np.array(colour)
    alpha = np.full_like(pixels[..., :1], np.iinfo(dtype).max) if found % 2 else pixels[..., -1:]
    return np.concatenate([colour, alpha], axis=2)


def encode_png(pixels: Array) -> bytes:
    pixels = pixels.view(np.uint8) if pixels.dtype == np.float32 else pixels
    return bytes(imagecodecs.png_encode(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def encode_jpeg(pixels: Array, quality: int) -> bytes:
    space, sampling = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
    return bytes(simplejpeg.encode_jpeg(pixels, quality, space, sampling, fastdct=False))
