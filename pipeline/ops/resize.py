"""Transforms that resample frames to one size."""

import math
from collections.abc import Iterable

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.resizing import FITS, RESIZE_METHODS, Box, Framing
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.resampling import Place, resampling
from pipeline.ops.frames.stage import Stage, View
from pipeline.ops.frames.transform import FrameTransform
from pipeline.ops.spatial import Size


class _Resizing(FrameTransform):
    takes_varying_sizes = True
    family = "size"

    def __init__(self, fields: str | Iterable[str], size: Size, method: str | None, reduce_jpeg: bool) -> None:
        super().__init__(fields)
        if method is not None:
            arguments.choice("resize method", method, RESIZE_METHODS)
        self.size, self.method = arguments.frame_size("size", size), method
        self.reduce_jpeg = arguments.boolean("reduce_jpeg", reduce_jpeg)

    def _resampling(self, given: Frames, place: Place) -> Stage:
        method = self.method or ("bilinear" if given.may_be_blended else "nearest")
        return resampling(given, self.size, place, method, self.reduce_jpeg)


class Resize(_Resizing):
    """Brings frames to one size, with antialiasing.

        Resize("image", 224, fit="pad")

    Args:
        fields: The name of an image field, or several. Their frames may vary in size.
        size: The (height, width) to give, or one number for a square.
        method: "bilinear", "nearest", "bicubic", "lanczos" or "area". The default is "nearest" for labels and depth,
            by the `Field`'s `kind` or else its name and type, and "bilinear" for pictures.
        fit: What to do when the shapes differ: "stretch" the frame, "pad" it with zeros on both sides, or "crop" the
            middle of it.
        reduce_jpeg: Decode a large JPEG at 1/2, 1/4 or 1/8 of its size, which is faster and changes pixels a little.
            It takes effect where this is the field's first transform, and is refused if the frames come decoded.
    """

    is_random, is_cacheable = False, True

    def __init__(
        self,
        fields: str | Iterable[str],
        size: Size,
        method: str | None = None,
        *,
        fit: str = "stretch",
        reduce_jpeg: bool = False,
    ) -> None:
        super().__init__(fields, size, method, reduce_jpeg)
        arguments.choice("fit", fit, FITS)
        self.fit = fit

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if given.size == self.size:
            return View.unchanged(given)
        fit = FITS[self.fit]
        return self._resampling(given, lambda row, height, width: fit(height, width, self.size))


class RandomResizedCrop(_Resizing):
    """Resizes a random part of a clip to one size, as Octo does.

        RandomResizedCrop(["image", "depth"], 224, scale=(0.8, 1.0), ratio=(0.9, 1.1))

    Args:
        fields: The name of an image field, or several that show the same part, whatever their sizes.
        size: The (height, width) to give, or one number for a square.
        scale: The least and the most of a frame's area to take. The draw is uniform.
        ratio: The least and the most that the part is wider than the frame's own shape; 1 keeps that shape. The draw
            is uniform in its logarithm. A side that would be longer than the frame's is cut to it.
        method: As for `Resize`.
        reduce_jpeg: As for `Resize`.
    """

    def __init__(
        self,
        fields: str | Iterable[str],
        size: Size,
        scale: tuple[float, float] = (0.8, 1.0),
        ratio: tuple[float, float] = (0.9, 1.1),
        *,
        method: str | None = None,
        reduce_jpeg: bool = False,
    ) -> None:
        super().__init__(fields, size, method, reduce_jpeg)
        self.scale, self.ratio = _bounds("scale", scale, 1), _bounds("ratio", ratio, math.inf)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        tops, lefts, talls, wides = self._parts(keys).T.tolist()

        def place(row: int, height: int, width: int) -> Framing:
            box = Box(tops[row] * height, lefts[row] * width, talls[row] * height, wides[row] * width)
            return Framing(box, self.size)

        return self._resampling(given, place)

    def _draws(self, keys: Array) -> Array:
        return hashing.uniform(keys[:, None], [0, 1, 2, 3])

    def _parts(self, keys: Array) -> Array:
        """Each row's top, left, height and width, as shares of the frame."""
        draws = self._draws(keys)
        area = self.scale[0] + draws[:, :1] * (self.scale[1] - self.scale[0])
        ratio = self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** draws[:, 1:2]
        sides = np.minimum(_on_grid(np.sqrt(area * ratio ** [-1, 1])), 1)
        return np.concatenate([_on_grid(draws[:, 2:] * (1 - sides)), sides], axis=1)


class CenterResizedCrop(RandomResizedCrop):
    """Its evaluation form, as in Octo and OpenVLA: the middle of the frame, at the mean scale and ratio."""

    is_random = False

    def _draws(self, keys: Array) -> Array:
        return np.full((1, 4), 0.5)  # for the one row of a live observation


_GRID = 1 << 16


def _on_grid(shares: Array) -> Array:
    """Makes the edges exact in pixels, so that none is rounded past the frame, or otherwise by another CPU."""
    return np.asarray(np.ceil(shares * _GRID) / _GRID)


def _bounds(name: str, ends: tuple[float, float], most: float) -> tuple[float, float]:
    if np.shape(ends) != (2,):
        raise UsageError(f"{name} must be a pair (least, most), but is {ends!r}.")
    low = arguments.positive(f"The least {name}", ends[0])
    return low, arguments.real(f"The most {name}", ends[1], low, most)
