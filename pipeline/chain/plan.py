"""A training step's rows on this host, and the plan of their windows. Nothing here reads data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import grain
import jax

from pipeline.base import arguments, limits
from pipeline.base.errors import RangeError, UsageError, some
from pipeline.base.types import Array
from pipeline.sampling.goals import GoalSteps
from pipeline.sampling.passage import StreamSteps


class Rows(NamedTuple):
    """Some rows of the global batch that starts at sample `first`."""

    first: int
    batch_size: int
    rows: Sequence[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """An entry per row. A filler row, past the end of a finite stream, is not `valid` and has episode -1.

        plan = loader.plan(7)
        plan.episode[0], plan.start[0]  # of the first row of training step 7

    `stride` is there if a window draws it. `goals` has each goal's `episode`, `step` and `distance`. In a stream,
    `episode` and `start` are those of a row's first step, and `stream` has `episodes` and `steps` for all.
    """

    sample: Array
    source: Array
    episode: Array
    start: Array
    seed: int
    finite: bool
    stride: Array | None = None
    goals: Mapping[str, GoalSteps] = field(default_factory=dict)
    stream: StreamSteps | None = None

    @property
    def valid(self) -> Array:
        return self.episode >= 0

    def of_rows(self, rows: Array) -> "Plan":
        """Some rows of a plan that is not a stream's."""
        windows = self.sample[rows], self.source[rows], self.episode[rows], self.start[rows]
        goals = {name: steps.of_rows(rows) for name, steps in self.goals.items()}
        return Plan(*windows, self.seed, self.finite, None if self.stride is None else self.stride[rows], goals)


def host_rows(global_batch_size: int, shard_index: int | None, shard_count: int | None) -> range:
    if (shard_index is None) != (shard_count is None):
        raise UsageError("Pass both shard_index and shard_count, or neither to use this JAX process's.")
    count = jax.process_count() if shard_count is None else arguments.integer("shard_count", shard_count, 1)
    index = jax.process_index() if shard_index is None else arguments.integer("shard_index", shard_index, 0)
    if index >= count:
        raise UsageError(f"shard_index must be below shard_count, but they are {index} and {count}.")
    size, rest = divmod(global_batch_size, count)
    if rest:
        raise UsageError(
            f"global_batch_size {global_batch_size} is not divisible by the {count} hosts. Use a multiple of {count}, "
            f"such as {(size + 1) * count}."
        )
    return range(index * size, (index + 1) * size)


class ShardRows(grain.transforms.Map):
    """Maps a training step to this host's `Rows`: an equal, contiguous share, or the given `rows`."""

    def __init__(
        self,
        global_batch_size: int,
        shard_index: int | None = None,
        shard_count: int | None = None,
        *,
        start_sample: int = 0,
        rows: Sequence[int] | None = None,
    ) -> None:
        self.batch_size = arguments.integer("global_batch_size", global_batch_size, 1)
        self.start_sample = arguments.integer("start_sample", start_sample, 0)
        if rows is None:
            rows = host_rows(self.batch_size, shard_index, shard_count)
        elif not len(rows) or not 0 <= min(rows) <= max(rows) < self.batch_size:
            raise UsageError(f"rows must lie in range({self.batch_size}), but are {some(rows) or 'empty'}.")
        self.rows = rows if isinstance(rows, range) else tuple(map(int, rows))

    def map(self, element: int) -> Rows:
        first = self.start_sample + arguments.integer("The training step", element, 0) * self.batch_size
        if first > limits.SAMPLES:
            raise RangeError(f"Sample {first:,} is past the last that can be numbered, {limits.SAMPLES:,}.")
        return Rows(first, self.batch_size, self.rows)
