"""Resizes frames with Pillow, for transforms and conversions alike."""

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


def resize(pixels: Array, size: tuple[int, int], method: str = "bilinear") -> Array:
    """Resizes one (height, width, channels) image with antialiasing, and keeps its dtype."""
    if pixels.shape[:2] == size:
        return pixels
    if not pixels.size:  # padding in a field whose size varies
        return np.zeros((*size, pixels.shape[2]), pixels.dtype)

    def scaled(plane: Array) -> Array:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], RESIZE_METHODS[method]))

    if method == "nearest":  # resizing the pixels' numbers keeps every dtype exact
        places = np.arange(pixels.shape[0] * pixels.shape[1], dtype=np.int32).reshape(pixels.shape[:2])
        return pixels.reshape(-1, pixels.shape[2]).take(scaled(places), axis=0)
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return scaled(pixels)
    # One plane at a time, since Pillow would take a fourth channel for alpha.
    planes = np.moveaxis(pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    result = np.stack([scaled(plane) for plane in planes], axis=2)
    if pixels.dtype != np.uint8:  # bicubic and Lanczos overshoot
        result = result.clip(np.fmin.reduce(planes, axis=None), np.fmax.reduce(planes, axis=None))
        result = np.rint(result) if pixels.dtype.kind in "biu" else result
    return result.astype(pixels.dtype, copy=False)
