"""A source as an input: some episodes of one dataset, or of several that are joined or concatenated."""

import pickle
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from converters.model.inputs import Input
from pipeline.base import hashing, kinds
from pipeline.base.errors import UsageError
from pipeline.sources.source import EpisodeSource
from pipeline.sources.table import AddedColumns
from pipeline.store.toolkit import PNG, VIDEO, Field, StoredEpisodes


def field_for_all(fields: list[Field]) -> Field:
    """The first, unless its codec would spoil the others' frames. `video` and `png` keep encoded ones as they are."""
    first = replace(fields[0], kind=kinds.strictest(*(field.kind for field in fields)))
    if not first.coder.is_lossy or all(field.codec == first.codec for field in fields):
        return first
    return replace(first, codec=(VIDEO if first.coder.holds_video else PNG).name)


def _checksum(added: AddedColumns) -> int:
    hasher = xxhash.xxh3_64(added.places.tobytes())
    for column in added.columns.values():
        for value in column:
            hasher.update(pickle.dumps(np.asarray(value)))
    return hasher.intdigest()


class StoredView:
    """What `StoredEpisodes` is to a dataset."""

    def __init__(self, source: EpisodeSource) -> None:
        if source.constraints.starts is not None or source.constraints.weights is not None:
            raise UsageError(
                "A dataset cannot hold the view's weights or selected starts. Convert the view from before those "
                "calls, and leave episodes out with select."
            )
        table = self._table = source.table
        self._stored = [list(map(StoredEpisodes.of, segment.datasets.stores)) for segment in table.segments]
        self.datasets = [own for stored in self._stored for own in stored]
        holders = [(own, s.fields) for s, stored in zip(table.segments, self._stored, strict=True) for own in stored]
        self.fields = {
            name: field_for_all([own.fields[name] for own, names in holders if name in names] or [field])
            for name, field in table.fields.items()
        }
        self.attributes, self.encoding = table.attributes, self.datasets[0].encoding
        self.lengths, self.ids, self.parents, self.fps = source.lengths, source.ids, source.parents, source.fps
        self.origins, self._fingerprint = source.origins, source.fingerprint
        self.lacks_parents = table.lacks_parents()
        self.padded = {name: table.padded(name) for name in table.fields if table.has_padding(name)}
        self.stored_step_bytes = {name: size for own in self.datasets for name, size in own.stored_step_bytes.items()}

    def inputs(self) -> list[Input]:
        """Its datasets. The first stands for all of the view."""
        size = int(self.lengths.sum()) * sum(self.stored_step_bytes.get(name, 0) for name in self.fields) + 1
        contents = [*(own.checksum for own in self.datasets), *map(_checksum, self._table.added)]
        stamp = f"{hashing.make_key(self._fingerprint, *self.fields, *contents):x}"
        folders = dict.fromkeys(own.directory for own in self.datasets)
        return [Input(folder, 0 if n else size, stamp, named=True, is_folder=True) for n, folder in enumerate(folders)]

    def place_of(self, episode: int) -> str:
        store, number = self._table.stored(episode)
        return f"{store.directory}, episode {number}"

    def read(self, episode: int, names: Iterable[str], steps: range, decode: Collection[str] = ()) -> dict[str, Any]:
        names, values = list(names), dict[str, Any]()
        for segment, stored in zip(self._table.segments, self._stored, strict=True):
            number = episode if segment.episodes is None else int(segment.episodes[episode])
            if number >= 0 and (own := [name for name in names if name in segment.fields]):
                owner = int(segment.datasets.firsts.searchsorted(number, side="right")) - 1
                values |= stored[owner].read(number - int(segment.datasets.firsts[owner]), own, steps, decode)
        for added in self._table.added:
            if (place := added.places[episode]) >= 0:
                values |= {name: column[place] for name, column in added.only(names).columns.items()}
        return values

    def close(self) -> None:
        for own in self.datasets:
            own.close()
