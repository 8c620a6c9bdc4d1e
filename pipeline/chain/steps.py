"""The one list of steps from a host's rows to its batch, which the iterator and `loader.dataset` both run."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.chain.batch_reader import BatchJob
from pipeline.chain.caching import reader_for
from pipeline.chain.explanation import name_samples
from pipeline.chain.plan import Plan, Rows, ShardRows
from pipeline.chain.read import ReadWindows
from pipeline.chain.settings import OrderSettings
from pipeline.chain.slicing import SliceWindows
from pipeline.chain.streams import StreamOutliner
from pipeline.chain.windows import WindowOutliner
from pipeline.ops import blame
from pipeline.ops.batch import Batch
from pipeline.ops.inputs import InputKey, Inputs, note_inputs
from pipeline.ops.nesting import paths_in
from pipeline.ops.spec import kind_to_keep
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.reused_memory import OverlapError
from pipeline.ops.user.wrapping import as_batch_transforms, rows_to_try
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
        self.source, self.shard, self.slice, self.read = source, shard, slice, read
        self.transforms = list(transforms)
        self.reader, self._frame_caches = reader_for(read.outliner, read.sources, transforms)
        for own in read.sources:
            note_inputs([*as_batch_transforms(own.component.transforms), *transforms], _inputs(own))
        self.sources = {part.name: part.source for part in components_of(source)}
        self.batch_size = shard.batch_size
        slice.planner.check(shard.batch_size, shard.start_sample)
        self.end = slice.planner.end(shard.batch_size) or sys.maxsize  # the first sample that the stream lacks

    def then(self, transform: BatchTransform) -> "Chain":
        return Chain(self.source, self.shard, self.slice, self.read, [*self.transforms, transform])

    def _rows(self, sample: int) -> Rows:
        return Rows(sample, self.batch_size, self.shard.rows, self.shard.start_sample)

    def prepare(self, sample: int, steps: int = 1) -> BatchJob:
        """All that needs no data, for this host's rows of so many training steps from a sample on."""
        return self.reader.prepare(self.slice.planner.plan(self._rows(sample), steps))

    def finish(self, sample: int, read: Callable[[], Batch]) -> Batch:
        """Runs the transforms that are not fused on what `read` gives."""
        return self._finish(self._rows(sample), read)

    def _finish(self, rows: Rows, read: Callable[[], Batch]) -> Batch:
        try:
            return self.reader.transformed(read())
        except OverlapError:  # it comes at most once from each transform
            return self.batch_of(rows)
        except Exception as error:
            if blame.wants_episode(error):
                with contextlib.suppress(UsageError):  # there may be no such rows
                    self._note_row(error, rows)
            raise

    def _note_row(self, error: Exception, rows: Rows) -> None:
        """The rows are read again, since the error may be of a fused transform, or of one that wrote to them."""
        plan, numbers = self.slice.map(rows), np.array(rows.rows)

        def attempt(some: Array) -> None:
            # As many rows as ever, since a transform may count on that.
            self.reader.transformed(self._read(rows._replace(rows=np.resize(numbers[some], len(numbers)).tolist())))

        def name(some: Array) -> str:
            return name_samples(self.read.outliner.component_of, plan, plan.sample[some])

        blame.note_row(error, plan.valid.nonzero()[0], attempt, name)

    def _read(self, rows: Rows) -> Batch:
        return self.reader.read(self.reader.prepare(self.slice.map(rows)))

    def batch(self, sample: int) -> Batch:
        return self.batch_of(self._rows(sample))

    def batch_of(self, rows: Rows) -> Batch:
        """Of any rows, not only this host's."""
        return self._finish(rows, lambda: self._read(rows))

    def batch_at(self, step: int) -> Batch:
        return self.batch(self.shard.map(step).first)

    def global_plan(self, sample: int) -> Plan:
        return self.slice.map(self._rows(sample)._replace(rows=range(self.batch_size)))

    def steps_from(self, sample: int) -> int:
        """How many batches are left. Grain takes sys.maxsize for endless."""
        if self.slice.num_samples is None:
            return sys.maxsize
        return min(max(0, -((sample - self.end) // self.batch_size)), sys.maxsize)

    def try_out(self) -> tuple[Batch, int]:
        """Refuses transforms that cannot work. Returns the result of those that were tried, and a row's most bytes."""
        rows, tried = rows_to_try(self.reader.rest)
        batches = [self.reader.trial(rows, self.slice.num_samples is not None)]
        for transform in tried:
            batches.append(transform.map(batches[-1]))
        self.close_files()
        row_bytes = max(_row_bytes(batch) for batch in batches if not batch.spec.has_time_major)
        return batches[-1], row_bytes

    def rehearse(self) -> list[Batch]:
        """Batches of one real row, one of each source, so that what only data can show is refused before training."""
        plans, batches = [], []
        for number, source in enumerate(self.read.sources):
            with contextlib.suppress(UsageError):  # a source whose weight is 0 need not have a row
                plan = source.sample_plan(1, self.slice.num_samples is not None)
                plans.append(replace(plan, source=plan.source + number))
        for plan in plans:
            try:
                batches.append(self.reader.transformed(self.reader.trial_of(plan)))
            except Exception as error:  # the row may never be served; if it is, the error comes with its batch
                if isinstance(error, UsageError) and not isinstance(error, OverlapError):
                    raise
            finally:
                self.close_files()
        return batches

    @cached_property
    def order_settings(self) -> OrderSettings:
        return self.slice.planner.settings(self.batch_size)

    @property
    def executor(self) -> str:
        return ", ".join(sorted({source.table.executor for source in self.sources.values()}))

    @property
    def runs_users_code(self) -> bool:
        own = [step for part in components_of(self.source) for step in as_batch_transforms(part.transforms)]
        return any(isinstance(step, UserTransform) for step in (*own, *self.transforms))

    def close_files(self) -> None:
        for source in self.sources.values():
            source.close()
        for cache in self._frame_caches:
            cache.release()


def _inputs(source: WindowOutliner | StreamOutliner) -> Inputs:
    fields = {name: key.field for name, key in source.keys.items() if key.field and 0 not in key.field.shape}
    goals = {key: link.field for key, link in source.goals.items()}
    return {
        name: InputKey(field.shape, kind_to_keep(source.stored_name(name), field, field.kind), goals.get(name))
        for name, field in fields.items()
    }


def _row_bytes(batch: Batch) -> int:
    return sum(math.prod(own.shape[1:]) * own.itemsize for _, own in paths_in(batch) if isinstance(own, np.ndarray))
