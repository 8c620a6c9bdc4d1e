"""A training step's rows on this host, and the plan of their windows. Nothing here reads data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import grain
import jax

from pipeline.base import arguments, limits
from pipeline.base.errors import RangeError, UsageError, some
from pipeline.base.types import Array
from pipeline.chain.launchers import check_jax_knows_the_ranks
from pipeline.sampling.goals import GoalSteps
from pipeline.sampling.stream_block import StreamSteps


class Rows(NamedTuple):
    """Some rows of a global batch, as `ShardRows` gives them.

        pipeline.Rows(first=64, batch_size=32, rows=range(16))  # the first half of training step 2

    Args:
        first: The sample in row 0 of the global batch.
        batch_size: The number of rows in the global batch.
        rows: Which of them these are.
        start_sample: The first sample of training step 0, where a stream's rows have no step before them.
    """

    first: int
    batch_size: int
    rows: Sequence[int]
    start_sample: int = 0


@dataclass(frozen=True, eq=False)
class Plan:
    """Where each row of a batch comes from. The arrays have an entry per row.

        plan = loader.plan(7)
        plan.episode[0], plan.start[0]  # of the first row of training step 7

    Args:
        sample: The row's sample number.
        source: Its index in a mixture's `names`, and otherwise 0.
        episode: Its episode in that source, or -1 for a filler row of a finite loader.
        start: Its window's start. In a stream, this and `episode` are those of the row's first real step.
        seed: The loader's seed.
        finite: Whether the loader has `num_epochs`.
        stride: The row's stride, if a window draws it.
        goals: By name, each goal's `episode`, `step` and `distance`.
        stream: In a stream, the `episodes` and `steps` of all of the row's steps.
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
        """False for filler rows."""
        return self.episode >= 0

    def of_rows(self, rows: Array) -> "Plan":
        """Some rows of a plan that is not a stream's."""
        windows = self.sample[rows], self.source[rows], self.episode[rows], self.start[rows]
        goals = {name: steps.of_rows(rows) for name, steps in self.goals.items()}
        return Plan(*windows, self.seed, self.finite, None if self.stride is None else self.stride[rows], goals)


def host_rows(global_batch_size: int, shard_index: int | None, shard_count: int | None) -> range:
    if (shard_index is None) != (shard_count is None):
        raise UsageError("Pass both shard_index and shard_count, or neither to use this JAX process's.")
    if shard_count is None:
        check_jax_knows_the_ranks(has_sharding=False)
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
    """Maps a training step to this host's `Rows`. It is the first link of a loader's chain.

        rows = grain.MapDataset.range(1000).map(pipeline.ShardRows(32, shard_index=0, shard_count=2))

    Args:
        global_batch_size: The rows of all hosts together. Each host gets an equal, contiguous share.
        shard_index: This host's number, in place of `jax.process_index()`.
        shard_count: The number of hosts, in place of `jax.process_count()`. The two go together.
        start_sample: The first sample of training step 0.
        rows: The rows to take, in place of such a share.
    """

    def __init__(
        self,
        global_batch_size: int,
        shard_index: int | None = None,
        shard_count: int | None = None,
        *,
        start_sample: int = 0,
        rows: Sequence[int] | None = None,
    ) -> None:
        self.batch_size = arguments.batch_size("global_batch_size", global_batch_size)
        self.start_sample = arguments.integer("start_sample", start_sample, 0)
        if rows is None:
            rows = host_rows(self.batch_size, shard_index, shard_count)
        elif isinstance(rows, range) and rows[self.batch_size :]:  # too long to be gone through
            raise UsageError(f"rows must lie in range({self.batch_size}), but are {rows}.")
        elif not len(rows) or not 0 <= min(rows) <= max(rows) < self.batch_size:
            raise UsageError(f"rows must lie in range({self.batch_size}), but are {some(rows) or 'empty'}.")
        self.rows = rows if isinstance(rows, range) else tuple(map(int, rows))

    def map(self, element: int) -> Rows:
        """This host's rows of one training step.

            rows = pipeline.ShardRows(32).map(7)

        Args:
            element: The training step.
        """
        first = self.start_sample + arguments.integer("The training step", element, 0) * self.batch_size
        if first > limits.SAMPLES:
            raise RangeError(f"Sample {first:,} is past the last that can be numbered, {limits.SAMPLES:,}.")
        return Rows(first, self.batch_size, self.rows, self.start_sample)
