"""Inputs, and the folders in which formats find them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO

import xxhash

from converters.model.sidecars import Sidecars
from converters.model.tar import Member, is_on_a_disk
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.base.jsonfile import LFS_ADVICE, LFS_POINTER
from pipeline.base.lazy import cached_property
from pipeline.files.local import Local
from pipeline.files.location import Location, Stat
from pipeline.store.toolkit import LinkSettings

SPLITS = ("train", "training", "val", "valid", "validation", "eval", "test", "testing")
SHARD = re.compile(r"(.*?)([0-9]{1,9})([-_]of[-_])([0-9]{1,9})(?![0-9])([^/]*)")  # as in train-00001-of-00003.gz
START_BYTES = 4096
_LARGEST_STUB = 200
_PAPERWORK = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation|checksums|(md5|sha\d+)sums?|_success|thumbs\.db|desktop\.ini)(\.[a-z]+)?"
    r"|.*_\$folder\$|.*\.(md|rst|html|pdf|py|pyc|sh|ipynb|md5|sha\d+|crc|checksums?|lock)"
)


@dataclass(frozen=True)
class Input:
    """A file or a folder, with the files that belong to it. Their sizes are known, so nobody need ask again.

    Args:
        size: With that of a folder's files.
        stamp: Changes when it does.
        named: Whether it was given by itself, and not found in a folder.
        companions: The files that belong to it, by their paths from `root`.
        is_weak: Whether it counts only if there are no inputs of another format, as a pickle or a preview does.
        part: The split that it stands for, if it holds several.
        links: For a linked dataset, where its files are.
        sidecars: Those of a video, or of a folder's photos. They lie in `root`.
    """

    location: Location
    size: int
    stamp: str
    named: bool
    is_folder: bool = False
    companions: Mapping[str, Stat] = field(default_factory=dict, compare=False, repr=False)
    is_weak: bool = False
    part: str = ""
    links: LinkSettings | None = field(default=None, compare=False, repr=False)
    sidecars: Sidecars = field(default=Sidecars(), compare=False, repr=False)

    def __str__(self) -> str:
        return self.location.path

    @property
    def root(self) -> Location:
        return self.location if self.is_folder else self.location.parent

    @property
    def is_in_tar(self) -> bool:
        return isinstance(self.location, Member)

    @property
    def beside(self) -> dict[str, Stat]:
        """The other files that go into its episodes, and that its own stamp does not cover."""
        return {**({} if self.is_folder else self.companions), **{own.name: own.stat for own in self.sidecars}}

    @property
    def files(self) -> list["Input"]:
        """Itself, unless it is a folder, and its companions."""
        others = list(map(self.companion_at, self.companions))
        return others if self.is_folder else [self, *others]

    def companion_at(self, path: str) -> "Input":
        return Input(self.root / path, self.companions[path].size, self.companions[path].stamp, named=False)

    def companion(self, path: str) -> "Input":
        """One of its files, by a path that metadata may have given. Raises for what an unfinished download leaves."""
        stat = self.companions.get(inside(path))
        if not stat or not stat.size:
            raise DataError(f"{path} is {'empty' if stat else 'missing'}.")
        file = self.root / inside(path)
        if stat.size <= _LARGEST_STUB and file.read(0, len(LFS_POINTER)) == LFS_POINTER:
            raise DataError(f"{path} {LFS_ADVICE}")
        return Input(file, stat.size, stat.stamp, named=False)

    def open(self) -> BinaryIO:
        return self.location.open(self.size)

    def has_changed(self) -> bool:
        """A file on a disk may still be being written. An object in a bucket appears whole, and is not asked again."""
        if not is_on_a_disk(self.location):
            return False
        if isinstance(self.location, Member):
            return self.location.tar.file.stat() != self.location.tar.stat
        own = {} if self.is_folder else {self.location.name: Stat(False, self.size, self.stamp)}
        return any(
            (self.root / path).stat() != stat for path, stat in {**self.companions, **self.beside, **own}.items()
        )


@dataclass(frozen=True)
class Folder:
    """What a format is shown: a folder's files that no earlier format has claimed, and its folders.

    Args:
        hidden: Files such as `.zgroup`, which are never inputs by themselves.
        named: Whether the folder itself was given.
        has_named_files: Whether `files` were given one by one. The folder may then hold others, which are not shown.
    """

    location: Location
    files: Mapping[str, Stat]
    folders: tuple[str, ...] = ()
    hidden: Mapping[str, Stat] = field(default_factory=dict)
    named: bool = False
    has_named_files: bool = False
    _known_starts: dict[str, bytes] = field(default_factory=dict, repr=False)  # shared by its copies

    def file(self, name: str, *, is_weak: bool = False, companions: Iterable[str] = ()) -> Input:
        stat, others = self.files[name], {other: self.files[other] for other in companions}
        return Input(self.location / name, stat.size, stat.stamp, self.has_named_files, False, others, is_weak)

    def whole(self, files: Mapping[str, Stat], *, is_weak: bool = False) -> Input:
        """The folder as one input, with these files. Folders that hold any of them are not searched."""
        hasher = xxhash.xxh3_64()
        for path, stat in files.items():
            hasher.update(f"{path}\0{stat.size}\0{stat.stamp}\0".encode(errors="surrogatepass"))
        size, named = sum(stat.size for stat in files.values()), self.named or self.has_named_files
        return Input(self.location, size, hasher.hexdigest(), named, True, files, is_weak)

    @cached_property
    def starts(self) -> dict[str, bytes]:
        """The first bytes of each file that has any. They are read once, for all formats."""
        known = self._known_starts
        unread = [name for name, stat in self.files.items() if stat.size and name not in known]

        def start_of(name: str) -> bytes:
            return (self.location / name).read(0, min(START_BYTES, self.files[name].size))

        with ThreadPoolExecutor(32) as pool:
            starts = map(start_of, unread) if is_on_a_disk(self.location) else pool.map(start_of, unread)
            known.update(zip(unread, starts, strict=True))
        return {name: known[name] for name in self.files if name in known}

    def with_magic(self, has_magic: Callable[[bytes], object]) -> list[str]:
        return [name for name, start in self.starts.items() if has_magic(start)]

    def listing(self, folders: Iterable[str]) -> dict[str, Stat]:
        """All files below these of its folders, by relative path. A broken link counts as absent."""
        return {path: stat for folder in folders for path, stat in _files_below(self.location, folder, ())}


def _files_below(root: Location, path: str, above: tuple[str, ...]) -> Iterator[tuple[str, Stat]]:
    if (own := identity(root / path)) in above:
        return
    limits.check(f"The nesting of folders in {root}", len(above), limits.NESTING)
    for name, stat in sorted((root / path).children().items()):
        if stat and not stat.is_dir:
            yield f"{path}/{name}", stat
        elif stat and not name.startswith("."):
            yield from _files_below(root, f"{path}/{name}", (*above, own))


def is_paperwork(name: str) -> bool:
    """Whether a file's name shows that it holds nothing that was recorded."""
    return bool(_PAPERWORK.fullmatch(name))


def identity(place: Location) -> str:
    """The same for all the names that links give it."""
    return os.path.realpath(place.path) if isinstance(place, Local) else place.path.rstrip("/")


def inside(path: str) -> str:
    """A path that metadata gave, if it stays inside the dataset."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    if not parts or path.startswith("/") or ".." in parts or any(text in path for text in ("://", "::", "\0", "\\")):
        raise DataError(f"the path {path!r} leads outside the dataset, so it is not followed.")
    return "/".join(parts)


def natural_key(path: str) -> tuple[str, str]:
    """Sorts part by part, and numbers by their value. It is text, since lists would take far more memory."""
    return re.sub("0*([0-9]+)", lambda number: f"\1{len(number[1]):c}{number[1]}", path.replace("/", "\0")), path
