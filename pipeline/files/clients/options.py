"""What the clients ask of a URL and its options, to tell whether obstore can serve it."""

from collections.abc import Set
from typing import Any

from pipeline.files.clients.base import Options, UnsupportedError


def stated(options: Options) -> dict[str, Any]:
    """To fsspec, an option that is None is one that was left out."""
    return {name: value for name, value in options.items() if value is not None}


def require_known(options: Options, known: Set[str]) -> None:
    if others := options.keys() - known:
        raise UnsupportedError(f"obstore has no option {min(others)!r}")


def is_chain(url: str) -> bool:
    """Whether it has one file system on another, as "simplecache::s3://bucket" does."""
    return "::" in url.partition("[")[0]  # not in an IPv6 address
