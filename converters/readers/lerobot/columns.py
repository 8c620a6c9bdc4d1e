"""Turns a table's columns into fields' values, and into an episode's id."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from converters.model.episode import concatenated
from converters.model.inputs import Input
from converters.model.refusals import BadInput, Fix
from converters.readers import arrow
from converters.readers.lerobot.info import Feature
from converters.readers.media import stills
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import AS_STORED, EncodedImages


def values_of(name: str, column: Any, feature: Feature, given: Input) -> Any:
    if feature.dtype == "image":
        return _images(name, [_file(name, cell, given) for cell in column.to_pylist()])
    if (feature.dtype == "string" and str(column.type) == "null") or _is_text(column):
        return np.array([cell or "" for cell in column.to_pylist()], object)
    if holds_records(column, feature):
        return np.array([as_json(cell) for cell in column.to_pylist()], object)
    return arrow.to_numpy(name, column)


def _is_text(column: Any) -> bool:
    return str(arrow.plain(column).type) in ("string", "large_string")


def holds_records(column: Any, feature: Feature) -> bool:
    """A column of language has no type until it has its first annotation."""
    return feature.dtype == "language" or arrow.import_arrow().types.is_struct(arrow.innermost(column.type))


def is_empty(column: Any, feature: Feature) -> bool:
    """Whether it has no value, and is of a type that has no way to say so."""
    is_text = feature.dtype == "string" or _is_text(column) or holds_records(column, feature)
    return column.null_count == len(column) and not is_text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)


def numbers_of(name: str, table: Any) -> Array:
    """A column with one number per row, be it bare or in a list."""
    values = arrow.to_numpy(name, table[name])
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or values.size != len(values):
        raise DataError(f"{name!r} must hold one number per row, but is {table[name].type}.")
    return values.reshape(-1)


def _file(name: str, cell: Any, given: Input) -> bytes:
    data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        return data
    if not isinstance(path, str):
        raise BadInput(f"{name!r} lacks some of its images.", fixes=[Fix("to convert the rest", drop=[name])])
    file = given.companion(path)
    return file.location.read(0, min(file.size, limits.VALUE_BYTES))


def _images(name: str, files: list[bytes]) -> Any:
    try:
        if files and stills.is_tiff(files[0]):
            return concatenated([stills.tiff(file)[0][None] for file in files])
        return EncodedImages(files, orientations=AS_STORED)
    except DataError as error:
        raise BadInput(f"{name!r}: {error}", fixes=[Fix("to convert the rest", drop=[name])]) from error


def digest(tables: Iterable[Any], length: int) -> int:
    """Of the values alone: not of the columns' order, the cuts between tables, or how Arrow lays them out.

    It decides splits, so it is frozen.
    """
    hashers: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)
    for table in tables:
        for name in table.column_names:
            for key, data in _canonical(name, table[name]):
                hashers[key].update(data)
    parts = sorted(f"{len(key)}:{key}:{hasher.hexdigest()}" for key, hasher in hashers.items())
    return xxhash.xxh3_64_intdigest(f"{length}|{'|'.join(parts)}".encode())


def _canonical(key: str, column: Any, depth: int = 0) -> Iterator[tuple[str, bytes]]:
    limits.check(f"The nesting of {key!r}", depth, limits.NESTING)
    column = arrow.plain(column)
    yield f"{key}?", column.is_null().to_numpy(zero_copy_only=False).tobytes()
    column = column.drop_null() if column.null_count else column
    if arrow.is_list(column.type):
        yield (
            f"{key}#",
            arrow.import_arrow("pyarrow.compute").list_value_length(column).to_numpy().astype("<i8").tobytes(),
        )
        yield from _canonical(f"{key}[]", column.flatten(), depth + 1)
    elif arrow.import_arrow().types.is_struct(column.type):
        for member, values in zip(column.type, column.flatten(), strict=True):
            yield from _canonical(f"{key}/{member.name}", values, depth + 1)
    elif (values := column.to_numpy(zero_copy_only=False)).dtype != object:
        yield key, values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    else:
        cells = (cell if isinstance(cell, bytes) else str(cell).encode() for cell in values)
        yield key, b"".join(b"%d:%b" % (len(cell), cell) for cell in cells)
