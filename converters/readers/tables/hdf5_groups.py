"""Tells which groups of an HDF5 file hold an episode each."""

import re
from fnmatch import fnmatchcase
from typing import Any

from converters.model.inputs import SPLITS, natural_key
from converters.model.options import Options
from converters.readers import damage
from pipeline.base.errors import UsageError, some

_EPISODE = re.compile(r"(?i)((demo|episode|ep|traj|trajectory|rollout|trial)[_-]?)?\d+")


def episodes(file: Any, options: Options) -> list[str]:
    """The groups' paths; "/" if the file is one episode."""
    if options.group:
        return _matching(file, options.group, options.merge_splits)
    if options.episode_per_file:
        return ["/"]
    for parent in ["", *(f"/{name}" for name in groups_in(file))]:
        if names := _named_like_episodes(file, parent):
            _refuse_other_parents(file, parent)
            _refuse_strays(file, parent, names)
            return sorted((f"{parent}/{name}" for name in names), key=natural_key)
        _refuse_lookalikes(file, parent)
    return ["/"]


def _matching(file: Any, pattern: str, merge_splits: bool) -> list[str]:
    paths = [""]
    for part in pattern.strip("/").split("/"):
        paths = [f"{path}/{name}" for path in paths for name in groups_in(file[path or "/"]) if fnmatchcase(name, part)]
    if not paths:
        raise UsageError(f"--group {pattern} matches no group. The top level has {some(file)}.")
    splits = {name for path in paths for name in path.split("/") if name.lower() in SPLITS}
    if len(splits) > 1 and not merge_splits:
        raise UsageError(f"--group takes in the splits {some(sorted(splits))}. Pick one, or pass --merge-splits.")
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
            raise UsageError(f"Both {parent!r} and {name!r} hold episodes. Pass {_group_flag(parent)} to pick one.")


def _refuse_strays(file: Any, parent: str, names: list[str]) -> None:
    group, known = file[parent or "/"], set(names)
    for name in groups_in(group):
        if name not in known and set(group[name]) == set(group[names[0]]):
            raise UsageError(
                f"{file.filename}: {name!r} looks like the episode {names[0]!r}. "
                f"Pass {_group_flag(parent)} to take every group for an episode."
            )


def _refuse_lookalikes(file: Any, parent: str) -> None:
    if len(groups_in(file)) < len(file):  # arrays at the top would be the one episode's
        return
    group = file[parent or "/"]
    names = groups_in(group)
    if len({tuple(group[name]) for name in names}) < len(names):
        raise UsageError(
            f"The groups {some(names, 3)} look alike. Pass {_group_flag(parent)} if each is an episode, or "
            "--episode-per-file if they are parts of one."
        )


def _group_flag(parent: str) -> str:
    pattern = f"{parent}/*".removeprefix("/")
    return f"--group '{pattern}'"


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
    return [name for name in among or group if hasattr(child(group, name), "keys")]
