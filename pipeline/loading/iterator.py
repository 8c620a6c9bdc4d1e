"""The loader's iterator: one integer of state, and the threads that run ahead of it."""

import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import grain

from pipeline.base import arguments
from pipeline.base.errors import RangeError, UsageError
from pipeline.base.locks import PortableLock
from pipeline.chain.explanation import Explanation
from pipeline.chain.steps import Chain
from pipeline.loading import devices, explaining, state_files, states
from pipeline.loading.devices import Placement
from pipeline.loading.scheduler import Scheduler, steps_per_read
from pipeline.ops.batch import Batch
from pipeline.store.read.cost import Cost, total

_PATIENCE = 1.0


@dataclass(frozen=True)
class IteratorStats:
    """Totals over the batches that an iterator has handed over.

        stats = batches.stats()
        print(stats.wait_seconds / stats.batches)

    Args:
        batches: How many they are.
        wait_seconds: The time spent in `next`. If it is a large share of the run, input is the bottleneck.
        bytes_read: The stored bytes that were read for them.
        executor: What reads the records: "native (...)", with the kernel's instruction set, or "reference".
        frames_decoded: How many of their frames came from a decoder of video or compressed images.
        frames_cached: How many came from a `CacheFrames` instead.
    """

    batches: int
    wait_seconds: float
    bytes_read: int
    executor: str = ""
    frames_decoded: int = 0
    frames_cached: int = 0


class Iterated(Protocol):
    """What an iterator needs of its loader."""

    chain: Chain
    placement: Placement | None
    num_threads: int
    prefetch: int
    bundle_steps: int
    restored_at: int | None


class LoaderIterator(grain.DatasetIterator):
    """A loader's batches in turn, with a position that can be saved. A loader makes it.

        with iter(loader) as batches:
            batch = next(batches)

    Its threads start with the first `next`. After an error the state still points at the batch that failed. Threads
    that share it take turns, so each batch goes to one of them.

    Args:
        loader: The loader whose batches it gives.
        sample: The first sample of its first batch.
        field: Gives this key's array in place of the whole dict.
    """

    def __init__(self, loader: Iterated, sample: int, field: str | None = None) -> None:
        super().__init__()
        self._loader, self._chain, self._sample, self._field = loader, loader.chain, sample, field
        self._first_sample = sample  # before it, batches may have had another size
        self._scheduler: Scheduler | None = None
        self._uses_jax, self._prefetching_x64 = bool(loader.placement) or loader.chain.runs_users_code, False
        self._lock = PortableLock()
        self._batches, self._waited, self._cost = 0, 0.0, Cost()
        self._batches_when_stopped = 0

    @property
    def sample(self) -> int:
        """The number of the next batch's first sample."""
        return self._sample

    def stats(self) -> IteratorStats:
        """Totals over the batches that it has handed over.

            waited = batches.stats().wait_seconds

        They show whether input is the bottleneck.
        """
        bytes_read, decoded, cached, _ = self._cost
        return IteratorStats(self._batches, self._waited, bytes_read, self._chain.executor, decoded, cached)

    def explain(self, offset: int = -1) -> Explanation:
        """As `loader.explain`, of a batch of this iterator's. It is right after any resume.

            print(batches.explain())

        Args:
            offset: -1 is the batch that it handed over last, and -2 the one before. 0 is the next, which after an error
                is the one that failed.
        """
        first, size = self._first_sample, self._chain.batch_size
        given = -((first - self._sample) // size)
        if given + arguments.integer("offset", offset) < 0:
            raise RangeError(
                f"The iterator has handed over {given:,} batches since it was made or restored, so it has none at the "
                f"offset {offset}. Its next one has the offset 0."
            )
        return explaining.of_batch(self._chain, first + (given + int(offset)) * size, f"The batch at offset {offset}")

    def __next__(self) -> Any:
        began = time.perf_counter()
        with self._lock.held:
            if self._closed:
                raise UsageError("The iterator is closed. Make a new one with iter(loader).")
            if self._sample >= self._chain.end:
                self._stop(None)
                raise StopIteration
            try:
                batch = self._take()
                result = dict(batch) if self._field is None else batch[self._field]
                following = min(self._sample + self._chain.batch_size, self._chain.end)
                cost, waited = total([self._cost, batch.cost]), time.perf_counter() - began
            except BaseException as error:
                # What was made ahead may have met the same fault, or be a batch out of step after Ctrl-C. So the next
                # call starts afresh.
                self._stop(_PATIENCE if isinstance(error, Exception) else 0)
                if isinstance(error, StopIteration):
                    raise RuntimeError("A transform raised StopIteration.") from error
                raise
            # No call follows, so no interrupt can come between these.
            self._sample = following
            self._batches += 1
            self._cost = cost
            self._waited += waited
            return result

    def _take(self) -> Batch:
        if scheduler := self._running_scheduler():
            batch: Batch = scheduler.take()
            return batch
        batch, placement = self._chain.batch(self._sample), self._loader.placement
        return placement.put(batch) if placement else batch

    def start_prefetch(self) -> None:
        """Starts reading before the first `next`.

            batches.start_prefetch()

        The first batches are then made while the model compiles.
        """
        with self._lock.held:
            try:
                self._running_scheduler()
            except BaseException:
                self._stop(0)
                raise

    def _running_scheduler(self) -> Scheduler | None:
        loader, chain, x64 = self._loader, self._chain, self._uses_jax and devices.x64_is_on()
        if self._scheduler and (self._scheduler.pid != os.getpid() or self._prefetching_x64 != x64):
            self._stop(None)
        if self._scheduler or self._closed or not loader.num_threads:
            return self._scheduler
        count, depth = loader.num_threads, max(loader.prefetch, 1)
        steps = steps_per_read(loader.bundle_steps, count, min(depth, chain.steps_from(self._sample)))
        transfer, setting = loader.placement.put if loader.placement else None, functools.partial(devices.x64, x64)
        self._scheduler = Scheduler(chain, self._sample, steps, count, depth, transfer, setting)
        self._prefetching_x64 = x64
        self._scheduler.fill()
        return self._scheduler

    def get_state(self) -> dict[str, Any]:
        """The position, as plain JSON that is the same on every host.

            text = json.dumps(batches.get_state())

        It counts only the batches that were handed over, not those that were made ahead.
        """
        return states.make(self._sample, self._chain.order_settings)

    def set_state(self, state: Mapping[str, Any] | str | bytes) -> None:
        """Goes on from a saved position, on any number of hosts. A state of another order of samples is refused.

            batches.set_state(json.loads(text))

        Args:
            state: What `get_state` gave, or its JSON text.
        """
        sample = states.sample_of(state, self._chain.order_settings, self._chain.sources)
        self._call_off_requests()
        with self._lock.held:
            self._stop(None)
            self._sample = self._first_sample = self._loader.restored_at = sample

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API. In Grain's version every process writes, and can do so before the directory exists."""
        state = self.get_state()

        async def write() -> None:
            state_files.write_state(await directory.await_creation(), state)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API. Grain's version fails when the number of processes has changed."""

        async def restore() -> None:
            self.set_state(state_files.read_state(directory))

        return restore()

    def close(self) -> None:
        """Waits for reads in flight, ends the threads and closes the shards.

            batches.close()

        Leaving a `with` block, or dropping the iterator, does so too.
        """
        self._call_off_requests()
        with self._lock.held:
            self._closed = True
            self._stop(None)

    def _call_off_requests(self) -> None:
        """Before the lock is taken, which a thread in `next` may hold for as long as an outage lasts."""
        if scheduler := self._scheduler:
            scheduler.call_off_requests()

    def _stop(self, patience: float | None) -> None:
        scheduler, self._scheduler = self._scheduler, None
        if scheduler:
            scheduler.stop(patience)
        # Only once, since other iterators may be reading the same files by the time that this one is collected.
        if scheduler or self._batches > self._batches_when_stopped:
            self._batches_when_stopped = self._batches
            self._chain.close_files()

    def __enter__(self) -> "LoaderIterator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # With a time limit, since a collection can interrupt a thread that holds a lock which the readers need.
        if not exiting():
            self._stop(_PATIENCE)
