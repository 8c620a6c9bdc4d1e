"""Minari's `main_data.hdf5`, with a group per episode."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from converters.model.refusals import BadInput, Fix
from converters.model.text import as_text
from converters.readers.hdf5.arrays import Dataset, as_data_errors, import_h5py
from converters.readers.minari.storage import StoredColumn
from converters.readers.tables.table import step_bytes
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import sniff_image

FILE = "main_data.hdf5"


class Hdf5Storage:
    def __init__(self, source: BinaryIO, files: contextlib.ExitStack) -> None:
        self._h5py = import_h5py()
        with as_data_errors(FILE):
            self._file = files.enter_context(self._h5py.File(source, "r"))

    def numbers(self) -> list[int]:
        with as_data_errors(FILE):
            return sorted(int(match[1]) for name in self._file if (match := re.fullmatch(r"episode_([0-9]+)", name)))

    def attributes(self, number: int) -> dict[str, Any]:
        with as_data_errors(FILE):
            given = self._child(self._file, f"episode_{number}").attrs.items()
            return {name: np.asarray(value).tolist() for name, value in given}

    def columns(self, number: int) -> dict[str, Callable[[], StoredColumn]]:
        found = {}
        with as_data_errors(FILE):
            for name, dataset in self._datasets(self._child(self._file, f"episode_{number}"), ""):
                found[name] = functools.partial(_column, name, dataset)
                limits.check("The number of fields", len(found), limits.FIELDS)
        return dict(found)

    def _child(self, group: Any, name: str) -> Any:
        if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
            raise DataError(f"{name!r} in {FILE} is a link, which is not followed.")
        return group[name]

    def _datasets(self, group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        limits.check("The nesting of groups", prefix.count("/"), limits.NESTING)
        for key in group:
            name, item = prefix + re.sub(r"^_index_(?=[0-9]+$)", "", key), self._child(group, key)
            if isinstance(item, self._h5py.Group):
                yield from self._datasets(item, f"{name}/")
            else:
                yield name, item


def _column(name: str, dataset: Any) -> StoredColumn:
    with as_data_errors(FILE):
        if dataset.is_virtual or dataset.external:
            raise DataError(f"{name!r} has its values in another file, which is not followed.")
        array = Dataset(name, dataset, "")
        if array.unwritten():  # Minari writes every value
            raise DataError(f"all or part of {name!r} was never written.")
    limits.check(f"The size in bytes of one value of {name!r}", step_bytes(array), limits.VALUE_BYTES)
    return StoredColumn(array.shape[0] if array.shape else 0, step_bytes(array), functools.partial(_read, name, array))


def _read(name: str, array: Dataset, start: int, stop: int) -> Any:
    values = array[start:stop]
    if values.dtype.kind in "OS" and all(isinstance(item, bytes) for item in values.flat):
        if None in (texts := list(map(as_text, values.flat))):
            raise BadInput(f"{name!r} holds text that is not UTF-8.", fixes=[Fix("to leave that out", drop=[name])])
        return np.array(texts, object).reshape(values.shape)
    # JPEGs are rows of bytes, and a plain matrix if they happen to be equally long.
    is_bytes = all(isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim == 1 for row in values)
    if len(values) and is_bytes and all(_is_jpeg(row.tobytes()) for row in values):
        return np.array([row.tobytes() for row in values], object)
    return values


def _is_jpeg(data: bytes) -> bool:
    return sniff_image(data) == "jpeg" and b"\xff\xda" in data
