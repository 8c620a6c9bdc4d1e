"""Plans a conversion: reads a little of the input, settles the fields, and cuts the work into tasks.

The tasks depend on the inputs and options alone, so any number of workers, on any runner, writes the same shards.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.conversion.rewrite import Rewriter
from converters.conversion.settle import asked_codecs, settle
from converters.model.episode import PIECE_BYTES, Episode, Transform
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.format import container
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.write.encoder import Encoded, Encoder, Lossy

_TASKS_AIMED_AT = 16
_SMALLEST_TASK = 8 << 20  # so that tiny files share a shard
_SAMPLED_EPISODES = 8
_RUN, _RUN_FRAME = 4, 256 << 10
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
    fields, together, growth = _sample(reader, rewriter, units)
    return Job(split, out, reader, rewriter, fields, together, units, list(_tasks(units, size)), growth)


def _tasks(units: list[Unit], size: int) -> Iterator[range]:
    first = held = 0
    for number, unit in enumerate(units):
        if held and held + unit.size > size:
            yield range(first, number)
            first, held = number, 0
        held += unit.size
    yield range(first, len(units))


def _sample(reader: Reader, rewriter: Rewriter, units: list[Unit]) -> tuple[dict[str, Field], dict[str, int], float]:
    """Encodes the first few episodes, which also brings out most mistakes before anything is written."""
    fields: dict[str, Field] | None = None
    together: dict[str, int] = {}
    stored, kept, first_problem = 0.0, 0, ""
    with contextlib.closing(reader.entries(units, 0, len(units))) as entries:  # type: ignore[type-var]
        for entry in entries:
            try:
                with contextlib.closing(rewriter.pieces(entry)) as pieces:  # type: ignore[type-var]
                    if (piece := next(pieces, None)) is None:
                        continue
                    found = fields or settle(rewriter, piece)
                    steps = len(piece) if rewriter.transform else max(entry.steps or 0, len(piece))
                    lossy = Lossy(reader.options.jpeg_quality, frozenset(asked_codecs(rewriter, found)))
                    together = together if fields else _worth_compressing_together(piece, found, lossy)
                    stored += _stored_bytes(_encoded(piece[:256], found, together, lossy), steps)
            except DataError as error:
                if not reader.options.skips_errors:
                    raise rewriter.refusal(entry, error) from error
                first_problem = first_problem or ": ".join(rewriter.explain(entry, error))
                continue
            fields, kept = found, kept + 1
            if kept >= _SAMPLED_EPISODES or stored > PIECE_BYTES // 4:
                break
    if fields is None:
        raise DataError(f"No episode is left to convert from {reader.files[0]} and on. {first_problem}".strip())
    growth, reader.consumed = stored / max(reader.consumed, 1), 0
    return fields, together, growth


def _encoded(piece: Episode, fields: dict[str, Field], together: dict[str, int], lossy: Lossy) -> Encoded:
    encoder = Encoder(Layout.for_fields(fields, together), lossy)
    encoder.append(piece.steps)
    return encoder.finish(piece.metadata)


def _worth_compressing_together(piece: Episode, fields: dict[str, Field], lossy: Lossy) -> dict[str, int]:
    """Rendered frames shrink far more in runs. Camera frames do not, and a run decodes steps that go unused."""
    runs = {n: _RUN for n, field in fields.items() if field.coder.compresses_arrays and 0 < field.nbytes <= _RUN_FRAME}
    if not runs:
        return {}
    alone, together = (_encoded(piece[: 8 * _RUN], fields, steps, lossy).stored_bytes for steps in ({}, runs))
    return {name: _RUN for name in runs if together[name] < 0.75 * alone[name]}


def _stored_bytes(encoded: Encoded, steps: int) -> float:
    size = sum(int(container.chunk_size(np.asarray(run.sizes)).sum()) for run in encoded.runs)
    return size * max(steps / max(encoded.length, 1), 1) + sum(map(len, encoded.columns.values()))
