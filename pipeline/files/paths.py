"""Turns the paths and URLs that users give into locations."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.base.errors import UsageError
from pipeline.files import redaction
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.files.remote import Remote

PathLike = str | os.PathLike[str]
Paths = PathLike | Iterable[PathLike]


def locate(path: PathLike | Location, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Resolves a local path now, so that a later `chdir` cannot move it."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise UsageError(f"Expected a path or a URL, but found {path!r}.")
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        shown, hidden = redaction.split(text.rstrip("/"))
        return Remote(shown, dict(storage_options or {}), hidden)
    text = os.path.expanduser(text)
    # After a symbolic link, ".." is not the parent that the text shows.
    return Local(os.path.realpath(text) if ".." in text.split("/") else os.path.abspath(text))


def locate_all(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """Takes one path or several."""
    listed: Any = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else paths
    return [locate(path, storage_options) for path in listed]
