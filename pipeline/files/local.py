"""Files on a disk or a mount."""

import contextlib
import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

from pipeline.files.location import Location, Stat

T = TypeVar("T")

_ATTEMPTS = 5
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, 524)  # some cluster mounts let out Linux's own ENOTSUPP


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

    def open(self, size: int | None = None) -> BinaryIO:
        return open(self.path, "rb")

    def write(self, data: bytes) -> None:
        self.parent.within(lambda: self._put(data, os.replace))

    def create(self, data: bytes) -> bool:
        return self.parent.within(lambda: self._put(data, _link_if_absent) or self.read() == data)

    def _put(self, data: bytes, give_name: Callable[[str, str], T]) -> T:
        temporary = self.parent / f".{self.name}.{uuid.uuid4().hex}.tmp"
        try:
            with open(temporary.path, "wb") as file:
                file.write(data)
            _sync(temporary.path)
            outcome = give_name(temporary.path, self.path)
        finally:
            temporary.remove()
        _sync(self.parent.path)
        return outcome

    def guarded(self, check: Callable[[], None]) -> "Local":
        return _Guarded(self.path, check=check)

    def within(self, action: Callable[[], T]) -> T:
        """Makes this directory and calls `action`, again if another process clears the directory away meanwhile."""
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                os.makedirs(self.path, exist_ok=True)
                return action()
        os.makedirs(self.path, exist_ok=True)
        return action()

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

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    @contextlib.contextmanager
    def lock(self, *, shared: bool = False, wait: bool = False) -> Iterator[bool]:
        operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        process = os.getpid()
        while True:
            with self.parent.within(lambda: open(self.path, "a+b")) as file:
                is_locked = _flock(file, operation)
                if is_locked and not self._names(file):
                    continue  # its last holder removed it, so it would keep nobody out
                try:
                    yield is_locked
                finally:
                    if is_locked and os.getpid() == process:  # closing would leave it to forked children
                        _flock(file, fcntl.LOCK_UN)
                return

    def _names(self, file: BinaryIO) -> bool:
        try:
            return os.path.samestat(os.fstat(file.fileno()), os.stat(self.path))
        except FileNotFoundError:
            return False


@dataclass(frozen=True, kw_only=True)
class _Guarded(Local):
    check: Callable[[], None]

    def _put(self, data: bytes, give_name: Callable[[str, str], T]) -> T:
        def checked(temporary: str, path: str) -> T:
            self.check()
            return give_name(temporary, path)

        return Local(self.path)._put(data, checked)


def _link_if_absent(existing: str, new: str) -> bool:
    """Unlike O_EXCL, a link gives the name to a file that is whole already."""
    try:
        os.link(existing, new)
    except FileExistsError:
        return False
    except OSError as error:
        if error.errno in (*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.EMLINK, errno.EXDEV):
            raise NotImplementedError("the mount has no hard links") from error
        raise
    return True


def _flock(file: BinaryIO, operation: int) -> bool:
    """False if the mount has no locks. Cluster mounts say so in many ways, some with numbers that libc lacks."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno in (errno.EWOULDBLOCK, errno.EACCES):
            raise BlockingIOError(errno.EWOULDBLOCK, f"{file.name} is locked") from None
        return False
    return True


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
