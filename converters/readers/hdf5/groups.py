"""Tells which groups of an HDF5 file hold an episode each."""

import glob
import re
from fnmatch import fnmatchcase
from typing import Any

from converters.model.inputs import natural_key
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from converters.readers import damage
from converters.readers.tables.groups import EPISODE_WORDS, check_matches, look_alike

_NAMED_EPISODE = re.compile(rf"(?i)({EPISODE_WORDS})[_-]?\d+")
_EPISODE = re.compile(rf"(?i)(({EPISODE_WORDS})[_-]?)?\d+")


def episodes(file: Any, options: Options) -> list[str]:
    """The groups' paths; "/" if the file is one episode."""
    if options.group:
        return _matching(file, options)
    if options.episode_per_file:
        return ["/"]
    for parent in ["", *(f"/{name}" for name in groups_in(file))]:
        if names := _named_like_episodes(file, parent):
            _refuse_other_parents(file, parent)
            _refuse_strays(file, parent, names)
            return sorted((f"{parent}/{name}" for name in names), key=natural_key)
        _refuse_lookalikes(file, parent)
    return ["/"]


def _matching(file: Any, options: Options) -> list[str]:
    paths = [""]
    for part in str(options.group).strip("/").split("/"):
        paths = [f"{path}/{name}" for path in paths for name in groups_in(file[path or "/"]) if fnmatchcase(name, part)]
    check_matches(paths, file, options)
    return sorted(paths, key=natural_key)


def _named_like_episodes(file: Any, parent: str) -> list[str]:
    group = file[parent or "/"]
    names = list(filter(_EPISODE.fullmatch, groups_in(group)))
    if names and names[0].isdecimal():  # bare numbers beside other data may count cameras
        return names if len(names) == len(group) and parent in ("", "/data") else []
    return names


def _refuse_other_parents(file: Any, parent: str) -> None:
    if not parent:
        return
    for name in groups_in(file):
        if name != parent[1:] and any(map(_EPISODE.fullmatch, groups_in(file[name]))):
            fixes = [Fix("to take those of all", group="*/*"), Fix("to take only those", group=_pattern(parent))]
            raise Question(f"both {parent[1:]!r} and {name!r} hold episodes.", fixes=fixes)


def _refuse_strays(file: Any, parent: str, names: list[str]) -> None:
    group, known = file[parent or "/"], set(names)
    for name in groups_in(group, [name for name in group if name not in known]):
        if set(group[name]) == set(group[names[0]]):
            every = Fix("to take every group for an episode", group=_pattern(parent))
            raise Question(f"{name!r} looks like the episode {names[0]!r}.", fixes=[every])


def _refuse_lookalikes(file: Any, parent: str) -> None:
    if len(groups_in(file)) < len(file):  # arrays at the top would be the one episode's
        return
    group = file[parent or "/"]
    names = groups_in(group)
    members = {tuple(group[name]) for name in names}
    if len(members) < len(names) and not any(_NAMED_EPISODE.fullmatch(name) for own in members for name in own):
        raise look_alike(names, _pattern(parent))


def _pattern(parent: str) -> str:
    return f"{glob.escape(parent)}/*".removeprefix("/")


def outside(file: Any, paths: list[str]) -> list[str]:
    """What the groups above the episodes hold beside them."""
    parents = sorted({parent for path in paths if path != "/" for parent in ancestors(path)})
    inside = {*parents, *paths}
    members = [f"{parent}/{name}" for parent in parents for name in file[parent or "/"]]
    return [path for path in members if path not in inside]


def repeats(file: Any, paths: list[str]) -> list[str]:
    """The paths that are links to a group which an earlier one names too."""
    first: dict[int, str] = {}
    return [path for path in paths if first.setdefault(hash(file[path].id), path) != path]


def ancestors(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names))]


def is_inside(group: Any, name: str) -> bool:
    return type(group.get(name, getlink=True)).__name__ != "ExternalLink"


def child(group: Any, name: str) -> Any:
    """None for a link to nothing or to another file. h5py's own `get` gives None for a failed read, too."""
    try:
        return group[name] if is_inside(group, name) else None
    except KeyError as error:
        damage.raise_if_unread(error)
        return None


def groups_in(group: Any, among: list[str] | None = None) -> list[str]:
    return [name for name in (group if among is None else among) if hasattr(child(group, name), "keys")]
