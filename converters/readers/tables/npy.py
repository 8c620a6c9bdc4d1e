"""`.npy` and `.npz` files, an episode each. Pickled objects in them are refused."""

import contextlib
import lzma
import math
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from converters.model.episode import Entry
from converters.model.inputs import FileKind, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.tables import arrays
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


@contextlib.contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _FAILURES as error:
        raise DataError(f"it is damaged, or no NumPy file ({error}). Copy or write it again.") from error


class _Stored:
    """An array in a stream. np.load would read it whole."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = read_header(stream)
        self._stream, self._start = stream, stream.tell()
        self._whole: Array | None = None
        self._needed = math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and (self._needed != size - self._start or min(self.shape, default=0) < 0):
            raise DataError(
                f"an array of shape {self.shape} needs {self._needed:,} bytes, but has {size - self._start:,}."
            )

    def __getitem__(self, steps: Any) -> Any:
        if self.dtype.hasobject:
            raise DataError("it holds pickled objects, which are not loaded. Save plain arrays, or use --drop.")
        if self._fortran or steps == ():
            if self._whole is None:
                self._whole = self._read(0, self._needed).reshape(self.shape, order="F" if self._fortran else "C")
            return self._whole[steps]
        begin, end, _ = steps.indices(self.shape[0])
        step = self._needed // max(self.shape[0], 1)
        return self._read(begin * step, (end - begin) * step).reshape(end - begin, *self.shape[1:])

    def _read(self, offset: int, size: int) -> Array:
        limits.check("The size in bytes of an array that must be read whole", size, limits.RECORD_BYTES)
        with _as_data_errors():
            self._stream.seek(self._start + offset)
            data = self._stream.read(size)
        if len(data) != size:
            raise DataError("it is truncated. Copy or write it again.")
        return np.frombuffer(data, self.dtype) if size else np.zeros(0, self.dtype)


class _Member:
    """One field of a structured array."""

    def __init__(self, stored: _Stored, name: str) -> None:
        self._stored, self._name = stored, name
        self.shape, self.dtype = (*stored.shape, *stored.dtype[name].shape), stored.dtype[name].base

    def __getitem__(self, steps: Any) -> Any:
        return self._stored[steps][self._name]


def _has_magic(start: bytes) -> bool:
    return start.startswith((b"\x93NUMPY", b"PK\x03\x04"))


NUMPY = FileKind("numpy", _has_magic, r"\.np[yz]$", lookalikes=(".zip", ".xlsx", ".docx"))


class NumpyReader(Reader):
    kinds = (NUMPY,)
    subject = "NumPy files"
    accepts = arrays.OPTIONS
    layout = "NumPy arrays"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)

        def names(number: int) -> list[str]:
            with self._open(number) as found:
                if "video" in found and len(found["video"].shape) > 4:
                    self.notes.append(
                        f"'video' has the shape {found['video'].shape}; its first axis is taken for time."
                    )
                return list(found)

        self.bind_from_first(names)
        words = Counter(
            file.location.name for file in self.files if re.fullmatch(r"(?i)[^0-9]+\.npy", file.location.name)
        )
        if len(words) > 1 and max(words.values()) > 1:
            raise UsageError(
                f"{some(words, 3)} repeat from folder to folder, like the fields of episodes, but a .npy file is "
                "a whole episode. Save each episode as one .npz, or pass a glob that picks one name."
            )

    @contextlib.contextmanager
    def _open(self, number: int) -> Iterator[dict[str, Any]]:
        file = self.files[number]
        with contextlib.ExitStack() as resources:
            stream = resources.enter_context(file.location.open())
            stored = {}
            with _as_data_errors():
                is_zip = stream.read(2) == b"PK"
                stream.seek(0)
                if is_zip:
                    archive = resources.enter_context(zipfile.ZipFile(stream))
                    limits.check("The number of fields", len(archive.infolist()), limits.FIELDS)
                    for member in archive.infolist():
                        self.compressed |= member.compress_type != zipfile.ZIP_STORED
                        content = resources.enter_context(archive.open(member))
                        stored[member.filename.removesuffix(".npy")] = _Stored(content, member.file_size)
                else:
                    stored[""] = _Stored(stream, file.size)
            found: dict[str, Any] = {}
            for name, array in stored.items():
                for part in array.dtype.names or ():
                    found[f"{name}/{part}".removeprefix("/")] = _Member(array, part)
                if not array.dtype.names:
                    found[name or ("video" if array.dtype == np.uint8 and len(array.shape) > 2 else "data")] = array
            yield found

    def read(self, unit: Unit) -> Iterator[Entry]:
        with self._open(unit.file) as found:
            yield from arrays.counted(
                self, unit.size, arrays.entries(str(self.files[unit.file]), found, {}, self.options)
            )
