"""Animated GIF, PNG and WebP files, and TIFFs of several pages, through Pillow."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageSequence

from converters.model.inputs import Input
from converters.readers import damage
from converters.readers.media import stills, timing
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array

SUFFIXES = (".gif", ".png", ".apng", ".webp", ".tif", ".tiff")
_TICK = Fraction(1, 1000)
_SHORTEST, _USUAL = 10, 100  # in ms; players show a GIF's frame that claims less than the first for the second
_ERRORS = (*stills.FAILURES, UserWarning)
_BITS = 258  # a TIFF's tag


class Still(NamedTuple):
    time: Fraction
    end: Fraction
    array: Array

    def pixels(self) -> Array:
        return self.array[..., :3]


@contextlib.contextmanager
def _opened(file: Input) -> Iterator[Any]:
    with (
        damage.watched(file) as source,
        damage.as_damage(_ERRORS, "it is damaged or truncated ({reason}). Copy it again."),
        Image.open(source, formats=["gif", "png", "webp", "tiff"]) as image,
    ):
        limits.check("The number of pixels in a frame", image.width * image.height, limits.IMAGE_PIXELS)
        yield image


def is_animation(file: Input) -> bool | None:
    """None if it is damaged."""
    with contextlib.suppress(DataError), warnings.catch_warnings(action="ignore"), _opened(file) as image:
        return len(stills.pages(image, most=2)) > 1 if image.format == "TIFF" else getattr(image, "is_animated", False)
    return None


def length(file: Input) -> int:
    with warnings.catch_warnings(action="ignore"), _opened(file) as image:
        return getattr(image, "n_frames", 1)


def frame_size(file: Input) -> tuple[int, int]:
    with warnings.catch_warnings(action="ignore"), _opened(file) as image:
        return image.height, image.width


def digest(file: Input) -> int:
    hasher = xxhash.xxh3_64()
    with file.open() as source:
        while block := source.read(1 << 20):
            hasher.update(block)
    return hasher.intdigest()


def survey(file: Input, most: int | None) -> tuple[timing.Pace, bool]:
    """The pace, and whether any pixel is transparent. Only the frames tell, so it decodes all, or the first `most`."""
    times, has_alpha, end = [], False, Fraction(0)
    for still in itertools.islice(frames(file), most):
        times.append(float(still.time / _TICK))
        end = still.end
        has_alpha |= still.array.shape[2] == 4 and stills.is_transparent(still.array)
    # A frame that is held for long stands for equal ones, and none is missing.
    return timing.pace_of(np.array(times), _TICK, len(times) / end if end else None, may_have_holes=False), has_alpha


def frames(file: Input) -> Iterator[Still]:
    time = Fraction(0)
    with _opened(file) as image:
        # An animated PNG may have a picture for viewers that do not animate, which is no frame.
        for frame in itertools.islice(ImageSequence.Iterator(image), bool(image.info.get("default_image")), None):
            is_depth = frame.mode.startswith("I")
            pixels = np.asarray(frame).astype(np.uint16)[..., None] if is_depth else np.asarray(frame.convert("RGBA"))
            stated = frame.info.get("duration") or 0
            is_ignored = not stated or (image.format == "GIF" and stated < _SHORTEST)
            end = time + _TICK * Fraction(_USUAL if is_ignored else stated)
            yield Still(time, end, pixels)
            time = end


def tiff_pages(file: Input) -> Iterator[Array]:
    """In their own dtype and channels."""
    with _opened(file) as image:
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
