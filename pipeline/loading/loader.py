"""`Loader`: the chain of Grain transforms from a training step to a batch."""

import math
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import grain
import jax
import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import RangeError, UsageError
from pipeline.chain.plan import Plan, Rows, ShardRows, SliceWindows
from pipeline.chain.read import ReadWindows
from pipeline.loading.devices import Placement
from pipeline.loading.iterator import LoaderIterator
from pipeline.loading.prefetch import defaults
from pipeline.ops.batch import Batch
from pipeline.ops.user import as_batch_transforms, rows_to_try
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource


class Loader:
    """Batches of windows. Each is a pure function of the source, the settings and its first sample's number.

    Training step `s` is the `global_batch_size` samples from `start_sample + s * global_batch_size`. This host gets
    its share of the rows as NumPy arrays or, with `sharding`, global JAX arrays.
    """

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        global_batch_size: int,
        *,
        seed: int = 0,
        fields: str | Iterable[str] | None = None,
        sampling: str = "episode",
        shuffle: bool = True,
        num_epochs: int | None = None,
        transforms: Sequence[Any] = (),
        shard_index: int | None = None,
        shard_count: int | None = None,
        sharding: jax.sharding.Sharding | None = None,
        provenance: bool = False,
        start_sample: int = 0,
        num_threads: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        self.source, self.sharding = source, sharding
        self.global_batch_size = size = arguments.integer("global_batch_size", global_batch_size, 1)
        if sharding is not None and (shard_index, shard_count) != (None, None):
            raise UsageError("`sharding` decides this host's rows, so leave out shard_index and shard_count.")
        self._placement = None if sharding is None else Placement(sharding, size)
        rows = self._placement.rows if self._placement else None
        self._shard = ShardRows(size, shard_index, shard_count, start_sample=start_sample, rows=rows)
        self._slice = SliceWindows(source, window, seed=seed, sampling=sampling, shuffle=shuffle, num_epochs=num_epochs)
        self._read = ReadWindows(source, window, fields, provenance=provenance)
        self._transforms = as_batch_transforms(transforms)
        self.epoch_size, self.num_samples = self._slice.epoch_size, self._slice.num_samples
        self.num_threads, self.prefetch = defaults(
            None if num_threads is None else arguments.integer("num_threads", num_threads, 0),
            None if prefetch is None else arguments.integer("prefetch", prefetch, 0),
            len(self.rows),
            self._try_out(),
            remote=any("://" in part.source.path for part in components_of(source)),
        )

    def _try_out(self) -> int:
        """Refuses transforms that cannot work, and returns the most bytes that a row takes on the way."""
        rows, tried = rows_to_try(self._transforms)
        batches = [self._read.map(self._read.sample_plan(rows, self.num_samples is not None))]
        for transform in tried:
            batches.append(transform.map(batches[-1]))
        if self._placement and len(tried) == len(self._transforms):
            self._placement.check(batches[-1])
        self.close_files()
        arrays = [[v for v in batch.values() if isinstance(v, np.ndarray)] for batch in batches if not batch.time_major]
        return max(sum(math.prod(array.shape[1:]) * array.itemsize for array in batch) for batch in arrays)

    @property
    def rows(self) -> Sequence[int]:
        """The rows of the global batch that this host reads."""
        return self._shard.rows

    @property
    def dataset(self) -> grain.MapDataset:
        """The batches by training step, for further Grain operations."""
        dataset = grain.MapDataset.range(self.steps_from(self._shard.start_sample))
        for transform in (self._shard, self._slice, self._read, *self._transforms, self.to_device, dict):
            dataset = dataset.map(transform)
        return dataset

    def batch_at(self, step: int) -> dict[str, Any]:
        return dict(self.to_device(self.host_batch(self._first_sample(step))))

    def plan(self, step: int) -> Plan:
        """The source, episode and start of every row of the global batch. Nothing is read."""
        return self._slice.map(Rows(self._first_sample(step), self.global_batch_size, range(self.global_batch_size)))

    def _first_sample(self, step: int) -> int:
        steps = self.steps_from(self._shard.start_sample)
        if not 0 <= arguments.integer("The training step", step) < steps:
            raise RangeError(f"There is no training step {step}: they run from 0 to {steps - 1:,}.")
        return self._shard.map(step).first

    def __iter__(self) -> LoaderIterator:
        return self.iter_from(0)

    def iter_from(self, step: int) -> LoaderIterator:
        """An iterator whose first batch is that of the given training step."""
        return LoaderIterator(self, min(self._shard.map(step).first, self.num_samples or sys.maxsize))

    def __len__(self) -> int:
        if self.num_samples is None:
            raise TypeError("An endless loader has no length. Set num_epochs, or see loader.epoch_size.")
        return self.steps_from(self._shard.start_sample)

    def __bool__(self) -> bool:
        return True

    # What follows serves the iterator.

    @cached_property
    def order_settings(self) -> dict[str, Any]:
        return self._slice.settings()

    def steps_from(self, sample: int) -> int:
        """How many batches are left. Grain takes sys.maxsize for endless."""
        if self.num_samples is None:
            return sys.maxsize
        return min(max(0, -((sample - self.num_samples) // self.global_batch_size)), sys.maxsize)

    def host_batch(self, sample: int) -> Batch:
        """The chain's result for the batch that starts at a sample. MapDataset's bookkeeping would hold the GIL."""
        batch: Batch = self._read.map(self._slice.map(Rows(sample, self.global_batch_size, self.rows)))
        for transform in self._transforms:
            batch = transform.map(batch)
        return batch

    def to_device(self, batch: Batch) -> Batch:
        return self._placement.put(batch) if self._placement else batch

    def close_files(self) -> None:
        for part in components_of(self.source):
            part.source.close()
