"""Minari's `main_data.hdf5`, with a group per episode."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from converters.readers import damage
from converters.readers.minari.storage import Column
from converters.readers.tables.hdf5_arrays import Dataset, as_data_errors, import_h5py
from converters.readers.tables.table import step_bytes
from converters.readers.whole.folder import Folder
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import sniff_image

FILE = "main_data.hdf5"


class Hdf5Storage:
    def __init__(self, folder: Folder) -> None:
        self._h5py, self._root = import_h5py(), folder.root.path
        with contextlib.ExitStack() as resources:
            source = resources.enter_context(damage.watched(folder.file(FILE)))
            with as_data_errors(FILE):
                self._file = resources.enter_context(self._h5py.File(source, "r"))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def numbers(self) -> list[int]:
        with as_data_errors(FILE):
            return sorted(int(match[1]) for name in self._file if (match := re.fullmatch(r"episode_([0-9]+)", name)))

    def attributes(self, number: int) -> dict[str, Any]:
        with as_data_errors(FILE):
            given = self._child(self._file, f"episode_{number}").attrs.items()
            return {name: np.asarray(value).tolist() for name, value in given}

    def columns(self, number: int, wanted: Callable[[str], bool]) -> dict[str, Column | None]:
        found: dict[str, Column | None] = {}
        with as_data_errors(FILE):
            for name, dataset in self._datasets(self._child(self._file, f"episode_{number}"), ""):
                found[name] = _column(name, dataset, self._root) if wanted(name) else None
                limits.check("The number of fields", len(found), limits.FIELDS)
        return found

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


def _column(name: str, dataset: Any, root: str) -> Column:
    def refuse(doubt: str) -> None:
        raise DataError(f"{doubt}.")  # Minari writes every value

    if dataset.is_virtual or dataset.external:
        raise DataError(f"{name!r} has its values in another file, which is not followed.")
    array = Dataset(name, dataset, root, refuse)
    limits.check(f"The size in bytes of one value of {name!r}", step_bytes(array), limits.VALUE_BYTES)
    return Column(array.shape[0] if array.shape else 0, step_bytes(array), functools.partial(_read, array))


def _read(array: Dataset, start: int, stop: int) -> Any:
    values = array[start:stop]
    if values.dtype.kind in "OS" and all(isinstance(item, bytes) for item in values.flat):
        with as_data_errors(FILE):
            return np.array([item.decode() for item in values.flat], object).reshape(values.shape)
    # JPEGs are rows of bytes, and a plain matrix if they happen to be equally long.
    is_bytes = all(isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim == 1 for row in values)
    if len(values) and is_bytes and all(_is_jpeg(row.tobytes()) for row in values):
        return np.array([row.tobytes() for row in values], object)
    return values


def _is_jpeg(data: bytes) -> bool:
    return sniff_image(data) == "jpeg" and b"\xff\xda" in data
