"""Reads the fields of one goal from one source."""

import functools
from collections.abc import Callable, Collection, Mapping

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import KeySpec, blank_of
from pipeline.sampling.goals import Goal, GoalSteps
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request

# Adds a goal's keys to a batch. It is called once.
PreparedGoal = Callable[[Batch], None]


def goal_key(goal: str, field: str) -> str:
    return f"{goal}/{field}"


def check_goal_fields(goals: Mapping[str, Goal], known: Mapping[str, Field]) -> None:
    taken = set(known)
    for name, goal in goals.items():
        for field in goal.fields:
            arguments.choice("field for a goal", field, known)
            if (key := goal_key(name, field)) in taken:
                raise UsageError(f"The goal {name!r} would give {key!r}, a name that is taken. Rename the goal.")
            taken.add(key)


class GoalReader:
    def __init__(self, name: str, goal: Goal, component: Component) -> None:
        self.name, self._goal, self._source, self._distance = name, goal, component.source, f"_distance/{name}"
        schema, stored = component.schema, component.stored_names
        self._keys = [(goal_key(name, field), stored[field], schema[field]) for field in goal.fields if field in schema]
        self.declared = {key: KeySpec(per_step=False, blank=blank_of(field)) for key, _, field in self._keys}
        self.declared[self._distance] = KeySpec(per_step=False)

    def keys_of(self, fields: Collection[str]) -> list[str]:
        """The keys that this goal makes of these fields."""
        return [goal_key(self.name, field) for field in self._goal.fields if field in fields]

    def prepare(self, goals: GoalSteps, filler: Array | None) -> PreparedGoal:
        steps = goals.step[:, None]
        wanted = {stored: steps if field.per_step else None for _, stored, field in self._keys}
        reading = self._source.backing.plan(Request(goals.episode, wanted))
        return functools.partial(self._read, reading, goals.distance.copy(), filler)

    def _read(self, reading: Reading, distances: Array, filler: Array | None, batch: Batch) -> None:
        out = {}
        for key, stored, field in self._keys:
            batch[key] = values = field.empty(distances.shape)
            out[stored] = values[:, None] if field.per_step else values
            if filler is not None:
                values[filler] = field.blank((1,))
        batch[self._distance] = distances
        batch.bytes_read += reading(out)

    def check_fit(self, goals: GoalSteps) -> None:
        """Of the real rows of a plan that may have been made for another source."""
        lengths = self._source.lengths
        known = (goals.episode >= 0) & (goals.episode < len(lengths))
        if not known.all() or ((goals.step < 0) | (goals.step >= lengths[goals.episode])).any():
            raise UsageError("The plan has goals outside the source. Give SliceWindows and ReadWindows one source.")
