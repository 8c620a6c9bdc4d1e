"""Web servers through obstore. They are only read; listing their pages of links is left to fsspec."""

import base64
import functools
import importlib.util
from typing import Any
from urllib.parse import unquote

import obstore
from obstore.store import HTTPStore

from pipeline.files import redaction
from pipeline.files.clients import failures
from pipeline.files.clients.base import Client, Options, UnsupportedError, split_url
from pipeline.files.clients.objects import Bucket, is_plain
from pipeline.files.clients.options import require_known
from pipeline.files.clients.pools import MOST_POOLS, ConnectionPool
from pipeline.files.location import Stat
from pipeline.files.retry import Policy


def connect(url: str, options: Options, policy: Policy) -> Client:
    require_known(options, {"headers"})
    scheme, host, _ = split_url(url)
    login, _, host = host.rpartition("@")
    headers = dict(options.get("headers") or {})
    if login:
        user, _, password = map(unquote, login.partition(":"))
        headers["Authorization"] = f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"
    return _Server(f"{scheme}://{host}", policy, {"default_headers": headers})


class _Server(Bucket):
    def __init__(self, root: str, policy: Policy, client_options: dict[str, Any]) -> None:
        super().__init__(functools.partial(HTTPStore, root), policy, client_options)
        self._root, self._pool_of = root, functools.lru_cache(MOST_POOLS)(self._new_pool_of)

    def _new_pool_of(self, base: str) -> ConnectionPool[Any]:
        return self._new_pool(functools.partial(HTTPStore, f"{self._root}/{base}"), self._policy.stall)

    def _place(self, url: str) -> tuple[Any, str]:
        base, key = _base_and_key(url)
        return self._pool_of(base).get(), key

    async def stat(self, url: str) -> Stat:
        store, key = self._place(url)
        try:
            return _stat_of(await obstore.head_async(store, key))
        except obstore.exceptions.BaseError as error:
            # A signed link is good for GET alone.
            if failures.status_of(error) not in (400, 403, 405, 501) and "MissingContentLength" not in str(error):
                raise
        return _stat_of((await obstore.get_async(store, key)).meta)  # the body is left unread

    async def children(self, url: str) -> dict[str, Stat | None]:
        raise UnsupportedError("obstore cannot list a web page's links")

    async def _put(self, url: str, content: Any, size: int, mode: str = "overwrite") -> None:
        raise UnsupportedError("a web server is only read")

    async def delete(self, url: str, *, is_dir: bool) -> None:
        raise UnsupportedError("a web server is only read")


@functools.lru_cache(4096)
def _base_and_key(url: str) -> tuple[str, str]:
    """obstore escapes a key, but sends a store's own URL as it is, with the key put before the query.

    The base is as short as it can be, so that all files under one signature share a store and its connections.
    """
    path, mark, query = split_url(url)[2].partition("?")
    if redaction.ends_with_a_path(mark + query) and importlib.util.find_spec("aiohttp"):
        raise UnsupportedError("obstore needs a client for each file whose name is in the query")
    parts = path.split("/")
    cut = max((number + 1 for number, part in enumerate(parts) if "%" in part or not is_plain(part)), default=0)
    return "/".join(parts[:cut]) + mark + query, "/".join(parts[cut:])


def _stat_of(found: Any) -> Stat:
    """With the stamp that fsspec gives, so that a conversion knows its inputs again through either client."""
    return Stat(False, found["size"], found["e_tag"] or "")
