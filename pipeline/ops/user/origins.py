"""Where a transform's output comes from, if it is one of its inputs or a slice of one's steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.types import Array
from pipeline.ops.spec import BatchSpec

_byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 moved it


class Origin(NamedTuple):
    key: str
    steps: Array | None = None  # those that were taken; None for all of them, in order


def is_array(value: Any) -> bool:
    """Unlike `isinstance`, it is false for the stand-in of an image that was not read."""
    return issubclass(type(value), np.ndarray)


def owner(array: Array) -> Array:
    """The array whose memory this one uses."""
    return array.base if isinstance(array.base, np.ndarray) else array


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from leaves(value, f"{prefix}{name}/") if isinstance(value, Mapping) else [(f"{prefix}{name}", value)]


def passed_on(name: str, value: Any, inputs: Mapping[str, Any]) -> Origin | None:
    return next((Origin(key) for key in (name, *inputs) if key in inputs and inputs[key] is value), None)


def sliced_from(value: Any, sample: Mapping[str, Any], spec: BatchSpec) -> Origin | None:
    """`value` and `sample` are of one row."""
    if not isinstance(value, np.ndarray) or value.base is None or not value.ndim or not value.size:
        return None
    for key, whole in sample.items():
        is_candidate = spec.of(key).per_step and isinstance(whole, np.ndarray) and owner(whole) is owner(value)
        if is_candidate and (steps := _steps_taken(value, whole)) is not None:
            return Origin(key, None if np.array_equal(steps, np.arange(len(whole))) else steps)
    return None


def _steps_taken(part: Array, whole: Array) -> Array | None:
    """The step of `whole` in which each `part[i]` lies, if each lies in one and they are a slice along time."""
    step_size = whole.strides[0] if whole.ndim else 0
    if step_size <= 0:
        return None
    # A first axis of length 1 has no telling stride, so only the rank can show that it is still time.
    if (part.ndim != whole.ndim) if len(part) == 1 else (part.strides[0] % step_size or not part.strides[0]):
        return None
    low, high = _byte_bounds(part[:1])
    begin, _ = _byte_bounds(whole)
    first, last = (low - begin) // step_size, (high - 1 - begin) // step_size
    steps = first + np.arange(len(part)) * (part.strides[0] // step_size)
    return steps if first == last and 0 <= steps.min() <= steps.max() < len(whole) else None
