"""What `Remote` needs of a client."""

import abc
import asyncio
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.base.types import Bytes
from pipeline.files.location import Stat

Options = Mapping[str, Any]
Sent = asyncio.Future[Any]  # of a buffer

LARGEST_WITHOUT_RANGES = 16 << 20
DIRECTORY = Stat(True, 0, "")


class LastingError(OSError):
    """Another attempt would fail in the same way."""


class UnsupportedError(LastingError):
    """obstore cannot serve this URL, but fsspec may."""


class NoSizeError(LastingError):
    def __str__(self) -> str:
        return "the server gives no size for it (no Content-Length). Download it first"


class Client(abc.ABC):
    """Serves the URLs of one bucket or server, on the loop. A missing file raises FileNotFoundError."""

    def send(self, url: str, start: int, size: int, *, hedged: bool) -> Sent | None:
        """The bare request behind a `read`, if there is one. With `hedged`, a slow one may be sent again."""
        return None

    @abc.abstractmethod
    async def read(self, url: str, start: int, size: int | None, sent: Sent | None) -> Bytes:
        """May give fewer bytes than `size`. It makes a request unless one has been `sent`."""

    @abc.abstractmethod
    async def stat(self, url: str) -> Stat: ...

    @abc.abstractmethod
    async def children(self, url: str) -> dict[str, Stat | None]: ...

    @abc.abstractmethod
    async def write(self, url: str, data: bytes) -> None: ...

    @abc.abstractmethod
    async def create(self, url: str, data: bytes) -> None:
        """A `write` that the store refuses if the file exists."""

    @abc.abstractmethod
    async def upload(self, url: str, local_file: str) -> None: ...

    @abc.abstractmethod
    async def delete(self, url: str, *, is_dir: bool) -> None:
        """Removes a file, or a directory that is empty."""

    async def size(self, url: str) -> int:
        """0 if the server does not say."""
        try:
            return (await self.stat(url)).size
        except NoSizeError:
            return 0

    async def adapt(self, error: Exception) -> bool:
        """Whether it has learnt something from an error that makes one more attempt worth while."""
        return False

    def close(self) -> None:  # noqa: B027
        """Drops its idle connections. Requests in flight go on."""


def by_name(entries: Iterable[tuple[str, Stat]]) -> dict[str, Stat | None]:
    """A listing, by the last part of each path. In a bucket, an empty object with a folder's name only marks it."""
    found: dict[str, Stat] = {}
    for path, stat in sorted(entries, key=lambda entry: entry[1].is_dir):
        name = path.rstrip("/").rpartition("/")[2]
        if stat.is_dir and name in found and found[name].size and not found[name].is_dir:
            raise LastingError(f"{name!r} in it is both a file and a folder, so one would hide the other. Rename one")
        found[name] = stat
    return dict(found)


def ranges_ignored() -> LastingError:
    return LastingError(
        "the server ignores Range requests, so every read would download the whole file. Serve it with one that "
        "honours them, such as nginx, or download it first"
    )


def split_url(url: str) -> tuple[str, str, str]:
    """The scheme, the bucket or host, and the rest."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return scheme, host, key
