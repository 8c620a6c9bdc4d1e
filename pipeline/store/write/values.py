"""Turns what a user hands to the writer into checked values, and tells their fields from them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base import limits
from pipeline.base.dtypes import BYTES, TEXT, as_dtype, exact_cast, is_float
from pipeline.base.errors import DataError, UsageError, some
from pipeline.base.types import Array
from pipeline.store.codecs import imagefiles
from pipeline.store.codecs.encoded import EncodedImages, records_of
from pipeline.store.codecs.registry import PNG, for_image_files
from pipeline.store.codecs.video.value import EncodedVideo
from pipeline.store.format.fields import Field

# One value per step: an array with a time axis, a list of arrays of unlike shapes, image files, or packets.
Values = Array | list[Array] | EncodedImages | EncodedVideo


class MismatchError(DataError):
    """A value does not fit its field.

        raise MismatchError("'x' holds int8, but found 300.", "x", wider=Field("int16"))

    Args:
        problem: What was found, and what was expected.
        name: The field's name.
        wider: A field that would hold the value and the earlier ones, if there is one. It becomes the advice.
        advice: What to do otherwise.
    """

    def __init__(
        self, problem: str, name: str, wider: Field | None = None, advice: str = "Make the episodes agree."
    ) -> None:
        if wider:
            advice = f"If that is intended, declare fields={{{name!r}: Field({wider.dtype_name!r}, {wider.shape})}}."
        super().__init__(f"{problem} {advice}")
        self.problem, self.name, self.wider, self.advice = problem, name, wider, advice

    def __reduce__(self) -> tuple[Any, ...]:
        return MismatchError, (self.problem, self.name, self.wider, self.advice)


def as_steps(name: str, values: Any, per_step: bool = True) -> Any:
    """Checks that the `values` of the field `name` have a time axis. Unless `per_step`, they get one of length 1.

    as_steps("level", 7, per_step=False)  # [7]
    """
    if not per_step:
        return values if isinstance(values, EncodedImages) else [values]
    if isinstance(values, str | bytes | dict) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise DataError(
            f"{name!r} must hold one value per step, but is a single {type(values).__name__}. Flatten nested "
            "dicts, and pass per-episode values as metadata."
        )
    return values


def infer(name: str, values: Any, per_step: bool = True) -> Field:
    """The field that holds `values`: one for each step or, unless `per_step`, a single one. `name` is for errors.

    infer("action", np.zeros((50, 7), np.float32))  # Field("float32", (7,))
    """
    values = as_steps(name, values, per_step)
    if isinstance(values, list | tuple | np.ndarray) and _are_image_files(values):
        values = _image_files(name, values)
    if isinstance(values, EncodedImages | EncodedVideo) and len(values):
        return Field(values.dtype, values.shape[1:], per_step, values.codec)
    if _is_plain_array(values) and not isinstance(values, EncodedImages):
        return Field(_dtype(name, np.asarray(values[:0])), values.shape[1:], per_step)
    return _infer_from_items(name, values, per_step)


def _infer_from_items(name: str, values: Any, per_step: bool) -> Field:
    arrays = [_as_array(name, value) for value in values]
    if all(isinstance(value, list | tuple) and not value for value in values):
        raise MismatchError(
            f"The type of {name!r} cannot be told from an empty list.", name, advice="Declare the field."
        )
    # An empty list has no dtype or rank of its own.
    filled = [array for array in arrays if array.size] or arrays
    dtype = _shared_dtype(name, filled)
    shape = _shared_shape([array.shape for array in arrays if array.ndim == filled[0].ndim])
    if not per_step and shape and dtype == TEXT:
        shape[0] = None  # a list of captions
    return Field(dtype, shape, per_step)


def keeping_files(name: str, values: Any, field: Field) -> Field:
    """The default codec of a declared `field` asks for nothing, so image files keep their bytes."""
    values = as_steps(name, values, field.per_step)
    if field.coder.compresses or not PNG.suits(field) or not len(values):
        return field
    if isinstance(values, EncodedImages):
        return replace(field, codec=values.codec)
    is_files = isinstance(values, list | tuple | np.ndarray) and _are_image_files(values)
    return replace(field, codec=for_image_files(imagefiles.sniff(values[0])).name) if is_files else field


def _shared_dtype(name: str, arrays: list[Array]) -> np.dtype[Any]:
    dtypes = {_dtype(name, array) for array in arrays}
    ranks = {array.ndim for array in arrays}
    if len(ranks) > 1 or (len(dtypes) > 1 and dtypes & {TEXT, BYTES}):
        raise DataError(f"The values of {name!r} differ in type or in their number of dimensions.")
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*dtypes)


def _shared_shape(shapes: list[tuple[int, ...]]) -> list[int | None]:
    return [sides[0] if len(set(sides)) == 1 else None for sides in zip(*shapes, strict=True)]


def conform(name: str, values: Any, field: Field) -> Values:
    """Returns the `values` in the dtype of `field`, or raises `MismatchError`, with `name`, if that would change them.

    conform("code", [1, 2], Field("int8"))  # array([1, 2], dtype=int8)
    """
    values = as_steps(name, values, field.per_step)
    if type(values) is np.ndarray and (values.dtype, values.shape[1:]) == (field.dtype, field.shape) and field.is_fixed:
        return values  # the usual case, which short episodes feel
    if isinstance(values, EncodedVideo):
        return _conform_video(name, values, field)
    if field.is_image and not isinstance(values, EncodedImages) and len(values) and isinstance(values[0], bytes):
        values = _image_files(name, values, field.dtype if field.dtype == np.float32 else None)
    if not len(values):
        return np.empty((0, *field.known_shape), field.dtype) if field.is_fixed else []
    if isinstance(values, EncodedImages):
        _check_images(name, values, field)
        return values
    if field.is_fixed and _is_plain_array(values):
        _check_shape(name, values.shape[1:], field)
        return _cast(name, values, field)
    if not field.is_numeric and not field.shape and set(map(type, values)) == {str if field.dtype == TEXT else bytes}:
        return [np.array(value, object) for value in values]
    arrays = [_conform_item(name, value, field) for value in values]
    return np.stack(arrays) if field.is_fixed else arrays


def _conform_video(name: str, video: EncodedVideo, field: Field) -> Values:
    for clip in video.clips:
        _check_shape(name, clip.stream.shape, field)
    is_alike = all(clip.stream.dtype == field.dtype for clip in video.clips)
    return video if is_alike else conform(name, [np.array(frame) for frame in video], field)


def _conform_item(name: str, value: Any, field: Field) -> Array:
    array = _cast(name, value, field)
    if not array.size and array.ndim != len(field.shape) and 0 in field.known_shape:
        array = array.reshape(field.known_shape)
    _check_shape(name, array.shape, field)
    if field.coder.holds_images or field.coder.holds_video:  # the field's own check cannot see sides that vary
        limits.check(f"The number of pixels in a frame of {name!r}", math.prod(array.shape[:2]), limits.IMAGE_PIXELS)
        if not array.size:
            raise MismatchError(f"{name!r} holds images, but found one of shape {array.shape}.", name)
    return array


def conform_all(given: Mapping[str, Any], fields: Mapping[str, Field], per_step: bool) -> dict[str, Values]:
    """Conforms what is `given` by name to those of the `fields` that are `per_step`, or to those that are not.

        conform_all({"code": [1, 2]}, {"code": Field("int8")}, per_step=True)

    It raises `DataError` if a field is missing or unknown, or if they differ in their number of steps.
    """
    expected = {name: field for name, field in fields.items() if field.per_step == per_step}
    _check_names(given, expected, "per-step" if per_step else "per-episode")
    values = {name: conform(name, given[name], field) for name, field in expected.items()}
    if len({len(value) for value in values.values()}) > 1:
        counts = some((f"{name!r} has {len(value)}" for name, value in values.items()), 12)
        raise DataError(f"The per-step fields differ in their number of steps: {counts}. Pad or cut them to agree.")
    return values


def _check_names(given: Collection[str], expected: Collection[str], kind: str) -> None:
    if missing := [name for name in expected if name not in given]:
        raise MismatchError(
            f"The episode lacks the {kind} field {some(map(repr, missing))}, which others have.", missing[0]
        )
    if extra := [name for name in given if name not in expected]:
        raise MismatchError(f"The episode has the {kind} field {some(map(repr, extra))}, which others lack.", extra[0])


def decoded(values: Values, field: Field) -> Iterator[Array]:
    """Each step's array, from the conformed `values` of a `field`: `np.stack(list(decoded(values, field)))`."""
    if isinstance(values, EncodedImages):
        return (imagefiles.decode(own, field.dtype, field.shape[2] or values.channels) for own in records_of(values))
    return iter(values)


def shapes_of(values: Values) -> list[tuple[int, ...]]:
    """Those that the steps of conformed `values` have, without decoding: `shapes_of(np.zeros((9, 7)))` is `[(7,)]`."""
    if isinstance(values, EncodedImages):
        shapes = [(header.height, header.width, values.channels) for header in values.headers]
        return list(dict.fromkeys(shapes))
    if isinstance(values, EncodedVideo):
        return list(dict.fromkeys(clip.stream.shape for clip in values.clips))
    return list(dict.fromkeys(np.shape(own) for own in (values[:1] if _is_plain_array(values) else values)))


def flat_bytes(values: Any) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _check_images(name: str, values: EncodedImages, field: Field) -> None:
    if not field.per_step and len(values) != 1:
        raise DataError(f"{name!r} holds one image per episode, but has {len(values)}.")
    if values.dtype != field.dtype:
        raise MismatchError(f"{name!r} holds {field.type_name}, but found {values.dtype} images.", name)
    # Fewer channels widen without loss, as in a grey file among colour ones.
    wanted = field.shape[-1] if field.shape else None
    channels = values.channels if field.dtype == np.float32 or not wanted else max(values.channels, wanted)
    for height, width in {(header.height, header.width) for header in values.headers}:
        _check_shape(name, (height, width, 1 if field.dtype == np.float32 else channels), field)


def _check_shape(name: str, shape: tuple[int, ...], field: Field) -> None:
    if field.fits(shape):
        return
    wider = None
    if len(shape) == len(field.shape):
        differing = {axis for axis, side in enumerate(field.shape) if side != shape[axis]}
        varying = _sides_of_frames(field, differing) or differing
        wider = Field(field.dtype, [None if axis in varying else side for axis, side in enumerate(field.shape)])
    raise MismatchError(f"{name!r} holds values of shape {field.shape}, but found one of shape {shape}.", name, wider)


def _sides_of_frames(field: Field, differing: set[int]) -> set[int] | None:
    """Where the height of images or latents differs, the width will next."""
    if len(field.shape) != 3 or not (field.is_image or is_float(field.dtype)):
        return None
    first, _, last = field.known_shape
    if not field.is_image and 0 not in differing and (2 in differing or first < last):
        return {1, 2}
    return {0, 1} if 2 not in differing else None


def _cast(name: str, value: Any, field: Field) -> Array:
    array = _as_array(name, value)
    found = _dtype(name, array) if array.size else field.dtype
    if found != field.dtype and {found, field.dtype} & {TEXT, BYTES}:
        raise MismatchError(f"{name!r} holds {field.type_name}, but found {Field(found).dtype_name}.", name)
    if not field.is_numeric:
        return array.astype(object)
    if array.dtype == field.dtype:
        return array
    # Python's floats have no width of their own, so rounding them loses nothing that the user stated.
    rounds = is_float(field.dtype) and found == np.float64 and not hasattr(value, "dtype")
    cast = exact_cast(array, field.dtype, rounds)
    if cast is None:
        wider = Field(found if is_float(field.dtype) and is_float(found) else _common(found, field.dtype), field.shape)
        raise MismatchError(f"{name!r} holds {field.dtype}, but found {found} values that do not fit it.", name, wider)
    return cast


def _common(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(*(np.float32 if dtype.kind == "V" else dtype for dtype in (first, second)))


def _is_plain_array(values: Any) -> bool:
    return hasattr(values, "dtype") and values.dtype.kind not in "OUST"


def _are_image_files(values: Sequence[Any] | Array) -> bool:
    return len(values) > 0 and all(isinstance(value, bytes) and imagefiles.sniff(value) for value in values)


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.asarray(value, object if isinstance(value, str | bytes) else None)
        # NumPy's own strings drop trailing NULs.
        return np.array(value, object) if array.dtype.kind in "UST" else array
    except (ValueError, OverflowError) as error:
        raise DataError(f"{name!r} holds a value that is no array: {error}") from error


def _dtype(name: str, array: Array) -> np.dtype[Any]:
    if array.dtype != object:
        try:
            return as_dtype(array.dtype)
        except UsageError:
            raise MismatchError(
                f"{name!r} has the dtype {array.dtype}, which cannot be stored.", name, advice="Cast it."
            ) from None
    for kind, dtype in ((str, TEXT), (bytes, BYTES)):
        if all(isinstance(item, kind) for item in array.flat):
            return dtype
    kinds = ", ".join(sorted({type(item).__name__ for item in array.flat}))
    raise MismatchError(
        f"{name!r} holds {kinds}, but values must be numbers, all text or all bytes.", name, advice="Convert them."
    )


def _image_files(name: str, files: Any, dtype: np.dtype[Any] | None = None) -> EncodedImages:
    try:
        return EncodedImages(files, dtype)
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error
