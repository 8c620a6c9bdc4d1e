"""The stage that resizes a part of each frame. Bilinear uint8 goes through cykooz.resizer, all else through Pillow."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import cykooz_resizer
import numpy as np
from cykooz_resizer import rust_lib
from PIL import Image

from pipeline.base import resizing
from pipeline.base.resizing import Box
from pipeline.base.types import Array, Bytes
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage
from pipeline.store.codecs import imagefiles, jpeg

_REDUCTIONS = (8, 4, 2)  # those that libjpeg does quickly


class Placement(NamedTuple):
    """The `box` of a frame is resized to `size`, and centred on black if that is smaller than the result."""

    box: Box
    size: tuple[int, int]


Place = Callable[[int, int, int], Placement]  # of a row, and a frame's height and width


def resampling(given: Frames, size: tuple[int, int], place: Place, method: str, reduces_jpeg: bool) -> Stage:
    # The other filters of the two libraries differ by many levels.
    if given.dtype == np.uint8 and method == "bilinear":
        return _FastResample(given, size, place, reduces_jpeg)
    return _Resample(given, size, place, method)


class _Resample(Stage):
    def __init__(self, given: Frames, size: tuple[int, int], place: Place, method: str) -> None:
        super().__init__(given, given.sized(size))
        self._place, self._method = place, method

    def write(self, row: int, frames: Array, out: Array) -> None:
        if not frames.size:  # padding, in a field whose size varies
            out[...] = 0
            return
        box, size = self._placement(row, frames)
        if size != out.shape[1:3]:
            top, left = (out.shape[1] - size[0]) // 2, (out.shape[2] - size[1]) // 2
            out[...] = 0
            out = out[:, top : top + size[0], left : left + size[1]]
        self._resize(frames, box, out)

    def _placement(self, row: int, frames: Array) -> Placement:
        return self._place(row, frames.shape[1], frames.shape[2])

    def _resize(self, frames: Array, box: Box, out: Array) -> None:
        for frame, target in zip(frames, out, strict=True):
            target[...] = resizing.resize(frame, (out.shape[1], out.shape[2]), self._method, box)


class _Canvas:
    """Memory that NumPy, libjpeg and the resizer all work on. The resizer takes one channel or four."""

    def __init__(self, height: int, width: int, channels: int) -> None:
        self.size, mode = (height, width), "L" if channels == 1 else "RGBA"
        self.memory = np.zeros((height, width, len(mode)), np.uint8)
        self.frame = self.memory[None, :, :, :channels]
        image = Image.frombuffer(mode, (width, height), self.memory, "raw", mode, 0, 1)
        image.readonly = 0  # or Pillow would copy it before it is written to
        self.image = rust_lib.PilImageWrapper(image)


class _FastResample(_Resample):
    def __init__(self, given: Frames, size: tuple[int, int], place: Place, reduces_jpeg: bool) -> None:
        super().__init__(given, size, place, "bilinear")
        self._reduces_jpeg, self._channels = reduces_jpeg, given.channels
        self._resizer = rust_lib.RustResizer()
        self._canvases: dict[str, _Canvas] = {}
        self._decoded: tuple[Array, Placement] | None = None  # a frame that is on its canvas already

    def decode(self, row: int, file: Bytes) -> Array:
        if self._channels not in (1, 3) or imagefiles.sniff(file) != "jpeg":
            return super().decode(row, file)
        height, width = jpeg.size(file) if self.given.varies else self.given.size
        placement = self._place(row, height, width)
        reduction = _reduction(placement) if self._reduces_jpeg else 1
        canvas = self._canvas("source", math.ceil(height / reduction), math.ceil(width / reduction))
        jpeg.decode_into(file, canvas.memory, reduction)
        if reduction > 1:
            placement = Placement(Box(*(edge / reduction for edge in placement.box)), placement.size)
        self._decoded = canvas.frame, placement
        return canvas.frame

    def _placement(self, row: int, frames: Array) -> Placement:
        if self._decoded and frames is self._decoded[0]:
            return self._decoded[1]
        return self._place(row, frames.shape[1], frames.shape[2])

    def _resize(self, frames: Array, box: Box, out: Array) -> None:
        source = self._canvas("source", frames.shape[1], frames.shape[2])
        target = self._canvas("target", out.shape[1], out.shape[2])
        options = _bilinear().set_crop_box(box.left, box.top, box.width, box.height)
        if frames is source.frame:
            self._resizer.resize_pil(source.image, target.image, options)
            self._loops.copy(target.frame, out)
            return
        for place in range(len(frames)):
            for first in range(0, self._channels, 4):
                part = frames[place, None, :, :, first : first + 4]
                self._loops.copy(part, source.frame[..., : part.shape[3]])
                self._resizer.resize_pil(source.image, target.image, options)
                self._loops.copy(target.frame[..., : part.shape[3]], out[place, None, :, :, first : first + 4])

    def _canvas(self, purpose: str, height: int, width: int) -> _Canvas:
        canvas = self._canvases.get(purpose)
        if canvas is None or canvas.size != (height, width):
            canvas = self._canvases[purpose] = _Canvas(height, width, self._channels)
        return canvas


def _reduction(placement: Placement) -> int:
    """The most that a JPEG can shrink while it is decoded, and still have a pixel for each of the result's."""
    most = min(placement.box.height / placement.size[0], placement.box.width / placement.size[1])
    return next((reduction for reduction in _REDUCTIONS if reduction <= most), 1)


@functools.cache
def _bilinear() -> rust_lib.RustResizeOptions:
    filtering = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
    options: rust_lib.RustResizeOptions = cykooz_resizer.ResizeOptions(filtering, use_alpha=False).rust_options
    return options
