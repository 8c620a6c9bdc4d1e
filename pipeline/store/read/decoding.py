"""Reads a listed field, once its offsets are known, and has its codec decode it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from pipeline.base import buffers
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.codecs.base import PayloadError, Payloads, Wanted
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.stream import Stream
from pipeline.store.format.layout import Layout
from pipeline.store.read import listed, packets
from pipeline.store.read.fetching import RowError
from pipeline.store.read.listed import Listing
from pipeline.store.read.plan import ReadPlan, RecordRead
from pipeline.store.read.shards import Shards

_Decode = Callable[[Payloads, Wanted], None]
_Run = tuple[int, list[tuple[int, int]], Wanted]  # a row, and one of its `ClipRead.runs`


class ListedRead:
    """`places` is the (rows, steps, 2) that the offsets group holds for `steps`."""

    def __init__(
        self, shards: Shards, layout: Layout, name: str, plan: ReadPlan, steps: Array, places: Array, zero_pad: bool
    ) -> None:
        self._shards, self._name, self._plan, self._steps, self._zero_pad = shards, name, plan, steps, zero_pad
        self._field, self._active = layout.fields[name], plan.shards >= 0
        self._listings = listed.listings(layout.group_of[name], plan, steps, places, zero_pad)
        self._listed: list[Listing] = []
        self.bytes_read = 0

    def decode(self, out: Array | FrameSink) -> None:
        decode = self._into_sink(out) if isinstance(out, FrameSink) else self._into_array(out)
        for listing in self._listings:
            if self._field.coder.holds_video:
                self._decode_packets(listing, decode)
                continue
            with self._blaming(listing.rows):
                decode(self._fetch_listed(listing), listing.wanted)

    def _into_array(self, out: Array) -> _Decode:
        field = self._field
        if self._zero_pad and field.per_step:
            out[self._outside()] = field.blank((1,))
        slots = out.reshape(self._steps.size, *out.shape[1 + field.per_step :])
        return lambda payloads, wanted: field.coder.decode(field, payloads, wanted, slots)

    def _into_sink(self, sink: FrameSink) -> _Decode:
        field = self._field
        if self._zero_pad and field.per_step:
            sink.put_blank(np.flatnonzero(self._outside()).tolist())
        return lambda payloads, wanted: field.coder.decode_frames(field, payloads, wanted, sink)

    def _outside(self) -> Array:
        """Which of the steps their episodes lack."""
        outside = (self._steps < 0) | (self._steps >= self._plan.entries["length"][:, None])
        return np.asarray(self._active[:, None] & outside)

    def _runs(self, directories: Listing) -> list[_Run]:
        return [(read.row, *run) for read in self._clip_reads(directories) for run in read.runs()]

    def _decode_packets(self, directories: Listing, decode: _Decode) -> None:
        runs = self._runs(directories)
        (data, edges, _), first = self._fetch(*_places(runs)), 0
        for row, places, wanted in runs:
            own = edges[first : (first := first + len(places)) + 1]
            with self._blaming(np.array([row])):
                decode(Payloads(data, own, np.ones(len(places), int)), wanted)

    def first_stage(self) -> list[RecordRead]:
        """For fetching ahead: the records that `decode` would read first."""
        self._listed = list(self._listings)
        return [self._records(*listing[:3]) for listing in self._listed]

    def second_stage(self) -> list[RecordRead]:
        """Once those have been fetched: a video's packets."""
        if not self._field.coder.holds_video:
            return []
        return [self._records(*_places(self._runs(directories))) for directories in self._listed]

    def records(self) -> list[bytes]:
        """The payloads that hold the steps, checked but not decoded."""
        return [payload for listing in self._listings for payload in _split(self._fetch_listed(listing))]

    def clips(self) -> list[Clip]:
        """The packets that hold the consecutive steps of a video's one row."""
        clips = []
        for read in (read for listing in self._listings for read in self._clip_reads(listing)):
            _, entries, shown = np.array(read.needs).T
            with self._blaming(np.array([read.row])):
                starts, sizes, skippable = read.all_packets().T
                places = np.array([read.header, *zip(starts, sizes, strict=True)])
                header, *payloads = _split(self._fetch(np.full(len(places), read.row), *places.T))
                first = entries.min()
                clips.append(Clip(Stream.from_bytes(header), payloads, skippable > 0, shown - first, entries - first))
        return clips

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
        read, edges = self._records(rows, starts, sizes), np.append(0, sizes.cumsum())
        data = buffers.scratch((1, int(edges[-1])))[0]
        self.bytes_read += self._shards.run(self._plan._replace(reads=(read,)), {read.key: data})
        return Payloads(data.data, edges, np.ones_like(sizes))

    @contextlib.contextmanager
    def _blaming(self, rows: Array) -> Iterator[None]:
        """`rows` has the row of each record."""
        try:
            yield
        except DataError as error:
            raise self._badly_stored(
                rows[error.record if isinstance(error, PayloadError) else 0], str(error)
            ) from error

    def _badly_stored(self, row: int, problem: str) -> RowError:
        advice = "It was stored that way; leave the episode out with source.select."
        return RowError(row, DataError, f"field {self._name!r}: {problem} {advice}")


def _places(runs: list[_Run]) -> Array:
    """The rows, starts and sizes of their packets."""
    return np.array([(row, *place) for row, places, _ in runs for place in places]).T


def _split(payloads: Payloads) -> list[bytes]:
    return [bytes(payloads.data[low:high]) for low, high in itertools.pairwise(payloads.edges.tolist())]
