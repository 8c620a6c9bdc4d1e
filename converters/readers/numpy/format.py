"""`.npy` and `.npz` files, and pickles of plain values and arrays."""

import contextlib
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

from converters.model.format import Format, Unit
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import bad_input
from converters.readers import damage, unpickle
from converters.readers.numpy import field_files, npy, pickles
from converters.readers.numpy.npy import StoredArray
from converters.readers.tables import reading
from converters.readers.tables.table import TableDescription, Unreadable, members
from pipeline.base import limits
from pipeline.base.errors import DataError

_OPEN_MEMBERS = 256
_SAMPLED_PICKLE_BYTES = 1 << 26  # since each is read whole


def _recognise(folder: Folder) -> Iterator[Input]:
    arrays = {name: start for name, start in folder.starts.items() if start.startswith(npy.MAGIC)}
    yield from (folder.file(first, companions=others) for first, *others in field_files.grouped(arrays))
    yield from (folder.file(name) for name in folder.with_magic(_is_npz) if not name.lower().endswith(".zip"))


def _is_npz(start: bytes) -> bool:
    """Whether it is a zip that begins with an array."""
    return start.startswith(b"PK\x03\x04") and start[30 : 30 + int.from_bytes(start[26:28], "little")].endswith(b".npy")


def _probe(inputs: Sequence[Input], options: Options) -> TableDescription:
    if not options.episode_per_file:
        field_files.check_are_episodes(inputs)
    return reading.probe(inputs, options, partial(_tables, checks_crcs=False), "NumPy arrays")


def _tables(given: Input, options: Options, unit: Unit, checks_crcs: bool = True) -> reading.Tables:
    with contextlib.ExitStack() as resources:
        stream, is_compressed = resources.enter_context(damage.watched(given)), False
        if stream.read(2) == b"PK":
            with npy.as_data_errors():
                archive = resources.enter_context(zipfile.ZipFile(stream))
            listed = archive.infolist()
            is_compressed, are_many = any(own.compress_type for own in listed), len(listed) > _OPEN_MEMBERS
            stored = {
                own.filename.removesuffix(".npy"): StoredArray(partial(archive.open, own), own.file_size, are_many)
                for own in listed
            }
            if checks_crcs:
                _check_crcs(stored, options)
        else:
            names = field_files.fields([given.location.name, *given.companions]) if given.companions else [""]
            stored = {names[0]: _in_file(stream, given.size)}
            for name, file in zip(names[1:], map(given.companion, given.companions), strict=True):
                try:
                    stored[name] = _in_file(resources.enter_context(damage.watched(file)), file.size)
                except DataError as error:
                    raise DataError(f"{file.location.name}: {error}") from error
        is_pickle = "" in stored and stored[""].dtype.hasobject
        value = stored[""].objects() if is_pickle else {name: _loaded(array) for name, array in stored.items()}
        where = given.root.path if given.companions and not re.search("[0-9]", given.location.name) else str(given)
        yield replace(pickles.table(value, where, unit.size, options), is_compressed=is_compressed)


def _in_file(stream: IO[bytes], size: int) -> StoredArray:
    return StoredArray(lambda: stream, size)


def _loaded(array: StoredArray) -> Any:
    try:
        return array.objects() if array.dtype.hasobject else array
    except DataError as error:
        return Unreadable(f"holds pickled objects, and {bad_input(error, '').problem}")


def _check_crcs(stored: dict[str, StoredArray], options: Options) -> None:
    """A zip checks a member's CRC when it has been read in order to its end.

    Trimming stops before that, interleaved episodes jump about, and skipping would blame only a member's last episode.
    """
    is_read_in_part = options.align == "trim" or options.axes == "step,episode" or options.episode_lengths
    if options.axes != "none" and (is_read_in_part or options.skips_errors):
        for name, array in stored.items():
            if any(map(options.needs, members(name, array))):
                array.read_through()


def _recognise_pickles(folder: Folder) -> list[Input]:
    return [folder.file(name, is_weak=True) for name in folder.with_magic(unpickle.has_magic)]


def _probe_pickles(inputs: Sequence[Input], options: Options) -> TableDescription:
    sampled = 1 if inputs[0].size > _SAMPLED_PICKLE_BYTES else 3
    return reading.probe(inputs, options, _pickled_tables, "pickled steps", sampled)


def _pickled_tables(given: Input, options: Options, unit: Unit) -> reading.Tables:
    limits.check("The size in bytes of a pickle", given.size, limits.RECORD_BYTES)
    with given.open() as file:
        value = unpickle.load(file.read(), objects=True)
    yield pickles.table(value, str(given), unit.size, options)


NUMPY = Format(
    "NumPy files",
    _recognise,
    _probe,
    partial(reading.read, opener=_tables),
    reading.ACCEPTS,
    reading.units,
    name_hint=r"\.np[yz]$",
)
PICKLES = Format(
    "pickles",
    _recognise_pickles,
    _probe_pickles,
    partial(reading.read, opener=_pickled_tables),
    reading.ACCEPTS,
    reading.units,
)
