"""The stage that resizes a part of each frame. Bilinear uint8 goes through cykooz.resizer, all else through Pillow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pipeline.base import resizing
from pipeline.base.resizing import Box
from pipeline.base.types import Array, Bytes
from pipeline.ops.frames.bilinear import Bilinear, bilinear
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage
from pipeline.store.codecs import jpeg

_REDUCTIONS = (8, 4, 2)  # those that libjpeg does quickly
_LEAST_DETAIL = 0.9  # decoded pixels for each of the result's, along a side


class Placement(NamedTuple):
    """The `box` of a frame is resized to `size`, and centred on black if that is smaller than the result."""

    box: Box
    size: tuple[int, int]


Place = Callable[[int, int, int], Placement]  # of a row, and a frame's height and width
_Plan = tuple[Bilinear, tuple[int, int], int]  # for a JPEG: with the size to give, and its reduction


def resampling(given: Frames, size: tuple[int, int], place: Place, method: str, reduces_jpeg: bool) -> Stage:
    # The other filters of the two libraries differ by many levels.
    if given.dtype == np.uint8 and method == "bilinear":
        return _FastResample(given, size, place, reduces_jpeg)
    return _Resample(given, size, place, method)


class _Resample(Stage):
    def __init__(self, given: Frames, size: tuple[int, int], place: Place, method: str) -> None:
        super().__init__(given, given.sized(size))
        self._size, self._place, self._method = size, place, method

    def write(self, row: int, frames: Array, out: Array) -> None:
        if not frames.size:  # padding, in a field whose size varies
            out[...] = 0
            return
        box, size = self._place(row, frames.shape[1], frames.shape[2])
        self._resize(frames, box, out if size == self._size else _letterboxed(out, size))

    def _resize(self, frames: Array, box: Box, out: Array) -> None:
        for frame, target in zip(frames, out, strict=True):
            target[...] = resizing.resize(frame, (out.shape[1], out.shape[2]), self._method, box)


class _FastResample(_Resample):
    def __init__(self, given: Frames, size: tuple[int, int], place: Place, reduces_jpeg: bool) -> None:
        super().__init__(given, size, place, "bilinear")
        self._reduces_jpeg, self._channels = reduces_jpeg, given.channels
        self._plans: list[_Plan] = []

    def write_file(self, row: int, file: Bytes, out: Array) -> None:
        """Decodes a JPEG right where the resizer reads."""
        if file[0] != jpeg.FIRST_BYTE or self._channels not in (1, 3):
            return super().write_file(row, file, out)
        if not self._plans and not self.given.varies:  # all at once is faster than between frames, from a cold cache
            self._plans = [self._plan_for(each, *self.given.size) for each in range(self.given.rows)]
        plan = self._plans[row] if self._plans else self._plan_for(row, *jpeg.size(file))
        (source, target, run), size, reduction = plan
        jpeg.decode_into(file, source.memory, reduction)
        run()
        return self._loops.copy(target.frame, out if size == self._size else _letterboxed(out, size))

    def _plan_for(self, row: int, height: int, width: int) -> _Plan:
        box, size = self._place(row, height, width)
        reduction = _reduction(box, size) if self._reduces_jpeg else 1
        if reduction > 1:
            height, width = math.ceil(height / reduction), math.ceil(width / reduction)
            box = Box(*(edge / reduction for edge in box))
        return bilinear((height, width), box, size, self._channels, self._loops), size, reduction

    def _resize(self, frames: Array, box: Box, out: Array) -> None:
        for first in range(0, self._channels, 4):
            given, wanted = frames[:, None, :, :, first : first + 4], out[:, None, :, :, first : first + 4]
            source, target, run = bilinear(frames.shape[1:3], box, out.shape[1:3], given.shape[-1], self._loops)
            for frame, result in zip(given, wanted, strict=True):
                self._loops.copy(frame, source.frame)
                run()
                self._loops.copy(target.frame, result)


def _letterboxed(out: Array, size: tuple[int, int]) -> Array:
    """Blackens the frames, and returns their middle."""
    top, left = (out.shape[1] - size[0]) // 2, (out.shape[2] - size[1]) // 2
    out[...] = 0
    return out[:, top : top + size[0], left : left + size[1]]


def _reduction(box: Box, size: tuple[int, int]) -> int:
    """The most that a JPEG can shrink while it is decoded, and still have about a pixel for each of the result's."""
    most = min(box.height / size[0], box.width / size[1])
    return next((reduction for reduction in _REDUCTIONS if reduction * _LEAST_DETAIL <= most), 1)
