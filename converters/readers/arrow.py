"""Reads Parquet a stretch of rows at a time, and turns Arrow's columns into NumPy's."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES
from converters.model.inputs import Input
from converters.model.refusals import BadInput, Fix
from converters.readers import damage, footer
from converters.readers.metadata import EXTRA
from pipeline.base import limits
from pipeline.base.errors import DataError, import_extra

_MOST_ROWS = 8192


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
                widest = footer.most_step_bytes(source)
                limits.check(f"{name}: the size in bytes of one step of a column", widest, limits.VALUE_BYTES)
                self.row_bytes: int = max(stored, widest, self._first_row_bytes(), 1)
            if len(set(self.columns)) < len(self.columns):
                raise DataError(f"{name} has two columns of one name.")
            self.close = resources.pop_all().close
        self.rows: int = self._starts[-1]
        self._cursors: dict[tuple[str, ...], tuple[int, Any, Iterator[Any]]] = {}

    def _first_row_bytes(self) -> int:
        """What repeats, such as a black image, takes next to no room in the file."""
        first = next(self._file.iter_batches(1, use_threads=False), None)
        return 0 if first is None else int(first.get_total_buffer_size())

    def batches(self, columns: Sequence[str], first_group: int = 0) -> Iterator[Any]:
        at_once = max(1, min(PIECE_BYTES // self.row_bytes, _MOST_ROWS))
        with as_data_errors(self.name):
            for group in range(first_group, len(self._starts) - 1):
                # A name also picks the columns that go on from it with a dot.
                for batch in self._file.iter_batches(at_once, [group], list(columns), use_threads=False):
                    batch.validate(full=True)
                    yield batch.select(list(columns))

    def read(self, columns: Sequence[str], start: int, stop: int) -> Any:
        """A table of these rows."""
        pa, key = import_arrow(), tuple(columns)
        group = int(np.searchsorted(self._starts, start, side="right")) - 1
        at, batch, rest = self._cursors.pop(key, (-1, (), iter(())))
        if not self._starts[group] <= at <= start:
            at, batch, rest = self._starts[group], (), self.batches(columns, group)
        parts = []
        while start < stop:
            if start >= at + len(batch):
                at, batch = at + len(batch), next(rest, None)
                if batch is None:
                    raise DataError(f"{self.name} is damaged: it ends after {at:,} of {self.rows:,} rows.")
                continue
            parts.append(batch.slice(start - at, stop - start))
            start += len(parts[-1])
        self._cursors[key] = at, batch, rest
        with as_data_errors(self.name):
            return pa.Table.from_batches(parts) if parts else self.schema.empty_table().select(list(columns))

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
