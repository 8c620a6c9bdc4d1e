"""Resizes frames with Pillow, for transforms and conversions alike."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from pipeline.base.types import Array

RESIZE_METHODS = {
    "bilinear": Image.Resampling.BILINEAR,
    "nearest": Image.Resampling.NEAREST,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
    "area": Image.Resampling.BOX,
}


class Box(NamedTuple):
    """A part of a frame, in pixels. Its edges need not lie between two."""

    top: float
    left: float
    height: float
    width: float

    @property
    def edges(self) -> tuple[float, float, float, float]:
        """As Pillow takes them."""
        return self.left, self.top, self.left + self.width, self.top + self.height


class Framing(NamedTuple):
    """The `box` of a frame is resized to `size`, and centred on black if that is smaller than the result."""

    box: Box
    size: tuple[int, int]


def _stretched(height: int, width: int, size: tuple[int, int]) -> Framing:
    return Framing(Box(0, 0, height, width), size)


def _padded(height: int, width: int, size: tuple[int, int]) -> Framing:
    tall, wide = height * size[1] // width, width * size[0] // height
    return _stretched(height, width, (min(size[0], max(tall, 1)), min(size[1], max(wide, 1))))


def _cropped(height: int, width: int, size: tuple[int, int]) -> Framing:
    tall, wide = min(height, width * size[0] / size[1]), min(width, height * size[1] / size[0])
    return Framing(Box((height - tall) / 2, (width - wide) / 2, tall, wide), size)


FITS = {"stretch": _stretched, "pad": _padded, "crop": _cropped}


def resize(pixels: Array, size: tuple[int, int], method: str = "bilinear", box: Box | None = None) -> Array:
    """Resizes one (height, width, channels) image, or a part of it, with antialiasing, and keeps its dtype."""
    top, left, height, width = box = box or Box(0, 0, *pixels.shape[:2])
    if pixels.shape[:2] == size == (height, width):
        return pixels
    if not pixels.size:  # padding in a field whose size varies
        return np.zeros((*size, pixels.shape[2]), pixels.dtype)
    if method == "nearest":
        rows, columns = _nearest(pixels.shape[0], top, height, size[0]), _nearest(pixels.shape[1], left, width, size[1])
        return pixels.take(rows, axis=0).take(columns, axis=1)

    def scaled(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], RESIZE_METHODS[method], box.edges))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return scaled(pixels)
    # One plane at a time, since Pillow would take a fourth channel for alpha.
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    result = np.stack([scaled(plane) for plane in planes], axis=2)
    if pixels.dtype != np.uint8:  # bicubic and Lanczos overshoot
        result = result.clip(np.fmin.reduce(planes, axis=None), np.fmax.reduce(planes, axis=None))
        result = np.rint(result) if pixels.dtype.kind in "biu" else result
    return result.astype(pixels.dtype, copy=False)


def _nearest(side: int, start: float, length: float, count: int) -> Array:
    """Which of a side's pixels Pillow takes. Resizing their numbers keeps every dtype exact."""
    numbers = Image.fromarray(np.arange(side, dtype=np.int32)[None])
    return np.asarray(numbers.resize((count, 1), Image.Resampling.NEAREST, (start, 0, start + length, 1))).ravel()
