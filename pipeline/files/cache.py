"""A directory of partial copies of slow files, or of their decoded frames, which the processes of a host share.

    DIRECTORY/episodes.lock             held while entries are made or removed
    DIRECTORY/KEY.dataset/readers.lock  shared by the processes that are reading that dataset
    DIRECTORY/KEY.dataset/KEY.shard     an entry

An entry has its full length from the start, so the lengths add up to the most that the cache can come to hold, and
there is no count that a kill could leave wrong.

What the cache holds is private to its user, unless DIRECTORY was prepared for a group.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.files import copies
from pipeline.files.copies import Copy
from pipeline.files.local import Local
from pipeline.files.paths import PathLike, locate

ASK_AGAIN_AFTER = 60.0  # seconds after a refusal, or after a failure of the disk

_KEY = "[0-9a-f]" * 16
_IDLE_WITHOUT_LOCKS = 3600.0  # on a mount without locks, a dataset counts as in use for so many seconds
_PATIENCE, _TRY_AGAIN_AFTER = 10.0, 0.005  # seconds, for the lock that another process holds

_PRIVATE, _FOR_THE_GROUP = 0o700, 0o770
_OF_A_FILE = 0o666

_warned: set[str] = set()
_held_up: set[Path] = set()  # the caches whose lock did not come free when it was last wanted


@dataclass(frozen=True)
class Cache:
    """Where, and how large. Without a `size` it may take half of the room that its disk has for it."""

    directory: str
    size: int | None

    @classmethod
    def from_arguments(cls, directory: PathLike | None, size: int | str | None) -> Self | None:
        if directory is None:
            if size is not None:
                raise UsageError("cache_size needs a cache. Pass cache=DIRECTORY too.")
            return None
        return cls.at(directory, size, "cache", "cache_size")

    @classmethod
    def at(cls, directory: PathLike, size: int | str | None, directory_name: str, size_name: str) -> Self:
        """The names are those of the caller's arguments."""
        location = locate(directory)
        if not isinstance(location, Local) or os.path.isfile(location.path):
            raise UsageError(f"{directory_name} must be a directory on this machine, but is {location}.")
        return cls(location.path, None if size is None else _byte_count(size_name, size))

    def folder(self, dataset: str) -> Path:
        return Path(self.directory, f"{_key(dataset)}.dataset")

    def entry(self, dataset: str, identity: str) -> Path:
        return self.folder(dataset) / f"{_key(identity)}.shard"

    @contextlib.contextmanager
    def only_slower(self) -> Iterator[None]:
        """Turns a failure of the cache's disk into one warning."""
        try:
            yield
        except OSError as error:
            self.warn_once(error)

    def warn_once(self, error: OSError) -> None:
        if self.directory not in _warned:
            _warned.add(self.directory)
            message = f"The cache in {self.directory} failed ({error}). What it lacks is read from the source."
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _byte_count(name: str, size: float | str) -> int:
    if not isinstance(size, str):
        return arguments.integer(name, int(size) if isinstance(size, float) and size.is_integer() else size, 1)
    if count := arguments.bytes_in(size):
        return count
    raise UsageError(f"{name} must be a number of bytes or a size such as '200GiB', but is {size!r}.")


class Shelf:
    """The entries of one dataset. Other datasets cannot take their room until this is collected.

    A dataset never evicts its own entries: shuffled reads would find any other choice no more often.
    """

    def __init__(self, cache: Cache, dataset: str, sizes: Mapping[str, int], block: int = copies.BLOCK) -> None:
        """`sizes` has all the dataset's files, by identity."""
        self._cache, self._root, self._block = cache, Path(cache.directory), block
        self._dataset, self._folder = dataset, cache.folder(dataset)
        with _alone_in(self._root) as mode:
            _make_folder(self._folder, mode)
            self._evict_strays(sizes)
            weakref.finalize(self, os.close, _hold(self._folder, mode))
            self._shrink()

    def admit(self, sizes: Mapping[str, int]) -> dict[str, Copy]:
        """Copies of the files that have these identities and sizes, as far as there is room."""
        paths = {identity: self._cache.entry(self._dataset, identity) for identity in sizes}
        with _alone_in(self._root) as mode:
            _make_folder(self._folder, mode)
            has = {identity: path.stat().st_size if path.exists() else 0 for identity, path in paths.items()}
            lacks = {name: max(copies.length_for(size, self._block) - has[name], 0) for name, size in sizes.items()}
            room = self._make_room(sum(lacks.values())) if any(lacks.values()) else 0
            for identity, path in paths.items():
                # The last to be let in gets what is left. It starts anew once there is room for all of it.
                length = copies.length_within(has[identity] + min(lacks[identity], max(room, 0)), self._block)
                if length > has[identity] and (not has[identity] or lacks[identity] <= room):
                    copies.create(path, length, mode & _OF_A_FILE)
                    room -= length - has[identity]
            return self.existing(sizes)

    def existing(self, identities: Iterable[str]) -> dict[str, Copy]:
        paths = {identity: self._cache.entry(self._dataset, identity) for identity in identities}
        return {identity: Copy(path, self._block) for identity, path in paths.items() if path.exists()}

    def _entries(self) -> dict[Path, os.stat_result]:
        return {path: path.stat() for path in self._root.glob(f"{_KEY}.dataset/{_KEY}.shard")}

    def _room(self, entries: Mapping[Path, os.stat_result]) -> int:
        size = self._cache.size
        if size is None:
            written = 512 * sum(entry.st_blocks for entry in entries.values())
            size = (shutil.disk_usage(self._root).free + written) // 2
        return size - sum(entry.st_size for entry in entries.values())

    def _make_room(self, wanted: int) -> int:
        """Evicts entries of the datasets that have gone unread for longest. Returns the room that there is then."""
        entries = self._entries()
        room = self._room(entries)
        others = set(self._root.glob(f"{_KEY}.dataset")) - {self._folder}
        for folder in sorted(others, key=os.path.getmtime):
            if room < wanted and _is_idle(folder):
                room += _evict_from(folder, _within(folder, entries), wanted - room)
        return room

    def _evict_strays(self, sizes: Mapping[str, int]) -> None:
        """A dataset that replaced one with the same first shard finds the old one's entries in its own folder."""
        entry = self._cache.entry
        lengths = {entry(self._dataset, name): copies.length_for(size, self._block) for name, size in sizes.items()}
        strays = set(self._folder.glob(f"{_KEY}.shard")) - lengths.keys()
        if strays and _is_idle(self._folder):
            entries = self._entries()
            lacking = sum(lengths.values()) - sum(entries[path].st_size for path in lengths.keys() & entries.keys())
            _evict({path: entries[path] for path in strays}, lacking - self._room(entries))

    def _shrink(self) -> None:
        """The cache may have been filled under a larger size."""
        if self._cache.size is not None and (room := self._make_room(0)) < 0:
            _evict(_within(self._folder, self._entries()), -room)


def _key(identity: str) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(identity).encode())


def _mode_within(root: Path) -> int:
    """A directory is shared if its group may write to it, and it hands its group or an ACL on to what is made in it."""
    mode = root.stat().st_mode
    return _FOR_THE_GROUP if mode & stat.S_IWGRP and (mode & stat.S_ISGID or _has_default_acl(root)) else _PRIVATE


def _has_default_acl(folder: Path) -> bool:
    try:
        return "system.posix_acl_default" in os.listxattr(folder)
    except (AttributeError, OSError):  # not every system has them
        return False


def _make_folder(folder: Path, mode: int) -> None:
    """Also marks it as just used, and gives one that is there already the mode that it should have."""
    folder.mkdir(mode, exist_ok=True)
    found = folder.stat()
    if mode == _PRIVATE and found.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "It belongs to another user", str(folder))
    with contextlib.suppress(OSError):  # another member of the group made it, or the mount has no modes
        folder.chmod(mode | found.st_mode & stat.S_ISGID)
    os.utime(folder)


def _open_lock(path: str, mode: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode & _OF_A_FILE)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, mode & _OF_A_FILE)
    return descriptor


def _hold(folder: Path, mode: int) -> int:
    """A descriptor that marks a dataset as in use. It is only ever closed: unlocking would free forked readers' too."""
    descriptor = _open_lock(_readers_lock(folder).path, mode)
    with contextlib.suppress(OSError):  # the mount has no locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


@contextlib.contextmanager
def _alone_in(root: Path) -> Iterator[int]:
    """Yields the mode for new folders. It gives up in the end: a job suspended with the lock must not stop others."""
    os.makedirs(root, _PRIVATE, exist_ok=True)
    file, mode = Local(str(root / "episodes.lock")), _mode_within(root)
    os.close(_open_lock(file.path, mode))
    deadline = time.monotonic() + (0 if root in _held_up else _PATIENCE)
    with contextlib.ExitStack() as held:
        while not _try_lock(file, held):
            if time.monotonic() >= deadline:
                _held_up.add(root)
                raise TimeoutError(f"another process keeps {file.name} locked")
            time.sleep(_TRY_AGAIN_AFTER)
        _held_up.discard(root)
        yield mode


def _try_lock(file: Local, held: contextlib.ExitStack) -> bool:
    try:
        held.enter_context(file.lock())
    except BlockingIOError:
        return False
    return True


def _readers_lock(folder: Path) -> Local:
    return Local(str(folder / "readers.lock"))


def _is_idle(folder: Path) -> bool:
    unread_for = time.time() - folder.stat().st_mtime
    try:
        with _readers_lock(folder).lock() as is_locked:
            return is_locked or unread_for > _IDLE_WITHOUT_LOCKS
    except (BlockingIOError, PermissionError):  # it is being read, or is another user's
        return False


def _within(folder: Path, entries: Mapping[Path, os.stat_result]) -> dict[Path, os.stat_result]:
    return {path: entry for path, entry in entries.items() if path.parent == folder}


def _evict(entries: Mapping[Path, os.stat_result], wanted: int) -> int:
    """Removes entries until `wanted` bytes are freed, or none is left. Returns the bytes freed."""
    freed = 0
    for path, entry in entries.items():
        if freed < wanted:
            path.unlink()
            freed += entry.st_size
    return freed


def _evict_from(folder: Path, entries: Mapping[Path, os.stat_result], wanted: int) -> int:
    """As `_evict`, of all the entries of another dataset."""
    before = folder.stat()
    freed = _evict(entries, wanted)
    with contextlib.suppress(PermissionError):  # only its owner may
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))  # it has not been read
    if not any(map(Path.exists, entries)):
        shutil.rmtree(folder, ignore_errors=True)
    return freed
