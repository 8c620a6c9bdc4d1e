"""One file of a folder of frames. TIFFs and rotated photos become PNGs, which lose nothing and read as they are."""

import io
import itertools
import re
import struct
import warnings
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image, ImageSequence

from converters.model.findings import Finding
from converters.model.inputs import Folder
from converters.readers import damage
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import EncodedImages, encode_png

ALPHA = Finding("the transparency ('alpha') is not converted", lost=("alpha",))
_TURNED = Finding("frames are turned as their EXIF orientation says, and are then stored as PNG", is_harmless=True)
_FAILURES = (ValueError, RuntimeError, OSError, EOFError, SyntaxError, TypeError, LookupError, struct.error)
FAILURES = (*_FAILURES, Image.DecompressionBombError)
_SUBFILE, _ORIENTATION, _SAMPLES, _PLANES = 254, 274, 277, 284  # tags
_REDUCED = 1
_SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".webp", ".gif", ".tif", ".tiff")
# By EXIF orientation: whether to transpose, then to flip the rows, and the columns.
_TURNS = {2: (0, 0, 1), 3: (0, 1, 1), 4: (0, 1, 0), 5: (1, 0, 0), 6: (1, 0, 1), 7: (1, 1, 1), 8: (1, 1, 0)}


def without_images(folder: Folder) -> Folder:
    """By their suffixes, since there can be millions, too many to open twice."""
    return replace(folder, files={n: stat for n, stat in folder.files.items() if not n.lower().endswith(_SUFFIXES)})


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
    else:
        files = EncodedImages([data])
        if (orientation := _orientation(data)) not in _TURNS:
            return files, [ALPHA] if data.startswith(b"GIF") and _is_transparent_gif(data) else []
        pixels = files[0]
    if orientation in _TURNS:
        transposes, flips_rows, flips_columns = _TURNS[orientation]
        pixels = pixels.swapaxes(0, 1) if transposes else pixels
        pixels = pixels[:: -1 if flips_rows else 1, :: -1 if flips_columns else 1]
    fits_png = pixels.dtype.name in ("uint8", "uint16") and pixels.shape[2] <= 4
    step = EncodedImages([encode_png(np.ascontiguousarray(pixels))]) if fits_png else pixels[None]
    return step, [_TURNED] if orientation in _TURNS else []


def _is_transparent_gif(data: bytes) -> bool:
    """A GIF is read as RGB. Other files keep their alpha as a channel."""
    with damage.as_damage(FAILURES, "it is a damaged GIF ({reason})."), Image.open(io.BytesIO(data)) as image:
        return "transparency" in image.info and is_transparent(np.asarray(image.convert("RGBA")))


def _orientation(data: bytes) -> int:
    if not any(mark in data for mark in (b"Exif\0", b"eXIf", b"EXIF")):
        return 1
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as image:
            return int(image.getexif().get(_ORIENTATION, 1))
    except FAILURES:  # viewers ignore tags that they cannot read, too
        return 1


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
