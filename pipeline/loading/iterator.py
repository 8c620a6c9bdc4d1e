"""The loader's iterator: one integer of state, and the threads that run ahead of it."""

import itertools
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import grain

from pipeline.base.errors import UsageError
from pipeline.loading import state_files, states
from pipeline.loading.prefetch import Prefetcher

if TYPE_CHECKING:
    from pipeline.loading.loader import Loader

_PATIENCE = 1.0


@dataclass(frozen=True)
class IteratorStats:
    """Totals over the batches handed over. If `wait_seconds` is a large share of the run, input is the bottleneck."""

    batches: int
    wait_seconds: float
    bytes_read: int


class LoaderIterator(grain.DatasetIterator):
    """Threads start with the first `next`. After an error the state still points at the batch that failed."""

    def __init__(self, loader: "Loader", sample: int, field: str | None = None) -> None:
        super().__init__()
        self._loader, self._sample, self._field = loader, sample, field
        self._prefetcher: Prefetcher | None = None
        self._batches, self._waited, self._bytes_read = 0, 0.0, 0

    @property
    def sample(self) -> int:
        """The number of the next batch's first sample."""
        return self._sample

    def stats(self) -> IteratorStats:
        return IteratorStats(self._batches, self._waited, self._bytes_read)

    def __next__(self) -> Any:
        loader, began = self._loader, time.perf_counter()
        if self._closed:
            raise UsageError("The iterator is closed. Make a new one with iter(loader).")
        if not loader.steps_from(self._sample):
            self._stop(None)
            raise StopIteration
        try:
            self.start_prefetch()
            batch = self._prefetcher.take() if self._prefetcher else loader.to_device(loader.host_batch(self._sample))
            result = dict(batch) if self._field is None else batch[self._field]
            self._batches += 1
            self._bytes_read += batch.bytes_read
            self._waited += time.perf_counter() - began
            self._sample = min(self._sample + loader.global_batch_size, loader.num_samples or sys.maxsize)
            return result
        except BaseException as error:
            # What was made ahead may have met the same fault, or be a batch out of step after Ctrl-C. So the next
            # call starts afresh.
            self._stop(_PATIENCE if isinstance(error, Exception) else 0)
            if isinstance(error, StopIteration):
                raise RuntimeError("A transform raised StopIteration.") from error
            raise

    def start_prefetch(self) -> None:
        loader = self._loader
        running = self._prefetcher and self._prefetcher.pid == os.getpid()
        if running or self._closed or not loader.num_threads:
            return
        samples = itertools.islice(
            itertools.count(self._sample, loader.global_batch_size), loader.steps_from(self._sample)
        )
        finish = loader.to_device if loader.sharding is not None else None
        self._prefetcher = Prefetcher(loader.host_batch, finish, samples, loader.num_threads, loader.prefetch)

    def get_state(self) -> dict[str, Any]:
        """Plain JSON, the same on every host. It counts only the batches that were handed over."""
        return states.make(self._sample, self._loader.order_settings)

    def set_state(self, state: Mapping[str, Any] | str | bytes) -> None:
        sample = states.sample_of(state, self._loader.order_settings)
        self._stop(None)
        self._sample = sample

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
        """Waits for reads in flight, ends the threads and closes the shards."""
        self._closed = True
        self._stop(None)

    def _stop(self, patience: float | None) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop(patience)
        if prefetcher or self._batches:
            self._loader.close_files()

    def __enter__(self) -> "LoaderIterator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # With a time limit, since a collection can interrupt a thread that holds a lock which the readers need.
        if not exiting():
            self._stop(_PATIENCE)
