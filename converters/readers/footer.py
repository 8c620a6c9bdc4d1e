"""Counts a Parquet file's values from its footer, before PyArrow decodes them: a billion zeros take a few bytes.

PyArrow has these counts too, but aborts the process when it is asked for damaged ones.
"""

import io
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO

from pipeline.base import limits
from pipeline.base.errors import DataError

_READ_BYTES = 1 << 18  # a footer grows with the row groups, and the first ones are enough
_GROUPS = 64
# Thrift's compact protocol, and the numbers of Parquet's fields in it.
_TRUE, _FALSE, _BYTE, _DOUBLE, _BINARY, _LIST, _SET, _STRUCT = 1, 2, 3, 7, 8, 9, 10, 12
_INTEGERS = (4, 5, 6)
_ROW_GROUPS, _COLUMNS, _ROWS, _COLUMN_METADATA, _TYPE, _VALUES = 4, 1, 3, 3, 1, 5
_VALUE_BYTES = {0: 1, 1: 4, 2: 8, 3: 12, 4: 4, 5: 8}  # by type; a string takes at least its offset of 4


def most_step_bytes(source: BinaryIO) -> int:
    """The decoded size of one row of the widest column, in the first row groups."""
    end = source.seek(-8, io.SEEK_END)
    size = int.from_bytes(source.read(4), "little")
    source.seek(max(end - size, 0))
    footer, most = _Thrift(source.read(min(size, _READ_BYTES))), 0
    try:
        for group in itertools.islice(footer.row_groups(), _GROUPS):
            for column in group[_COLUMNS]:
                about = column[_COLUMN_METADATA]
                most = max(most, about[_VALUES] * _VALUE_BYTES.get(about[_TYPE], 4) // max(group[_ROWS], 1))
    except (LookupError, TypeError, DataError):  # the end of what was read, or damage that PyArrow names
        pass
    return most


class _Thrift:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def row_groups(self) -> Iterator[Any]:
        for number, kind in self._fields():
            if number == _ROW_GROUPS:
                yield from self._items(depth=0)
                return
            self._value(kind, depth=0)

    def _byte(self) -> int:
        self._at += 1
        return self._data[self._at - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self._byte()) & 127) << shift
            if byte < 128:
                break
        return value

    def _fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._unsigned() >> 1
            yield number, head & 15

    def _items(self, depth: int) -> Iterator[Any]:
        count, kind = divmod(self._byte(), 16)
        for _ in range(min(self._unsigned() if count == 15 else count, len(self._data))):
            yield self._value(_BYTE if kind in (_TRUE, _FALSE) else kind, depth + 1)

    def _value(self, kind: int, depth: int) -> Any:
        """Only counts, lists and structures are of use here. Others are passed over."""
        limits.check("The nesting of a footer", depth, limits.NESTING)
        if kind in _INTEGERS:
            return self._unsigned() >> 1
        if kind in (_LIST, _SET):
            return list(self._items(depth))
        if kind == _STRUCT:
            return {number: self._value(own, depth + 1) for number, own in self._fields()}
        size = self._unsigned() if kind == _BINARY else {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[kind]
        self._at += size
        return None
