"""The files of a dataset that is a directory."""

import os
from collections.abc import Iterable, Iterator, Mapping

import xxhash

from converters.model.inputs import FileKind, InputFile
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.jsonfile import LFS_ADVICE, LFS_POINTER
from pipeline.files.local import Local
from pipeline.files.location import Location, Stat

Children = Mapping[str, Stat | None]
_LARGEST_STUB = 200


def listing(root: Location, folders: Iterable[str]) -> dict[str, Stat]:
    """The files in some of a directory's folders, by relative path. A broken link counts as absent."""
    seen: set[str] = set()

    def walk(path: str) -> Iterator[tuple[str, Stat]]:
        folder = root / path if path else root
        identity = os.path.realpath(folder.path) if isinstance(folder, Local) else folder.path
        if identity in seen:
            return
        limits.check(f"The nesting of folders in {root}", path.count("/"), limits.NESTING)
        seen.add(identity)
        for name, stat in sorted(folder.children().items()):
            inner = f"{path}/{name}" if path else name
            if stat and stat.is_dir:
                yield from () if name.startswith(".") else walk(inner)
            elif stat:
                yield inner, stat
        seen.remove(identity)

    return {path: stat for folder in folders for path, stat in walk(folder)}


def as_input(root: Location, files: Mapping[str, Stat], kind: FileKind, named: bool) -> InputFile:
    """Its stamp changes when any of the files does."""
    hasher = xxhash.xxh3_64()
    for path, stat in files.items():
        hasher.update(f"{path}\0{stat.size}\0{stat.stamp}\0".encode(errors="surrogatepass"))
    return InputFile(root, sum(stat.size for stat in files.values()), hasher.hexdigest(), kind, named)


def inside(path: str) -> str:
    """A path that metadata gave, if it stays inside the dataset."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or path.startswith("/") or ".." in parts or any(text in path for text in ("://", "::", "\0", "\\")):
        raise DataError(f"the path {path!r} leads outside the dataset, so it is not followed.")
    return "/".join(parts)


def why_unusable(file: Location, stat: Stat | None) -> str | None:
    """What an unfinished download leaves of a file."""
    if stat is None or stat.is_dir:
        return "is missing."
    if not stat.size:
        return "is empty."
    return LFS_ADVICE if stat.size <= _LARGEST_STUB and file.read(0, len(LFS_POINTER)) == LFS_POINTER else None


class Folder:
    """Hands out files, and remembers how they were."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self._used: dict[Location, Stat | None] = {}

    def file(self, path: str) -> Location:
        file = self.root / inside(path)
        stat = file.stat()
        if problem := why_unusable(file, stat):
            raise DataError(f"{path} {problem}")
        self._used.setdefault(file, stat)
        return file

    def has_changed(self) -> bool:
        """Whether a file is no longer as it was when it was first handed out."""
        return any(not _is_same(file, before, file.stat()) for file, before in self._used.items())


def _is_same(file: Location, before: Stat | None, now: Stat | None) -> bool:
    if isinstance(file, Local) or before is None or now is None:
        return before == now
    return before.size == now.size
