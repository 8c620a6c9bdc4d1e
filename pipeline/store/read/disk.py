"""Gives an executor the shards of a local dataset, and keeps as many of them open as the process can afford."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pipeline.base.lazy import cached_property
from pipeline.files import disks, handles
from pipeline.store.read.advice import Advice, DiskActivity
from pipeline.store.read.extents import Extent, Extents
from pipeline.store.read.fetching import Fetched, Fetcher, FetchError, HeadStart, Means, ShardFile, Stages
from pipeline.store.read.mounts import MountReads
from pipeline.store.read.plan import ReadPlan

_OPENED_IN_PASSING = 4  # at a time and per thread, once no more can be kept


class OpenShards(Fetcher):
    """Nothing is evicted: shuffled reads would find any other choice of shards no more often."""

    def __init__(self, files: Sequence[ShardFile], may_map: bool) -> None:
        super().__init__(files)
        self._may_map = may_map
        self._allowances: dict[str, int] = {}
        self._kept = Extents(())
        self._mount, self._activity = MountReads(files), DiskActivity()

    @cached_property
    def _medium(self) -> str:
        """The slowest that a shard lies on, going by each dataset's first, which may be a link."""
        firsts = {file.directory: file.name for file in reversed(self.files)}
        folders = {os.path.dirname(os.path.realpath(f"{folder.path}/{name}")) for folder, name in firsts.items()}
        if not all(map(disks.is_a_disk, folders)):
            return "mount"
        return "memory" if all(map(disks.is_in_memory, folders)) else "disk"

    def begin(self, plan: ReadPlan, stages: Stages, means: Means) -> HeadStart | None:
        if self._medium == "mount" and self._mount.is_slow(plan):
            return self._mount.begin(plan, stages, means)
        return self.advise(stages, means)

    def advise(self, stages: Stages, means: Means) -> HeadStart | None:
        return (
            Advice(self, stages, means.helpers, self._activity)
            if self._medium == "disk" and self._activity.is_recent()
            else None
        )

    def release(self) -> None:
        self._mount.release()
        self._activity = DiskActivity()
        self._kept = Extents(())  # a read in flight holds on to the old ones

    def fetch(self, plan: ReadPlan) -> Iterable[Fetched]:
        kept = self._kept
        return [(plan, kept, None)] if len(kept.shards) == len(self.files) else self._opening(plan, kept)

    def _opening(self, plan: ReadPlan, kept: Extents) -> Iterator[Fetched]:
        missing = sorted(set(plan.shards.tolist()) - kept.shards - {-1})
        room = max(0, handles.spare_descriptors() - _OPENED_IN_PASSING)
        if added := [self._open(shard, keep=True) for shard in missing[:room]]:
            # Of two threads that get here together, the later one wins, and the other's files are opened again.
            kept = self._kept = kept.plus(added)
        passing = missing[room:]
        yield _only(plan, passing, invert=True) if passing else plan, kept, None
        for at in range(0, len(passing), _OPENED_IN_PASSING):
            some = passing[at : at + _OPENED_IN_PASSING]
            yield _only(plan, some), Extents(self._open(shard, keep=False) for shard in some), None

    def _open(self, shard: int, keep: bool) -> Extent:
        path = self.files[shard].path
        try:
            handle = handles.Handle(path, self._allowance(path) if keep and self._may_map else 0)
        except OSError as error:
            raise FetchError(shard) from error
        return Extent(shard, 0, handle.memory, handle.descriptor, handle)

    def _allowance(self, path: str) -> int:
        folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
        if folder not in self._allowances:
            self._allowances[folder] = handles.mapping_allowance(folder, sum(file.size for file in self.files))
        return self._allowances[folder]


def _only(plan: ReadPlan, shards: list[int], invert: bool = False) -> ReadPlan:
    chosen = np.isin(plan.shards, shards, invert=invert, kind="sort")
    return plan._replace(shards=np.where(chosen, plan.shards, -1))
