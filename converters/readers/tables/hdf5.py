"""HDF5 files: an episode per file, or per group. Attributes of an episode's group are per-episode fields."""

import contextlib
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from converters.model.episode import Entry, failed
from converters.model.inputs import SPLITS, FileKind, Members, natural_key
from converters.model.options import Options
from converters.readers.base import Reader, Unit, even_units
from converters.readers.tables import arrays
from pipeline.base import limits
from pipeline.base.errors import DataError, UsageError, import_extra, some
from pipeline.files.local import Local

_EPISODE = re.compile(r"(?i)((demo|episode|ep|traj|trajectory|rollout|trial)[_-]?)?\d+")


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
                groups = self._episodes(file)
                self._note_the_rest(file, groups)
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

    def _episodes(self, file: Any) -> list[str]:
        """The paths of the groups that hold an episode each."""
        if self.options.group:
            paths = [""]
            for pattern in self.options.group.strip("/").split("/"):
                paths = [f"{p}/{name}" for p in paths for name in _groups(file[p or "/"]) if fnmatchcase(name, pattern)]
            if not paths:
                raise UsageError(f"--group {self.options.group} matches no group. The top level has {some(file)}.")
            splits = {name for path in paths for name in path.split("/") if name.lower() in SPLITS}
            if len(splits) > 1 and not self.options.merge_splits:
                raise UsageError(
                    f"--group takes in the splits {some(sorted(splits))}. Pick one, or pass --merge-splits."
                )
            return sorted(paths, key=natural_key)
        if self.options.episode_per_file:
            return ["/"]
        for parent in ["", *(f"/{name}" for name in _groups(file))]:
            group = file[parent or "/"]
            names = _groups(group)
            episodes = [name for name in names if _EPISODE.fullmatch(name)]
            # Bare numbers beside other data may count cameras.
            if episodes and (not episodes[0].isdecimal() or (len(episodes) == len(group) and parent in ("", "/data"))):
                others = [
                    name
                    for name in _groups(file)
                    if parent and name != parent[1:] and any(map(_EPISODE.fullmatch, _groups(file[name])))
                ]
                if others:
                    raise UsageError(
                        f"Both {parent!r} and {others[0]!r} hold episodes. Pick one: --group '{parent[1:]}/*'."
                    )
                if strays := [n for n in names if n not in episodes and set(group[n]) == set(group[episodes[0]])]:
                    raise UsageError(
                        f"{file.filename}: {strays[0]!r} looks like the episode {episodes[0]!r}. Say which groups are "
                        f"episodes, as with --group '{f'{parent}/*'[1:]}'."
                    )
                return sorted((f"{parent}/{name}" for name in episodes), key=natural_key)
            alone = len(_groups(file)) == len(file)  # arrays at the top would be the one episode's
            if alone and len({tuple(group[name]) for name in names}) < len(names):
                raise UsageError(
                    f"The groups {some(names, 3)} look alike. If each is an episode, pass --group "
                    f"'{parent[1:] + '/' if parent else ''}*'; if they are parts of one, pass --episode-per-file."
                )
        return ["/"]

    def _note_the_rest(self, file: Any, groups: list[str]) -> None:
        parents = {
            "/".join(path.split("/")[:depth])
            for path in groups
            if path != "/"
            for depth in range(1, path.count("/") + 1)
        }
        inside = parents | set(groups)
        rest = [f"{p}/{name}" for p in sorted(parents) for name in file[p or "/"] if f"{p}/{name}" not in inside]
        rest += [f"the attribute {name} of {p or '/'}" for p in sorted(parents) for name in file[p or "/"].attrs]
        if rest:
            self.losses.append(f"Not converted, since they lie outside the episodes: {some(rest, 20)}.")

    def _contents(self, group: Any, prefix: str = "") -> tuple[dict[str, Any], dict[str, Any]]:
        limits.check("The nesting of groups", prefix.count("/"), limits.NESTING)
        found: dict[str, Any] = {}
        attributes = _attributes(group, prefix, taken=group)
        for name in group:
            if not _is_inside(group, name):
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
                    total = len(self._episodes(opened))
            units += even_units(number, file.size, total, size)
        return units

    def read(self, unit: Unit) -> Iterator[Entry]:
        with self._open(unit.file) as file:
            with _as_data_errors():
                groups = self._episodes(file)[unit.start : unit.stop]
            for path in groups:
                where = str(self.files[unit.file]) + (f", group {path}" if path != "/" else "")
                try:
                    with _as_data_errors():
                        found, attributes = self._contents(file[path])
                    entries = arrays.entries(where, found, attributes, self.options)
                    yield from arrays.counted(self, unit.size // len(groups), entries)
                except DataError as error:
                    yield failed(where, error)


def _is_inside(group: Any, name: str) -> bool:
    return type(group.get(name, getlink=True)).__name__ != "ExternalLink"


def _groups(group: Any) -> list[str]:
    return [name for name in group if _is_inside(group, name) and hasattr(group.get(name), "keys")]


def _attributes(item: Any, prefix: str, taken: Any) -> dict[str, Any]:
    return {
        f"{prefix}{'attrs/' if name in taken else ''}{name}": arrays.plain(value) for name, value in item.attrs.items()
    }
