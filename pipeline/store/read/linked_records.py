"""Gets the packets of linked clips out of their files, and checks them."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.base.errors import DataError
from pipeline.base.types import Bytes
from pipeline.files import background
from pipeline.files.storage.base import FetchError
from pipeline.files.storage.disk import DiskStorage
from pipeline.files.storage.extents import pread
from pipeline.store.codecs.base import PayloadError, Payloads
from pipeline.store.codecs.video import linked
from pipeline.store.read.linked_files import RootedFile
from pipeline.store.read.packets import ClipRead
from pipeline.store.read.plan import ReadPlan, RowError
from pipeline.store.read.shards import ShardBytes


class _LinkedClip:
    """What one row takes from one file."""

    def __init__(self, clip: ClipRead, where: RootedFile) -> None:
        assert clip.link
        self.row, self.header, self.file, self._root = clip.row, clip.link.header, where.file, where.root
        checksums = clip.link.checksums
        self.runs = [([(*own, checksums[own[0]]) for own in places[1:]], wanted) for places, wanted in clip.runs()]
        self._places = [place for places, _ in self.runs for place in places]
        self._spans = linked.spans(self._places, self._root.storage.largest_hole)
        self.ranges = [self._root.range_of(where.key, *span) for span in self._spans]
        self.size = sum(own.stop - own.start for own in self.ranges)
        self.is_on_a_disk = where.root.is_on_a_disk
        self._found: list[tuple[int, Bytes]] | None = None

    async def fetch(self, turn: int, past_cache: bool = False) -> None:
        with self._explaining():
            extents = await self._root.storage.fetch(self.ranges, turn, past_cache)
        found = zip(self._spans, extents, strict=True)
        self._found = [(start, own.memory.data) for (start, _), own in found if own.memory is not None]

    def read_ahead(self) -> None:
        if isinstance(self._root.storage, DiskStorage):
            self._root.storage.readahead.start([self.ranges])

    def packets(self) -> list[memoryview]:
        """Bytes from a cache that fail are asked for once more, from their origin."""
        with self._explaining():
            if self._found is None and self._root.is_local:
                return linked.checked(self._places, self._read_in_place())
            if self._found is None:
                background.run(lambda: self.fetch(background.URGENT))
            if self._root.storage.is_cached:
                with contextlib.suppress(DataError):
                    return linked.checked(self._places, self._found or ())
                background.run(lambda: self.fetch(background.URGENT, past_cache=True))
            return linked.checked(self._places, self._found or ())

    def _read_in_place(self) -> list[tuple[int, Bytes]]:
        """Opening costs little beside decoding, and there may be far more files than a process can keep open."""
        descriptor = os.open(f"{self.file.root.path}/{self.file.name}", os.O_RDONLY)
        try:
            return [(start, pread(descriptor, start, stop - start)) for start, stop in self._spans]
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (FetchError, OSError, DataError) as error:
            self._root.release()  # the file may be put right before the next attempt, which must see the new one
            cause = error.__cause__ if isinstance(error, FetchError) else error
            assert isinstance(cause, Exception)
            if isinstance(cause, FileNotFoundError | NotADirectoryError | DataError):
                raise RowError(self.row, DataError, linked.complaint(self.file, cause), self.file.location) from cause
            raise RowError(
                self.row, type(cause), f"cannot read this linked video: {cause}", self.file.location
            ) from cause


class LinkedRecords:
    """As `Records`, for the linked clips of one field: each run is a header, and packets."""

    def __init__(self, name: str, clips: Sequence[tuple[ClipRead, RootedFile]]) -> None:
        self.name, self.clips = name, [_LinkedClip(*clip) for clip in clips]
        runs = [(clip, *run) for clip in self.clips for run in clip.runs]
        self.runs = [(np.ones(1 + len(places), int), wanted) for _, places, wanted in runs]
        sizes = [size for clip, places, _ in runs for size in (len(clip.header), *(place[1] for place in places))]
        self.edges = np.cumsum([0, *sizes])
        self._clip_of_record = [clip for clip, places, _ in runs for _ in range(1 + len(places))]

    def payloads(self, plan: ReadPlan, source: ShardBytes) -> Payloads:
        parts: list[Bytes] = []
        for clip in self.clips:
            packets = iter(clip.packets())
            for places, _ in clip.runs:
                parts += [clip.header, *(next(packets) for _ in places)]
            source.count += clip.size
        return Payloads(memoryview(b"".join(parts)), self.edges, np.ones(len(parts), np.int64))

    @contextlib.contextmanager
    def blaming(self, first: int) -> Iterator[None]:
        """For the decoding of the records from `first` on."""
        try:
            yield
        except DataError as error:
            clip = self._clip_of_record[first + (error.record if isinstance(error, PayloadError) else 0)]
            advice = "The video was linked that way; leave the episode out with source.select."
            raise RowError(clip.row, DataError, f"field {self.name!r}: {error} {advice}", clip.file.location) from error
