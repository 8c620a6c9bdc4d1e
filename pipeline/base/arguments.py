"""Checks of user arguments, so that every entry point words its refusals alike."""

import math
import numbers
import operator
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from pipeline.base import limits
from pipeline.base.errors import UsageError, unknown


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Returns a plain int for any kind of integer, NumPy's and JAX's included."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} must be an integer, but is {value!r}.") from None
    if minimum is not None and number < minimum:
        raise UsageError(f"{name} must be at least {minimum}, but is {number}.")
    return number


def at_most(name: str, number: int, limit: int, fix: str) -> int:
    """For a setting that memory would be allocated for."""
    if number > limit:
        raise UsageError(f"{name} is {number:,}, above the limit of {limit:,}. {fix}")
    return number


def batch_size(name: str, value: Any) -> int:
    return at_most(name, integer(name, value, 1), limits.BATCH_ROWS, "Use smaller batches.")


def real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise UsageError(f"{name} must be a finite number, but is {value!r}.")
    if not low <= float(value) <= high:
        raise UsageError(f"{name} must lie between {low:g} and {high:g}, but is {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if real(name, value) <= 0:
        raise UsageError(f"{name} must be positive, but is {value!r}.")
    return float(value)


def bytes_in(text: str) -> int | None:
    """Of a size such as "64MiB" or "1.5 GB", or None if the text is none."""
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgtp]?)(i?)b?", text.strip().lower())):
        return None
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgtp".index(prefix or " "))


def interval(name: str, ends: Any) -> tuple[float, float]:
    if np.shape(ends) != (2,) or not real(name, ends[0]) < real(name, ends[1]):
        raise UsageError(f"{name} must be (low, high) with low < high, but is {ends!r}.")
    return float(ends[0]), float(ends[1])


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise UsageError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, but is {value!r:.80}.")
    return value


def choice(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in list(options):
        raise unknown(name, value, options)


def names(value: str | Iterable[str], known: Collection[str] | None = None) -> tuple[str, ...]:
    """Takes one field name or several, without repeats."""
    result = tuple(dict.fromkeys([value] if isinstance(value, str) or not isinstance(value, Iterable) else value))
    for name in result:
        if not isinstance(name, str):
            raise UsageError(f"A field name must be a string, but found {name!r}.")
        if known is not None:
            choice("field", name, known)
    return result


def frame_size(name: str, value: Any) -> tuple[int, int]:
    """Takes one number for a square, or (height, width)."""
    sides = tuple(value) if np.ndim(value) else (value, value)
    if len(sides) != 2:
        raise UsageError(f"{name} must be a number or (height, width), but is {value!r}.")
    height, width = integer(name, sides[0], 1), integer(name, sides[1], 1)
    pixels = f"{name} is {height}x{width}, so the number of pixels in a frame"
    at_most(pixels, height * width, limits.IMAGE_PIXELS, "Use a smaller size.")
    return height, width
