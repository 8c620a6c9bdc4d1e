"""Where in a source windows may start, and how often each episode is sampled. Reading takes no notice of either."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sampling import ranges
from pipeline.sampling.ranges import Ranges


class SamplingConstraints(NamedTuple):
    """None stands for every start, and for equal weights."""

    starts: Ranges | None = None
    weights: Array | None = None

    def of_episodes(self, chosen: Array) -> "SamplingConstraints":
        starts, weights = self
        return SamplingConstraints(starts and starts.of_episodes(chosen), None if weights is None else weights[chosen])

    def combined(self, other: "SamplingConstraints") -> "SamplingConstraints":
        """The starts that both select, and the product of the weights."""
        both_select = self.starts and other.starts and ranges.intersection(self.starts, other.starts)
        return SamplingConstraints(both_select or self.starts or other.starts, _product(self.weights, other.weights))


def _product(one: Array | None, other: Array | None) -> Array | None:
    if one is None or other is None:
        return other if one is None else one
    with np.errstate(over="ignore"):
        return checked_weights(one * other, len(one))


def concatenated(parts: Sequence[tuple[SamplingConstraints, Array]]) -> SamplingConstraints:
    """For the episodes of several sources, one after the other. Each comes with its episodes' lengths."""
    starts, weights = None, None
    if any(own.starts for own, _ in parts):
        firsts = np.cumsum([0, *(len(lengths) for _, lengths in parts)])
        each = [own.starts or ranges.everything(lengths) for own, lengths in parts]
        starts = ranges.union(
            own._replace(episode=own.episode + first) for own, first in zip(each, firsts, strict=False)
        )
    if any(own.weights is not None for own, _ in parts):
        weights = np.concatenate([np.ones(len(part)) if own.weights is None else own.weights for own, part in parts])
    return SamplingConstraints(starts, weights)


def checked_weights(given: ArrayLike, episodes: int) -> Array:
    try:
        weights = np.asarray(given)
    except ValueError:
        weights = np.asarray(given, object)
    if weights.shape != (episodes,) or weights.dtype.kind not in "biuf":
        raise UsageError(
            f"weighted takes one number for each of the {episodes:,} episodes, as from source.column(name), but found "
            f"{weights.dtype} of shape {weights.shape}."
        )
    if (wrong := ~(np.isfinite(weights) & (weights >= 0))).any():
        place = wrong.argmax()
        raise UsageError(f"Weights must be finite and at least 0, but that of source[{place}] is {weights[place]}.")
    return weights.astype(np.float64)
