"""The stage that resizes a part of each frame. Bilinear uint8 goes through cykooz.resizer, all else through Pillow."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from pipeline.base import resizing
from pipeline.base.resizing import Box, Framing
from pipeline.base.types import Array, Bytes
from pipeline.ops.frames.bilinear import Bilinear
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage
from pipeline.store.codecs import jpeg, orientation

_REDUCTIONS = (8, 4, 2)  # those that libjpeg does quickly
_LEAST_DETAIL = 0.9  # decoded pixels for each of the result's, along a side


Place = Callable[[int, int, int], Framing]  # of a row, and a frame's height and width; all rows get one size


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


class _FromJpeg(NamedTuple):
    """What the rows share whose JPEGs have one size and one reduction."""

    decode: Callable[[Bytes], None]
    resizer: Bilinear
    result: Array
    size: tuple[int, int] | None  # if it is smaller than the stage's


_Plan = tuple[_FromJpeg, Callable[[Any], None], Any]  # of a row, ending in what `Bilinear.of_part` gives


class _FastResample(_Resample):
    def __init__(self, given: Frames, size: tuple[int, int], place: Place, reduces_jpeg: bool) -> None:
        super().__init__(given, size, place, "bilinear")
        self._reduces_jpeg, self._channels = reduces_jpeg, given.channels
        self._jpeg_byte = jpeg.FIRST_BYTE if given.channels in (1, 3) else None
        self._plans: list[_Plan] = []

    def write_file(self, row: int, file: Bytes, out: Array) -> None:
        """Decodes a JPEG right where the resizer reads."""
        if file[0] != self._jpeg_byte:
            turn, inner = orientation.split(file)
            if self._reduces_jpeg and inner[0] == self._jpeg_byte:
                return self._write_turned(row, inner, orientation.TURNS[turn], out)
            return super().write_file(row, file, out)
        (decode, _, result, size), resize, part = self._plans[row] if self._plans else self._first_plan(row, file)
        decode(file)
        resize(part)
        return self._loops.copy(result, _letterboxed(out, size) if size else out)

    def _write_turned(self, row: int, file: Bytes, turn: orientation.Turn, out: Array) -> None:
        height, width = turn.size(*jpeg.size(file))
        box, size = self._place(row, height, width)
        reduction = _reduction(box, size)
        try:
            pixels = turn.view(jpeg.reduced(file, self._channels, reduction))
        except ValueError as error:
            raise jpeg.undecodable(error) from error
        # The last row and column stand for fewer pixels than the rest, and a flip makes them the first.
        top, left = box.top + -height % reduction * turn.flips_rows, box.left + -width % reduction * turn.flips_columns
        box = Box(top / reduction, left / reduction, box.height / reduction, box.width / reduction)
        self._resize(np.ascontiguousarray(pixels)[None], box, out if size == self._size else _letterboxed(out, size))

    def _first_plan(self, row: int, file: Bytes) -> _Plan:
        if self.given.varies:
            return self._plan([row], *jpeg.size(file))[0]
        # All at once is faster than between frames, when the cache is cold.
        self._plans = self._plan(range(self.given.rows), *self.given.size)
        return self._plans[row]

    def _plan(self, rows: Iterable[int], height: int, width: int) -> list[_Plan]:
        plans, shared = [], dict[int, _FromJpeg]()
        for row in rows:
            box, size = self._place(row, height, width)
            reduction = _reduction(box, size) if self._reduces_jpeg else 1
            if reduction not in shared:
                shared[reduction] = self._from_jpeg(height, width, reduction, size)
            if reduction > 1:
                box = Box(box.top / reduction, box.left / reduction, box.height / reduction, box.width / reduction)
            plans.append((shared[reduction], *shared[reduction].resizer.of_part(box)))
        return plans

    def _from_jpeg(self, height: int, width: int, reduction: int, size: tuple[int, int]) -> _FromJpeg:
        decoded = math.ceil(height / reduction), math.ceil(width / reduction)
        resizer = Bilinear(decoded, size, self._channels, self._loops)
        decode = jpeg.decoder_into(resizer.source.memory, reduction)
        return _FromJpeg(decode, resizer, resizer.target.frame, None if size == self._size else size)

    def _resize(self, frames: Array, box: Box, out: Array) -> None:
        for first in range(0, self._channels, 4):
            given, wanted = frames[:, None, :, :, first : first + 4], out[:, None, :, :, first : first + 4]
            resizer = Bilinear(frames.shape[1:3], out.shape[1:3], given.shape[-1], self._loops)
            resize, part = resizer.of_part(box)
            for frame, result in zip(given, wanted, strict=True):
                self._loops.copy(frame, resizer.source.frame)
                resize(part)
                self._loops.copy(resizer.target.frame, result)


def _letterboxed(out: Array, size: tuple[int, int]) -> Array:
    """Blackens the frames, and returns their middle."""
    top, left = (out.shape[1] - size[0]) // 2, (out.shape[2] - size[1]) // 2
    out[...] = 0
    return out[:, top : top + size[0], left : left + size[1]]


def _reduction(box: Box, size: tuple[int, int]) -> int:
    """The most that a JPEG can shrink while it is decoded, and still have about a pixel for each of the result's."""
    most = min(box.height / size[0], box.width / size[1])
    for reduction in _REDUCTIONS:
        if reduction * _LEAST_DETAIL <= most:
            return reduction
    return 1
