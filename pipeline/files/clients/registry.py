"""Chooses the client for a bucket or server: obstore's where it can serve, and otherwise fsspec's."""

import asyncio
import importlib
import importlib.util
import os
import sys
from typing import Any

from pipeline.base.errors import import_extra
from pipeline.files import background
from pipeline.files.clients.base import Client, Options, UnsupportedError, split_url
from pipeline.files.clients.options import is_chain
from pipeline.files.retry import Policy

# By scheme: our module, and fsspec's package with the extra that installs it.
_SCHEMES = {
    **dict.fromkeys(("s3", "s3a"), ("s3", "s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcs", "gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("azure", "adlfs", "azure")),
    **dict.fromkeys(("http", "https"), ("web", "aiohttp", "remote")),
}
_FOR_FSSPECS_CACHES = {"skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"}

_inherited_obstore = False


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules  # its threads are gone, and it would wait for them for ever


os.register_at_fork(after_in_child=_after_fork)


async def connect(url: str, options: Options, policy: Policy, obstore_lacks: str | None) -> Client:
    """A new client. `obstore_lacks` is a reason, known beforehand, why it must be fsspec's."""
    if obstore_lacks is None:
        try:
            return await background.in_thread(_obstore_client, url, options, policy)
        except UnsupportedError as error:
            obstore_lacks = str(error)
    return await _connect_fsspec(url, options, policy, obstore_lacks)


async def _connect_fsspec(url: str, options: Options, policy: Policy, reason: str) -> Client:
    scheme = split_url(url)[0]
    _, package, extra = _SCHEMES.get(scheme, ("", "fsspec", "remote"))

    def load() -> Any:
        if not _is_users_own(scheme):
            for needed in ("fsspec", package):
                import_extra(needed, extra, f"{reason}, so this")
        return importlib.import_module("pipeline.files.clients.filesystems").FileSystem

    make = await background.in_thread(load)
    async with asyncio.timeout(policy.time_for(1 << 20)):  # some log in at once
        client: Client = await background.in_thread(make, url, options, policy)
    return client


def _obstore_client(url: str, options: Options, policy: Policy) -> Client:
    scheme = split_url(url)[0]
    if scheme not in _SCHEMES or is_chain(url) or _is_users_own(scheme):
        raise UnsupportedError("obstore does not serve such URLs")
    if _inherited_obstore:
        raise UnsupportedError("obstore cannot run after a fork (start processes with 'spawn')")
    given = {**_configured(scheme), **options}
    module = importlib.import_module(f"pipeline.files.clients.{_SCHEMES[scheme][0]}")
    client: Client = module.connect(url, {name: given[name] for name in given.keys() - _FOR_FSSPECS_CACHES}, policy)
    return client


def _is_users_own(scheme: str) -> bool:
    """Whether the program has registered a file system of its own for the scheme."""
    registered = sys.modules["fsspec"].registry.get(scheme) if hasattr(sys.modules.get("fsspec"), "registry") else None
    return registered is not None and not registered.__module__.startswith(("fsspec.", "s3fs.", "gcsfs.", "adlfs."))


def _configured(scheme: str) -> dict[str, Any]:
    """The options that fsspec's files and FSSPEC_* variables give."""
    if not importlib.util.find_spec("fsspec"):
        return {}
    configuration = importlib.import_module("fsspec.config").conf
    kin = [name for name in _SCHEMES if _SCHEMES[name] == _SCHEMES[scheme]]
    return {name: value for alias in kin for name, value in configuration.get(alias, {}).items()}
