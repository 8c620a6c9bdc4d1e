"""One interface to files on a local disk and in an object store."""

import abc
import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, Self

from pipeline.base import jsonfile, limits
from pipeline.base.errors import UsageError

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


class Stat(NamedTuple):
    is_dir: bool
    size: int
    stamp: str  # changes when the file does


@dataclass(frozen=True)
class Location(abc.ABC):
    path: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def read_json(self) -> dict[str, Any]:
        return jsonfile.parse_object(self.read(0, limits.JSON_BYTES + 1), self)

    def exists(self) -> bool:
        return self.stat() is not None

    @abc.abstractmethod
    def stat(self) -> Stat | None: ...

    @abc.abstractmethod
    def children(self) -> dict[str, Stat | None]:
        """What a directory holds, by name; nothing if there is no such directory. A broken link has no Stat."""

    @abc.abstractmethod
    def read(self, start: int = 0, size: int | None = None) -> bytes: ...

    @abc.abstractmethod
    def open(self) -> BinaryIO: ...

    @abc.abstractmethod
    def write(self, data: bytes) -> None:
        """Writes the whole file or none of it, durably."""

    @abc.abstractmethod
    def take(self, local_file: str) -> None:
        """Moves a finished local file here, whole or not at all."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Removes a file or a whole directory, if it exists."""

    def lock(self, *, shared: bool = False, wait: bool = False) -> contextlib.AbstractContextManager[object]:
        """Holds this name against other processes; raises BlockingIOError if one has it. Object stores cannot."""
        return contextlib.nullcontext()


def locate(path: PathLike | Location, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Resolves a local path now, so that a later `chdir` cannot move it."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path or a URL, but found {path!r}.")
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        from pipeline.files.remote import Remote

        return Remote(text.rstrip("/"), dict(storage_options or {}))
    text = os.path.expanduser(text)
    # After a symbolic link, ".." is not the parent that the text shows.
    return Local(os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text))


def locate_all(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """Takes one path or several."""
    listed: Any = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else paths
    return [locate(path, storage_options) for path in listed]


class Local(Location):
    def stat(self) -> Stat | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stat(os.path.isdir(self.path), found.st_size, str(found.st_mtime_ns))

    def children(self) -> dict[str, Stat | None]:
        try:
            return {name: (self / name).stat() for name in os.listdir(self.path)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        with self.open() as file:
            rest = max(os.fstat(file.fileno()).st_size - start, 0)
            file.seek(start if rest else 0)
            return file.read(rest if size is None else min(size, rest))

    def open(self) -> BinaryIO:
        return open(self.path, "rb")

    def write(self, data: bytes) -> None:
        os.makedirs(self.parent.path, exist_ok=True)
        temporary = self.parent / f".{self.name}.{uuid.uuid4().hex}.tmp"
        try:
            with open(temporary.path, "wb") as file:
                file.write(data)
            self.take(temporary.path)
        finally:
            temporary.remove()

    def take(self, local_file: str) -> None:
        _sync(local_file)
        os.replace(local_file, self.path)
        _sync(self.parent.path)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            shutil.rmtree(self.path, ignore_errors=True)  # NFS keeps a file that is still open, such as a lock
        else:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self.path)

    @contextlib.contextmanager
    def lock(self, *, shared: bool = False, wait: bool = False) -> Iterator[object]:
        os.makedirs(self.parent.path, exist_ok=True)
        with open(self.path, "a+b") as file:
            try:
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # as on some cluster mounts
                    raise
            yield None


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
    finally:
        os.close(descriptor)
