"""Object stores through fsspec, with retries."""

import contextlib
import errno
import io
import os
import random
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from pipeline.base.errors import UsageError, import_extra
from pipeline.files.location import Location, Stat

T = TypeVar("T")

ATTEMPTS = 7
FIRST_DELAY = 0.1
_CONNECTIONS = 256
_READ_AHEAD = 4 << 20
_EXTRAS = {"s3": ("s3fs", "s3"), "s3a": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "gcs": ("gcsfs", "gcs")}
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, TypeError)
_jitter = random.SystemRandom()  # leaves the user's seeded generator alone


class Remote(Location):
    def _filesystem(self) -> tuple[Any, str]:
        # Kept on the instance, since looking it up costs a good part of a request. A fork needs its own.
        if vars(self).get("_process") != os.getpid():
            vars(self).update(_found=self._connect(), _process=os.getpid())
        filesystem, path = vars(self)["_found"]
        return filesystem, path

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.path, self.options)

    def _connect(self) -> Any:
        protocol = self.path.partition("://")[0]
        module, extra = _EXTRAS.get(protocol, ("fsspec", "remote"))
        import_extra(module, extra, f"Opening {self.path}")
        import fsspec

        options = dict(self.options)
        if extra == "s3":  # botocore would hold the requests in flight to 10
            given = options.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **given}
        try:
            return fsspec.core.url_to_fs(self.path, **options)
        except (ValueError, ImportError) as error:
            raise UsageError(f"Cannot open {self.path}: {error}") from error

    def _retry(self, action: Callable[[Any, str], T]) -> T:
        filesystem, path = self._filesystem()
        attempt = 1
        while True:
            try:
                return action(filesystem, path)
            except Exception as error:  # each store has error classes of its own
                if attempt == ATTEMPTS or _is_permanent(error):
                    kind = type(error) if type(error) in (FileNotFoundError, PermissionError) else OSError
                    tries = f" after {attempt} attempts" if attempt > 1 else ""
                    raise kind(f"{self.path}: {type(error).__name__}{tries}: {error}") from error
            time.sleep(FIRST_DELAY * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1.5))
            attempt += 1

    def stat(self) -> Stat | None:
        try:
            return _stat(self._retry(lambda filesystem, path: _fresh(filesystem).info(path)))
        except FileNotFoundError:
            return None

    def children(self) -> dict[str, Stat | None]:
        try:
            own, listing = self._retry(lambda filesystem, path: (path, _fresh(filesystem).ls(path, detail=True)))
        except FileNotFoundError:
            return {}
        entries = {entry["name"].rstrip("/"): entry for entry in listing}
        return {name.rpartition("/")[2]: _stat(entry) for name, entry in entries.items() if name != own.rstrip("/")}

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        if size == 0:
            return b""

        def fetch(filesystem: Any, path: str) -> bytes:
            if size is None:
                return bytes(filesystem.cat_file(path, start=start or None))
            data = bytes(filesystem.cat_file(path, start=start, end=start + size))
            if len(data) < size and start + len(data) < _fresh(filesystem).size(path):
                raise ConnectionError(f"the answer ended after {len(data):,} of {size:,} bytes")
            return data

        return self._retry(fetch)

    def open(self) -> BinaryIO:
        if (stat := self.stat()) is None:
            raise FileNotFoundError(f"{self.path} does not exist.")
        return io.BufferedReader(_Ranges(self, stat.size), _READ_AHEAD)

    def write(self, data: bytes) -> None:
        self._retry(lambda filesystem, path: self._with_parent(filesystem, path).pipe_file(path, data))

    def take(self, local_file: str) -> None:
        self._retry(lambda filesystem, path: self._with_parent(filesystem, path).put_file(local_file, path))
        os.remove(local_file)

    def _with_parent(self, filesystem: Any, path: str) -> Any:
        if self.path.partition("://")[0] not in _EXTRAS:  # there, making a directory can make a bucket
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return filesystem

    def remove(self) -> None:
        for name in self.children():
            (self / name).remove()
        if (stat := self.stat()) is not None:
            with contextlib.suppress(FileNotFoundError):
                self._retry(lambda filesystem, path: (filesystem.rmdir if stat.is_dir else filesystem.rm_file)(path))


class _Ranges(io.RawIOBase):
    """A file whose every read is a retried range request."""

    def __init__(self, location: Remote, size: int) -> None:
        self._location, self._size, self._at = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._location.read(self._at, max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _is_permanent(error: Exception) -> bool:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    cause = getattr(error.__cause__, "response", None)
    if isinstance(cause, dict) and cause.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500:
        return False
    invalid = getattr(error, "errno", None) == errno.EINVAL or "Credential" in type(error).__name__
    return isinstance(error, _PERMANENT) or refused or invalid


def _fresh(filesystem: Any) -> Any:
    filesystem.invalidate_cache()
    return filesystem


def _stat(info: dict[str, Any]) -> Stat:
    stamp = next((info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if info.get(key)), "")
    return Stat(info["type"] == "directory", info.get("size") or 0, str(stamp))
