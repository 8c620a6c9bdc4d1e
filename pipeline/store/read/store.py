"""An open dataset: turns a request for windows into read plans, runs them, and has the codecs decode."""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np

from pipeline.base import buffers
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.codecs.base import PayloadError
from pipeline.store.format import index, manifest
from pipeline.store.format.edition import Edition
from pipeline.store.format.layout import ENTRY_BYTES, OFFSETS
from pipeline.store.format.manifest import Manifest
from pipeline.store.read import executors, listed
from pipeline.store.read.plan import Outputs, ReadPlan, RecordRead, StepRead, Target, group_table
from pipeline.store.read.request import Request
from pipeline.store.read.shards import RowError, Shards

T = TypeVar("T")


class Store:
    """Opening reads the manifest and the episode table, and no shard. Threads may share it.

    With `edition`, it has the episodes of an earlier store, whatever was appended since.
    """

    def __init__(self, directory: Location, edition: Edition | None = None) -> None:
        self.directory, self._index = directory, directory / manifest.INDEX
        self.manifest, self.table = self._read_index(
            self._locate(edition), edition, lambda found: index.read_table(self._index, found)
        )
        self.layout = self.manifest.layout
        self.shards = Shards(directory, self.manifest.shards)
        counts = np.array([shard.episodes for shard in self.manifest.shards], np.int64)
        self._first_episodes = counts.cumsum() - counts
        self._shard_sizes = np.array([shard.size for shard in self.manifest.shards], np.int64)
        self._groups = group_table(self.layout)
        self._targets = self._find_targets()
        self._columns: dict[str, Array] = {}

    @cached_property
    def edition(self) -> Edition:
        return Edition.of(self.manifest)

    def _locate(self, edition: Edition | None) -> Manifest:
        current = manifest.read_dataset(self.directory)
        if found := edition.within(current) if edition else current:
            return found
        raise self._replaced()

    def _replaced(self) -> DataError:
        return DataError(f"{self.directory} was replaced after this source was opened. Open it again.")

    def _read_index(
        self, known: Manifest, edition: Edition | None, read: Callable[[Manifest], T]
    ) -> tuple[Manifest, T]:
        """A writer may have moved the sections since `known` was read. Then the manifest says where to."""
        while True:
            try:
                return known, read(known)
            except (DataError, OSError):
                tried, known = known, self._locate(edition)
                if known == tried:
                    raise

    def _was_replaced(self) -> bool:
        try:
            current = self.edition.within(manifest.read_dataset(self.directory))
        except (DataError, UsageError, OSError):
            return False
        return current is None or current.shards != self.manifest.shards

    def _find_targets(self) -> dict[str, tuple[int, Target]]:
        """Each field's unlisted group and its place in that. For a listed field, these are of its offsets."""
        targets = {}
        for number, group in enumerate(self.layout.groups[: len(self._groups)]):
            offset = 0
            for name in group.fields:
                lists = group.codec == OFFSETS
                size = ENTRY_BYTES if lists else self.layout.fields[name].nbytes
                targets[name] = number, Target((OFFSETS, name) if lists else name, offset, size)
                offset += size
        return targets

    def scales(self, field: str) -> bool:
        """Whether the executor reads the field's values, and can thus scale them on the way."""
        return field in self._targets and self._targets[field][1].key == field

    def read_into(self, request: Request, out: Mapping[str, Array]) -> int:
        """Fills each field's (rows, steps, ...) array, or (rows, ...) if it is per episode. Returns the bytes read."""
        if not len(self.table):
            return 0
        executors.warn_once_if_the_kernel_is_missing()
        outputs: Outputs = dict(out.items())
        plan, listed_steps = self._plan(request, outputs)
        try:
            bytes_read = self.shards.run(plan, outputs) if plan.reads else 0
            for name, steps in listed_steps.items():
                bytes_read += self._decode(name, plan, steps, outputs[OFFSETS, name], request.zero_pad, out[name])
        except RowError as error:
            raise self._explained(error, plan, request) from error.__cause__
        for name in request.steps.keys() & self.manifest.columns.keys():
            self._copy_column(name, request.episodes, out[name])
        return bytes_read

    def payloads(self, episode: int, name: str, steps: Array) -> list[bytes]:
        """The records of a listed field that hold these steps of an episode, checked but not decoded."""
        request, outputs = Request(np.array([episode]), {name: steps[None]}), Outputs()
        if not len(steps):
            return []
        plan, _ = self._plan(request, outputs)
        found: list[bytes] = []
        try:
            self.shards.run(plan, outputs)
            for listing, data, _ in self._records(name, plan, steps[None], outputs[OFFSETS, name], zero_pad=False):
                edges = listing.payloads(data).edges.tolist()
                found += [data[start:stop].tobytes() for start, stop in itertools.pairwise(edges)]
        except RowError as error:
            raise self._explained(error, plan, request) from error.__cause__
        return found

    def _explained(self, error: RowError, plan: ReadPlan, request: Request) -> Exception:
        if error.kind is DataError and self._was_replaced():
            return self._replaced()
        shard = self.shards.fetcher.location(plan.shards[error.row])
        return error.kind(f"{shard}, {_episode_name(request, error.row)}: {error.problem}")

    def _plan(self, request: Request, outputs: Outputs) -> tuple[ReadPlan, dict[str, Array]]:
        """Plans all unlisted groups, and adds outputs for the offsets. Also returns the steps of each listed field."""
        episodes = request.episodes
        reads: dict[tuple[int, int], tuple[Array, list[Target]]] = {}
        listed_steps = {}
        for name, given in request.steps.items():
            if name not in self._targets or (given is not None and not given.size):
                continue
            group, target = self._targets[name]
            steps = np.zeros((len(episodes), 1), np.int64) if given is None else given
            if target.key != name:
                listed_steps[name], outputs[target.key] = steps, np.empty((*steps.shape, 2), np.int64)
            elif name in request.scalings:
                target = Target(name, target.offset, target.size, request.scalings[name])
            # Fields that share a group and an array of steps come from one pass over its records.
            reads.setdefault((group, id(given)), (steps, []))[1].append(target)
        step_reads = [
            StepRead(group, s, request.zero_pad, tuple(targets)) for (group, _), (s, targets) in reads.items()
        ]
        shards = self._first_episodes.searchsorted(episodes, side="right") - 1
        return ReadPlan(self._groups, self.table.take(episodes), shards, tuple(step_reads)), listed_steps

    def _decode(self, name: str, plan: ReadPlan, steps: Array, places: Array, zero_pad: bool, out: Array) -> int:
        field, active = self.layout.fields[name], plan.shards >= 0
        slots, bytes_read = out.reshape(steps.size, *out.shape[1 + field.per_step :]), 0
        if zero_pad and field.per_step:
            out[active[:, None] & ((steps < 0) | (steps >= plan.entries["length"][:, None]))] = field.blank((1,))
        for listing, data, cost in self._records(name, plan, steps, places, zero_pad):
            bytes_read += cost
            try:
                field.coder.decode(field, listing.payloads(data), listing.wanted, slots)
            except PayloadError as error:
                raise _badly_stored(name, listing.rows[error.record], str(error)) from error
        return bytes_read

    def _records(
        self, name: str, plan: ReadPlan, steps: Array, places: Array, zero_pad: bool
    ) -> Iterator[tuple[listed.Listing, Array, int]]:
        """Each listing with its payloads, which last until the next, and the bytes read for them."""
        group = self.layout.group_of[name]
        for listing in listed.listings(group, plan.entries, plan.shards >= 0, steps, places, zero_pad):
            room = self._shard_sizes[plan.shards[listing.rows]] - listing.starts
            if (outside := (listing.sizes <= 0) | (listing.starts <= 0) | (listing.sizes > room)).any():
                raise _badly_stored(name, listing.rows[outside.argmax()], "A record lies outside its shard.")
            data = buffers.scratch((1, int(listing.sizes.sum())))[0]
            cost = self.shards.run(plan._replace(reads=(RecordRead(name, listing.records()),)), {name: data})
            yield listing, data, cost

    def _copy_column(self, name: str, episodes: Array, out: Array) -> None:
        field = self.layout.fields[name]
        if name not in self._columns:
            _, data = self._read_index(
                self.manifest, self.edition, lambda found: index.read_section(self._index, found.columns[name])
            )
            self._columns[name] = index.parse_column(self._index, data, field, len(self.table))
        rows = (episodes >= 0).nonzero()[0]
        out[rows] = self._columns[name][episodes[rows]]
        for row in rows.tolist() if None in field.shape else ():
            out[row] = copy.copy(out[row])  # keeps a caller's edits out of the cached column


def _episode_name(request: Request, row: int) -> str:
    stored = request.episodes[row]
    number = stored if request.numbers is None else request.numbers[row]
    return f"episode {number}" + ("" if number == stored else f" of this source (number {stored} in the dataset)")


def _badly_stored(name: str, row: int, problem: str) -> RowError:
    advice = "It was stored that way; leave the episode out with source.select."
    return RowError(row, DataError, f"field {name!r}: {problem} {advice}")
