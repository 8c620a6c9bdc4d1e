"""One Minari dataset: its description, its episodes and what they have in common."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from converters.readers.minari import hdf5
from converters.readers.minari.storage import Storage
from converters.readers.minari.tables import TableStorage
from converters.readers.whole.folder import Folder
from converters.readers.whole.reader import count
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field

METADATA = "metadata.json"
IS_LAST = "is_last"
_SPACES = {"observations": "observation_space", "actions": "action_space"}
_ATTRIBUTES = ("dataset_id", "env_spec", "algorithm_name", "ref_min_score", "ref_max_score")
_MOST_MISSING = 1 << 20


class Dataset:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        # Before 0.5, the description was in the HDF5 file.
        given = folder.file(METADATA).read_json() if (folder.root / METADATA).exists() else {}
        self.format: str = given.get("data_format", "hdf5")
        if self.format not in ("hdf5", "arrow", "parquet"):
            raise DataError(f"its data_format is {self.format!r}, and only hdf5, arrow and parquet can be read.")
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, key in _SPACES.items():
            if self.format != "hdf5" and given.get(key):
                self._shapes |= _shapes(name, jsonfile.parse_object(given[key], key))
        self.is_flat = self.format != "hdf5" and not all(map(given.get, _SPACES.values()))
        self.attributes = {key: given[key] for key in _ATTRIBUTES if given.get(key) is not None}
        self.total = count("total_episodes", given.get("total_episodes", 0))
        with contextlib.closing(self.open()) as storage:
            self.present = storage.numbers()
            self.own = self._episode_attributes(storage)
            self.columns = self._column_names(storage)
        limits.check("The number of missing episodes", self.total - len(self.present), _MOST_MISSING)
        # A subset may keep its episodes' numbers, so one is missing only if there are too few.
        self.missing = sorted(set(range(self.total)) - set(self.present)) if len(self.present) < self.total else []
        self.numbers = sorted([*self.present, *self.missing])
        self.per_episode, self.uneven = self._per_episode_fields()
        self.names = [*self.columns, IS_LAST, *self.per_episode]

    def open(self) -> Storage:
        if self.format == "hdf5":
            return hdf5.Hdf5Storage(self.folder)
        return TableStorage(self.folder, self.format, self._shapes)

    def _episode_attributes(self, storage: Storage) -> dict[int, dict[str, Any]]:
        found = {}
        for number in self.present:
            with contextlib.suppress(DataError):  # it is raised again in the episode's turn
                found[number] = storage.attributes(number)
        return found

    def _column_names(self, storage: Storage) -> list[str]:
        problems = []
        for number in self.present:
            try:
                return sorted(storage.columns(number, lambda name: False))
            except DataError as error:
                problems.append(str(error))
        raise DataError(f"it has no episode that can be read. {some(problems, 1) or 'Fetch the rest.'}")

    def _per_episode_fields(self) -> tuple[dict[str, Field], list[str]]:
        """The attributes that all episodes have, with one type, and the others."""
        keys = sorted({key for own in self.own.values() for key in own} - {"total_steps"})
        limits.check("The number of fields", len(keys), limits.FIELDS)
        fields = {key: _field(key, [own.get(key) for own in self.own.values()]) for key in keys}
        even = {key: field for key, field in fields.items() if field and key not in (*self.columns, IS_LAST)}
        is_set = {key for own in self.own.values() for key, value in own.items() if value not in (None, "None")}
        return even, [key for key in keys if key not in even and key in is_set]


def _field(key: str, values: list[Any]) -> Field | None:
    kinds = set(map(type, values))
    if kinds == {int}:
        # Seeds that Minari draws have 64 bits.
        dtype = np.uint64 if min(values) >= 0 and (key == "seed" or max(values) >= 1 << 63) else np.int64
        fits = np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max
        return Field(dtype, per_step=False) if fits else None
    if kinds <= {int, float}:
        return Field(np.float64, per_step=False)
    return Field(kinds.pop(), per_step=False) if kinds in ({bool}, {str}) and set(values) != {"None"} else None


def _shapes(name: str, space: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    limits.check("The nesting of spaces", name.count("/"), limits.NESTING)
    inner = space.get("subspaces", ())
    for key, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
        yield from _shapes(f"{name}/{key}", subspace)
    if space["type"] == "Box":
        yield name, tuple(count(f"A dimension of {name!r}", side) for side in space["shape"])
    elif space["type"] == "Discrete":
        yield name, ()
    elif space["type"] == "MultiDiscrete":
        yield name, np.shape(space["nvec"])
    elif space["type"] == "MultiBinary":
        yield name, tuple(count(f"A dimension of {name!r}", side) for side in np.ravel(space["n"]).tolist())
