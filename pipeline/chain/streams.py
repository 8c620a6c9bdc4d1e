"""Outlines the batches of a stream, whose windows run across episodes."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array, Bytes
from pipeline.chain.outline import Fill, Key, Outline, Outliner, Outputs, spec_through
from pipeline.chain.plan import Plan
from pipeline.chain.windows import chosen_fields, longest_episode
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, BatchSpec, KeySpec, blank_of, kind_to_keep, mask_of
from pipeline.sampling.stream_block import Chunks, StreamBlock, StreamSteps
from pipeline.sampling.streams import Pieces
from pipeline.sources.mixture import Component
from pipeline.store.codecs.sink import FrameSink
from pipeline.store.format.fields import Field
from pipeline.store.read.cost import Cost, total
from pipeline.store.read.fetcher import Fetcher
from pipeline.store.read.frame_cache import CachedField
from pipeline.store.read.read import AnyRead
from pipeline.store.read.request import Request

IS_FIRST = "_is_first"
_PROVENANCE = ("_episode", "_step", "_length")


class StreamOutliner(Outliner):
    """A field with a record per step is read step by step, straight into the batch. The others are read in chunks.

    Every field gets a time axis, since a row has several episodes.
    """

    def __init__(
        self,
        component: Component,
        length: int,
        fields: Sequence[str] | None,
        provenance: bool,
        cached: Mapping[str, CachedField] = {},
    ) -> None:
        self.component, self._length, self._provenance = component, length, provenance
        self._cached = cached
        self.fields, self._table = chosen_fields(component, fields), component.source.table
        self._stepwise = {name: name for name in self.fields if self._table.has_record_per_step(name)}
        self._chunked = {name: name for name in self.fields if name not in self._stepwise}
        self.keys = {name: self._key(name, field) for name, field in self.fields.items()}
        self.keys |= {name: self.keys[name].through(own) for name, own in cached.items()}
        self.steps_read = length * len(self.fields)
        self._width = _chunk_width(length, component.source.lengths)
        masked = filter(self._table.has_padding, self.fields)
        self._recorded = {name: component.source.lengths - self._table.padded(name) for name in masked}
        self._specs = {finite: self._declare(finite) for finite in (False, True)}

    def _key(self, name: str, field: Field) -> Key:
        if name in self._stepwise:
            return Key.of(field, (self._length,), scales=self._table.scales(name))
        key = Key.of(field, (self._length,), is_allocated_by_fill=True)
        return key._replace(takes_sink=key.takes_sink and field.per_step)

    def stored_name(self, key: str) -> str:
        return key

    def through_cache(self, component: Component, cached: Mapping[str, CachedField]) -> "StreamOutliner":
        return StreamOutliner(component, self._length, list(self.fields), self._provenance, cached)

    def _declare(self, finite: bool) -> BatchSpec:
        own = [IS_FIRST, *([MASK] if finite else []), *(_PROVENANCE if self._provenance else ())]
        declared = dict.fromkeys(own, KeySpec(per_step=True))
        for name, field in self.fields.items():
            mask, from_files = MASK if finite else None, self._table.has_image_files(name)
            spec = KeySpec(True, mask=mask, padded=finite, blank=blank_of(field), from_files=from_files)
            spec = spec._replace(kind=kind_to_keep(name, field, field.kind))
            declared[name] = spec_through(spec, self._cached.get(name))
        for name in self._recorded:
            declared[name] = declared[name]._replace(mask=mask_of(name), padded=True)
            declared[mask_of(name)] = KeySpec(per_step=True)
        if self._provenance:
            declared["_start"] = KeySpec(per_step=False)
        return BatchSpec(declared, tuple(name for name in self.component.schema if name not in self.fields), (True,))

    def outline(self, plan: Plan, scalings: Mapping[str, Array]) -> Outline:
        assert plan.stream is not None
        values, fills = dict.fromkeys(self.fields) | self._own_keys(plan, plan.stream), list[Fill]()
        if self._chunked:
            chunks, shape = plan.stream.chunks(self._width), (len(plan.sample), self._length)
            reads = self._reads(self._chunked, chunks, scalings)
            fills.append(_ChunkFill(reads, self._chunked, chunks, shape, values.get(MASK)))
        if self._stepwise:
            reads = self._reads(self._stepwise, plan.stream.chunks(1), scalings)
            fills.append(Fill(reads, self._stepwise, (len(plan.sample) * self._length, 1)))
        batch = Batch(values, plan.sample, plan.seed, self._specs[plan.finite])
        batch.runs = plan.stream.runs
        return Outline(batch, fills, {})

    def _reads(self, names: Mapping[str, str], chunks: Chunks, scalings: Mapping[str, Array]) -> list[AnyRead]:
        wanted = {name: chunks.steps if self.fields[name].per_step else None for name in names}
        return self._table.plan(Request(chunks.episodes, wanted, zero_pad=True, scalings=scalings, cached=self._cached))

    def _own_keys(self, plan: Plan, stream: StreamSteps) -> dict[str, Array]:
        keys = {IS_FIRST: stream.is_first}
        if plan.finite:
            keys[MASK] = stream.episodes >= 0
        for name, recorded in self._recorded.items():
            keys[mask_of(name)] = (stream.episodes >= 0) & (stream.steps < recorded[stream.episodes])
        if self._provenance:
            episodes = stream.episodes
            lengths = self.component.source.lengths[episodes] * (episodes >= 0)
            keys |= zip(_PROVENANCE, (episodes, stream.steps, lengths), strict=True)
            keys["_start"] = plan.start.copy()
        return keys

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        zeros = np.zeros(rows, np.int64)
        episodes = zeros + (rows and longest_episode(self.component))
        pieces = Pieces(zeros, zeros + self._length, episodes, zeros, zeros + 1, zeros)
        block = StreamBlock(pieces, (1, rows, self._length))
        return Plan(zeros, zeros, episodes, zeros, 0, finite, stream=StreamSteps(block, 0))

    def check_fit(self, plan: Plan) -> None:
        assert plan.stream is not None
        lengths, episodes, steps = self.component.source.lengths, plan.stream.episodes, plan.stream.steps
        is_foreign = steps.shape[1] != self._length or (episodes >= len(lengths)).any()
        if is_foreign or ((episodes >= 0) & (steps >= lengths[episodes])).any():
            raise UsageError("The plan is of another stream. Give SliceWindows and ReadWindows one source and window.")


def _chunk_width(length: int, lengths: Array) -> int:
    """The widest that divides a window, and is no wider than the mean episode: so few chunks are mostly spare."""
    mean = int(lengths.sum()) // max(1, int(np.count_nonzero(lengths)))
    return next(width for width in range(max(1, min(length, mean)), 0, -1) if length % width == 0)


class _ChunkFill(Fill):
    """Reads more steps than the batch has, and moves the spare ones to where they belong."""

    def __init__(
        self, reads: list[AnyRead], names: Mapping[str, str], chunks: Chunks, shape: tuple[int, int], mask: Array | None
    ) -> None:
        super().__init__(reads, names)
        self._chunks, self._rows_and_steps, self._mask = chunks, shape, mask

    def run(self, keys: Mapping[str, Key], outputs: Outputs, fetcher: Fetcher) -> Cost:
        chunks, (count, width), size = self._chunks, self._chunks.steps.shape, int(np.prod(self._rows_and_steps))
        room = 1 << count.bit_length()  # in a few sizes, so that the memory can serve later batches
        fields = {name: field for name in self._stored if name not in outputs and (field := keys[name].field)}
        arrays = {name: f.empty((room, width) if f.per_step else (room,))[:count] for name, f in fields.items()}
        sinks = {name: _Rearranged(outputs[name], chunks, size) for name in self._stored if name not in fields}
        cost = total([fetcher.run(read, {**arrays, **sinks}) for read in self.reads])
        for name, values in arrays.items():
            field = fields[name]
            steps = values.reshape(count * width, *values.shape[2:]) if field.per_step else values.repeat(width, axis=0)
            steps[chunks.late] = steps[chunks.spare]
            outputs[name] = steps[:size].reshape(*self._rows_and_steps, *steps.shape[1:])
            if self._mask is not None and not field.per_step:
                outputs[name][~self._mask] = field.blank((1,))
        return cost


class _Rearranged(FrameSink):
    """Passes the chunks' frames on to the batch's slots, and drops those that the batch does not have."""

    def __init__(self, sink: FrameSink, chunks: Chunks, size: int) -> None:
        self._sink, self._slots = sink, np.arange(chunks.steps.size)
        self._slots[size:] = self._slots[chunks.late] = -1
        self._slots[chunks.spare] = chunks.late

    def put(self, slot: int, frames: Array) -> None:
        slots = self._slots[slot : slot + len(frames)]
        edges = [0, *((np.diff(slots) != 1) | (slots[:-1] < 0)).nonzero()[0] + 1, len(slots)]
        for first, stop in itertools.pairwise(edges):
            if slots[first] >= 0:
                self._sink.put(int(slots[first]), frames[first:stop])

    def put_file(self, slots: list[int], file: Bytes) -> None:
        if kept := self._kept(slots):
            self._sink.put_file(kept, file)

    def put_blank(self, slots: list[int]) -> None:
        self._sink.put_blank(self._kept(slots))

    def _kept(self, slots: list[int]) -> list[int]:
        return [slot for slot in self._slots[slots].tolist() if slot >= 0]

    @property
    def blank(self) -> Array:
        return self._sink.blank
