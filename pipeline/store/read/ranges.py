"""Which ranges of which shards a plan needs. No I/O."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.base.types import Array
from pipeline.files.storage.base import Range
from pipeline.store.format import container
from pipeline.store.format.container import CHECK
from pipeline.store.read.plan import PacketRead, ReadPlan, StepRead, records_of, steps_in

_BETWEEN_RECORDS = 128  # more than the headers of a chunk and a block take
_BETWEEN_PACKETS = 512 << 10  # or a frame late in a clip would fetch all that lies between it and the clip's header


def ranges_of(plan: ReadPlan, sizes: Array, largest_hole: int, borders: "Borders | None" = None) -> list[Range]:
    """One per window and group, unless it has larger holes. `sizes` has each shard's size, at which ranges end."""
    groups, found = [], []
    for number, read in enumerate(plan.reads):
        found.append(records_of(plan, read))
        groups.append(read.group if isinstance(read, StepRead) else len(plan.groups) + number)
    if not any(len(rows) for rows, _, _ in found):
        return []
    if isinstance(plan.reads[0], PacketRead):
        largest_hole = min(largest_hole, _BETWEEN_PACKETS)
    rows, starts, lengths = map(np.concatenate, zip(*found, strict=True))
    windows = np.repeat(groups, [len(own) for own, _, _ in found]) * len(plan.shards) + rows
    order = np.lexsort((starts, windows))
    rows, starts, lengths, windows = rows[order], starts[order], lengths[order], windows[order]
    begins, ends = container.position(starts - CHECK), container.position(starts + lengths + CHECK - 1) + 1
    holes = begins[1:] - ends[:-1]
    # A stream asks for a window's steps in a row each, so a row that goes on from the one before joins its range.
    same_episode = (np.diff(plan.shards[rows]) == 0) & (np.diff(plan.entries["offset"][rows]) == 0)
    next_row = (np.diff(rows) == 1) & (np.diff(windows) == 1)
    goes_on = next_row & same_episode & (np.diff(begins) >= 0) & (holes <= _BETWEEN_RECORDS)
    leads = np.append(True, ~np.where(np.diff(windows) == 0, holes <= largest_hole, goes_on)).nonzero()[0]
    shards = plan.shards[rows[leads]]
    table = np.array([rows[leads], shards, begins[leads], np.minimum(np.maximum.reduceat(ends, leads), sizes[shards])])
    rows, files, starts, stops = table[:, (table[2] >= 0) & (table[2] < table[3])].tolist()
    if borders is None:
        return list(map(Range, files, starts, stops))
    by_row = borders.of_groups(plan).T.tolist()
    return list(map(Range, files, starts, stops, map(_group_around, starts, (by_row[row] for row in rows))))


def _group_around(position: int, borders: list[int]) -> tuple[int, int]:
    group = min(max(bisect.bisect(borders, position), 1), len(borders) - 1)
    return borders[group - 1], borders[group]


class Borders:
    """Where each episode's groups begin and end in its shard, since a cache takes whole groups.

    `offsets` has the logical offset of each episode, and `counts` says how many are in each shard.
    """

    def __init__(self, shard_sizes: Sequence[int], offsets: Array, counts: Array, has_indexed: bool) -> None:
        self._has_indexed = has_indexed
        sizes = np.array(shard_sizes, np.int64)
        # Positions in all shards laid end to end, so that one search serves all rows.
        self._sizes, self._bases = sizes, sizes.cumsum() - sizes
        self._of_episodes = np.sort(np.append(self._bases.repeat(counts) + container.position(offsets), sizes.cumsum()))

    def of_groups(self, plan: ReadPlan) -> Array:
        """For each row's episode, as (groups + 2, rows). The indexed groups count as one, the last."""
        edges = [plan.entries["offset"]]
        for step_bytes, per_record, per_step in plan.groups.tolist():
            edges.append(edges[-1] + container.extent(steps_in(plan, per_step), step_bytes, per_record))
        borders, bases = list(container.position(np.array(edges))), self._bases[plan.shards]
        following = self._of_episodes.searchsorted(bases + borders[0], side="right")
        borders.append(self._of_episodes.take(following, mode="clip") - bases)
        if not self._has_indexed:  # a shard's footer goes with its last group, so that a copy can become complete
            borders[-2] = borders[-1]
        return np.asarray(np.minimum(borders, self._sizes[plan.shards]))

    def bounds(self, plan: ReadPlan, has_indexed: bool) -> Iterator[Range]:
        """The whole groups that the plan reads, of each row's episode, and with `has_indexed` the indexed ones."""
        groups = {read.group for read in plan.reads if isinstance(read, StepRead)}
        active = plan.shards >= 0
        borders, files = self.of_groups(plan)[:, active].tolist(), plan.shards[active].tolist()
        for group in groups | ({len(plan.groups)} if has_indexed else set()):
            yield from map(Range, files, borders[group], borders[group + 1])
