"""Runs a user's transform on altered copies of one row, to see what its results alone cannot show."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.spec import MASK

Run = Callable[[Batch], Mapping[str, Any]]

_TRIALS = 16  # so many that what it does to only some samples shows too


def places_of_steps(run: Run, batch: Batch, name: str, result: str) -> dict[int, int]:
    """For some steps of a key, the one step of a result that changes with it, if there is just one.

    The values themselves cannot show this: a copy of a reversed array looks like any other.
    """
    pair, places = batch.of_rows(np.zeros(2, int)), dict[int, int]()
    given, pair.name_samples = pair[name], None  # its samples will be made up
    if not isinstance(given, np.ndarray) or given.dtype == object or given.ndim < 2 or given.shape[1] < 2:
        return places
    pair.update({key: np.ones_like(mask) for key, mask in pair.items() if str(key).startswith(MASK)})
    for trial in range(_TRIALS):
        step = trial % given.shape[1] if given.shape[1] <= _TRIALS else trial * (given.shape[1] - 1) // (_TRIALS - 1)
        tried = pair.of_rows(np.arange(2))  # a copy, since the transform may write to it
        tried[name][1, step] = _other_than(given[1, step])
        tried.samples = np.full(2, trial)
        try:
            with np.errstate(all="ignore"):
                plain, changed = np.asarray(run(tried)[result])
            differing = [t for t in range(len(plain)) if plain[t : t + 1].tobytes() != changed[t : t + 1].tobytes()]
        except Exception:  # it need not take made-up values
            continue
        if len(differing) == 1 and plain.dtype != object and places.get(step, step) == step:
            places[step] = differing[0]
    return places


def _other_than(values: Array) -> Array:
    return np.asarray(np.where(values == 0, 1, values / 2)).astype(values.dtype) if values.dtype != bool else ~values


def jumping_key(run: Run, batch: Batch) -> str | None:
    """A key of a stream to all of whose steps it applies one draw, as a crop does and noise does not."""
    assert batch.runs is not None
    row, steps = batch.of_rows(np.zeros(1, int)), batch.runs.shape[1]
    names = [name for name in row if row.spec.of(name).per_step and not name.startswith("_") and steps > 1]
    seen: dict[str, set[bytes]] = {name: set() for name in names if row[name].shape[1:2] == (steps,)}
    for trial in range(_TRIALS):
        still = row.of_rows(np.arange(1))
        still.update({name: still[name][:, :1].repeat(steps, axis=1) for name in seen})
        still.samples, still.runs, still.name_samples = np.full(1, trial), np.zeros((1, steps), np.int64), None
        try:
            result = run(still)
        except Exception:  # it need not take made-up values
            continue
        for name, values in seen.items():
            value = np.asarray(result.get(name))
            if value.dtype != object and value.shape[1:2] == (steps,) and (value == value[:, :1]).all():
                values.add(value[0, 0].tobytes())
    return next((name for name, values in seen.items() if len(values) > 1), None)
