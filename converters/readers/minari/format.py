"""Minari. An episode of T actions has T + 1 steps, so that its last observation is kept."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from converters.model.episode import PIECE_BYTES, Episode
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Facts, Format, Item, Unit
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix
from converters.readers.alignment import fitted
from converters.readers.metadata import count, described
from converters.readers.minari import arrow, hdf5
from converters.readers.minari.dataset import IS_LAST, METADATA, MinariDataset, data_format, describe, opened
from converters.readers.minari.storage import EpisodeStorage, StoredColumn, is_transition
from converters.readers.several import shared_attributes, shared_names
from converters.readers.units import even_units
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import AS_STORED, EncodedImages, sniff_image

_ATTRIBUTES = ("dataset_id", "env_spec", "algorithm_name", "ref_min_score", "ref_max_score")
_LAST_STEP = f"The step that {IS_LAST} marks holds the final observation; its action, reward and flags are padding"


@dataclass(frozen=True, kw_only=True)
class MinariDescription(Description):
    datasets: Sequence[MinariDataset]


def _is_described(folder: Location) -> bool:
    try:
        text = (folder / METADATA).read(0, limits.JSON_BYTES)
    except (FileNotFoundError, IsADirectoryError):
        return False
    return b'"minari_version"' in text or (b'"data_format"' in text and b'"total_episodes"' in text)


def _recognise(folder: Folder) -> list[Input]:
    """The folder is the dataset's `data`. Its HDF5 file may be given in its place."""
    root, files, has_file = folder.location, dict(folder.files), hdf5.FILE in folder.files
    if has_file and folder.has_named_files and (stat := (root / METADATA).stat()):
        files[METADATA] = stat
    is_shown = METADATA in files and (has_file or not folder.has_named_files)
    if not ((has_file and root.name == "data") or (is_shown and _is_described(root))):
        return []
    own = {name: files[name] for name in (METADATA, hdf5.FILE) if name in files}
    return [folder.whole(dict(sorted((own | folder.listing(filter(str.isdigit, folder.folders))).items())))]


def _probe(inputs: Sequence[Input], options: Options) -> MinariDescription:
    datasets, findings, problems = [], [Finding(_LAST_STEP, is_harmless=True)], []
    for given in inputs:
        with described(given):
            datasets.append(dataset := describe(given))
        findings += (finding._replace(where=str(given)) for finding in _findings(dataset))
        missing = f"episode {some(dataset.missing)} is missing, and {len(dataset.numbers):,} are here."
        problems += [BadInput(missing, f"{given}, episode {n}", remedy="Or fetch the rest.") for n in dataset.missing]
    each = [
        [*own.columns, IS_LAST, *own.per_episode, *(n for n in own.uneven if not options.keeps(n))] for own in datasets
    ]
    names, options = shared_names(inputs, each, options)
    stated = [{key: own.metadata[key] for key in _ATTRIBUTES if own.metadata.get(key) is not None} for own in datasets]
    attributes, disputed = shared_attributes(stated)
    formats = sorted({data_format(own.metadata) for own in datasets})
    return MinariDescription(
        inputs=inputs,
        options=options,
        layout=f"Minari in {' and '.join(formats)}",
        names=names,
        fields={name: field for own in datasets for name, field in own.per_episode.items()},
        attributes=attributes,
        findings=findings + disputed,
        problems=problems,
        compressed="parquet" in formats,
        datasets=datasets,
    )


def _findings(dataset: MinariDataset) -> Iterator[Finding]:
    if 0 < (total := dataset.metadata.get("total_episodes", 0)) < len(dataset.numbers):
        yield Finding(f"it counts {total:,} episodes, but has {len(dataset.numbers):,}", is_harmless=True)
    if data_format(dataset.metadata) != "hdf5" and not all(map(dataset.metadata.get, arrow.SPACES.values())):
        yield Finding("it does not describe its spaces, so their values stay flat", is_harmless=True)
    if uneven := some(map(repr, dataset.uneven), 20):
        yield Finding(f"{uneven} is not converted, since not every episode has one such value", lost=dataset.uneven)


def _units(description: MinariDescription, size: int) -> list[Unit]:
    pairs = enumerate(zip(description.inputs, description.datasets, strict=True))
    return [unit for n, (given, dataset) in pairs for unit in even_units(n, given.size, len(dataset.numbers), size)]


def _read(description: MinariDescription, unit: Unit) -> Iterator[Entry]:
    given, dataset = description.inputs[unit.input], description.datasets[unit.input]
    with opened(given, dataset.metadata) as storage:
        for number in dataset.numbers[unit.start : unit.stop]:
            stated = dataset.attributes.get(number, {}).get("total_steps")
            load = functools.partial(_pieces, dataset, storage, number, description.options)
            steps = stated + 1 if isinstance(stated, int) else None
            yield Entry(f"{given}, episode {number}", load, given.size // len(dataset.numbers), steps)


def _pieces(dataset: MinariDataset, storage: EpisodeStorage, number: int, options: Options) -> Iterator[Item]:
    def for_id_only(name: str) -> contextlib.suppress:
        return contextlib.suppress(*[] if options.keeps(name) else [DataError])

    own = dataset.attributes[number] if number in dataset.attributes else storage.attributes(number)
    found, columns = storage.columns(number), {}
    if "rewards" not in found:
        raise DataError("it has no rewards.")
    length = count("total_steps", own["total_steps"] if "total_steps" in own else found["rewards"]().length) + 1
    for name in sorted(dataset.columns, key=is_transition):  # a table without its last row lacks an observation
        with for_id_only(name):
            columns[name] = _checked(name, found[name]() if name in found else None, length)
    if others := tuple(sorted(filter(options.keeps, found.keys() - set(dataset.columns)))):
        yield Finding(f"{some(map(repr, others), 20)} is not converted, since most episodes lack it", lost=others)
    padded = {name: 1 for name, column in columns.items() if column.length < length}
    for name in filter(options.keeps, padded):
        if not is_transition(name):
            yield Finding(f"{name} has a value per action, so its last step is padding", is_harmless=True)
    yield Facts(padded=padded)
    metadata = {name: field.dtype.type(own[name]) for name, field in dataset.per_episode.items()}
    at_once = max(2, PIECE_BYTES // (1 + sum(column.step_bytes for column in columns.values())))
    for start in range(0, length, at_once):
        stop, steps = min(start + at_once, length), {}
        for name, column in sorted(columns.items()):
            with for_id_only(name):
                steps[name] = _values(column, start, stop)
        yield Episode({**steps, IS_LAST: np.arange(start, stop) == length - 1}, metadata)


def _checked(name: str, column: StoredColumn | None, length: int) -> StoredColumn:
    needed = length - is_transition(name)
    if column and column.length and column.length in (needed, needed - name.startswith("infos/")):
        return column
    problem = f"{name!r} has {column.length if column else 0:,} values, but {length - 1:,} actions need {needed:,}"
    problem += "." if is_transition(name) else ": one before each action, and a final one."
    problem = problem if length > 1 else "it has no actions."
    raise BadInput(problem, fixes=[Fix("to convert the other fields", drop=[name])] if "/" in name else [])


def _values(column: StoredColumn, start: int, stop: int) -> Any:
    """With a zero for the last step, if the column ends before it."""
    first = min(start, column.length - 1)  # a piece of the last step alone needs a value to tell the type
    values = column.read(first, stop)
    if isinstance(values[0], bytes) and sniff_image(values[0]):
        values = EncodedImages(values, orientations=AS_STORED)
    return fitted(values, stop - first)[start - first :] if stop > column.length else values


MINARI = Format(
    "Minari datasets",
    _recognise,
    _probe,
    _read,
    units=_units,
    owns=lambda folder, name: name.isdigit() and folder.name == "data" and _is_described(folder),
    is_self_contained=True,
)
