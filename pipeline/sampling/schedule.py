"""A mixture whose weights change, while each source goes on from where it was."""

import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from pipeline.base.types import Array
from pipeline.sampling.interleave import counts_before, interleave

# The shares of the sources that have any, which add up to 1.
Shares = Mapping[str, Fraction]
# The shares from each of these samples on, in order. The first is 0.
Phases = Mapping[int, Shares]


def phases_of(shares_from: Phases) -> Phases:
    """Sorts the entries, and drops those that change nothing, so that equal schedules have one form."""
    runs = itertools.groupby(sorted(shares_from.items()), key=lambda entry: entry[1])
    return dict(next(run) for _, run in runs)


class Schedule:
    """A phase takes its turns from the endless interleaving of its shares, and so needs no sample before it.

    A source without a share takes no part in that, so adding one changes no sample.
    """

    def __init__(self, seed: int, names: Sequence[str], phases: Phases) -> None:
        self._seed, self._firsts = seed, np.array(list(phases))
        self._phases: list[tuple[Array, list[Fraction], Array]] = []
        taken = np.zeros(len(names), np.int64)
        for first, stop in itertools.zip_longest(phases, list(phases)[1:]):
            sources = np.array([number for number, name in enumerate(names) if name in phases[first]])
            shares = [phases[first][names[number]] for number in sources]
            before, after = counts_before(seed, shares, np.array([first, stop or first])).T
            self._phases.append((sources, shares, taken[sources] - before))
            taken[sources] += after - before

    def locate(self, samples: Array) -> tuple[Array, Array]:
        """Each sample's source, and its number in that source's own stream."""
        low, high = self._firsts.searchsorted([samples.min(), samples.max()], side="right") - 1
        if low == high:
            return self._locate_in(low, samples)
        phases = self._firsts.searchsorted(samples, side="right") - 1
        result = np.empty((2, len(samples)), np.int64)
        for phase in np.unique(phases):
            result[:, phases == phase] = self._locate_in(phase, samples[phases == phase])
        return result[0], result[1]

    def _locate_in(self, phase: int, samples: Array) -> tuple[Array, Array]:
        sources, shares, shifts = self._phases[phase]
        which, numbers = interleave(self._seed, shares, samples)
        return sources[which], numbers + shifts[which]
