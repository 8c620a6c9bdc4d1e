"""Reads one field through a frame cache. It loads what is there, and keeps what has to be decoded."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array, Bytes
from pipeline.files.checked_blocks import CHECK, CheckedBlocks
from pipeline.files.storage.base import Range
from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink
from pipeline.store.read import packets
from pipeline.store.read.cost import Cost
from pipeline.store.read.datasets import DatasetGroup
from pipeline.store.read.frame_cache import FrameEntries, Use, Writers
from pipeline.store.read.plan import steps_in
from pipeline.store.read.read import Read
from pipeline.store.read.request import Request

_DONE = -1


class _Place(NamedTuple):
    """Where a row's episode lies in the cache, from the block `first` on."""

    entries: FrameEntries
    shard: int
    blocks: CheckedBlocks
    first: int


class CachedReading(FrameSink):
    """The request has one field. After `load`, this is the sink of the reads that `misses` gives."""

    def __init__(self, datasets: DatasetGroup, request: Request) -> None:
        ((self.name, given),) = request.steps.items()
        self._datasets, self._request, self._field = datasets, request, datasets.layout.fields[self.name]
        self._cache, self._recipe = request.cached[self.name]
        steps = np.zeros((len(request.episodes), 1), np.int64) if given is None else given
        lengths = steps_in(datasets.plan_rows(request.episodes), self._field.per_step)
        nearest, active = np.minimum(np.maximum(steps, 0), lengths[:, None] - 1), (request.episodes >= 0)[:, None]
        found = (nearest >= 0) & (nearest == steps) if request.pads_with_zeros(self.name) else nearest >= 0
        self._width, self._steps = steps.shape[1], np.where(active & found, nearest, _DONE).ravel()  # by slot
        self._blank_slots: list[int] = np.flatnonzero(active & ~found).tolist()
        self._block = self._recipe.result.nbytes + CHECK
        self._at_once = max(1, min(self._width, PIECE_BYTES // self._block))
        self._places = self._find_places()
        self._decoded = self._loaded = 0

    def _find_places(self) -> dict[int, _Place]:
        datasets, episodes, places = self._datasets, self._request.episodes, {}
        owners = np.where((self._steps != _DONE).reshape(-1, self._width).any(axis=1), datasets.owners(episodes), -1)
        for owner in set(owners.tolist()) - {-1}:
            if entries := self._cache.entries_of(Use(datasets.stores[owner], self.name, self._recipe)):
                rows = (owners == owner).nonzero()[0]
                shards, firsts = entries.places(episodes[rows] - datasets.firsts[owner])
                opened = self._cache.opened(entries, set(shards.tolist()))
                for row, shard, first in zip(rows.tolist(), shards.tolist(), firsts.tolist(), strict=True):
                    if blocks := opened.get(shard):
                        places[row] = _Place(entries, shard, blocks, first)
        return places

    def _runs(self) -> Iterator[tuple[int, _Place, int, int]]:
        """Awaited frames that follow one another in a row and in the cache: (slot, place, block, count)."""
        slots = (self._steps != _DONE).nonzero()[0]
        steps, begins = self._steps[slots], slots % self._width % self._at_once == 0
        begins[:1] = True
        begins[1:] |= (slots[1:] != slots[:-1] + 1) | (steps[1:] != steps[:-1] + 1)
        counts = np.diff(begins.nonzero()[0], append=len(slots))
        for slot, step, count in zip(slots[begins].tolist(), steps[begins].tolist(), counts.tolist(), strict=True):
            if place := self._places.get(slot // self._width):
                yield slot, place, place.first + step, count

    def expected_misses(self) -> Read | None:
        """What the cache lacks, going by its marks. Of a video it takes whole groups, where they can be kept."""
        steps, attempt = self._steps.copy(), self._cache.attempt
        has_room = np.zeros(len(self._request.episodes), bool)
        for slot, place, block, count in self._runs():
            if attempt(place.blocks.has, block, count):
                steps[slot : slot + count] = _DONE
            elif block < place.blocks.count:
                has_room[slot // self._width] = True
                steps[[slot + n for n in range(count) if count > 1 and attempt(place.blocks.has, block + n, 1)]] = _DONE
        return self._read_of(steps, has_room if self._cache.takes_writes else None)

    def misses(self) -> Read | None:
        """What is still awaited, and no more."""
        return self._read_of(self._steps.copy(), None)

    def _read_of(self, steps: Array, whole_groups: Array | None) -> Read | None:
        steps = steps.reshape(-1, self._width)
        if not (rows := (steps != _DONE).any(axis=1)).any():
            return None
        episodes = np.where(rows, self._request.episodes, -1)
        wanted = {self.name: steps if self._field.per_step else None}
        return Read.of(self._datasets, Request(episodes, wanted, True, whole_groups=whole_groups))

    def readahead(self) -> Callable[[], None] | None:
        """Has the kernel read the hits ahead, if they would come from the disk."""
        slow = [own for own in {place.entries for place in self._places.values()} if own.readahead.is_useful()]
        ranges: dict[FrameEntries, list[Range]] = {entries: [] for entries in slow}
        attempt = self._cache.attempt
        for _, place, block, count in self._runs() if slow else ():
            if place.entries in ranges and attempt(place.blocks.has, block, count):
                ranges[place.entries].append(Range(place.shard, block * self._block, (block + count) * self._block))

        def start() -> None:
            for entries, own in ranges.items():
                attempt(entries.readahead.start, [own])

        return start if slow else None

    def load(self, out: Array | FrameSink) -> None:
        """Puts padding and all that the cache has into the output, in which later frames go too."""
        result = self._recipe.result
        self._out = out.reshape(-1, *result.known_shape) if isinstance(out, np.ndarray) else out
        self._blocks = np.empty((self._at_once, self._block), np.uint8)
        self._frames = self._blocks[:, :-CHECK].view(result.dtype).reshape(self._at_once, *result.known_shape)
        self._writers: Writers | None = None
        if isinstance(self._out, np.ndarray):
            self._out[self._blank_slots] = 0
        else:
            self._out.put_blank(self._blank_slots)
        for slot, place, block, count in self._runs():
            if not self._load(slot, place, block, count) and count > 1:
                for n in range(count):
                    self._load(slot + n, place, block + n, 1)

    def _load(self, slot: int, place: _Place, block: int, count: int) -> bool:
        if is_sound := self._cache.attempt(place.blocks.read, block, self._blocks[:count]):
            self._deliver(slot, count)
            self._loaded += count
        return is_sound

    def _deliver(self, slot: int, count: int) -> None:
        if isinstance(self._out, np.ndarray):
            self._out[slot : slot + count] = self._frames[:count]
        else:
            self._out.put(slot, self._frames[:count])
        self._steps[slot : slot + count] = _DONE

    @property
    def is_complete(self) -> bool:
        return bool((self._steps == _DONE).all())

    def cost(self, bytes_read: int) -> Cost:
        decoded = self._decoded if self.name in self._datasets.compressed_images else 0
        return Cost(bytes_read, decoded, self._loaded, self._loaded * self._block)

    def needs(self, slots: Array) -> bool:
        """An earlier row, or another thread, may have decoded the same group by now."""
        own = slots[slots >= 0]
        for slot in own[self._steps[own] != _DONE].tolist():
            if place := self._places.get(slot // self._width):
                self._load(slot, place, place.first + int(self._steps[slot]), 1)
        return bool((self._steps[own] != _DONE).any())

    def put(self, slot: int, frames: Array) -> None:
        if slot < 0:
            self._keep_spare(*packets.spare_step(slot), frames)
            return
        for own in range(slot, slot + len(frames)):
            if self._steps[own] != _DONE:
                self._write.of_frame(frames[own - slot, None], self._frames[:1])
                self._take([own])

    def put_file(self, slots: list[int], file: Bytes) -> None:
        if awaited := [slot for slot in slots if self._steps[slot] != _DONE]:
            self._write.of_file(file, self._frames[:1])
            self._take(awaited)

    def put_blank(self, slots: list[int]) -> None:
        """These are the slots that its reads leave out."""

    @property
    def blank(self) -> Array:
        return np.zeros(self._field.known_shape, self._field.dtype)

    @property
    def _write(self) -> Writers:
        self._writers = self._writers or self._recipe.writers()
        return self._writers

    def _take(self, slots: list[int]) -> None:
        """Keeps the frame that was just made, which mends a damaged one, and delivers it to slots of one row."""
        if room := self._room(slots[0] // self._width, int(self._steps[slots[0]])):
            self._cache.attempt(room[0].write, room[1], self._blocks[0])
        for slot in slots:
            self._deliver(slot, 1)
        self._decoded += len(slots)

    def _keep_spare(self, row: int, step: int, frame: Array) -> None:
        if (room := self._room(row, step)) and not self._cache.attempt(room[0].has, room[1], 1):
            self._write.of_frame(frame, self._frames[:1])
            self._cache.attempt(room[0].write, room[1], self._blocks[0])

    def _room(self, row: int, step: int) -> tuple[CheckedBlocks, int] | None:
        """The entry and the block in which a frame can be kept."""
        place = self._places.get(row)
        has_room = place and place.first + step < place.blocks.count and self._cache.takes_writes
        return (place.blocks, place.first + step) if place and has_room else None
