"""Depth video holds codes of 12 bits, which stand for distances."""

import functools

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.types import Array

DEPTH_PIXELS = "gray12le"
DEPTH_FORMATS = (DEPTH_PIXELS, "yuv420p12le", "yuv422p12le", "yuv444p12le")  # the codes are the first plane
_TOP_CODE = 4095
_FURTHEST = 1e6  # metres


def depth_scale(near: float, far: float, shift: float, is_logarithmic: bool) -> str:
    """How codes are spread over the metres from `near` to `far`, as a video's header states it."""
    return f"{'log' if is_logarithmic else 'linear'} {near!r} {far!r} {shift!r}"


@functools.lru_cache(16)
def millimetres(scale: str) -> Array:
    """The whole millimetres of each code, in uint16 if they fit."""
    spacing, near, far, shift = _parsed(scale)
    share = np.arange(_TOP_CODE + 1) / _TOP_CODE
    if spacing == "log":
        metres = (near + shift) * ((far + shift) / (near + shift)) ** share - shift
    else:
        metres = near + share * (far - near)
    whole: Array = np.rint(metres * 1000)
    return whole.astype(np.uint16 if whole[-1] < 1 << 16 else np.uint32)


def _parsed(scale: str) -> tuple[str, float, float, float]:
    refusal = DataError(f"The depth scale {scale!r} (spacing, near, far, shift) cannot be.")
    spacing, *numbers = scale.split(" ")
    try:
        near, far, shift = map(float, numbers)
    except ValueError:
        raise refusal from None
    has_spacing = spacing == "linear" or (spacing == "log" and 1e-9 < near + shift < _FURTHEST)
    if not (has_spacing and 0 <= near < far < _FURTHEST):
        raise refusal
    return spacing, near, far, shift
