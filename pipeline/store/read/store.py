"""An open dataset: its manifest and its index."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from pipeline.base.errors import DataError, UsageError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.files.cache import Cache
from pipeline.files.location import Location
from pipeline.files.storage.base import Storage
from pipeline.store.format import facts, history, index, links
from pipeline.store.format.fields import Field
from pipeline.store.format.links import LinkSettings
from pipeline.store.format.manifest import LINKS, ORIGINS, PADDED, PARENTS, Manifest
from pipeline.store.format.snapshot import Snapshot
from pipeline.store.read.linked_files import LinkedRoot

T = TypeVar("T")

_with_clips: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()


def open_dataset_with_clip(id: int) -> Location | None:
    """An id alone cannot show that it is a clip's, but whoever passes one on has its dataset open."""
    for store in filter(None, (ref() for ref in _with_clips.valuerefs())):
        with contextlib.suppress(DataError, UsageError, OSError):  # one that is gone is not being copied
            if id in store.clip_ids:
                return store.directory
    return None


class Store:
    """Opening reads the manifest, the episode table and any list of linked files, and no shard.

    Threads may share it. With `snapshot`, it has the episodes of an earlier store, whatever was appended since.
    """

    def __init__(
        self,
        directory: Location,
        snapshot: Snapshot | None = None,
        cache: Cache | None = None,
        link_settings: LinkSettings | None = None,
    ) -> None:
        self.cache, self.link_settings = cache, link_settings or LinkSettings()
        self.directory = directory
        self.manifest, self.table = self._read_index(
            self._locate(snapshot), snapshot, lambda found: index.read_table(directory / found.index, found)
        )
        self.layout = self.manifest.layout
        self._columns: dict[str, Array] = {}
        self.storages: list[weakref.ref[Storage]] = []  # all that read its shards, so that they can be closed
        self.linked = self._linked_roots() if LINKS in self.manifest.columns else []
        if PARENTS in self.manifest.columns:
            _with_clips[id(self)] = self

    def _linked_roots(self) -> list[LinkedRoot]:
        def read(found: Manifest) -> links.Listed:
            file = self.directory / found.index
            return links.parse(index.read_section(file, found.columns[LINKS]), file)

        _, listed = self._read_index(self.manifest, self.snapshot, read)
        roots = links.roots(listed, self.directory, self.link_settings)
        return [LinkedRoot(roots[root], files, self.cache) for root, files in listed.items() if files]

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.directory, self.snapshot, self.cache, self.link_settings)

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot.of(self.manifest)

    def _locate(self, snapshot: Snapshot | None) -> Manifest:
        current = history.read_dataset(self.directory)
        if found := snapshot.within(current) if snapshot else current:
            return found
        raise self.replaced()

    def replaced(self) -> DataError:
        return DataError(f"{self.directory} was replaced after this source was opened. Open it again.")

    def _read_index(
        self, known: Manifest, snapshot: Snapshot | None, read: Callable[[Manifest], T]
    ) -> tuple[Manifest, T]:
        """A change may have replaced the index since `known` was read. Then the newest manifest names the new one."""
        while True:
            try:
                return known, read(known)
            except (DataError, OSError):
                tried, known = known, self._locate(snapshot)
                if known == tried:
                    raise

    def was_replaced(self) -> bool:
        try:
            current = self.snapshot.within(history.read_dataset(self.directory))
        except (DataError, UsageError, OSError):
            return False
        return current is None or current.shards != self.manifest.shards

    def fact(self, name: str) -> Array:
        """Each episode's rate, parent or padding, by the name of its section."""
        if name not in self.manifest.columns:
            return facts.without_section(name, self.table, self.manifest)
        return self.column(name, facts.field_of(name))

    @cached_property
    def clip_ids(self) -> frozenset[int]:
        return frozenset(self.table["id"][self.table["id"] != self.fact(PARENTS)].tolist())

    @cached_property
    def origins(self) -> Array:
        if ORIGINS not in self.manifest.columns:
            return np.full(len(self.table), "", object)

        def read(found: Manifest) -> Array:
            return index.read_origins(self.directory / found.index, found.columns[ORIGINS], len(self.table))

        return self._read_index(self.manifest, self.snapshot, read)[1]

    def name_of(self, episode: int) -> str:
        """What every message calls an episode. It may be one about a store that cannot be reached."""
        with contextlib.suppress(DataError, UsageError, OSError):
            if origin := self.origins[episode]:
                return f"episode {episode} (from {origin})"
        return f"episode {episode}"

    @property
    def padded_fields(self) -> list[str]:
        return [name.removeprefix(PADDED) for name in facts.names_in(self.manifest) if name.startswith(PADDED)]

    def column(self, name: str, field: Field) -> Array:
        if name not in self._columns:

            def read(found: Manifest) -> Array:
                file = self.directory / found.index
                return index.parse_column(file, index.read_section(file, found.columns[name]), field, len(self.table))

            _, self._columns[name] = self._read_index(self.manifest, self.snapshot, read)
        return self._columns[name]
