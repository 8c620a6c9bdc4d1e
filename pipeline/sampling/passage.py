"""The steps of a stream's batches, as tables that are worked out for many batches at once."""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array
from pipeline.sampling.ranges import spread
from pipeline.sampling.streams import Pieces


class Chunks(NamedTuple):
    """A batch's steps as (chunks, width) `steps` of one of `episodes` each, which is the form that a read takes.

    The first chunks are the batch itself, each from the episode in which it begins. A piece that begins inside one gets
    a further chunk, whose steps at the positions `spare` belong at the positions `late`. Filler is negative steps.
    """

    episodes: Array
    steps: Array
    late: Array
    spare: Array


class Passage:
    """`shape` is (batches, rows, steps). A table is made when it is first needed, and must not be changed."""

    def __init__(self, pieces: Pieces, shape: tuple[int, int, int]) -> None:
        self._pieces, self.shape = pieces, shape
        self._chunks: dict[int, list[Chunks]] = {}

    @cached_property
    def episodes(self) -> Array:
        return self._pieces.episode.repeat(self._pieces.size).reshape(self.shape)

    @cached_property
    def steps(self) -> Array:
        return spread(self._pieces.start, self._pieces.size).reshape(self.shape) * (self.episodes >= 0)

    @cached_property
    def is_first(self) -> Array:
        marks = np.zeros(self.shape, bool)
        marks.put(self._pieces.position, self._pieces.is_first)
        return marks

    def chunks(self, width: int) -> list[Chunks]:
        """Of each batch. The width must divide a window's length."""
        if width not in self._chunks:
            self._chunks[width] = self._cut(width)
        return self._chunks[width]

    def _cut(self, width: int) -> list[Chunks]:
        (position, size, episode, start, _), (batches, rows, length) = self._pieces, self.shape
        start, episode = np.where(episode < 0, -2 * length, start), episode.clip(0)
        per_batch, (chunk, column) = rows * length // width, np.divmod(position, width)
        begun = (position + size - 1) // width - chunk + (column == 0)
        episodes = episode.repeat(begun)
        firsts = (start - position).repeat(begun) + np.arange(0, batches * rows * length, width)

        inside = column.nonzero()[0]
        batch, own = np.divmod(chunk[inside], max(per_batch, 1))
        column, further = column[inside], batch.searchsorted(np.arange(batches + 1))
        if len(inside):
            episodes = np.insert(episodes, (batch + 1) * per_batch, episode[inside])
            firsts = np.insert(firsts, (batch + 1) * per_batch, start[inside] - column)
        steps = firsts[:, None] + np.arange(width)

        moved = np.minimum(size[inside], width - column)
        late = spread(own * width + column, moved)
        spare = late + ((per_batch + np.arange(len(inside)) - further[batch] - own) * width).repeat(moved)

        chunk_edges, move_edges = further + per_batch * np.arange(batches + 1), np.append(0, moved.cumsum())[further]
        spans = zip(_slices(chunk_edges), _slices(move_edges), strict=True)
        return [Chunks(episodes[some], steps[some], late[moves], spare[moves]) for some, moves in spans]


class StreamSteps(NamedTuple):
    """One batch of a stream. Its arrays are (rows, steps); filler has the episode -1."""

    passage: Passage
    batch: int

    @property
    def episodes(self) -> Array:
        return np.array(self.passage.episodes[self.batch])

    @property
    def steps(self) -> Array:
        return np.array(self.passage.steps[self.batch])

    @property
    def is_first(self) -> Array:
        return np.array(self.passage.is_first[self.batch])

    def chunks(self, width: int) -> Chunks:
        return self.passage.chunks(width)[self.batch]


def _slices(edges: Array) -> list[slice]:
    return [slice(low, high) for low, high in itertools.pairwise(edges.tolist())]
