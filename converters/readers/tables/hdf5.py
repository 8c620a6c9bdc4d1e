"""HDF5 files: an episode per file, or per group. Attributes of an episode's group are per-episode fields."""

import contextlib
from collections.abc import Iterator
from typing import Any

from converters.model.episode import Entry, failed
from converters.model.inputs import FileKind, Members
from converters.model.options import Options
from converters.readers.base import Reader, Unit, even_units
from converters.readers.tables import arrays, hdf5_groups
from pipeline.base import limits
from pipeline.base.errors import DataError, import_extra, some
from pipeline.files.local import Local


@contextlib.contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise DataError(f"it is damaged, or no HDF5 file that can be read ({error}).") from error


class _Dataset:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self.shape, self.dtype = dataset, dataset.shape or (), dataset.dtype

    def __getitem__(self, steps: Any) -> Any:
        with _as_data_errors():
            return self._dataset[steps]


def _has_magic(start: bytes) -> bool:
    return start.startswith(b"\x89HDF\r\n\x1a\n")


HDF5 = FileKind("hdf5", _has_magic, r"\.(h5|hdf5?)$")


class Hdf5Reader(Reader):
    kinds = (HDF5,)
    subject = "HDF5 files"
    accepts = (*arrays.OPTIONS, "group")
    layout = "HDF5"

    def __init__(self, members: Members, options: Options) -> None:
        super().__init__(members, options)

        def names(number: int) -> list[str]:
            with self._open(number) as file, _as_data_errors():
                groups = hdf5_groups.episodes(file, self.options)
                if rest := hdf5_groups.outside(file, groups):
                    self.losses.append(f"Not converted, since they lie outside the episodes: {some(rest, 20)}.")
                found, attributes = self._contents(file[groups[0]])
                return [*found, *attributes]

        self.bind_from_first(names)

    @contextlib.contextmanager
    def _open(self, number: int) -> Iterator[Any]:
        h5py, location = import_extra("h5py", "hdf5", "Reading HDF5"), self.files[number].location
        with contextlib.ExitStack() as resources:
            source = location.path if isinstance(location, Local) else resources.enter_context(location.open())
            with _as_data_errors():
                file = resources.enter_context(h5py.File(source, "r", locking=False))
            yield file

    def _contents(self, group: Any, prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
        limits.check("The nesting of groups", prefix.count("/"), limits.NESTING)
        found: dict[str, Any] = {}
        attributes = _attributes(group, prefix, taken=group)
        for name in group:
            if not hdf5_groups.is_inside(group, name):
                raise DataError(f"{prefix + name!r} links to another file, which is not followed. Copy the data in.")
            item = group.get(name)
            if item is None and not self.options.reads(prefix + name):
                continue
            if item is None:
                raise DataError(f"{prefix + name!r} is a link to nothing. Pass --drop {prefix + name}.")
            if hasattr(item, "keys"):
                inner, more = self._contents(item, f"{prefix}{name}/")
                found |= inner
            else:
                found[prefix + name], more = _Dataset(item), _attributes(item, f"{prefix}{name}/", taken=())
                self.compressed |= item.compression is not None
            attributes |= more
            limits.check("The number of fields", len(found) + len(attributes), limits.FIELDS)
        return found, attributes

    def units(self, size: int) -> list[Unit]:
        units = []
        for number, file in enumerate(self.files):
            total = 1
            if file.size > size:
                with contextlib.suppress(DataError), self._open(number) as opened, _as_data_errors():
                    total = len(hdf5_groups.episodes(opened, self.options))
            units += even_units(number, file.size, total, size)
        return units

    def read(self, unit: Unit) -> Iterator[Entry]:
        with self._open(unit.file) as file:
            with _as_data_errors():
                groups = hdf5_groups.episodes(file, self.options)[unit.start : unit.stop]
            for path in groups:
                where = str(self.files[unit.file]) + (f", group {path}" if path != "/" else "")
                try:
                    with _as_data_errors():
                        found, attributes = self._contents(file[path])
                    entries = arrays.entries(where, found, attributes, self.options)
                    yield from arrays.counted(self, unit.size // len(groups), entries)
                except DataError as error:
                    yield failed(where, error)


def _attributes(item: Any, prefix: str, taken: Any) -> dict[str, Any]:
    return {
        f"{prefix}{'attrs/' if name in taken else ''}{name}": arrays.plain(value) for name, value in item.attrs.items()
    }
