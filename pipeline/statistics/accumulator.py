"""One pass over a stream of values, in bounded memory."""

import numpy as np

from pipeline.base.types import Array
from pipeline.statistics.results import FieldStats

EXACT_VALUES = 1 << 22
_FEWEST_ROWS = 4096


class Accumulator:
    """Moments merge by Chan's formula, which stays accurate when the mean dwarfs the spread.

    Percentiles come from sorted buffers. A full buffer keeps every other value at twice the weight, which moves any
    rank by at most the old weight; those amounts add up to a bound that always holds.
    """

    def __init__(self, dimensions: int) -> None:
        self._capacity = max(_FEWEST_ROWS, EXACT_VALUES // max(dimensions, 1))
        self._count, self._nans, self._infs = np.zeros((3, dimensions), np.int64)
        self._mean, self._squares = np.zeros((2, dimensions))
        self._min, self._max = np.full((2, dimensions), np.nan)
        self._has_padding = np.zeros(dimensions, bool)
        self._levels: list[list[Array]] = []
        self._sizes: list[int] = []
        self._halvings: list[int] = []

    def add(self, rows: Array, real: Array | None = None) -> None:
        """Takes (rows, dimensions). Where `real`, of that shape, is false, a value is padding and does not count."""
        if not rows.size:
            return
        values = np.array(rows.T, np.float64, order="C")
        padding = np.zeros_like(self._count)
        if real is not None:
            values[~real.T] = np.nan
            padding = len(rows) - real.sum(axis=0)
            self._has_padding |= padding > 0
        finite = np.isfinite(values)
        count, nans = finite.sum(axis=1), np.isnan(values).sum(axis=1)
        self._nans += nans - padding
        self._infs += len(rows) - count - nans
        values[~finite] = np.nan
        self._min = np.fmin(self._min, np.fmin.reduce(values, axis=1))
        self._max = np.fmax(self._max, np.fmax.reduce(values, axis=1))
        mean = np.nansum(values, axis=1) / np.maximum(count, 1)
        shift, share = mean - self._mean, count / np.maximum(self._count + count, 1)
        self._squares += np.nansum(np.square(values - mean[:, None]), axis=1) + shift**2 * self._count * share
        self._mean += shift * share
        self._count += count
        self._keep(values, 0)

    def _keep(self, values: Array, level: int) -> None:
        if level == len(self._levels):
            self._levels.append([])
            self._sizes.append(0)
            self._halvings.append(0)
        self._levels[level].append(values)
        self._sizes[level] += values.shape[1]
        if self._sizes[level] > self._capacity:
            full = np.concatenate(self._levels[level], axis=1)
            full.sort(axis=1)  # NaNs go last, where no percentile looks
            odd = full.shape[1] % 2
            self._levels[level], self._sizes[level] = [full[:, :odd].copy()], odd
            self._halvings[level] += 1
            # Taking odd and even places in turn makes the errors cancel rather than add.
            self._keep(full[:, odd + self._halvings[level] % 2 :: 2].copy(), level + 1)

    def _percentiles(self, dimension: int) -> Array:
        parts = [(part[dimension], 1 << level) for level, parts in enumerate(self._levels) for part in parts]
        values = np.concatenate([np.zeros(0), *(values for values, _ in parts)])
        finite = np.isfinite(values)
        if not finite.any():
            return np.array([self._min[dimension], self._max[dimension]])
        if len(self._levels) == 1:
            return np.percentile(values[finite], [1, 99])
        weights = np.concatenate([np.full(len(values), weight) for values, weight in parts])[finite]
        order = values[finite].argsort()
        places = weights[order].cumsum().searchsorted(np.array([0.01, 0.99]) * self._count[dimension])
        return np.asarray(values[finite][order.take(places, mode="clip")])

    def result(self, shape: tuple[int, ...], dtype: str) -> FieldStats:
        count, constant = self._count, self._min == self._max
        # Rounding must not give a constant dimension a spread, which normalization would blow up.
        mean = np.where(constant | (count == 0), self._min, self._mean)
        std = np.where(constant, 0, np.sqrt(self._squares / np.where(count, count, np.nan)))
        low, high = np.array([self._percentiles(d) for d in range(len(count))]).reshape(-1, 2).T
        moved = sum(halvings << level for level, halvings in enumerate(self._halvings))
        rank_error = (moved + 1) / count[count > 0].min() if moved and count.any() else 0
        # A dimension that is never anything but padding is 0, which normalization can take.
        unused = self._has_padding & (count + self._nans + self._infs == 0)
        figures = np.where(unused, 0, [mean, std, self._min, self._max, low, high])
        arrays = (count, *figures, self._nans, self._infs)
        count, mean, std, least, most, low, high, nans, infs = (array.reshape(shape) for array in arrays)
        return FieldStats(count, mean, std, least, most, low, high, nans, infs, float(min(rank_error, 1)), dtype)
