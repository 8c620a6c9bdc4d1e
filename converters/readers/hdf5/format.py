"""HDF5 files: an episode per file, or per group. Attributes of an episode's group and its parents are its fields."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from converters.model.findings import Finding
from converters.model.format import Entry, Format, Unit, failed
from converters.model.inputs import START_BYTES, Folder, Input
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from converters.readers import damage
from converters.readers.hdf5 import context, groups, unwritten
from converters.readers.hdf5.arrays import Dataset, as_data_errors, open_file
from converters.readers.tables import reading
from converters.readers.tables.table import Table, TableDescription, Unreadable, members
from converters.readers.units import even_units
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.files.local import Local

_MAGIC = b"\x89HDF\r\n\x1a\n"
_PLACES = (0, *(512 << power for power in range(16)))  # a user block of such a size may come first
_NAME = r"\.(h5|hdf5?)$"


@dataclass(frozen=True, kw_only=True)
class Hdf5Description(TableDescription):
    root: str  # the directory that holds all inputs


def _recognise(folder: Folder) -> Iterator[Input]:
    for name, start in folder.starts.items():
        is_named_so = re.search(rf"(?i){_NAME}|\.mat$", name)  # looking past the start takes more reads
        later = (place for place in _PLACES if is_named_so and START_BYTES <= place < folder.files[name].size)
        if any(start.startswith(_MAGIC, place) for place in _PLACES) or any(
            (folder.location / name).read(place, len(_MAGIC)) == _MAGIC for place in later
        ):
            yield folder.file(name)


@contextlib.contextmanager
def _opened(given: Input) -> Iterator[Any]:
    with contextlib.ExitStack() as resources:
        source = str(given) if isinstance(given.location, Local) else resources.enter_context(damage.watched(given))
        with as_data_errors():
            opened = resources.enter_context(open_file(source))
        yield opened


def _splits(inputs: Sequence[Input], options: Options) -> dict[str, list[Input]]:
    """By robomimic's masks. The first file that can be read decides whether there are any, so that few are opened."""
    found: dict[str, list[Input]] = {}
    for given in inputs:
        splits = {context.UNLISTED}
        with contextlib.suppress(DataError, Question), _opened(given) as file, as_data_errors():  # reported later
            if masks := context.masks(file):
                splits = {split for path in groups.episodes(file, options) for split in context.splits_of(path, masks)}
            if splits.union(found) == {context.UNLISTED}:
                return {}
        for split in splits:
            found.setdefault(split, []).append(replace(given, part=split))
    return {} if found.keys() == {context.UNLISTED} else dict(sorted(found.items()))


def _probe(inputs: Sequence[Input], options: Options) -> Hdf5Description:
    root = os.path.commonpath([os.path.abspath(own.root.path) for own in inputs])
    return Hdf5Description(**vars(reading.probe(inputs, options, functools.partial(_tables, root), "HDF5")), root=root)


def _units(description: Hdf5Description, size: int) -> list[Unit]:
    if description.options.axes == "none":
        return reading.units(description, size)
    units = []
    for number, given in enumerate(description.inputs):
        count = 1
        if given.size > size:
            with contextlib.suppress(DataError, Question), _opened(given) as file, as_data_errors():
                count = len(groups.episodes(file, description.options))
        units += even_units(number, given.size, count, size)
    return units


def _read(description: Hdf5Description, unit: Unit) -> Iterator[Entry]:
    return reading.read(description, unit, functools.partial(_tables, description.root, is_for_values=True))


def _tables(root: str, given: Input, options: Options, unit: Unit, is_for_values: bool = False) -> reading.Tables:
    with _opened(given) as file:
        with as_data_errors():
            paths = groups.episodes(file, options)
            masks = context.masks(file) if paths != ["/"] else {}
            findings = tuple(context.findings(file, paths, masks))
        own = paths[unit.start : unit.stop]
        for path in own:
            if given.part and given.part not in context.splits_of(path, masks):
                continue
            where, size = str(given) + (f", group {path}" if path != "/" else ""), unit.size // len(own)
            try:
                with as_data_errors():
                    table = _table(Table(where, size, {}, findings=findings, is_episode=path != "/"), file[path], root)
                    table = context.added(table, file, path, masks, bool(given.part), options)
                    table = _with_true_values(table, options) if is_for_values else table
            except DataError as error:
                yield failed(where, error, size)
                continue
            arrays = {
                part: member for name, array in table.arrays.items() for part, member in members(name, array).items()
            }
            yield replace(table, arrays=arrays)


def _members(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The group and all below it, by name. A group's ends in a slash."""
    limits.check("The nesting of groups", prefix.count("/"), limits.NESTING)
    yield prefix, group
    for key in group:
        item = groups.child(group, key)
        if item is None and groups.is_inside(group, key):
            yield prefix + key, Unreadable("is a link to nothing.")
        elif item is None or item.id.fileno != group.id.fileno:
            yield prefix + key, Unreadable("links to another file, which is not followed. Copy the data in.")
        else:
            yield from _members(item, f"{prefix}{key}/") if hasattr(item, "keys") else [(prefix + key, item)]


def _table(blank: Table, episode: Any, root: str) -> Table:
    arrays: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for count, (name, item) in enumerate(_members(episode)):
        # Links can make a few groups unfold into millions.
        limits.check("The number of fields", count + len(metadata), limits.FIELDS)
        if isinstance(item, Unreadable):
            arrays[name] = item
        elif hasattr(item, "keys"):
            metadata |= {f"{name}{'attrs/' if key in item else ''}{key}": own for key, own in item.attrs.items()}
        elif hasattr(item, "shape"):  # a named datatype holds no data
            arrays[name] = Dataset(name, item, root)
            metadata |= {f"{name}/{key}": value for key, value in item.attrs.items()}
    datasets = (array.dataset for array in arrays.values() if isinstance(array, Dataset))
    is_compressed = any(own.id.get_create_plist().get_nfilters() > own.shuffle + own.fletcher32 for own in datasets)
    return replace(blank, arrays=arrays, metadata=metadata, is_compressed=is_compressed)


def _with_true_values(table: Table, options: Options) -> Table:
    """Deals with what HDF5 would hand out as if it were the recording."""
    arrays, findings = dict(table.arrays), []
    for name, array in table.arrays.items():
        if not isinstance(array, Dataset):
            continue
        try:
            with as_data_errors():
                array.check()
        except (DataError, ImportError) as error:
            if options.needs(name):
                raise
            arrays[name] = Unreadable(str(error))
        if array.dataset.is_virtual and any(own.file_name != "." for own in array.dataset.virtual_sources()):
            findings.append(
                Finding(f"{name!r} takes its values from other files; any that are inputs are converted twice")
            )
    _check_matlab_axes(table, options)
    return unwritten.settled(table.noting(*findings, arrays=arrays), options)


def _check_matlab_axes(table: Table, options: Options) -> None:
    """Where the first axes disagree, the question is put anyway."""
    shapes = {
        name: array.shape
        for name, array in table.arrays.items()
        if f"{name}/MATLAB_class" in table.metadata and options.needs(name) and not options.is_per_episode(name)
    }
    firsts, lasts = ({shape[:1] if first else shape[-1:] for shape in shapes.values()} for first in (True, False))
    if not options.axes and len(firsts) == len(lasts) == 1 and max(map(len, shapes.values())) == 2:
        fixes = [Fix("if its rows are the steps", axes="reversed"), Fix("if its columns are the steps", axes="step")]
        problem = f"MATLAB stores the axes of {some(map(repr, shapes))} in reverse, and either may be time."
        raise Question(problem, fixes=fixes if lasts.pop() >= firsts.pop() else fixes[::-1])


HDF5 = Format(
    "HDF5 files", _recognise, _probe, _read, (*reading.ACCEPTS, "absent_chunks", "packed"), _units, _splits, _NAME
)
