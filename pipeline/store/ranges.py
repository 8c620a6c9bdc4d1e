"""Fills lists of buffers from byte ranges of shards: `preadv` on a disk, concurrent requests on an object store."""

import contextlib
import itertools
import os
import resource
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from pipeline.store.location import Local, Location

# Fills the buffers from range number i, and returns how many bytes there were.
Fill = Callable[[int, list[memoryview]], int]

REQUESTS_PER_READ = 32
_MAX_BUFFERS = 1024  # IOV_MAX
_MAX_DESCRIPTORS = 4096
_MAX_HOLE = 8 << 20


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
        self._owner = next(_owners)
        weakref.finalize(self, _release, self._owner)

    def location(self, shard: int) -> Location:
        return self.directory / self.names[shard]

    def release(self) -> None:
        """Closes the cached descriptors. Later reads open the files again."""
        _release(self._owner)

    @contextlib.contextmanager
    def fetch(
        self, shards: list[int], starts: list[int], sizes: list[int], windows: list[int]
    ) -> Iterator[tuple[Fill, int]]:
        """Gives a `Fill` for these ranges, and the number of bytes that they cost."""
        if isinstance(self.directory, Local):
            yield self._local(shards, starts, sizes), sum(sizes)
            return
        requests, request_of = _merge(shards, starts, sizes, windows)
        pool = ThreadPoolExecutor(REQUESTS_PER_READ, "episodes-fetch")
        try:
            answers: list[Future[bytes]] = [
                pool.submit(self.location(shard).read, start, end - start) for shard, start, end in requests
            ]

            def fill(i: int, buffers: list[memoryview]) -> int:
                at = starts[i] - requests[request_of[i]][1]
                data = memoryview(answers[request_of[i]].result())[at : at + sizes[i]]
                if len(data) == sizes[i]:
                    for buffer, end in zip(buffers, itertools.accumulate(map(len, buffers)), strict=True):
                        buffer[:] = data[end - len(buffer) : end]
                return len(data)

            yield fill, sum(end - start for _, start, end in requests)
        finally:
            pool.shutdown(cancel_futures=True)

    def _local(self, shards: list[int], starts: list[int], sizes: list[int]) -> Fill:
        owner, cached = self._owner, _open.get

        def fill(i: int, buffers: list[memoryview]) -> int:
            file = cached((owner, shards[i])) or self._open(shards[i])
            if len(buffers) <= _MAX_BUFFERS and (done := os.preadv(file.number, buffers, starts[i])) == sizes[i]:
                return done
            return _read_fully(file.number, buffers, starts[i])

        return fill

    def _open(self, shard: int) -> _Descriptor:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = _MAX_DESCRIPTORS if limit < 0 else min(_MAX_DESCRIPTORS, limit // 4)
        while len(_open) >= max(most, 1):
            with contextlib.suppress(RuntimeError, StopIteration):  # another thread changed the cache
                _open.pop(next(iter(_open)), None)
        file = _open[self._owner, shard] = _Descriptor(f"{self.directory.path}/{self.names[shard]}")
        return file


def _read_fully(descriptor: int, buffers: list[memoryview], start: int) -> int:
    """Carries on after short reads, which can end anywhere, until the buffers are full or the file ends."""
    total = first = 0
    while first < len(buffers):
        done = os.preadv(descriptor, buffers[first : first + _MAX_BUFFERS], start + total)
        if not done:
            break
        total += done
        while first < len(buffers) and done >= len(buffers[first]):
            done -= len(buffers[first])
            first += 1
        if done:
            buffers[first] = buffers[first][done:]
    return total


def _merge(
    shards: list[int], starts: list[int], sizes: list[int], windows: list[int]
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """One request per window, holes included: a stride's skipped steps cost less than a request each."""
    requests: list[tuple[int, int, int]] = []
    request_of = []
    for i, (shard, start, size) in enumerate(zip(shards, starts, sizes, strict=True)):
        if i and windows[i] == windows[i - 1] and 0 <= start - requests[-1][2] <= _MAX_HOLE:
            requests[-1] = (shard, requests[-1][1], start + size)
        else:
            requests.append((shard, start, start + size))
        request_of.append(len(requests) - 1)
    return requests, request_of
