"""Where the whole of a window's episode lies, for each group that a plan reads. No I/O."""

from collections.abc import Sequence

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format import container
from pipeline.store.read.plan import ReadPlan, StepRead


class Stretches:
    """`offsets` has the logical offset of each episode, and `counts` says how many are in each shard."""

    def __init__(self, shard_sizes: Sequence[int], offsets: Array, counts: Sequence[int], has_listed: bool) -> None:
        self._has_listed = has_listed
        sizes = np.array(shard_sizes, np.int64)
        # Positions in all shards laid end to end, so that one search serves all rows.
        self._sizes, self._bases = sizes, sizes.cumsum() - sizes
        firsts = self._bases.repeat(np.array(counts, np.int64)) + container.position(offsets)
        self._borders = np.sort(np.concatenate([firsts, sizes.cumsum()]))

    def of_episodes(self, plan: ReadPlan) -> Array:
        """The (start, stop) of each row's episode with all its fields, as (2, rows)."""
        bases, starts = self._bases[plan.shards], container.position(plan.entries["offset"])
        following = self._borders.searchsorted(bases + starts, side="right")
        return np.array([starts, self._borders.take(following, mode="clip") - bases])

    def of_groups(self, plan: ReadPlan) -> Array:
        """The borders between the groups of each row's episode, as (groups + 2, rows). The listed ones count as one."""
        edges = [plan.entries["offset"]]
        for step_bytes, per_record, per_step in plan.groups.tolist():
            lengths = plan.entries["length"] if per_step else np.ones(len(plan.entries), np.int64)
            edges.append(edges[-1] + container.extent(lengths, step_bytes, per_record))
        borders = [*container.position(np.array(edges)), self.of_episodes(plan)[1]]
        if not self._has_listed:  # a shard's footer goes with its last group, so that a copy can become complete
            borders[-2] = borders[-1]
        return np.asarray(np.minimum(borders, self._sizes[plan.shards]))


def groups_read(plan: ReadPlan) -> set[int]:
    """As `Stretches.of_groups` numbers them, with the listed groups if the plan reads their offsets."""
    steps = [read for read in plan.reads if isinstance(read, StepRead)]
    reads_offsets = any(isinstance(target.key, tuple) for read in steps for target in read.targets)
    is_listed = reads_offsets or len(steps) < len(plan.reads)
    return {read.group for read in steps} | ({len(plan.groups)} if is_listed else set())
