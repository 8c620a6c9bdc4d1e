"""`--axes none`: the files of a folder, a step each, seen as one table."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converters.model.episode import LocatedError
from converters.model.inputs import InputFile
from converters.readers.tables.table import Table, stacked_slice
from pipeline.base.errors import DataError, some

Load = Callable[[int], dict[str, Any]]
_HELD_BYTES = 1 << 26


class _Folder:
    """Keeps the steps that were read last, since each field asks for the same ones."""

    def __init__(self, files: Sequence[InputFile], load: Load) -> None:
        self.files, self._load = files, load
        self._held: dict[int, dict[str, Any]] = {}
        self.first = self._step(0)

    def _step(self, number: int) -> dict[str, Any]:
        try:
            return {name: np.asarray(value, _dtype(value)) for name, value in self._load(number).items()}
        except DataError as error:
            raise LocatedError(str(self.files[number])) from error

    def values(self, name: str, steps: range) -> list[Any]:
        is_short = len(steps) * sum(value.nbytes for value in self.first.values()) <= _HELD_BYTES
        held, found = {}, []
        for number in steps:
            step = self._held.get(number) or self._checked(number)
            found.append(step[name])
            if is_short:
                held[number] = step
        self._held = held
        return found

    def _checked(self, number: int) -> dict[str, Any]:
        step = self._step(number)
        usual, own = _shapes(self.first), _shapes(step)
        if odd := [name for name in usual | own if own.get(name) != usual.get(name)]:
            raise DataError(f"{self.files[number]} differs from the first step in {some(map(repr, odd))}.")
        return step


def _shapes(step: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in step.items()}


def _dtype(value: Any) -> type | None:
    return object if isinstance(value, str | bytes) else None


class _Stacked:
    def __init__(self, folder: _Folder, name: str) -> None:
        self._folder, self._name, first = folder, name, folder.first[name]
        self.shape, self.dtype = (len(folder.files), *first.shape), first.dtype

    def __getitem__(self, index: Any) -> Any:
        return stacked_slice(self, index, lambda steps: self._folder.values(self._name, range(self.shape[0])[steps]))


def table(files: Sequence[InputFile], load: Load) -> Table:
    folder, where = _Folder(files, load), files[0].location.parent.path
    return Table(where, where, {name: _Stacked(folder, name) for name in folder.first})


def numbers(files: Sequence[InputFile]) -> list[int]:
    found = (re.findall("[0-9]+", file.location.name.rpartition(".")[0]) for file in files)
    return [int(own[-1]) for own in found if own]
