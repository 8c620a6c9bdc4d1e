"""What lies behind an `EpisodeSource`: numbered episodes, and for each field the stored episodes that hold it.

A view of any depth, through `select`, `concat`, `join` and `with_columns`, is one flat table.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.store.codecs.video.linked import LinkedFile
from pipeline.store.format import earlier, facts
from pipeline.store.format.fields import Field
from pipeline.store.format.manifest import FPS, PADDED, PARENTS
from pipeline.store.read.columns import ColumnRead
from pipeline.store.read.datasets import DatasetGroup
from pipeline.store.read.read import AnyRead, Read
from pipeline.store.read.request import Request
from pipeline.store.read.store import Store


@dataclass(frozen=True, eq=False)
class Segment:
    """Some fields of some of a table's episodes.

    `episodes` has each one's number in `datasets`, or -1 if another segment holds it. It ends with one more -1, so that
    -1 maps to itself. None stands for all the datasets' episodes, in order.
    """

    datasets: DatasetGroup
    fields: frozenset[str]
    episodes: Array | None = None
    side: int = 0  # of a join. Side 0 says what the episodes are: their ids and lengths

    def numbers(self) -> Array:
        return np.arange(len(self.datasets.table)) if self.episodes is None else self.episodes[:-1]


@dataclass(frozen=True, eq=False)
class AddedColumns:
    """Per-episode fields that no dataset holds. `places` has each episode's place in them, as `Segment.episodes`."""

    columns: Mapping[str, Array]
    places: Array

    def only(self, names: Collection[str]) -> "AddedColumns":
        return replace(self, columns={name: column for name, column in self.columns.items() if name in names})

    def plan(self, request: Request) -> ColumnRead:
        return ColumnRead(self.only(request.steps).columns, self.places[request.episodes])


@dataclass(frozen=True, eq=False)
class EpisodeTable:
    """It trusts its callers. `earlier_sizes` says how many episodes it would have had before each append."""

    segments: tuple[Segment, ...]
    size: int
    path: str
    fields: Mapping[str, Field]
    attributes: dict[str, Any]
    earlier_sizes: tuple[int, ...]
    added: tuple[AddedColumns, ...] = ()

    @classmethod
    def of(cls, store: Store) -> "EpisodeTable":
        fields, size = store.layout.fields, len(store.table)
        sizes = tuple(append.first for append in store.manifest.appends if append.first < size)
        segment = Segment(DatasetGroup([store]), frozenset(fields))
        return cls((segment,), size, store.directory.path, fields, store.manifest.attributes, sizes)

    def __len__(self) -> int:
        return self.size

    def plan(self, request: Request) -> list[AnyRead]:
        """No I/O. Each read fills its own rows of its own fields, and leaves the others alone."""
        reads: list[AnyRead] = [read for own in self.added if (read := own.plan(request)).columns]
        for segment in self.segments if self.size else ():
            own = request
            if not segment.fields.issuperset(request.steps):
                own = own._replace(steps={name: s for name, s in request.steps.items() if name in segment.fields})
            if segment.episodes is not None:
                own = own._replace(episodes=segment.episodes[request.episodes])
            if own.steps and (len(self.segments) == 1 or (own.episodes >= 0).any()):
                reads.append(Read.of(segment.datasets, own))
        return reads

    def select(self, chosen: Array) -> "EpisodeTable":
        segments = [replace(segment, episodes=np.append(segment.numbers()[chosen], -1)) for segment in self.segments]
        sizes = np.sort(chosen).searchsorted(self.earlier_sizes).tolist() if self.earlier_sizes else ()
        added = tuple(replace(own, places=np.append(own.places[chosen], -1)) for own in self.added)
        return replace(self, segments=tuple(segments), size=len(chosen), earlier_sizes=tuple(sizes), added=added)

    def only(self, names: Collection[str]) -> "EpisodeTable":
        segments = tuple(replace(segment, fields=segment.fields.intersection(names)) for segment in self.segments)
        added = tuple(kept for own in self.added if (kept := own.only(names)).columns)
        fields = {name: field for name, field in self.fields.items() if name in names}
        return replace(self, segments=segments, fields=fields, added=added)

    def without_values(self, names: Collection[str]) -> "EpisodeTable":
        """These fields keep their names, and with them their offsets and masks, but their values have no size."""
        hollow = {name: Field(np.uint8, (0,), self.fields[name].per_step) for name in names}
        return replace(self.only(self.fields.keys() - hollow.keys()), fields={**self.fields, **hollow})

    def lengths(self) -> Array:
        return self._from_index("length", np.int64)

    def ids(self) -> Array:
        return self._from_index("id", np.uint64)

    def _from_index(self, column: str, dtype: type) -> Array:
        values: Array = np.zeros(self.size, dtype)
        for segment in self.segments:
            if not segment.side:
                numbers = segment.numbers()
                values[numbers >= 0] = segment.datasets.table[column][numbers[numbers >= 0]]
        return values

    def fps(self) -> Array:
        """That of the first side of a join that knows it, and has as many steps."""
        rates, lengths = np.full(self.size, np.nan), self.lengths()
        for segment in sorted(self.segments, key=lambda segment: segment.side):
            numbers, datasets = segment.numbers(), segment.datasets
            rows = (np.isnan(rates) & (numbers >= 0)).nonzero()[0]
            rows = rows[datasets.table["length"][numbers[rows]] == lengths[rows]]
            rates[rows] = datasets.fact(FPS)[numbers[rows]]
        return rates

    def parents(self) -> Array:
        """Those of the first side of a join that knows the episode to be a clip."""
        parents, ids = self.ids(), self.ids()
        for segment in sorted(self.segments, key=lambda segment: segment.side):
            numbers = segment.numbers()
            rows = ((parents == ids) & (numbers >= 0)).nonzero()[0]
            parents[rows] = segment.datasets.fact(PARENTS)[numbers[rows]]
        return parents

    def stored(self, episode: int) -> tuple[Store, int]:
        """The dataset that says what an episode is, and its number there, by which users are told of it."""
        for segment in self.segments:
            number = episode if segment.episodes is None else int(segment.episodes[episode])
            if not segment.side and number >= 0:
                owner = int(segment.datasets.owners(np.array(number)))
                return segment.datasets.stores[owner], number - int(segment.datasets.firsts[owner])
        raise IndexError(episode)

    def name_of(self, episode: int) -> str:
        store, number = self.stored(episode)
        return f"{store.directory}, {store.name_of(number)}"

    def origins(self) -> Array:
        """Those of the first side of a join that knows them."""
        origins = np.full(self.size, "", object)
        for segment in sorted(self.segments, key=lambda segment: segment.side):
            numbers = segment.numbers()
            rows = ((origins == "") & (numbers >= 0)).nonzero()[0]
            origins[rows] = np.concatenate([store.origins for store in segment.datasets.stores])[numbers[rows]]
        return origins

    def lacks_parents(self) -> bool:
        """Whether it has an episode of which no side of a join knows if it is a clip."""
        is_known = np.zeros(self.size, bool)
        for segment in self.segments:
            datasets = segment.datasets
            knows = np.arange(len(datasets.table) + 1) < len(datasets.table)  # false at -1
            for first, store in zip(datasets.firsts, datasets.stores, strict=False):
                for episodes in earlier.may_be_clips(store.manifest.additions):
                    knows[first + episodes.start : first + episodes.stop] = False
            is_known |= knows[segment.numbers()]
        return not is_known.all()

    def padded(self, field: str) -> Array:
        """How many of each episode's last steps nobody recorded."""
        return self.of_field(PADDED, field)

    def of_field(self, fact: str, field: str) -> Array:
        """What the index says of a field in each episode, or 0."""
        values = facts.field_of(fact).blank((self.size,))
        for segment in self.segments:
            if field in segment.fields:
                numbers = segment.numbers()
                values[numbers >= 0] = segment.datasets.fact(fact + field)[numbers[numbers >= 0]]
        return values

    def has_padding(self, field: str) -> bool:
        """Whether its datasets have any, so that all their views give batches with the same keys."""
        return any(field in store.padded_fields for datasets in self._holding(field) for store in datasets.stores)

    def _holding(self, field: str) -> list[DatasetGroup]:
        return [segment.datasets for segment in self.segments if field in segment.fields]

    def scales(self, field: str) -> bool:
        """Whether a request may have a scaling for this field."""
        is_added = any(field in own.columns for own in self.added)
        return not is_added and {datasets.scales(field) for datasets in self._holding(field)} == {True}

    def has_image_files(self, field: str) -> bool:
        return any(datasets.layout.fields[field].coder.holds_images for datasets in self._holding(field))

    def compressed_in(self, field: str) -> list[Store]:
        """The datasets in which a field's frames go through a decoder."""
        return [store for own in self._holding(field) if field in own.compressed_images for store in own.stores]

    def has_record_per_step(self, field: str) -> bool:
        """Whether a field's steps cost as little one by one as they do in windows."""

        def has(datasets: DatasetGroup) -> bool:
            group, kind = datasets.layout.group_of.get(field), datasets.layout.fields[field]
            return group is not None and group.steps_per_record == 1 and kind.per_step and not kind.coder.holds_video

        return set(map(has, self._holding(field))) == {True}

    def linked_files(self) -> list[LinkedFile]:
        """Of its datasets, whichever episodes it has of them."""
        stores = dict.fromkeys(store for segment in self.segments for store in segment.datasets.stores)
        return [file for store in stores for root in store.linked for file in root]

    @property
    def executor(self) -> str:
        return ", ".join(sorted({segment.datasets.shards.executor.name for segment in self.segments}))

    def close(self) -> None:
        for segment in self.segments:
            segment.datasets.close()
