"""S3 through obstore, with the options that s3fs takes and the credentials that it would find."""

import importlib.util
import os
import urllib.error
import urllib.request
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from obstore.store import S3Store

from pipeline.files import background
from pipeline.files.clients import failures
from pipeline.files.clients.base import Client, Options, UnsupportedError, split_url
from pipeline.files.clients.objects import Bucket
from pipeline.files.clients.options import require_known, stated
from pipeline.files.retry import Policy

# s3fs's options, with `client_kwargs` and `config_kwargs` laid flat, and obstore's names for them.
_NAMES = {
    **dict.fromkeys(("key", "username", "aws_access_key_id"), "access_key_id"),
    **dict.fromkeys(("secret", "password", "aws_secret_access_key"), "secret_access_key"),
    **dict.fromkeys(("token", "aws_session_token"), "session_token"),
    "endpoint_url": "endpoint",
    "region_name": "region",
    "anon": "skip_signature",
    "requester_pays": "request_payer",
    "profile": "profile",
}
# These tune what the retry policy, or the limit on requests, now decides.
_SUPERSEDED = {"max_pool_connections", "retries", "cache_regions", "default_block_size", "default_cache_type"}
_KEYS = ("access_key_id", "secret_access_key", "session_token")
_REGION = "x-amz-bucket-region"
_ASK_AGAIN = timedelta(minutes=7)  # obstore asks 5 minutes early; botocore renews 10 minutes early


def connect(url: str, options: Options, policy: Policy) -> Client:
    bucket, config = split_url(url)[1], _translate(options)
    if ":" in bucket or "?versionId=" in url:
        raise UnsupportedError("obstore takes neither an access point nor a version in a URL")
    # Left among its settings, obstore would mix them with keys and tokens from the environment.
    key, secret, token = (config.pop(name, None) for name in _KEYS)
    if bool(key) != bool(secret) and not config.get("skip_signature"):
        raise PermissionError("storage_options has only one of 'key' and 'secret'")
    client_options: dict[str, Any] = {}
    if importlib.util.find_spec("botocore"):
        config, client_options = _as_botocore_would(config, needs_keys=not key)
    elif config.pop("profile", None) or (os.environ.get("AWS_PROFILE") and not key):
        raise UnsupportedError("only botocore reads AWS profiles")
    if key:
        config["credential_provider"] = _provider(lambda: (key, secret, token))
    return _S3(bucket, config, policy, client_options)


def _translate(options: Options) -> dict[str, Any]:
    flat = {**options, **(options.get("client_kwargs") or {}), **(options.get("config_kwargs") or {})}
    given = stated(flat)
    require_known(given, {*_NAMES, *_SUPERSEDED, "client_kwargs", "config_kwargs"})
    return {_NAMES[name]: value for name, value in given.items() if name in _NAMES}


def _as_botocore_would(given: dict[str, Any], needs_keys: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Adds what profiles, single sign-on and the files in ~/.aws say, of which obstore knows nothing."""
    import botocore.config
    import botocore.session

    session = botocore.session.Session(profile=given.get("profile"))
    unsigned = botocore.config.Config(signature_version=botocore.UNSIGNED)
    client = session.create_client("s3", given.get("region"), endpoint_url=given.get("endpoint"), config=unsigned)
    endpoint, region = client.meta.endpoint_url, client.meta.region_name
    if (client.meta.config.s3 or {}).keys() & {"use_accelerate_endpoint", "addressing_style"}:
        raise UnsupportedError("obstore does not follow the S3 settings of an AWS profile")
    config = {name: value for name, value in given.items() if name != "profile"}
    config["region"] = "us-east-1" if region == "aws-global" else region
    if endpoint not in ("https://s3.amazonaws.com", f"https://s3.{region}.amazonaws.com"):
        config["endpoint"] = endpoint
    if needs_keys and not given.get("skip_signature"):
        config["credential_provider"] = _provider(_find_credentials(session).get_frozen_credentials)
    bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    return config, {"root_certificate": Path(bundle).read_bytes()} if bundle and endpoint.startswith("https") else {}


def _find_credentials(session: Any) -> Any:
    credentials = session.get_credentials()
    if credentials is None or not all(credentials.get_frozen_credentials()[:2]):
        raise PermissionError("no AWS credentials were found; for a public bucket pass storage_options={'anon': True}")
    return credentials


def _provider(get_keys: Callable[[], tuple[Any, ...]]) -> Callable[[], Awaitable[dict[str, Any]]]:
    async def provide() -> dict[str, Any]:
        key, secret, token, *_ = await background.in_thread(get_keys)
        expiry = datetime.now(UTC) + _ASK_AGAIN
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    return provide


class _S3(Bucket):
    """Follows the bucket to its region, as botocore does and obstore does not."""

    def __init__(self, name: str, config: dict[str, Any], policy: Policy, client_options: dict[str, Any]) -> None:
        self._name, self._config = name, config
        self._knows_region = self._has_moved = False
        self._find_region = background.SingleFlight(self._move)
        super().__init__(self._new_s3_store, policy, client_options)

    def _new_s3_store(self, **settings: Any) -> S3Store:
        if "endpoint" in self._config:  # or AWS_ENDPOINT_URL_S3 would win
            settings["aws_endpoint_url_s3"] = self._config["endpoint"]
        # Not every store that speaks S3 can delete in bulk.
        return S3Store(self._name, **self._config, **settings, disable_bulk_delete=True)

    async def adapt(self, error: Exception) -> bool:
        if failures.status_of(error) != 400 and "BareRedirect" not in str(error):
            return False
        if not self._knows_region:
            await self._find_region()
        return self._has_moved

    async def _move(self) -> None:
        try:
            region = await background.in_thread(self._ask_region)
        except OSError as error:
            if failures.judge(error).may_pass:  # then the request is tried again, and so is this
                raise
            return
        self._knows_region = bool(region)
        if region and region != self._config.get("region"):
            self._config["region"], self._has_moved = region, True
            self.close()

    def _ask_region(self) -> str | None:
        endpoint = self._config.get("endpoint") or os.environ.get("AWS_ENDPOINT_URL") or "https://s3.amazonaws.com"
        request = urllib.request.Request(f"{endpoint.rstrip('/')}/{self._name}", method="HEAD")
        try:
            answer = urllib.request.urlopen(request, timeout=self._policy.stall)
        except urllib.error.HTTPError as refusal:  # which names the region too
            if _REGION not in refusal.headers:
                refusal.close()
                raise
            answer = refusal
        with answer:
            return str(answer.headers.get(_REGION, "")) or None
