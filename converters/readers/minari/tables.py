"""Minari's Arrow and Parquet files, in a folder per episode."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from converters.model.inputs import natural_key
from converters.readers import damage
from converters.readers.minari.storage import Column, is_transition
from converters.readers.whole import arrow
from converters.readers.whole.folder import Folder
from pipeline.base import limits
from pipeline.base.errors import DataError

Shapes = Mapping[str, tuple[int, ...]]


class TableStorage:
    """`shapes` are those of the spaces' boxes, which are stored flat."""

    def __init__(self, folder: Folder, suffix: str, shapes: Shapes) -> None:
        self._folder, self._suffix, self._shapes, self._pa = folder, suffix, shapes, arrow.import_arrow()

    def close(self) -> None:
        """No file stays open."""

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.root.children() if name.isascii() and name.isdigit())

    def attributes(self, number: int) -> dict[str, Any]:
        return dict(_flattened(self._folder.file(f"{number}/metadata.json").read_json(), ""))

    def columns(self, number: int, wanted: Callable[[str], bool]) -> dict[str, Column | None]:
        names = [name for name in (self._folder.root / str(number)).children() if name.endswith(f".{self._suffix}")]
        names = sorted((name for name in names if not name.startswith(".")), key=natural_key)
        paths = [f"{number}/{name}" for name in names or [f"part-0.{self._suffix}"]]
        found: dict[str, Column | None] = {}
        tables = list(map(self._table, paths))
        with arrow.as_data_errors(paths[0]):
            table = self._pa.concat_tables(tables)
            for field, column in zip(table.schema, table.columns, strict=True):
                for name, leaf, values in self._leaves(field.name, field, arrow.plain(column)):
                    found[name] = self._column(name, leaf, values) if wanted(name) else None
        return found

    def _table(self, path: str) -> Any:
        location = self._folder.file(path)
        if self._suffix == "parquet":
            with contextlib.closing(arrow.Parquet(location, path)) as file:
                limits.check(f"{path}: the size in bytes", file.rows * file.row_bytes, limits.RECORD_BYTES)
                return file.read(file.columns, 0, file.rows)
        with damage.watched(location) as source, arrow.as_data_errors(path):
            table = self._pa.ipc.open_file(source, options=self._pa.ipc.IpcReadOptions(use_threads=False)).read_all()
            table.validate(full=True)
        return table

    def _leaves(self, name: str, field: Any, values: Any) -> Iterator[tuple[str, Any, Any]]:
        limits.check("The nesting of fields", name.count("/"), limits.NESTING)
        if not self._pa.types.is_struct(field.type):
            yield name, field, values
            return
        for inner, own in zip(field.type, values.flatten(), strict=True):
            yield from self._leaves(f"{name}/{inner.name}", inner, own)

    def _column(self, name: str, field: Any, values: Any) -> Column:
        shape = self._shapes.get(name)
        if (stated := (field.metadata or {}).get(b"shape")) is not None:
            shape = tuple(int(side) for side in stated.split(b",") if side.strip().isdigit())
        length = max(len(values) - is_transition(name), 0)  # the last row is filler
        return Column(length, values.nbytes // max(len(values), 1), functools.partial(_read, name, values, shape))


def _read(name: str, values: Any, shape: tuple[int, ...] | None, start: int, stop: int) -> Any:
    found = arrow.to_numpy(name, values[start:stop])
    if shape is None or not isinstance(found, np.ndarray) or found.dtype.hasobject:
        return found
    if found.size != len(found) * math.prod(shape):
        raise DataError(f"{name!r} has {math.prod(found.shape[1:]):,} values per step, but its shape is {shape}.")
    return found.reshape(len(found), *shape)


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    limits.check("The nesting of attributes", prefix.count("/"), limits.NESTING)
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
