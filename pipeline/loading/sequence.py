"""The batches that an iterator has before it, from where it was made or restored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pipeline.base.lazy import cached_property
from pipeline.chain.steps import Chain
from pipeline.loading import states
from pipeline.loading.devices import Placement
from pipeline.ops.batch import Batch

State = Mapping[str, Any] | str | bytes


class Prefetching(NamedTuple):
    threads: int
    depth: int  # batches
    bundle_steps: int  # how many batches are worth reading as one
    spare_bytes: int | None = None  # the most memory to keep for reuse, if the batches have many sizes


class Iterated(Protocol):
    """What an iterator needs of a loader."""

    chain: Chain
    placement: Placement | None
    num_threads: int
    prefetch: int
    bundle_steps: int
    restored_at: int | None

    @property
    def transfer(self) -> Callable[[Batch], Batch] | None:
        """What moves a batch to its devices. A thread calls it a little ahead."""

    def hand_over(self, batch: Batch) -> Batch:
        """A batch's last step, in the thread that asked for it."""


class BatchSequence(Protocol):
    """Its batches are numbered from 0. It never changes, so threads may share it."""

    @property
    def loaders(self) -> Sequence[Iterated]: ...

    @property
    def prefetching(self) -> Prefetching: ...

    @property
    def count(self) -> int: ...

    def at(self, number: int) -> tuple[Iterated, int]:
        """A batch's loader, and its first sample there. Past the last batch, that is the loader's end."""

    def state(self, number: int) -> dict[str, Any]:
        """The position before a batch."""

    def restored(self, state: State) -> "BatchSequence":
        """The batches from a saved position on."""


@dataclass(frozen=True)
class LoaderSequence:
    """One loader's batches from the sample `first` on."""

    loader: Iterated
    first: int

    @property
    def loaders(self) -> Sequence[Iterated]:
        return (self.loader,)

    @property
    def prefetching(self) -> Prefetching:
        return Prefetching(self.loader.num_threads, self.loader.prefetch, self.loader.bundle_steps)

    @cached_property
    def count(self) -> int:
        return self.loader.chain.steps_from(self.first)

    def at(self, number: int) -> tuple[Iterated, int]:
        chain = self.loader.chain
        return self.loader, min(self.first + number * chain.batch_size, max(chain.end, self.first))

    def state(self, number: int) -> dict[str, Any]:
        return states.make(self.at(number)[1], self.loader.chain.order_settings)

    def restored(self, state: State) -> "LoaderSequence":
        chain = self.loader.chain
        self.loader.restored_at = first = states.sample_of(state, chain.order_settings, chain.sources)
        return LoaderSequence(self.loader, first)
