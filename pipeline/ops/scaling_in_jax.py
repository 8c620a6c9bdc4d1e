"""Applies a `Scaling` to JAX arrays, which have 32 bits unless `jax_enable_x64` is on: rightly, or not at all."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pipeline.base.errors import UsageError
from pipeline.ops.scaling import Scaling

_LOW_BITS = 0xFFF  # the rest of a 32-bit integer then fits a float32
_TOLERANCE = 1e-3  # of the scale


def forward(name: str, scaling: Scaling, x: jax.Array) -> jax.Array:
    _check_nothing_was_lost(name, scaling, x.dtype)
    work = np.float64 if x.dtype.itemsize == 8 else np.float32
    coarse, fine, scale, shift, low, high = scaling.terms(work)
    if x.dtype.kind in "iu" and x.dtype.itemsize == 4:
        rest = x & x.dtype.type(_LOW_BITS)
        centred = _apart((x - rest).astype(work) - coarse) + (rest.astype(work) - fine)
    elif fine.any():
        centred = _apart(x.astype(work) - coarse) - fine
    else:
        centred = x.astype(work) - coarse
    y = centred / scale + shift
    return jnp.clip(y, low, high) if np.isfinite(low).any() else y


def backward(name: str, scaling: Scaling, y: jax.Array) -> jax.Array:
    stored: Any = jax.dtypes.canonicalize_dtype(scaling.stored or np.float32)
    _check_nothing_was_lost(name, scaling, stored)
    work = np.float64 if stored.itemsize == 8 else np.float32
    coarse, fine, scale, shift, _, _ = scaling.terms(work)
    offset = (y.astype(work) - shift) * scale
    if stored.kind in "iu":
        return _nearest_integers(offset, scaling, stored)
    x = (_apart(offset + fine) if fine.any() else offset) + coarse
    return x > 0.5 if stored.kind == "b" else x.astype(stored)


def _nearest_integers(offset: jax.Array, scaling: Scaling, dtype: np.dtype[Any]) -> jax.Array:
    """`centre + offset`, rounded and clipped. The sum is of integers, since a float32 would round a large centre."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    base = scaling.centre.round().clip(least, np.nextafter(float(most), 0)).astype(dtype)
    away = jnp.round(offset + (scaling.centre - base).astype(offset.dtype))
    unsigned = np.dtype(f"u{dtype.itemsize}")
    start, ends = base.astype(unsigned), np.array([least, most], dtype).astype(unsigned)
    distance = jnp.minimum(abs(away), float(np.iinfo(unsigned).max)).astype(unsigned)
    with np.errstate(over="ignore"):
        down, up = jnp.minimum(distance, start - ends[0]), jnp.minimum(distance, ends[1] - start)
    return jnp.where(away < 0, start - down, start + up).astype(dtype)


@jax.custom_jvp
def _apart(value: jax.Array) -> jax.Array:
    """Keeps XLA from adding the two parts of the centre together first."""
    kept: jax.Array = jax.lax.optimization_barrier(value)
    return kept


_apart.defjvps(lambda tangent, result, value: tangent)  # the barrier has no derivative in older versions of JAX


def _check_nothing_was_lost(name: str, scaling: Scaling, dtype: np.dtype[Any]) -> None:
    """JAX narrows 64-bit values without a word, before `Normalize` sees them. Their statistics still show it."""
    if dtype.itemsize != 4 or (scaling.stored is not None and scaling.stored.itemsize <= 4):
        return
    if dtype.kind in "iu":
        is_lost = scaling.reach > np.iinfo(dtype).max
    else:
        is_lost = bool((abs(scaling.centre) * np.finfo(np.float32).epsneg > _TOLERANCE * scaling.scale).any())
    if is_lost:
        raise UsageError(
            f"{name!r} has values of about {scaling.reach:g}, which JAX's {dtype} cannot tell apart. Normalize it on "
            "the host, in the loader's `transforms`, or turn on jax_enable_x64."
        )
