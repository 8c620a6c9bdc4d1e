"""Turns a table's columns into fields' values."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.model.episode import concatenated
from converters.readers.lerobot.info import Feature
from converters.readers.media import stills
from converters.readers.whole import arrow
from converters.readers.whole.folder import Folder
from converters.readers.wording import drop_flags
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.toolkit import EncodedImages


def values_of(name: str, column: Any, feature: Feature | None, folder: Folder) -> Any:
    if feature and feature.dtype == "image":
        return _images(name, [_file(name, cell, folder) for cell in column.to_pylist()])
    if holds_records(column.type):
        return np.array([json.dumps(cell, ensure_ascii=False, default=repr) for cell in column.to_pylist()], object)
    return arrow.to_numpy(name, column)


def holds_records(kind: Any) -> bool:
    return bool(arrow.import_arrow().types.is_struct(arrow.innermost(kind)))


def looked_up(name: str, numbers: Array, texts: Mapping[int, str]) -> Array:
    try:
        return np.array([texts[number] for number in numbers.tolist()], object)
    except KeyError as error:
        raise DataError(f"meta/ has no text for {name} {error}. Pass {drop_flags([name])} to do without.") from None


def _file(name: str, cell: Any, folder: Folder) -> bytes:
    data, path = (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, cell)
    if isinstance(data, bytes):
        return data
    if not isinstance(path, str):
        raise DataError(f"{name!r} lacks some of its images. Pass {drop_flags([name])} to convert the rest.")
    return folder.file(path).read(0, limits.VALUE_BYTES)


def _images(name: str, files: list[bytes]) -> Any:
    try:
        if files and stills.is_tiff(files[0]):
            return concatenated([stills.tiff(file)[0][None] for file in files])
        return EncodedImages(files)
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error
