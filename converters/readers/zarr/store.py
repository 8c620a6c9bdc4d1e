"""The keys of a Zarr store, in a folder or a zip."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Protocol

from converters.readers import damage
from converters.readers.whole.folder import listing
from pipeline.base.errors import DataError
from pipeline.base.jsonfile import LFS_ADVICE, LFS_POINTER
from pipeline.files.location import Location

GROUP_FILES = (".zgroup", "zarr.json")
_OPEN_MEMBERS = 64
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
    OSError,
)


class Store(Protocol):
    def names(self) -> list[str]: ...

    def size(self, key: str) -> int | None: ...

    def read(self, key: str, size: int, start: int = 0) -> bytes | None:
        """At most `size` bytes, or None if the key is absent."""


class _Directory:
    def __init__(self, root: Location) -> None:
        self._root = root

    def names(self) -> list[str]:
        return list(listing(self._root, [""]))

    def size(self, key: str) -> int | None:
        stat = (self._root / key).stat()
        return stat.size if stat and not stat.is_dir else None

    def read(self, key: str, size: int, start: int = 0) -> bytes | None:
        try:
            return (self._root / key).read(start, size)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None


class _Zip:
    """The store may lie in a folder of the archive."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._open: dict[str, IO[bytes]] = {}
        names = (name for name in archive.namelist() if not name.startswith("__MACOSX/"))
        groups = {name.removesuffix(file) for name in names for file in GROUP_FILES if f"/{name}".endswith(f"/{file}")}
        self.top = min(groups, key=len, default=None)
        if any(not group.startswith(self.top or "") for group in groups):
            raise DataError("the zip holds several Zarr stores. Unpack it.")

    def names(self) -> list[str]:
        top = self.top or ""
        return [
            name.removeprefix(top) for name in self._archive.namelist() if name.startswith(top) and name[-1:] != "/"
        ]

    def size(self, key: str) -> int | None:
        try:
            return self._archive.getinfo((self.top or "") + key).file_size
        except KeyError:
            return None

    def read(self, key: str, size: int, start: int = 0) -> bytes | None:
        """A member that is read in parts stays open, since a seek in a zip reads all that it passes over."""
        if (total := self.size(key)) is None:
            return None
        with _as_data_errors():
            member = self._open.pop(key, None) or self._archive.open((self.top or "") + key)
            member.seek(start)
            data = member.read(size)
        if start + size < total:
            self._open[key] = member
        if len(self._open) > _OPEN_MEMBERS:
            del self._open[next(iter(self._open))]
        return data


def _as_data_errors() -> contextlib.AbstractContextManager[None]:
    return damage.as_damage(_ZIP_ERRORS, "the zip is damaged or truncated ({reason}). Copy it again.")


@contextlib.contextmanager
def _zip(location: Location) -> Iterator[_Zip]:
    with damage.watched(location) as source:
        if source.read(len(LFS_POINTER)) == LFS_POINTER:
            raise DataError(f"it {LFS_ADVICE}")
        with _as_data_errors():
            archive = zipfile.ZipFile(source)
        with archive:
            yield _Zip(archive)


def opened(location: Location) -> contextlib.AbstractContextManager[Store]:
    stat = location.stat()
    return contextlib.nullcontext(_Directory(location)) if stat and stat.is_dir else _zip(location)


def is_zipped_store(file: Location) -> bool:
    with contextlib.suppress(DataError), _zip(file) as archive:
        return archive.top is not None
    return False
