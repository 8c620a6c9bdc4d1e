"""An open dataset: its manifest and its index."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import numpy as np

from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.files.cache import Cache
from pipeline.files.location import Location
from pipeline.store.format import index, manifest
from pipeline.store.format.edition import Edition
from pipeline.store.format.fields import Field
from pipeline.store.format.manifest import Manifest

T = TypeVar("T")


class Store:
    """Opening reads the manifest and the episode table, and no shard. Threads may share it.

    With `edition`, it has the episodes of an earlier store, whatever was appended since.
    """

    def __init__(self, directory: Location, edition: Edition | None = None, cache: Cache | None = None) -> None:
        self.cache = cache
        self.directory, self._index = directory, directory / manifest.INDEX
        self.manifest, self.table = self._read_index(
            self._locate(edition), edition, lambda found: index.read_table(self._index, found)
        )
        self.layout = self.manifest.layout
        self._columns: dict[str, Array] = {}

    @cached_property
    def edition(self) -> Edition:
        return Edition.of(self.manifest)

    def _locate(self, edition: Edition | None) -> Manifest:
        current = manifest.read_dataset(self.directory)
        if found := edition.within(current) if edition else current:
            return found
        raise self.replaced()

    def replaced(self) -> DataError:
        return DataError(f"{self.directory} was replaced after this source was opened. Open it again.")

    def _read_index(
        self, known: Manifest, edition: Edition | None, read: Callable[[Manifest], T]
    ) -> tuple[Manifest, T]:
        """A writer may have moved the sections since `known` was read. Then the manifest says where to."""
        while True:
            try:
                return known, read(known)
            except (DataError, OSError):
                tried, known = known, self._locate(edition)
                if known == tried:
                    raise

    def was_replaced(self) -> bool:
        try:
            current = self.edition.within(manifest.read_dataset(self.directory))
        except (DataError, UsageError, OSError):
            return False
        return current is None or current.shards != self.manifest.shards

    @property
    def fps(self) -> Array:
        if manifest.FPS not in self.manifest.columns:
            return np.full(len(self.table), np.nan)
        return self.column(manifest.FPS, index.FPS_FIELD)

    def column(self, name: str, field: Field) -> Array:
        if name not in self._columns:
            _, data = self._read_index(
                self.manifest, self.edition, lambda found: index.read_section(self._index, found.columns[name])
            )
            self._columns[name] = index.parse_column(self._index, data, field, len(self.table))
        return self._columns[name]
