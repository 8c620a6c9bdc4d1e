"""The loader's iterator: one integer of state, and the threads that run ahead of it."""

import functools
import os
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grain

from pipeline.base import arguments
from pipeline.base.errors import RangeError, UsageError
from pipeline.base.locks import PortableLock
from pipeline.chain.explanation import Explanation
from pipeline.loading import devices, explaining, state_files
from pipeline.loading.scheduler import Scheduler
from pipeline.loading.sequence import BatchSequence, State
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


class LoaderIterator(grain.DatasetIterator):
    """A loader's batches in turn, with a position that can be saved. A loader makes it.

        with iter(loader) as batches:
            batch = next(batches)

    Its threads start with the first `next`. After an error the state still points at the batch that failed. Threads
    that share it take turns, so each batch goes to one of them.

    Args:
        batches: Those that it is to give.
        field: Gives this key's array in place of the whole dict.
    """

    def __init__(self, batches: BatchSequence, field: str | None = None) -> None:
        super().__init__()
        self._sequence, self._next, self._field = batches, 0, field
        self._scheduler: Scheduler | None = None
        self._uses_jax = any(loader.placement or loader.chain.runs_users_code for loader in batches.loaders)
        self._prefetching_x64 = False
        self._lock = PortableLock()
        self._batches, self._waited, self._cost = 0, 0.0, Cost()
        self._batches_when_stopped = 0

    @property
    def sample(self) -> int:
        """The number of the next batch's first sample."""
        return self._sequence.at(self._next)[1]

    def stats(self) -> IteratorStats:
        """Totals over the batches that it has handed over.

            waited = batches.stats().wait_seconds

        They show whether input is the bottleneck.
        """
        bytes_read, decoded, cached, _ = self._cost
        executor = ", ".join(sorted({loader.chain.executor for loader in self._sequence.loaders}))
        return IteratorStats(self._batches, self._waited, bytes_read, executor, decoded, cached)

    def explain(self, offset: int = -1) -> Explanation:
        """As `loader.explain`, of a batch of this iterator's. It is right after any resume.

            print(batches.explain())

        Args:
            offset: -1 is the batch that it handed over last, and -2 the one before. 0 is the next, which after an error
                is the one that failed.
        """
        if (number := self._next + arguments.integer("offset", offset)) < 0:
            raise RangeError(
                f"The iterator has handed over {self._next:,} batches since it was made or restored, so it has none at "
                f"the offset {offset}. Its next one has the offset 0."
            )
        loader, first = self._sequence.at(number)
        return explaining.of_batch(loader.chain, first, f"The batch at offset {offset}")

    def __next__(self) -> Any:
        began = time.perf_counter()
        with self._lock.held:
            if self._closed:
                raise UsageError("The iterator is closed. Make a new one with iter(loader).")
            if self._next >= self._sequence.count:
                self._stop(None)
                raise StopIteration
            try:
                batch = self._take()
                result = dict(batch) if self._field is None else batch[self._field]
                cost, waited = total([self._cost, batch.cost]), time.perf_counter() - began
            except BaseException as error:
                # What was made ahead may have met the same fault, or be a batch out of step after Ctrl-C. So the next
                # call starts afresh.
                self._stop(_PATIENCE if isinstance(error, Exception) else 0)
                if isinstance(error, StopIteration):
                    raise RuntimeError("A transform raised StopIteration.") from error
                raise
            # No call follows, so no interrupt can come between these.
            self._next += 1
            self._batches += 1
            self._cost = cost
            self._waited += waited
            return result

    def _take(self) -> Batch:
        loader, first = self._sequence.at(self._next)
        if scheduler := self._running_scheduler():
            return loader.hand_over(scheduler.take())
        batch = loader.chain.batch(first)
        return loader.hand_over(loader.transfer(batch) if loader.transfer else batch)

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
        x64 = self._uses_jax and devices.x64_is_on()
        if self._scheduler and (self._scheduler.pid != os.getpid() or self._prefetching_x64 != x64):
            self._stop(None)
        if self._scheduler or self._closed or not self._sequence.prefetching.threads:
            return self._scheduler
        self._scheduler = Scheduler(self._sequence, self._next, functools.partial(devices.x64, x64))
        self._prefetching_x64 = x64
        self._scheduler.fill()
        return self._scheduler

    def get_state(self) -> dict[str, Any]:
        """The position, as plain JSON that is the same on every host.

            text = json.dumps(batches.get_state())

        It counts only the batches that were handed over, not those that were made ahead.
        """
        return self._sequence.state(self._next)

    def set_state(self, state: State) -> None:
        """Goes on from a saved position, on any number of hosts. A state of another order of samples is refused.

            batches.set_state(json.loads(text))

        Args:
            state: What `get_state` gave, or its JSON text.
        """
        restored = self._sequence.restored(state)
        self._call_off_requests()
        with self._lock.held:
            self._stop(None)
            self._sequence, self._next = restored, 0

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
        if self._is_exiting():  # Grain's wrappers close their parents when they are collected
            return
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
            for loader in self._sequence.loaders:
                loader.chain.close_files()

    def __enter__(self) -> "LoaderIterator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _is_exiting(self, ask: Callable[[], bool] = sys.is_finalizing) -> bool:
        """By then the threads have ended, and the modules' globals may be gone."""
        return ask()

    def __del__(self) -> None:
        # With a time limit, since a collection can interrupt a thread that holds a lock which the readers need.
        if not self._is_exiting():
            self._stop(_PATIENCE)
