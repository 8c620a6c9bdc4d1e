"""Takes the flat lists out of an Example, and turns them into values of a known field."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from converters.model.text import as_text
from converters.readers.media import embedded
from converters.readers.records import tensors
from converters.readers.records.protos import Example, Flat
from pipeline.base.dtypes import TEXT, exact_cast, is_float
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import AS_STORED, EncodedImages, Field


def plain_features(example: Example, options: Options) -> dict[str, Flat]:
    if example.lists:
        raise DataError("it is a SequenceExample, but other records are plain Examples. Convert the kinds separately.")
    return {key: opened(key, flat, options) for key, flat in example.features.items()}


def opened(key: str, flat: Flat, options: Options) -> Flat:
    return flat if options.fields.get(key) == "bytes" else tensors.without_string_tensors(flat)


def step_names(keys: Collection[str]) -> dict[str, str]:
    """Field names by key: RLDS loses its `steps/`, unless that would give two keys one name."""
    return {key: key if key.removeprefix("steps/") in keys else key.removeprefix("steps/") for key in keys}


def is_video(flat: Flat) -> bool:
    return isinstance(flat, list) and len(flat) == 1 and embedded.is_video(flat[0][: embedded.MAGIC_BYTES])


def video(name: str, flat: Flat, *unused: object) -> embedded.Embedded:
    if not is_video(flat):
        raise DataError(f"{name!r} holds a video file in other records, but not here.")
    return embedded.load(flat[0])


def one(name: str, flat: Flat, field: Field, *unused: object) -> Any:
    """The whole list as one value."""
    if isinstance(flat, np.ndarray) and flat.dtype == field.dtype and flat.shape == (field.shape or (1,)):
        return flat if field.shape else flat[0]  # a shortcut, since there may be a list for every step and field
    if field.coder.holds_images:
        return many(name, flat, field, 1)
    if field.is_numeric and tensors.is_in(flat):
        return tensors.in_list(flat)[()]
    values = items(name, flat, field)
    shape = _resolved(field, len(values))
    if shape is None:
        wider = Fix("to allow any number", fields={name: Field(field.dtype, (None,)).type_name})
        problem = f"{name!r} has {len(values):,} values, which is not the {field.type_name} of others."
        raise BadInput(problem, fixes=[wider] * (len(field.shape) < 2))
    return values.reshape(shape)[()]


def many(name: str, flat: Flat, field: Field, steps: int, may_be_whole: bool = False) -> Any:
    """The list as `steps` values."""
    if field.coder.holds_images:
        return _many_images(name, flat, field, steps)
    is_raw = isinstance(flat, list) and field.is_numeric
    if is_raw and None in field.shape and len(flat) == steps:
        return [one(name, [value], field) for value in flat]
    values = items(name, flat, field)
    shape = _resolved(field, len(values) // steps) if steps else field.known_shape
    if shape is None or len(values) != steps * math.prod(shape):
        fixes = [Fix("if it is not per step", per_episode=[name])] * may_be_whole
        raise BadInput(_wrong_size(name, len(values), field, steps, is_raw), fixes=fixes)
    return values.reshape(steps, *shape)


def _many_images(name: str, flat: Flat, field: Field, steps: int) -> EncodedImages:
    if len(flat) != steps or (steps and not isinstance(flat, list)):
        raise DataError(f"{name!r} should hold {steps:,} image files, but has {len(flat):,} values.")
    return image_files(name, list(flat), field.dtype if field.dtype == np.float32 else None)


def _wrong_size(name: str, found: int, field: Field, steps: int, is_raw: bool) -> str:
    unit, size = ("bytes", field.dtype.itemsize) if is_raw else ("values", 1)
    needed = steps * math.prod(1 if side is None else side for side in field.shape)
    return f"{name!r} has {found * size:,} {unit}, but {steps:,} steps of {field.type_name} need {needed * size:,}."


def stacked(name: str, flats: list[Flat], field: Field) -> Any:
    """One list per step."""
    if field.coder.holds_images:
        if any(len(flat) != 1 for flat in flats):
            raise DataError(f"{name!r} should hold one image file in every step.")
        return many(name, [flat[0] for flat in flats], field, len(flats))
    values = [one(name, flat, field) for flat in flats]
    is_regular = field.is_fixed and len({np.shape(value) for value in values}) == 1
    return np.stack(values) if is_regular else values


def items(name: str, flat: Flat, field: Field) -> Array:
    """The list's items in the field's dtype, in one dimension. Byte strings of a numeric field are its memory."""
    if not len(flat):
        return np.zeros(0, field.dtype if field.is_numeric else object)
    if not isinstance(flat, list):
        return _cast_numbers(name, flat, field)
    if field.is_numeric:
        return _raw_numbers(name, flat, field)
    if field.dtype != TEXT:
        return np.array(flat, object)
    texts = list(map(as_text, flat))
    if None in texts:
        raise BadInput(f"{name!r} holds text, but found bytes that are not UTF-8.", fixes=[_as_bytes(name, field)])
    return np.array(texts, object)


def _as_bytes(name: str, field: Field) -> Fix:
    return Fix("to keep the bytes as they are", fields={name: Field(bytes, field.shape).type_name})


def _cast_numbers(name: str, numbers: Array, field: Field) -> Array:
    if numbers.dtype == field.dtype:
        return numbers
    if numbers.dtype == np.int64 and field.dtype == np.uint64:
        return numbers.view(np.uint64)
    if is_float(numbers.dtype) and is_float(field.dtype):
        return numbers  # they are rounded once the episode has its id
    if field.is_numeric and (cast := exact_cast(numbers, field.dtype, rounds=False)) is not None:
        return cast
    raise DataError(f"{name!r} should hold {field.dtype_name}, but has {numbers.dtype} values that do not fit it.")


def _raw_numbers(name: str, strings: list[bytes], field: Field) -> Array:
    if len(set(map(len, strings))) > 1 and field.is_fixed:
        raise DataError(f"{name!r} should hold raw {field.type_name}, but its byte strings differ in size.")
    data = b"".join(strings)
    if len(data) % field.dtype.itemsize:
        raise DataError(f"{name!r} has {len(data):,} bytes, which is no whole number of {field.dtype_name}.")
    return np.frombuffer(data, field.dtype)


def image_files(name: str, files: list[bytes], dtype: Any = None, channels: int | None = None) -> EncodedImages:
    if not all(files):
        problem = f"{name!r} holds image files, but its value {files.index(b'')} is empty."
        raise BadInput(problem, fixes=[_as_bytes(name, Field(bytes))])
    try:
        return EncodedImages(files, dtype, channels, AS_STORED)  # TensorFlow turns none
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error


def _resolved(field: Field, count: int) -> tuple[int, ...] | None:
    """The field's shape for this many items, if there is exactly one."""
    known = math.prod(side for side in field.shape if side is not None)
    unknown = field.shape.count(None)
    if unknown > 1 or (count % known if unknown and known else count != known):
        return None
    return tuple(count // max(known, 1) if side is None else side for side in field.shape)
