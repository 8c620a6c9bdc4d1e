"""The episodes of one dataset."""

from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.sources.backing import Backing
from pipeline.store.format.edition import Edition
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.store import Store


class Stored(Backing):
    def __init__(self, directory: Location, edition: Edition | None = None) -> None:
        self.store = Store(directory, edition)
        self.path, self.fields = directory.path, self.store.layout.fields
        self.attributes, self.executor = self.store.manifest.attributes, self.store.shards.executor.name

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

    def plan(self, request: Request) -> Reading:
        return self.store.plan(request) if len(self) else lambda out: 0

    def scales(self, field: str) -> bool:
        return self.store.scales(field)

    def close(self) -> None:
        self.store.shards.fetcher.release()

    def __reduce__(self) -> tuple[type["Stored"], tuple[Location, Edition]]:
        return Stored, (self.store.directory, self.store.edition)
