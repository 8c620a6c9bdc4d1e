"""An open dataset: its index, and reads of its shards."""

import copy
import functools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np

from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.format import index, manifest
from pipeline.store.format.edition import Edition
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import OFFSETS
from pipeline.store.format.manifest import Manifest
from pipeline.store.read import executors
from pipeline.store.read.decoding import ListedRead
from pipeline.store.read.plan import Outputs, ReadPlan
from pipeline.store.read.planner import Planned, Planner
from pipeline.store.read.request import Reading, Request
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
        self._planner = Planner(self.manifest, self.table)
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

    def scales(self, field: str) -> bool:
        """Whether the executor reads the field's values, and can thus scale them on the way."""
        return self._planner.reads_values_of(field)

    def plan(self, request: Request) -> Reading:
        """Does all of a read that needs no I/O."""
        executors.warn_once_if_the_kernel_is_missing()
        columns = [name for name in request.steps if name in self.manifest.columns]
        return functools.partial(self._read, request, self._planner.plan(request), columns)

    def _read(self, request: Request, planned: Planned, columns: list[str], out: Mapping[str, Array]) -> int:
        try:
            bytes_read, reads = self._run(planned, out, request.zero_pad)
            for name, read in reads.items():
                read.decode(out[name])
                bytes_read += read.bytes_read
        except RowError as error:
            raise self._explained(error, planned.plan, request) from error.__cause__
        for name in columns:
            self._copy_column(name, request.episodes, out[name])
        return bytes_read

    def _run(self, planned: Planned, out: Mapping[str, Array], zero_pad: bool) -> tuple[int, dict[str, ListedRead]]:
        """Reads the unlisted fields, and the offsets of the others."""
        outputs: Outputs = dict(out.items())
        reads = {}
        for name, steps in planned.listed.items():
            places = outputs[OFFSETS, name] = np.empty((*steps.shape, 2), np.int64)
            reads[name] = ListedRead(self.shards, self.layout, name, planned.plan, steps, places, zero_pad)
        return self.shards.run(planned.plan, outputs) if planned.plan.reads else 0, reads

    def undecoded(self, episode: int, name: str, steps: Array, form: Callable[[ListedRead], list[T]]) -> list[T]:
        """Steps of a listed field as `ListedRead.records` or `ListedRead.clips`."""
        request = Request(np.array([episode]), {name: steps[None]})
        planned = self._planner.plan(request)
        try:
            _, reads = self._run(planned, {}, zero_pad=False)
            return form(reads[name]) if reads else []
        except RowError as error:
            raise self._explained(error, planned.plan, request) from error.__cause__

    def _explained(self, error: RowError, plan: ReadPlan, request: Request) -> Exception:
        if error.kind is DataError and self._was_replaced():
            return self._replaced()
        shard = self.shards.fetcher.location(plan.shards[error.row])
        return error.kind(f"{shard}, {_episode_name(request, error.row)}: {error.problem}")

    @property
    def fps(self) -> Array:
        if manifest.FPS not in self.manifest.columns:
            return np.full(len(self.table), np.nan)
        return self._column(manifest.FPS, index.FPS_FIELD)

    def _column(self, name: str, field: Field) -> Array:
        if name not in self._columns:
            _, data = self._read_index(
                self.manifest, self.edition, lambda found: index.read_section(self._index, found.columns[name])
            )
            self._columns[name] = index.parse_column(self._index, data, field, len(self.table))
        return self._columns[name]

    def _copy_column(self, name: str, episodes: Array, out: Array) -> None:
        field = self.layout.fields[name]
        rows = (episodes >= 0).nonzero()[0]
        out[rows] = self._column(name, field)[episodes[rows]]
        for row in rows.tolist() if None in field.shape else ():
            out[row] = copy.copy(out[row])  # keeps a caller's edits out of the cached column


def _episode_name(request: Request, row: int) -> str:
    stored = request.episodes[row]
    number = stored if request.numbers is None else request.numbers[row]
    return f"episode {number}" + ("" if number == stored else f" of this source (number {stored} in the dataset)")
