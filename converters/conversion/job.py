"""Plans a conversion: reads a little of the input, settles the fields, and cuts the work into tasks.

The tasks depend on the inputs and options alone, so any number of workers, on any runner, writes the same shards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from converters.conversion import appending
from converters.conversion.rewrite import Rewriter
from converters.conversion.settle import asked_codecs, settle
from converters.conversion.trimming import Trimming, add_shapes
from converters.model.episode import PIECE_BYTES, Episode, Transform
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit, closing
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError
from pipeline.files.location import Location
from pipeline.store.toolkit import Change, Field, Lossy, SizeEstimator

_TASKS_AIMED_AT = 16
_SMALLEST_TASK = 8 << 20  # so that tiny files share a shard
_SAMPLED_EPISODES = 8
_SAMPLED_VIDEO_STEPS = 100  # small as they are stored, they take long to decode
_SMALLEST_SHARD = 128 << 10


@dataclass(eq=False)
class Job:
    """All that a worker needs to write any part of one dataset."""

    split: str
    change: Change
    reader: Reader
    rewriter: Rewriter
    fields: dict[str, Field]
    compress_together: dict[str, int]
    attributes: dict[str, Any]
    units: list[Unit]
    tasks: list[range]
    growth: float  # output bytes per input byte, from a sample

    @property
    def out(self) -> Location:
        return self.change.directory

    def part(self, task: int) -> tuple[int, int]:
        return task, len(self.tasks)

    def input_bytes(self, task: int) -> int:
        return sum(self.units[number].size for number in self.tasks[task])

    def estimate(self, task: int) -> int:
        return round(self.input_bytes(task) * self.growth) + _SMALLEST_SHARD


def all_tasks(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """Every (job, task) pair, in order."""
    return [(number, task) for number, job in enumerate(jobs) for task in range(len(job.tasks))]


def plan(split: str, members: Members, change: Change, options: Options, transform: Transform | None) -> Job:
    reader = reader_for(members, options)
    rewriter = Rewriter(reader, transform)
    total = sum(file.size for file in members.files) * reader.expansion
    expanded_task = min(max(total // _TASKS_AIMED_AT, _SMALLEST_TASK), options.shard_size)
    size = max(1, expanded_task // reader.expansion)  # of a task, in the input's bytes
    units = reader.units(size)
    rewriter.trimming = Trimming() if transform and not change.base else None
    estimator, growth = _sample(reader, rewriter, units, change)
    attributes = _new_attributes(reader, change.base.attributes) if change.base else reader.attributes
    fields, together = _trimmed(rewriter, estimator.fields), estimator.compress_together
    tasks = list(_tasks(units, size))
    return Job(split, change, reader, rewriter, fields, together, attributes, units, tasks, growth)


def _trimmed(rewriter: Rewriter, fields: dict[str, Field]) -> dict[str, Field]:
    """The fields with the shapes that a transform gives them, unless --field has stated one."""
    trimming, rewriter.trimming = rewriter.trimming, None
    if trimming:
        stated = rewriter.reader.options.fields
        rewriter.settled = fields = {
            name: field if rewriter.setting(stated, name) else trimming.narrowed(name, field)
            for name, field in fields.items()
        }
    return fields


def _new_attributes(reader: Reader, old: dict[str, Any]) -> dict[str, Any]:
    for key, value in reader.attributes.items():
        if old.get(key, value) != value:
            reader.notes.append(f"The attribute {key!r} stays {old[key]!r}, though the inputs have {value!r}.")
    return {key: value for key, value in reader.attributes.items() if key not in old}


def _tasks(units: list[Unit], size: int) -> Iterator[range]:
    first = held = 0
    for number, unit in enumerate(units):
        if held and held + unit.size > size:
            yield range(first, number)
            first, held = number, 0
        held += unit.size
    yield range(first, len(units))


def _sample(reader: Reader, rewriter: Rewriter, units: list[Unit], change: Change) -> tuple[SizeEstimator, float]:
    """Encodes the first few episodes, which also brings out most mistakes before anything is written."""
    estimator: SizeEstimator | None = None
    stored, kept, video_steps, first_problem = 0.0, 0, 0, ""
    reader.glimpse = None if rewriter.transform else _SAMPLED_VIDEO_STEPS
    with closing(reader.entries(units, 0, len(units))) as entries:
        for entry in entries:
            try:
                rewriter.settled = estimator.fields if estimator else {}
                if not (pieces := [next(output.pieces) for output in rewriter.outputs(entry)]):
                    continue
                trial = estimator or estimator_for(rewriter, pieces[0], change)
                least = 0 if rewriter.transform else entry.steps or rewriter.steps_at_hand
                stored += sum(trial.stored_bytes(p.steps, p.metadata, max(least, len(p))) for p in pieces)
            except DataError as error:
                if not reader.options.skips_errors:
                    raise rewriter.refusal(entry, error) from error
                first_problem = first_problem or ": ".join(rewriter.explain(entry, error))
                continue
            estimator, kept = trial, kept + 1  # only an episode that could be encoded settles the fields
            if rewriter.trimming:
                add_shapes(rewriter.trimming.after, *pieces)
            if any(field.coder.holds_video for field in trial.fields.values()):
                video_steps += sum(map(len, pieces))
            if kept >= _SAMPLED_EPISODES or stored > PIECE_BYTES // 4 or video_steps >= _SAMPLED_VIDEO_STEPS:
                break
    if estimator is None:
        raise DataError(f"No episode is left to convert from {reader.files[0]} and on. {first_problem}".strip())
    growth = stored / max(reader.consumed, 1)
    reader.consumed, reader.glimpse = 0, None
    return estimator, growth


def estimator_for(rewriter: Rewriter, first: Episode, change: Change | None) -> SizeEstimator:
    fields = settle(rewriter, first)
    base = change.base if change else None
    if change and base:
        fields = appending.fitted(fields, asked_codecs(rewriter, fields), base.layout.fields, change.directory)
    rewriter.settled = fields
    options, asked = rewriter.reader.options, frozenset(asked_codecs(rewriter, fields))
    estimator = SizeEstimator(
        fields, Lossy.checked(options.jpeg_quality, options.keyframes, options.video_quality, asked, base)
    )
    estimator.choose_runs(first.steps, first.metadata)
    return estimator
