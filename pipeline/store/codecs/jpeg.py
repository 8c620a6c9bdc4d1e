"""Decodes JPEG files strictly, so that damaged pixels are an error. Oddities that touch no pixel are put right."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import simplejpeg

from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes

T = TypeVar("T")

FIRST_BYTE = 0xFF  # of no other image format
_JFIF, _ADOBE, _START_OF_SCAN, _COMMENT = 0xE0, 0xEE, 0xDA, 0xFE
_SEQUENTIAL_FRAMES = (0xC0, 0xC1, 0xC9)
_EXACT = (False, False)  # no fast DCT, and no fast upsampling
_WHOLE_SPECTRUM = b"\x00\x3f\x00"


def undecodable(error: Exception) -> DataError:
    return DataError(f"An image cannot be decoded: {error}.")


def header(file: Bytes) -> tuple[int, int, int]:
    """Height, width and channels. Raises ValueError."""
    try:
        height, width, space, _ = _tolerantly(simplejpeg.decode_jpeg_header, file)
    except KeyError as error:
        raise ValueError("its header names no known colour space or sampling") from error
    return height, width, 1 if space == "Gray" else 3


def size(file: Bytes) -> tuple[int, int]:
    try:
        return header(file)[:2]
    except ValueError as error:
        raise undecodable(error) from error


def decode(file: Bytes, channels: int, out: Array | None = None) -> Array:
    """To 1 or 3 channels, in the memory of `out` if that is given. Raises ValueError."""
    pixels: Array = _tolerantly(
        simplejpeg.decode_jpeg, file, ("RGB" if channels == 3 else "GRAY", *_EXACT, 0, 0, 1, out)
    )
    return pixels


def reduced(file: Bytes, channels: int, reduction: int) -> Array:
    """At 1, 1/2, 1/4 or 1/8 of its size. Raises ValueError."""
    height, width, _ = header(file)
    least = -(-height // reduction), -(-width // reduction), reduction
    pixels: Array = _tolerantly(simplejpeg.decode_jpeg, file, ("RGB" if channels == 3 else "GRAY", *_EXACT, *least))
    return pixels


def first_scan(file: bytes) -> int:
    """Where the pixels begin."""
    return next((stop for marker, _, stop in _segments(file) if marker == _START_OF_SCAN), len(file))


def decoder_into(out: Array, reduction: int) -> Callable[[Bytes], None]:
    """A function that fills `out`, which has one channel or four, with a file at 1, 1/2, 1/4 or 1/8 of its size."""
    height, width, channels = shape = out.shape
    least = (height, width, reduction) if reduction > 1 else (0, 0, 1)
    settings = ("RGBX" if channels == 4 else "GRAY", *_EXACT, *least, out.data)

    def decode(file: Bytes) -> None:
        try:
            pixels = _tolerantly(simplejpeg.decode_jpeg, file, settings)
        except ValueError as error:
            raise undecodable(error) from error
        if pixels.shape != shape:
            raise DataError(f"An image is {pixels.shape[0]}x{pixels.shape[1]}, but its field is {height}x{width}.")

    return decode


def _tolerantly(read: Callable[..., T], file: Bytes, arguments: tuple[Any, ...] = ()) -> T:
    try:
        return read(file, *arguments)
    except ValueError:
        # libjpeg reports only its first complaint, so ignoring a harmless one could hide damage further on.
        tidy = _tidied(bytes(file))
    try:
        return read(tidy, *arguments)
    except ValueError as error:
        # Many cameras leave stray bytes after a scan.
        if "extraneous bytes" not in str(error):
            raise
    return read(tidy, *arguments, strict=False)


def _tidied(file: bytes) -> bytes:
    """Without metadata and stray bytes before the first scan, and with the values that libjpeg expects."""
    kept, is_sequential = [file[:2]], False
    for marker, start, stop in _segments(file):
        segment = file[start:stop]
        is_sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _START_OF_SCAN:
            return b"".join([*kept, segment[:-3] + _WHOLE_SPECTRUM if is_sequential else segment, file[stop:]])
        if marker == _JFIF and segment[4:9] == b"JFIF\0":
            kept.append(segment[:9] + b"\x01" + segment[10:])  # the major version
        elif marker == _ADOBE or not _JFIF <= marker <= _COMMENT:  # Adobe's says how colours are coded
            kept.append(segment)
    return file


def _segments(file: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker of the header, and where its segment starts and stops."""
    stop = 2
    while True:
        start = file.find(b"\xff", stop)
        if start < 0 or start + 4 > len(file):
            return
        marker = file[start + 1]
        if marker in (0, 0xFF):  # stray bytes, or filling
            stop = start + 1
            continue
        stop = start + 2 + int.from_bytes(file[start + 2 : start + 4], "big")
        yield marker, start, stop
