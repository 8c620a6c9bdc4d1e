"""Minari. An episode of T actions has T + 1 steps, so that its last observation is kept."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Entry, Episode
from converters.model.inputs import FileKind, Members
from converters.model.options import Options
from converters.readers.base import Unit
from converters.readers.minari import hdf5
from converters.readers.minari.dataset import IS_LAST, METADATA, Dataset
from converters.readers.minari.storage import Column, Storage, is_transition
from converters.readers.units import shares, units_of
from converters.readers.whole.folder import Children, as_input, listing
from converters.readers.whole.reader import Claim, WholeReader, count, described
from converters.readers.wording import drop_flags
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import EncodedImages, sniff_image

KIND = FileKind("Minari", lambda start: False)


def _is_described(directory: Location) -> bool:
    stat = (directory / METADATA).stat()
    if stat is None or stat.is_dir:
        return False
    text = (directory / METADATA).read(0, limits.JSON_BYTES)
    return b'"minari_version"' in text or (b'"data_format"' in text and b'"total_episodes"' in text)


def _claim(directory: Location, named: bool) -> Claim:
    children = {name: stat for name, stat in directory.children().items() if stat}
    files = {name: stat for name, stat in children.items() if name in (METADATA, hdf5.FILE)}
    files |= listing(directory, sorted(name for name in children if name.isdigit()))
    others = [(directory / name).path for name in children if name not in files and not name.isdigit()]
    return Claim([as_input(directory, dict(sorted(files.items())), KIND, named)], others)


class MinariReader(WholeReader):
    kinds = (KIND,)
    subject = "Minari datasets"

    @classmethod
    def claim_directory(cls, directory: Location, children: Children, named: bool) -> Claim | None:
        """The directory is the dataset's `data`."""
        has_file = hdf5.FILE in children and directory.name == "data"
        return _claim(directory, named) if has_file or (METADATA in children and _is_described(directory)) else None

    @classmethod
    def claim_file(cls, file: Location, named: bool) -> Claim | None:
        is_whole = file.name == hdf5.FILE and (file.parent.name == "data" or _is_described(file.parent))
        return _claim(file.parent, named) if is_whole else None

    @classmethod
    def owns(cls, directory: Location, name: str) -> bool:
        return name.isdigit() and directory.name == "data" and _is_described(directory)

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._datasets: list[Dataset] = []
        for folder in self.folders:
            with described(f"The Minari dataset {folder.root}"):
                self._datasets.append(Dataset(folder))
        self.layout = f"Minari in {' and '.join(sorted({dataset.format for dataset in self._datasets}))}"
        self.bind_shared([dataset.names for dataset in self._datasets])
        self.share_attributes([dataset.attributes for dataset in self._datasets])
        self.compressed = any(dataset.format == "parquet" for dataset in self._datasets)
        self.notes.append(f"The step that {IS_LAST} marks holds the final observation; its action and reward are zero.")
        for dataset in self._datasets:
            self._adopt(dataset)
        self._sizes = [shares(f.size, [0] * len(d.numbers)) for f, d in zip(self.files, self._datasets, strict=True)]

    def _adopt(self, dataset: Dataset) -> None:
        root = dataset.folder.root
        if dataset.missing and not self.options.skips_errors:
            raise DataError(
                f"The Minari dataset {root} is incomplete: episode {some(dataset.missing)} is missing. Pass --on-error "
                f"skip to convert the {len(dataset.present):,} episodes that are here, or fetch the rest."
            )
        if 0 < dataset.total < len(dataset.present):
            self.notes.append(f"{root} counts {dataset.total:,} episodes, but has {len(dataset.present):,}.")
        if dataset.is_flat:
            self.notes.append(f"{root} does not describe its spaces, so their values stay flat.")
        if dataset.uneven:
            uneven = some(map(repr, dataset.uneven))
            self.losses.append(f"{root}: {uneven} is not converted, since not every episode has one such value.")
        self.fields |= {name: field for name, field in dataset.per_episode.items() if name not in self.options.fields}

    def units(self, size: int) -> list[Unit]:
        return units_of(self._sizes, size)

    def read(self, unit: Unit) -> Iterator[Entry]:
        dataset, span = self._datasets[unit.file], slice(unit.start, unit.stop)
        with contextlib.closing(dataset.open()) as storage:
            for number, size in zip(dataset.numbers[span], self._sizes[unit.file][span], strict=True):
                self.consumed += size
                where = f"{self.files[unit.file]}, episode {number}"
                stated = dataset.own.get(number, {}).get("total_steps")
                load = functools.partial(self._pieces, dataset, storage, number, where)
                yield Entry(where, load, stated + 1 if isinstance(stated, int) else None)

    def _pieces(self, dataset: Dataset, storage: Storage, number: int, where: str) -> Iterator[Episode]:
        if number in dataset.missing:
            raise DataError("it is missing.")
        own = dataset.own[number] if number in dataset.own else storage.attributes(number)
        found = storage.columns(number, lambda name: self.options.keeps(name) or name == "rewards")
        columns = {name: column for name, column in found.items() if column}
        if "rewards" not in columns:
            raise DataError("it has no rewards.")
        length = count("total_steps", own.get("total_steps", columns["rewards"].length)) + 1
        self._check_lengths(columns, length, where)
        metadata = {name: field.dtype.type(own[name]) for name, field in dataset.per_episode.items()}
        at_once = max(2, PIECE_BYTES // (1 + sum(column.step_bytes for column in columns.values())))
        for start in range(0, length, at_once):
            stop = min(start + at_once, length)
            steps = {name: _values(column, start, stop) for name, column in sorted(columns.items())}
            yield Episode({**steps, IS_LAST: np.arange(start, stop) == length - 1}, metadata)

    def _check_lengths(self, columns: dict[str, Column], length: int, where: str) -> None:
        for name, column in columns.items():
            if column.length == length - 1 and name.startswith("infos/"):
                text = f"{name} has a value per action, not per observation, so its last step is zero"
                self.findings.add(text, where, is_loss=False)
            elif column.length != length - is_transition(name) or not column.length:
                advice = f" Pass {drop_flags([name])} to convert the rest." if name.startswith("infos/") else ""
                raise DataError(f"{name!r} has {column.length:,} values, but there are {length - 1:,} actions.{advice}")


def _values(column: Column, start: int, stop: int) -> Any:
    """With a zero for the last step, if the column ends before it."""
    first = min(start, column.length - 1)  # a piece of the last step alone needs a value to tell the type
    values = column.read(first, min(stop, column.length))
    if isinstance(values[0], bytes) and sniff_image(values[0]):
        values = EncodedImages(values)
    if stop <= column.length:
        return values
    last = values[-1]
    zero = type(last)() if isinstance(last, str | bytes) else np.zeros_like(last)
    if isinstance(values, np.ndarray):
        return np.concatenate([values[start - first :], np.array([zero], values.dtype)])
    return [*values[start - first :], zero]
