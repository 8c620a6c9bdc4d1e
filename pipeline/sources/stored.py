"""The episodes of one dataset."""

from collections.abc import Mapping

from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.sources.backing import Backing
from pipeline.store.read.request import Request
from pipeline.store.read.store import Store


class Stored(Backing):
    def __init__(self, directory: Location) -> None:
        self.store = Store(directory)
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

    def read_into(self, request: Request, out: Mapping[str, Array]) -> int:
        return self.store.read_into(request, out)

    def scales(self, field: str) -> bool:
        return self.store.scales(field)

    def close(self) -> None:
        self.store.shards.fetcher.release()

    def __getstate__(self) -> tuple[Location, str]:
        return self.store.directory, self.store.manifest.checksum

    def __setstate__(self, state: tuple[Location, str]) -> None:
        directory, checksum = state
        Stored.__init__(self, directory)
        if self.store.manifest.checksum != checksum:
            raise DataError(f"{directory} was replaced after this source was opened. Open it again.")
