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
from pipeline.ops.blame import noting_row
from pipeline.ops.spec import mask_of
from pipeline.ops.user.origins import leaves

_NEGLIGIBLE = 1e-3  # a rounding error that never matters
_SAFE = 2.0**14  # up to here, all of float32's are negligible
_SPOILT = 0.02  # the share of a change from step to step at which an error spoils it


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
        return self._fitted(value.ndim, _has_steps(batch, name, value), spec.time_major), shape, axis

    def check(self, batch: Batch) -> None:
        with noting_row(batch, self._check):
            self._check(batch)

    def _check(self, batch: Batch) -> None:
        for name, value in leaves(batch):
            if isinstance(value, np.ndarray) and value.dtype != object:
                _narrowed(batch, name, value)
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
            value = _narrowed(batch, name, value)

            def shard(index: Any) -> Any:
                rows = range(self._batch_size)[index[axis]]
                first = self._place[rows[0]]
                return value[(*index[:axis], slice(first, first + len(rows)), *index[axis + 1 :])]

            return jax.make_array_from_callback(shape, sharding, shard)

        # These are the transfers that `sharding` asks for.
        with jax.transfer_guard_host_to_device("allow"), noting_row(batch, self._check):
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


def _has_steps(batch: Batch, name: str, value: Array) -> bool:
    """A user's transform does not say so of a key that it makes. A mistake here would change no value."""
    spec = batch.spec.of(name)
    if spec.per_step is not None or spec.time_major:
        return bool(spec.per_step) or spec.time_major
    if mask_of(name) in batch:
        return np.ndim(batch[mask_of(name)]) > 1
    if name.startswith(mask_of("")):
        return value.ndim > 1
    steps, step = value.shape[1:2], value.shape[2:]
    return any(steps == given[:1] or (step and step == given[1:]) for given in batch.spec.step_shapes)


def is_narrowed(batch: Batch) -> bool:
    """Whether JAX would take bits off any of its values."""
    return any(value.dtype != object and value.dtype != _on_device(value.dtype) for value in batch.values())


def _on_device(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _narrowed(batch: Batch, name: str, value: Array) -> Array:
    if (dtype := _on_device(value.dtype)) == value.dtype:
        return value
    cast = exact_cast(value, dtype, rounds=dtype.kind in "fc")
    if cast is None:
        raise DataError(
            f"{name!r} has {value.dtype} values from {value.min()} to {value.max()}, which JAX would squeeze into "
            f"{dtype}. Make them smaller in a transform, leave the field out of `fields`, or turn on jax_enable_x64."
        )
    if dtype.kind in "fc" and (abs(cast) > _SAFE).any() and _runs_together(batch, name, value, cast):
        raise DataError(
            f"{name!r} has {value.dtype} values of about {np.nanmax(abs(value)):g}, which JAX's {dtype} cannot tell "
            "apart. Make them relative in a transform, leave the field out of `fields`, or turn on jax_enable_x64. If "
            f"rounding does no harm, add Cast({name!r}, {dtype.name!r})."
        )
    return cast


def _runs_together(batch: Batch, name: str, value: Array, cast: Array) -> bool:
    """Whether, in some dimension, rounding spoils most changes from step to step, or if there are none, whole units."""
    with np.errstate(invalid="ignore"):
        error = np.nan_to_num(cast - value)
        if batch.spec.of(name).time_major:
            value, error = value.swapaxes(0, 1), error.swapaxes(0, 1)
        elif not _has_steps(batch, name, value) or value.ndim < 2:
            value, error = value[:, None], error[:, None]
        change, spoilt = abs(np.diff(value, axis=1)), abs(np.diff(error, axis=1))
    changes = (change > 0).sum(axis=(0, 1))
    largest = abs(error).max(axis=(0, 1))
    is_spoilt = 2 * (spoilt > change * _SPOILT).sum(axis=(0, 1)) >= changes
    return bool(np.where(changes, is_spoilt & (largest > _NEGLIGIBLE), largest > 0.5).any())
