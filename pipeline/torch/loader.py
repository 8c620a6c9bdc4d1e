"""`pipeline.torch.Loader`."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pipeline.base.errors import UsageError
from pipeline.chain.launchers import check_ranks_are_known
from pipeline.loading import hosts, loader, states
from pipeline.loading.iterator import LoaderIterator
from pipeline.loading.sequence import LoaderSequence, State
from pipeline.ops.batch import Batch
from pipeline.sampling.window import Window
from pipeline.sources.mixture import Mixture
from pipeline.sources.source import EpisodeSource
from pipeline.torch import tensors

# The state is one text. torch.distributed.checkpoint loads only the keys that the new loader's state has too, so
# with a key for each setting, one that differs could go unnoticed.
_KEY = "iterator"


class Loader(loader.Loader):
    """A `pipeline.Loader` whose batches are tensors, and which takes its rank from `torch.distributed`.

        for batch in pipeline.torch.Loader(source, 16, 32, device="cuda", fields=["video"]):
            ...

    It stands in for a `DataLoader` and its sampler. Each loop starts at training step 0 or, after `load_state_dict`, at
    the loaded position, until one has run to the end.

    Args:
        source: An `EpisodeSource` or a `Mixture`.
        window: The number of steps in a row, or a `Window`.
        global_batch_size: The rows of all ranks together.
        device: Where a thread moves batches ahead of time, for a GPU through pinned memory. By default they stay on
            the CPU, and are not copied.
        options: Any other argument of `pipeline.Loader`, except `sharding`.
    """

    def __init__(
        self,
        source: EpisodeSource | Mixture,
        window: int | Window,
        global_batch_size: int,
        *,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        if options.get("sharding") is not None:
            raise UsageError("`sharding` makes JAX arrays. Use `device`, and shard_index and shard_count for the rows.")
        self.device = tensors.checked_device(device)
        self._place: tuple[int, int] | None = None
        if options.get("shard_index") is None and options.get("shard_count") is None:
            check_ranks_are_known("PyTorch", lambda: bool(_place_in_group()), "torch.distributed.init_process_group()")
            # Always given, since JAX would take the GPUs' memory if it were asked for its own.
            options["shard_index"], options["shard_count"] = self._place = _place_in_group() or (0, 1)
        super().__init__(source, window, global_batch_size, **options)
        if self._place and self._place[1] > 1:
            order = (options.get(name) for name in ("seed", "sampling", "shuffle", "num_epochs"))
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store can outlive the ranks
            hosts.check_against_first(_first_in_group, self.chain.sources, restarts, global_batch_size, *order)
        self._loop_start = self._position = self.chain.shard.start_sample
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, str]:
        """The position after the batch that was handed over last. It is the same on every rank.

            torch.save({"model": model.state_dict(), "data": loader.state_dict()}, path)

        `torch.distributed.checkpoint` calls it when it is given the loader.
        """
        return {_KEY: json.dumps(states.make(self._position, self.chain.order_settings))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved position, on any number of ranks. So does a loop that has already begun.

            loader.load_state_dict(torch.load(path)["data"])

        Args:
            state: What `state_dict` gave, or the `get_state` of any loader's iterator.
        """
        saved = state.get(_KEY, state) if isinstance(state, Mapping) else state
        sample = states.sample_of(saved, self.chain.order_settings, self.chain.sources)
        self._loop_start = self._position = self.restored_at = sample
        self._loaded = states.make(sample, self.chain.order_settings)

    def __iter__(self) -> LoaderIterator:
        return TensorIterator(self, self._loop_start)

    def iter_from(self, step: int) -> LoaderIterator:
        return TensorIterator(self, super().iter_from(step).sample)

    @property
    def transfer(self) -> Callable[[Batch], Batch] | None:
        # On the CPU it costs less to make the tensors in `hand_over` than to pass the batch through another thread.
        return functools.partial(tensors.on_device, self.device) if self.device else None

    def hand_over(self, batch: Batch) -> Batch:
        self._check_place()
        return tensors.handed_over(self.device, batch) if self.device else tensors.on_cpu(batch)

    def _check_place(self) -> None:
        """Ranks that `torch.multiprocessing` starts give no sign of themselves until they have joined their group."""
        if self._place and (now := _place_in_group()) and now != self._place:
            raise UsageError(
                f"This process is rank {now[0]} of {now[1]}, but the loader was built as rank {self._place[0]} of "
                f"{self._place[1]}. Build it after init_process_group, or pass shard_index and shard_count."
            )


class TensorIterator(LoaderIterator):
    """It tells its loader where it is. A loader that held its iterator would keep the threads alive after a `break`."""

    def __init__(self, loader: Loader, sample: int) -> None:
        super().__init__(LoaderSequence(loader, sample))
        self._loader, self._loaded, loader._position = loader, loader._loaded, sample

    def __next__(self) -> Any:
        loader = self._loader
        if loader._loaded and loader._loaded is not self._loaded:
            self.set_state(loader._loaded)
        try:
            return super().__next__()
        except StopIteration:
            loader._loop_start = loader.chain.shard.start_sample
            raise
        finally:
            loader._position = self.sample

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._loaded, self._loader._position = self._loader._loaded, self.sample


def _place_in_group() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _first_in_group(key: str, value: str) -> bytes:
    """Through the group's store, since a collective would hang if only one rank built the loader."""
    return torch.distributed.distributed_c10d._get_default_store().compare_set(key, "", value)
