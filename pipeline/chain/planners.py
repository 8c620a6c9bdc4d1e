"""Plans a block of training steps at once: as windows of one episode each, or as a stream."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array
from pipeline.chain.left_out import report_left_out
from pipeline.chain.plan import Plan, Rows
from pipeline.chain.settings import OrderSettings
from pipeline.sampling.goals import Goal, GoalSampler, GoalSteps
from pipeline.sampling.order import Order
from pipeline.sampling.schedule import Schedule
from pipeline.sampling.stream_block import StreamBlock, StreamSteps
from pipeline.sampling.streams import Streams
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Component, Mixture, components_of, phases_in
from pipeline.sources.source import EpisodeSource

_ROWS_AT_ONCE = 4096
_STREAMED_AT_ONCE = 1 << 17  # steps
_NEVER = np.iinfo(np.int64).max


class Sampling(NamedTuple):
    mode: str
    seed: int
    shuffle: bool
    num_epochs: int | None

    @property
    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "sampling": self.mode, "shuffle": self.shuffle}


class Block(Protocol):
    def plan(self, number: int) -> Plan:
        """One of the block's plans. Its arrays are its own."""


class Planner(abc.ABC):
    epoch_size: int
    num_samples: int | None
    rows_at_once: int
    _blocks: Mapping[tuple[int, int, int, Sequence[int]], Block] = {}

    def plan(self, some: Rows, steps: int = 1) -> Plan:
        """One plan for these rows of so many training steps, end to end."""
        # NumPy's cost per call would outweigh the work for a few dozen rows, so plans are made in blocks.
        first, batch_size, rows, _ = some
        rows = rows if type(rows) in (range, tuple) else tuple(map(int, rows))
        plans = max(1, self.rows_at_once // (steps * len(rows)))
        number = first // (steps * batch_size) % plans
        first_of_block = first - number * steps * batch_size
        key = (first_of_block, batch_size, steps, rows)
        block = self._blocks.get(key)
        if block is None:
            self.check(batch_size, first)
            samples = first_of_block + batch_size * np.arange(plans * steps)[:, None] + np.array(rows)
            block = self.block(samples.reshape(plans, -1), batch_size)
            self._blocks = dict([*list(self._blocks.items())[-3:], (key, block)])
        return block.plan(number)

    def plan_samples(self, samples: Array, batch_size: int) -> Plan:
        """Of any samples, which need not be one batch's."""
        last = int(samples.max())
        self.check(batch_size, last - last % batch_size)
        return self.block(samples[None], batch_size).plan(0)

    def __getstate__(self) -> dict[str, Any]:
        # The planned blocks would add megabytes to what each worker process is sent.
        return {**vars(self), "_blocks": {}}

    @abc.abstractmethod
    def check(self, batch_size: int, first: int) -> None:
        """Refuses a batch of this size that starts at this sample, if there is none."""

    @abc.abstractmethod
    def end(self, batch_size: int) -> int | None:
        """The first sample that there is not, if the samples end."""

    @abc.abstractmethod
    def block(self, samples: Array, batch_size: int) -> Block:
        """`samples` is (plans, rows)."""

    @abc.abstractmethod
    def settings(self, batch_size: int) -> OrderSettings: ...


class _WindowPlans(NamedTuple):
    """`table` is (plans, columns, rows): sample, source, episode, start, stride, and three for each goal."""

    table: Array
    sampling: Sampling
    has_strides: bool
    goals: tuple[str, ...]

    def plan(self, number: int) -> Plan:
        sample, source, episode, start, stride, *rest = self.table[number].copy()
        goals = {name: GoalSteps(*rest[3 * place :][:3]) for place, name in enumerate(self.goals)}
        seed, finite = self.sampling.seed, self.sampling.num_epochs is not None
        return Plan(sample, source, episode, start, seed, finite, stride if self.has_strides else None, goals)


class WindowPlanner(Planner):
    rows_at_once = _ROWS_AT_ONCE

    def __init__(
        self, source: EpisodeSource | Mixture, windows: Sequence[Window], goals: Mapping[str, Goal], sampling: Sampling
    ) -> None:
        components, self._phases = components_of(source), phases_in(source)
        self._parts = [_Part(part, window, goals, sampling) for part, window in zip(components, windows, strict=True)]
        report_left_out(components, windows, [part.order.episodes for part in self._parts])
        self._sampling, self._goals = sampling, tuple(goals)
        self._has_strides = any(window.draws_stride for window in windows)
        self._schedule = Schedule(sampling.seed, [part.name for part in components], self._phases)
        self.epoch_size = self._parts[0].order.epoch_size
        self.num_samples = sampling.num_epochs and sampling.num_epochs * self.epoch_size

    def check(self, batch_size: int, first: int) -> None:
        """Any batch will do, since a sample's window does not depend on its row."""

    def end(self, batch_size: int) -> int | None:
        return self.num_samples

    def block(self, samples: Array, batch_size: int) -> Block:
        flat = samples.ravel()
        sources, numbers = self._schedule.locate(flat)
        table = np.zeros((5 + 3 * len(self._goals), len(flat)), np.int64)
        table[0], table[1], table[2], table[5::3] = flat, sources, -1, -1
        real = flat < min(self.num_samples or _NEVER, _NEVER)
        for number, part in enumerate(self._parts):
            own = real & (sources == number)
            rows = slice(None) if own.all() else own.nonzero()[0]
            for column, values in enumerate(part.columns(flat[rows], numbers[rows]) if own.any() else (), start=2):
                table[column, rows] = values
        by_step = table.reshape(-1, *samples.shape).swapaxes(0, 1)
        return _WindowPlans(by_step, self._sampling, self._has_strides, self._goals)

    def settings(self, batch_size: int) -> OrderSettings:
        return OrderSettings(
            {part.name: part.settings() for part in self._parts}, self._phases, self._sampling.settings
        )


class _Part:
    """The windows and goals of one source."""

    def __init__(self, component: Component, window: Window, goals: Mapping[str, Goal], sampling: Sampling) -> None:
        self.name, self._source, self._window = component.name, component.source, window
        lengths, (selected, weights) = self._source.lengths, self._source.constraints
        mode, seed, shuffle, num_epochs = sampling
        rates, excluded, self._is_finite = component.rates_for(window), self._source.excluded, num_epochs is not None
        self.order = Order(
            lengths,
            window,
            mode,
            shuffle,
            seed,
            self.name,
            rates=rates,
            selected=selected,
            weights=weights,
            excluded=excluded,
        )
        self._goals = [GoalSampler(goal, name, lengths, weights, excluded, seed) for name, goal in goals.items()]

    def columns(self, samples: Array, numbers: Array) -> list[Array]:
        """Of the samples that have these numbers in this source's own stream."""
        episodes, starts, strides = self.order.windows(numbers)
        hit = () if self._source.excluded is None else self._source.excluded[episodes].nonzero()[0]
        if len(hit) and not self._is_finite:
            episodes[hit], starts[hit], strides[hit] = self.order.replacements(samples[hit])
        goals = [column for goal in self._goals for column in goal.draw(samples, episodes, starts)]
        columns = [episodes, starts, strides * (self._window.fps is None), *goals]
        if len(hit) and self._is_finite:  # they become filler, whose episodes are -1
            for number, column in enumerate(columns):
                column[hit] = 0 if number % 3 else -1
        return columns

    def settings(self) -> dict[str, Any]:
        settings = {"fingerprint": self._source.fingerprint, "starts": self.order.starts_digest}
        if (weights := self._source.constraints.weights) is not None:
            settings["episode_weights"] = hashing.digest(weights / weights.max())
        if len(self._window.strides) > 1:
            settings["strides"] = f"{list(self._window.strides)} for {self._window.length} steps"
        return settings


class _StreamPlans(NamedTuple):
    """`table` is (plans, columns, rows): sample, source, and the episode and step of a row's first real step."""

    table: Array
    block: StreamBlock
    sampling: Sampling

    def plan(self, number: int) -> Plan:
        sample, source, episode, start = self.table[number].copy()
        seed, finite = self.sampling.seed, self.sampling.num_epochs is not None
        return Plan(sample, source, episode, start, seed, finite, stream=StreamSteps(self.block, number))


class StreamPlanner(Planner):
    def __init__(self, source: EpisodeSource | Mixture, window: Window, sampling: Sampling) -> None:
        (component,) = components_of(source)
        self._source, self._length, self._sampling = component.source, window.length, sampling
        self._streams = Streams(
            self._source.lengths,
            window.length,
            sampling.shuffle,
            sampling.seed,
            sampling.num_epochs,
            self._source.excluded,
        )
        report_left_out([component], [Window(1)], [self._streams.episodes])
        self._filler_episode = 0 if self._source.excluded is None else int(self._source.excluded.argmin())
        self.rows_at_once = min(_ROWS_AT_ONCE, _STREAMED_AT_ONCE // window.length)
        self.epoch_size = -(-self._streams.steps // window.length)
        self.num_samples = sampling.num_epochs and -(-sampling.num_epochs * self._streams.steps // window.length)

    def plan(self, some: Rows, steps: int = 1) -> Plan:
        plan, start = super().plan(some, steps), some.start_sample
        if plan.stream is None or not some.first <= start < some.first + steps * some.batch_size:
            return plan
        # Whatever a trainer was given before its `start_sample` came from another loader.
        opening = (plan.sample >= start) & (plan.sample < start + some.batch_size)
        return dataclasses.replace(plan, stream=plan.stream._replace(opening=opening))

    def check(self, batch_size: int, first: int) -> None:
        self._streams.check(batch_size, first)

    def end(self, batch_size: int) -> int | None:
        return self.num_samples and self.num_samples + -self.num_samples % batch_size

    def block(self, samples: Array, batch_size: int) -> Block:
        pieces = self._streams.pieces(samples.ravel(), batch_size)
        heads = (pieces.position % self._length == 0).nonzero()[0]
        if (pieces.episode[heads] < 0).any():  # real steps may follow the filler that stands for an excluded episode
            real = (pieces.episode >= 0).nonzero()[0]
            rows, firsts = np.unique(pieces.position[real] // self._length, return_index=True)
            heads[rows] = real[firsts]
        heads = heads.reshape(samples.shape)
        table = np.stack([samples, np.zeros_like(samples), pieces.episode[heads], pieces.start[heads]], axis=1)
        shape = len(samples), samples.shape[1], self._length
        return _StreamPlans(table, StreamBlock(pieces, shape, self._filler_episode), self._sampling)

    def settings(self, batch_size: int) -> OrderSettings:
        own, epochs = {"fingerprint": self._source.fingerprint, "starts": "in turn"}, self._sampling.num_epochs
        shared = {**self._sampling.settings, "global_batch_size": batch_size, "window": self._length}
        filler_from = epochs and epochs * self._streams.steps // self._length
        return OrderSettings({"": own}, phases_in(self._source), shared, filler_from, epochs)
