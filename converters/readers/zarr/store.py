"""The files of a Zarr store, in a folder or a zip."""

import contextlib
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

from converters.model.inputs import Input
from converters.readers import damage
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError

GROUP_FILES = (".zgroup", "zarr.json")
_OPEN_MEMBERS = 64
_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OverflowError, OSError)
_DAMAGED = "the zip is damaged or truncated ({reason}). Copy it again."


class ZarrStore(NamedTuple):
    sizes: Mapping[str, int]  # of all its files
    read: Callable[[str, int, int], bytes]  # from a start, at most so many bytes

    def document(self, key: str) -> dict[str, Any]:
        return jsonfile.parse_object(self.read(key, 0, limits.JSON_BYTES + 1), key) if key in self.sizes else {}


@contextlib.contextmanager
def opened(given: Input) -> Iterator[ZarrStore]:
    if given.is_folder:
        sizes = {key: stat.size for key, stat in given.companions.items()}
        yield ZarrStore(sizes, lambda key, start, size: (given.location / key).read(start, size))
        return
    with damage.watched(given) as source:
        if source.read(len(jsonfile.LFS_POINTER)) == jsonfile.LFS_POINTER:
            raise DataError(f"it {jsonfile.LFS_ADVICE}")
        with damage.as_damage(_ERRORS, _DAMAGED):
            archive = zipfile.ZipFile(source)
        with archive:
            yield _zipped(archive)


def _zipped(archive: zipfile.ZipFile) -> ZarrStore:
    """The store may lie in a folder of the archive."""
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/") and name[-1:] != "/"]
    groups = {name.removesuffix(file) for name in names for file in GROUP_FILES if f"/{name}".endswith(f"/{file}")}
    top = min(groups, key=len, default="")
    if any(not group.startswith(top) for group in groups):
        raise DataError("the zip holds several Zarr stores. Unpack it.")
    files = {name.removeprefix(top): archive.getinfo(name) for name in names if name.startswith(top)}
    unfinished: dict[str, IO[bytes]] = {}  # they stay open, since a seek in a zip reads all that it passes over

    def read(key: str, start: int, size: int) -> bytes:
        with damage.as_damage(_ERRORS, _DAMAGED):
            member = unfinished.pop(key, None) or archive.open(files[key])
            member.seek(start)
            data = member.read(size)
        if start + size < files[key].file_size:
            unfinished[key] = member
        if len(unfinished) > _OPEN_MEMBERS:
            del unfinished[next(iter(unfinished))]
        return data

    return ZarrStore({key: member.file_size for key, member in files.items()}, read)
