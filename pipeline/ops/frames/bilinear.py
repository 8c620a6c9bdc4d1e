"""Bilinear resizing of uint8 with cykooz.resizer, on memory that each thread keeps.

That library has no wheel for Linux on ARM. Where it is not installed, Pillow resizes the same memory.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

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


class Bilinear(NamedTuple):
    """`run` fills `target` from `source`, without the GIL. The thread's other resizings may use the same canvases."""

    source: Canvas
    target: Canvas
    run: Callable[[], None]


class _Workbench(threading.local):
    def __init__(self) -> None:
        self.resizer: Any = rust_lib.RustResizer() if rust_lib else None
        self.source, self.between, self.target = (functools.lru_cache(_KEPT)(Canvas) for _ in range(3))


_workbench = _Workbench()


def bilinear(given: tuple[int, ...], box: Box, size: tuple[int, ...], channels: int, run: Loops) -> Bilinear:
    """Resizes the `box` of frames of the size `given`, which have up to four channels."""
    source, target = _workbench.source(given, channels), _workbench.target(size, channels)
    if not rust_lib:
        return Bilinear(source, target, functools.partial(_with_pillow, source, box, target))
    resize = _workbench.resizer.resize_pil
    if box != (0, 0, *given) or given[0] == size[0]:
        options = _OPTIONS.set_crop_box(box.left, box.top, box.width, box.height)
        return Bilinear(source, target, functools.partial(resize, source.image, target.image, options))
    between, taps = _workbench.between((given[0], size[1]), channels), _pillows_taps(given[0], size[0])

    # A whole frame must stay within one level of Pillow. Each pass of the resizer can be one off, so it makes only one.
    def across_then_down() -> None:
        resize(source.image, between.image, _OPTIONS)
        run.blend(taps, between.memory.strides[0], between.memory, target.memory)

    return Bilinear(source, target, across_then_down)


def _with_pillow(source: Canvas, box: Box, target: Canvas) -> None:
    edges = (box.left, box.top, box.left + box.width, box.top + box.height)
    target.image.paste(source.image.resize(target.image.size, Image.Resampling.BILINEAR, edges))


@functools.lru_cache(64)
def _pillows_taps(given: int, wanted: int) -> Array:
    """The lines that each line of the result blends, and their weights: a triangle as wide as two of the coarser."""
    step = given / wanted
    reach, centres = max(step, 1), (np.arange(wanted)[:, None] + 0.5) * step
    lines = np.floor(centres - reach + 0.5) + np.arange(math.ceil(2 * reach) + 1)
    weights = (1 - abs(lines + 0.5 - centres) / reach).clip(0) * ((lines >= 0) & (lines < given))
    weights = np.floor(weights / weights.sum(axis=1, keepdims=True) * FULL_WEIGHT + 0.5)
    return np.stack([lines.clip(0, given - 1), weights], axis=2).astype(np.uint32)[:, weights.any(axis=0)].copy()
