"""Scatters byte ranges of shards into memory: `preadv` on a disk, concurrent requests on an object store.

libc's `preadv` takes a table that NumPy builds for a whole batch. `os.preadv` would need a Python object for every
piece, and making those held the GIL for longer than all else in a batch.
"""

import contextlib
import ctypes
import itertools
import os
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array
from pipeline.files.local import Local
from pipeline.files.location import Location

# Fills range number i, and says whether all its bytes were there.
Fill = Callable[[int], bool]

REQUESTS_PER_READ = 32
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_DESCRIPTORS = 4096
_MAX_HOLE = 8 << 20


_preadv = ctypes.CDLL(None).preadv
_preadv.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64)
_preadv.restype = ctypes.c_ssize_t
_copy = ctypes.PyDLL(None).memcpy  # keeps the GIL, since taking it back would cost more than the copy
_copy.argtypes, _copy.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), None


class Ranges(NamedTuple):
    """Range i goes to the `pieces[i]` rows of `vectors`, each an (address, size), from row `first[i]` on."""

    vectors: Array
    shard: list[int]
    start: list[int]
    size: list[int]
    window: list[int]
    first: list[int]
    pieces: list[int]

    def vectors_of(self, i: int) -> Array:
        return self.vectors[self.first[i] : self.first[i] + self.pieces[i]]


class _Descriptor:
    """Closes when the last user lets go, so that the cache can drop it while another thread reads."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


# One cache for the process, since the descriptor limit is the process's. It has no lock for a fork to inherit.
_open: dict[tuple[int, int], _Descriptor] = {}
_owners = itertools.count()


def _release(owner: int) -> None:
    for key in list(_open):
        if key[0] == owner:
            _open.pop(key, None)


class ShardFiles:
    def __init__(self, directory: Location, names: Sequence[str]) -> None:
        self.directory, self.names = directory, names
        self._locations: dict[int, Location] = {}
        self._owner = next(_owners)
        weakref.finalize(self, _release, self._owner)

    def location(self, shard: int) -> Location:
        if shard not in self._locations:
            self._locations[shard] = self.directory / self.names[shard]
        return self._locations[shard]

    def release(self) -> None:
        """Closes the cached descriptors. Later reads open the files again."""
        _release(self._owner)

    @contextlib.contextmanager
    def fetch(self, ranges: Ranges) -> Iterator[tuple[Fill, int]]:
        """Gives a `Fill` for these ranges, and the number of bytes that they cost."""
        if isinstance(self.directory, Local):
            yield self._local(ranges), sum(ranges.size)
            return
        requests, request_of = _merge(ranges)
        pool = ThreadPoolExecutor(REQUESTS_PER_READ, "episodes-fetch")
        try:
            answers = [pool.submit(self.location(shard).read, start, end - start) for shard, start, end in requests]

            def fill(i: int) -> bool:
                at = ranges.start[i] - requests[request_of[i]][1]
                return _scatter(
                    memoryview(answers[request_of[i]].result())[at : at + ranges.size[i]], ranges.vectors_of(i)
                )

            yield fill, sum(end - start for _, start, end in requests)
        finally:
            pool.shutdown(cancel_futures=True)

    def _local(self, ranges: Ranges) -> Fill:
        vectors, shards, starts, sizes, _, firsts, counts = ranges
        owner, cached, table, width = self._owner, _open.get, vectors.ctypes.data, vectors.strides[0]

        def fill(i: int) -> bool:
            file = cached((owner, shards[i])) or self._open(shards[i])
            done = _preadv(file.number, table + width * firsts[i], counts[i], starts[i])
            return done == sizes[i] or _read_in_turns(file.number, ranges.vectors_of(i), starts[i], sizes[i])

        return fill

    def _open(self, shard: int) -> _Descriptor:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = _MAX_DESCRIPTORS if limit < 0 else min(_MAX_DESCRIPTORS, limit // 4)
        while len(_open) >= max(most, 1):
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread changed the cache
                _open.pop(next(iter(_open)), None)
        file = _open[self._owner, shard] = _Descriptor(f"{self.directory.path}/{self.names[shard]}")
        return file


def _read_in_turns(descriptor: int, vectors: Array, start: int, size: int) -> bool:
    """For more vectors than one call takes, a read that came up short, or an error that Python should raise."""
    end = start + size
    for at in range(0, len(vectors), _MAX_BUFFERS):
        some = vectors[at : at + _MAX_BUFFERS]
        size = int(some[:, 1].sum())
        if _preadv(descriptor, some.ctypes.data, len(some), start) != size:
            data = bytearray()
            while block := os.pread(descriptor, size - len(data), start + len(data)):
                data += block
            if not _scatter(memoryview(data), some):
                return False
        start += size
    return start == end


def _scatter(data: memoryview, vectors: Array) -> bool:
    if len(data) != vectors[:, 1].sum():
        return False
    source = np.frombuffer(data, np.uint8).ctypes.data
    for address, size in vectors.tolist():
        _copy(address, source, size)
        source += size
    return True


def _merge(ranges: Ranges) -> tuple[list[tuple[int, int, int]], list[int]]:
    """One request per window, holes included: a stride's skipped steps cost less than a request each."""
    requests: list[tuple[int, int, int]] = []
    request_of = []
    for i, (shard, start, size) in enumerate(zip(ranges.shard, ranges.start, ranges.size, strict=True)):
        if i and ranges.window[i] == ranges.window[i - 1] and 0 <= start - requests[-1][2] <= _MAX_HOLE:
            requests[-1] = (shard, requests[-1][1], start + size)
        else:
            requests.append((shard, start, start + size))
        request_of.append(len(requests) - 1)
    return requests, request_of
