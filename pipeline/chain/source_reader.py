"""Reads, pads and masks the windows of one source."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base import arguments, buffers
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.fusion import Fusion, Stages
from pipeline.chain.goal_reader import GoalReader, PreparedGoal
from pipeline.chain.plan import Plan
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK, STRIDE, BatchSpec, KeySpec, blank_of, mask_of
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.wrapping import as_batch_transforms
from pipeline.sampling.goals import Goal, GoalSteps
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.request import Reading, Request

PROVENANCE = ("_episode", "_start", "_length")

# A read of which all is done that needs no data. It is called once.
PreparedRead = Callable[[], Batch]


class _Key(NamedTuple):
    """How one field is read."""

    name: str
    stored: str
    field: Field
    mask: str | None  # also names its steps, for a per-step field
    leading: tuple[int, ...]  # its number of steps, if it has any
    shape: tuple[int, ...]  # of a row
    dtype: np.dtype[Any] | None  # of the array to read into; None for objects


class SourceReader:
    def __init__(
        self,
        component: Component,
        window: Window,
        fields: Sequence[str] | None,
        provenance: bool,
        goals: Mapping[str, Goal],
    ) -> None:
        self.component, self.window, self._provenance = component, window, provenance
        self.fields = chosen_fields(component, fields)
        self.goals = [GoalReader(name, goal, component) for name, goal in goals.items()]
        self._rates, self._ticks = component.rates_for(window), np.arange(window.length)
        self._offsets = {MASK: window.steps()} | {
            mask_of(n): window.steps(n) for n in window.offsets if n in self.fields
        }
        self._masks = [key for key in self._offsets if key != MASK or window.pad]
        self._keys = [self._key(name, component.stored_names[name]) for name in self.fields]
        self.steps_read = sum(math.prod(key.leading) for key in self._keys)  # for a row, of all fields
        self._spec = self._declare()
        self._fusion = Fusion(component, self.fields, {key.name: key.leading for key in self._keys})
        self.transforms = self.absorb(as_batch_transforms(component.transforms))

    def _key(self, name: str, stored: str) -> _Key:
        field = self.fields[name]
        mask = None if not field.per_step else mask_of(name) if name in self.window.offsets else MASK
        leading = self._offsets[mask].shape if mask else ()
        return _Key(
            name, stored, field, mask, leading, leading + field.known_shape, field.dtype if field.is_fixed else None
        )

    def _declare(self) -> BatchSpec:
        declared = dict.fromkeys(self._masks, KeySpec(per_step=True))
        for name, _, field, mask, *_ in self._keys:
            blank = blank_of(field)
            if mask is None or mask not in self._masks:
                declared[name] = KeySpec(field.per_step, blank=blank)
            else:
                precedes_first = self.window.starts == "first" and self._offsets[mask].min() < 0
                declared[name] = KeySpec(True, mask=mask, padded=bool(self.window.pad or precedes_first), blank=blank)
        declared |= dict.fromkeys(PROVENANCE if self._provenance else (), KeySpec(per_step=False))
        if self.window.draws_stride:
            declared[STRIDE] = KeySpec(per_step=False)
        for goal in self.goals:
            declared |= goal.declared
        return BatchSpec(declared, tuple(name for name in self.component.schema if name not in self.fields))

    def absorb(self, transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
        """Takes over what it can do of the transforms as it reads, and returns the others."""
        return self._fusion.absorb(transforms)

    @property
    def runs_users_code(self) -> bool:
        return any(isinstance(transform, UserTransform) for transform in self.transforms)

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        """A plan of no rows, or of one from the longest episode, to try transforms on."""
        zeros = np.zeros(rows, np.int64)
        episodes = zeros + (rows and longest_episode(self.component))
        goals = {goal.name: GoalSteps(episodes, zeros, zeros) for goal in self.goals}
        return Plan(zeros, zeros, episodes, zeros, 0, finite, zeros + self.window.strides[0], goals)

    def _steps(self, plan: Plan) -> dict[str, Array]:
        """The (rows, steps) to read, by the key of their mask."""
        offsets = self._offsets
        if self._rates is not None:
            offsets = offsets | {MASK: self.window.steps_at(self._rates[plan.episode], self._ticks)}
        elif plan.stride is not None and self.window.draws_stride:
            offsets = offsets | {MASK: plan.stride[:, None] * self._ticks}
        starts = plan.start[:, None]
        return {mask: starts + own for mask, own in offsets.items()}

    def prepare(self, plan: Plan) -> PreparedRead:
        steps = self._steps(plan)
        wanted = {key.stored: steps[key.mask] if key.mask else None for key in self._keys}
        request = Request(plan.episode, wanted, self.window.pad == "zero", self._fusion.scalings)
        reading, extra = self.component.source.backing.plan(request), self._masks_and_provenance(plan, steps)
        if plan.stride is not None and self.window.draws_stride:
            extra[STRIDE] = plan.stride.copy()
        filler = ~plan.valid if plan.finite and not plan.valid.all() else None
        goals = [goal.prepare(plan.goals[goal.name], filler) for goal in self.goals]
        outline = Batch(dict.fromkeys(self.fields) | extra, plan.sample, plan.seed, self._spec)
        return functools.partial(self._read, outline, self._fusion.prepare(outline), reading, filler, goals)

    def _read(
        self, outline: Batch, stages: Stages, reading: Reading, filler: Array | None, goals: list[PreparedGoal]
    ) -> Batch:
        # A copy, or the prepared read would keep the arrays alive that later transforms replace.
        batch, rows = outline.with_values(outline, outline.spec), outline.samples.shape
        for read_goal in goals:
            read_goal(batch)
        fused = self._fusion.begin(rows[0], stages)
        out = {}
        for name, stored, field, _, leading, shape, dtype in self._keys:
            if name in fused:
                out[stored] = fused[name]
                continue
            batch[name] = out[stored] = (
                field.blank(rows + leading) if dtype is None else buffers.empty(rows + shape, dtype)
            )
            if filler is not None:
                batch[name][filler] = field.blank((1,))
        batch.bytes_read += reading(out)
        self._fusion.finish(batch, fused, filler)
        for transform in self.transforms:
            batch = transform.map(batch)
        return batch

    def _masks_and_provenance(self, plan: Plan, steps: dict[str, Array]) -> dict[str, Array]:
        if not self._masks and not self._provenance:
            return {}
        lengths = self._lengths(plan)
        result = {mask: (steps[mask] >= 0) & (steps[mask] < lengths[:, None]) for mask in self._masks}
        if self._provenance:
            result |= zip(PROVENANCE, (plan.episode.copy(), plan.start.copy(), lengths), strict=True)
        return result

    def _lengths(self, plan: Plan) -> Array:
        """Of each row's episode; 0 for a filler row."""
        lengths = np.zeros_like(plan.episode)
        lengths[plan.valid] = self.component.source.lengths[plan.episode[plan.valid]]
        return lengths

    def check_fit(self, plan: Plan) -> None:
        """A plan that was made for another window or source, or by hand, may name anything."""
        source = self.component.source
        if ((plan.episode < (-1 if plan.finite else 0)) | (plan.episode >= len(source))).any():
            raise UsageError(
                f"The plan has episodes outside range({len(source)}). Give SliceWindows and ReadWindows one source."
            )
        if (plan.stride is None and self.window.draws_stride) or any(g.name not in plan.goals for g in self.goals):
            raise UsageError(
                "The plan lacks strides or goals. Give SliceWindows and ReadWindows one window and `goals`."
            )
        lengths, last = self._lengths(plan), self._steps(plan)[MASK][:, -1]
        outside = plan.valid & ((plan.start < 0) | (last >= lengths))
        if not self.window.pad and outside.any():
            row = outside.argmax()
            raise UsageError(
                f"The window takes steps {plan.start[row]} to {last[row]} of episode {plan.episode[row]}, which has "
                f"{lengths[row]}. Give SliceWindows and ReadWindows one window, or give ReadWindows one with `pad`."
            )
        for goal in self.goals:
            goal.check_fit(plan.goals[goal.name].of_rows(plan.valid))


def longest_episode(component: Component) -> int:
    if not component.source.lengths.any():
        raise UsageError(f"{component.source.path} gives no step to read. Check its filter or split.")
    return int(component.source.lengths.argmax())


def chosen_fields(component: Component, names: Sequence[str] | None) -> dict[str, Field]:
    schema = component.schema
    if component.fields is not None:
        names = arguments.names([name for name in component.fields if name not in component.absent], schema)
    elif names is None:
        names = [name for name, field in schema.items() if field.is_fixed]
    if fields := {name: schema[name] for name in names if name in schema}:
        return fields
    raise UsageError(
        f"There is nothing to read from {component.source.path}. Name its fields in `fields`: {list(schema)}."
    )
