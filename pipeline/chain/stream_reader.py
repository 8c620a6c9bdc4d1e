"""Reads the windows of a stream, which run across episodes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.fusion import Fusion
from pipeline.chain.plan import Plan
from pipeline.chain.source_reader import PreparedRead, chosen_fields, longest_episode
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, BatchSpec, KeySpec, blank_of
from pipeline.ops.transform import BatchTransform
from pipeline.sampling.ranges import spread
from pipeline.sampling.streams import Pieces
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request

IS_FIRST = "_is_first"
_PROVENANCE = ("_episode", "_step", "_length")


class _Chunks(NamedTuple):
    """A batch's steps in equal chunks, since a request's rows are equally wide and each lies in one episode.

    The first chunks are the batch itself, each read from the episode in which it begins. A piece that begins inside
    one gets a further chunk, whose steps at the positions `spare` belong at the positions `late`.
    """

    episodes: Array
    steps: Array
    late: Array
    spare: Array

    @classmethod
    def of(cls, pieces: Pieces, size: int, width: int) -> "_Chunks":
        position, count, episode, start, _ = pieces
        chunk, column = np.divmod(position, width)
        inside = column.nonzero()[0]
        begun = (position + count - 1) // width - chunk + (column == 0)
        further, columns = size + width * np.arange(len(inside)), column[inside]
        firsts = np.concatenate([(start - position).repeat(begun) + np.arange(0, size, width), start[inside] - columns])
        counts = np.minimum(count[inside], width - columns)
        late = spread(position[inside], counts)
        spare = late + (further - chunk[inside] * width).repeat(counts)
        return cls(
            np.concatenate([episode.repeat(begun), episode[inside]]), firsts[:, None] + np.arange(width), late, spare
        )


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
        self._width = _chunk_width(length, component.source.lengths)
        self._fusion = Fusion(component, self._stepwise)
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
        pieces = Pieces(zeros, zeros + self._length, episodes, zeros, zeros + 1)
        return Plan(zeros, zeros, episodes, zeros, 0, finite, pieces=pieces)

    def check_fit(self, plan: Plan) -> None:
        """A plan that was made for another window or source may name anything."""
        assert plan.pieces is not None
        lengths, (_, count, episode, start, _) = self.component.source.lengths, plan.pieces
        is_foreign = count.sum() != len(plan.sample) * self._length or (episode >= len(lengths)).any()
        if is_foreign or ((episode >= 0) & (start + count > lengths[episode])).any():
            raise UsageError("The plan is of another stream. Give SliceWindows and ReadWindows one source and window.")

    def prepare(self, plan: Plan) -> PreparedRead:
        assert plan.pieces is not None
        extra, pieces = self._own_keys(plan, plan.pieces), plan.pieces
        if plan.finite:  # filler becomes steps before an episode's first, which are read as zeros
            starts = np.where(pieces.episode < 0, -2 * self._length, pieces.start)
            pieces = pieces._replace(episode=pieces.episode.clip(0), start=starts)
        stepwise = chunked = None
        if self._stepwise:
            steps = spread(pieces.start, pieces.size)[:, None]
            stepwise = self._plan(self._stepwise, pieces.episode.repeat(pieces.size), steps)
        if self._chunked:
            chunks = _Chunks.of(pieces, len(plan.sample) * self._length, self._width)
            chunked = self._plan(self._chunked, chunks.episodes, chunks.steps), chunks
        return functools.partial(self._read, plan, extra, stepwise, chunked)

    def _plan(self, fields: Mapping[str, Field], episodes: Array, steps: Array) -> Reading:
        wanted = {name: steps if field.per_step else None for name, field in fields.items()}
        return self._backing.plan(Request(episodes, wanted, zero_pad=True, scalings=self._fusion.scalings))

    def _own_keys(self, plan: Plan, pieces: Pieces) -> dict[str, Array]:
        shape = len(plan.sample), self._length
        keys = {IS_FIRST: np.zeros(shape, bool)}
        keys[IS_FIRST].put(pieces.position, pieces.is_first)
        if plan.finite or self._provenance:
            episodes = pieces.episode.repeat(pieces.size).reshape(shape)
            real = episodes >= 0
        if plan.finite:
            keys[MASK] = real
        if self._provenance:
            steps, lengths = spread(pieces.start, pieces.size).reshape(shape), self.component.source.lengths[episodes]
            keys |= zip(_PROVENANCE, (episodes, steps * real, lengths * real), strict=True)
            keys["_start"] = plan.start.copy()
        return keys

    def _read(
        self, plan: Plan, extra: dict[str, Array], stepwise: Reading | None, chunked: tuple[Reading, _Chunks] | None
    ) -> Batch:
        batch = Batch(dict.fromkeys(self.fields) | extra, plan.sample, plan.seed, self._specs[plan.finite])
        if chunked:
            self._read_chunks(batch, *chunked)
        fused = self._fusion.begin(batch, dict.fromkeys(self._stepwise, (self._length,)))
        if stepwise:
            self._read_steps(batch, stepwise, fused)
        self._fusion.finish(batch, fused, None)
        return batch

    def _read_steps(self, batch: Batch, reading: Reading, fused: Mapping[str, Any]) -> None:
        rows = len(batch.samples)
        batch |= {
            name: field.empty((rows, self._length)) for name, field in self._stepwise.items() if name not in fused
        }
        out = {name: fused[name] if name in fused else batch[name] for name in self._stepwise}
        for name, value in out.items():
            if isinstance(value, np.ndarray):
                out[name] = value.reshape(rows * self._length, 1, *value.shape[2:])
        batch.bytes_read += reading(out)

    def _read_chunks(self, batch: Batch, reading: Reading, chunks: _Chunks) -> None:
        rows, count, width = len(batch.samples), len(chunks.episodes), self._width
        room = 1 << count.bit_length()  # in a few sizes, so that the memory can serve later batches
        out = {
            name: field.empty((room, width) if field.per_step else (room,))[:count]
            for name, field in self._chunked.items()
        }
        batch.bytes_read += reading(out)
        for name, field in self._chunked.items():
            steps = (
                out[name].reshape(count * width, *out[name].shape[2:]) if field.per_step else out[name].repeat(width, 0)
            )
            steps[chunks.late] = steps.take(chunks.spare, axis=0)
            batch[name] = steps[: rows * self._length].reshape(rows, self._length, *steps.shape[1:])
            if MASK in batch and not field.per_step:
                batch[name][~batch[MASK]] = field.blank((1,))


def _chunk_width(length: int, lengths: Array) -> int:
    """The widest that divides a window, and is no wider than the mean episode: so few chunks are mostly spare."""
    mean = int(lengths.sum()) // max(1, int(np.count_nonzero(lengths)))
    return next(width for width in range(max(1, min(length, mean)), 0, -1) if length % width == 0)
