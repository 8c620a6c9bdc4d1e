"""The episodes of one dataset."""

import numpy as np

from pipeline.base.types import Array
from pipeline.files.cache import Cache
from pipeline.files.location import Location
from pipeline.sources.backing import Backing
from pipeline.store.format.edition import Edition
from pipeline.store.read.reader import Reader
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.store import Store


class Stored(Backing):
    def __init__(self, directory: Location, edition: Edition | None = None, cache: Cache | None = None) -> None:
        self.store = Store(directory, edition, cache)
        self._reader = Reader([self.store])
        self.path, self.fields = directory.path, self.store.layout.fields
        self.attributes, self.executor = self.store.manifest.attributes, self._reader.executor

    def __len__(self) -> int:
        return len(self.store.table)

    @property
    def lengths(self) -> Array:
        return self.store.table["length"]

    @property
    def ids(self) -> Array:
        return self.store.table["id"]

    @property
    def earlier_sizes(self) -> list[int]:
        return [append.first for append in self.store.manifest.appends if append.first < len(self)]

    @property
    def fps(self) -> Array:
        return self.store.fps

    def in_store(self) -> tuple[Store, Array]:
        return self.store, np.arange(len(self))

    def plan(self, request: Request) -> Reading:
        return self._reader.plan(request)

    def scales(self, field: str) -> bool:
        return self._reader.scales(field)

    def close(self) -> None:
        self._reader.close()

    def __reduce__(self) -> tuple[type["Stored"], tuple[Location, Edition, Cache | None]]:
        return Stored, (self.store.directory, self.store.edition, self.store.cache)
