"""Transforms that change pixel values. They take uint8, or floats within `range`."""

import functools
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

import numpy as np

from pipeline.base import arguments, buffers, hashing
from pipeline.base.dtypes import is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.spatial import Size, rectangle, room
from pipeline.ops.spec import MASK, mask_of
from pipeline.ops.transform import BatchTransform

_SLACK = 0.01  # of the range: what rounding to 16 bits can add


class _Ranged(BatchTransform):
    def __init__(self, fields: str | Iterable[str], range: tuple[float, float]) -> None:
        super().__init__(fields)
        self.range = arguments.interval("range", range)

    def ends(self, name: str, frames: Array) -> tuple[float, float]:
        if frames.dtype == np.uint8:
            return 0, 255
        if not is_float(frames.dtype):
            raise UsageError(f"{type(self).__name__} takes uint8 or float images, but {name!r} is {frames.dtype}.")
        low, high = self.range
        slack = _SLACK * (high - low)
        if frames.size and (frames.min() < low - slack or frames.max() > high + slack):
            raise UsageError(
                f"{type(self).__name__} would clip {name!r} to {self.range}, but its values run from {frames.min()} to "
                f"{frames.max()}. Pass its `range`, or put it before Normalize."
            )
        return low, high


def _finish(values: Array, ends: tuple[float, float], dtype: np.dtype[Any]) -> Array:
    clipped = values.clip(*ends, out=values)
    return (np.rint(clipped, out=clipped) if dtype == np.uint8 else clipped).astype(dtype, copy=False)


class ColorJitter(_Ranged):
    """Scales a clip's contrast about its mean by 1 ± `contrast`, then adds ± `brightness` of the range."""

    def __init__(
        self,
        fields: str | Iterable[str],
        brightness: float = 0.0,
        contrast: float = 0.0,
        *,
        range: tuple[float, float] = (0, 1),
    ) -> None:
        super().__init__(fields, range)
        self.brightness = arguments.real("brightness", brightness, 0, 1)
        self.contrast = arguments.real("contrast", contrast, 0, 1)

    def apply(self, batch: dict[str, Any]) -> None:
        draws = (hashing.uniform(self.keys(batch)[:, None], [0, 1]) * 2 - 1) * [self.brightness, self.contrast]
        for name in self.fields:
            frames = self.frames(batch, name)
            ends = self.ends(name, frames)
            batch[name] = out = buffers.empty(frames.shape, frames.dtype)
            mask = batch.get(mask_of(name), batch.get(MASK))  # padding must not count towards the mean
            mask = mask if mask is not None and frames.ndim > 4 and mask.shape == frames.shape[:2] else None
            for row, (brightness, contrast) in enumerate(draws.tolist()):
                real = frames[row] if mask is None or mask[row].all() or not mask[row].any() else frames[row][mask[row]]
                shift = brightness * (ends[1] - ends[0]) - contrast * float(real.mean(dtype=np.float64))
                if frames.dtype == np.uint8:
                    out[row] = _finish(np.arange(256) * (1 + contrast) + shift, ends, frames.dtype)[frames[row]]
                else:
                    out[row] = _finish(frames[row].astype(np.float32) * (1 + contrast) + shift, ends, frames.dtype)


class Cutout(BatchTransform):
    """Sets a rectangle of `size` = (height, width), at a random place inside the frame, to `value`."""

    def __init__(self, fields: str | Iterable[str], size: Size, value: float = 0, probability: float = 1.0) -> None:
        super().__init__(fields)
        self.size, self.value = arguments.frame_size("The cutout's size", size), arguments.real("value", value)
        self.probability = arguments.real("probability", probability, 0, 1)

    def apply(self, batch: dict[str, Any]) -> None:
        draws = hashing.uniform(self.keys(batch)[:, None], [0, 1, 2])
        for name in self.fields:
            batch[name] = frames = self.frames(batch, name).copy()
            places = (draws[:, :2] * np.add(room(name, frames, self.size), 1)).astype(int)
            if frames.dtype.kind in "iu":
                arguments.real(
                    f"Cutout's value for {name!r}", self.value, np.iinfo(frames.dtype).min, np.iinfo(frames.dtype).max
                )
            for row in (draws[:, 2] < self.probability).nonzero()[0]:
                rectangle(frames[row], places[row, 0], places[row, 1], self.size)[...] = self.value


class PixelNoise(_Ranged):
    """Adds normal noise, cut off at `truncate` deviations, to every pixel. `std` is a share of the range."""

    def __init__(
        self, fields: str | Iterable[str], std: float, truncate: float = 2.0, *, range: tuple[float, float] = (0, 1)
    ) -> None:
        super().__init__(fields, range)
        self.std, self.truncate = arguments.real("std", std, 0, 1), arguments.positive("truncate", truncate)

    def apply(self, batch: dict[str, Any]) -> None:
        keys = self.keys(batch)
        for name in self.fields:
            frames = self.frames(batch, name)
            ends = self.ends(name, frames)
            levels = _truncated_normal(self.truncate) * np.float32(self.std * (ends[1] - ends[0]))
            batch[name] = out = buffers.empty(frames.shape, frames.dtype)
            for row, key in enumerate(keys):
                out[row] = _finish(levels[_bits(key, name, frames.shape[1:])] + frames[row], ends, frames.dtype)


class Dequantize(BatchTransform):
    """Keeps the top `bits` of uint8 pixels and spreads each level evenly over its bin. Gives float32 in `range`."""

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

    def apply(self, batch: dict[str, Any]) -> None:
        keys, (low, high) = self.keys(batch), self.range
        for name in self.fields:
            frames = self.frames(batch, name)
            if frames.dtype != np.uint8:
                raise UsageError(
                    f"Dequantize takes uint8, but {name!r} is {frames.dtype}. Use it in place of Normalize."
                )
            batch[name] = out = buffers.empty(frames.shape, np.float32)
            for row, key in enumerate(keys):
                fine = (frames[row] >> (8 - self.bits)).astype(np.int32) << 16
                if self.noise:
                    fine |= _bits(key, name, frames.shape[1:])
                out[row] = fine.astype(np.float32) * ((high - low) / (1 << self.bits + 16)) + low


def _bits(key: np.uint64, name: str, shape: tuple[int, ...]) -> Array:
    # NumPy promises that a bit generator's raw output never changes, unlike a Generator's distributions.
    count = int(np.prod(shape))
    raw = np.random.PCG64([int(key), int(hashing.make_key(name))]).random_raw(-(-count // 4))
    return np.asarray(raw).view(np.uint16)[:count].reshape(shape)


@functools.lru_cache(8)
def _truncated_normal(bound: float) -> Array:
    """The distribution's 65,536 quantiles, so that 16 random bits make one draw."""
    normal = NormalDist()
    tail = normal.cdf(-bound)
    points = tail + (1 - 2 * tail) * (np.arange(1 << 16) + 0.5) / (1 << 16)
    return np.array([normal.inv_cdf(point) for point in points.tolist()], np.float32)
