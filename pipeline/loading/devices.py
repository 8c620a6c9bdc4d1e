"""Which rows this host's devices hold, and how its batch becomes a part of global arrays."""

import io
import pickle
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental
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
        self.sharding, self._batch_size = sharding, batch_size
        by_rows = self._fitted(ndim=1, per_step=False, time_major=False)
        _check_divides(by_rows, (batch_size,), f"global_batch_size {batch_size}")
        held = by_rows.addressable_devices_indices_map((batch_size,)).values()
        self.rows = sorted({row for index in held if index for row in range(batch_size)[index[0]]})
        if not self.rows:
            raise UsageError("The sharding has no device of this process. Build its mesh from jax.devices().")
        self._place = {row: place for place, row in enumerate(self.rows)}

    def _fitted(self, ndim: int, per_step: bool, time_major: bool) -> Sharding:
        if not isinstance(self.sharding, NamedSharding):
            return self.sharding
        spec = [*self.sharding.spec, None, None][: ndim if per_step else 1]
        if time_major:
            spec[:2] = spec[1::-1]
        while len(spec) > len(self.sharding.spec) and spec[-1] is None:
            spec.pop()
        return NamedSharding(self.sharding.mesh, PartitionSpec(*spec), memory_kind=self.sharding.memory_kind)

    def _layout(self, batch: Batch, name: str, value: Array) -> tuple[Sharding, tuple[int, ...], int]:
        spec = batch.spec.of(name)
        axis = int(spec.time_major)
        shape = (*value.shape[:axis], self._batch_size, *value.shape[axis + 1 :])
        per_step = bool(spec.per_step) or spec.time_major  # of a user's key, only TimeMajor may have been told
        return self._fitted(value.ndim, per_step, spec.time_major), shape, axis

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

        with jax.transfer_guard_host_to_device("allow"):  # these are the transfers that `sharding` asks for
            return batch.with_values({name: one(name, value) for name, value in batch.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _DevicePickler(file).dump(self.sharding)
        return _rebuilt, (file.getvalue(), self._batch_size, self.rows)


class _DevicePickler(pickle.Pickler):
    """JAX's devices cannot be pickled, so they go by their ids."""

    def reducer_override(self, value: Any) -> Any:
        return (_device, (value.client.platform, value.id)) if isinstance(value, jax.Device) else NotImplemented


def _device(platform: str, number: int) -> Any:
    for device in jax.devices(platform):
        if device.id == number:
            return device
    raise UsageError(f"The loader's sharding has {platform} device {number}, which this process lacks. Build it here.")


def _rebuilt(sharding: bytes, batch_size: int, rows: list[int]) -> Placement:
    placement = Placement(pickle.loads(sharding), batch_size)
    if placement.rows != rows:
        raise UsageError("The loader was pickled on a host whose devices hold other rows. Build it on each host.")
    return placement


def x64_is_on() -> bool:
    """In this thread: `jax.enable_x64()` holds for no other."""
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined]


def x64(on: bool) -> AbstractContextManager[Any]:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # its place before JAX 0.8
    setting: AbstractContextManager[Any] = home.enable_x64(on)
    return setting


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
