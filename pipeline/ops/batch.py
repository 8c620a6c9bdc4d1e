"""What flows between transforms."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

from pipeline.base import hashing
from pipeline.base.types import Array
from pipeline.ops.spec import BatchSpec, KeySpec, mask_of
from pipeline.store.read.cost import Cost


class Batch(dict[str, Any]):
    """A dict of arrays that also knows its rows' sample numbers, from which every random choice is made.

        batch = pipeline.Batch({"video": clips}, samples=np.arange(len(clips)), seed=0, per_step={"video": True})
        flipped = pipeline.RandomFlip("video").map(batch)

    Args:
        values: The arrays by key, with the rows first.
        samples: Each row's sample number.
        seed: The loader's seed.
        per_step: Whether each key has a time axis, or a whole `BatchSpec`.
    """

    cost = Cost()
    purposes: tuple[tuple[str, ...], ...] = ()
    sources: Array | None = None  # in a mixture, each row's
    runs: Array | None = None  # in a stream, (rows, steps): a number that changes only where `_is_first` is true
    name_samples: Callable[[Array], str] | None = None  # words where some of its samples come from, for messages

    def __init__(
        self, values: Mapping[str, Any], samples: Array, seed: int, per_step: Mapping[str, bool] | BatchSpec
    ) -> None:
        super().__init__(values)
        self.samples, self.seed = samples, seed
        if isinstance(per_step, BatchSpec):
            self.spec = per_step
        else:
            self.spec = BatchSpec({name: KeySpec(has_steps) for name, has_steps in per_step.items()})

    def __getstate__(self) -> dict[str, Any]:
        # It would take the whole source along to another process.
        return {**vars(self), "name_samples": None}

    @property
    def per_step(self) -> MutableMapping[str, bool]:
        """Whether each key has a time axis, where that is known. A transform that adds a key may enter it here."""
        return _TimeAxes(self)

    def with_values(self, values: Mapping[str, Any], spec: BatchSpec | None = None) -> "Batch":
        result = Batch(values, self.samples, self.seed, self.spec.only(values) if spec is None else spec)
        result.cost, result.purposes = self.cost, self.purposes
        result.sources, result.runs, result.name_samples = self.sources, self.runs, self.name_samples
        return result

    def of_rows(self, rows: slice | Array) -> "Batch":
        """A value without an axis of rows, which only a user's transform can have made, stays whole."""
        count = len(self.samples)
        values = {name: _some(value, rows, count, self.spec.of(name).time_major) for name, value in self.items()}
        result = self.with_values(values, self.spec)
        result.samples, result.sources, result.runs = (
            _some(value, rows, count) for value in (self.samples, self.sources, self.runs)
        )
        return result

    def by_row(self, by_source: Sequence[Any]) -> Array:
        """Takes a value for each of a mixture's sources, or one for all rows."""
        return np.array(by_source)[self.sources] if len(by_source) > 1 else np.full(len(self.samples), by_source[0])

    def rows_first(self, name: str) -> Array:
        value = np.asarray(self[name])
        return value.swapaxes(0, 1) if self.spec.of(name).time_major else value

    def declare(self, name: str, **changes: Any) -> None:
        """Changes what the spec says of a key."""
        self.spec = self.spec.plus({name: self.spec.of(name)._replace(**changes)})

    def mask_key(self, name: str) -> str | None:
        """The key that says where `name` has real data, if the batch has one."""
        return next((key for key in (mask_of(name), self.spec.of(name).mask) if key in self), None)

    def random_keys(self, *purpose: str) -> Array:
        """A uint64 key for each row. Asking again for the same purpose gives new ones."""
        # Keyed by sample number, not by row, so that the host count cannot change a draw.
        return hashing.draw(self.next_key(*purpose), self.samples)

    def next_key(self, *purpose: str) -> np.uint64:
        """The one from which all rows' keys are drawn."""
        key = hashing.make_key(self.seed, "transform", self.purposes.count(purpose), *purpose)
        self.purposes += (purpose,)
        return key


def _some(value: Any, rows: slice | Array, count: int, axis: int = 0) -> Any:
    if isinstance(value, dict):
        return {name: _some(item, rows, count) for name, item in value.items()}
    has_rows = getattr(value, "shape", ())[axis : axis + 1] == (count,)
    return value if not has_rows else value[:, rows] if axis else value[rows]


class _TimeAxes(MutableMapping[str, bool]):
    """That part of a batch's spec, as a dict."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def _known(self) -> dict[str, bool]:
        return {name: key.per_step for name, key in self._batch.spec.declared.items() if key.per_step is not None}

    def __getitem__(self, name: str) -> bool:
        return self._known()[name]

    def __setitem__(self, name: str, per_step: bool) -> None:
        self._batch.declare(name, per_step=per_step)

    def __delitem__(self, name: str) -> None:
        self._batch.declare(name, per_step=None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._known())

    def __len__(self) -> int:
        return len(self._known())


def spec_of(batch: Mapping[str, Any], name: str) -> KeySpec:
    """Some transforms also take a plain dict, of which nothing is known."""
    return batch.spec.of(name) if isinstance(batch, Batch) else KeySpec()


def leading_axes(batch: Mapping[str, Any], name: str) -> int:
    """How many of a field's axes are known to be rows and steps."""
    return 1 + bool(batch.spec.of(name).per_step) if isinstance(batch, Batch) else 0


# JAX would take a subclass of dict for a leaf.
jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([batch[key] for key in sorted(batch)], tuple(sorted(batch))),
    lambda keys, values: dict(zip(keys, values, strict=True)),  # type: ignore[arg-type, return-value]
)
