"""What an HDF5 file says of its episodes outside their groups: the parents' attributes, and robomimic's masks."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from converters.model.findings import Finding
from converters.model.inputs import SPLITS
from converters.model.options import Options
from converters.model.refusals import Fix
from converters.model.text import as_text
from converters.readers.hdf5 import groups
from converters.readers.tables.table import Table, plain
from pipeline.base import limits
from pipeline.base.errors import some

UNLISTED = "other"  # the split of episodes that no mask names
_PROMPT = "language_instruction"

Masks = dict[str, set[str]]


def added(table: Table, file: Any, path: str, found: Masks, is_one_split: bool, options: Options) -> Table:
    """The episode's table with its `context`."""
    values = _inherited(file, path)[0]
    # What robomimic notes of every file is no field, so that its files keep those that earlier releases gave them.
    if values.keys() <= {"total", "env_args"} and (unasked := [n for n in values if not options.is_per_episode(n)]):
        text = f"robomimic's bookkeeping in /data is left out, unless you pass {Fix(per_episode=unasked).flags}"
        table, values = table.noting(Finding(text)), {name: values[name] for name in values if name not in unasked}
    own = table.arrays.keys() | table.metadata.keys()
    values = {f"parent/{name}" if name in own else name: value for name, value in values.items()}
    for mask, names in found.items():
        if not (is_one_split and is_split(mask)):
            values[f"mask/{mask}"] = path.rpartition("/")[2] in names
    return replace(table, context=values)


def findings(file: Any, paths: list[str], found: Masks) -> Iterator[Finding]:
    rest = groups.outside(file, paths)
    if found:
        rest = [path for path in rest if path != "/mask"] + [f"/mask/{n}" for n in file["mask"] if n not in found]
    if named := [path[1:] for path in rest] + _inherited(file, paths[0])[1]:
        lost = tuple(path[1:] for path in rest if _holds_values(groups.child(file, path)))
        yield Finding(f"not converted, since they lie outside the episodes: {some(named, 20)}", lost=lost)
    if repeats := groups.repeats(file, paths):
        yield Finding(f"{some(repeats)} are links to other episodes, which are therefore converted twice")
    if absent := set().union(*found.values()) - {path.rpartition("/")[2] for path in paths}:
        yield Finding(f"the masks name {some(sorted(absent))}, which are not among the episodes")


def _holds_values(item: Any) -> bool:
    return bool(len(item) if hasattr(item, "keys") else getattr(item, "size", 0))


def _inherited(file: Any, path: str) -> tuple[dict[str, Any], list[str]]:
    """The attributes of the groups above an episode, of which the nearest wins a name, and those unfit to store."""
    values: dict[str, Any] = {}
    unfit = []
    for parent in reversed(groups.ancestors(path) if path != "/" else []):
        for name, value in file[parent or "/"].attrs.items():
            if _can_be_stored(value := plain(value)) and not name.startswith("_"):
                values[f"{parent}/attrs/{name}".lstrip("/") if name in values else name] = value
            else:
                unfit.append(f"the attribute {name} of {parent or '/'}")
    return _prompt(values) | values, unfit


def _can_be_stored(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return True
    return all(isinstance(item, str | bytes) for item in np.asarray(value, object).flat)


def _prompt(attributes: dict[str, Any]) -> dict[str, str]:
    """LIBERO keeps it inside a JSON text."""
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        return {_PROMPT: "".join(json.loads(attributes["problem_info"])[_PROMPT])}
    return {}


def masks(file: Any) -> Masks:
    """The names of episodes that each list under /mask holds."""
    if "mask" not in groups.groups_in(file, among=["mask"]):
        return {}
    found, group = {}, file["mask"]
    for name in group:
        item = groups.child(group, name)
        if _is_list_of_names(item):
            limits.check(f"The size in bytes of the mask {name!r}", item.nbytes, limits.JSON_BYTES)
            found[name] = {str((isinstance(own, bytes) and as_text(own)) or own) for own in item[()]}
    return found


def _is_list_of_names(item: Any) -> bool:
    if len(getattr(item, "shape", None) or ()) != 1 or item.is_virtual or item.external:
        return False
    return bool(item.dtype.kind in "SO" or not item.size)


def splits_of(path: str, found: Masks) -> list[str]:
    name = path.rpartition("/")[2]
    return [split for split, names in found.items() if is_split(split) and name in names] or [UNLISTED]


def is_split(mask: str) -> bool:
    return mask.lower() in SPLITS
