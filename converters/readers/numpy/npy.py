"""One array in NumPy's format, read a piece at a time. np.load would read it whole."""

import ast
import contextlib
import functools
import lzma
import math
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from converters.model.episode import PIECE_BYTES
from converters.model.text import as_text
from converters.readers import damage, unpickle
from converters.readers.tables.table import BlockReader
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.types import Array

MAGIC = npy.MAGIC_PREFIX
_LONGEST_HEADER = 1 << 18
_READAHEAD = 1 << 16
_FAILURES = (ValueError, TypeError, LookupError, OverflowError, EOFError, OSError, SyntaxError, RuntimeError)
_OWN_FAILURES = (tokenize.TokenError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def as_data_errors() -> contextlib.AbstractContextManager[None]:
    wording = "it is damaged, or no NumPy file ({reason}). Copy or write it again."
    return damage.as_damage((*_FAILURES, *_OWN_FAILURES), wording)


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    with as_data_errors():
        if (version := npy.read_magic(stream)) != (3, 0):
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            return read(stream, max_header_size=_LONGEST_HEADER)
        # NumPy has no public reader for this one, whose names are in UTF-8.
        size = min(int.from_bytes(stream.read(4), "little"), _LONGEST_HEADER)
        header = ast.literal_eval(as_text(stream.read(size)) or "")
        return tuple(map(int, header["shape"])), bool(header["fortran_order"]), npy.descr_to_dtype(header["descr"])


class StoredArray:
    """If it `is_one_of_many` in an archive, it has a stream only while it is being read."""

    def __init__(self, opened: Callable[[], IO[bytes]], size: int, is_one_of_many: bool = False) -> None:
        self._opened = opened
        self._stream: IO[bytes] | None = None
        stream = self._at(0)
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._start, self._stream = stream.tell(), None if is_one_of_many else stream
        self._size, needed = size - self._start, math.prod(self.shape) * self.dtype.itemsize
        self._whole: Array | None = None
        if not self.dtype.hasobject and (needed != self._size or min(self.shape, default=0) < 0):
            raise DataError(f"an array of shape {self.shape} needs {needed:,} bytes, but has {self._size:,}.")
        length = (*self.shape, 1)[0]
        self._row_bytes = self._size // max(length, 1)
        rows = functools.partial(StoredArray._rows, weakref.proxy(self))  # a cycle would keep what is held for long
        self._ahead = BlockReader(rows, length, max(1, _READAHEAD // max(self._row_bytes, 1)))

    def _at(self, offset: int) -> IO[bytes]:
        with as_data_errors():
            self._stream = self._stream or self._opened()
            self._stream.seek(offset)
        return self._stream

    def read_through(self) -> None:
        stream = self._at(0)
        with as_data_errors():
            while stream.read(PIECE_BYTES):
                pass
        self._stream = None

    def objects(self) -> Any:
        return unpickle.load(self._bytes(0, self._size), objects=True)

    def __getitem__(self, steps: Any) -> Any:
        if self._fortran or steps == ():
            if self._whole is None:
                self._whole = self._read(0, self._size).reshape(self.shape, order="F" if self._fortran else "C")
            return self._whole[steps]
        if isinstance(steps, tuple):
            return self._block(range(*steps[0].indices(self.shape[0])), range(*steps[1].indices(self.shape[1])))
        return self._ahead[steps]

    def _rows(self, rows: slice) -> Array:
        count = rows.stop - rows.start
        return self._read(rows.start * self._row_bytes, count * self._row_bytes).reshape(count, *self.shape[1:])

    def _block(self, rows: range, columns: range) -> Array:
        cell = math.prod(self.shape[2:]) * self.dtype.itemsize
        parts = [self._read((row * self.shape[1] + columns.start) * cell, len(columns) * cell) for row in rows]
        return np.array(parts, self.dtype).reshape(len(rows), len(columns), *self.shape[2:])

    def _read(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._bytes(offset, size), self.dtype) if size else np.zeros(0, self.dtype)

    def _bytes(self, offset: int, size: int) -> bytes:
        limits.check("The size in bytes of an array that must be read whole", size, limits.RECORD_BYTES)
        stream = self._at(self._start + offset)
        with as_data_errors():
            data = stream.read(size)
        if len(data) != size:
            raise DataError("it is truncated. Copy or write it again.")
        if offset + size == self._size:
            self._stream = None
        return data
