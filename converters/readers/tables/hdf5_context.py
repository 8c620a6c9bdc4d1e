"""What an HDF5 file says of its episodes outside their groups: the parents' attributes, and robomimic's masks."""

import contextlib
import json
from typing import Any

import numpy as np

from converters.model.inputs import SPLITS
from converters.readers.tables import hdf5_groups
from converters.readers.tables.table import plain
from pipeline.base import limits

UNLISTED = "other"  # the split of episodes that no mask names
_PROMPT = "language_instruction"

Masks = dict[str, set[str]]


def inherited(file: Any, path: str) -> tuple[dict[str, Any], list[str]]:
    """The attributes of the groups above an episode, of which the nearest wins a name, and those unfit to store."""
    values: dict[str, Any] = {}
    unfit = []
    for parent in reversed(hdf5_groups.ancestors(path) if path != "/" else []):
        for name, value in file[parent or "/"].attrs.items():
            if _can_be_stored(value := plain(value)) and not name.startswith("_"):
                values[f"{parent}/attrs/{name}".lstrip("/") if name in values else name] = value
            else:
                unfit.append(f"the attribute {name} of {parent or '/'}")
    return _prompt(values) | values, unfit


def is_robomimics_own(attributes: dict[str, Any]) -> bool:
    """Whether they are only what it notes of every file. Its files keep the fields that earlier releases gave them."""
    return attributes.keys() <= {"total", "env_args"}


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
    if "mask" not in hdf5_groups.groups_in(file, among=["mask"]):
        return {}
    found, group = {}, file["mask"]
    for name in group:
        item = hdf5_groups.child(group, name)
        if _is_list_of_names(item):
            limits.check(f"The size in bytes of the mask {name!r}", item.nbytes, limits.JSON_BYTES)
            found[name] = {own.decode(errors="replace") if isinstance(own, bytes) else str(own) for own in item[()]}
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
