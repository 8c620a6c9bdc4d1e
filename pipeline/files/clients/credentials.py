"""Tells cheaply whether credentials that were found outside the program may have changed."""

import contextlib
import os
from collections.abc import Hashable

from pipeline.files import redaction
from pipeline.files.clients.base import Options, split_url

_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_")
# What login tools write, by the variable that moves it.
_FILES = {
    "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials",
    "AWS_CONFIG_FILE": "~/.aws/config",
    "GOOGLE_APPLICATION_CREDENTIALS": "~/.config/gcloud/application_default_credentials.json",
}


def are_looked_up(url: str, options: Options) -> bool:
    """False if the URL or the options hold all that there is."""
    scheme = split_url(url)[0]
    if scheme in ("gs", "gcs"):  # its token names a file, or a way to find one
        return options.get("token") != "anon"
    is_cloud = scheme in ("s3", "s3a", "az", "abfs", "abfss")
    return is_cloud and not options.get("anon") and not any(redaction.secret_values(options))


def environment() -> Hashable:
    """The variables that clients read."""
    return frozenset((name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS))


def fingerprint() -> Hashable:
    """Changes when those variables or the files of credentials do."""
    stamps = []
    for variable, default in _FILES.items():
        with contextlib.suppress(OSError):
            found = os.stat(os.path.expanduser(os.environ.get(variable, default)))
            stamps.append((found.st_ino, found.st_size, found.st_mtime_ns))
    return environment(), tuple(stamps)
