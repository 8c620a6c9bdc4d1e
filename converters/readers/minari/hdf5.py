"""Minari's `main_data.hdf5`, with a group per episode."""

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from converters.readers.minari.storage import Column
from converters.readers.whole.folder import Folder
from converters.readers.whole.reader import EXTRA
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError, import_extra
from pipeline.store.toolkit import sniff_image

FILE = "main_data.hdf5"
_VARIABLE_STEP = 1 << 16


@contextlib.contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, UsageError, ConnectionError, PermissionError, TimeoutError):
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise DataError(f"{FILE} is damaged or truncated ({error}).") from error


class Hdf5Storage:
    def __init__(self, folder: Folder) -> None:
        self._h5py = import_extra("h5py", EXTRA, "Reading Minari's HDF5")
        with contextlib.suppress(ImportError):
            import_extra("hdf5plugin", EXTRA, "HDF5's other filters")
        with contextlib.ExitStack() as resources, _as_data_errors():
            source = resources.enter_context(folder.file(FILE).open())
            self._file = resources.enter_context(self._h5py.File(source, "r"))
            self._resources = resources.pop_all()

    def close(self) -> None:
        self._resources.close()

    def numbers(self) -> list[int]:
        with _as_data_errors():
            return sorted(int(match[1]) for name in self._file if (match := re.fullmatch(r"episode_([0-9]+)", name)))

    def attributes(self, number: int) -> dict[str, Any]:
        with _as_data_errors():
            given = self._child(self._file, f"episode_{number}").attrs.items()
            return {name: np.asarray(value).tolist() for name, value in given}

    def columns(self, number: int, wanted: Callable[[str], bool]) -> dict[str, Column | None]:
        found: dict[str, Column | None] = {}
        with _as_data_errors():
            for name, dataset in self._datasets(self._child(self._file, f"episode_{number}"), ""):
                found[name] = _column(name, dataset) if wanted(name) else None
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


def _column(name: str, dataset: Any) -> Column:
    if dataset.is_virtual or dataset.external:
        raise DataError(f"{name!r} has its values in another file, which is not followed.")
    shape = dataset.shape or (0,)
    step_bytes = math.prod(shape[1:]) * (_VARIABLE_STEP if dataset.dtype.hasobject else dataset.dtype.itemsize)
    limits.check(f"The size in bytes of one value of {name!r}", step_bytes, limits.VALUE_BYTES)
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    limits.check(f"The size in bytes of a chunk of {name!r}", chunk_bytes, limits.VALUE_BYTES)
    if dataset.size and not dataset.id.get_storage_size():
        raise DataError(f"{name!r} was never written.")
    return Column(shape[0], step_bytes, functools.partial(_read, dataset))


def _read(dataset: Any, start: int, stop: int) -> Any:
    with _as_data_errors():
        values = dataset[start:stop]
        if values.dtype.kind in "OS" and all(isinstance(item, bytes) for item in values.flat):
            return np.array([item.decode() for item in values.flat], object).reshape(values.shape)
    # JPEGs are rows of bytes, and a plain matrix if they happen to be equally long.
    is_bytes = all(isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim == 1 for row in values)
    if len(values) and is_bytes and all(_is_jpeg(row.tobytes()) for row in values):
        return np.array([row.tobytes() for row in values], object)
    return values


def _is_jpeg(data: bytes) -> bool:
    return sniff_image(data) == "jpeg" and b"\xff\xda" in data
