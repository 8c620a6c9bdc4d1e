"""The steps of a stream's batches, as tables that are worked out for many batches at once."""

import itertools
from typing import NamedTuple

import numpy as np

from pipeline.base.lazy import cached_property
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


class StreamBlock:
    """`shape` is (batches, rows, steps). A table is made when it is first needed, and must not be changed.

    Filler is read from outside `filler_episode`, which must therefore not be an excluded one.
    """

    def __init__(self, pieces: Pieces, shape: tuple[int, int, int], filler_episode: int = 0) -> None:
        self._pieces, self.shape, self._filler_episode = pieces, shape, filler_episode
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

    @cached_property
    def runs(self) -> Array:
        return self._pieces.run.repeat(self._pieces.size).reshape(self.shape)

    def chunks(self, width: int) -> list[Chunks]:
        """Of each batch. The width must divide a window's length."""
        if width not in self._chunks:
            self._chunks[width] = self._cut(width)
        return self._chunks[width]

    def _cut(self, width: int) -> list[Chunks]:
        batches, rows, length = self.shape
        pieces, per_batch = _readable(self._pieces, length, self._filler_episode), rows * length // width
        episodes, firsts = _heads_of_chunks(pieces, width)

        # A piece that begins inside a chunk gets a further one, which is put after its batch's own.
        position, size, episode, start = (values[pieces.position % width > 0] for values in pieces[:4])
        batch, place = np.divmod(position, max(rows * length, 1))
        column, further_before = place % width, batch.searchsorted(np.arange(batches + 1))
        if len(position):
            episodes = np.insert(episodes, (batch + 1) * per_batch, episode)
            firsts = np.insert(firsts, (batch + 1) * per_batch, start - column)
        steps = firsts[:, None] + np.arange(width)

        further_chunk = per_batch + np.arange(len(position)) - further_before[batch]  # its number in the batch
        moved = np.minimum(size, width - column)
        late, spare = spread(place, moved), spread(further_chunk * width + column, moved)

        chunk_edges = further_before + per_batch * np.arange(batches + 1)
        move_edges = np.append(0, moved.cumsum())[further_before]
        spans = zip(_slices(chunk_edges), _slices(move_edges), strict=True)
        return [Chunks(episodes[some], steps[some], late[moves], spare[moves]) for some, moves in spans]


def _readable(pieces: Pieces, length: int, episode: int) -> Pieces:
    """With filler as steps well before this episode, which are read as zeros."""
    start = np.where(pieces.episode < 0, -2 * length, pieces.start)
    return pieces._replace(episode=np.where(pieces.episode < 0, episode, pieces.episode), start=start)


def _heads_of_chunks(pieces: Pieces, width: int) -> tuple[Array, Array]:
    """The episode and the step at every `width`-th position."""
    position, size, episode, start = pieces[:4]
    heads = (position + size - 1) // width - (position - 1) // width  # how many of them each piece has
    episodes = episode.repeat(heads)
    return episodes, (start - position).repeat(heads) + width * np.arange(len(episodes))


class StreamSteps(NamedTuple):
    """One batch of a stream. Its arrays are (rows, steps); filler has the episode -1."""

    block: StreamBlock
    batch: int
    opening: Array | None = None  # the rows, if any, that are their loader's first

    @property
    def episodes(self) -> Array:
        return np.array(self.block.episodes[self.batch])

    @property
    def steps(self) -> Array:
        return np.array(self.block.steps[self.batch])

    @property
    def is_first(self) -> Array:
        marks = np.array(self.block.is_first[self.batch])
        if self.opening is not None:
            marks[self.opening, 0] = True
        return marks

    @property
    def runs(self) -> Array:
        """A number that changes only where `is_first` is true. It must not be written to."""
        return np.asarray(self.block.runs[self.batch])

    def chunks(self, width: int) -> Chunks:
        return self.block.chunks(width)[self.batch]


def _slices(edges: Array) -> list[slice]:
    return [slice(low, high) for low, high in itertools.pairwise(edges.tolist())]
