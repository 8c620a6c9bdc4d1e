"""`Normalize`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from pipeline.base import arguments, buffers
from pipeline.base.dtypes import as_dtype, is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import BatchTransform, leading_axes
from pipeline.statistics.results import FieldStats

_NEEDS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "percentile": ("p01", "p99")}


@dataclass(frozen=True, eq=False)
class _Scaling:
    """y = clip((x - centre) / scale + shift, low, high), with an entry per dimension in each."""

    centre: Array
    scale: Array
    shift: Array
    low: Array
    high: Array
    stored: np.dtype[Any] | None


class Normalize(BatchTransform):
    """Scales fields to floats. It works on NumPy arrays, and on JAX arrays inside `jit`.

    Without `stats`, fields are uint8 pixels. They go to `range`, (0, 1) by default, or are standardized by a `mean`
    and `std` given for pixels in [0, 1]. With `stats`, `method` is "mean_std", or "min_max" or "percentile", which map
    those two values to `range`, (-1, 1) by default. `clip` is True to clip to the range, or a bound on the magnitude.
    The dimensions in `skip`, along the last axis, pass unchanged.
    """

    needs_rows_first = False

    def __init__(
        self,
        fields: str | Iterable[str] = "video",
        stats: Mapping[str, Any] | FieldStats | None = None,
        method: str | None = None,
        *,
        range: tuple[float, float] | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        clip: bool | float = False,
        skip: Sequence[int] = (),
        dtype: DTypeLike = "float32",
    ) -> None:
        super().__init__(fields)
        self.dtype, self._pixels = as_dtype(dtype), stats is None
        arguments.choice("output dtype", self.dtype.name, ("float32", "float16", "bfloat16"))
        if method is not None:
            arguments.choice("method", method, _NEEDS)
        if stats is None:
            pixels, method = _pixel_stats(method, mean, std)
            stats = dict.fromkeys(self.fields, pixels)
        elif mean is not None or std is not None:
            raise UsageError("Normalize takes `stats`, or `mean` and `std`, but not both.")
        method = method or "mean_std"
        if method == "mean_std" and (range is not None or clip is True):
            raise UsageError("Scaling by mean and std has no range. Leave `range` out, and give `clip` a number.")
        ends = arguments.interval("range", range if range is not None else (0, 1) if self._pixels else (-1, 1))
        bound = np.inf if isinstance(clip, bool) else arguments.positive("clip", clip)
        limits = ends if clip is True else (-bound, bound)
        self._scalings = {name: _scaling(name, stats, method, ends, limits, skip) for name in self.fields}

    def apply(self, batch: dict[str, Any]) -> None:
        for name in self.fields:
            batch[name] = self._forward(name, batch[name], leading_axes(batch, name))

    def __call__(self, values: Any) -> Any:
        """Normalizes a dict's fields, or one field's array."""
        return self.map(values) if isinstance(values, Mapping) else self._forward(self._only_field(), values, 0)

    def inverse(self, values: Any) -> Any:
        """Undoes the scaling, for a dict's fields or one field's array. Integers are rounded and clipped."""
        if not isinstance(values, Mapping):
            return self._backward(self._only_field(), values)
        arguments.names(self.fields, values)
        return {**values, **{name: self._backward(name, values[name]) for name in self.fields}}

    def _only_field(self) -> str:
        if len(self.fields) > 1:
            raise UsageError(f"{self!r} has several fields, so it needs a dict, not a bare array.")
        return self.fields[0]

    def _checked(self, name: str, x: Any, leading: int) -> tuple[Any, Any, _Scaling]:
        xp, scaling = jnp if isinstance(x, jax.Array) else np, self._scalings[name]
        x, shape = xp.asarray(x), scaling.centre.shape
        if x.dtype.kind not in "biu" and not is_float(x.dtype):
            raise UsageError(f"Normalize needs real numbers of one shape, but {name!r} holds {x.dtype}.")
        if shape and x.shape[leading:][-len(shape) :] != shape:
            raise UsageError(
                f"The statistics of {name!r} have the shape {shape}, but its values have {x.shape[leading:]}. Use the "
                "statistics of this field, and normalize before changing its shape."
            )
        return xp, x, scaling

    def _forward(self, name: str, x: Any, leading: int) -> Any:
        xp, x, scaling = self._checked(name, x, leading)
        if self._pixels and x.dtype != np.uint8:
            raise UsageError(f"Without `stats`, Normalize scales uint8 pixels, but {name!r} is {x.dtype}. Pass stats=.")
        work = np.float32 if xp is jnp or x.dtype.itemsize <= 2 else np.float64
        # The centre in two parts, so that float32 copes with a mean that dwarfs the spread.
        coarse = scaling.centre.astype(work)
        fine = (scaling.centre - coarse).astype(work)
        if xp is np and not scaling.centre.any():
            y = np.divide(x, scaling.scale.astype(work), out=buffers.empty(x.shape, work), dtype=work)
        else:
            y = x.astype(work) - coarse
            y -= fine
            y /= scaling.scale.astype(work)
        if scaling.shift.any():
            y += scaling.shift.astype(work)
        if np.isfinite(scaling.low).any():
            y = xp.clip(y, scaling.low.astype(work), scaling.high.astype(work))
        if self.dtype == np.float16 and not self._pixels:  # an outlier must not become infinite
            y = xp.clip(y, -65504, 65504)
        return y.astype(self.dtype) if y.dtype != self.dtype else y

    def _backward(self, name: str, y: Any) -> Any:
        xp, y, scaling = self._checked(name, y, 0)
        work = np.float32 if xp is jnp else np.float64
        x = (y.astype(work) - scaling.shift.astype(work)) * scaling.scale.astype(work) + scaling.centre.astype(work)
        stored: Any = np.dtype(np.float32) if scaling.stored is None else scaling.stored
        stored = jax.dtypes.canonicalize_dtype(stored) if xp is jnp else stored
        if stored.kind in "iu":
            x = xp.clip(xp.round(x), work(np.iinfo(stored).min), work(np.iinfo(stored).max))
        return x > 0.5 if stored.kind == "b" else x.astype(stored)


def _pixel_stats(method: str | None, mean: ArrayLike | None, std: ArrayLike | None) -> tuple[dict[str, Any], str]:
    if mean is None and std is None:
        if method is not None:
            raise UsageError(f"method={method!r} needs statistics. Pass stats=source.stats(...).")
        return {"min": 0, "max": 255, "dtype": "uint8"}, "min_max"
    given = [np.asarray(np.nan if value is None else value, np.float64) for value in (mean, std)]
    if method not in (None, "mean_std") or not all(((value >= 0) & (value <= 1)).all() for value in given):
        raise UsageError(
            f"`mean` and `std` go together and are for pixels in [0, 1], but are {mean!r} and {std!r}. For values in "
            "stored units, pass stats={'mean': ..., 'std': ...}."
        )
    return {"mean": given[0] * 255, "std": given[1] * 255, "dtype": "uint8"}, "mean_std"


def _scaling(
    name: str, stats: Any, method: str, ends: tuple[float, float], limits: tuple[float, float], skip: Sequence[int]
) -> _Scaling:
    if isinstance(stats, Mapping) and any(isinstance(value, Mapping | FieldStats) for value in stats.values()):
        arguments.choice("field in stats", name, stats)
        stats = stats[name]
    stats = vars(stats) if isinstance(stats, FieldStats) else stats
    if not isinstance(stats, Mapping) or not set(_NEEDS[method]) <= stats.keys():
        raise UsageError(f"method={method!r} needs {_NEEDS[method]} of {name!r}. Pass stats=source.stats(...).")
    first, second = np.broadcast_arrays(*(np.asarray(stats[key], np.float64) for key in _NEEDS[method]))
    # A dimension without spread is only moved, to 0 or to the middle of the range, so it stays finite and invertible.
    if method == "mean_std":
        spread, scale, shift = second, second, np.zeros_like(first)
    else:
        spread = second - first
        scale, shift = spread / (ends[1] - ends[0]), np.where(spread == 0, sum(ends) / 2, ends[0])
    kept = np.zeros(first.shape, bool)
    for dimension in skip:
        size = first.shape[-1] if first.ndim else 0
        if not -size <= arguments.integer("A dimension in skip", dimension) < size:
            raise UsageError(f"skip names dimension {dimension}, but the statistics of {name!r} have {size}.")
        kept[..., dimension] = True
    if not (kept | (np.isfinite(first) & np.isfinite(spread) & (spread >= 0))).all():
        raise UsageError(f"The {_NEEDS[method]} of {name!r} are not finite, or give a negative spread. Use `skip`.")
    return _Scaling(
        np.where(kept, 0, first),
        np.where(kept | (spread < np.finfo(np.float32).tiny), 1, scale),
        np.where(kept, 0, shift),
        np.where(kept, -np.inf, limits[0]),
        np.where(kept, np.inf, limits[1]),
        as_dtype(stats["dtype"]) if "dtype" in stats else None,
    )
