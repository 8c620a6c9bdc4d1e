"""Gets reads their bytes, ahead of the threads that run them and within one budget of memory."""

import asyncio
import contextlib
import heapq
from collections.abc import Iterable, Sequence

from pipeline.base.cores import available_memory
from pipeline.base.errors import DataError
from pipeline.base.lazy import cached_property
from pipeline.base.threads import CancelledError, Pool
from pipeline.files import background
from pipeline.files.storage.base import FetchError
from pipeline.files.storage.disk import LARGEST_HOLE_IN_PLACE, DiskStorage
from pipeline.store.read.cached_reading import CachedReading
from pipeline.store.read.columns import ColumnRead
from pipeline.store.read.cost import Cost, total
from pipeline.store.read.plan import Outputs, RowError
from pipeline.store.read.ranges import ranges_of
from pipeline.store.read.read import AnyRead, Read, Reading, explaining
from pipeline.store.read.request import Request
from pipeline.store.read.shards import unfetched

# The client's buffers and the allocator's gaps add up to 70%, which makes the 256 MiB or the sixteenth of the memory
# that the docs state.
MOST_BYTES, _PARTS_OF_MEMORY = 150 << 20, 28
_PIECES = 6  # that the budget holds at least. Each costs a plan and several changes of thread, so they are few


class Fetcher:
    """`begin` starts on a read that will come, and `run` carries it out. So many `threads` may run reads at once.

    A large read is fetched in pieces. The piece that a thread is waiting for never waits for room, since the budget
    keeps one aside for each thread. With `helpers`, it serves an iterator, and also looks ahead on disks and mounts.
    """

    def __init__(self, threads: int = 1, helpers: Pool | None = None) -> None:
        self._threads, self._helpers = threads, helpers
        self._begun: dict[AnyRead, list[_Pending]] = {}
        self._is_cancelled = False

    @cached_property
    def most_bytes(self) -> int:
        return min(MOST_BYTES, available_memory() // _PARTS_OF_MEMORY)

    @cached_property
    def _piece_bytes(self) -> int:
        return max(1, self.most_bytes // max(_PIECES, 2 * self._threads))

    @cached_property
    def _budget(self) -> "_Budget":
        return _Budget(self.most_bytes - self._threads * self._piece_bytes)

    def begin(self, reads: Iterable[AnyRead]) -> None:
        """Does not wait for the bytes."""
        for read in reads:
            if isinstance(read, ColumnRead):
                continue
            self._begun[read] = self._pending(read) + [self._through_cache(read, own) for own in read.cached]
            if self._is_cancelled:  # perhaps meanwhile
                self.drop([read])

    def _pending(self, read: Read) -> list["_Pending"]:
        disk = read.datasets.shards.storage.in_place(read, is_ahead=self._helpers is not None)
        if (disk is None and (read.plan.reads or read.offsets)) or read.has_distant_links:
            return [_Download(piece, disk, self._budget, not self._helpers) for piece in read.pieces(self._piece_bytes)]
        if disk and self._helpers and disk.wants_readahead():
            return [_WithReadahead(read, disk, self._helpers)]
        return [_Pending(read, disk)]

    def _through_cache(self, read: Read, request: Request) -> "_Pending":
        frames = CachedReading(read.datasets, request)
        if self._helpers and (readahead := frames.readahead()):
            self._helpers.submit(readahead)
        misses = frames.expected_misses()
        return _ThroughCache(read, frames, self._pending(misses) if misses else [])

    def run(self, read: AnyRead, out: Outputs) -> Cost:
        """Fills `out` by a read that was begun."""
        if isinstance(read, ColumnRead):
            return read.run(out)
        if (pending := self._begun.get(read)) is None:
            raise InterruptedError("The read was called off.")
        costs = []
        with explaining(read):
            while pending:
                costs.append(pending[0].run(out))
                del pending[0]  # and with it its bytes
        return total(costs)

    def drop(self, reads: Iterable[AnyRead]) -> None:
        """Calls off what is still being fetched for them."""
        for read in reads:
            for pending in tuple(self._begun.pop(read, ())):
                pending.cancel()

    def cancel(self) -> None:
        """Calls off all reads. Threads that are waiting for one get an error."""
        self._is_cancelled = True
        self.drop(self._begun.copy())


def run_all(reads: Sequence[AnyRead], out: Outputs) -> int:
    """Carries out reads in this thread, with their requests in flight together. Returns the bytes read."""
    fetcher = Fetcher()
    try:
        fetcher.begin(reads)
        return sum(fetcher.run(read, out).bytes_read for read in reads)
    finally:
        fetcher.drop(reads)


class _Pending:
    """A read of which nothing is done until a thread waits for it."""

    def __init__(self, read: Read, disk: DiskStorage | None) -> None:
        self._read, self._disk = read, disk

    def wait(self) -> Reading:
        return Reading(self._read, self._disk).wait_for_all_rounds()

    def run(self, out: Outputs) -> Cost:
        return self.wait().run(out)

    def cancel(self) -> None:
        pass


class _ThroughCache(_Pending):
    """A field of `read` that a frame cache serves. `misses` has begun on what the cache lacked at first."""

    def __init__(self, read: Read, frames: CachedReading, misses: list[_Pending]) -> None:
        super().__init__(read, None)
        self._frames, self._misses = frames, misses

    def run(self, out: Outputs) -> Cost:
        frames, count = self._frames, 0
        frames.load(out[frames.name])
        try:
            while self._misses and not frames.is_complete:
                count += self._misses[0].run({frames.name: frames}).bytes_read
                del self._misses[0]
        except RowError as error:
            # A group may be damaged where the batch needs nothing of it. Otherwise the last read fails too.
            if error.kind is not DataError:
                raise
        self.cancel()
        if rest := frames.misses():  # such as those that fail their checksums
            count += run_all([rest], {frames.name: frames})
        return frames.cost(count)

    def cancel(self) -> None:
        for pending in tuple(self._misses):
            pending.cancel()


class _WithReadahead(_Pending):
    def __init__(self, read: Read, disk: DiskStorage, helpers: Pool) -> None:
        super().__init__(read, disk)
        self._task = helpers.submit(_read_ahead, Reading(read, disk), disk)

    def wait(self) -> Reading:
        # A read that overtook its readahead would make the kernel read around each page.
        with contextlib.suppress(CancelledError, OSError, RowError):  # the read itself will meet it, and explain it
            reading: Reading = self._task.result()
            return reading
        return super().wait()


def _read_ahead(reading: Reading, disk: DiskStorage) -> Reading:
    disk.readahead.start(ranges_of(plan, disk.sizes, LARGEST_HOLE_IN_PLACE) for plan in reading.rounds())
    for clip in (clip for records in reading.linked for clip in records.clips):
        clip.read_ahead()
    return reading


class _Download(_Pending):
    def __init__(self, read: Read, disk: DiskStorage | None, budget: "_Budget", is_urgent: bool) -> None:
        super().__init__(read, disk)
        self._budget, self._share, self._is_urgent = budget, _Share(background.next_turn()), is_urgent
        turn, share = background.URGENT if is_urgent else self._share.turn, self._share
        self._job = background.BackgroundJob(lambda: _download(read, disk, budget, share, turn))

    def wait(self) -> Reading:
        is_old_news = self._job.has_ended and not self._is_urgent
        self._budget.exempt(self._share)
        try:
            return self._job.result() or super().wait()
        except FetchError as error:
            if not is_old_news:
                raise unfetched(self._read.datasets.shards, self._read.plan, error) from error.__cause__
        except RowError:  # of a linked file
            if not is_old_news:
                raise
        return super().wait()  # the outage may be over

    def cancel(self) -> None:
        self._job.cancel()
        self._budget.exempt(self._share)


async def _download(
    read: Read, disk: DiskStorage | None, budget: "_Budget", share: "_Share", turn: int
) -> Reading | None:
    """None after damage, which a thread must then meet itself, to mend or explain it. A `disk` has the shards."""
    reading, shards = Reading(read, disk), read.datasets.shards
    reading.bytes.may_wait = False
    try:
        for plan in reading.rounds():
            if disk is None:
                ranges = shards.ranges(plan)
                await budget.take(share, sum(wanted.stop - wanted.start for wanted in ranges))
                reading.bytes.add(await shards.storage.fetch(ranges, turn))
    except (RowError, DataError):
        return None
    if clips := [clip for records in reading.linked for clip in records.clips if not clip.is_on_a_disk]:
        await budget.take(share, sum(clip.size for clip in clips))
        await background.together([clip.fetch(turn) for clip in clips])
    reading.bytes.may_wait = True
    return reading


class _Share:
    """One piece's part of the budget."""

    def __init__(self, turn: int) -> None:
        self.turn, self.taken, self.is_exempt = turn, 0, False
        self.granted: asyncio.Future[None] | None = None


class _Budget:
    """Serves the lowest turn first. It is taken round by round, since the sizes of records come with their offsets."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: list[tuple[int, int, _Share]] = []

    async def take(self, share: _Share, size: int) -> None:
        if not share.is_exempt:
            share.granted = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (share.turn, size, share))
            self._serve()
            await share.granted

    def exempt(self, share: _Share) -> None:
        """From any thread: the piece no longer counts, and nothing holds it back."""
        background.soon(lambda: self._exempt(share))

    def _exempt(self, share: _Share) -> None:
        self._free, share.taken, share.is_exempt = self._free + share.taken, 0, True
        _grant(share)
        self._serve()

    def _serve(self) -> None:
        while self._waiting:
            _, size, share = self._waiting[0]
            if not share.is_exempt:
                if size > self._free:
                    return
                self._free, share.taken = self._free - size, share.taken + size
                _grant(share)
            heapq.heappop(self._waiting)


def _grant(share: _Share) -> None:
    if share.granted and not share.granted.done():
        share.granted.set_result(None)
