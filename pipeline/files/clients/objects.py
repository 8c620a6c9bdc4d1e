"""Buckets through obstore."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import obstore

from pipeline.base.errors import UsageError
from pipeline.base.types import Bytes
from pipeline.files.clients import failures
from pipeline.files.clients.base import (
    DIRECTORY,
    LARGEST_WITHOUT_RANGES,
    Client,
    Sent,
    UnsupportedError,
    by_name,
    ranges_ignored,
    split_url,
)
from pipeline.files.clients.pools import ConnectionPool
from pipeline.files.hedging import Hedger
from pipeline.files.location import Stat
from pipeline.files.retry import Policy

# Takes `client_options` and `retry_config`, and gives one of obstore's stores.
MakeStore = Callable[..., Any]
_Mode = Literal["create", "overwrite"]

_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 8 << 20, 10_000, 8
_PART_RETRIES = 4


class Bucket(Client):
    def __init__(self, make: MakeStore, policy: Policy, client_options: dict[str, Any] | None = None) -> None:
        self._make, self._policy, self._client_options = make, policy, client_options or {}
        self._hedger = Hedger()
        self._reader = self._new_pool(make, policy.stall)
        # A server is silent while it is being sent something, so these wait longer.
        self._writer = self._new_pool(make, policy.time_for(_PART_BYTES))
        # Here alone obstore tries again, or one part's bad luck would start a whole shard anew.
        self._part_writer = self._new_pool(make, policy.time_for(_PART_BYTES), _PART_RETRIES)

    def _new_pool(self, make: MakeStore, stall: float, retries: int = 0) -> ConnectionPool[Any]:
        timeouts = {"connect_timeout": self._policy.stall, "read_timeout": stall, "timeout": 86_400}
        options = {name: timedelta(seconds=seconds) for name, seconds in timeouts.items()} | self._client_options

        def new_store(idle: int) -> Any:
            try:
                return make(
                    client_options={"allow_http": True, "pool_max_idle_per_host": str(idle), **options},
                    retry_config={"max_retries": retries},
                )
            except (ValueError, TypeError, obstore.exceptions.BaseError) as error:  # it has made no request
                raise UsageError(f"the URL or its options are not valid ({failures.summary(error)}).") from None

        return ConnectionPool(new_store)

    def close(self) -> None:
        for pool in (self._reader, self._writer, self._part_writer):
            pool.close()

    def _place(self, url: str) -> tuple[Any, str]:
        """The store and the key."""
        return self._reader.get(), _key(url)

    def send(self, url: str, start: int, size: int, *, hedged: bool) -> Sent:
        request = functools.partial(obstore.get_range_async, *self._place(url), start=start, length=size)
        return self._hedger.race(request, size) if hedged else asyncio.ensure_future(request())

    async def read(self, url: str, start: int, size: int | None, sent: Sent | None) -> Bytes:
        store, key = self._place(url)
        try:
            if size is None:
                whole = await obstore.get_async(store, key, options={"range": {"offset": start}} if start else {})
                return memoryview(await whole.bytes_async())
            return memoryview(await (sent or self.send(url, start, size, hedged=False)))
        except obstore.exceptions.BaseError as error:
            if failures.is_past_the_end(error):
                return b""
            if "NotPartial" in str(error) or "RangeNotSupported" in str(error):
                return await _cut_from_whole(store, key, start, size)
            raise

    async def stat(self, url: str) -> Stat:
        store, key = self._place(url)
        own = None
        with contextlib.suppress(FileNotFoundError):
            own = _stat_of(await obstore.head_async(store, key)) if key else None
        if own and own.size:
            return own
        try:
            async for _ in obstore.list(store, key, chunk_size=1):  # an empty object may only mark a folder
                return DIRECTORY
        except Exception as error:
            if not own or failures.judge(error).may_pass:  # one may be allowed to read, and not to list
                raise
        if key and not own:
            raise FileNotFoundError(key)
        return own or DIRECTORY

    async def children(self, url: str) -> dict[str, Stat | None]:
        store, key = self._place(url)
        try:
            listing = await obstore.list_with_delimiter_async(store, key)
        except (obstore.exceptions.InvalidPathError, ValueError) as error:
            raise UnsupportedError("obstore cannot list keys with an empty part, '.' or '..'") from error
        # A folder's placeholder, "key/", comes without its slash.
        files = [(found["path"], _stat_of(found)) for found in listing["objects"] if found["path"] != key]
        return by_name([*files, *((path, DIRECTORY) for path in listing["common_prefixes"])])

    async def write(self, url: str, data: bytes) -> None:
        await self._put(url, data, len(data))

    async def create(self, url: str, data: bytes) -> None:
        try:
            await self._put(url, data, len(data), "create")
        except obstore.exceptions.AlreadyExistsError as error:
            raise FileExistsError from error

    async def upload(self, url: str, local_file: str) -> None:
        await self._put(url, Path(local_file), os.path.getsize(local_file))

    async def _put(self, url: str, content: bytes | Path, size: int, mode: _Mode = "overwrite") -> None:
        in_parts = size > _PART_BYTES and mode == "overwrite"  # obstore sets no condition on an upload in parts
        part = max(_PART_BYTES, -(-size // _MOST_PARTS))
        async with asyncio.timeout(self._policy.time_for(size)):
            await obstore.put_async(
                (self._part_writer if in_parts else self._writer).get(),
                _key(url),
                content,
                mode=mode,
                use_multipart=in_parts,
                chunk_size=part,
                max_concurrency=_PARTS_AT_ONCE,
            )

    async def delete(self, url: str, *, is_dir: bool) -> None:
        if not is_dir:
            await obstore.delete_async(*self._place(url))
        elif not await self.children(url):
            raise UnsupportedError("obstore cannot name a folder's placeholder")


def is_plain(part: str) -> bool:
    """Whether obstore takes it between the slashes of a key."""
    return part not in ("", ".", "..") and part.isprintable()


@functools.lru_cache(4096)
def _key(url: str) -> str:
    key = split_url(url)[2]
    if key and not all(map(is_plain, key.split("/"))):
        raise UnsupportedError("obstore takes no key with an empty part, '.', '..' or a control character")
    return key


async def _cut_from_whole(store: Any, key: str, start: int, size: int | None) -> Bytes:
    """For a server that answers a range with the whole file."""
    answer = await obstore.get_async(store, key)
    if start and answer.meta["size"] > LARGEST_WITHOUT_RANGES:
        raise ranges_ignored()
    data, stop = bytearray(), None if size is None else start + size
    async for piece in answer.stream(min_chunk_size=1 << 16):
        data += piece
        if stop is not None and len(data) >= stop:
            break
    return memoryview(data)[start:stop]


def _stat_of(found: Any) -> Stat:
    return Stat(False, found["size"], found["e_tag"] or str(found["last_modified"]))
