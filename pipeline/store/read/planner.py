"""Turns a request for windows into a plan. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pipeline.base.types import Array
from pipeline.store.format.layout import ENTRY_BYTES, OFFSETS, Layout
from pipeline.store.read.listed import ListedSteps, plan_listed
from pipeline.store.read.plan import ReadPlan, StepRead, Target, group_table
from pipeline.store.read.request import Request


class Planned(NamedTuple):
    """For each of the `listed` fields, the plan reads the offsets of these steps, to the output `(OFFSETS, name)`."""

    plan: ReadPlan
    listed: dict[str, ListedSteps]

    def offsets_only(self) -> "Planned":
        keys = {(OFFSETS, name) for name in self.listed}
        reads = [read for read in self.plan.reads if isinstance(read, StepRead) and read.targets[0].key in keys]
        return self._replace(plan=self.plan.with_reads(tuple(reads)))


class Planner:
    def __init__(self, layout: Layout, table: Array, episodes_by_shard: Sequence[int]) -> None:
        self._table, self._groups, self._group_of = table, group_table(layout), layout.group_of
        counts = np.array(episodes_by_shard, np.int64)
        self._first_episodes = counts.cumsum() - counts
        self._targets: dict[str, tuple[int, Target]] = {}
        for number, group in enumerate(layout.groups[: len(self._groups)]):
            offset, lists = 0, group.codec == OFFSETS
            for name in group.fields:
                size = ENTRY_BYTES if lists else layout.fields[name].nbytes
                self._targets[name] = number, Target((OFFSETS, name) if lists else name, offset, size)
                offset += size

    def reads_values_of(self, field: str) -> bool:
        return field in self._targets and self._targets[field][1].key == field

    def plan(self, request: Request) -> Planned:
        episodes = request.episodes
        shared: dict[tuple[int, int], tuple[Array, list[Target]]] = {}
        listed = {}
        for name, given in request.steps.items():
            if name not in self._targets or (given is not None and not given.size):
                continue
            group, target = self._targets[name]
            steps = np.zeros((len(episodes), 1), np.int64) if given is None else given
            if target.key != name:
                listed[name] = steps
            elif name in request.scalings:
                target = target._replace(scaling=request.scalings[name])
            # Fields that share a group and an array of steps come from one pass over its records.
            shared.setdefault((group, id(given)), (steps, []))[1].append(target)
        reads = [StepRead(group, steps, request.zero_pad, tuple(own)) for (group, _), (steps, own) in shared.items()]
        shards = self._first_episodes.searchsorted(episodes, side="right") - 1
        plan = ReadPlan(self._groups, self._table.take(episodes), shards, tuple(reads))
        return Planned(
            plan,
            {name: plan_listed(self._group_of[name], plan, steps, request.zero_pad) for name, steps in listed.items()},
        )
