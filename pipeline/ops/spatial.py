"""Transforms that move pixels. Fields given together get the same crop or flip, and so does every step of a clip."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pipeline.base import arguments, buffers, hashing
from pipeline.base.errors import UsageError
from pipeline.base.resizing import RESIZE_METHODS, resize
from pipeline.base.types import Array
from pipeline.ops.batch import spec_of
from pipeline.ops.transform import BatchTransform

Size = int | tuple[int, int]


def room(name: str, frames: Array, size: tuple[int, int]) -> tuple[int, int]:
    """How far a rectangle can move down and across the frames."""
    height, width = frames.shape[-3:-1]
    if height < size[0] or width < size[1]:
        raise UsageError(
            f"A crop or cutout of {size[0]}x{size[1]} is larger than the {height}x{width} frames of {name!r}. Make it "
            "smaller, or Resize first."
        )
    return height - size[0], width - size[1]


def rectangle(frames: Array, top: int, left: int, size: tuple[int, int]) -> Array:
    return frames[..., top : top + size[0], left : left + size[1], :]


class _Crop(BatchTransform):
    def __init__(self, fields: str | Iterable[str], size: Size) -> None:
        super().__init__(fields)
        self.size = arguments.frame_size("The crop's size", size)


class CenterCrop(_Crop):
    """Keeps the middle `size` = (height, width) of every frame."""

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            frames = self.frames(batch, name)
            down, across = room(name, frames, self.size)
            batch[name] = rectangle(frames, down // 2, across // 2, self.size).copy()


class RandomCrop(_Crop):
    """Keeps `size` = (height, width) at a uniformly random place."""

    def apply(self, batch: dict[str, Any]) -> None:
        keys = self.keys(batch)
        for name in self.fields:
            frames = self.frames(batch, name)
            down, across = room(name, frames, self.size)
            places = (hashing.uniform(keys[:, None], [0, 1]) * [down + 1, across + 1]).astype(int)
            batch[name] = out = buffers.empty(rectangle(frames, 0, 0, self.size).shape, frames.dtype)
            for row, (top, left) in enumerate(places.tolist()):
                out[row] = rectangle(frames[row], top, left, self.size)


class RandomFlip(BatchTransform):
    """Mirrors a clip left to right, or top to bottom if `vertical`, with the given probability."""

    def __init__(self, fields: str | Iterable[str], probability: float = 0.5, *, vertical: bool = False) -> None:
        super().__init__(fields)
        self.probability, self.vertical = arguments.real("probability", probability, 0, 1), vertical

    def apply(self, batch: dict[str, Any]) -> None:
        flips = hashing.uniform(self.keys(batch), 0) < self.probability
        for name in self.fields:
            frames = self.frames(batch, name)
            batch[name] = out = buffers.empty(frames.shape, frames.dtype)
            for row, flip in enumerate(flips):
                if not flip:
                    out[row] = frames[row]
                    continue
                for channel in range(frames.shape[-1]):  # NumPy is slow over a short last axis
                    out[row, ..., channel] = np.flip(frames[row, ..., channel], -2 if self.vertical else -1)


class Resize(BatchTransform):
    """Resizes to `size` = (height, width) with Pillow, antialiased. Use method="nearest" for depth and labels."""

    def __init__(self, fields: str | Iterable[str], size: Size, method: str = "bilinear") -> None:
        super().__init__(fields)
        arguments.choice("resize method", method, RESIZE_METHODS)
        self.size, self.method = arguments.frame_size("size", size), method

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            frames = np.asarray(batch[name])
            if frames.dtype == object:
                leading, like = frames.shape, self._one_of_varying(batch, name)
            else:
                leading, like = self.frames(batch, name).shape[:-3], frames
                if frames.shape[-3:-1] == self.size:
                    continue
            batch[name] = out = buffers.empty((*leading, *self.size, like.shape[-1]), like.dtype)
            for place in np.ndindex(leading):
                out[place] = resize(frames[place], self.size, self.method)

    def _one_of_varying(self, batch: dict[str, Any], name: str) -> Array:
        like = batch[name].flat[0] if batch[name].size else spec_of(batch, name).blank
        if not isinstance(like, np.ndarray) or like.ndim != 3 or like.dtype == object:
            raise UsageError(f"Resize needs images (height, width, channels), but {name!r} holds none.")
        return like
