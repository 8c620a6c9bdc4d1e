"""The range of a field's pixel values."""

from typing import NamedTuple

import numpy as np

from pipeline.base.dtypes import is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames

_SLACK = 0.01  # of the range: what rounding to 16 bits can add


class Levels(NamedTuple):
    """From black to white. `user` names the transform that clips the field to them."""

    low: float
    high: float
    user: str
    field: Frames

    @classmethod
    def of(cls, given: Frames, float_range: tuple[float, float], user: str) -> "Levels":
        if given.dtype == np.uint8:
            return cls(0, 255, user, given)
        if not is_float(given.dtype):
            raise UsageError(f"{user} takes uint8 or float images, but {given.name!r} is {given.dtype}.")
        return cls(*float_range, user, given)

    @property
    def span(self) -> float:
        return self.high - self.low

    def check(self, frames: Array) -> None:
        if frames.dtype == np.uint8 or not frames.size:
            return
        if frames.min() < self.low - _SLACK * self.span or frames.max() > self.high + _SLACK * self.span:
            raise UsageError(
                f"{self.user} would clip {self.field.name!r} to {(self.low, self.high)}, but its values run from "
                f"{frames.min()} to {frames.max()}. Pass its `range`, or put it before Normalize."
            )

    def clip(self, values: Array) -> Array:
        """Clips floats in place, and rounds them if they are to be uint8."""
        values.clip(self.low, self.high, out=values)
        return np.rint(values, out=values) if self.field.dtype == np.uint8 else values
