"""Plans a conversion: reads a little of the input, settles the fields, and cuts the work into tasks.

The tasks depend on the inputs and options alone, so any number of workers, on any runner, writes the same shards.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from converters.conversion.rewrite import Rewriter
from converters.conversion.settle import asked_codecs, settle
from converters.model.episode import PIECE_BYTES, Entry, Episode, Transform
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.toolkit import Destination, Field, SizeEstimator

_TASKS_AIMED_AT = 16
_SMALLEST_TASK = 8 << 20  # so that tiny files share a shard
_SAMPLED_EPISODES = 8
_SMALLEST_SHARD = 128 << 10


@dataclass
class Job:
    """All that a worker needs to write any part of one dataset."""

    split: str
    out: Location
    reader: Reader
    rewriter: Rewriter
    fields: dict[str, Field]
    compress_together: dict[str, int]
    units: list[Unit]
    tasks: list[range]
    growth: float  # output bytes per input byte, from a sample

    @property
    def destination(self) -> Destination:
        return Destination(self.out)

    def part(self, task: int) -> tuple[int, int]:
        return task, len(self.tasks)

    def input_bytes(self, task: int) -> int:
        return sum(self.units[number].size for number in self.tasks[task])

    def estimate(self, task: int) -> int:
        return round(self.input_bytes(task) * self.growth) + _SMALLEST_SHARD


def all_tasks(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """Every (job, task) pair, in order."""
    return [(number, task) for number, job in enumerate(jobs) for task in range(len(job.tasks))]


def plan(split: str, members: Members, out: Location, options: Options, transform: Transform | None) -> Job:
    reader = reader_for(members, options)
    rewriter = Rewriter(reader, transform)
    total = sum(file.size for file in members.files) * reader.expansion
    size = max(1, min(max(total // _TASKS_AIMED_AT, _SMALLEST_TASK), options.shard_size) // reader.expansion)
    units = reader.units(size)
    estimator, growth = _sample(reader, rewriter, units)
    tasks = list(_tasks(units, size))
    return Job(split, out, reader, rewriter, estimator.fields, estimator.compress_together, units, tasks, growth)


def _tasks(units: list[Unit], size: int) -> Iterator[range]:
    first = held = 0
    for number, unit in enumerate(units):
        if held and held + unit.size > size:
            yield range(first, number)
            first, held = number, 0
        held += unit.size
    yield range(first, len(units))


def _sample(reader: Reader, rewriter: Rewriter, units: list[Unit]) -> tuple[SizeEstimator, float]:
    """Encodes the first few episodes, which also brings out most mistakes before anything is written."""
    estimator: SizeEstimator | None = None
    stored, kept, first_problem = 0.0, 0, ""
    with contextlib.closing(reader.entries(units, 0, len(units))) as entries:  # type: ignore[type-var]
        for entry in entries:
            try:
                if (piece := _first_piece(rewriter, entry)) is None:
                    continue
                trial = estimator or _estimator_for(rewriter, piece)
                length = len(piece) if rewriter.transform else max(entry.steps or 0, len(piece))
                stored += trial.stored_bytes(piece.steps, piece.metadata, length)
            except DataError as error:
                if not reader.options.skips_errors:
                    raise rewriter.refusal(entry, error) from error
                first_problem = first_problem or ": ".join(rewriter.explain(entry, error))
                continue
            estimator, kept = trial, kept + 1  # only an episode that could be encoded settles the fields
            if kept >= _SAMPLED_EPISODES or stored > PIECE_BYTES // 4:
                break
    if estimator is None:
        raise DataError(f"No episode is left to convert from {reader.files[0]} and on. {first_problem}".strip())
    growth, reader.consumed = stored / max(reader.consumed, 1), 0
    return estimator, growth


def _first_piece(rewriter: Rewriter, entry: Entry) -> Episode | None:
    with contextlib.closing(rewriter.pieces(entry)) as pieces:  # type: ignore[type-var]
        return next(pieces, None)


def _estimator_for(rewriter: Rewriter, first: Episode) -> SizeEstimator:
    fields = settle(rewriter, first)
    estimator = SizeEstimator(fields, rewriter.reader.options.jpeg_quality, asked_codecs(rewriter, fields))
    estimator.choose_runs(first.steps, first.metadata)
    return estimator
