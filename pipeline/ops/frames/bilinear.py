"""Bilinear resizing of uint8 with cykooz.resizer, on memory that each thread keeps."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import cykooz_resizer
import numpy as np
from cykooz_resizer import rust_lib
from PIL import Image

from pipeline.base.resizing import Box

_KEPT = 4  # canvases of each purpose, for a thread's fields of different sizes
_FILTER = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
_OPTIONS = cykooz_resizer.ResizeOptions(_FILTER, use_alpha=False).rust_options


class Canvas:
    """Memory that NumPy, libjpeg and the resizer all work on. The resizer takes one channel or four."""

    def __init__(self, size: tuple[int, ...], channels: int) -> None:
        mode = "L" if channels == 1 else "CMYK"  # four channels, none of which is taken for alpha
        self.memory = np.zeros((*size, len(mode)), np.uint8)
        self.frame = self.memory[None, :, :, :channels]
        self.image = Image.frombuffer(mode, (size[1], size[0]), self.memory, "raw", mode, 0, 1)
        self.image.readonly = 0  # or it would be copied before it is written to
        self.wrapped = rust_lib.PilImageWrapper(self.image)


class Bilinear(NamedTuple):
    """`run` fills `target` from `source`, without the GIL. The thread's other resizings may use the same canvases."""

    source: Canvas
    target: Canvas
    run: Callable[[], None]


class _Workbench(threading.local):
    def __init__(self) -> None:
        self.resizer = rust_lib.RustResizer()
        self.source, self.between, self.target = (functools.lru_cache(_KEPT)(Canvas) for _ in range(3))


_workbench = _Workbench()


def bilinear(given: tuple[int, ...], box: Box, size: tuple[int, ...], channels: int) -> Bilinear:
    """Resizes the `box` of frames of the size `given`, which have up to four channels."""
    source, target = _workbench.source(given, channels), _workbench.target(size, channels)
    if box == (0, 0, *given) and given[0] != size[0] and given[1] != size[1]:
        return Bilinear(source, target, functools.partial(_as_pillow_rounds, source, target))
    options = _OPTIONS.set_crop_box(box.left, box.top, box.width, box.height)
    run = functools.partial(_workbench.resizer.resize_pil, source.wrapped, target.wrapped, options)
    return Bilinear(source, target, run)


def _as_pillow_rounds(source: Canvas, target: Canvas) -> None:
    """Keeps a whole frame within one level of Pillow. Each pass of the resizer can be one off, so it makes only one."""
    between = _workbench.between((source.image.height, target.image.width), source.frame.shape[3])
    _workbench.resizer.resize_pil(source.wrapped, between.wrapped, _OPTIONS)
    target.image.paste(between.image.resize(target.image.size, Image.Resampling.BILINEAR))
