"""Web servers through obstore. They are only read; listing their pages of links is left to fsspec."""

import base64
import functools
from typing import Any
from urllib.parse import unquote

import obstore
from obstore.store import HTTPStore

from pipeline.base.types import Bytes
from pipeline.files.clients import failures
from pipeline.files.clients.base import Client, Options, Sent, UnsupportedError, split_url
from pipeline.files.clients.objects import Bucket
from pipeline.files.clients.options import require_known
from pipeline.files.location import Stat
from pipeline.files.retry import Policy

_NO_SIZE = "the server gives no size for it (no Content-Length), which obstore needs"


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
        self._root, self._store_of = root, functools.lru_cache(64)(self._new_store_of)

    def _new_store_of(self, rest: str) -> Any:
        return self._new_store(functools.partial(HTTPStore, f"{self._root}/{rest}"), self._policy.stall)

    def _place(self, url: str) -> tuple[Any, str]:
        rest = split_url(url)[2]
        if "?" in rest or "%" in rest:  # obstore would escape them in a key, but not in a store's own URL
            return self._store_of(rest), ""
        return super()._place(url)

    async def read(self, url: str, start: int, size: int | None, sent: Sent | None) -> Bytes:
        try:
            return await super().read(url, start, size, sent)
        except obstore.exceptions.GenericError as error:
            if "MissingContentLength" in str(error):
                raise UnsupportedError(_NO_SIZE) from error
            raise

    async def stat(self, url: str) -> Stat:
        store, key = self._place(url)
        try:
            return _stat_of(await obstore.head_async(store, key))
        except obstore.exceptions.BaseError as error:
            # A signed link is good for GET alone.
            if failures.status_of(error) not in (400, 403, 405, 501) and "MissingContentLength" not in str(error):
                raise
        try:
            return _stat_of((await obstore.get_async(store, key)).meta)  # the body is left unread
        except obstore.exceptions.GenericError as error:
            if "MissingContentLength" in str(error):
                raise UnsupportedError(_NO_SIZE) from error
            raise

    async def children(self, url: str) -> dict[str, Stat | None]:
        raise UnsupportedError("obstore cannot list a web page's links")

    async def _put(self, url: str, content: Any, size: int, mode: str = "overwrite") -> None:
        raise UnsupportedError("a web server is only read")

    async def delete(self, url: str, *, is_dir: bool) -> None:
        raise UnsupportedError("a web server is only read")


def _stat_of(found: Any) -> Stat:
    """With the stamp that fsspec gives, so that a conversion knows its inputs again through either client."""
    return Stat(False, found["size"], found["e_tag"] or "")
