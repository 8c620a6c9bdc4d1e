"""`ColorJitter`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames import loops
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.levels import Levels
from pipeline.ops.frames.reference import FULL_TURN, LUMA, SAME_SATURATION, with_hue_moved
from pipeline.ops.frames.stage import ClipChange, ClipStage, Stage
from pipeline.ops.frames.transform import FrameTransform


class ColorJitter(FrameTransform):
    """Changes a clip's contrast, brightness, saturation and hue, in that order, each by a uniform draw.

        ColorJitter("image", brightness=0.1, contrast=0.1, saturation=0.1, hue=0.05)

    Args:
        fields: The name of an image field, or several that get the same change. They hold uint8 or floats.
        brightness: The most to add or take away, as a share of the range.
        contrast: Each value's distance from the clip's mean (in a stream, from mid-grey) is scaled by 1 - contrast to
            1 + contrast.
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

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if (self.saturation or self.hue) and given.channels not in (1, 3):
            raise UsageError(
                f"Saturation and hue need RGB, but {given.name!r} has {given.channels} channels. Leave them out, or "
                "split the field first."
            )
        colour = [self.saturation, self.hue] if given.channels == 3 else [0, 0]  # grey has neither
        draws = (hashing.uniform(keys[:, None], [0, 1, 2, 3]) * 2 - 1) * [self.brightness, self.contrast, *colour]
        levels = Levels.of(given, self.range, type(self).__name__)
        jitter = _of_bytes(levels, draws) if given.dtype == np.uint8 else _of_floats(levels, draws)
        return ClipStage(given, given, jitter, black=levels.low)


def _of_bytes(levels: Levels, draws: Array) -> ClipChange:
    recolour, basis = loops.chosen().recolour, _basis_of_mean(levels)
    brightnesses, contrasts, saturations, hues = draws.T
    factors = np.rint((1 + saturations) * SAME_SATURATION).astype(int)
    turns = np.rint(hues * FULL_TURN).astype(int) % FULL_TURN
    by_row = _rows(contrasts, brightnesses * levels.span, factors, turns)

    def jitter(row: int, clip: Array, out: Array) -> None:
        recolour(by_row[row], basis(row, clip), clip, out)

    return jitter


def _rows(*columns: Array) -> list[Any]:
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _of_floats(levels: Levels, draws: Array) -> ClipChange:
    basis = _basis_of_mean(levels)

    def jitter(row: int, clip: Array, out: Array) -> None:
        levels.check(clip)
        brightness, contrast, saturation, hue = draws[row].tolist()
        real = basis(row, clip)
        mean = float(real.sum(dtype=np.float64)) / (real.size or 1)
        pixels = levels.clip(clip.astype(np.float32) * (1 + contrast) + (brightness * levels.span - contrast * mean))
        if saturation:
            grey = (pixels * (LUMA / 256).astype(np.float32)).sum(axis=-1, keepdims=True)
            pixels = levels.clip(grey + (pixels - grey) * (1 + saturation))
        out[...] = with_hue_moved(pixels, 6 * hue * np.ptp(pixels, axis=-1)) if hue else pixels

    return jitter


def _basis_of_mean(levels: Levels) -> Callable[[int, Array], Array]:
    """Gives, of a row and its clip, the frames whose mean contrast turns about."""
    given = levels.field
    if given.cuts:  # in a stream, a clip's own mean would make the colours jump wherever a batch ends
        ends = np.repeat([levels.low, levels.high], given.channels).astype(given.dtype).reshape(1, 1, 2, -1)
        return lambda row, clip: ends
    return lambda row, clip: _real(clip, given.masked[row]) if row in given.masked else clip


def _real(clip: Array, masked: list[int]) -> Array:
    """The frames that count towards a clip's mean. Padding does not, unless there is nothing else."""
    return np.delete(clip, masked, axis=0) if 0 < len(masked) < len(clip) else clip
