"""The image transforms' loops in plain NumPy. The kernel's pixels.c gives the same bytes, faster."""

import numpy as np

from pipeline.base.types import Array

SAME_SATURATION, FULL_TURN, FULL_WEIGHT = 1 << 13, 1 << 16, 1 << 22
LUMA = np.array([77, 150, 29])  # BT.601's weights, in 256ths

# The changes of contrast and of brightness, a factor of saturation, and a turn of hue. The last two are fixed-point.
Recolouring = tuple[float, float, int, int]


def copy(frames: Array, out: Array) -> None:
    out[...] = frames


def blend(taps: Array, line_bytes: int, frame: Array, out: Array) -> None:
    """Makes each line of `out` a weighted sum of the frame's. `taps` is (lines, taps, 2): a line and its weight."""
    lines = frame.reshape(-1, line_bytes)
    sums = (lines[taps[..., 0]] * taps[..., 1:]).sum(axis=1)
    out[...] = ((sums + FULL_WEIGHT // 2) // FULL_WEIGHT).reshape(out.shape)


def recolour(by: Recolouring, real: Array, frames: Array, out: Array) -> None:
    """Contrast is about the mean level of the `real` frames."""
    contrast, brightness, saturation, turn = by
    mean = int(real.sum(dtype=np.uint64)) / (real.size or 1)
    gain, shift = 1 + contrast, brightness - contrast * mean
    if saturation == SAME_SATURATION and not turn:
        out[...] = np.rint((np.arange(256) * gain + shift).clip(0, 255)).astype(np.uint8)[frames]
        return
    thirty_seconds = (np.arange(256, dtype=np.int32) * round(gain * (1 << 13)) >> 8) + round(shift * 32)
    pixels = (thirty_seconds + 16 >> 5).clip(0, 255)[frames]
    grey = (pixels @ LUMA + 128 >> 8)[..., None]
    eighths = (pixels - grey) * 64 * saturation >> 16
    pixels = (grey + (eighths + 4 >> 3)).clip(0, 255)
    circle = 6 * np.ptp(pixels, axis=-1)
    out[...] = with_hue_moved(pixels, (circle * 32 * turn >> 16) + 16 >> 5)


def with_hue_moved(pixels: Array, distance: Array) -> Array:
    """Moves RGB pixels forward on HSV's circle of hues, whose length is taken as 6 times each pixel's chroma."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    high, low = pixels.max(axis=-1), pixels.min(axis=-1)
    chroma = high - low
    circle = 6 * chroma
    hue = np.select([high == red, high == green], [green - blue, 2 * chroma + blue - red], 4 * chroma + red - green)
    hue = (hue + distance) % np.where(chroma > 0, circle, 1)
    apart = [abs(hue - own * chroma) for own in (0, 2, 4)]
    shares = [(2 * chroma - np.minimum(way, circle - way)).clip(0, chroma) for way in apart]
    return np.stack([low + share for share in shares], axis=-1)
