"""A loader's batches as a `grain.MapDataset`."""

from collections.abc import Callable
from typing import Any

import grain
import jax
import numpy as np

from pipeline.ops.batch import Batch
from pipeline.ops.blame import noting_row
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.wrapping import as_batch_transform


class BatchDataset(grain.MapDataset):
    """Gives plain dicts, which JAX's trees need. Inside they are `Batch`es, so `map` takes built-in transforms."""

    def __init__(self, batches: grain.MapDataset, to_device: Callable[[Batch], Batch] | None) -> None:
        self._on_host, self._to_device = batches, to_device
        super().__init__(batches.map(to_device) if to_device else batches)

    def __len__(self) -> int:
        return len(self._parent)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return BatchDataset(self._on_host[index], self._to_device)
        return _plain(self._parent[index])

    def map(self, transform: Any) -> grain.MapDataset:
        if isinstance(transform, BatchTransform):
            return BatchDataset(self._on_host.map(_NotingRow(as_batch_transform(transform))), self._to_device)
        return BatchDataset(self._parent.map(_NotingRow(_OnPlainDict(transform))), None)

    def shuffle(self, *arguments: Any, **keywords: Any) -> grain.MapDataset:
        return BatchDataset(self._on_host.shuffle(*arguments, **keywords), self._to_device)

    def repeat(self, *arguments: Any, **keywords: Any) -> grain.MapDataset:
        return BatchDataset(self._on_host.repeat(*arguments, **keywords), self._to_device)

    @property
    def _element_spec(self) -> Any:
        return element_spec(self[0])


class _NotingRow(grain.transforms.Map):
    def __init__(self, transform: grain.transforms.Map) -> None:
        self._transform = transform

    def map(self, element: Any) -> Any:
        with noting_row(element, self._transform.map):
            return self._transform.map(element)


class _OnPlainDict(grain.transforms.Map):
    """Runs any of Grain's maps. If its result is still a dict of the same rows, that is a `Batch` again."""

    def __init__(self, transform: Any) -> None:
        self._function = transform.map if isinstance(transform, grain.transforms.Map) else transform

    def map(self, element: Any) -> Any:
        result = self._function(_plain(element))
        if not isinstance(element, Batch) or type(result) is not dict:
            return result
        alike = [name for name in result if name in element and _leading(result[name]) == _leading(element[name])]
        has_rows = any(_leading(value)[1:2] == (len(element.samples),) for value in result.values())
        return element.with_values(result, element.spec.only(alike)) if alike or has_rows else result


def element_spec(batch: Any) -> Any:
    return jax.tree.map(lambda value: grain.experimental.ShapeDtypeStruct(np.shape(value), _dtype(value)), batch)


def _dtype(value: Any) -> Any:
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _leading(value: Any) -> tuple[int, ...]:
    """The rank, the rows and the steps."""
    shape = tuple(getattr(value, "shape", ()))
    return len(shape), *shape[:2]


def _plain(element: Any) -> Any:
    return dict(element) if isinstance(element, Batch) else element
