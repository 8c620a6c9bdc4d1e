"""Turns a feature's flat list into values of a known field."""

import math
from typing import Any

import numpy as np

from converters.readers.example.protos import Flat
from pipeline.base.dtypes import TEXT, exact_cast, is_float
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import EncodedImages, Field, MismatchError


def one(name: str, flat: Flat, field: Field) -> Any:
    """The whole list as one value."""
    if field.coder.holds_images:
        return many(name, flat, field, 1)
    values = items(name, flat, field)
    shape = _resolved(field, len(values))
    if shape is None:
        wider = Field(field.dtype, (None,)) if len(field.shape) < 2 else None
        raise MismatchError(
            f"{name!r} has {len(values):,} values, which is not the {field.type_name} of others.", name, wider
        )
    return values.reshape(shape)[()]


def many(name: str, flat: Flat, field: Field, steps: int) -> Any:
    """The list as `steps` values."""
    if field.coder.holds_images:
        if len(flat) != steps or (steps and not isinstance(flat, list)):
            raise DataError(f"{name!r} should hold {steps:,} image files, but has {len(flat):,} values.")
        return image_files(name, list(flat), field.dtype if field.dtype == np.float32 else None)
    if None in field.shape and isinstance(flat, list) and field.is_numeric and len(flat) == steps:
        return [one(name, [value], field) for value in flat]
    values = items(name, flat, field)
    shape = _resolved(field, len(values) // steps) if steps else field.known_shape
    if shape is None or len(values) != steps * math.prod(shape):
        raw = isinstance(flat, list) and field.is_numeric
        unit, size = ("bytes", field.dtype.itemsize) if raw else ("values", 1)
        needed = steps * math.prod(side or 1 for side in field.shape) * size if 0 not in field.shape else 0
        raise DataError(
            f"{name!r} has {len(values) * size:,} {unit}, but {steps:,} steps of {field.type_name} need {needed:,}."
        )
    return values.reshape(steps, *shape)


def stacked(name: str, flats: list[Flat], field: Field) -> Any:
    """One list per step."""
    if field.coder.holds_images:
        if any(len(flat) != 1 for flat in flats):
            raise DataError(f"{name!r} should hold one image file in every step.")
        return many(name, [flat[0] for flat in flats], field, len(flats))
    values = [one(name, flat, field) for flat in flats]
    return np.stack(values) if field.is_fixed and values else values


def items(name: str, flat: Flat, field: Field) -> Array:
    """The list's items in the field's dtype, in one dimension. Byte strings of a numeric field are its memory."""
    if not len(flat):
        return np.zeros(0, field.dtype if field.is_numeric else object)
    if not isinstance(flat, list):
        if flat.dtype == np.int64 and field.dtype == np.uint64:
            return flat.view(np.uint64)
        cast = flat if flat.dtype == field.dtype else None
        if cast is None and field.is_numeric:
            cast = exact_cast(flat, field.dtype, rounds=is_float(flat.dtype) and is_float(field.dtype))
        if cast is None:
            raise DataError(f"{name!r} should hold {field.dtype_name}, but has {flat.dtype} values that do not fit it.")
        return cast
    if field.is_numeric:
        if len(set(map(len, flat))) > 1 and field.is_fixed:
            raise DataError(f"{name!r} should hold raw {field.type_name}, but its byte strings differ in size.")
        data = b"".join(flat)
        if len(data) % field.dtype.itemsize:
            raise DataError(f"{name!r} has {len(data):,} bytes, which is no whole number of {field.dtype_name}.")
        return np.frombuffer(data, field.dtype)
    try:
        return np.array([item.decode() for item in flat] if field.dtype == TEXT else flat, object)
    except UnicodeDecodeError:
        raise MismatchError(f"{name!r} holds text, but found bytes that are not UTF-8.", name, Field(bytes)) from None


def image_files(name: str, files: list[bytes], dtype: Any = None, channels: int | None = None) -> EncodedImages:
    try:
        return EncodedImages(files, dtype, channels)
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error


def _resolved(field: Field, count: int) -> tuple[int, ...] | None:
    """The field's shape for this many items, if there is exactly one."""
    known = math.prod(side for side in field.shape if side is not None)
    unknown = field.shape.count(None)
    if unknown > 1 or (count % known if unknown and known else count != known):
        return None
    return tuple(count // max(known, 1) if side is None else side for side in field.shape)
