"""Reads windows from the shards of one dataset, or of several that are laid out alike."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from pipeline import kernel
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.format.layout import OFFSETS
from pipeline.store.read import coming
from pipeline.store.read.coming import ComingRead
from pipeline.store.read.decoding import ListedRead
from pipeline.store.read.fetching import Fetcher, HeadStart, Means, RowError, ShardFile
from pipeline.store.read.plan import Outputs, ReadPlan
from pipeline.store.read.planner import Planned, Planner
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.shards import Shards
from pipeline.store.read.store import Store
from pipeline.store.read.stretches import Stretches

T = TypeVar("T")


class Reader:
    """It numbers the episodes through all its stores. Threads may share it."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores, self._layout = stores, stores[0].layout
        self._firsts = np.cumsum([0, *(len(store.table) for store in stores)])
        table = np.concatenate([store.table for store in stores]) if len(stores) > 1 else stores[0].table
        counts = [shard.episodes for store in stores for shard in store.manifest.shards]
        files, cache = [file for store in stores for file in _files(store)], stores[0].cache
        has_listed = any(group.is_listed for group in self._layout.groups)
        stretches = Stretches([file.size for file in files], table["offset"], counts, has_listed) if cache else None
        self._shards = Shards(files, cache=cache, stretches=stretches)
        self._planner = Planner(self._layout, table, counts)
        self._columns = set(self._layout.columns)
        self.executor = self._shards.executor.name

    def scales(self, field: str) -> bool:
        """Whether the executor reads the field's values, and can thus scale them on the way."""
        return self._planner.reads_values_of(field)

    def plan(self, request: Request) -> Reading:
        """Does all of a read that needs no I/O."""
        kernel.warn_once_if_missing()
        if not self._firsts[-1]:
            return lambda out: 0
        columns = [name for name in request.steps if name in self._columns]
        planned = self._planner.plan(request)
        early = ComingRead(functools.partial(self._begin, planned), functools.partial(self._guess, planned))
        coming.announce(early)
        return functools.partial(self._read, request, planned, columns, early)

    def _begin(self, planned: Planned, means: Means) -> HeadStart | None:
        stages = functools.partial(self._stages, planned)
        return self._shards.begin(planned.plan, stages, means) if planned.plan.reads else None

    def _stages(self, planned: Planned, fetcher: Fetcher) -> Iterator[ReadPlan]:
        yield planned.plan
        if planned.listed:
            _, reads = self._run(self._shards.through(fetcher), planned.offsets_only(), {})
            for stage in (ListedRead.first_stage, ListedRead.second_stage):
                if records := tuple(record for read in reads.values() for record in stage(read)):
                    yield planned.plan.with_reads(records)

    def _guess(self, planned: Planned) -> int:
        """The bytes that a read will fetch, if its listed fields are of average size."""
        size = self._shards.bytes_to_fetch(planned.plan)
        for name, (steps, *_) in planned.listed.items():
            group, store = self._layout.group_of[name], max(self._stores, key=lambda store: len(store.table))
            stored_steps = store.table["length"].sum() if group.per_step else len(store.table)
            spanned = (np.ptp(steps, axis=1) + group.steps_per_record).sum()
            size += int(spanned * (store.manifest.stored_bytes.get(name, 0) / max(stored_steps, 1)))
        return size

    def _read(self, request: Request, planned: Planned, columns: list[str], early: ComingRead, out: Outputs) -> int:
        try:
            shards = self._shards.after(begun, planned.plan) if (begun := early.head_start) else self._shards
            if planned.listed:
                bytes_read = self._read_and_decode(shards, planned, out)
            else:
                bytes_read = shards.run(planned.plan, out) if planned.plan.reads else 0
        except RowError as error:
            raise self._explained(error, planned.plan, request) from error.__cause__
        finally:
            early.end()
        for name in columns:
            self._copy_column(name, request.episodes, out[name])
        return bytes_read

    def _read_and_decode(self, shards: Shards, planned: Planned, out: Outputs) -> int:
        bytes_read, reads = self._run(shards, planned, out)
        for name, read in reads.items():
            read.decode(out[name])
            bytes_read += read.bytes_read
        return bytes_read

    def _run(self, shards: Shards, planned: Planned, out: Outputs) -> tuple[int, dict[str, ListedRead]]:
        """Reads the unlisted fields, and the offsets of the others."""
        outputs: Outputs = {name: output for name, output in out.items() if name not in planned.listed}
        reads = {}
        for name, listed in planned.listed.items():
            reads[name] = ListedRead(shards, name, self._layout.fields[name], planned.plan, listed)
            outputs[OFFSETS, name] = reads[name].places
        return shards.run(planned.plan, outputs) if planned.plan.reads else 0, reads

    def undecoded(self, episode: int, name: str, steps: Array, form: Callable[[ListedRead], list[T]]) -> list[T]:
        """Steps of a listed field as `ListedRead.records` or `ListedRead.clips`."""
        request = Request(np.array([episode]), {name: steps[None]})
        planned = self._planner.plan(request)
        try:
            _, reads = self._run(self._shards, planned, {})
            return form(reads[name]) if reads else []
        except RowError as error:
            raise self._explained(error, planned.plan, request) from error.__cause__

    def _owners(self, episodes: Array) -> Array:
        """The number of each episode's store, or -1 for -1."""
        return np.asarray(self._firsts.searchsorted(episodes, side="right") - 1)

    def _copy_column(self, name: str, episodes: Array, out: Array) -> None:
        field, owners = self._layout.fields[name], self._owners(episodes)
        for owner in set(owners.tolist()) - {-1}:
            rows = (owners == owner).nonzero()[0]
            out[rows] = self._stores[owner].column(name, field)[episodes[rows] - self._firsts[owner]]
            for row in rows.tolist() if None in field.shape else ():
                out[row] = copy.copy(out[row])  # keeps a caller's edits out of the cached column

    def _explained(self, error: RowError, plan: ReadPlan, request: Request) -> Exception:
        owner = int(self._owners(request.episodes)[error.row])
        if error.kind is DataError and self._stores[owner].was_replaced():
            return self._stores[owner].replaced()
        stored = request.episodes[error.row] - self._firsts[owner]
        number = stored if request.numbers is None else request.numbers[error.row]
        episode = f"episode {number}" + (
            "" if number == stored else f" of this source (number {stored} in the dataset)"
        )
        shard = self._shards.files[plan.shards[error.row]].location
        explained: Exception = error.kind(f"{shard}, {episode}: {error.problem}")
        return explained

    def close(self) -> None:
        self._shards.release()


def _files(store: Store) -> list[ShardFile]:
    shards = store.manifest.shards
    return [ShardFile(store.directory, shard.name, shard.size, shard.checksum, shards[0].checksum) for shard in shards]
