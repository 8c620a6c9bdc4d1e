"""Which step is each sample's goal."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sampling.exclusion import UniformSteps

_KINDS = ("future", "last", "current", "anywhere")


@dataclass(frozen=True, init=False)
class Goal:
    """One more step for each sample, as the goal of a policy or a value function.

        goal = pipeline.Goal(["image"], future=0.5, anywhere=0.3, current=0.2, discount=0.99)
        batch = pipeline.Loader(source, 1, 256, goals={"goal": goal}).batch_at(0)  # "goal/image", "_distance/goal"

    The four kinds take relative shares. With none given, all goals are `future`.

    Args:
        fields: The name of a field that the batch is to get of that step, or several.
        future: The share of goals that are a step of the episode after the window's start.
        last: The share that are the episode's last step.
        current: The share that are the window's start.
        anywhere: The share that are any step of the row's source, outside episodes whose weight is 0.
        discount: Puts future goals at a geometric distance, clipped to the last step. Without it they are uniform.
    """

    fields: tuple[str, ...]
    future: float
    last: float
    current: float
    anywhere: float
    discount: float | None

    def __init__(
        self,
        fields: str | Iterable[str],
        *,
        future: float = 0,
        last: float = 0,
        current: float = 0,
        anywhere: float = 0,
        discount: float | None = None,
    ) -> None:
        given = zip(_KINDS, (future, last, current, anywhere), strict=True)
        shares = {kind: arguments.real(f"The share of {kind!r}", share, 0) for kind, share in given}
        if not any(shares.values()):
            shares["future"] = 1.0
        if discount is not None and not 0 < (discount := arguments.real("discount", discount)) < 1:
            raise UsageError(f"discount must lie above 0 and below 1, but is {discount}. None gives uniform goals.")
        vars(self).update(fields=arguments.names(fields), **shares, discount=discount)
        if not self.fields:
            raise UsageError("A Goal needs at least one field, as in Goal(['image']).")


class GoalSteps(NamedTuple):
    """An entry per row. `distance` is the steps from the window's start, or -1 for any other from anywhere."""

    episode: Array
    step: Array
    distance: Array

    def of_rows(self, rows: Array) -> "GoalSteps":
        return GoalSteps(*(column[rows] for column in self))


class GoalSampler:
    """One goal's draws in one source. None is from an episode whose weight is 0, or that is excluded."""

    def __init__(
        self, goal: Goal, name: str, lengths: Array, weights: Array | None, excluded: Array | None, seed: int
    ) -> None:
        self._discount, self._lengths = goal.discount, lengths
        self._kind_key, self._step_key = (hashing.make_key(seed, "goal", use, name) for use in ("kind", "step"))
        shares = np.cumsum([getattr(goal, kind) for kind in _KINDS])
        self._edges = shares[:-1] / shares[-1]
        self._anywhere = None
        if goal.anywhere:
            self._anywhere = UniformSteps(lengths if weights is None else lengths * (weights > 0), excluded)

    def draw(self, samples: Array, episodes: Array, starts: Array) -> GoalSteps:
        chance = hashing.uniform(self._kind_key, samples)  # the four kinds divide [0, 1) among them, in order
        remaining = self._lengths[episodes] - 1 - starts
        past_future, past_last, past_current = (chance >= edge for edge in self._edges)
        distances = np.where(past_future, remaining, self._future_distances(samples, remaining)) * ~past_last
        goals = GoalSteps(episodes.copy(), starts + distances, distances)
        if self._anywhere:
            rows = past_current.nonzero()[0]
            others, steps = goals.episode[rows], goals.step[rows] = self._anywhere.draw(self._step_key, samples[rows])
            goals.distance[rows] = np.where((others == episodes[rows]) & (steps == starts[rows]), 0, -1)
        return goals

    def _future_distances(self, samples: Array, remaining: Array) -> Array:
        if self._discount is None:
            beyond_next = hashing.below(self._step_key, samples, remaining.clip(1))
        else:
            beyond_next = np.log1p(-hashing.uniform(self._step_key, samples)) / math.log(self._discount)
        return np.asarray(np.minimum(1 + beyond_next, remaining).astype(np.int64))
