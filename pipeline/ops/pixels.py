"""Transforms that hide or disturb pixel values."""

import functools
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.levels import Levels
from pipeline.ops.frames.stage import ClipStage, Stage
from pipeline.ops.frames.transform import FrameTransform
from pipeline.ops.spatial import Size, rectangle, room


class Cutout(FrameTransform):
    """Covers a rectangle at a random place inside the frame, the same in all frames of a clip.

        Cutout("image", 32, probability=0.5)

    Args:
        fields: The name of an image field, or several that get the same draw.
        size: The rectangle's (height, width), or one number for a square.
        value: What to fill it with.
        probability: The share of clips that get one.
    """

    def __init__(self, fields: str | Iterable[str], size: Size, value: float = 0, probability: float = 1.0) -> None:
        super().__init__(fields)
        self.size, self.value = arguments.frame_size("The cutout's size", size), arguments.real("value", value)
        self.probability = arguments.real("probability", probability, 0, 1)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if given.dtype.kind in "iu":
            ends = np.iinfo(given.dtype)
            arguments.real(f"Cutout's value for {given.name!r}", self.value, ends.min, ends.max)
        draws = hashing.uniform(keys[:, None], [0, 1, 2])
        corners = (draws[:, :2] * np.add(room(given.name, given.size, self.size), 1)).astype(int).tolist()
        covered = (draws[:, 2] < self.probability).tolist()

        def cover(row: int, clip: Array, out: Array) -> None:
            out[...] = clip
            if covered[row]:
                rectangle(out, corners[row][0], corners[row][1], self.size)[...] = self.value

        return ClipStage(given, given, cover)


class PixelNoise(FrameTransform):
    """Adds normal noise to every value, and clips the result.

        PixelNoise("video", 0.02)

    Args:
        fields: The name of an image field, or several. They hold uint8 or floats, and each gets noise of its own.
        std: The noise's standard deviation, as a share of the range.
        truncate: The most deviations that a draw can be.
        range: The values of black and white, if the frames are floats.
    """

    needs_channels_last = False  # it treats every value alike
    draws_last = False

    def __init__(
        self, fields: str | Iterable[str], std: float, truncate: float = 2.0, *, range: tuple[float, float] = (0, 1)
    ) -> None:
        super().__init__(fields)
        self.std, self.truncate = arguments.real("std", std, 0, 1), arguments.positive("truncate", truncate)
        self.range = arguments.interval("range", range)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        levels = Levels.of(given, self.range, type(self).__name__)
        noise = _truncated_normal(self.truncate, self.std * levels.span)

        def disturb(row: int, clip: Array, out: Array) -> None:
            levels.check(clip)
            out[...] = levels.clip(noise[_bits(keys[row], given.name, clip.shape)] + clip)

        return ClipStage(given, given, disturb, black=levels.low)


class Dequantize(FrameTransform):
    """Keeps the top bits of uint8 pixels and spreads each level evenly over its bin, as PlaNet does. Gives float32.

        Dequantize("video", bits=5)

    Args:
        fields: The name of a uint8 image field, or several.
        bits: How many bits to keep, from 1 to 8.
        noise: Whether to spread the levels. Without it, each is the low end of its bin.
        range: The interval that the bins fill.
    """

    needs_channels_last = False  # it treats every value alike
    draws_last = False
    family = "scaling"

    def __init__(
        self,
        fields: str | Iterable[str],
        bits: int = 5,
        *,
        noise: bool = True,
        range: tuple[float, float] = (-0.5, 0.5),
    ) -> None:
        super().__init__(fields)
        arguments.real("bits", bits, 1, 8)
        self.bits, self.noise, self.range = arguments.integer("bits", bits), noise, arguments.interval("range", range)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if given.dtype != np.uint8:
            raise UsageError(
                f"Dequantize takes uint8, but {given.name!r} is {given.dtype}. Use it in place of Normalize."
            )
        low, high = self.range

        def spread(row: int, clip: Array, out: Array) -> None:
            fine = (clip >> (8 - self.bits)).astype(np.int32) << 16
            if self.noise:
                fine |= _bits(keys[row], given.name, clip.shape)
            out[...] = fine.astype(np.float32) * ((high - low) / (1 << self.bits + 16)) + low

        return ClipStage(given, given._replace(dtype=np.dtype(np.float32)), spread, blank_becomes=low)


def _bits(key: np.uint64, name: str, shape: tuple[int, ...]) -> Array:
    # NumPy promises that a bit generator's raw output never changes, unlike a Generator's distributions.
    count = int(np.prod(shape))
    raw = np.random.PCG64([int(key), int(hashing.make_key(name))]).random_raw(-(-count // 4))
    return np.asarray(raw).view(np.uint16)[:count].reshape(shape)


@functools.lru_cache(32)
def _truncated_normal(bound: float, deviation: float) -> Array:
    return _standard_quantiles(bound) * np.float32(deviation)


@functools.lru_cache(8)
def _standard_quantiles(bound: float) -> Array:
    """The truncated distribution's 65,536 quantiles, so that 16 random bits make one draw."""
    normal = NormalDist()
    tail = normal.cdf(-bound)
    points = tail + (1 - 2 * tail) * (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.array([normal.inv_cdf(point) for point in points.tolist()], np.float32)
