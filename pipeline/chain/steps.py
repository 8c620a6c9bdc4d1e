"""The one list of steps from a host's rows to its batch, which the iterator and `loader.dataset` both run."""

import copy
import math
import sys
from collections.abc import Sequence

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.chain.plan import Plan, Rows, ShardRows
from pipeline.chain.read import ReadWindows
from pipeline.chain.settings import OrderSettings
from pipeline.chain.slicing import SliceWindows
from pipeline.chain.source_reader import PreparedRead
from pipeline.ops.batch import Batch
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.turns import OverlapError
from pipeline.ops.user.wrapping import rows_to_try
from pipeline.sources.backing import executors_of
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource


class Chain:
    def __init__(
        self,
        source: EpisodeSource | Mixture,
        shard: ShardRows,
        slice: SliceWindows,
        read: ReadWindows,
        transforms: Sequence[BatchTransform],
    ) -> None:
        self.shard, self.slice, self.read, self._transforms = shard, slice, read, read.absorb(transforms)
        self.source, self.listed = source, list(transforms)  # as they were given
        self.sources = {part.name: part.source for part in components_of(source)}
        self.batch_size = shard.batch_size
        slice.planner.check(shard.batch_size, shard.start_sample)
        self.end = slice.planner.end(shard.batch_size) or sys.maxsize  # the first sample that the stream lacks

    def then(self, transform: BatchTransform) -> "Chain":
        longer = copy.copy(self)
        longer._transforms = [*self._transforms, transform]
        longer.listed = [*self.listed, transform]
        return longer

    def prepare(self, sample: int, steps: int = 1) -> PreparedRead:
        """All that needs no data, for this host's rows of so many training steps from a sample on."""
        return self.read.prepare(self.slice.planner.plan(Rows(sample, self.batch_size, self.shard.rows), steps))

    def finish(self, sample: int, read: PreparedRead) -> Batch:
        return self._finish(Rows(sample, self.batch_size, self.shard.rows), read)

    def _finish(self, rows: Rows, read: PreparedRead) -> Batch:
        try:
            batch = read()
            for transform in self._transforms:
                batch = transform.map(batch)
        except OverlapError:  # it comes at most once from each transform
            return self.batch_of(rows)
        return batch

    def batch(self, sample: int) -> Batch:
        return self.finish(sample, self.prepare(sample))

    def batch_of(self, rows: Rows) -> Batch:
        """Of any rows, not only this host's."""
        return self._finish(rows, self.read.prepare(self.slice.map(rows)))

    def batch_at(self, step: int) -> Batch:
        return self.batch(self.shard.map(step).first)

    def global_plan(self, sample: int) -> Plan:
        return self.slice.map(Rows(sample, self.batch_size, range(self.batch_size)))

    def steps_from(self, sample: int) -> int:
        """How many batches are left. Grain takes sys.maxsize for endless."""
        if self.slice.num_samples is None:
            return sys.maxsize
        return min(max(0, -((sample - self.end) // self.batch_size)), sys.maxsize)

    def try_out(self) -> tuple[Batch | None, int]:
        """Refuses transforms that cannot work. Returns their result, if all were tried, and a row's most bytes."""
        rows, tried = rows_to_try(self._transforms)
        batches = [self.read.prepare(self.read.sample_plan(rows, self.slice.num_samples is not None))()]
        for transform in tried:
            batches.append(transform.map(batches[-1]))
        self.close_files()
        row_bytes = max(_row_bytes(batch) for batch in batches if not batch.spec.has_time_major)
        return batches[-1] if len(tried) == len(self._transforms) else None, row_bytes

    @cached_property
    def order_settings(self) -> OrderSettings:
        return self.slice.planner.settings(self.batch_size)

    @property
    def executor(self) -> str:
        return executors_of(source.backing for source in self.sources.values())

    @property
    def runs_users_code(self) -> bool:
        return self.read.runs_users_code or any(isinstance(step, UserTransform) for step in self._transforms)

    def close_files(self) -> None:
        for source in self.sources.values():
            source.close()


def _row_bytes(batch: Batch) -> int:
    return sum(math.prod(value.shape[1:]) * value.itemsize for value in batch.values() if isinstance(value, np.ndarray))
