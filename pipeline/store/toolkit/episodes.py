"""Reads a dataset's episodes in the form that the writer takes, so that encoded values can keep their bytes."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.codecs.encoded import from_records
from pipeline.store.codecs.video.value import EncodedVideo
from pipeline.store.format import earlier
from pipeline.store.format.links import LinkSettings
from pipeline.store.format.manifest import FPS, PADDED, PARENTS
from pipeline.store.format.snapshot import Snapshot
from pipeline.store.read.datasets import DatasetGroup
from pipeline.store.read.fetcher import run_all
from pipeline.store.read.read import Read
from pipeline.store.read.request import Request
from pipeline.store.read.store import Store
from pipeline.store.read.undecoded import Undecoded


class StoredEpisodes:
    """A dataset as a conversion's input. A pickled copy has the same episodes, whatever was appended since.

        stored = StoredEpisodes(locate("data/robot"))
        stored.read(0, stored.fields, range(stored.lengths[0]))

    Args:
        directory: Where the dataset is.
        snapshot: An earlier state of it to keep to. By default, the dataset as it is now.
        links: Where its linked files are.
    """

    def __init__(
        self, directory: Location, snapshot: Snapshot | None = None, links: LinkSettings | None = None
    ) -> None:
        self._store = Store(directory, snapshot, None, links)
        self.directory, self.checksum = directory, self._store.manifest.checksum
        self._datasets = DatasetGroup([self._store])
        self.fields, self.attributes = self._store.layout.fields, self._store.manifest.attributes
        self.lengths: Array = self._store.table["length"]
        self.ids: Array = self._store.table["id"]
        self.fps, self.encoding = self._store.fact(FPS), self._store.manifest.encoding
        self.parents = self._store.fact(PARENTS)  # an episode that is no clip has its own id here
        self.lacks_parents = bool(earlier.may_be_clips(self._store.manifest.additions))
        self.padded = {name: self._store.fact(PADDED + name) for name in self._store.padded_fields}
        steps = max(int(self.lengths.sum()), 1)
        stored, linked = self._store.manifest.stored_bytes, self._store.manifest.linked_bytes
        self.stored_step_bytes = {name: (size + linked.get(name, 0)) // steps for name, size in stored.items()}

    @classmethod
    def of(cls, store: Store) -> "StoredEpisodes":
        """The episodes that an open `store` has: `StoredEpisodes.of(segment.datasets.stores[0])`."""
        return cls(store.directory, store.snapshot, store.link_settings)

    @property
    def origins(self) -> Array:
        """Where each episode came from, as in `stored.origins[3]`."""
        return self._store.origins

    def place_of(self, episode: int) -> str:
        """The dataset and the number of an `episode`, for messages: `stored.place_of(3)`."""
        return f"{self.directory}, episode {episode}"

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredEpisodes, (self._store.directory, self._store.snapshot, self._store.link_settings)

    def read(self, episode: int, names: Iterable[str], steps: range, decode: Collection[str] = ()) -> dict[str, Any]:
        """An episode's values by field. Image files and video packets stay encoded.

            stored.read(3, ["video", "level"], range(16), decode=["video"])

        Args:
            episode: Its number in the dataset.
            names: The fields to read.
            steps: The consecutive steps to read of the per-step fields.
            decode: Fields that must come as arrays, however they are stored.
        """
        numbers = np.arange(steps.start, steps.stop)
        values = {name: None if name in decode else self._encoded(episode, name, numbers) for name in names}
        plain = [name for name, value in values.items() if value is None]
        return values | self._decoded(episode, plain, numbers)

    def _encoded(self, episode: int, name: str, steps: Array) -> Any | None:
        """The values as they are stored, or None if the writer has no type for that. Each such type is made here."""
        field = self.fields[name]
        wanted = steps if field.per_step else np.zeros(1, np.int64)
        if field.coder.holds_video and len(steps):
            return EncodedVideo(Undecoded(self._datasets, episode, name, steps).clips(), codec=field.codec)
        if field.coder.holds_images:
            files = Undecoded(self._datasets, episode, name, wanted).files()
            return from_records(files, field.dtype, field.shape[2])
        return None

    def _decoded(self, episode: int, names: list[str], steps: Array) -> dict[str, Any]:
        row = steps[None]
        wanted = {name: row if self.fields[name].per_step else None for name in names}
        out = {name: self.fields[name].empty((1,) if given is None else row.shape) for name, given in wanted.items()}
        run_all([Read.of(self._datasets, Request(np.array([episode]), wanted))], out)
        return {name: values[0] for name, values in out.items()}

    def close(self) -> None:
        """Closes the open shards. After `stored.close()`, a `read` opens them again."""
        self._datasets.close()
