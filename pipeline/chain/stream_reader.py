"""Reads the windows of a stream, which run across episodes."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.fusion import Fusion, Stages
from pipeline.chain.plan import Plan
from pipeline.chain.source_reader import PreparedRead, chosen_fields, longest_episode
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, BatchSpec, KeySpec, blank_of
from pipeline.ops.transform import BatchTransform
from pipeline.sampling.passage import Chunks, Passage, StreamSteps
from pipeline.sampling.streams import Pieces
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request

IS_FIRST = "_is_first"
_PROVENANCE = ("_episode", "_step", "_length")


class StreamReader:
    """A field with a record per step is read step by step, straight into the batch. The others are read in chunks.

    Every field gets a time axis, since a row has several episodes.
    """

    runs_users_code = False

    def __init__(self, component: Component, length: int, fields: Sequence[str] | None, provenance: bool) -> None:
        self.component, self._length, self._provenance = component, length, provenance
        self.fields, self._backing = chosen_fields(component, fields), component.source.backing
        self._stepwise = {name: field for name, field in self.fields.items() if self._backing.has_record_per_step(name)}
        self._chunked = {name: field for name, field in self.fields.items() if name not in self._stepwise}
        self.steps_read = length * len(self.fields)
        self._width = _chunk_width(length, component.source.lengths)
        self._fusion = Fusion(component, self._stepwise, dict.fromkeys(self._stepwise, (length,)))
        self._specs = {finite: self._declare(finite) for finite in (False, True)}

    def _declare(self, finite: bool) -> BatchSpec:
        own = [IS_FIRST, *([MASK] if finite else []), *(_PROVENANCE if self._provenance else ())]
        declared = dict.fromkeys(own, KeySpec(per_step=True))
        for name, field in self.fields.items():
            declared[name] = KeySpec(True, mask=MASK if finite else None, padded=finite, blank=blank_of(field))
        if self._provenance:
            declared["_start"] = KeySpec(per_step=False)
        return BatchSpec(declared, tuple(name for name in self.component.schema if name not in self.fields))

    def absorb(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Takes over what it can do of the transforms as it reads, and returns the others."""
        return self._fusion.absorb(transforms)

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        """A plan of no rows, or of one from the longest episode, to try transforms on."""
        zeros = np.zeros(rows, np.int64)
        episodes = zeros + (rows and longest_episode(self.component))
        passage = Passage(Pieces(zeros, zeros + self._length, episodes, zeros, zeros + 1), (1, rows, self._length))
        return Plan(zeros, zeros, episodes, zeros, 0, finite, stream=StreamSteps(passage, 0))

    def check_fit(self, plan: Plan) -> None:
        """A plan that was made for another window or source may name anything."""
        assert plan.stream is not None
        lengths, episodes, steps = self.component.source.lengths, plan.stream.episodes, plan.stream.steps
        is_foreign = steps.shape[1] != self._length or (episodes >= len(lengths)).any()
        if is_foreign or ((episodes >= 0) & (steps >= lengths[episodes])).any():
            raise UsageError("The plan is of another stream. Give SliceWindows and ReadWindows one source and window.")

    def prepare(self, plan: Plan) -> PreparedRead:
        assert plan.stream is not None
        stepwise = self._plan(self._stepwise, plan.stream.chunks(1)) if self._stepwise else None
        chunked = self._plan(self._chunked, plan.stream.chunks(self._width)) if self._chunked else None
        values = dict.fromkeys(self.fields) | self._own_keys(plan, plan.stream)
        outline = Batch(values, plan.sample, plan.seed, self._specs[plan.finite])
        return functools.partial(self._read, plan, outline, self._fusion.prepare(outline), stepwise, chunked)

    def _plan(self, fields: Mapping[str, Field], chunks: Chunks) -> Reading:
        wanted = {name: chunks.steps if field.per_step else None for name, field in fields.items()}
        return self._backing.plan(Request(chunks.episodes, wanted, zero_pad=True, scalings=self._fusion.scalings))

    def _own_keys(self, plan: Plan, stream: StreamSteps) -> dict[str, Array]:
        keys = {IS_FIRST: stream.is_first}
        if plan.finite:
            keys[MASK] = stream.episodes >= 0
        if self._provenance:
            episodes = stream.episodes
            lengths = self.component.source.lengths[episodes] * (episodes >= 0)
            keys |= zip(_PROVENANCE, (episodes, stream.steps, lengths), strict=True)
            keys["_start"] = plan.start.copy()
        return keys

    def _read(
        self, plan: Plan, outline: Batch, stages: Stages, stepwise: Reading | None, chunked: Reading | None
    ) -> Batch:
        assert plan.stream is not None
        batch = outline.with_values(outline, outline.spec)
        if chunked:
            self._read_chunks(batch, chunked, plan.stream.chunks(self._width))
        if stepwise:
            self._read_steps(batch, stages, stepwise)
        return batch

    def _read_steps(self, batch: Batch, stages: Stages, reading: Reading) -> None:
        rows, out = len(batch.samples), {}
        fused = self._fusion.begin(rows, stages)
        for name, field in self._stepwise.items():
            if name not in fused:
                batch[name] = field.empty((rows, self._length))
            target = fused.get(name, batch[name])
            is_array = isinstance(target, np.ndarray)
            out[name] = target.reshape(rows * self._length, 1, *target.shape[2:]) if is_array else target
        batch.bytes_read += reading(out)
        self._fusion.finish(batch, fused, None)

    def _read_chunks(self, batch: Batch, reading: Reading, chunks: Chunks) -> None:
        rows, (count, width) = len(batch.samples), chunks.steps.shape
        room = 1 << count.bit_length()  # in a few sizes, so that the memory can serve later batches
        leading = {True: (room, width), False: (room,)}
        out = {name: field.empty(leading[field.per_step])[:count] for name, field in self._chunked.items()}
        batch.bytes_read += reading(out)
        for name, values in out.items():
            field = self._chunked[name]
            steps = values.reshape(count * width, *values.shape[2:]) if field.per_step else values.repeat(width, axis=0)
            steps[chunks.late] = steps[chunks.spare]
            batch[name] = steps[: rows * self._length].reshape(rows, self._length, *steps.shape[1:])
            if MASK in batch and not field.per_step:
                batch[name][~batch[MASK]] = field.blank((1,))


def _chunk_width(length: int, lengths: Array) -> int:
    """The widest that divides a window, and is no wider than the mean episode: so few chunks are mostly spare."""
    mean = int(lengths.sum()) // max(1, int(np.count_nonzero(lengths)))
    return next(width for width in range(max(1, min(length, mean)), 0, -1) if length % width == 0)
