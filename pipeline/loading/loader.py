"""`Loader`."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import grain
import jax

from pipeline.base import arguments
from pipeline.base.errors import RangeError, UsageError
from pipeline.chain.bundles import useful_steps
from pipeline.chain.explanation import Explanation
from pipeline.chain.launchers import check_jax_knows_the_ranks
from pipeline.chain.plan import Plan, ShardRows
from pipeline.chain.read import ReadWindows
from pipeline.chain.slicing import SliceWindows
from pipeline.chain.steps import Chain
from pipeline.loading import explaining
from pipeline.loading.dataset import BatchDataset, element_spec
from pipeline.loading.devices import Placement, is_narrowed
from pipeline.loading.hosts import check_hosts_agree
from pipeline.loading.iterator import LoaderIterator
from pipeline.loading.measuring import measure
from pipeline.loading.scheduler import defaults
from pipeline.loading.sequence import LoaderSequence
from pipeline.ops.batch import Batch
from pipeline.ops.goals import check_scaled_once
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.wrapping import as_batch_transform, as_batch_transforms
from pipeline.sampling.goals import Goal
from pipeline.sampling.window import Window
from pipeline.sources.exclusion import Ids, excluding
from pipeline.sources.mixture import Mixture
from pipeline.sources.source import EpisodeSource
from pipeline.statistics.results import Statistics


class Loader(grain.IterDataset):
    """Batches of windows. Each is a pure function of the source, the settings and its first sample's number.

        for batch in pipeline.Loader(source, 16, 32, fields=["video"], transforms=[pipeline.Normalize("video")]):
            ...

    Training step `s` is the `global_batch_size` samples from `start_sample + s * global_batch_size`. A batch is a dict
    of this host's rows as NumPy arrays, (rows, steps, ...), or with `sharding` of global JAX arrays.

    Args:
        source: An `EpisodeSource` or a `Mixture`.
        window: The number of steps in a row, or a `Window` for strides, offsets and padding.
        global_batch_size: The rows of all hosts together.
        seed: Decides all that is random. All hosts pass the same.
        fields: What to read. The default is every numeric and image field of a fixed shape.
        sampling: What an epoch is: every episode once, at a random start ("episode"), every valid start once
            ("window"), windows that share no step ("tile"), or every step once, in rows that go on from batch to
            batch ("stream").
        shuffle: False keeps the episodes and windows in order.
        num_epochs: Ends the loader after so many. The last batch is then filled up with rows whose `_valid` is false.
        goals: A `Goal` by name.
        exclude: The ids of episodes that must not be read. Their rows are drawn anew from the other episodes or, with
            `num_epochs`, become filler. No other row changes, and nor does the state. A parent's id names its clips.
        transforms: What to run on each batch, in turn: built-in transforms, or your own functions of one sample.
        shard_index: This host's number, in place of `jax.process_index()`.
        shard_count: The number of hosts, in place of `jax.process_count()`. The two go together.
        sharding: Gives global `jax.Array`s with this sharding. Each host reads the rows that its devices hold.
        provenance: Adds `_episode`, `_start` and `_length`, which say where each row comes from.
        start_sample: The first sample of training step 0. A stream's rows begin there with `_is_first`.
        num_threads: How many threads make batches. The default suits the machine, and 0 reads in the calling thread.
        prefetch: How many batches to make ahead. The default is two to eight for each thread, within 1 GiB.
    """

    restored_at: int | None = None  # the sample at which one of its iterators was last restored, for `explain`

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        global_batch_size: int,
        *,
        seed: int = 0,
        fields: str | Iterable[str] | None = None,
        sampling: str = "episode",
        shuffle: bool = True,
        num_epochs: int | None = None,
        goals: Mapping[str, Goal] | None = None,
        exclude: Ids | None = None,
        transforms: Sequence[Any] = (),
        shard_index: int | None = None,
        shard_count: int | None = None,
        sharding: jax.sharding.Sharding | None = None,
        provenance: bool = False,
        start_sample: int = 0,
        num_threads: int | None = None,
        prefetch: int | None = None,
    ) -> None:
        super().__init__()
        # Grain may wrap the iterator of a dataset without children in one of its own, which lacks our methods.
        self.has_child = True
        self.source = source
        self.global_batch_size = size = arguments.batch_size("global_batch_size", global_batch_size)
        if sharding is not None and (shard_index, shard_count) != (None, None):
            raise UsageError("`sharding` decides this host's rows, so leave out shard_index and shard_count.")
        if sharding is not None:
            check_jax_knows_the_ranks(has_sharding=True)
        self.placement = None if sharding is None else Placement(sharding, size)
        rows = self.placement.rows if self.placement else None
        source = excluding(source, exclude)
        self.chain = Chain(
            source,
            ShardRows(size, shard_index, shard_count, start_sample=start_sample, rows=rows),
            SliceWindows(
                source, window, seed=seed, sampling=sampling, shuffle=shuffle, num_epochs=num_epochs, goals=goals
            ),
            ReadWindows(source, window, fields, provenance=provenance, sampling=sampling, goals=goals),
            as_batch_transforms(transforms),
        )
        if shard_count is None:
            check_hosts_agree(self.chain.sources, size, seed, sampling, shuffle, num_epochs)
        self.epoch_size, self.num_samples = self.chain.slice.epoch_size, self.chain.slice.num_samples
        self.asked_threads = None if num_threads is None else arguments.integer("num_threads", num_threads, 0)
        self.asked_prefetch = None if prefetch is None else arguments.integer("prefetch", prefetch, 0)
        self._try_out()

    def _try_out(self) -> None:
        """Refuses what cannot work, and fits the defaults to the most bytes that a row takes on the way."""
        last, row_bytes = self.chain.try_out()
        has_padding = self.num_samples is not None or any(key.padded for key in last.spec.declared.values())
        if self.chain.runs_users_code:
            is_checked = self.placement or has_padding or self.chain.read.is_stream or self.chain.read.goals
            tried = self.chain.rehearse() if is_checked else []
            for batch in tried:
                check_scaled_once(batch)
        else:
            tried = (self.placement and is_narrowed(last) and self.chain.rehearse()) or [last]
        if self.placement:
            for batch in tried:
                self.placement.check(batch)
        self.row_bytes, self.bundle_steps = row_bytes, useful_steps(self.chain, row_bytes)
        self.num_threads, self.prefetch = defaults(
            self.asked_threads, self.asked_prefetch, len(self.rows), row_bytes, self.bundle_steps
        )

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """That of its batches, or None if they are NumPy arrays."""
        return self.placement.sharding if self.placement else None

    @property
    def rows(self) -> Sequence[int]:
        """The rows of the global batch that this host reads."""
        return self.chain.shard.rows

    @property
    def dataset(self) -> grain.MapDataset:
        """The batches by training step, for Grain operations that need random access."""
        batches = grain.MapDataset.range(self._steps).map(self.chain.batch_at)
        return BatchDataset(batches, self._placed)

    def map(self, transform: Any) -> grain.IterDataset:
        """A dataset of transformed batches, as for any Grain dataset.

            flipped = loader.map(pipeline.RandomFlip("video"))

        Args:
            transform: A built-in transform joins `transforms`, in a new loader. Any other gets each whole batch, and
                gives a plain Grain dataset.
        """
        if not isinstance(transform, BatchTransform):
            return super().map(transform)
        loader = copy.copy(self)
        loader.chain = self.chain.then(as_batch_transform(transform))
        loader._try_out()
        return loader

    def set_slice(self, part: slice, sequential_slice: bool = False) -> None:
        """Grain calls this to share a dataset among worker processes."""
        if (part.start or 0, part.stop, part.step or 1) != (0, None, 1):
            self.mp_prefetch()

    def mp_prefetch(self, *arguments: Any, **keywords: Any) -> grain.IterDataset:
        raise UsageError(
            "A Loader cannot be cut among worker processes. Raise num_threads or, for transforms that hold the GIL, "
            "use loader.dataset.to_iter_dataset(grain.ReadOptions(1, 2)).mp_prefetch(...)."
        )

    @property
    def _element_spec(self) -> Any:
        """For `grain.experimental.get_element_spec`. Only a real batch shows what users' transforms give."""
        return element_spec(self._batch_from(0))

    def batch_at(self, step: int) -> dict[str, Any]:
        """This host's batch of any training step. It is read in the calling thread.

            batch = loader.batch_at(1_000_000)

        Args:
            step: The training step, from 0.
        """
        return self._batch_from(self._first_sample(step))

    def _batch_from(self, sample: int) -> dict[str, Any]:
        return dict(self._placed(self.chain.batch(sample)))

    def _placed(self, batch: Batch) -> Batch:
        return self.hand_over(self.transfer(batch) if self.transfer else batch)

    @property
    def transfer(self) -> Callable[[Batch], Batch] | None:
        return self.placement.put if self.placement else None

    def hand_over(self, batch: Batch) -> Batch:
        return batch

    def plan(self, step: int) -> Plan:
        """The source, episode and start of every row of a global batch. Nothing is read.

            episodes = loader.plan(7).episode

        Args:
            step: The training step, from 0.
        """
        return self.chain.global_plan(self._first_sample(step))

    def explain(
        self, step: int | None = None, *, samples: Iterable[int] | None = None, resumed: tuple[int, Any] | None = None
    ) -> Explanation:
        """Where every row of a global batch comes from, as records that print as a table. No step is read.

            print(loader.explain(1200))
            print(loader.explain(5200, resumed=(5000, state)))

        Args:
            step: The training step, counted as by `batch_at`.
            samples: In place of a step, any sample numbers.
            resumed: For a run whose batch size has changed: the training step at which it went on with this loader's,
                and the iterator state or the sample that it went on from. `step` then counts as the run did.
        """
        if step is not None and samples is None:
            return explaining.of_step(self.chain, step, resumed, self.restored_at)
        if samples is None or step is not None or resumed is not None:
            raise UsageError("explain takes a training step, perhaps with `resumed`, or else samples=range(...).")
        return explaining.of_samples(self.chain, samples)

    def stats(self, fields: str | Iterable[str], *, samples: int = 100_000, frames: int = 1000) -> Statistics:
        """Statistics of keys as they come out of the transforms, without padding. All hosts get the same.

            stats = pipeline.Loader(source, 50, 32, transforms=[to_deltas]).stats(["action"])

        An image is read only if one of the keys depends on it.

        Args:
            fields: The name of a key of the batch, or several.
            samples: How many of the loader's first samples to measure.
            frames: For an image, how many of them give a frame each. Its statistics are per channel.
        """
        if not (names := arguments.names(fields)):
            raise UsageError("loader.stats needs the name of at least one key, as in loader.stats(['action']).")
        samples, frames = arguments.integer("samples", samples, 1), arguments.integer("frames", frames, 1)
        return measure(self.chain, names, samples, frames)

    @property
    def _steps(self) -> int:
        return self.chain.steps_from(self.chain.shard.start_sample)

    def _first_sample(self, step: int) -> int:
        if not 0 <= arguments.integer("The training step", step) < self._steps:
            raise RangeError(f"There is no training step {step}: they run from 0 to {self._steps - 1:,}.")
        return self.chain.shard.map(step).first

    def __iter__(self) -> LoaderIterator:
        return self.iter_from(0)

    def iter_from(self, step: int) -> LoaderIterator:
        """An iterator that starts at any training step, at no cost. `iter(loader)` starts at 0.

            batches = loader.iter_from(5000)

        Args:
            step: The training step of its first batch.
        """
        return LoaderIterator(LoaderSequence(self, min(self.chain.shard.map(step).first, self.chain.end)))

    def __len__(self) -> int:
        if self.num_samples is None:
            raise TypeError("An endless loader has no length. Set num_epochs, or see loader.epoch_size.")
        return self._steps

    def __bool__(self) -> bool:
        return True
