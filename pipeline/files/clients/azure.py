"""Azure's blob storage through obstore, with the options that adlfs takes."""

import functools
import importlib.util
import os
from typing import Any

from obstore.store import AzureStore

from pipeline.files.clients.base import Client, Options, UnsupportedError, split_url
from pipeline.files.clients.objects import Bucket
from pipeline.files.clients.options import require_known, stated
from pipeline.files.retry import Policy

_CREDENTIALS = {"account_key", "sas_key", "client_secret", "skip_signature"}
_NAMES = {
    **{name: name for name in ("account_name", "account_key", "client_id", "client_secret", "tenant_id")},
    **{"sas_token": "sas_key", "anon": "skip_signature"},
    **{"AccountName": "account_name", "AccountKey": "account_key"},
    **{"SharedAccessSignature": "sas_key", "BlobEndpoint": "endpoint"},
}
_USUAL = {("DefaultEndpointsProtocol", "https"), ("EndpointSuffix", "core.windows.net")}


def connect(url: str, options: Options, policy: Policy) -> Client:
    config = _translate(options)
    if not any(config.get(name) for name in _CREDENTIALS) and importlib.util.find_spec("adlfs"):
        raise UnsupportedError("adlfs finds credentials in more places")
    container, _, host = split_url(url)[1].partition("@")
    if host:
        config["account_name"] = host.partition(".")[0]
    return Bucket(functools.partial(AzureStore, container, **config), policy)


def _translate(options: Options) -> dict[str, Any]:
    given = stated(options)
    of_environment = None if given.keys() & _NAMES.keys() else os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if text := given.pop("connection_string", of_environment):
        parts = dict(part.partition("=")[::2] for part in text.split(";") if part)
        # With an endpoint, the parts that do not name it say nothing about blobs.
        given |= {
            name: value
            for name, value in parts.items()
            if name in _NAMES or not ("BlobEndpoint" in parts or (name, value) in _USUAL)
        }
    require_known(given, _NAMES.keys())
    return {_NAMES[name]: value for name, value in given.items()}
