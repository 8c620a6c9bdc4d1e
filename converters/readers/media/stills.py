"""A photo, or one file of a folder of frames. It keeps its bytes, but TIFF and AVIF become PNG, without loss."""

import io
import itertools
import re
import struct
import warnings
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageOps, ImageSequence

from converters.model.findings import Finding
from converters.model.inputs import Folder
from converters.readers import damage
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import AS_STORED, TURNS, EncodedImages, encode_png

ALPHA = Finding("the transparency ('alpha') is not converted", lost=("alpha",))
_FAILURES = (ValueError, RuntimeError, OSError, EOFError, SyntaxError, TypeError, LookupError, struct.error)
FAILURES = (*_FAILURES, Image.DecompressionBombError)
_SUBFILE, _ORIENTATION, _SAMPLES, _PLANES = 254, 274, 277, 284  # tags
_REDUCED = 1
_SUFFIXES = tuple(".png .jpg .jpeg .jpe .jfif .bmp .webp .gif .tif .tiff .avif .heic .heif".split())  # noqa: SIM905


def without_images(folder: Folder) -> Folder:
    """By their suffixes, since there can be millions, too many to open twice."""
    return replace(folder, files={n: stat for n, stat in folder.files.items() if not is_named_so(n)})


def is_named_so(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def is_numbered(name: str) -> bool:
    return bool(re.search(r"[0-9]", name.rpartition(".")[0]))


def is_tiff(start: bytes) -> bool:
    return start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))


def is_transparent(pixels: Array) -> bool:
    """For pixels whose last channel is alpha."""
    return bool(pixels[..., -1].min() < np.iinfo(pixels.dtype).max)


def load(data: bytes) -> tuple[EncodedImages | Array, list[Finding]]:
    """One step, the way up that a viewer shows it."""
    if is_tiff(data):
        pixels, orientation = tiff(data)
        pixels = TURNS.get(orientation, TURNS[AS_STORED]).view(pixels)
    elif data[4:8] == b"ftyp":
        pixels = _avif(data)
    else:
        return EncodedImages([data]), [ALPHA] if data.startswith(b"GIF") and _is_transparent_gif(data) else []
    fits_png = pixels.dtype.name in ("uint8", "uint16") and pixels.shape[2] <= 4
    return EncodedImages([encode_png(np.ascontiguousarray(pixels))]) if fits_png else pixels[None], []


def _avif(data: bytes) -> Array:
    problem = "it is a HEIC photo or a damaged AVIF, and cannot be read. Save it as JPEG or PNG."
    with damage.as_damage(FAILURES, problem), Image.open(io.BytesIO(data)) as image:
        limits.check("The number of pixels in an image", image.width * image.height, limits.IMAGE_PIXELS)
        if getattr(image, "is_animated", False):
            raise DataError("it is an animation, not one frame. Save it as a video.")
        return np.atleast_3d(np.array(ImageOps.exif_transpose(image)))


def _is_transparent_gif(data: bytes) -> bool:
    """A GIF is read as RGB. Other files keep their alpha as a channel."""
    with damage.as_damage(FAILURES, "it is a damaged GIF ({reason})."), Image.open(io.BytesIO(data)) as image:
        return "transparency" in image.info and is_transparent(np.asarray(image.convert("RGBA")))


def pages(image: Any, most: int | None = None) -> list[int]:
    """The numbers of an open TIFF's pages, without its thumbnails."""
    full = (image.tell() for _ in ImageSequence.Iterator(image) if not image.tag_v2.get(_SUBFILE, 0) & _REDUCED)
    numbers = list(itertools.islice(full, most))
    image.seek(0)
    return numbers


def tiff(data: bytes) -> tuple[Array, int]:
    """The pixels and their orientation. Pillow reads the tags, but would cut 16-bit colour to 8 bits."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=["tiff"]) as image:
            limits.check("The number of pixels in a TIFF image", image.width * image.height, limits.IMAGE_PIXELS)
            if len(pages(image, most=2)) > 1:
                raise DataError("it is a TIFF of several pages among single frames. Convert it apart from them.")
            tags = image.getexif()
            orientation = int(tags.get(_ORIENTATION, 1))
            if image.mode in ("P", "1", "CMYK", "YCbCr"):  # Pillow turns these itself
                return np.atleast_3d(np.array(image.convert("L" if image.mode == "1" else "RGB"))), 1
            is_planar = tags.get(_PLANES) == 2 and tags.get(_SAMPLES, 1) > 1
        pixels = np.atleast_3d(imagecodecs.tiff_decode(data))
        return np.moveaxis(pixels, 0, 2) if is_planar else pixels, orientation
    except DataError:
        raise
    except FAILURES as error:
        raise DataError(f"it is a damaged TIFF, or of a kind that cannot be read ({error}).") from error
