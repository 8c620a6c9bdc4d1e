"""The arithmetic of `Normalize`: its terms from statistics, and applying them to NumPy arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base import arguments, buffers
from pipeline.base.dtypes import as_dtype
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.statistics.results import FieldStats

METHODS = {"mean_std": ("mean", "std"), "min_max": ("min", "max"), "percentile": ("p01", "p99")}
_OTHER_NAMES = {"q01": "p01", "q99": "p99"}  # as in the files of openpi, LeRobot and OpenVLA


@dataclass(frozen=True, eq=False)
class Scaling:
    """y = clip((x - centre) / scale + shift, low, high), with an entry per dimension in each.

    `stored` is the dtype of the values that the statistics are of, and `reach` their largest magnitude, if known.
    """

    centre: Array
    scale: Array
    shift: Array
    low: Array
    high: Array
    stored: np.dtype[Any] | None
    reach: float
    channels_first: bool = False  # whether the terms end in two axes of 1, for any height and width

    def within(self, bound: float) -> "Scaling":
        return replace(self, low=self.low.clip(-bound, bound), high=self.high.clip(-bound, bound))

    def widened(self, size: int) -> "Scaling":
        """For vectors that were padded to this size. The further dimensions pass unchanged."""
        widths = [(0, 0)] * (self.centre.ndim - 1) + [(0, size - self.centre.shape[-1])]
        neutral = {"centre": 0, "scale": 1, "shift": 0, "low": -np.inf, "high": np.inf}
        terms: dict[str, Any] = {
            term: np.pad(getattr(self, term), widths, constant_values=value) for term, value in neutral.items()
        }
        return replace(self, **terms)

    def terms(self, dtype: Any) -> list[Array]:
        """Coarse, fine, scale, shift, low and high. In two parts, a centre may dwarf the scale even in float32."""
        coarse = self.centre.astype(dtype)
        shift = self.shift if self.shift.any() else np.full_like(self.shift, -0.0)  # adding -0 changes no bit
        return [np.asarray(t, dtype) for t in (coarse, self.centre - coarse, self.scale, shift, self.low, self.high)]

    def forward(self, x: Array) -> Array:
        work = np.float32 if x.dtype.itemsize <= 2 else np.float64
        coarse, fine, scale, shift, low, high = self.terms(work)
        if self.centre.any():
            y = x.astype(work) - coarse
            y -= fine
            y /= scale
        else:
            y = np.divide(x, scale, out=buffers.empty(x.shape, work), dtype=work)
        if shift.any():
            y += shift
        result: Array = y.clip(low, high) if np.isfinite(low).any() else y
        return result

    def backward(self, y: Array) -> Array:
        x = (y.astype(np.float64) - self.shift) * self.scale + self.centre
        stored = self.stored or np.dtype(np.float32)
        if stored.kind in "iu":
            x = x.round().clip(float(np.iinfo(stored).min), float(np.iinfo(stored).max))
        result: Array = x > 0.5 if stored.kind == "b" else x.astype(stored)
        return result


def scaling_for(
    name: str, stats: Any, method: str, ends: tuple[float, float], limits: tuple[float, float], skip: Sequence[int]
) -> Scaling:
    stats = _stats_of(name, stats, method)
    first, second = np.broadcast_arrays(*(np.asarray(stats[key], np.float64) for key in METHODS[method]))
    # A dimension without spread is only moved, to 0 or to the middle of the range, so it stays finite and invertible.
    if method == "mean_std":
        spread, scale, shift = second, second, np.zeros_like(first)
    else:
        spread = second - first
        scale, shift = spread / (ends[1] - ends[0]), np.where(spread == 0, sum(ends) / 2, ends[0])
    kept = _skipped(name, skip, first.shape)
    if not (kept | (np.isfinite(first) & np.isfinite(spread) & (spread >= 0))).all():
        raise UsageError(f"The {METHODS[method]} of {name!r} are not finite, or give a negative spread. Use `skip`.")
    known = [first, first + spread, *(np.asarray(stats[key], np.float64) for key in ("min", "max") if key in stats)]
    is_first = bool(stats.get("channels_first"))
    spread_out: Any = (..., None, None) if is_first else ...
    return Scaling(
        np.where(kept, 0, first)[spread_out],
        np.where(kept | (spread < np.finfo(np.float32).tiny), 1, scale)[spread_out],
        np.where(kept, 0, shift)[spread_out],
        np.where(kept, -np.inf, limits[0])[spread_out],
        np.where(kept, np.inf, limits[1])[spread_out],
        as_dtype(stats["dtype"]) if "dtype" in stats else None,
        max(float(np.fmax.reduce(abs(values), axis=None, initial=0)) for values in known),
        is_first,
    )


def used_stats(name: str, stats: Any, method: str) -> dict[str, Any]:
    """All of a field's statistics that `scaling_for` looks at."""
    stats = _stats_of(name, stats, method)
    used = {key: np.asarray(stats[key], np.float64) for key in (*METHODS[method], "min", "max") if key in stats}
    first = {"channels_first": True} if stats.get("channels_first") else {}
    return {**used, **first, "dtype": as_dtype(stats["dtype"]) if "dtype" in stats else None}


def _stats_of(name: str, stats: Any, method: str) -> Mapping[str, Any]:
    if isinstance(stats, Mapping) and any(isinstance(value, Mapping | FieldStats) for value in stats.values()):
        arguments.choice("field in stats", name, stats)
        stats = stats[name]
    stats = vars(stats) if isinstance(stats, FieldStats) else stats
    if isinstance(stats, Mapping):
        stats = {_OTHER_NAMES.get(key, key): value for key, value in stats.items() if value is not None}
    if not isinstance(stats, Mapping) or not set(METHODS[method]) <= stats.keys():
        raise UsageError(f"method={method!r} needs {METHODS[method]} of {name!r}. Pass stats=source.stats(...).")
    return stats


def _skipped(name: str, skip: Sequence[int], shape: tuple[int, ...]) -> Array:
    skipped, size = np.zeros(shape, bool), shape[-1] if shape else 0
    for dimension in skip:
        if not -size <= dimension < size:
            raise UsageError(f"skip names dimension {dimension}, but the statistics of {name!r} have {size}.")
        skipped[..., dimension] = True
    return skipped
