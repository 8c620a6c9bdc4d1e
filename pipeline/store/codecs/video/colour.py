"""Converts decoded frames between pixel formats, to the same values on every CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pipeline import kernel
from pipeline.base.types import Array
from pipeline.store.codecs.video.depth import DEPTH_FORMATS, DEPTH_PIXELS

# swscale's BILINEAR, ACCURATE_RND and BITEXACT, which not every PyAV names. Without the last two it takes shortcuts
# that differ from one CPU to another.
EXACT = 0x2 | 0x40000 | 0x80000
_FULL_RANGE = 2
# With the exact flags these would take ten times as long, so they have a rule of our own.
_HALF_WIDTH_CHROMA = frozenset({"yuv420p", "yuvj420p", "yuva420p", "yuv422p", "yuvj422p"})


class Matrix(NamedTuple):
    """The level of black, and factors with 13 bits after the point."""

    black: int
    luma: int
    red_by_v: int
    green_by_u: int
    green_by_v: int
    blue_by_u: int


# For limited and for full range. Datasets' ids depend on these numbers, which are those of swscale on x86.
_BT601 = (Matrix(16, 9539, 13075, -3209, -6660, 16525), Matrix(0, 8192, 11485, -2819, -5850, 14516))
_MATRICES = {  # by FFmpeg's number for the colour space
    **dict.fromkeys((0, 2, 5, 6), _BT601),
    1: (Matrix(16, 9539, 14686, -1747, -4366, 17305), Matrix(0, 8192, 12901, -1534, -3835, 15201)),  # BT.709
    4: (Matrix(16, 9539, 13056, -3095, -6639, 16600), Matrix(0, 8192, 11469, -2719, -5831, 14582)),  # FCC
    7: (Matrix(16, 9539, 14697, -2113, -4445, 17029), Matrix(0, 8192, 12911, -1856, -3904, 14959)),  # SMPTE 240M
    9: (Matrix(16, 9539, 13752, -1535, -5328, 17545), Matrix(0, 8192, 12080, -1348, -4680, 15412)),  # BT.2020
}


def converted(frame: Any, pixels: str, dtype: np.dtype[Any], channels: int, reformatter: Any, threads: int) -> Array:
    """A PyAV frame as (height, width, channels). It is a view of the frame if that already has these `pixels`."""
    if pixels == "rgb24" and (rgb := _by_own_rule(frame)) is not None:
        return rgb
    if pixels != DEPTH_PIXELS or frame.format.name not in DEPTH_FORMATS:  # swscale would stretch the luma's range
        frame = reformatter.reformat(frame, format=pixels, interpolation=EXACT, threads=threads)
    plane = frame.planes[0]
    strides = (plane.line_size, channels * dtype.itemsize, dtype.itemsize)
    return np.ndarray((frame.height, frame.width, channels), dtype, plane, 0, strides)


def _by_own_rule(frame: Any) -> Array | None:
    """None for frames that it does not cover. swscale interpolates chroma at odd heights, and ids depend on that."""
    form, matrices, is_interlaced = frame.format.name, _MATRICES.get(frame.colorspace), frame.interlaced_frame
    if form not in _HALF_WIDTH_CHROMA or not matrices or frame.height % (4 if is_interlaced else 2):
        return None
    planes = frame.planes[:3]
    if planes[0].line_size < 0:  # stored bottom up
        return None
    matrix = matrices[frame.color_range == _FULL_RANGE or "yuvj" in form]
    y, u, v = [np.ndarray((p.height, p.width), np.uint8, p, 0, (p.line_size, 1)) for p in planes]
    rgb, convert = np.empty((*y.shape, 3), np.uint8), of_variant(kernel.chosen_variant())
    if is_interlaced:  # the even and the odd lines each have chroma of their own
        convert(matrix, y[::2], u[::2], v[::2], rgb[::2])
        convert(matrix, y[1::2], u[1::2], v[1::2], rgb[1::2])
    else:
        convert(matrix, y, u, v, rgb)
    return rgb


@functools.cache
def of_variant(variant: str) -> Callable[[Matrix, Array, Array, Array, Array], None]:
    if variant == kernel.REFERENCE:
        return to_rgb
    from pipeline.kernel import _kernel

    return functools.partial(_kernel.to_rgb, variant)


def to_rgb(by: Matrix, y: Array, u: Array, v: Array, out: Array) -> None:
    """The reference for the kernel's loop. `u` and `v` have half the columns of `y`, and all or half of its lines."""

    def term(chroma: Array, factor: int) -> Array:
        values = (chroma.astype(np.int32) - 128) * 8 * factor >> 16
        return values.repeat(len(y) // len(chroma), 0).repeat(2, 1)[:, : y.shape[1]]

    luma = (y.astype(np.int32) - by.black) * 8 * by.luma >> 16
    out[..., 0] = (luma + term(v, by.red_by_v)).clip(0, 255)
    out[..., 1] = (luma + term(u, by.green_by_u) + term(v, by.green_by_v)).clip(0, 255)
    out[..., 2] = (luma + term(u, by.blue_by_u)).clip(0, 255)
