"""Files on a disk or a mount. As many are kept open, or mapped, as the process can afford."""

import contextlib
import math
import mmap
import os
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.files import background, disks, handles
from pipeline.files.handles import Handle
from pipeline.files.storage import readahead
from pipeline.files.storage.base import FetchError, Needs, Range, Storage, StoredFile
from pipeline.files.storage.extents import Extent, Extents, pread
from pipeline.files.storage.readahead import Readahead

LARGEST_HOLE_IN_PLACE = mmap.PAGESIZE
_OPENED_IN_PASSING = 4  # at a time and per thread, once no more can be kept
_PROBE_EVERY = 1.0  # seconds


class DiskStorage(Storage):
    """No open file is evicted: shuffled reads would find any other choice of files no more often."""

    largest_hole = 128 << 10

    def __init__(self, files: Sequence[StoredFile], may_map: bool) -> None:
        super().__init__(files)
        self._may_map = may_map
        self._allowances: dict[str, int] = {}
        self._is_slow = False
        self.release()

    def release(self) -> None:
        self._kept = Extents(())  # a read in flight holds on to the old ones
        self._kept_for_fetching: dict[int, Handle] = {}
        self.readahead, self._probed_at = Readahead(self.files), -math.inf

    @cached_property
    def _medium(self) -> str:
        """The slowest that a file lies on, going by each directory's first, which may be a link."""
        firsts = {file.directory: file.name for file in reversed(self.files)}
        folders = {os.path.dirname(os.path.realpath(f"{folder.path}/{name}")) for folder, name in firsts.items()}
        if not all(map(disks.is_a_disk, folders)):
            return "mount"
        return "memory" if all(map(disks.is_in_memory, folders)) else "disk"

    def wants_readahead(self) -> bool:
        return self._medium == "disk" and self.readahead.is_useful()

    def in_place(self, needs: Needs, is_ahead: bool) -> "DiskStorage | None":
        """On a mount, such as FUSE, NFS or Lustre, readahead may do nothing. A slow one is fetched from by threads."""
        if not is_ahead or self._medium != "mount":
            return self
        if time.monotonic() - self._probed_at >= _PROBE_EVERY * (10 if self._is_slow else 1):
            self._probed_at = time.monotonic()
            with contextlib.suppress(OSError):  # the read itself will meet it
                self._is_slow = readahead.are_slow(needs.first_ranges(), self._handle)
        return None if self._is_slow else self

    def open(self, files: Array) -> Iterable[tuple[Array | None, Extents]]:
        """These files, a few at a time if need be. With each few comes a mask over `files`, or None for all."""
        kept = self._kept
        return [(None, kept)] if len(kept.files) == len(self.files) else self._opening(files, kept)

    def _opening(self, files: Array, kept: Extents) -> Iterator[tuple[Array | None, Extents]]:
        missing = sorted(set(files.tolist()) - kept.files - {-1})
        room = max(0, handles.spare_descriptors() - _OPENED_IN_PASSING)
        if added := [self._open(file, keep=True) for file in missing[:room]]:
            # Of two threads that get here together, the later one wins, and the other's files are opened again.
            kept = self._kept = kept.plus(added)
        passing = missing[room:]
        yield np.isin(files, passing, invert=True, kind="sort") if passing else None, kept
        for at in range(0, len(passing), _OPENED_IN_PASSING):
            some = passing[at : at + _OPENED_IN_PASSING]
            yield np.isin(files, some, kind="sort"), Extents(self._open(file, keep=False) for file in some)

    def _open(self, file: int, keep: bool) -> Extent:
        path = self.files[file].path
        try:
            handle = Handle(path, self._allowance(path) if keep and self._may_map else 0)
        except OSError as error:
            raise FetchError(file) from error
        return Extent(file, 0, handle.memory, handle.descriptor, handle)

    def _allowance(self, path: str) -> int:
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        if folder not in self._allowances:
            self._allowances[folder] = handles.mapping_allowance(folder, int(self.sizes.sum()))
        return self._allowances[folder]

    async def fetch(self, ranges: Sequence[Range], turn: int, past_cache: bool = False) -> list[Extent]:
        return await background.together([self._fetch_one(wanted, turn) for wanted in ranges])

    async def _fetch_one(self, wanted: Range, turn: int) -> Extent:
        slots = background.slots()
        # Each takes a thread, so it counts as several requests.
        taken = await slots.take(turn, wanted.stop - wanted.start, at_least=4)
        try:
            return Extent.of(wanted.file, wanted.start, await background.in_thread(self._read, wanted))
        except OSError as error:
            raise FetchError(wanted.file) from error
        finally:
            slots.give_back(taken)

    def _read(self, wanted: Range) -> bytes:
        handle = self._handle(wanted.file)
        return pread(handle.descriptor, wanted.start, wanted.stop - wanted.start)

    def _handle(self, file: int) -> Handle:
        kept = self._kept_for_fetching
        if (handle := kept.get(file)) is None:
            handle = Handle(self.files[file].path)
            with contextlib.suppress(AttributeError, OSError):  # not every system takes advice
                os.posix_fadvise(handle.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            if handles.spare_descriptors() > 0:
                kept[file] = handle
        return handle
