"""Any URL through fsspec, whose calls are made in threads, apart from the reads of asynchronous file systems."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from pipeline.base.errors import UsageError
from pipeline.base.types import Bytes
from pipeline.files import background
from pipeline.files.clients import failures
from pipeline.files.clients.base import (
    DIRECTORY,
    LARGEST_WITHOUT_RANGES,
    Client,
    NoSizeError,
    Options,
    Sent,
    by_name,
    ranges_ignored,
    split_url,
)
from pipeline.files.clients.options import is_chain
from pipeline.files.clients.pools import ConnectionPool
from pipeline.files.location import Stat
from pipeline.files.retry import Policy

T = TypeVar("T")

_S3, _BUCKETS = ("s3", "s3a"), ("s3", "s3a", "gs", "gcs")
_LOGINS = ("ftp", "sftp", "ssh", "smb")  # their servers take few connections from one user
_WITH_REAL_FOLDERS = ("http", "https", *_LOGINS)
_WITH_CONDITIONAL_WRITES = ("s3fs", "gcsfs", "adlfs")  # the others look first and then write, which is a race
_AT_ONCE, _LOGINS_AT_ONCE = 64, 8
_ANY_SIZE = 16 << 20  # what a call of unknown size is given time for
_LISTING_SIZE = 4 << 20


class FileSystem(Client):
    """An asynchronous file system is shared. Any other may not be thread-safe, so each call has one to itself."""

    def __init__(self, url: str, options: Options, policy: Policy) -> None:
        self._url, self._scheme, self._policy = url, split_url(url)[0], policy
        self._options = _for_one_attempt(options) if self._scheme in _S3 else dict(options)
        self._is_chain = is_chain(url)
        self._chained = functools.lru_cache(4096)(self._open)
        first, _ = self._open(url)
        self._shared = first if first.async_impl else None
        self._idle = [first]
        at_once = 1 if self._is_chain else _LOGINS_AT_ONCE if self._scheme in _LOGINS else _AT_ONCE
        self._room, self._share = background.Slots(at_once), ConnectionPool(lambda idle: max(idle, 1))

    def _open(self, url: str) -> tuple[Any, str]:
        own = {} if self._is_chain else {"skip_instance_cache": True}
        try:
            filesystem, path = fsspec.core.url_to_fs(url, **{**self._options, **own})
        except (ValueError, ImportError) as error:
            raise UsageError(str(error)) from None
        if self._scheme in _S3:
            filesystem.retries = 1
        return filesystem, path

    def close(self) -> None:
        self._share.close()

    @contextlib.asynccontextmanager
    async def _attempt(self, size: int) -> AsyncIterator[None]:
        """fsspec keeps every connection that it opens, so no more calls are made at once than may stay idle."""
        taken = await self._room.take(background.URGENT, 0, at_least=-(-self._room.count // self._share.get()))
        try:
            async with asyncio.timeout(self._policy.time_for(size)):
                yield
        finally:
            self._room.give_back(taken)

    async def _call(self, url: str, size: int, action: Callable[[Any, str], T]) -> T:
        async with self._attempt(size):
            return await background.in_thread(self._with_a_filesystem, url, action)

    def _with_a_filesystem(self, url: str, action: Callable[[Any, str], T]) -> T:
        if self._is_chain:  # only fsspec can find the path in it
            return action(*self._chained(url))
        if self._shared:
            return action(self._shared, self._shared._strip_protocol(url))
        try:
            filesystem = self._idle.pop()
        except IndexError:
            filesystem, _ = self._open(self._url)
        # After any other error its connection may be out of step, so it is not used again.
        try:
            result = action(filesystem, filesystem._strip_protocol(url))
        except FileNotFoundError:
            self._idle.append(filesystem)
            raise
        self._idle.append(filesystem)
        return result

    async def read(self, url: str, start: int, size: int | None, sent: Sent | None) -> Bytes:
        stop = None if size is None else start + size
        try:
            if self._shared and not self._is_chain and _reads_ranges(self._shared):
                async with self._attempt(size or _ANY_SIZE):
                    return await self._read_on_its_loop(self._shared, url, start, stop)
            return await self._call(url, size or _ANY_SIZE, functools.partial(self._read, start=start, stop=stop))
        except Exception as error:
            if failures.is_past_the_end(error):
                return b""
            raise

    async def _read_on_its_loop(self, filesystem: Any, url: str, start: int, stop: int | None) -> bytes:
        """One request, which needs no thread and can be called off."""
        path = filesystem._strip_protocol(url)
        if self._scheme in ("http", "https"):
            reading = _read_from_the_web(filesystem, path, start, stop)
        else:
            reading = filesystem._cat_file(path, start=None if stop is None and not start else start, end=stop)
        return bytes(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(reading, filesystem.loop)))

    def _read(self, filesystem: Any, path: str, start: int, stop: int | None) -> bytes:
        opens_a_file = type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file or self._scheme == "ftp"
        if self._is_chain or not opens_a_file:
            return bytes(filesystem.cat_file(path, start=None if stop is None and not start else start, end=stop))
        with filesystem.open(path, "rb") as file:
            if isinstance(file, fsspec.spec.AbstractBufferedFile):  # it would read megabytes ahead
                file.cache = fsspec.caching.BaseCache(file.blocksize, file._fetch_range, file.size)
            file.seek(start)
            return bytes(file.read() if stop is None else file.read(stop - start))

    async def stat(self, url: str) -> Stat:
        info = await self._call(url, 0, lambda filesystem, path: _fresh(filesystem).info(path))
        if info.get("size") is None and info["type"] != "directory" and info.get("mimetype") != "text/html":
            raise NoSizeError
        if info.get("size") == 0 and info["type"] != "directory" and self._scheme not in _WITH_REAL_FOLDERS:
            try:
                if await self.children(url):  # the empty object only marks a folder
                    return DIRECTORY
            except Exception as error:
                if failures.judge(error).may_pass:  # one may be allowed to read, and not to list
                    raise
        return _stat(info)

    async def children(self, url: str) -> dict[str, Stat | None]:
        own, listing = await self._call(
            url, _LISTING_SIZE, lambda filesystem, path: (path, _fresh(filesystem).ls(path, detail=True))
        )
        entries = [entry for entry in listing if entry["name"].rstrip("/") != own.rstrip("/")]
        found = {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}
        # A page of links gives no sizes, and a file would seem empty.
        unsized = [name for name, entry in found.items() if entry.get("size") is None and entry["type"] != "directory"]
        stats = await background.together([self._stat_of_link(f"{url}/{name}") for name in unsized])
        return by_name((entry["name"], _stat(entry)) for entry in entries) | dict(zip(unsized, stats, strict=True))

    async def _stat_of_link(self, url: str) -> Stat | None:
        try:
            return await self.stat(url)
        except FileNotFoundError as error:
            if failures.judge(error).kind is FileNotFoundError:
                return None
            raise

    async def write(self, url: str, data: bytes) -> None:
        await self._call(url, len(data), lambda filesystem, path: self._made(filesystem, path).pipe_file(path, data))

    async def create(self, url: str, data: bytes) -> None:
        def create(filesystem: Any, path: str) -> None:
            if type(filesystem).__module__.partition(".")[0] not in _WITH_CONDITIONAL_WRITES:
                raise NotImplementedError
            filesystem.pipe_file(path, data, mode="create")

        if self._is_chain:  # a cache in it would hide what other writers have done
            raise UsageError("a chain of file systems cannot be written safely. Write to the store's own URL.")
        await self._call(url, len(data), create)

    async def upload(self, url: str, local_file: str) -> None:
        size = os.path.getsize(local_file)
        await self._call(url, size, lambda filesystem, path: self._made(filesystem, path).put_file(local_file, path))

    def _made(self, filesystem: Any, path: str) -> Any:
        """The file system, once the file's directory exists."""
        if self._scheme not in _BUCKETS:  # there, making a directory can make a bucket
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        return filesystem

    async def delete(self, url: str, *, is_dir: bool) -> None:
        _, bucket, key = split_url(url)

        def delete(filesystem: Any, path: str) -> None:
            if not is_dir:
                filesystem.rm_file(path)
            elif self._scheme not in _BUCKETS:
                filesystem.rmdir(path)
            elif key and self._scheme in _S3:  # an older rm_file drops the slash, and so names another object
                filesystem.call_s3("delete_object", Bucket=bucket, Key=f"{key.rstrip('/')}/")
            elif key:  # all that is left of a folder in a bucket is its placeholder
                filesystem.rm_file(f"{path}/")

        await self._call(url, 0, delete)


def _for_one_attempt(options: Options) -> dict[str, Any]:
    """s3fs's options, without botocore's retries or its limit of 10 requests in flight."""
    given = options.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    config = {"max_pool_connections": _AT_ONCE, **given, "retries": {"total_max_attempts": 1}}
    return {**options, "config_kwargs": config}


def _reads_ranges(filesystem: Any) -> bool:
    return type(filesystem)._cat_file is not fsspec.asyn.AsyncFileSystem._cat_file


async def _read_from_the_web(filesystem: Any, url: str, start: int, stop: int | None) -> bytes:
    """fsspec's own read cannot tell a range from the whole file that some servers answer with."""
    settings = dict(filesystem.kwargs)
    settings["headers"] = {**settings.get("headers", {}), "Range": f"bytes={start}-{stop - 1 if stop else ''}"}
    async with (await filesystem.set_session()).get(filesystem.encode_url(url), **settings) as answer:
        answer.raise_for_status()
        if answer.status == 206:
            return bytes(await answer.read())
        data = bytearray()
        while (stop is None or len(data) < stop) and (piece := await answer.content.readany()):
            data += piece
            if start and max(len(data), answer.content_length or 0) > LARGEST_WITHOUT_RANGES:
                raise ranges_ignored()
        return bytes(data[start:stop])


def _fresh(filesystem: Any) -> Any:
    filesystem.invalidate_cache()
    return filesystem


def _stat(info: dict[str, Any]) -> Stat:
    stamp = next((info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if info.get(key)), "")
    return Stat(info["type"] == "directory", info.get("size") or 0, str(stamp))
