"""`--axes none`: the files of a folder, a step each, seen as one table."""

import functools
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from converters.model.inputs import Input
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix, bad_input
from converters.readers import timeline
from converters.readers.tables.table import DerivedArray, Table, stacked
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array

Load = Callable[[Input], dict[str, Any]]
_HELD_BYTES = 1 << 26


class _StepCache:
    """Keeps the steps that were read last, since each field asks for the same ones."""

    def __init__(self, files: Sequence[Input], options: Options, load: Load) -> None:
        self.files, self._options, self._load = files, options, load
        self._held: dict[int, dict[str, Array]] = {}
        self.first = self._step(0)

    def _step(self, number: int) -> dict[str, Array]:
        try:
            values = self._load(self.files[number])
        except DataError as error:
            raise bad_input(error, self.files[number]) from error
        return {name: np.asarray(own, object if isinstance(own, str | bytes) else None) for name, own in values.items()}

    def values(self, name: str, at: slice) -> Array:
        steps = range(at.start, at.stop)
        is_short = len(steps) * sum(value.nbytes for value in self.first.values()) <= _HELD_BYTES
        held, found = {}, []
        for number in steps:
            step = self._held.get(number) or self._step(number)
            late = [own for own in step.keys() - self.first.keys() if self._options.needs(own)]
            if odd := [name] if name not in step or step[name].shape != self.first[name].shape else late:
                problem = f"it differs from the first step in {some(map(repr, odd))}."
                raise BadInput(problem, self.files[number], [Fix("to do without", drop=odd)])
            found.append(step[name])
            if is_short:
                held[number] = step
        self._held = held
        return stacked(found, self.first[name].shape)


def table(files: Sequence[Input], size: int, options: Options, load: Load) -> Table:
    cache = _StepCache(files, options, load)
    arrays = {
        name: DerivedArray((len(files), *first.shape), first.dtype, functools.partial(cache.values, name))
        for name, first in cache.first.items()
    }
    return Table(files[0].root.path, size, arrays, gaps=_gaps([file.location.name for file in files]))


def _gaps(names: list[str]) -> dict[int, str]:
    """By the last number in the names that varies."""
    places = zip(*(re.findall("[0-9]+", name.rpartition(".")[0])[::-1] for name in names), strict=False)
    steps = timeline.gaps(list(map(Decimal, next((own for own in places if len(set(own)) > 1), ()))))
    return {step: f"{names[step]} follows {names[step - 1]}, so steps are missing or begin anew." for step in steps}
