"""Minari's Arrow and Parquet files, in a folder per episode."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from converters.model.inputs import natural_key
from converters.readers import damage
from converters.readers.minari.storage import Column, is_transition
from converters.readers.whole import arrow
from converters.readers.whole.folder import Folder
from pipeline.base import limits
from pipeline.base.errors import DataError

Shapes = Mapping[str, tuple[int, ...]]
_Leaves = dict[str, tuple[Any, Any]]  # Arrow's field and values, by the name in the dataset


class TableStorage:
    """`shapes` are those of the spaces' boxes, which are stored flat."""

    def __init__(self, folder: Folder, suffix: str, shapes: Shapes) -> None:
        self._folder, self._suffix, self._shapes, self._pa = folder, suffix, shapes, arrow.import_arrow()
        self._resources = contextlib.ExitStack()  # the files of the last episode

    def close(self) -> None:
        self._resources.close()

    def numbers(self) -> list[int]:
        return sorted(int(name) for name in self._folder.root.children() if name.isascii() and name.isdigit())

    def attributes(self, number: int) -> dict[str, Any]:
        return dict(_flattened(self._folder.file(f"{number}/metadata.json").read_json(), ""))

    def columns(self, number: int, wanted: Callable[[str], bool]) -> dict[str, Column | None]:
        names = [name for name in (self._folder.root / str(number)).children() if name.endswith(f".{self._suffix}")]
        names = sorted((name for name in names if not name.startswith(".")), key=natural_key)
        paths = [f"{number}/{name}" for name in names or [f"part-0.{self._suffix}"]]
        self.close()
        rows = _Rows(paths[0], [self._part(path) for path in paths])
        return {
            name: self._column(name, field, rows) if wanted(name) else None for name, (field, _) in rows.held.items()
        }

    def _part(self, path: str) -> "_Part":
        location = self._folder.file(path)
        if self._suffix == "parquet":
            file = self._resources.enter_context(contextlib.closing(arrow.Parquet(location, path)))
            return _Part(file.rows, file.row_bytes, functools.partial(file.read, file.columns))
        # Minari writes an episode as one record batch, and Arrow reads no less than that.
        with damage.watched(location) as source, arrow.as_data_errors(path):
            table = self._pa.ipc.open_file(source, options=self._pa.ipc.IpcReadOptions(use_threads=False)).read_all()
            table.validate(full=True)
        row_bytes = table.nbytes // max(len(table), 1)
        limits.check(f"{path}: the size in bytes of a row", row_bytes, limits.VALUE_BYTES)
        return _Part(len(table), row_bytes, lambda start, stop: table[start:stop])

    def _column(self, name: str, field: Any, rows: "_Rows") -> Column:
        shape = self._shapes.get(name)
        if (stated := (field.metadata or {}).get(b"shape")) is not None:
            shape = tuple(int(side) for side in stated.split(b",") if side.strip().isdigit())
        length = max(rows.count - is_transition(name), 0)  # the last row is filler
        return Column(length, rows.bytes_per_column, functools.partial(_read, name, rows, shape))


class _Part(NamedTuple):
    rows: int
    row_bytes: int
    read: Callable[[int, int], Any]  # a table of the rows from one to before another


class _Rows:
    """An episode's files as one table. It keeps the last stretch, for which every column asks in turn."""

    def __init__(self, name: str, parts: list[_Part]) -> None:
        self._name, self._parts = name, parts
        self.count = sum(part.rows for part in parts)
        self._stretch, self.held = range(0), self._read(range(0))
        self.bytes_per_column = max(part.row_bytes for part in parts) // max(len(self.held), 1)

    def values(self, name: str, start: int, stop: int) -> Any:
        if start < self._stretch.start or stop > self._stretch.stop:
            self._stretch = range(start, min(stop + 1, self.count))  # observations go a row further than actions
            self.held = self._read(self._stretch)
        return self.held[name][1][start - self._stretch.start : stop - self._stretch.start]

    def _read(self, stretch: range) -> _Leaves:
        tables, first = [], 0
        for part in self._parts:
            start, stop = (min(max(row - first, 0), part.rows) for row in (stretch.start, stretch.stop))
            tables.append(part.read(start, stop))
            first += part.rows
        found: _Leaves = {}
        with arrow.as_data_errors(self._name):
            table = arrow.import_arrow().concat_tables(tables)
            for field, column in zip(table.schema, table.columns, strict=True):
                found |= _leaves(field.name, field, arrow.plain(column))
        return found


def _leaves(name: str, field: Any, values: Any) -> _Leaves:
    limits.check("The nesting of fields", name.count("/"), limits.NESTING)
    if not arrow.import_arrow().types.is_struct(field.type):
        return {name: (field, values)}
    found: _Leaves = {}
    for inner, own in zip(field.type, values.flatten(), strict=True):
        found |= _leaves(f"{name}/{inner.name}", inner, own)
    return found


def _read(name: str, rows: _Rows, shape: tuple[int, ...] | None, start: int, stop: int) -> Any:
    found = arrow.to_numpy(name, rows.values(name, start, stop))
    if shape is None or not isinstance(found, np.ndarray) or found.dtype.hasobject:
        return found
    if found.size != len(found) * math.prod(shape):
        raise DataError(f"{name!r} has {math.prod(found.shape[1:]):,} values per step, but its shape is {shape}.")
    return found.reshape(len(found), *shape)


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    limits.check("The nesting of attributes", prefix.count("/"), limits.NESTING)
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
