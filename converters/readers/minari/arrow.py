"""Minari's Arrow and Parquet files, in a folder per episode."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from converters.model.inputs import Input, natural_key
from converters.readers import arrow, damage
from converters.readers.metadata import count
from converters.readers.minari.storage import StoredColumn, is_transition
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError

SPACES = {"observations": "observation_space", "actions": "action_space"}
_Leaves = dict[str, tuple[Any, Any]]  # Arrow's field and values, by the name in the dataset


class ArrowStorage:
    """`files` holds those of the last episode open."""

    def __init__(self, given: Input, metadata: Mapping[str, Any], files: contextlib.ExitStack) -> None:
        self._given, self._suffix, self._files = given, f".{metadata['data_format']}", files
        spaces = {name: jsonfile.parse_object(metadata[key], key) for name, key in SPACES.items() if metadata.get(key)}
        self._shapes = dict(pair for name, space in spaces.items() for pair in _shapes(name, space))
        self._paths: dict[int, list[str]] = {}
        for path in given.companions:
            folder, _, name = path.partition("/")
            if folder.isascii() and folder.isdigit():
                is_part = name.endswith(self._suffix) and not name.startswith(".")
                self._paths.setdefault(int(folder), []).extend([path] * is_part)

    def numbers(self) -> list[int]:
        return sorted(self._paths)

    def attributes(self, number: int) -> dict[str, Any]:
        return dict(_flattened(self._given.companion(f"{number}/metadata.json").location.read_json(), ""))

    def columns(self, number: int) -> dict[str, Callable[[], StoredColumn]]:
        paths = sorted(self._paths[number], key=natural_key) or [f"{number}/part-0{self._suffix}"]
        self._files.close()
        lengths, widths, readers = zip(*map(self._part, paths), strict=True)

        @functools.lru_cache(1)  # every column asks for the same rows in turn
        def rows(start: int, stop: int) -> _Leaves:
            tables = [
                read(*np.clip([start - first, stop - first], 0, length).tolist())
                for read, length, first in zip(readers, lengths, np.cumsum([0, *lengths]), strict=False)
            ]
            with arrow.as_data_errors(paths[0]):
                table = arrow.import_arrow().concat_tables(tables)
                pairs = zip(table.schema, table.columns, strict=True)
                return dict(leaf for field, column in pairs for leaf in _leaves(field.name, field, arrow.plain(column)))

        def column(name: str) -> StoredColumn:
            shape, length = self._shapes.get(name), max(sum(lengths) - is_transition(name), 0)  # less a row of filler
            if (stated := (empty[name][0].metadata or {}).get(b"shape")) is not None:
                shape = tuple(int(side) for side in stated.split(b",") if side.strip().isdigit())

            def read(start: int, stop: int) -> Any:
                return _reshaped(name, rows(start, stop)[name][1][: length - start], shape)

            return StoredColumn(length, max(widths) // len(empty), read)

        empty = rows(0, 0)
        return {name: functools.partial(column, name) for name in empty}

    def _part(self, path: str) -> tuple[int, int, Callable[[int, int], Any]]:
        """A file's rows, the bytes of one, and what gives a table of some."""
        given, ipc = self._given.companion(path), arrow.import_arrow().ipc
        if self._suffix == ".parquet":
            file = self._files.enter_context(contextlib.closing(arrow.Parquet(given, path)))
            return file.rows, file.row_bytes, functools.partial(file.read, file.columns)
        # Minari writes an episode as one record batch, and Arrow reads no less than that.
        with damage.watched(given) as source, arrow.as_data_errors(path):
            table = ipc.open_file(source, options=ipc.IpcReadOptions(use_threads=False)).read_all()
            table.validate(full=True)
        row_bytes = table.nbytes // max(len(table), 1)
        limits.check(f"{path}: the size in bytes of a row", row_bytes, limits.VALUE_BYTES)
        return len(table), row_bytes, lambda start, stop: table[start:stop]


def _leaves(name: str, field: Any, values: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    limits.check("The nesting of fields", name.count("/"), limits.NESTING)
    if not arrow.import_arrow().types.is_struct(field.type):
        yield name, (field, values)
        return
    for inner, own in zip(field.type, values.flatten(), strict=True):
        yield from _leaves(f"{name}/{inner.name}", inner, own)


def _reshaped(name: str, values: Any, shape: tuple[int, ...] | None) -> Any:
    found = arrow.to_numpy(name, values)
    if shape is None or not isinstance(found, np.ndarray) or found.dtype.hasobject:
        return found
    if found.size != len(found) * math.prod(shape):
        raise DataError(f"{name!r} has {math.prod(found.shape[1:]):,} values per step, but its shape is {shape}.")
    return found.reshape(len(found), *shape)


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    limits.check("The nesting of attributes", prefix.count("/"), limits.NESTING)
    for key, value in values.items():
        yield from _flattened(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]


def _shapes(name: str, space: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Those of a space's arrays, which are stored flat."""
    limits.check("The nesting of spaces", name.count("/"), limits.NESTING)
    inner = space.get("subspaces", ())
    for key, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _shapes(f"{name}/{key}", subspace)
    if space["type"] in ("Box", "MultiBinary"):
        sides = space["shape"] if space["type"] == "Box" else np.ravel(space["n"]).tolist()
        yield name, tuple(count(f"A dimension of {name!r}", side) for side in sides)
    elif space["type"] in ("Discrete", "MultiDiscrete"):
        yield name, np.shape(space["nvec"]) if space["type"] == "MultiDiscrete" else ()
