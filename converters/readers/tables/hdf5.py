"""HDF5 files: an episode per file, or per group. Attributes of an episode's group and its parents are its fields."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from converters.model.episode import Entry, failed
from converters.model.inputs import FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers import damage, wording
from converters.readers.base import Unit
from converters.readers.tables import hdf5_context, hdf5_groups
from converters.readers.tables.hdf5_arrays import Dataset, as_data_errors, open_file
from converters.readers.tables.reader import TableReader
from converters.readers.tables.table import Table, members, plain
from converters.readers.units import even_units
from converters.readers.wording import drop_flags
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.files.local import Local

_MAGIC = b"\x89HDF\r\n\x1a\n"
_PLACES = (0, *(512 << power for power in range(16)))  # a user block of such a size may come first
_SEARCHED_FILES = 4096


def _has_magic(start: bytes) -> bool:
    return any(start.startswith(_MAGIC, place) for place in _PLACES)


HDF5 = FileKind("hdf5", _has_magic, r"\.(h5|hdf5?)$")


@contextlib.contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    with contextlib.ExitStack() as resources:
        location = file.location
        source = location.path if isinstance(location, Local) else resources.enter_context(damage.watched(location))
        with as_data_errors():
            opened = resources.enter_context(open_file(source))
        yield opened


class Hdf5Reader(TableReader):
    kinds = (HDF5,)
    subject = "HDF5 files"
    accepts = (*TableReader.accepts, "group")
    layout = "HDF5"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)
        self._split = members.subset
        self._root = os.path.commonpath([os.path.abspath(file.location.parent.path) for file in self.files])
        if self.files[0].location.read(0, 6) == b"MATLAB":
            self.notes.append("MATLAB stores an array's axes in reverse; its last axis there is taken for time.")
        self.look()

    @classmethod
    def reclaim(cls, files: Sequence[InputFile]) -> list[InputFile]:
        """Finds those whose user block is longer than the start by which kinds are told."""
        if any(file.kind not in (None, HDF5) for file in files) or len(files) > _SEARCHED_FILES:
            return list(files)
        return [replace(file, kind=HDF5) if not file.kind and _has_late_magic(file) else file for file in files]

    @classmethod
    def subsets(cls, members: Members, options: Options) -> dict[str, Members]:
        found: dict[str, list[InputFile]] = {}
        for file in members.files:
            splits = _splits_in(file, options)
            if not found and splits == {hdf5_context.UNLISTED}:  # the first file decides, so that few are opened
                return {}
            for split in splits:
                found.setdefault(split, []).append(file)
        return {split: replace(members, files=files, subset=split) for split, files in sorted(found.items())}

    def file_units(self, size: int) -> list[Unit]:
        units = []
        for number, file in enumerate(self.files):
            total = 1
            if file.size > size:
                with contextlib.suppress(DataError), _opened(file) as opened, as_data_errors():
                    total = len(hdf5_groups.episodes(opened, self.options))
            units += even_units(number, file.size, total, size)
        return units

    def tables(self, unit: Unit) -> Generator[tuple[Table | Entry, int], None, None]:
        file = self.files[unit.file]
        remark = functools.partial(self.findings.add, file=file, is_loss=True)
        with _opened(file) as opened:
            with as_data_errors():
                paths = hdf5_groups.episodes(opened, self.options)
                masks = hdf5_context.masks(opened) if paths != ["/"] else {}
                if not unit.start:
                    _remark_on_file(opened, paths, masks, remark)
            own = paths[unit.start : unit.stop]
            for path in own:
                if self._split and self._split not in hdf5_context.splits_of(path, masks):
                    continue
                where = str(file) + (f", group {path}" if path != "/" else "")
                table: Table | Entry
                try:
                    with as_data_errors():
                        table = self._table(opened, path, where, str(file), masks)
                except DataError as error:
                    table = failed(where, error)
                yield table, unit.size // len(own)

    def _table(self, opened: Any, path: str, where: str, file: str, masks: hdf5_context.Masks) -> Table:
        table = Table(where, file, {}, is_episode=path != "/")
        self._gather(opened[path], "", table, visited=itertools.count(1))
        context = self._context(opened, path, table, masks)
        table.metadata |= context
        if not self.names:  # the first episode decides, as it does the fields
            self.context_names = list(context)
        return table

    def _context(self, opened: Any, path: str, table: Table, masks: hdf5_context.Masks) -> dict[str, Any]:
        own, inherited = table.arrays.keys() | table.metadata.keys(), hdf5_context.inherited(opened, path)[0]
        if hdf5_context.is_robomimics_own(inherited):
            if left_out := [name for name in inherited if not self.options.is_per_episode(name)]:
                flags = wording.flags_for("--per-episode", left_out)
                text = f"robomimic's bookkeeping in the attributes of /data is left out, unless you pass {flags}"
                self.findings.add(text, table.file, is_loss=True)
            inherited = {name: value for name, value in inherited.items() if name not in left_out}
        context = {f"parent/{name}" if name in own else name: value for name, value in inherited.items()}
        for mask, names in masks.items():
            if not (self._split and hdf5_context.is_split(mask)):
                context[f"mask/{mask}"] = path.rpartition("/")[2] in names
        return context

    def _gather(self, group: Any, prefix: str, table: Table, visited: Iterator[int]) -> None:
        limits.check("The nesting of groups", prefix.count("/"), limits.NESTING)
        remark = functools.partial(self.findings.add, file=table.file, is_loss=True)
        table.metadata |= _attributes(group, prefix, taken=group)
        for name in group:
            # Links can make a few groups unfold into millions.
            limits.check("The number of fields", next(visited) + len(table.metadata), limits.FIELDS)
            item = self._item(group, name, prefix + name)
            if hasattr(item, "keys"):
                self._gather(item, f"{prefix}{name}/", table, visited)
            elif hasattr(item, "shape"):  # a named datatype holds no data
                table.arrays |= members(prefix + name, Dataset(prefix + name, item, self._root, remark))
                table.metadata |= _attributes(item, f"{prefix}{name}/", taken=())
                self.compressed |= item.id.get_create_plist().get_nfilters() > (item.shuffle + item.fletcher32)

    def _item(self, group: Any, name: str, field: str) -> Any:
        is_inside = hdf5_groups.is_inside(group, name)
        item = hdf5_groups.child(group, name)
        if item is not None and item.id.fileno == group.id.fileno:
            return item
        if not self.options.reads(field):
            return None
        if item is None and is_inside:
            raise DataError(f"{field!r} is a link to nothing. Pass {drop_flags([field])}.")
        raise DataError(f"{field!r} links to another file, which is not followed. Copy the data in.")


def _has_late_magic(file: InputFile) -> bool:
    return any(file.location.read(place, len(_MAGIC)) == _MAGIC for place in _PLACES if 2048 < place < file.size)


def _splits_in(file: InputFile, options: Options) -> set[str]:
    with contextlib.suppress(DataError), _opened(file) as opened, as_data_errors():  # reported when it is read
        if masks := hdf5_context.masks(opened):
            paths = hdf5_groups.episodes(opened, options)
            return {split for path in paths for split in hdf5_context.splits_of(path, masks)}
    return {hdf5_context.UNLISTED}


def _remark_on_file(file: Any, paths: list[str], masks: hdf5_context.Masks, remark: Callable[[str], None]) -> None:
    rest = hdf5_groups.outside(file, paths) + hdf5_context.inherited(file, paths[0])[1]
    if masks:
        rest = [path for path in rest if path != "/mask"] + [f"/mask/{n}" for n in file["mask"] if n not in masks]
    if rest:
        remark(f"not converted, since they lie outside the episodes: {some(rest, 20)}")
    if repeats := hdf5_groups.repeats(file, paths):
        remark(f"{some(repeats)} are links to other episodes, which are therefore converted twice")
    if shared := [path for path in paths if len(hdf5_context.splits_of(path, masks)) > 1]:
        remark(f"the masks put {some(shared)} into several splits")
    if absent := set().union(*masks.values()) - {path.rpartition("/")[2] for path in paths}:
        remark(f"the masks name {some(sorted(absent))}, which are not among the episodes")


def _attributes(item: Any, prefix: str, taken: Any) -> dict[str, Any]:
    return {f"{prefix}{'attrs/' if name in taken else ''}{name}": plain(value) for name, value in item.attrs.items()}
