"""`.npy` and `.npz` files, of plain arrays."""

import contextlib
import lzma
import math
import re
import shlex
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from converters.model.episode import PIECE_BYTES, Entry
from converters.model.inputs import FileKind, Members
from converters.model.options import Options
from converters.readers import damage
from converters.readers.base import Unit
from converters.readers.tables.reader import TableReader
from converters.readers.tables.table import Table, members
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError, some
from pipeline.base.types import Array

_FAILURES = (
    ValueError,
    TypeError,
    OverflowError,
    EOFError,
    OSError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)


def as_data_errors() -> contextlib.AbstractContextManager[None]:
    return damage.as_damage(_FAILURES, "it is damaged, or no NumPy file ({reason}). Copy or write it again.")


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype."""
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read(stream)


class _Stored:
    """An array in a stream. np.load would read it whole."""

    def __init__(self, stream: IO[bytes], size: int, name: str = "data") -> None:
        self._name, self._last = name, (range(0), np.zeros(0))
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._stream, self._start = stream, stream.tell()
        self._whole: Array | None = None
        self._needed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and (self._needed != size - self._start or min(self.shape, default=0) < 0):
            raise DataError(
                f"an array of shape {self.shape} needs {self._needed:,} bytes, but has {size - self._start:,}."
            )

    @property
    def is_zipped(self) -> bool:
        return isinstance(self._stream, zipfile.ZipExtFile)

    def read_through(self) -> None:
        with as_data_errors():
            while self._stream.read(PIECE_BYTES):
                pass

    def __getitem__(self, steps: Any) -> Any:
        if self.dtype.hasobject:
            raise DataError(
                f"{self._name!r} holds pickled objects, which are not loaded from among other arrays. "
                f"Pass --drop {shlex.quote(self._name)} to do without."
            )
        if self._fortran or steps == ():
            if self._whole is None:
                self._whole = self._read(0, self._needed).reshape(self.shape, order="F" if self._fortran else "C")
            return self._whole[steps]
        if isinstance(steps, tuple):
            return self._block(range(*steps[0].indices(self.shape[0])), range(*steps[1].indices(self.shape[1])))
        rows = range(self.shape[0])[steps]
        # Each field of a structured array asks for the same rows, and going back inflates a zip from its start.
        if not rows or rows != self._last[0]:
            row = self._needed // max(self.shape[0], 1)
            self._last = rows, self._read(rows.start * row, len(rows) * row).reshape(len(rows), *self.shape[1:])
        return self._last[1]

    def _block(self, rows: range, columns: range) -> Array:
        cell = math.prod(self.shape[2:]) * self.dtype.itemsize
        parts = [self._read((row * self.shape[1] + columns.start) * cell, len(columns) * cell) for row in rows]
        return np.array(parts, self.dtype).reshape(len(rows), len(columns), *self.shape[2:])

    def _read(self, offset: int, size: int) -> Array:
        limits.check("The size in bytes of an array that must be read whole", size, limits.RECORD_BYTES)
        with as_data_errors():
            self._stream.seek(self._start + offset)
            data = self._stream.read(size)
        if len(data) != size:
            raise DataError("it is truncated. Copy or write it again.")
        return np.frombuffer(data, self.dtype) if size else np.zeros(0, self.dtype)


def _has_magic(start: bytes) -> bool:
    return start.startswith((b"\x93NUMPY", b"PK\x03\x04"))


NUMPY = FileKind("numpy", _has_magic, r"\.np[yz]$", lookalikes=(".zip", ".xlsx", ".docx"))


class NumpyReader(TableReader):
    kinds = (NUMPY,)
    subject = "NumPy files"
    layout = "NumPy arrays"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self.look()
        words = Counter(
            file.location.name for file in self.files if re.fullmatch(r"(?i)[^0-9]+\.npy", file.location.name)
        )
        if len(words) > 1 and max(words.values()) > 1:
            raise UsageError(
                f"{some(words, 3)} repeat from folder to folder, like the fields of episodes, but a .npy file is "
                "a whole episode. Save each episode as one .npz, or pass a glob that picks one name."
            )

    def read(self, unit: Unit) -> Iterator[Entry]:
        # A zip checks a member's CRC when it has been read in order to its end. Trimming stops before that, interleaved
        # episodes jump about, and skipping would blame only the last episode in the member.
        options = self.options
        if options.axes != "none" and (
            options.align == "trim" or options.axes == "step,episode" or options.skips_errors
        ):
            self._check_crcs(unit.file)
        yield from super().read(unit)

    def _check_crcs(self, number: int) -> None:
        with self._open(number) as stored:
            for name, array in stored.items():
                if array.is_zipped and any(map(self.options.reads, members(name, array))):
                    array.read_through()

    @contextlib.contextmanager
    def _open(self, number: int) -> Iterator[dict[str, _Stored]]:
        """The file's arrays by their names."""
        file = self.files[number]
        with contextlib.ExitStack() as resources:
            stream = resources.enter_context(damage.watched(file.location))
            stored = {}
            with as_data_errors():
                is_zip = stream.read(2) == b"PK"
                stream.seek(0)
                if is_zip:
                    archive = resources.enter_context(zipfile.ZipFile(stream))
                    limits.check("The number of fields", len(archive.infolist()), limits.FIELDS)
                    for member in archive.infolist():
                        self.compressed |= member.compress_type != zipfile.ZIP_STORED
                        content = resources.enter_context(archive.open(member))
                        name = member.filename.removesuffix(".npy")
                        stored[name] = _Stored(content, member.file_size, name)
                else:
                    stored[""] = _Stored(stream, file.size)
            yield {name or self._lone_name(array): array for name, array in stored.items()}

    def _lone_name(self, array: _Stored) -> str:
        if array.dtype.names:
            return ""
        return "video" if array.dtype == np.uint8 and len(array.shape) > 2 else "data"

    def tables(self, unit: Unit) -> Generator[tuple[Table | Entry, int], None, None]:
        file = str(self.files[unit.file])
        with self._open(unit.file) as stored:
            found: dict[str, Any] = {}
            for name, array in stored.items():
                found |= members(name, array)
            yield Table(file, file, found), unit.size
