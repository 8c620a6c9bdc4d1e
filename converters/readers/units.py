"""Ways of cutting inputs into the units that workers take on."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from converters.model.format import Unit


def even_units(file: int, file_size: int, items: int, size: int) -> list[Unit]:
    """Cuts a file of `items` records or groups, taken to be equally large, into units of about `size` bytes."""
    step = max(1, items * size // max(file_size, 1))
    starts = range(0, items, step)
    bounds = itertools.zip_longest(starts, starts[1:])
    return [Unit(file, file_size * min(step, items - start) // items, start, stop) for start, stop in bounds]


def shares(total: int, lengths: Sequence[int]) -> list[int]:
    """Each episode's share of `total` bytes, by its steps."""
    weights = np.array(lengths, np.float64) + 1
    return [int(share) for share in np.ceil(weights * (total / max(weights.sum(), 1)))]


def units_of(sizes: Iterable[Sequence[int]], size: int) -> list[Unit]:
    """Cuts inputs into runs of episodes of about `size` bytes, given the size of each episode of each."""
    units = []
    for number, own in enumerate(sizes):
        start = held = 0
        for episode, share in enumerate(own):
            if held and held + share > size:
                units.append(Unit(number, held, start, episode))
                start, held = episode, 0
            held += share
        units.append(Unit(number, held, start, len(own)))
    return units
