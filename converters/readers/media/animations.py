"""Animated GIF, PNG and WebP files, and TIFFs of several pages, through Pillow."""

import contextlib
import struct
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from converters.readers import damage
from converters.readers.media import stills
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location

TIME_BASE = Fraction(1, 1000)
_SHORTEST, _USUAL = 10, 100  # in ms; players show a GIF's frame that claims less than the first for the second
_ERRORS = (
    OSError,
    ValueError,
    EOFError,
    SyntaxError,
    LookupError,
    TypeError,
    UserWarning,
    struct.error,
    Image.DecompressionBombError,
)
_BITS = 258  # a TIFF's tag


class Still(NamedTuple):
    time: Fraction
    array: Array

    def pixels(self) -> Array:
        return self.array


@contextlib.contextmanager
def _opened(location: Location) -> Iterator[Any]:
    with (
        damage.watched(location) as source,
        damage.as_damage(_ERRORS, "it is damaged or truncated ({reason}). Copy it again."),
        Image.open(source, formats=["gif", "png", "webp", "tiff"]) as image,
    ):
        limits.check("The number of pixels in a frame", image.width * image.height, limits.IMAGE_PIXELS)
        yield image


def is_animation(location: Location) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"), _opened(location) as image:
            if image.format == "TIFF":
                return len(stills.pages(image, most=2)) > 1
            return bool(getattr(image, "is_animated", False))
    except DataError:
        return False


class Animation:
    """`rate` is the mean of all that has been read."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self.rate: Fraction | None = None
        self.has_transparency = False

    def frames(self) -> Iterator[Still]:
        time = Fraction(0)
        with _opened(self._location) as image:
            # An animated PNG may have a picture for viewers that do not animate, which is no frame.
            skipped = int(bool(image.info.get("default_image")))
            for number, frame in enumerate(ImageSequence.Iterator(image), 1 - skipped):
                if not number:
                    continue
                still = Still(time, self._pixels(frame))
                time += _seconds_shown(frame.info.get("duration") or 0, is_gif=image.format == "GIF")
                self.rate = number / time
                yield still

    def _pixels(self, frame: Any) -> Array:
        if frame.mode.startswith("I"):  # deep grey, which is depth
            return np.asarray(frame).astype(np.uint16)[..., None]
        pixels = np.asarray(frame.convert("RGBA"))
        self.has_transparency |= bool((pixels[..., 3] < 255).any())
        return pixels[..., :3]


def _seconds_shown(stated_ms: float, is_gif: bool) -> Fraction:
    is_ignored = not stated_ms or (is_gif and stated_ms < _SHORTEST)
    return Fraction(_USUAL if is_ignored else stated_ms) * TIME_BASE


def tiff_pages(location: Location) -> Iterator[Array]:
    """In their own dtype and channels."""
    with _opened(location) as image:
        with _strictly():
            numbers = stills.pages(image)
        for number in numbers:
            with _strictly():
                image.seek(number)
                pixels = _page(image)
            yield pixels


def _strictly() -> contextlib.AbstractContextManager[None]:
    """Pillow only warns of a truncated TIFF, and gives the pages that are left."""
    return warnings.catch_warnings(action="error", category=UserWarning)


def _page(image: Any) -> Array:
    limits.check("The number of pixels in a frame", image.width * image.height, limits.IMAGE_PIXELS)
    if len(image.getbands()) > 1 and max(image.tag_v2.get(_BITS, (8,))) > 8:
        raise DataError("its pages have colour of over 8 bits, which only single TIFFs keep. Save each page as a file.")
    plain_mode = {"1": "L", "P": "RGB", "CMYK": "RGB", "YCbCr": "RGB"}.get(image.mode)
    pixels = np.atleast_3d(np.array(image.convert(plain_mode) if plain_mode else image))
    return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
