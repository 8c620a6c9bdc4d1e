"""Bilinear resizing of uint8 with cykooz.resizer, on memory that each thread keeps.

That library has no wheel for Linux on ARM. Where it is not installed, Pillow resizes the same memory.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from pipeline.base.resizing import Box
from pipeline.base.types import Array
from pipeline.ops.frames.loops import Loops
from pipeline.ops.frames.reference import FULL_WEIGHT

try:
    import cykooz_resizer
    from cykooz_resizer import rust_lib
except ModuleNotFoundError:
    rust_lib = None
else:
    _FILTER = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
    _OPTIONS = cykooz_resizer.ResizeOptions(_FILTER, use_alpha=False).rust_options

_KEPT = 4  # canvases of each purpose, for a thread's fields of different sizes


class Canvas:
    """Memory that NumPy, libjpeg and the resizer all work on. The resizer takes one channel or four."""

    def __init__(self, size: tuple[int, ...], channels: int) -> None:
        mode = "L" if channels == 1 else "CMYK"  # four channels, none of which is taken for alpha
        self.memory = np.zeros((*size, len(mode)), np.uint8)
        self.frame = self.memory[None, :, :, :channels]
        image = Image.frombuffer(mode, (size[1], size[0]), self.memory, "raw", mode, 0, 1)
        image.readonly = 0  # or the resizer would write to a copy
        self.image: Any = rust_lib.PilImageWrapper(image) if rust_lib else image


class _Workbench(threading.local):
    def __init__(self) -> None:
        self.resizer: Any = rust_lib.RustResizer() if rust_lib else None
        self.source, self.between, self.target = (functools.lru_cache(_KEPT)(Canvas) for _ in range(3))


_workbench = _Workbench()


class Bilinear:
    """Resizes a frame of the size `given`, with up to four channels, from `source` to `target`, without the GIL.

    It serves the thread that made it, whose other resizings may use the same canvases.
    """

    def __init__(self, given: tuple[int, ...], size: tuple[int, ...], channels: int, loops: Loops) -> None:
        self.source, self.target = _workbench.source(given, channels), _workbench.target(size, channels)
        self._given, self._size, self._channels, self._blend = given, size, channels, loops.blend
        self._whole = (0, 0, *given)
        resize = _workbench.resizer.resize_pil if rust_lib else _with_pillow
        self._in_one_go = functools.partial(resize, self.source.image, self.target.image)

    def of_part(self, box: Box) -> tuple[Callable[[Any], None], Any]:
        """A function that resizes this part of the frame, and what to call it with."""
        if not rust_lib:
            return self._in_one_go, box
        if box == self._whole and self._given[0] != self._size[0]:
            return self._across_then_down, _pillows_taps(self._given[0], self._size[0])
        top, left, height, width = box
        return self._in_one_go, _OPTIONS.set_crop_box(left, top, width, height)

    def _across_then_down(self, taps: Array) -> None:
        # A whole frame must stay within one level of Pillow. Each pass of the resizer can be one off, so it makes one.
        between = _workbench.between((self._given[0], self._size[1]), self._channels)
        _workbench.resizer.resize_pil(self.source.image, between.image, _OPTIONS)
        self._blend(taps, between.memory.strides[0], between.memory, self.target.memory)


def _with_pillow(source: Image.Image, target: Image.Image, box: Box) -> None:
    target.paste(source.resize(target.size, Image.Resampling.BILINEAR, box.edges))


@functools.lru_cache(64)
def _pillows_taps(given: int, wanted: int) -> Array:
    """The lines that each line of the result blends, and their weights: a triangle as wide as two of the coarser."""
    step = given / wanted
    reach, centres = max(step, 1), (np.arange(wanted)[:, None] + 0.5) * step
    lines = np.floor(centres - reach + 0.5) + np.arange(math.ceil(2 * reach) + 1)
    weights = (1 - abs(lines + 0.5 - centres) / reach).clip(0) * ((lines >= 0) & (lines < given))
    weights = np.floor(weights / weights.sum(axis=1, keepdims=True) * FULL_WEIGHT + 0.5)
    return np.stack([lines.clip(0, given - 1), weights], axis=2).astype(np.uint32)[:, weights.any(axis=0)].copy()
