"""Decoded frames in a cache: an entry for each shard, field and recipe, with a block for each of the shard's frames."""

import abc
import functools
import importlib.metadata
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pipeline.base.dtypes import ValueType
from pipeline.base.lazy import cached_property
from pipeline.base.locks import PortableLock
from pipeline.base.types import Array, Bytes
from pipeline.files.cache import ASK_AGAIN_AFTER, Cache, Shelf
from pipeline.files.checked_blocks import CHECK, CheckedBlocks
from pipeline.files.copies import Copy
from pipeline.files.local import Local
from pipeline.files.storage.base import StoredFile
from pipeline.files.storage.readahead import Readahead
from pipeline.store.codecs.video.decoding import import_av
from pipeline.store.read.store import Store

_MAKERS_OF_PIXELS = ("episode-pipeline", "av", "cykooz.resizer", "imagecodecs", "pillow", "simplejpeg")


class Writers(NamedTuple):
    """Each puts a recipe's result into an `out` of (1, ...). They serve the thread that made them."""

    of_frame: Callable[[Array, Array], None]  # from (1, height, width, channels)
    of_file: Callable[[Bytes, Array], None]


class FrameChange(abc.ABC):
    """What is done to each of a field's frames before it is kept. A frame of zeros must give zeros."""

    result: ValueType
    channels_first: bool | None
    identity: str  # equal only for recipes that give the same pixels, and empty if it does nothing

    @abc.abstractmethod
    def writers(self) -> Writers: ...


class CachedField(NamedTuple):
    """A read gives such a field as its recipe makes it, also from a dataset that has no need of the cache."""

    cache: "FrameCache"
    recipe: FrameChange


class Use(NamedTuple):
    store: Store
    field: str
    recipe: FrameChange


class FrameEntries:
    """Those of one use. To the cache they are a dataset of their own, which is evicted once nobody has that use."""

    def __init__(self, cache: Cache, use: Use) -> None:
        store, field = use.store, use.store.layout.fields[use.field]
        self._cache, self._store, self._per_step = cache, store, field.per_step
        self.block = use.recipe.result.nbytes + CHECK
        self._edges = np.cumsum([0, *(shard.episodes for shard in store.manifest.shards)])  # in episodes
        versions = _versions(field.coder.holds_video)
        self._pixels = f"{use.field!r} {field} {store.layout.groups} {use.recipe.identity} {versions}"
        self._name = f"{store.manifest.shards[0].checksum} {self._pixels}"
        self.release()

    def release(self) -> None:
        self.open: dict[int, CheckedBlocks] = {}  # by shard
        self._shelf: Shelf | None = None
        self._refused_at = -math.inf

    @cached_property
    def _firsts(self) -> Array:
        """The number of each episode's first frame in the dataset, and then their count."""
        lengths = self._store.table["length"]
        return np.append(0, lengths.cumsum(dtype=np.int64)) if self._per_step else np.arange(len(lengths) + 1)

    @cached_property
    def _identities(self) -> list[str]:
        """By content. An episode's id would not do, since a dataset that is derived from another inherits those."""
        firsts, edges, identities = self._firsts, self._edges, []
        for shard, low, high in zip(self._store.manifest.shards, edges, edges[1:], strict=False):
            places = xxhash.xxh3_64_hexdigest((firsts[low : high + 1] - firsts[low]).tobytes())
            identities.append(f"{shard.checksum} {shard.size} {places} {self._pixels}")
        return identities

    @cached_property
    def _sizes(self) -> dict[str, int]:
        counts = np.diff(self._firsts[self._edges]).tolist()
        return {identity: count * self.block for identity, count in zip(self._identities, counts, strict=True)}

    @cached_property
    def readahead(self) -> Readahead:
        paths = [self._cache.entry(self._name, identity) for identity in self._identities]
        return Readahead([StoredFile(Local(str(path.parent)), path.name, 0) for path in paths])

    def places(self, episodes: Array) -> tuple[Array, Array]:
        """The shard of each of the dataset's episodes, and the block of its first frame there."""
        shards = self._edges.searchsorted(episodes, side="right") - 1
        return shards, self._firsts[episodes] - self._firsts[self._edges[shards]]

    def hold(self) -> None:
        """Keeps other datasets from evicting them."""
        if self._shelf is None and time.monotonic() - self._refused_at > ASK_AGAIN_AFTER:
            with self._cache.only_slower():
                self._shelf = Shelf(self._cache, self._name, self._sizes, self.block)
            self._refused_at = -math.inf if self._shelf else time.monotonic()

    def admit(self, shards: Collection[int]) -> None:
        """Opens these shards' entries, and makes those that there is room for."""
        if (shelf := self._shelf) is None:
            return
        identities = {shard: self._identities[shard] for shard in sorted(shards)}
        wanted, found = {identity: self._sizes[identity] for identity in identities.values()}, dict[str, Copy]()
        # Asking for room goes through all entries, which a full cache must not do for every batch.
        if time.monotonic() - self._refused_at > ASK_AGAIN_AFTER:
            with self._cache.only_slower():
                found = shelf.admit(wanted)
            if len(found) < len(wanted):
                self._refused_at = time.monotonic()
        with self._cache.only_slower():
            found = found or shelf.existing(wanted)
            self.open |= {shard: CheckedBlocks(found[own], own) for shard, own in identities.items() if own in found}


class FrameCache:
    """One reader's hold on a cache, for all its uses. Threads may share it. A failing disk only makes it miss."""

    def __init__(self, cache: Cache, uses: Sequence[Use]) -> None:
        self._cache, self._uses, self._lock, self._failed_at = cache, uses, PortableLock(), -math.inf
        self._entries = {(use.store, use.field, use.recipe.identity): FrameEntries(cache, use) for use in uses}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameCache, (self._cache, self._uses)

    def entries_of(self, use: Use) -> FrameEntries | None:
        return self._entries.get((use.store, use.field, use.recipe.identity))

    def opened(self, entries: FrameEntries, shards: set[int]) -> dict[int, CheckedBlocks]:
        """By shard, with those of `shards` that have room."""
        if not shards <= entries.open.keys():
            with self._lock.held:
                for own in self._entries.values():  # or the first to ask for room would evict the others
                    own.hold()
                if lacking := shards - entries.open.keys():
                    entries.admit(lacking)
        return entries.open

    def release(self) -> None:
        """Lets other datasets take the room, until the next read."""
        with self._lock.held:
            for entries in self._entries.values():
                entries.release()

    @property
    def takes_writes(self) -> bool:
        return time.monotonic() - self._failed_at > ASK_AGAIN_AFTER

    def attempt(self, operation: Callable[..., bool | None], *arguments: Any) -> bool:
        """Calls a method of an entry. It gives False if the disk fails."""
        try:
            return bool(operation(*arguments))
        except FileNotFoundError:  # somebody has cleared the cache
            self.release()
        except OSError as error:
            self._failed_at = time.monotonic()
            self._cache.warn_once(error)
        return False


@functools.cache
def _versions(of_video: bool) -> str:
    # A PyAV that was built from source uses the system's FFmpeg.
    return f"{list(map(_version, _MAKERS_OF_PIXELS))} {import_av().library_versions if of_video else ''}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
