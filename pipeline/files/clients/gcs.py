"""Google Cloud Storage through obstore, with the options that gcsfs takes and the credentials that it would find."""

import functools
import importlib.util
import os
from datetime import UTC, datetime, timedelta
from typing import Any

from obstore.store import GCSStore

from pipeline.files import background
from pipeline.files.clients.base import Client, Options, UnsupportedError, split_url
from pipeline.files.clients.objects import Bucket
from pipeline.files.clients.options import require_known, stated
from pipeline.files.retry import Policy

_KNOWN = {"token", "project", "access", "endpoint_url"}
_ANONYMOUS = {"skip_signature": True, "bearer_token": "none"}  # without a token, a write would look for one
_ASK_AGAIN = timedelta(minutes=6)  # obstore asks some minutes early; gcsfs renews 5 minutes early


def connect(url: str, options: Options, policy: Policy) -> Client:
    given = stated(options)
    require_known(given, _KNOWN)
    config = {**_endpoint(given), **_credentials(given)}
    return Bucket(functools.partial(GCSStore, split_url(url)[1], **config), policy)


def has_gcsfs() -> bool:
    return importlib.util.find_spec("gcsfs") is not None


def _endpoint(given: Options) -> dict[str, Any]:
    endpoint = given.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST") or "default"
    if endpoint == "default":
        return {}
    if has_gcsfs():
        raise UnsupportedError("an emulator may speak only the JSON protocol, and obstore speaks XML")
    return {"base_url": endpoint if "://" in endpoint else f"http://{endpoint}"}


def _credentials(given: Options) -> dict[str, Any]:
    token = given.get("token")
    if token == "anon":
        return _ANONYMOUS
    if has_gcsfs():
        return _as_gcsfs_would(given)
    if token not in (None, "google_default", "cloud"):
        raise UnsupportedError("only gcsfs takes this kind of token")
    return {}


def _as_gcsfs_would(given: Options) -> dict[str, Any]:
    from gcsfs.core import DEFAULT_PROJECT
    from gcsfs.credentials import GoogleCredentials

    project, access = given.get("project", DEFAULT_PROJECT), given.get("access", "full_control")
    found = GoogleCredentials(project, access, given.get("token"))
    if found.credentials is None:
        return _ANONYMOUS

    async def provide() -> dict[str, Any]:
        await background.in_thread(found.maybe_refresh)
        return {"token": found.credentials.token, "expires_at": datetime.now(UTC) + _ASK_AGAIN}

    return {"credential_provider": provide}
