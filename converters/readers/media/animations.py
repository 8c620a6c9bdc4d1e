"""Animated GIF, PNG and WebP files, through Pillow."""

import contextlib
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from converters.readers import damage
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location

TIME_BASE = Fraction(1, 1000)
_SHORTEST, _USUAL = 10, 100  # in ms; players show a GIF's frame that claims less than the first for the second
_ERRORS = (OSError, ValueError, EOFError, SyntaxError, IndexError, struct.error, Image.DecompressionBombError)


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
        Image.open(source, formats=["gif", "png", "webp"]) as image,
    ):
        limits.check("The number of pixels in a frame", image.width * image.height, limits.IMAGE_PIXELS)
        yield image


def is_animation(location: Location) -> bool:
    try:
        with _opened(location) as image:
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
                still, shown = Still(time, self._pixels(frame)), frame.info.get("duration") or 0
                time += (
                    Fraction(shown if shown >= _SHORTEST or (shown and image.format != "GIF") else _USUAL) * TIME_BASE
                )
                self.rate = number / time
                yield still

    def _pixels(self, frame: Any) -> Array:
        if frame.mode.startswith("I"):  # deep grey, which is depth
            return np.asarray(frame).astype(np.uint16)[..., None]
        pixels = np.asarray(frame.convert("RGBA"))
        self.has_transparency |= bool((pixels[..., 3] < 255).any())
        return pixels[..., :3]
