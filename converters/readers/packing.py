"""Packed values, by netCDF's CF conventions: an array's value is stored * scale_factor + add_offset.

Formats give the array as it is stored, and its attributes as the fields NAME/scale_factor and so on. It is unpacked
once the episode has its id, so that --packed moves no episode to another split.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Item
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from pipeline.base.types import Array

_NEUTRAL = {"scale_factor": 1, "add_offset": 0}
_MISSING = ("_FillValue", "missing_value")
_ATTRIBUTES = (*_NEUTRAL, *_MISSING)


def as_fields(name: str, array: Any, attributes: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """For a format whose attributes are otherwise no fields. Only the array's dtype and shape are looked at."""
    given = {key: attributes[key] for key in _ATTRIBUTES if key in attributes}
    numbers = {key: _number(value, (), 0) for key, value in given.items()}
    return {f"{name}/{key}": value for key, value in given.items()} if _applies(name, array, numbers, options) else {}


def unpacked(items: Iterable[Item], options: Options) -> Iterator[Item]:
    for item in items:
        yield from _unpacked(item, options) if isinstance(item, Episode) else [item]


def _unpacked(piece: Episode, options: Options) -> Iterator[Item]:
    values, spent = piece.steps | piece.metadata, set[str]()
    for name, stored in values.items():
        given = {key: own for key in _ATTRIBUTES if (own := f"{name}/{key}") in values}
        if not given or not isinstance(stored, np.ndarray | np.generic):
            continue
        # Files of one step each have attributes of their own.
        shapes = {key: stored.shape[: own in piece.steps] for key, own in given.items()}
        numbers = {key: _number(values[own], shapes[key], stored.ndim) for key, own in given.items()}
        if _applies(name, stored, numbers, options):
            spent.update(given.values())
            values[name] = _scaled(stored, {key: own for key, own in numbers.items() if own is not None})
            if options.needs(name):
                yield Finding(f"{name!r} is unpacked by its scale_factor and add_offset", is_harmless=True)
    steps, metadata = ({key: values[key] for key in own if key not in spent} for own in (piece.steps, piece.metadata))
    yield replace(piece, steps=steps, metadata=metadata)


def _number(value: Any, steps: tuple[int, ...], axes: int) -> Array | None:
    """One number, or one for each of the `steps`, shaped for an array with so many `axes`."""
    array = np.asarray(value)
    is_usable = array.dtype.kind in "iuf" and array.size == math.prod(steps)
    return array.reshape(steps + (1,) * (axes - len(steps))) if is_usable else None


def _applies(name: str, array: Any, numbers: Mapping[str, Array | None], options: Options) -> bool:
    scale, offset = (numbers.get(key, np.array(neutral)) for key, neutral in _NEUTRAL.items())
    if scale is None or offset is None or array.dtype.kind not in "iuf" or options.packed == "keep":
        return False
    if (scale == 1).all() and (offset == 0).all():
        return False
    # Floats may have been scaled already, and a frame's scale may be that of its size.
    is_doubtful = array.dtype.kind == "f" or (array.dtype.kind == "u" and len(array.shape) > 2)
    if is_doubtful and not options.packed and options.needs(name):
        raise Question(
            f"{name!r} holds {array.dtype.name}, and has scale_factor {scale.flat[0]:g} and add_offset "
            f"{offset.flat[0]:g}, which may or may not be meant for its values.",
            fixes=[Fix("to store the values as they are", packed="keep"), Fix("to apply those", packed="unpack")],
        )
    return not is_doubtful or bool(options.packed)


def _scaled(stored: Any, numbers: Mapping[str, Array]) -> Any:
    scale, offset = (numbers.get(key, neutral) for key, neutral in _NEUTRAL.items())
    values = np.asarray(stored, np.float64) * scale + offset
    for key in numbers.keys() & _MISSING:
        values = np.where(stored == numbers[key], np.nan, values)
    # By their types, since NumPy 1 would go by the numbers' values.
    dtypes = [numbers[key].dtype for key in numbers.keys() - _MISSING]
    return values.astype(np.result_type(stored.dtype, np.float32, *dtypes))[()]
