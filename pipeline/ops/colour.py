"""`ColorJitter`."""

from collections.abc import Iterable

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames import loops
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.levels import Levels
from pipeline.ops.frames.reference import FULL_TURN, LUMA, SAME_SATURATION, Recolouring, with_hue_moved
from pipeline.ops.frames.stage import ClipStage, Stage
from pipeline.ops.frames.transform import FrameTransform


class ColorJitter(FrameTransform):
    """Changes a clip's contrast, brightness, saturation and hue, in that order, each by a uniform draw.

        ColorJitter("image", brightness=0.1, contrast=0.1, saturation=0.1, hue=0.05)

    Args:
        fields: The name of an image field, or several that get the same change. They hold uint8 or floats.
        brightness: The most to add or take away, as a share of the range.
        contrast: Each value's distance from the clip's mean is scaled by 1 - contrast to 1 + contrast.
        saturation: Each pixel's distance from its own grey is scaled by 1 - saturation to 1 + saturation.
        hue: The most to turn HSV's hue either way, as a share of the circle: up to 0.5.
        range: The values of black and white, if the frames are floats. Results are clipped to it.
    """

    def __init__(
        self,
        fields: str | Iterable[str],
        brightness: float = 0.0,
        contrast: float = 0.0,
        *,
        saturation: float = 0.0,
        hue: float = 0.0,
        range: tuple[float, float] = (0, 1),
    ) -> None:
        super().__init__(fields)
        self.brightness = arguments.real("brightness", brightness, 0, 1)
        self.contrast = arguments.real("contrast", contrast, 0, 1)
        self.saturation = arguments.real("saturation", saturation, 0, 1)
        self.hue = arguments.real("hue", hue, 0, 0.5)
        self.range = arguments.interval("range", range)
        self.needs_channels_last = bool(self.saturation or self.hue)  # the other two treat every value alike

    def stage(self, given: Frames, keys: Array) -> Stage:
        if (self.saturation or self.hue) and given.channels not in (1, 3):
            raise UsageError(
                f"Saturation and hue need RGB, but {given.name!r} has {given.channels} channels. Leave them out, or "
                "split the field first."
            )
        colour = [self.saturation, self.hue] if given.channels == 3 else [0, 0]  # grey has neither
        draws = (hashing.uniform(keys[:, None], [0, 1, 2, 3]) * 2 - 1) * [self.brightness, self.contrast, *colour]
        levels = Levels.of(given, self.range, self.title)
        return ClipStage(given, given, _Jitter(levels, draws.tolist()).change, black=levels.low)


class _Jitter:
    def __init__(self, levels: Levels, draws: list[list[float]]) -> None:
        self._levels, self._draws, self._loops = levels, draws, loops.chosen()
        self._is_uint8 = levels.field.dtype == np.uint8

    def change(self, row: int, clip: Array, out: Array) -> None:
        brightness, contrast, saturation, hue = self._draws[row]
        shift = brightness * self._levels.span - (contrast and contrast * self._mean(row, clip))
        if self._is_uint8:
            fixed_point = round((1 + saturation) * SAME_SATURATION), round(hue * FULL_TURN) % FULL_TURN
            self._loops.recolour(Recolouring(1 + contrast, shift, *fixed_point), clip, out)
            return
        self._levels.check(clip)
        pixels = self._levels.clip(clip.astype(np.float32) * (1 + contrast) + shift)
        if saturation:
            grey = (pixels * (LUMA / 256).astype(np.float32)).sum(axis=-1, keepdims=True)
            pixels = self._levels.clip(grey + (pixels - grey) * (1 + saturation))
        out[...] = with_hue_moved(pixels, 6 * hue * np.ptp(pixels, axis=-1)) if hue else pixels

    def _mean(self, row: int, clip: Array) -> float:
        """Padding does not count towards it."""
        real = self._levels.field.real
        if real is not None and real[row].any() and not real[row].all():
            clip = clip[real[row]]
        return (self._loops.total(clip) if self._is_uint8 else float(clip.sum(dtype=np.float64))) / max(clip.size, 1)
