"""Training step to this host's rows, and rows to windows. Nothing here reads data."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import DataWarning, RangeError, UsageError, some
from pipeline.base.types import Array
from pipeline.sampling.interleave import interleave
from pipeline.sampling.order import MODES, Order
from pipeline.sampling.window import Window, as_window
from pipeline.sources.mixture import Component, Mixture, components_of
from pipeline.sources.source import EpisodeSource

MAX_SAMPLE = 2**62
_PLANNED_AT_ONCE = 4096


class Rows(NamedTuple):
    """Some rows of the global batch that starts at sample `first`."""

    first: int
    batch_size: int
    rows: Sequence[int]


@dataclass(frozen=True, eq=False)
class Plan:
    """An entry per row. A filler row, past the end of a finite stream, is not `valid` and has episode -1."""

    sample: Array
    source: Array
    episode: Array
    start: Array
    seed: int
    finite: bool

    @property
    def valid(self) -> Array:
        return self.episode >= 0

    def of_rows(self, rows: Array) -> "Plan":
        return Plan(self.sample[rows], self.source[rows], self.episode[rows], self.start[rows], self.seed, self.finite)


def host_rows(global_batch_size: int, shard_index: int | None, shard_count: int | None) -> range:
    if (shard_index is None) != (shard_count is None):
        raise UsageError("Pass both shard_index and shard_count, or neither to use this JAX process's.")
    count = jax.process_count() if shard_count is None else arguments.integer("shard_count", shard_count, 1)
    index = jax.process_index() if shard_index is None else arguments.integer("shard_index", shard_index, 0)
    if index >= count:
        raise UsageError(f"shard_index must be below shard_count, but they are {index} and {count}.")
    size, rest = divmod(global_batch_size, count)
    if rest:
        raise UsageError(
            f"global_batch_size {global_batch_size} is not divisible by the {count} hosts. Use a multiple of {count}, "
            f"such as {(size + 1) * count}."
        )
    return range(index * size, (index + 1) * size)


class ShardRows(grain.transforms.Map):
    """Maps a training step to this host's `Rows`: an equal, contiguous share, or the given `rows`."""

    def __init__(
        self,
        global_batch_size: int,
        shard_index: int | None = None,
        shard_count: int | None = None,
        *,
        start_sample: int = 0,
        rows: Sequence[int] | None = None,
    ) -> None:
        self.batch_size = arguments.integer("global_batch_size", global_batch_size, 1)
        self.start_sample = arguments.integer("start_sample", start_sample, 0)
        if rows is None:
            rows = host_rows(self.batch_size, shard_index, shard_count)
        elif not len(rows) or not 0 <= min(rows) <= max(rows) < self.batch_size:
            raise UsageError(f"rows must lie in range({self.batch_size}), but are {some(rows) or 'empty'}.")
        self.rows = rows if isinstance(rows, range) else tuple(map(int, rows))

    def map(self, element: int) -> Rows:
        first = self.start_sample + arguments.integer("The training step", element, 0) * self.batch_size
        if first > MAX_SAMPLE:
            raise RangeError(f"Sample {first:,} is past the last that can be numbered, {MAX_SAMPLE:,}.")
        return Rows(first, self.batch_size, self.rows)


class SliceWindows(grain.transforms.Map):
    """Maps `Rows` to their `Plan`, from the episodes' lengths alone."""

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        *,
        seed: int = 0,
        sampling: str = "episode",
        shuffle: bool = True,
        num_epochs: int | None = None,
    ) -> None:
        arguments.choice("sampling mode", sampling, MODES)
        self._components, self._mixed = components_of(source), isinstance(source, Mixture)
        self._seed, self._sampling = arguments.integer("seed", seed), sampling
        self._shuffle, window = arguments.boolean("shuffle", shuffle), as_window(window)
        if self._mixed and num_epochs is not None:
            raise UsageError("A mixture is endless, so num_epochs must be None. Evaluate its sources one by one.")
        self._orders = [
            Order(part.source.lengths, window, sampling, self._shuffle, self._seed, part.name)
            for part in self._components
        ]
        _report_short_episodes(self._components, self._orders, window)
        self.epoch_size = None if self._mixed else self._orders[0].epoch_size
        self.num_samples: int | None = None
        if num_epochs is not None:
            self.num_samples = arguments.integer("num_epochs", num_epochs, 1) * self._orders[0].epoch_size
        self._blocks: dict[tuple[int, int, Sequence[int]], Array] = {}

    def map(self, element: Rows) -> Plan:
        # NumPy's cost per call would outweigh the work for a few dozen rows, so steps are planned in blocks.
        first, batch_size, rows = element
        rows = rows if type(rows) in (range, tuple) else tuple(map(int, rows))
        steps = max(1, _PLANNED_AT_ONCE // len(rows))
        step = first // batch_size % steps
        key = (first - step * batch_size, batch_size, rows)
        block = self._blocks.get(key)
        if block is None:
            samples = key[0] + batch_size * np.arange(steps)[:, None] + np.array(rows)
            block = self._locate(samples.ravel()).reshape(4, steps, len(rows)).swapaxes(0, 1).copy()
            self._blocks = dict([*list(self._blocks.items())[-3:], (key, block)])
        own = block[step].copy()
        return Plan(own[0], own[1], own[2], own[3], self._seed, self.num_samples is not None)

    def _locate(self, samples: Array) -> Array:
        sources, numbers = interleave(self._seed, [part.share for part in self._components], samples)
        episodes, starts = np.full_like(samples, -1), np.zeros_like(samples)
        real = samples < min(self.num_samples or 2 * MAX_SAMPLE - 1, 2 * MAX_SAMPLE - 1)
        for number, order in enumerate(self._orders):
            if len(rows := (real & (sources == number)).nonzero()[0]):
                episodes[rows], starts[rows] = order.locate(numbers[rows])
        return np.array([samples, sources, episodes, starts])

    def settings(self) -> dict[str, Any]:
        """All that decides the order, as plain JSON."""
        parts = list(zip(self._components, self._orders, strict=True))
        per_source = {
            "fingerprint": {part.name: part.source.fingerprint for part, _ in parts},
            "starts": {part.name: order.starts_digest for part, order in parts},
        }
        return {
            **{name: values if self._mixed else values[""] for name, values in per_source.items()},
            "weights": {part.name: str(part.share) for part, _ in parts} if self._mixed else None,
            "seed": self._seed,
            "sampling": self._sampling,
            "shuffle": self._shuffle,
        }


def _report_short_episodes(components: Sequence[Component], orders: Sequence[Order], window: Window) -> None:
    needed = 1 if window.pad else window.span
    counts = []
    for part, order in zip(components, orders, strict=True):
        lengths, which = part.source.lengths, f" of {part.name!r}" if part.name else ""
        if not len(lengths):
            raise UsageError(f"The source{which} has no episodes ({part.source.path}). Check its filter or split.")
        if not order.epoch_size:
            raise UsageError(
                f"No episode{which} is long enough: the window needs {needed} steps, but the longest of the "
                f"{len(lengths):,} in {part.source.path} has {lengths.max()}. Shorten the window, or pad with "
                "Window(..., pad='edge')."
            )
        if order.left_out:
            counts.append(f"{order.left_out} of {len(lengths)} episodes{which}")
    if counts:
        advice = "they are empty" if window.pad else f"they are shorter than {needed} steps. Window(pad=...) keeps them"
        warnings.warn(f"Leaving out {', '.join(counts)}: {advice}.", DataWarning, stacklevel=4)
