"""Plans a conversion: infers the fields from a sample, and cuts the work into tasks.

The tasks depend on the inputs and options alone, so any number of workers, on any runner, writes the same shards.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from converters.conversion import sampling
from converters.conversion.stages import Recipe
from converters.discovery.datasets import Members
from converters.model.episode import Transform
from converters.model.findings import Finding
from converters.model.format import Unit
from converters.model.options import Options
from pipeline.files.location import Location
from pipeline.store.toolkit import Change

_TASKS_AIMED_AT = 16
_SMALLEST_TASK = 8 << 20  # so that tiny files share a shard
_SMALLEST_LINKING_TASK = 128 << 20  # which takes about as long as starting a worker
_MOST_FILES = 1 << 14  # of a task, whose worker holds half a kilobyte for each
_SMALLEST_SHARD = 128 << 10


@dataclass(frozen=True, eq=False)
class Job:
    """All that a worker needs to write any part of one dataset."""

    split: str
    change: Change
    recipe: Recipe
    compress_together: dict[str, int]
    attributes: dict[str, Any]
    tasks: list[list[Unit]]
    growth: float  # output bytes per input byte, from a sample
    sampled: list[Finding]
    link_root: str | None  # with --link, the folder that holds the inputs

    @property
    def out(self) -> Location:
        return self.change.directory

    def part(self, task: int) -> tuple[int, int]:
        return task, len(self.tasks)

    def input_bytes(self, task: int) -> int:
        return sum(unit.size for unit in self.tasks[task])

    def estimate(self, task: int) -> int:
        return round(self.input_bytes(task) * self.growth) + _SMALLEST_SHARD


def all_tasks(jobs: Sequence[Job]) -> list[tuple[int, int]]:
    """Every (job, task) pair, in order."""
    return [(number, task) for number, job in enumerate(jobs) for task in range(len(job.tasks))]


def plan(split: str, members: Members, change: Change, options: Options, transform: Transform | None, root: str) -> Job:
    recipe = sampling.recipe_for(members, options, transform, change.base.layout.fields if change.base else None)
    description = recipe.description
    total = sum(own.size for own in members.inputs) * description.expansion
    smallest = _SMALLEST_LINKING_TASK if options.link else _SMALLEST_TASK
    expanded_task = min(max(total // _TASKS_AIMED_AT, smallest), options.shard_size)
    size = max(1, expanded_task // description.expansion)  # of a task, in the input's bytes
    units = members.format.units(description, size)
    recipe, given, estimator, growth, findings = sampling.sample(recipe, units, change)
    old = change.base.attributes if change.base else {}
    attributes = {key: value for key, value in given.items() if key not in old}
    tasks, link_root = list(_tasks(units, size)), root if options.link else None
    return Job(split, change, recipe, estimator.compress_together, attributes, tasks, growth, findings, link_root)


def _tasks(units: list[Unit], size: int) -> Iterator[list[Unit]]:
    first = held = files = 0
    for number, unit in enumerate(units):
        if held and (held + unit.size > size or files + len(unit.files) > _MOST_FILES):
            yield units[first:number]
            first, held, files = number, 0, 0
        held, files = held + unit.size, files + len(unit.files)
    yield units[first:]
