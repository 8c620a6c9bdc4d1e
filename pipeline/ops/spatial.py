"""Transforms that move whole pixels. Fields given together get the same draw, and so does every step of a clip."""

from collections.abc import Iterable

import numpy as np

from pipeline.base import arguments, hashing, limits
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage, View
from pipeline.ops.frames.transform import FrameTransform

Size = int | tuple[int, int]


def room(name: str, frame: tuple[int, ...], size: tuple[int, int]) -> tuple[int, int]:
    """How far a rectangle can move down and across a frame of this height and width."""
    if frame[0] < size[0] or frame[1] < size[1]:
        raise UsageError(
            f"A crop or cutout of {size[0]}x{size[1]} is larger than the {frame[0]}x{frame[1]} frames of {name!r}. "
            "Make it smaller, or Resize first."
        )
    return frame[0] - size[0], frame[1] - size[1]


def rectangle(frames: Array, top: int, left: int, size: tuple[int, int]) -> Array:
    return frames[..., top : top + size[0], left : left + size[1], :]


class _Crop(FrameTransform):
    takes_varying_sizes = True
    family = "size"

    def __init__(self, fields: str | Iterable[str], size: Size) -> None:
        super().__init__(fields)
        self.size = arguments.frame_size("The crop's size", size)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if not given.varies:
            room(given.name, given.size, self.size)
        draws = hashing.uniform(keys[:, None], [0, 1]).tolist()

        def crop(row: int, frames: Array) -> Array:
            if given.varies and not frames.size:  # padding
                return np.zeros((len(frames), *self.size, given.channels), given.dtype)
            down, across = room(given.name, frames.shape[1:], self.size)
            if not self.is_random:
                return rectangle(frames, down // 2, across // 2, self.size)
            return rectangle(frames, int(draws[row][0] * (down + 1)), int(draws[row][1] * (across + 1)), self.size)

        return View(given, given.sized(self.size), crop)


class CenterCrop(_Crop):
    """Keeps the middle of every frame.

        CenterCrop("image", 224)

    Args:
        fields: The name of an image field, or several. Their frames may vary in size.
        size: The (height, width) to keep, or one number for a square.
    """

    is_random, is_cacheable = False, True


class RandomCrop(_Crop):
    """Keeps a rectangle at a uniformly random place, the same in all frames of a clip.

        RandomCrop(["image", "depth"], (216, 288))

    Args:
        fields: The name of an image field, or several that get the same crop. Their frames may vary in size.
        size: The (height, width) to keep, or one number for a square.
    """


class RandomFlip(FrameTransform):
    """Mirrors some clips.

        RandomFlip("video", 0.5)

    Args:
        fields: The name of an image field, or several that are mirrored together.
        probability: The share of clips to mirror.
        vertical: Mirror top to bottom, in place of left to right.
    """

    def __init__(self, fields: str | Iterable[str], probability: float = 0.5, *, vertical: bool = False) -> None:
        super().__init__(fields)
        self.probability = arguments.real("probability", probability, 0, 1)
        self.vertical = arguments.boolean("vertical", vertical)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        flips = (hashing.uniform(keys, 0) < self.probability).tolist()
        mirrored = np.s_[:, ::-1] if self.vertical else np.s_[:, :, ::-1]
        return View(given, given, lambda row, frames: frames[mirrored] if flips[row] else frames)


class RandomShift(FrameTransform):
    """Moves a clip by whole pixels and repeats its edge to fill the gap, as DrQ does by padding and cropping back.

        RandomShift("pixels", 4)

    Args:
        fields: The name of an image field, or several that get the same shift.
        pixels: The largest shift. Each of -pixels to pixels is equally likely, down and across.
    """

    def __init__(self, fields: str | Iterable[str], pixels: int) -> None:
        super().__init__(fields)
        self.pixels = arguments.integer("pixels", pixels, 0)
        arguments.at_most("pixels", self.pixels, limits.IMAGE_PIXELS, "No frame is that large. Use a smaller shift.")

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        shifts = (hashing.uniform(keys[:, None], [0, 1]) * (2 * self.pixels + 1)).astype(int) - self.pixels
        reach = np.maximum(np.subtract(given.size, 1), 0)  # a longer shift also leaves nothing but the edge
        return _Shift(given, shifts.clip(-reach, reach).tolist())


class _Shift(Stage):
    def __init__(self, given: Frames, shifts: list[list[int]]) -> None:
        super().__init__(given, given)
        self._shifts = shifts

    def write(self, row: int, frames: Array, out: Array) -> None:
        (down, across), (height, width) = self._shifts[row], self.given.size
        top, left, size = max(down, 0), max(across, 0), (height - abs(down), width - abs(across))
        self._copy(rectangle(frames, top - down, left - across, size), rectangle(out, top, left, size))
        _repeat_edge(out[:, top : top + size[0]].swapaxes(1, 2), across)
        _repeat_edge(out, down)


def _repeat_edge(frames: Array, shift: int) -> None:
    """Fills the gap that a shift along the second axis has left."""
    if shift > 0:
        frames[:, :shift] = frames[:, shift, None]
    elif shift < 0:
        frames[:, shift:] = frames[:, shift - 1, None]
