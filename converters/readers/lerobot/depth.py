"""Depth video holds codes of 12 bits, which stand for distances."""

import numpy as np

from converters.readers.lerobot.info import Feature
from pipeline.base.errors import DataError
from pipeline.base.types import Array

PIXELS = "gray12le"
_TOP_CODE = 4095


def millimetres(name: str, feature: Feature) -> Array:
    """The whole millimetres of each code."""
    low = float(feature.details.get("video.depth_min", 0.01))
    high = float(feature.details.get("video.depth_max", 10))
    shift = float(feature.details.get("video.shift", 3.5))
    is_logarithmic = feature.details.get("video.use_log", True)
    if not 0 <= low < high < 1e6 or (is_logarithmic and not 1e-9 < low + shift < 1e6):
        raise DataError(f"{name!r} has the depth range {low} to {high} with the shift {shift}, which cannot be.")
    share = np.arange(_TOP_CODE + 1) / _TOP_CODE
    if is_logarithmic:
        metres = (low + shift) * ((high + shift) / (low + shift)) ** share - shift
    else:
        metres = low + share * (high - low)
    whole: Array = np.rint(metres * 1000)
    return whole.astype(np.uint16 if whole[-1] < 1 << 16 else np.uint32)
