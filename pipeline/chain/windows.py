"""Outlines batches of windows, with their masks and goals."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.combinations import goal_key
from pipeline.chain.left_out import nothing_left
from pipeline.chain.outline import Fill, Key, Outline, Outliner, spec_through
from pipeline.chain.plan import Plan
from pipeline.ops.batch import Batch
from pipeline.ops.spec import DISTANCE, MASK, STRIDE, BatchSpec, GoalLink, KeySpec, blank_of, kind_to_keep, mask_of
from pipeline.sampling.goals import Goal, GoalSteps
from pipeline.sampling.window import Window
from pipeline.sources.concatenation import concatenated
from pipeline.sources.mixture import Component
from pipeline.store.format.fields import Field
from pipeline.store.read.frame_cache import CachedField
from pipeline.store.read.request import Request

T = TypeVar("T")

PROVENANCE = ("_episode", "_start", "_length")


class WindowSettings(NamedTuple):
    """What is read of a source. `fields` has the window's, by their names in batches."""

    window: Window
    fields: Mapping[str, Field]
    provenance: bool
    goals: Mapping[str, Goal]
    cached: Mapping[str, CachedField] = {}  # by key


class _Origin(NamedTuple):
    """Where a key's values come from."""

    stored: str
    field: Field
    goal: str | None  # None for the window itself
    mask: str | None  # names the steps of a window's per-step field


class WindowOutliner(Outliner):
    """Of one source, or of several of a mixture that are alike, which it reads as one.

    Args:
        components: The sources. In a mixture they come in its order, with None for those whose rows are left alone.
        only: The keys of data to give, if not all.
    """

    def __init__(
        self, components: Sequence[Component | None], settings: WindowSettings, only: Collection[str] | None = None
    ) -> None:
        members = [component for component in components if component]
        self.component, self.settings, self.fields = members[0], settings, settings.fields
        self._window = window = settings.window
        self._offsets = {MASK: window.steps()} | {
            mask_of(n): window.steps(n) for n in window.offsets if n in self.fields
        }
        self._single = [name for name in self.fields if isinstance(window.offsets.get(name), int)]  # no time axis
        self.padded = _padded_steps(members, settings)
        self._masks = [key for key in self._offsets if key != MASK or window.pad]
        self.origins = {name: origin for name, origin in self._origins().items() if only is None or name in only}
        self._table, self._lengths = self.component.source.table, self.component.source.lengths
        rates = [own for member in members if (own := member.rates_for(window)) is not None]
        self._rates = np.concatenate(rates) if rates else None
        if len(members) > 1:
            stored = {origin.stored for origin in self.origins.values()}
            self._table = concatenated([member.source.table.only(stored) for member in members])
            self._lengths = self._table.lengths()
        sizes = np.array([len(component.source) if component else 0 for component in components])
        self._firsts = np.where([c is None for c in components], -1, sizes.cumsum() - sizes)
        self.keys = {name: self._key(name, origin) for name, origin in self.origins.items()}
        self.steps_read = sum(len(self._offsets[own.mask]) if own.mask else 1 for own in self.origins.values())
        self.goals = {
            name: GoalLink(goal, name.removeprefix(goal_key(goal, "")))
            for name, origin in self.origins.items()
            if (goal := origin.goal)
        }
        self._spec = self._declare()
        self._stored = {
            goal: {name: origin.stored for name, origin in self.origins.items() if origin.goal == goal}
            for goal in (None, *settings.goals)
        }
        self._single_stored = {name: own for name, own in self._stored[None].items() if name in self._single}
        self._zero_pad = frozenset(own for name, own in self._stored[None].items() if window.pad_of(name) == "zero")

    def _origins(self) -> dict[str, _Origin]:
        schema, stored, origins = self.component.schema, self.component.stored_names, {}
        for name, field in self.fields.items():
            mask = None if not field.per_step else mask_of(name) if name in self._window.offsets else MASK
            origins[name] = _Origin(stored[name], field, None, mask)
        for goal_name, goal in self.settings.goals.items():
            for name in filter(schema.__contains__, goal.fields):
                origins[goal_key(goal_name, name)] = _Origin(stored[name], schema[name], goal_name, None)
        return origins

    def _key(self, name: str, origin: _Origin) -> Key:
        leading = self._offsets[origin.mask].shape if origin.mask and name not in self._single else ()
        scales = (
            self._table.scales(origin.stored) and name not in self.padded
        )  # Normalize must see which steps are zeros
        key = Key.of(origin.field, leading, scales=scales)
        return key.through(self.settings.cached[name]) if name in self.settings.cached else key

    def stored_name(self, key: str) -> str:
        return self.origins[key].stored

    def through_cache(self, component: Component, cached: Mapping[str, CachedField]) -> "WindowOutliner":
        return WindowOutliner([component], self.settings._replace(cached=cached))

    def _declare(self) -> BatchSpec:
        window, declared = self._window, dict.fromkeys(self._masks, KeySpec(per_step=True))
        for name, (stored, field, _, mask) in self.origins.items():
            per_step = mask is not None and name not in self._single
            spec = KeySpec(per_step, blank=blank_of(field), from_files=self._table.has_image_files(stored))
            if mask is not None and isinstance(window.pad, Mapping):
                spec = spec._replace(pads_with_zeros=(window.pad_of(name) == "zero",))
            spec = spec._replace(kind=kind_to_keep(stored, field, field.kind))
            if mask is not None and mask in self._masks:
                precedes_first = window.starts == "first" and self._offsets[mask].min() < 0
                is_start = window.offsets.get(name) == 0  # which always lies inside the episode
                spec = spec._replace(mask=mask, padded=bool(window.pad or precedes_first) and not is_start)
            if name in self.padded:
                spec = spec._replace(mask=mask_of(name), padded=True, has_added_steps=True)
            declared[name] = spec_through(spec, self.settings.cached.get(name))
        declared |= {mask_of(name): KeySpec(per_step=name in self.fields) for name in self.padded}
        of_rows = [*map(mask_of, self._single), *PROVENANCE * self.settings.provenance, *[STRIDE] * window.draws_stride]
        declared |= dict.fromkeys([*of_rows, *map(_distance_of, self.settings.goals)], KeySpec(per_step=False))
        unread = tuple(name for name in self.component.schema if name not in self.fields)
        has_zeros = any(window.pad_of(name) == "zero" for name in self.fields)
        return BatchSpec(declared, unread, (has_zeros,), self.goals)

    def outline(self, plan: Plan, scalings: Mapping[str, Array]) -> Outline:
        episodes = self._placed(plan, plan.episode)
        steps, stored = self._steps(plan, episodes), self._stored[None]
        wanted = {own: steps.get(self.origins[name].mask or "") for name, own in stored.items()}
        scalings_here, cached = _by_stored(scalings, stored), _by_stored(self.settings.cached, stored)
        request = Request(episodes, wanted, self._zero_pad, scalings_here, cached)
        fills = [Fill(self._table.plan(request), stored, (len(episodes), 1), self._single_stored)]
        values: dict[str, Any] = dict.fromkeys(stored) | self._masks_and_provenance(plan, episodes, steps)
        if plan.stride is not None and self._window.draws_stride:
            values[STRIDE] = plan.stride.copy()
        for name in self.settings.goals:
            fills.append(self._goal_fill(name, plan, scalings))
            values |= dict.fromkeys(self._stored[name]) | {_distance_of(name): plan.goals[name].distance.copy()}
        has_filler = plan.finite and not plan.valid.all()
        blank_rows = dict.fromkeys(self.keys, (~plan.valid).nonzero()[0]) if has_filler else {}
        return Outline(Batch(values, plan.sample, plan.seed, self._spec), fills, blank_rows)

    def _placed(self, plan: Plan, episodes: Array) -> Array:
        """The numbers in this outliner's table of the rows' `episodes`, or -1 for rows of other sources."""
        if len(self._firsts) == 1:
            return episodes
        firsts = self._firsts[plan.source]
        return np.where(firsts < 0, -1, episodes + firsts)

    def _steps(self, plan: Plan, episodes: Array) -> dict[str, Array]:
        """The (rows, steps) to read, by the key of their mask."""
        offsets, window = self._offsets, self._window
        if self._rates is not None:
            offsets = offsets | {MASK: window.steps_at(self._rates[episodes], np.arange(window.length))}
        elif plan.stride is not None and window.draws_stride:
            offsets = offsets | {MASK: plan.stride[:, None] * np.arange(window.length)}
        starts = plan.start[:, None]
        return {mask: starts + own for mask, own in offsets.items()}

    def _goal_fill(self, goal: str, plan: Plan, scalings: Mapping[str, Array]) -> Fill:
        goals, stored = plan.goals[goal], self._stored[goal]
        steps = goals.step[:, None]
        wanted = {own: steps if self.origins[name].field.per_step else None for name, own in stored.items()}
        episodes, cached = self._placed(plan, goals.episode), _by_stored(self.settings.cached, stored)
        request = Request(episodes, wanted, False, _by_stored(scalings, stored), cached)
        return Fill(self._table.plan(request), stored, (len(steps), 1))

    def _masks_and_provenance(self, plan: Plan, episodes: Array, steps: dict[str, Array]) -> dict[str, Array]:
        if not self._masks and not self.padded and not self.settings.provenance:
            return {}
        lengths = self._lengths_of(episodes)
        result = {mask: (steps[mask] >= 0) & (steps[mask] < lengths[:, None]) for mask in self._masks}
        for name, padded in self.padded.items():
            if name in self.fields:
                own = steps.get(mask_of(name), steps[MASK])
                result[mask_of(name)] = (own >= 0) & (own < (lengths - padded[episodes])[:, None])
        for mask in map(mask_of, self._single):
            result[mask] = result[mask][:, 0]
        for goal_name, goal in self.settings.goals.items():
            for key in filter(self.padded.__contains__, (goal_key(goal_name, name) for name in goal.fields)):
                others = self._placed(plan, plan.goals[goal_name].episode)
                result[mask_of(key)] = plan.goals[goal_name].step < self._lengths_of(others) - self.padded[key][others]
        if self.settings.provenance:
            result |= zip(PROVENANCE, (plan.episode.copy(), plan.start.copy(), lengths), strict=True)
        return result

    def _lengths_of(self, episodes: Array) -> Array:
        return np.asarray(self._lengths[episodes] * (episodes >= 0))

    def sample_plan(self, rows: int, finite: bool) -> Plan:
        zeros = np.zeros(rows, np.int64)
        episodes = zeros + (rows and longest_episode(self.component))
        goals = dict.fromkeys(self.settings.goals, GoalSteps(episodes, zeros, zeros))
        return Plan(zeros, zeros, episodes, zeros, 0, finite, zeros + self._window.strides[0], goals)

    def check_fit(self, plan: Plan) -> None:
        count, window = len(self._lengths), self._window
        if ((plan.episode < (-1 if plan.finite else 0)) | (plan.episode >= count)).any():
            raise UsageError(
                f"The plan has episodes outside range({count}). Give SliceWindows and ReadWindows one source."
            )
        if (plan.stride is None and window.draws_stride) or self.settings.goals.keys() - plan.goals.keys():
            raise UsageError(
                "The plan lacks strides or goals. Give SliceWindows and ReadWindows one window and `goals`."
            )
        lengths, last = self._lengths_of(plan.episode), self._steps(plan, plan.episode)[MASK][:, -1]
        outside = plan.valid & ((plan.start < 0) | (last >= lengths))
        if not window.pad and outside.any():
            row = outside.argmax()
            episode = self._table.name_of(int(plan.episode[row]))
            raise UsageError(
                f"The window takes steps {plan.start[row]} to {last[row]} of {episode}, which has "
                f"{lengths[row]}. Give SliceWindows and ReadWindows one window, or give ReadWindows one with `pad`."
            )
        for episodes, steps, _ in (plan.goals[name].of_rows(plan.valid) for name in self.settings.goals):
            if ((episodes < 0) | (episodes >= count)).any() or ((steps < 0) | (steps >= self._lengths[episodes])).any():
                raise UsageError("The plan has goals outside the source. Give SliceWindows and ReadWindows one source.")


def _padded_steps(members: Sequence[Component], settings: WindowSettings) -> dict[str, Array]:
    """By key, how many of each episode's last steps nobody recorded. It has only the keys with such steps."""
    keys = {name: name for name in settings.fields}
    for goal_name, goal in settings.goals.items():
        keys |= {goal_key(goal_name, name): name for name in goal.fields}
    stored = members[0].stored_names
    return {
        key: np.concatenate([member.source.table.padded(member.stored_names[name]) for member in members])
        for key, name in keys.items()
        if name in stored and members[0].source.table.has_padding(stored[name])
    }


def _distance_of(goal: str) -> str:
    return DISTANCE + goal


def _by_stored(by_key: Mapping[str, T], stored: Mapping[str, str]) -> dict[str, T]:
    return {stored[name]: value for name, value in by_key.items() if name in stored}


def longest_episode(component: Component) -> int:
    if not component.source.lengths.any():
        raise UsageError(f"{component.source.path} gives no step to read. Check its filter or split.")
    lengths, excluded = component.source.lengths, component.source.excluded
    if excluded is not None and not (lengths := lengths * ~excluded).any():
        raise nothing_left(component)
    return int(lengths.argmax())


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
