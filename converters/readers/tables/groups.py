"""Episodes that only the names of a table's arrays tell apart, as in `demo_0/action` and `demo_1/action`."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from converters.model.inputs import SPLITS, natural_key
from converters.model.options import Options
from converters.model.refusals import Fix, Question, unknown_layout
from converters.readers import timeline
from converters.readers.tables.axes import ACTIONS, entry_of
from converters.readers.tables.roles import may_be_vector
from converters.readers.tables.table import Table, default_name
from pipeline.base.errors import some

EPISODE_WORDS = "demo|episode|ep|traj|trajectory|rollout|trial"
LIST_ITEM = "episode #"  # and its place: what a list's episodes are named
_NAMED = re.compile(rf"(?i)(.*?[/_])??((?:(?:{EPISODE_WORDS})[_-]?|{LIST_ITEM})[0-9]+)(?:[/_](.*))?")
_NUMBERED = re.compile(r"([^0-9]*?)_?([0-9]+)(?:[/_](.*))?")
_PARTS = Fix("if they are parts of one", episode_per_file=True)

Places = dict[str, tuple[str, str]]  # by name in the table: the episode, and the field there


def episodes(table: Table, options: Options) -> Iterator[Table]:
    """An array outside the groups is shared out if it has an entry for each, and else copied to all."""
    places = {} if table.is_episode else _places(table, options)
    if not places:
        yield table
        return
    keys = sorted({key for key, _ in places.values()}, key=natural_key)
    arrays, metadata = (_by_episode(values, places, keys) for values in (table.arrays, table.metadata))
    rest = {name: array for name, array in table.arrays.items() if name not in places}
    listed = [name for name, own in rest.items() if own.shape[:1] == (len(keys),)]
    listed = [n for n in listed if not options.is_per_episode(n) and not may_be_vector(n, rest[n], options)]
    shared = {name: value for name, value in table.metadata.items() if name not in places}
    for number, key in enumerate(keys):
        yield replace(
            table,
            where=f"{table.where}, {key.replace('#', '')}",
            size=table.size // len(keys),
            arrays=rest | {name: entry_of(rest[name], number) for name in listed} | arrays.pop(key),
            metadata=shared | metadata.pop(key),
            is_episode=True,
            is_from_list=LIST_ITEM in key,
        )


def _by_episode(values: Mapping[str, Any], places: Places, keys: list[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {key: {} for key in keys}
    for name in filter(places.__contains__, values):
        key, field = places[name]
        found[key][field or default_name(values[name])] = values[name]
    return found


def _places(table: Table, options: Options) -> Places:
    names = [*table.arrays, *table.metadata]
    if options.group:
        places = _matching(names, options.group)
        check_matches({key for key, _ in places.values()}, (name.partition("/")[0] for name in names), options)
        return places
    found = {name: match for name in names if (match := _NAMED.fullmatch(name))}
    keys, parents = {own[2] for own in found.values()}, sorted({own[1] or "" for own in found.values()})
    if not any(key.startswith(LIST_ITEM) for key in keys):
        if options.episode_per_file:
            return {}
        if len(keys) < 2:
            return _numbered(table) or _check_unlike(table)
    are_fields = any(timeline.is_named_like_steps(parent) or parent.endswith("_") for parent in parents)
    if len(parents) > 1 and not are_fields:
        every = Fix("to take them all", group="*/" * parents[-1].count("/") + re.sub("[0-9]+", "*", min(keys)))
        one = Fix("to take only those", group=f"{glob.escape(parents[0])}*")
        raise Question(f"{some(parents)} each hold episodes.", fixes=[every, one, _PARTS])
    return {
        name: (own[2], f"{own[1] or '' if are_fields else ''}{own[3] or ''}".rstrip("/_"))
        for name, own in found.items()
    }


def _matching(names: Iterable[str], pattern: str) -> Places:
    parts = pattern.strip("/").split("/")
    paths = {name: name.split("/") for name in names}
    return {
        name: ("/".join(path[: len(parts)]), "/".join(path[len(parts) :]))
        for name, path in paths.items()
        if len(path) >= len(parts) and all(map(fnmatchcase, path, parts))
    }


def check_matches(paths: Iterable[str], top_level: Iterable[str], options: Options) -> None:
    """Of --group."""
    if not (parts := {part for path in paths for part in path.split("/")}):
        raise Question(f"--group {options.group} matches no group. The top level has {some(dict.fromkeys(top_level))}.")
    if len(splits := sorted(part for part in parts if part.lower() in SPLITS)) > 1 and not options.merge_splits:
        merge = Fix("to make one dataset of them", merge_splits=True)
        raise Question(f"--group takes in the splits {some(splits)}.", fixes=[merge], remedy="Or let it match one.")


def _numbered(table: Table) -> Places:
    """Bare numbers count episodes, and not cameras, if all arrays have one and differ only in length from the next."""
    places, shapes = {}, defaultdict[str, dict[str, Any]](dict)
    for name, array in table.arrays.items():
        if match := _NUMBERED.fullmatch(name):
            word = "" if match[1] == "arr" or match[1].endswith("/") else match[1]  # np.savez's name, or a parent
            places[name] = match[2], "/".join(filter(None, [word, match[3]]))
            shapes[match[2]] |= {places[name][1]: array.shape} if array.shape else {}
        if array.shape and (not match or (word and not any(map(timeline.is_named_like_steps, table.arrays)))):
            return {}
    lengths = [max((shape[0] for shape in own.values()), default=0) for own in shapes.values()]
    kinds = {frozenset((name, shape[1:]) for name, shape in own.items()) for own in shapes.values()}
    return places if lengths and max(lengths) - min(lengths) > 1 and len(kinds) <= len(shapes) // 2 else {}


def _check_unlike(table: Table) -> Places:
    """Asks about groups with the same fields, and no array beside them."""
    names = [name for name, array in table.arrays.items() if array.shape]
    tops = {name.partition("/")[0] for name in names}
    pattern = f"{glob.escape(min(tops))}/*" if len(tops) == 1 else "*"
    places = _matching(names, pattern)
    keys = sorted({key for key, _ in places.values()}, key=natural_key)
    if len(keys) < 2 or not all(field for _, field in places.values()) or any(map(timeline.is_named_like_steps, keys)):
        return {}
    kinds = {frozenset(own) for own in _by_episode(table.arrays, places, keys).values()}
    is_pair = len(keys) == 2 and len({table.arrays[name].shape[0] for name in names}) == 1  # as of two arms
    if len(kinds) <= len(keys) // 2 and (not is_pair or any(map(ACTIONS.fullmatch, names))):
        raise look_alike(keys, pattern)
    return {}


def look_alike(names: Iterable[str], pattern: str) -> Question:
    fixes = [Fix("if each is an episode", group=pattern), _PARTS]
    return unknown_layout(f"the groups {some(names, 3)} look alike.", fixes=fixes)
