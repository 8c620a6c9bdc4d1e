"""The index's list of the files in which linked video lies, and where those are from the dataset."""

import json
import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from pipeline.base import jsonfile
from pipeline.base.errors import DataError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.files.paths import Paths, locate, locate_all
from pipeline.store.codecs.video.linked import LinkedFile

Listed = dict[str, dict[int, tuple[str, int]]]  # by root and key, each file's name and size


@dataclass(frozen=True)
class LinkSettings:
    """What a reader is told of linked files: the `places` to which they have moved, and how to reach their store."""

    places: tuple[Location, ...] = ()
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, linked_root: Paths | None, storage_options: Mapping[str, Any] | None = None) -> "LinkSettings":
        """From users' arguments: `LinkSettings.of("/mnt/recordings")`."""
        places = () if linked_root is None else locate_all(linked_root, storage_options)
        return cls(tuple(places), dict(storage_options or {}))


def key_of(root: str, file: LinkedFile) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps([root, file.name, file.size, file.identity]).encode())


def to_section(listed: Listed) -> bytes:
    """A line for each root, so that sections can be joined end to end."""
    lines = ({"root": root, "files": [[key, *file] for key, file in files.items()]} for root, files in listed.items())
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines).encode()


def parse(section: bytes, file: Location) -> Listed:
    listed: Listed = {}
    try:
        for line in map(json.loads, section.splitlines()):
            files = {int(key): (str(name), int(size)) for key, name, size in line["files"]}
            listed.setdefault(str(line["root"]), {}).update(files)
    except jsonfile.MALFORMED as error:
        raise DataError(f"{file} holds a malformed list of linked files. Restore it from a copy.") from error
    return listed


def stored_root(root: Location, dataset: Location) -> str:
    """Relative to the dataset, if they lie on one machine or in one bucket."""
    (store, path), (own_store, own_path) = _split(root), _split(dataset)
    if store != own_store or "?" in path + own_path:
        return root.path
    if store:
        return posixpath.relpath(path, own_path)
    # ".." leads on from where a symbolic link points. One below their common folder may move with them, or may not.
    common = os.path.commonpath([path, own_path])
    ways = os.path.realpath(path), os.path.join(os.path.realpath(common), os.path.relpath(path, common))
    return min((os.path.relpath(way, os.path.realpath(own_path)) for way in ways), key=lambda way: way.count("../"))


def roots(listed: Listed, dataset: Location, settings: LinkSettings) -> dict[str, Location]:
    """Where each stored root is now."""
    usual = {root: _resolved(root, dataset, settings) for root in listed}
    if not settings.places or not usual:
        return usual
    if len(usual) == len(settings.places) == 1:
        return dict.fromkeys(usual, settings.places[0])
    # Appends have several. A place may be one of them, or a folder above, and the others may not have moved.
    found = {}
    for root, old in usual.items():
        parts = _split(old)[1].strip("/").split("/")
        tails = ["/".join(parts[at:]) for at in range(len(parts))]
        candidates = [place / tail for place in settings.places for tail in tails] + [*settings.places, old]
        found[root] = next((own for own in candidates if _holds(own, listed[root].values())), settings.places[0])
    return found


def _holds(root: Location, files: Iterable[tuple[str, int]]) -> bool:
    name, size = next(iter(files))
    return (stat := (root / name).stat()) is not None and stat.size == size


def _resolved(root: str, dataset: Location, settings: LinkSettings) -> Location:
    store, path = _split(dataset)
    if "://" in root:
        # A dataset must not make its reader send one server's token to another.
        is_trusted = not store or root.startswith(f"{store}/" if store.startswith("http") else store.split("//")[0])
        return locate(root, (dataset.options or settings.storage_options) if is_trusted else None)
    if root.startswith("/"):
        return Local(root)
    whole = posixpath.normpath(posixpath.join(path if store else os.path.realpath(path), root))
    return replace(dataset, path=(store + whole).rstrip("/") or "/")


def _split(place: Location) -> tuple[str, str]:
    """Its bucket or server, which is "" for a disk, and the path there."""
    if isinstance(place, Local):
        return "", place.path
    scheme, _, rest = place.path.rpartition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}", f"/{path}"
