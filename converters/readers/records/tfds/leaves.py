"""Decodes one leaf of a schema from the keys that TFDS stores it under."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.refusals import BadInput, Fix
from converters.readers.records import lists
from converters.readers.records.protos import Example, Flat
from converters.readers.records.tfds.schema import Leaf
from pipeline.base import limits
from pipeline.base.dtypes import TEXT, Shape
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import EncodedImages, Field

_VALUES, _ROWS = "/ragged_flat_values", "/ragged_row_lengths_"


def rows_key(stem: str, level: int) -> str:
    return f"{stem}{_ROWS}{level}"


def stored_strings(leaf: Leaf, example: Example) -> list[bytes]:
    return _strings(example.features.get(stored_keys(leaf)[0], []))


def _strings(flat: Flat) -> list[bytes]:
    return flat if isinstance(flat, list) else []


def _has_shape_key(leaf: Leaf) -> bool:
    return leaf.encoding in ("bytes", "zlib") and leaf.element.shape.count(None) > 1


def stored_keys(leaf: Leaf) -> list[str]:
    """The record's keys for a leaf; the first holds the values."""
    stems = [f"{leaf.key}/value", f"{leaf.key}/shape"] if _has_shape_key(leaf) else [leaf.key]
    if len(leaf.lengths) < 2:
        return stems
    rows = [rows_key(stem, level) for stem in stems for level in range(len(leaf.lengths) - 1)]
    return [*(stem + _VALUES for stem in stems), *rows]


def _get(example: Example, key: str) -> Flat:
    for candidate in (key, key.replace(_ROWS, f"/value{_ROWS}")):
        if candidate in example.features:
            return example.features[candidate]
    raise DataError(f"it lacks {key!r}, which the schema has.")


def tells_count(leaf: Leaf) -> bool:
    return leaf.encoding != "none" or bool(math.prod(leaf.element.known_shape))


def elements(name: str, leaf: Leaf, example: Example, count: int | None) -> Any:
    """All of a leaf's tensors or images, along a first axis. `count` is how many there must be, if that is known."""
    key, element = stored_keys(leaf)[0], leaf.element
    if leaf.optional and not len(example.features.get(key, [])) and not leaf.lengths:
        return _missing(element)
    flat = _get(example, key)
    if leaf.encoding == "none":
        return _plain_tensors(name, flat, element, count)
    strings = _strings(flat)
    if len(strings) != (len(flat) if count is None else count):
        raise DataError(f"{name!r} should hold one byte string per value, but has {len(flat):,} other values.")
    if leaf.encoding == "image":
        return lists.image_files(name, strings, element.dtype, element.shape[2])
    return _encoded_tensors(name, leaf, strings, _tensor_types(name, leaf, example, len(flat)))


def _plain_tensors(name: str, flat: Flat, element: Field, count: int | None) -> Any:
    if element.is_numeric and _strings(flat):
        raise DataError(f"{name!r} holds byte strings, but the schema says plain {element.dtype_name}.")
    if count is None:
        count = len(flat) // max(math.prod(element.known_shape), 1)
    return lists.many(name, flat, element, count)


def _tensor_types(name: str, leaf: Leaf, example: Example, count: int) -> list[Field]:
    """Each tensor's own type. TFDS stores the shapes of those with several unknown sides."""
    if not _has_shape_key(leaf):
        return [leaf.element] * count
    stored = _get(example, stored_keys(leaf)[1])
    shapes = lists.many(f"{name}/shape", stored, Field("int64", (len(leaf.element.shape),)), count)
    if (shapes < 0).any():
        raise DataError(f"{name!r} has a negative dimension.")
    return [replace(leaf.element, shape=shape) for shape in shapes.tolist()]


def _encoded_tensors(name: str, leaf: Leaf, strings: list[bytes], types: list[Field]) -> Any:
    values = []
    for data, field in zip(strings, types, strict=True):
        raw = _inflate(name, data, field) if leaf.encoding == "zlib" else data
        values.append(lists.one(name, [raw], field))
    return np.stack(values) if leaf.element.is_fixed and values else values


def ragged(name: str, leaf: Leaf, example: Example, fields: Mapping[str, Field]) -> dict[str, Any]:
    """A leaf inside several sequences: its values, and those of its row lengths that are among the `fields`."""
    field = fields[name]
    counts = _row_lengths(name, leaf, example)
    values = elements(name, leaf, example, None if tells_count(leaf) else int(counts[-1].sum()))
    if any(level.sum() != len(below) for level, below in zip(counts, [*counts[1:], values], strict=True)):
        raise DataError(f"the row lengths of {name!r} do not add up to its values.")
    # Follow each step's edges down through the levels.
    edges = np.arange(len(counts[0]) + 1) if field.per_step else np.array([0, len(counts[0])])
    result: dict[str, list[Any]] = {}
    for level, rows in enumerate(counts):
        if rows_key(name, level) in fields:
            result[rows_key(name, level)] = np.split(rows.astype(np.int64), edges[1:])[:-1]
        edges = np.append(0, rows.cumsum()).astype(np.int64)[edges]
    inner = field.shape[: len(field.shape) - len(leaf.element.shape)]
    spans = itertools.pairwise(edges.tolist())
    result[name] = [_folded(as_one(name, values[begin:end], leaf), inner) for begin, end in spans]
    return result if field.per_step else {key: value[0] for key, value in result.items()}


def _row_lengths(name: str, leaf: Leaf, example: Example) -> list[Array]:
    counts = [np.asarray(_get(example, rows_key(leaf.key, level))) for level in range(len(leaf.lengths) - 1)]
    if any(len(level) and (level.dtype != np.int64 or level.min() < 0 or level.max() >> 31) for level in counts):
        raise DataError(f"the row lengths of {name!r} are no counts.")
    return counts


def _folded(value: Any, inner: Shape) -> Any:
    """Gives a run of elements the axes of the fixed sequences that they lie in."""
    fixed = inner[1:]
    block = math.prod(side or 1 for side in fixed)
    if not fixed or len(value) % block:
        return value
    return value.reshape(len(value) // block, *fixed, *value.shape[1:])


def outer_length(name: str, leaf: Leaf, example: Example) -> int | None:
    with contextlib.suppress(DataError):  # reported with its record when that is read
        if len(leaf.lengths) > 1:
            return len(_get(example, rows_key(leaf.key, 0)))
        found = elements(name, leaf, example, None if leaf.lengths else 1)
        return len(found if leaf.lengths else found[0])
    return None


def _missing(element: Field) -> Any:
    """What TFDS's own reader gives for an optional feature that was left out."""
    if not element.is_numeric:
        return np.full((1, *element.known_shape), "" if element.dtype == TEXT else b"", object)
    if element.dtype.kind not in "iuf":
        return np.zeros((1, *element.known_shape), element.dtype)
    info: Any = np.finfo if element.dtype.kind == "f" else np.iinfo
    return np.full((1, *element.known_shape), info(element.dtype).min, element.dtype)


def as_one(name: str, values: Any, leaf: Leaf) -> Any:
    """A sequence of tensors or images as one array."""
    if not len(values):
        return np.zeros((0, *leaf.element.known_shape), leaf.element.dtype if leaf.element.is_numeric else object)
    if isinstance(values, EncodedImages):
        size = sum(header.height * header.width for header in values.headers) * values.channels
        limits.check(f"The decoded size in bytes of {name!r}", size * values.dtype.itemsize, limits.VALUE_BYTES)
    try:
        return np.asarray(values)
    except DataError:
        raise
    except ValueError:
        fixes = [Fix("to keep the files as they are", fields={name: "bytes"})]
        raise BadInput(f"{name!r} is a nested sequence of unlike shapes.", fixes=fixes) from None


def _inflate(name: str, data: bytes, field: Field) -> bytes:
    limit = field.nbytes if field.is_fixed else limits.VALUE_BYTES
    try:
        if not field.is_fixed and len(data) > limit >> 11:  # zlib expands at most 1,032-fold
            stream, total = zlib.decompressobj(), 0
            while block := stream.decompress(stream.unconsumed_tail if total else data, 1 << 24):
                limits.check(f"The decompressed size in bytes of {name!r}", total := total + len(block), limit)
        stream = zlib.decompressobj()
        result = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise DataError(f"{name!r} holds a damaged zlib stream ({error}).") from error
    if not stream.eof:
        raise DataError(f"{name!r} holds a zlib stream that is cut short, or expands past the {limit:,} bytes allowed.")
    return result
