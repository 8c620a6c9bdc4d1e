"""Which rows this host's devices hold, and how its batch becomes a part of global arrays."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from pipeline.base.dtypes import exact_cast
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch


class Placement:
    """A NamedSharding's spec applies to (rows, steps, ...). A per-episode field takes only its first entry."""

    def __init__(self, sharding: Sharding, batch_size: int) -> None:
        if not isinstance(sharding, Sharding):
            raise UsageError(f"sharding must be a jax.sharding.Sharding, such as a NamedSharding, not {sharding!r}.")
        self._sharding, self._batch_size = sharding, batch_size
        by_rows = self._fitted(ndim=1, per_step=False, time_major=False)
        _check_divides(by_rows, (batch_size,), f"global_batch_size {batch_size}")
        held = by_rows.addressable_devices_indices_map((batch_size,)).values()
        self.rows = sorted({row for index in held if index for row in range(batch_size)[index[0]]})
        if not self.rows:
            raise UsageError("The sharding has no device of this process. Build its mesh from jax.devices().")
        self._place = {row: place for place, row in enumerate(self.rows)}

    def _fitted(self, ndim: int, per_step: bool, time_major: bool) -> Sharding:
        if not isinstance(self._sharding, NamedSharding):
            return self._sharding
        spec = [*self._sharding.spec, None, None][: ndim if per_step else 1]
        if time_major:
            spec[:2] = spec[1::-1]
        while len(spec) > len(self._sharding.spec) and spec[-1] is None:
            spec.pop()
        return NamedSharding(self._sharding.mesh, PartitionSpec(*spec), memory_kind=self._sharding.memory_kind)

    def _layout(self, batch: Batch, name: str, value: Array) -> tuple[Sharding, tuple[int, ...], int]:
        axis = int(name in batch.time_major)
        shape = (*value.shape[:axis], self._batch_size, *value.shape[axis + 1 :])
        return self._fitted(value.ndim, batch.per_step.get(name, False), bool(axis)), shape, axis

    def check(self, batch: Batch) -> None:
        for name, value in batch.items():
            if isinstance(value, np.ndarray) and value.dtype != object:
                sharding, shape, _ = self._layout(batch, name, value)
                _check_divides(sharding, shape, f"{name!r}, of shape {shape},")

    def put(self, batch: Batch) -> Batch:
        """Transfers to this host's devices only, so no host waits for another."""

        def one(name: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: one(f"{name}/{key}", item) for key, item in value.items()}
            if value.dtype == object:
                return value
            sharding, shape, axis = self._layout(batch, name, value)
            value = _narrowed(name, value)

            def shard(index: Any) -> Any:
                rows = range(self._batch_size)[index[axis]]
                first = self._place[rows[0]]
                return value[(*index[:axis], slice(first, first + len(rows)), *index[axis + 1 :])]

            return jax.make_array_from_callback(shape, sharding, shard)

        return batch.with_values({name: one(name, value) for name, value in batch.items()})


def _check_divides(sharding: Sharding, shape: tuple[int, ...], what: str) -> None:
    try:
        sharding.shard_shape(shape)
    except ValueError as error:
        raise UsageError(f"{what} is not divisible among the devices of {sharding}. Use a multiple: {error}") from error


def _narrowed(name: str, value: Array) -> Array:
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(value.dtype))
    cast = value if dtype == value.dtype else exact_cast(value, dtype, rounds=dtype.kind in "fc")
    if cast is None:
        raise DataError(
            f"{name!r} has {value.dtype} values from {value.min()} to {value.max()}, which JAX would squeeze into "
            f"{dtype}. Leave the field out of `fields`, or turn on jax_enable_x64."
        )
    return cast
