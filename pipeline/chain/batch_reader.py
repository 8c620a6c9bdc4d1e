"""Makes a plan's batch: one routine for windows, goals, streams and mixtures."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base import buffers
from pipeline.base.types import Array
from pipeline.chain.explanation import name_samples
from pipeline.chain.fusion import Stages, fuse
from pipeline.chain.outline import Outline, Outliner, Outputs
from pipeline.chain.plan import Plan
from pipeline.ops.batch import Batch
from pipeline.ops.frames.program import Program
from pipeline.ops.frames.transform import deliver
from pipeline.ops.goals import with_goals
from pipeline.ops.nesting import from_paths
from pipeline.ops.padding import blank_steps
from pipeline.ops.spec import VALID
from pipeline.ops.transform import BatchTransform
from pipeline.store.read.cost import total
from pipeline.store.read.fetcher import Fetcher
from pipeline.store.read.read import AnyRead


class BatchJob(NamedTuple):
    """A batch of which all is done that needs no data. It is finished once. `stages` is None if they wait for masks."""

    plan: Plan
    outline: Outline
    stages: Stages | None
    reads: list[AnyRead]


class BatchReader:
    """It never changes, so threads may share it. `rest` is the transforms that are not fused into the read."""

    def __init__(self, outliner: Outliner, transforms: Sequence[BatchTransform]) -> None:
        self._outliner, self._keys = outliner, outliner.keys
        self.transforms, self._goals = with_goals(transforms, outliner.goals)
        self._fusion = fuse(outliner.keys, self.transforms)
        self.rest = self._fusion.rest

    def prepare(self, plan: Plan) -> BatchJob:
        outline = self._outliner.outline(plan, self._fusion.scalings)
        outline.batch.name_samples = functools.partial(name_samples, self._outliner.component_of, plan)
        if plan.finite:
            outline.batch[VALID] = plan.valid
            outline.batch.declare(VALID, per_step=False)
        has_masks = not any(fill.is_nested for fill in outline.fills)
        stages = self._fusion.stages(self._keys, outline.batch) if has_masks else None
        return BatchJob(plan, outline, stages, [read for fill in outline.fills for read in fill.reads])

    def trial(self, rows: int, finite: bool = False) -> Batch:
        """A batch of no rows, or of one real one, to try `rest` on."""
        return self.trial_of(self._outliner.sample_plan(rows, finite))

    def trial_of(self, plan: Plan) -> Batch:
        batch = self.read(self.prepare(plan))
        batch.name_samples = functools.partial(name_samples, self._outliner.component_of, plan, is_trial=True)
        return batch

    def read(self, job: BatchJob) -> Batch:
        """`finish`, with a fetcher of its own."""
        fetcher = Fetcher()
        try:
            fetcher.begin(job.reads)
            return self.finish(job, fetcher)
        finally:
            fetcher.drop(job.reads)

    def finish(self, job: BatchJob, fetcher: Fetcher) -> Batch:
        """The batch before `rest`. The fetcher has begun the job's reads."""
        empty, fills, blank_rows = job.outline
        batch = empty.with_values(empty, empty.spec)  # or the job would keep arrays alive that `rest` replaces
        if (stages := job.stages) is None:
            for fill in fills:
                fill.run_first(batch, fetcher)
            stages = self._fusion.stages(self._keys, batch)
        outputs = self._outputs(len(batch.samples), stages)
        for name, rows in blank_rows.items():
            self._put_blank(name, outputs[name], rows)
        batch.cost = total([fill.run(self._keys, outputs, fetcher) for fill in fills])
        for name, output in outputs.items():
            if isinstance(output, Program):
                deliver(output, batch)
            elif normalize := self._fusion.normalized.get(name):
                batch[name] = output.astype(normalize.dtype, copy=False)
                if normalize.keeps_padding and (blanks := blank_steps(batch, name, output.shape)):
                    batch[name][blanks.where] = 0
            else:
                batch[name] = output
        if paths := self._outliner.paths:
            return batch.with_values(from_paths((paths.get(key, (key,)), batch[key]) for key in batch), batch.spec)
        return batch

    def transformed(self, batch: Batch) -> Batch:
        for transform in self.rest:
            batch = transform.map(batch)
        if self._goals:
            batch.spec = batch.spec._replace(goals=self._goals)
        return batch

    def _outputs(self, rows: int, stages: Stages) -> Outputs:
        outputs: Outputs = {}
        for name, key in self._keys.items():
            if name in stages:
                outputs[name] = Program(stages[name])
            elif name in self._fusion.scalings:
                outputs[name] = buffers.empty((rows, *key.like.shape[1:]), np.float32)
            elif not key.is_allocated_by_fill:
                outputs[name] = key.empty(rows)
        return outputs

    def _put_blank(self, name: str, output: Array | Program, rows: Array) -> None:
        key = self._keys[name]
        if isinstance(output, Program):
            output.put_blank_rows(rows)
        elif key.field and (normalize := self._fusion.normalized.get(name)):
            output[rows] = normalize.scaled(name, key.field.blank((1,)))
        else:
            output[rows] = key.blank
