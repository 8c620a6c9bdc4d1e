"""Reads Parquet a stretch of rows at a time, and turns Arrow's columns into NumPy's."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES
from converters.model.inputs import Input
from converters.model.refusals import BadInput, Fix
from converters.readers import damage
from converters.readers.metadata import EXTRA
from pipeline.base import limits
from pipeline.base.errors import DataError, import_extra

_MOST_ROWS = 8192
_VALUE_BYTES = {"BOOLEAN": 1, "INT64": 8, "INT96": 12, "DOUBLE": 8}  # others take 4, as a string's offset does


def import_arrow(module: str = "pyarrow") -> Any:
    return import_extra(module, EXTRA, "Reading Parquet and Arrow")


@contextlib.contextmanager
def as_data_errors(name: str) -> Iterator[None]:
    errors = (import_arrow().ArrowException, OSError, UnicodeError)
    with damage.as_damage(errors, f"{name} is damaged, or was never finished ({{reason}})."):
        try:
            yield
        except MemoryError:
            raise DataError(f"a value in {name} does not fit in memory.") from None


class Parquet:
    """Goes on from where it is, so that a row group with many episodes is read once."""

    def __init__(self, given: Input, name: str) -> None:
        self.name, parquet = name, import_arrow("pyarrow.parquet")
        with contextlib.ExitStack() as resources:
            source = resources.enter_context(damage.watched(given))
            with as_data_errors(name):
                self._file = parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
                self.schema = self._file.schema_arrow
                self.columns: list[str] = self.schema.names
                groups = [self._file.metadata.row_group(number) for number in range(self._file.num_row_groups)]
                self._starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
                stored = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
                limits.check(f"{name}: the size in bytes of a row", stored, limits.VALUE_BYTES)
                self.row_bytes: int = max(stored, self._first_row_bytes(), 1)
            if len(set(self.columns)) < len(self.columns):
                raise DataError(f"{name} has two columns of one name.")
            self.close = resources.pop_all().close
        self.rows: int = self._starts[-1]
        self._cursors: dict[tuple[str, ...], tuple[int, Any, Iterator[Any]]] = {}

    def _first_row_bytes(self) -> int:
        """What repeats, such as a black image, takes next to no room in the file."""
        if not self._starts[-1] > 0:
            return 0
        group = self._group_of(0)
        widest, first = self._widest(group, self.columns), self._file.iter_batches(1, [group], use_threads=False)
        return max([widest, *(int(row.get_total_buffer_size()) for row in itertools.islice(first, 1))])

    def _group_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, side="right")) - 1

    def _widest(self, group: int, columns: Sequence[str]) -> int:
        """The decoded size of a row of the widest column, by the footer: a billion zeros take a few bytes."""
        reader, about = self._file.reader, self._file.metadata.row_group(group)
        leaves = [leaf for leaf, path in enumerate(reader.column_paths) if path[0] in columns]
        # `column` aborts the process where a footer is damaged. Reading no rows parses the same, and raises.
        next(reader.iter_batches(0, [group], leaves, use_threads=False), None)
        sizes = (chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 4) for chunk in map(about.column, leaves))
        widest: int = max(sizes, default=0) // max(about.num_rows, 1)
        limits.check(f"{self.name}: the size in bytes of one step of a column", widest, limits.VALUE_BYTES)
        return widest

    def batches(self, columns: Sequence[str], first_group: int = 0) -> Iterator[Any]:
        with as_data_errors(self.name):
            for group in range(first_group, len(self._starts) - 1):
                at_once = max(1, min(PIECE_BYTES // max(self.row_bytes, self._widest(group, columns)), _MOST_ROWS))
                # A name also picks the columns that go on from it with a dot.
                for batch in self._file.iter_batches(at_once, [group], list(columns), use_threads=False):
                    batch.validate(full=True)
                    yield batch.select(list(columns))

    def read(self, columns: Sequence[str], start: int, stop: int) -> Any:
        """A table of these rows. They are held until later ones are read, so reading them again costs nothing."""
        pa, key, group = import_arrow(), tuple(columns), self._group_of(start)
        at, held, rest = self._cursors.pop(key, (start + 1, None, iter(())))
        with as_data_errors(self.name):
            if at > start or at + len(held) < self._starts[group]:
                held = pa.Table.from_batches([], pa.schema(map(self.schema.field, columns)))
                at, rest = self._starts[group], self.batches(columns, group)
            while at + len(held) < stop:
                if (batch := next(rest, None)) is None:
                    raise DataError(f"{self.name} is damaged: it ends after {at + len(held):,} of {self.rows:,} rows.")
                passed = min(start - at, len(held))
                at, held = at + passed, pa.Table.from_batches([*held.slice(passed).to_batches(), batch])
        self._cursors[key] = at, held, rest
        return held.slice(start - at, max(stop - start, 0))

    def records(self, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        limits.check(f"{self.name}: the size in bytes", self.rows * self.row_bytes, limits.RECORD_BYTES)
        for batch in self.batches(columns):
            yield from batch.to_pylist()


def plain(column: Any) -> Any:
    """One array, without the wrapping of an extension type or a dictionary."""
    pa = import_arrow()
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def is_list(kind: Any) -> bool:
    types = import_arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def innermost(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    return innermost(kind.value_type) if is_list(kind) else kind


def to_numpy(name: str, column: Any, depth: int = 0) -> Any:
    """An array with a row per step, or a list of arrays if their lengths differ."""
    limits.check(f"The nesting of {name!r}", depth, limits.NESTING)
    column = plain(column)
    if column.null_count:
        raise BadInput(f"{name!r} lacks some of its values.", fixes=[Fix("to convert the rest", drop=[name])])
    if not is_list(column.type):
        return column.to_numpy(zero_copy_only=False)
    items = to_numpy(name, column.flatten(), depth + 1)
    lengths = import_arrow("pyarrow.compute").list_value_length(column).to_numpy()
    if isinstance(items, np.ndarray) and (lengths == lengths[:1]).all():
        return items.reshape(len(lengths), int(lengths.max(initial=0)), *items.shape[1:])
    return [items[end - length : end] for length, end in zip(lengths, lengths.cumsum(), strict=True)]
