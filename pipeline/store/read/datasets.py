"""One dataset, or several that are laid out alike, with their episodes numbered through. It is what a read reads."""

import bisect
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.files.storage.base import StoredFile
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.format.layout import ENTRY_BYTES, OFFSETS, Layout
from pipeline.store.read.columns import put_rows
from pipeline.store.read.linked_files import RootedFile
from pipeline.store.read.plan import ReadPlan, RowError, Target, group_table
from pipeline.store.read.ranges import Borders
from pipeline.store.read.request import Request
from pipeline.store.read.shards import Shards
from pipeline.store.read.store import Store


class DatasetGroup:
    """Threads may share it."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores, self.layout = stores, stores[0].layout
        self.firsts = np.cumsum([0, *(len(store.table) for store in stores)])  # each store's first episode, and the end
        self.table = np.concatenate([store.table for store in stores]) if len(stores) > 1 else stores[0].table
        counts = np.array([shard.episodes for store in stores for shard in store.manifest.shards], np.int64)
        self._first_in_shard = counts.cumsum() - counts
        files, cache = [file for store in stores for file in _files(store)], stores[0].cache
        has_indexed = any(group.is_indexed for group in self.layout.groups)
        borders = Borders([file.size for file in files], self.table["offset"], counts, has_indexed) if cache else None
        self.shards = Shards.of(files, cache, borders)
        self._groups, self.columns = group_table(self.layout), frozenset(self.layout.columns)
        self.targets = _targets(self.layout)
        self.compressed_images = {name for name, f in self.layout.fields.items() if f.is_image and f.coder.compresses}
        for store in stores:
            store.storages = [*filter(lambda ref: ref(), store.storages), weakref.ref(self.shards.storage)]

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetGroup, (self.stores,)

    def plan_rows(self, episodes: Array) -> ReadPlan:
        """A plan with a row for each of these episodes, and no reads yet."""
        shards = self._first_in_shard.searchsorted(episodes, side="right") - 1
        return ReadPlan(self._groups, self.table.take(episodes), shards, ())

    def scales(self, field: str) -> bool:
        """Whether the executor reads the field's values, and can thus scale them on the way."""
        return field in self.targets and self.targets[field][1].key == field

    @cached_property
    def step_bytes(self) -> dict[str, float]:
        """By field, the mean stored size of one step of its group."""
        sizes = {}
        for name, group in self.layout.group_of.items():
            steps = self.table["length"].sum() if group.per_step else len(self.table)
            stored = sum(store.manifest.stored_bytes.get(name, 0) for store in self.stores)
            stored += sum(store.manifest.linked_bytes.get(name, 0) for store in self.stores)
            sizes[name] = stored / max(int(steps), 1) if group.is_indexed else group.step_bytes
        return sizes

    @cached_property
    def distant_fields(self) -> frozenset[str]:
        """Those with linked video that is worth fetching ahead, wherever the shards lie."""
        distant = (store for store in self.stores if not all(root.is_on_a_disk for root in store.linked))
        return frozenset(name for store in distant for name in store.manifest.linked_bytes)

    def linked_file(self, episode: int, key: int) -> RootedFile:
        for root in self.stores[bisect.bisect(self.firsts, episode) - 1].linked:
            if key in root.numbers:
                return RootedFile(root, key)
        raise DataError("A video's directory names a file that the index does not list.")

    def fact(self, name: str) -> Array:
        return np.concatenate([store.fact(name) for store in self.stores])

    def owners(self, episodes: Array) -> Array:
        """The number of each episode's store, or -1 for -1."""
        return np.asarray(self.firsts.searchsorted(episodes, side="right") - 1)

    def copy_column(self, name: str, episodes: Array, out: Array | FrameSink) -> None:
        field, owners = self.layout.fields[name], self.owners(episodes)
        for owner in set(owners.tolist()) - {-1}:
            rows = (owners == owner).nonzero()[0]
            put_rows(out, rows, self.stores[owner].column(name, field)[episodes[rows] - self.firsts[owner]])

    def explained(self, error: RowError, plan: ReadPlan, request: Request) -> Exception:
        """The error for users, with the row's shard and episode."""
        owner = int(self.owners(request.episodes)[error.row])
        if error.kind is DataError and self.stores[owner].was_replaced():
            return self.stores[owner].replaced()
        store, stored = self.stores[owner], int(request.episodes[error.row] - self.firsts[owner])
        episode, way_past = f"episode {stored}", ""
        if error.kind is DataError:  # in an outage, asking for the origins would only double the wait
            episode = store.name_of(stored)
            way_past = f" A Loader gets past it with exclude=[{store.table['id'][stored]}]."
        shard = error.file or self.shards.storage.files[plan.shards[error.row]].location
        explained: Exception = error.kind(f"{shard}, {episode}: {error.problem}{way_past}")
        return explained

    def close(self) -> None:
        """Closes the datasets' files, also those that other groups have open. A later read opens them again."""
        for storage in {ref() for store in self.stores for ref in store.storages}:
            if storage:
                storage.release()
        for root in (root for store in self.stores for root in store.linked):
            root.release()


def _files(store: Store) -> list[StoredFile]:
    shards = store.manifest.shards
    return [StoredFile(store.directory, shard.name, shard.size, shard.checksum, shards[0].checksum) for shard in shards]


def _targets(layout: Layout) -> dict[str, tuple[int, Target]]:
    """By field, its group's number and its place in a step. For an indexed field, they are those of its offsets."""
    targets = {}
    for number, group in enumerate(group for group in layout.groups if not group.is_indexed):
        offset, has_offsets = 0, group.codec == OFFSETS
        for name in group.fields:
            size = ENTRY_BYTES if has_offsets else layout.fields[name].nbytes
            targets[name] = number, Target((OFFSETS, name) if has_offsets else name, offset, size)
            offset += size
    return targets
