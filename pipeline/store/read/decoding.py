"""Reads a listed field, once its offsets are known, and has its codec decode it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from pipeline.base import buffers
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.codecs.base import PayloadError, Payloads, Wanted
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.stream import Stream
from pipeline.store.format.fields import Field
from pipeline.store.read import packets
from pipeline.store.read.fetching import RowError
from pipeline.store.read.listed import ListedSteps, Listing
from pipeline.store.read.plan import ReadPlan, RecordRead
from pipeline.store.read.shards import Shards

_Decode = Callable[[Payloads, Wanted], None]
_Run = tuple[int, list[tuple[int, int]], Wanted]  # a row, and one of its `ClipRead.runs`


class ListedRead:
    """Its `places` must have been filled from the offsets group before it is used."""

    def __init__(self, shards: Shards, name: str, field: Field, plan: ReadPlan, listed: ListedSteps) -> None:
        self._shards, self._name, self._field, self._plan, self._listed = shards, name, field, plan, listed
        self.places = np.empty((listed.steps.size, 2), np.int64)
        self.bytes_read = 0

    def _listings(self) -> list[Listing]:
        listings = [choice.located(self.places) for choice in self._listed.choices]
        return [listing.without_repeats() for listing in listings] if self._field.coder.holds_video else listings

    def decode(self, out: Array | FrameSink) -> None:
        decode = self._into_array(out) if isinstance(out, np.ndarray) else self._into_sink(out)
        for listing in self._listings():
            if self._field.coder.holds_video:
                self._decode_packets(listing, decode)
                continue
            with self._blaming(listing.rows):
                decode(self._fetch_listed(listing), listing.wanted)

    def _into_array(self, out: Array) -> _Decode:
        field = self._field
        slots = out.reshape(len(self.places), *out.shape[1 + field.per_step :])
        if self._listed.blank_slots:
            slots[self._listed.blank_slots] = field.blank((1,))
        return lambda payloads, wanted: field.coder.decode(field, payloads, wanted, slots)

    def _into_sink(self, sink: FrameSink) -> _Decode:
        field = self._field
        sink.put_blank(self._listed.blank_slots)
        return lambda payloads, wanted: field.coder.decode_frames(field, payloads, wanted, sink)

    def _runs(self, directories: Listing) -> list[_Run]:
        return [(read.row, *run) for read in self._clip_reads(directories) for run in read.runs()]

    def _decode_packets(self, directories: Listing, decode: _Decode) -> None:
        runs = self._runs(directories)
        (data, edges, _), first = self._fetch(*_places(runs)), 0
        for row, places, wanted in runs:
            own = edges[first : (first := first + len(places)) + 1]
            with self._blaming([row] * len(places)):
                decode(Payloads(data, own, np.ones(len(places), int)), wanted)

    def first_stage(self) -> list[RecordRead]:
        """For fetching ahead: the records that `decode` would read first."""
        return [self._records(*listing[:3]) for listing in self._listings()]

    def second_stage(self) -> list[RecordRead]:
        """Once those have been fetched: a video's packets."""
        if not self._field.coder.holds_video:
            return []
        return [self._records(*_places(self._runs(directories))) for directories in self._listings()]

    def records(self) -> list[bytes]:
        """The payloads that hold the steps, checked but not decoded."""
        return [bytes(payload) for listing in self._listings() for payload in self._fetch_listed(listing).split()]

    def clips(self) -> list[Clip]:
        """The packets that hold the consecutive steps of a video's one row."""
        return [self._clip(read) for listing in self._listings() for read in self._clip_reads(listing)]

    def _clip(self, read: packets.ClipRead) -> Clip:
        _, entries, shown = np.array(read.needs).T
        starts, sizes, skippable = read.all_packets().T
        places = np.array([read.header, *zip(starts, sizes, strict=True)])
        header, *payloads = map(bytes, self._fetch(np.full(len(places), read.row), *places.T).split())
        first = entries.min()
        with self._blaming([read.row]):
            return Clip(Stream.from_bytes(header), payloads, skippable > 0, shown - first, entries - first)

    def _clip_reads(self, directories: Listing) -> list[packets.ClipRead]:
        with self._blaming(directories.rows):
            return packets.clip_reads(directories, self._fetch_listed(directories))

    def _fetch_listed(self, listing: Listing) -> Payloads:
        return self._fetch(listing.rows, listing.starts, listing.sizes)._replace(steps=listing.steps)

    def _records(self, rows: Array, starts: Array, sizes: Array) -> RecordRead:
        room = self._shards.sizes[self._plan.shards[rows]] - starts
        if (outside := (sizes <= 0) | (starts <= 0) | (sizes > room)).any():
            raise self._badly_stored(rows[outside.argmax()], "A record lies outside its shard.")
        return RecordRead(self._name, np.array([rows, starts, sizes, sizes.cumsum() - sizes]).T.copy())

    def _fetch(self, rows: Array, starts: Array, sizes: Array) -> Payloads:
        read, edges = self._records(rows, starts, sizes), np.zeros(len(sizes) + 1, np.int64)
        sizes.cumsum(out=edges[1:])
        data = buffers.scratch(int(edges[-1]))
        self.bytes_read += self._shards.run(self._plan.with_reads((read,)), {read.key: data})
        return Payloads(data.data, edges, np.ones_like(sizes))

    @contextlib.contextmanager
    def _blaming(self, rows: Array | Sequence[int]) -> Iterator[None]:
        """`rows` has the row of each record."""
        try:
            yield
        except DataError as error:
            record = error.record if isinstance(error, PayloadError) else 0
            raise self._badly_stored(rows[record], str(error)) from error

    def _badly_stored(self, row: int, problem: str) -> RowError:
        advice = "It was stored that way; leave the episode out with source.select."
        return RowError(row, DataError, f"field {self._name!r}: {problem} {advice}")


def _places(runs: list[_Run]) -> Array:
    """The rows, starts and sizes of their packets."""
    return np.array([(row, *place) for row, places, _ in runs for place in places]).T
