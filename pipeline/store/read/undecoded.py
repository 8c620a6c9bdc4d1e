"""Reads one episode's image files or video packets as they are stored, for a writer to keep."""

from collections.abc import Sequence

import numpy as np

from pipeline.base.types import Array
from pipeline.store.codecs.video.clip import Clip
from pipeline.store.codecs.video.linked import PLACE, LinkedPackets
from pipeline.store.codecs.video.stream import Stream
from pipeline.store.read import decoding
from pipeline.store.read.datasets import DatasetGroup
from pipeline.store.read.decoding import Records
from pipeline.store.read.indexed import Listing
from pipeline.store.read.packets import ClipRead
from pipeline.store.read.read import Read, Reading, explaining
from pipeline.store.read.request import Request


class Undecoded:
    """Consecutive `steps` of an indexed field."""

    def __init__(self, datasets: DatasetGroup, episode: int, name: str, steps: Array) -> None:
        self._read = read = Read.of(datasets, Request(np.array([episode]), {name: steps[None]}))
        self._name, self._sizes = name, datasets.shards.storage.sizes
        self._reading = Reading(read, datasets.shards.storage.in_place(read, is_ahead=False))

    def files(self) -> list[bytes]:
        with explaining(self._read):
            return [file for listing in self._listings() for file in self._payloads(np.array(listing[:3]))]

    def clips(self) -> list[Clip]:
        with explaining(self._read):
            return [self._clip(clip) for listing in self._listings() for clip in self._clip_reads(listing)]

    def _listings(self) -> list[Listing]:
        if not self._read.indexed:
            return []
        self._reading.bytes.provide(self._read.first_round)
        return self._reading.listings()[self._name]

    def _provided(self, places: Array) -> Records:
        records = Records.at(self._name, places, self._read.plan, self._sizes)
        self._reading.bytes.provide(self._read.plan.with_reads((records.read,)))
        return records

    def _payloads(self, places: Array) -> list[bytes]:
        return list(map(bytes, self._provided(places).payloads(self._read.plan, self._reading.bytes).split()))

    def _clip_reads(self, listing: Listing) -> list[ClipRead]:
        directories = self._provided(np.array(listing[:3]))
        return decoding.clip_reads(directories, listing, self._read.plan, self._reading.bytes)

    def _clip(self, clip: ClipRead) -> Clip:
        _, entries, shown = np.array(clip.needs).T
        starts, sizes, skippable = clip.all_packets().T
        payloads: Sequence[bytes]
        if clip.link:
            linked = [(start, size, clip.link.checksums[start]) for start, size in zip(starts, sizes, strict=True)]
            file = self._read.linked_file(self._name, clip).file
            header, payloads = clip.link.header, LinkedPackets(file, np.array(linked, PLACE)).loaded()
        else:
            places = [(clip.row, *place) for place in (clip.header, *zip(starts, sizes, strict=True))]
            header, *payloads = self._payloads(np.array(places).T)
        first = entries.min()
        with decoding.blaming(self._name, [clip.row]):
            return Clip(Stream.from_bytes(header), payloads, skippable > 0, shown - first, entries - first)
