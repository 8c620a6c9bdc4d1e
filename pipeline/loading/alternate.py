"""`Alternate`: each training step's batch comes whole from one of several loaders."""

import functools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import grain
import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import RangeError, UsageError, some
from pipeline.base.types import Array
from pipeline.chain.explanation import Explanation
from pipeline.loading import explaining, states
from pipeline.loading.iterator import LoaderIterator
from pipeline.loading.loader import Loader
from pipeline.loading.scheduler import defaults
from pipeline.loading.sequence import Prefetching, State
from pipeline.ops.transform import BatchTransform
from pipeline.sampling.interleave import counts_before
from pipeline.sources.mixture import shares_of

_STEPS_AT_ONCE = 512
_STATE_KEYS = {"version", "step", "seed", "weights", "loaders"}


class Alternate(grain.IterDataset):
    """Batches of several shapes. The seed and the training step decide whose turn it is, so all hosts agree.

        both = pipeline.Alternate({"clips": video_loader, "photos": photo_loader}, {"clips": 3, "photos": 1})

    Each loader goes on from its own last batch. It is iterated and saved as a `Loader` is, with one pool of threads.

    Args:
        loaders: A `Loader` by name. If they have `num_epochs`, every batch of each comes once.
        weights: By name, the relative share of the training steps, for endless loaders. The default is equal shares.
        seed: Decides the order of the turns.
    """

    def __init__(
        self, loaders: Mapping[str, Loader], weights: Mapping[str, float] | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.has_child = True  # as for a `Loader`
        if not isinstance(loaders, Mapping) or not loaders:
            raise UsageError(f"Alternate needs a dict of at least one Loader by name, but found {loaders!r}.")
        for name, loader in loaders.items():
            if not isinstance(name, str) or not isinstance(loader, Loader):
                raise UsageError(f"Alternate maps names to Loaders, but found {name!r}: {loader!r}.")
        self.names, self.seed = tuple(sorted(loaders)), arguments.integer("seed", seed)
        self.loaders = {name: loaders[name] for name in self.names}
        self._given_weights, lengths = weights, _lengths(self.loaders, weights)
        self.num_steps = sum(lengths.values()) if lengths else None
        weights = lengths or (dict.fromkeys(loaders, 1) if weights is None else weights)
        self.shares = shares_of("weights", weights, self.names)
        self._sequence = _Turns(self, 0, tuple(loaders[name].chain.shard.start_sample for name in self.shares))

    @property
    def weights(self) -> dict[str, float]:
        """Each loader's share of the training steps."""
        return {name: float(self.shares.get(name, 0)) for name in self.names}

    def name_at(self, step: int) -> str:
        """The name of the loader whose turn a training step is. Nothing is read.

            name = both.name_at(7)

        Args:
            step: The training step, from 0.
        """
        return self._sequence.turn(self._checked(step))[0]

    def batch_at(self, step: int) -> dict[str, Any]:
        """This host's batch of any training step. It is read in the calling thread.

            batch = both.batch_at(1_000_000)

        Args:
            step: The training step, from 0.
        """
        name, own_step = self._sequence.turn(self._checked(step))
        return self.loaders[name].batch_at(own_step)

    def explain(self, step: int) -> Explanation:
        """As `Loader.explain`. If the run's batch sizes have changed, ask the iterator instead.

            print(both.explain(1200))

        Args:
            step: The training step, from 0.
        """
        loader, first = self._sequence.at(self._checked(step))
        return explaining.of_batch(loader.chain, first, f"Training step {step}, of {self.name_at(step)!r}")

    def _checked(self, step: int) -> int:
        if not 0 <= arguments.integer("The training step", step) < (stop := self.num_steps or limits.SAMPLES):
            raise RangeError(f"There is no training step {step}: they run from 0 to {stop - 1:,}.")
        return int(step)

    def map(self, transform: Any) -> grain.IterDataset:
        """As `Loader.map`.

            flipped = both.map(pipeline.RandomFlip("video"))

        Args:
            transform: A built-in transform joins every loader's. Any other gets each whole batch.
        """
        if not isinstance(transform, BatchTransform):
            return super().map(transform)
        loaders: dict[str, Any] = {name: loader.map(transform) for name, loader in self.loaders.items()}
        return Alternate(loaders, self._given_weights, self.seed)

    def __iter__(self) -> "AlternateIterator":
        return self.iter_from(0)

    def iter_from(self, step: int) -> "AlternateIterator":
        """An iterator that starts at any training step, at no cost.

            batches = both.iter_from(5000)

        Args:
            step: The training step of its first batch.
        """
        is_past_the_end = self.num_steps and arguments.integer("The training step", step) >= self.num_steps
        return AlternateIterator(replace(self._sequence, first=len(self) if is_past_the_end else self._checked(step)))

    def __len__(self) -> int:
        if self.num_steps is None:
            raise TypeError("An Alternate of endless loaders has no length. Give them num_epochs.")
        return self.num_steps

    def __bool__(self) -> bool:
        return True


def _lengths(loaders: Mapping[str, Loader], weights: object) -> dict[str, int]:
    """Those of finite loaders, which as weights make each one's turns end with its batches."""
    lengths = {name: len(loader) for name, loader in loaders.items() if loader.num_samples is not None}
    if lengths and (endless := [name for name in loaders if name not in lengths]):
        raise UsageError(f"Some loaders end, but not {some(map(repr, endless))}. Give num_epochs to all, or to none.")
    if lengths and weights is not None:
        raise UsageError("With num_epochs every batch of each loader comes once, so leave out the weights.")
    return lengths


class AlternateIterator(LoaderIterator):
    """The `LoaderIterator` of an `Alternate`, which makes it.

        batches = iter(both)
        name, batch = both.name_at(batches.step), next(batches)

    Args:
        batches: Those that it is to give.
        field: Gives this key's array in place of the whole dict.
    """

    _sequence: "_Turns"

    @property
    def step(self) -> int:
        """The training step of the next batch."""
        return self._sequence.first + self._next


@dataclass(frozen=True)
class _Turns:
    """An `Alternate`'s batches from the training step `first` on.

    `offsets` has the sample of each loader's batch 0, as it would be had its batch size always been today's.
    """

    alternate: Alternate
    first: int
    offsets: tuple[int, ...]

    @property
    def loaders(self) -> Sequence[Loader]:
        return [self.alternate.loaders[name] for name in self.alternate.shares]

    @property
    def prefetching(self) -> Prefetching:
        """What suits the largest batches, but no more than any loader was told."""
        loaders = self.loaders
        threads = min((own.asked_threads for own in loaders if own.asked_threads is not None), default=None)
        depth = min((own.asked_prefetch for own in loaders if own.asked_prefetch is not None), default=None)
        rows, row_bytes = max(((len(own.rows), own.row_bytes) for own in loaders), key=lambda own: own[0] * own[1])
        threads, depth = defaults(threads, depth, rows, row_bytes, 1)
        return Prefetching(threads, depth, 1, (depth + threads) * rows * row_bytes)

    @property
    def count(self) -> int:
        return sys.maxsize if self.alternate.num_steps is None else self.alternate.num_steps - self.first

    def _counts(self, number: int) -> Array:
        """How many turns each loader has had before this batch, and after it."""
        block, place = divmod(self.first + number, _STEPS_AT_ONCE)
        return _counts_in(self.alternate.seed, tuple(self.alternate.shares.values()), block)[place : place + 2]

    def turn(self, number: int) -> tuple[str, int]:
        """A batch's loader, and how many turns that has had."""
        before, after = self._counts(number)
        place = int((after - before).argmax())
        return list(self.alternate.shares)[place], int(before[place])

    def _samples(self, number: int) -> dict[str, int]:
        """Each loader's next sample."""
        own = zip(self.alternate.shares, self.loaders, self.offsets, self._counts(number)[0].tolist(), strict=True)
        return {name: offset + turns * loader.global_batch_size for name, loader, offset, turns in own}

    def at(self, number: int) -> tuple[Loader, int]:
        name = self.turn(number)[0]
        return self.alternate.loaders[name], self._samples(number)[name]

    def state(self, number: int) -> dict[str, Any]:
        loaders = self.alternate.loaders
        own = {name: states.make(at, loaders[name].chain.order_settings) for name, at in self._samples(number).items()}
        return {"version": states.VERSION, "step": self.first + number, **self._settings, "loaders": own}

    @property
    def _settings(self) -> dict[str, Any]:
        return {"seed": self.alternate.seed, "weights": {name: str(own) for name, own in self.alternate.shares.items()}}

    def restored(self, state: State) -> "_Turns":
        saved = self._checked(states.as_mapping(state))
        moved = replace(self, first=int(saved["step"]))
        expected, offsets = moved._samples(0), []
        for (name, sample), loader, offset in zip(expected.items(), self.loaders, self.offsets, strict=True):
            try:
                found = states.sample_of(saved["loaders"][name], loader.chain.order_settings, loader.chain.sources)
            except UsageError as error:
                raise UsageError(f"The loader {name!r}: {error}") from error
            if found != sample and loader.num_samples is not None:
                raise UsageError(f"With num_epochs, {name!r} must go on with the batch size that the state had.")
            offsets.append(offset + found - sample)
        return replace(moved, offsets=tuple(offsets))

    def _checked(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        if saved.keys() != _STATE_KEYS:
            raise UsageError(
                f"An Alternate's state has {some(sorted(_STATE_KEYS), 5)}, but this one has {some(saved, 5)}. Pass "
                "what its iterator's get_state() returned, whole."
            )
        step = arguments.integer("The state's step", saved["step"], 0)
        if step > (self.alternate.num_steps or limits.SAMPLES):
            raise UsageError(f"The state is at training step {step:,}, past the last. Build the loaders as they were.")
        if (names := sorted(arguments.mapping("The state's loaders", saved["loaders"]))) != list(self.alternate.shares):
            raise UsageError(
                f"The state continues the loaders {names}, but these are {list(self.alternate.shares)}. Build them "
                "as they were, or start anew with iter_from(step)."
            )
        for setting, current in self._settings.items():
            if saved[setting] is not None and saved[setting] != current:
                raise UsageError(
                    f"The state continues another stream. It differs in the {setting} of the Alternate: "
                    f"{saved[setting]!r} in the state, {current!r} here. Build it as it was or, for each loader to go "
                    f"on from where it was in new turns, restore {{**state, {setting!r}: None}}."
                )
        return saved


@functools.lru_cache(16)
def _counts_in(seed: int, shares: tuple[Fraction, ...], block: int) -> Array:
    """(steps, loaders). NumPy's cost per call would outweigh the work for one training step."""
    return counts_before(seed, shares, block * _STEPS_AT_ONCE + np.arange(_STEPS_AT_ONCE + 1)).T
