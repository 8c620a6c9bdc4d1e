"""What flows between transforms, and the base class of those that work on a whole batch."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import grain
import jax
import numpy as np

from pipeline.base import arguments, hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array

MASK = "_mask"


def mask_of(field: str) -> str:
    return f"{MASK}/{field}"


class Batch(dict[str, Any]):
    """A dict of arrays that also knows its rows' sample numbers, from which every random choice is made."""

    def __init__(self, values: Mapping[str, Any], samples: Array, seed: int, per_step: Mapping[str, bool]) -> None:
        super().__init__(values)
        self.samples, self.seed = samples, seed
        self.per_step = dict(per_step)  # lacks the keys that a user's transform has added
        self.blanks: dict[str, Any] = {}  # the zero of each object array, whose dtype says nothing about its items
        self.time_major: frozenset[str] = frozenset()
        self.bytes_read = 0
        self.purposes: tuple[tuple[str, ...], ...] = ()

    def with_values(self, values: Mapping[str, Any]) -> "Batch":
        result = Batch(values, self.samples, self.seed, {k: v for k, v in self.per_step.items() if k in values})
        result.blanks, result.time_major = dict(self.blanks), self.time_major
        result.bytes_read, result.purposes = self.bytes_read, self.purposes
        return result

    def random_keys(self, *purpose: str) -> Array:
        """A uint64 key for each row. Asking again for the same purpose gives new ones."""
        # Keyed by sample number, not by row, so that the host count cannot change a draw.
        key = hashing.make_key(self.seed, "transform", self.purposes.count(purpose), *purpose)
        self.purposes += (purpose,)
        return hashing.draw(key, self.samples)


def leading_axes(batch: Mapping[str, Any], name: str) -> int:
    """How many of a field's axes are known to be rows and steps."""
    return 1 + batch.per_step.get(name, False) if isinstance(batch, Batch) else 0


# JAX would take a subclass of dict for a leaf.
jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ([batch[key] for key in sorted(batch)], tuple(sorted(batch))),
    lambda keys, values: dict(zip(keys, values, strict=True)),  # type: ignore[arg-type, return-value]
)


class BatchTransform(grain.transforms.Map, abc.ABC):
    """Works on all of a host's rows at once.

    A loader tries it on a batch of no rows when it is built, so that bad settings are refused there.
    """

    needs_rows_first = True

    def __init__(self, fields: str | Iterable[str]) -> None:
        self.fields = arguments.names(fields)
        if not self.fields:
            raise UsageError(f"{type(self).__name__} needs at least one field.")

    @abc.abstractmethod
    def apply(self, batch: dict[str, Any]) -> None:
        """Replaces entries of the dict. It must not write to the arrays that it finds there."""

    def map(self, element: Mapping[str, Any]) -> Any:
        for name in self.fields:
            arguments.choice(f"field for {type(self).__name__}", name, element)
        if not isinstance(element, Batch):
            batch = dict(element)
        elif element.time_major and self.needs_rows_first:
            raise UsageError(f"{type(self).__name__} needs the rows on the first axis. Put TimeMajor after it.")
        else:
            batch = element.with_values(element)
        self.apply(batch)
        return batch

    def planned(self, batch: dict[str, Any]) -> Batch:
        if not isinstance(batch, Batch):
            raise UsageError(f"{type(self).__name__} works in a Loader's `transforms`, or after ReadWindows.")
        return batch

    def keys(self, batch: dict[str, Any]) -> Array:
        """One key for each row, shared by all steps and all of this transform's fields."""
        return self.planned(batch).random_keys(type(self).__name__, *sorted(self.fields))

    def frames(self, batch: dict[str, Any], name: str) -> Array:
        """A field that must hold images of one size."""
        value: Array = np.asarray(batch[name])
        leading = leading_axes(batch, name)
        # A user's (steps, height, width) must not pass for one image.
        unclear = leading == 1 and name not in getattr(batch, "per_step", ()) and value.ndim == 4 and value.shape[3] > 4
        if value.dtype == object or value.ndim < leading + 3 or unclear:
            raise UsageError(
                f"{type(self).__name__} needs images of one size (height, width, channels), but {name!r} holds "
                f"{value.dtype} of shape {value.shape[leading:]}. Resize makes images of varying size agree."
            )
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.fields))})"
