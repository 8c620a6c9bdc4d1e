"""Runs transforms on batches whose images were not read, and notices when a result would depend on one."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from pipeline.ops.batch import Batch
from pipeline.ops.caching import CacheFrames
from pipeline.ops.spec import KeySpec
from pipeline.ops.structure import Rename
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.origins import is_array
from pipeline.ops.user.per_sample import PerSample
from pipeline.ops.user.wrapping import as_batch_transform


class FieldNeeded(BaseException):
    """The field must be read after all. This is no `Exception`, which a user's transform might swallow."""

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """One row's value of a field that was not read, or anything computed from it.

    Whatever NumPy computes from it is the stand-in again. Whatever needs an actual number raises `FieldNeeded`.
    """

    def __init__(self, field: str) -> None:
        self._field = field

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that a transform which asks `isinstance` goes the way that it would go with the image."""
        return np.ndarray

    def refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise FieldNeeded(self._field)

    __array__ = __bool__ = __float__ = __index__ = __int__ = __iter__ = __len__ = refuse

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):  # a library that is looking for a way to convert it
            raise AttributeError(name)
        return self

    def __getitem__(self, index: Any) -> "StandIn":
        return self

    def __call__(self, *arguments: Any, out: Any = None, **keywords: Any) -> "StandIn":
        if any(map(is_array, out if isinstance(out, tuple) else [out])):
            self.refuse()
        return self

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **keywords: Any) -> "StandIn":
        return self.refuse() if method == "at" else self(**keywords)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> "StandIn":
        # Like np.copyto, it might write to an array that it is given.
        return self.refuse() if any(map(is_array, arguments)) else self(**keywords)


def stand_in_of(batch: Batch, key: str) -> StandIn | None:
    blank = batch.spec.of(key).blank
    return blank if isinstance(blank, StandIn) else None


class PutStandIns(BatchTransform):
    """`keys` has the field that each key would have been read from."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self.fields, self._keys = (), keys

    def apply(self, batch: dict[str, Any]) -> None:
        batch = self.planned(batch)
        for key in self._keys.keys() & batch.keys():
            stand_in = StandIn(self._keys[key])
            batch[key] = np.empty(len(batch.samples), object)
            batch[key].fill(stand_in)
            batch.spec = batch.spec.plus({key: KeySpec(per_step=False, blank=stand_in)})


class _Require(BatchTransform):
    """Lets no stand-in for these fields pass."""

    needs_rows_first = False

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields, self._required = (), fields

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self._required:
            if (stand_in := stand_in_of(self.planned(batch), name)) is not None:
                stand_in.refuse()


class _UnlessUnread(_Require):
    """Skips a built-in transform if all its fields are stand-ins. It changes no others."""

    def __init__(self, transform: BatchTransform) -> None:
        super().__init__(transform.fields)
        self._transform = transform

    def map(self, element: Any) -> Any:
        if self._required and all(stand_in_of(element, name) is not None for name in self._required):
            return element
        return self._transform.map(super().map(element))


def around_stand_ins(transforms: Sequence[BatchTransform]) -> list[BatchTransform]:
    """The same transforms, for batches that may hold stand-ins."""
    result: list[BatchTransform] = []
    for transform in transforms:
        # A user's transform gets a new wrapper, since the old one remembers what its batches look like.
        if isinstance(transform, PerSample):
            result.append(PerSample(transform.transform))
        elif isinstance(transform, UserTransform):
            result += [_Require(getattr(transform.transform, "fields", ())), as_batch_transform(transform.transform)]
        elif not isinstance(transform, CacheFrames):
            result.append(transform if isinstance(transform, Rename) else _UnlessUnread(transform))
    return result
