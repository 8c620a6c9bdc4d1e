"""A replay buffer: arrays under `data/` with a row per step, and `meta/episode_ends`."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np

from converters.model.options import Options
from converters.readers.whole.reader import described
from converters.readers.wording import drop_flags
from converters.readers.zarr.array import Chunked
from converters.readers.zarr.description import Description, describe
from converters.readers.zarr.store import Store
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError, some

ENDS = "meta/episode_ends"
_CHUNK = re.compile(r"(c\.)?[0-9.]+")
_MOST_EPISODES = 1 << 22


def _document(store: Store, key: str) -> dict[str, Any]:
    return jsonfile.parse_object(store.read(key, limits.JSON_BYTES + 1) or b"", key)


def _attributes(store: Store, keys: list[str]) -> dict[str, Any]:
    if "zarr.json" in keys:
        return dict(_document(store, "zarr.json").get("attributes") or {})
    return _document(store, ".zattrs") if ".zattrs" in keys else {}


class Buffer:
    def __init__(self, store: Store) -> None:
        keys = store.names()
        self._documents = self._arrays(store, keys)
        if ENDS not in self._documents:
            raise DataError(
                f"it has no {ENDS}, so it is incomplete or no replay buffer. Its arrays are "
                f"{some(self._documents) or 'none'}. Write other layouts with pipeline.EpisodeWriter."
            )
        self.ends = self._ends(store)
        folders = {folder for folder, _, name in (key.rpartition("/") for key in keys) if _CHUNK.fullmatch(name)}
        self._filled = {path for path in self._documents if any(f"{f}/".startswith(f"{path}/") for f in folders)}
        self._undescribed = self._chunks_without_array(folders)
        per_step = [path for path in (*self._documents, *self._undescribed) if path.startswith("data/")]
        per_episode = [path for path in self._documents if self._is_per_episode(path)]
        self._paths = {path.removeprefix("data/"): path for path in per_step} | {path: path for path in per_episode}
        self.names = list(self._paths)
        self.unread = [path for path in self._documents if path != ENDS and path not in self._paths.values()]
        self.attributes = _attributes(store, keys)
        self.steps: dict[str, Description] = {}
        self.metadata: dict[str, Description] = {}
        self.rows = 0

    @staticmethod
    def _arrays(store: Store, keys: list[str]) -> dict[str, dict[str, Any]]:
        found = {}
        for key in sorted(set(keys)):
            path, _, name = key.rpartition("/")
            if name in (".zarray", "zarr.json") and (document := _document(store, key)).get("node_type") != "group":
                found[path] = document
                limits.check("The number of fields", len(found), limits.FIELDS)
        return found

    def _chunks_without_array(self, folders: set[str]) -> list[str]:
        """Copying with `*` leaves `.zarray` behind."""
        inside = tuple(f"{path}/" for path in self._documents)
        return sorted({"/".join(folder.split("/")[:2]) for folder in folders if not f"{folder}/".startswith(inside)})

    def _ends(self, store: Store) -> list[int]:
        about = describe(ENDS, self._documents[ENDS])
        if len(about.shape) != 1 or about.dtype.kind not in "iu" or not 0 < about.shape[0] <= _MOST_EPISODES:
            raise DataError(f"{ENDS} must list whole numbers, at least one, but is {about.dtype}{list(about.shape)}.")
        ends = Chunked(store, about).rows(0, about.shape[0]).astype(np.int64)
        if (falls := np.diff(ends, prepend=0) < 0).any():
            raise DataError(f"{ENDS} must rise, but falls to {ends[falls.argmax()]:,} at episode {falls.argmax()}.")
        limits.check("The number of steps", int(ends[-1]), limits.STEPS)
        return list(map(int, ends))

    def has_other_ends(self, store: Store) -> bool:
        name = "zarr.json" if self._documents[ENDS]["zarr_format"] == 3 else ".zarray"
        return _document(store, f"{ENDS}/{name}") != self._documents[ENDS]

    def _is_per_episode(self, path: str) -> bool:
        return path.startswith("meta/") and path != ENDS and self._documents[path]["shape"][:1] == [len(self.ends)]

    def choose(self, options: Options) -> None:
        """Looks closer at the arrays that are kept, so that dropping one gets round its faults."""
        problems = {}
        for name in filter(options.keeps, self.names):
            path = self._paths[name]
            try:
                with described(path):
                    (self.steps if path.startswith("data/") else self.metadata)[name] = self._described(path, options)
            except DataError as error:
                problems[name] = str(error)
        problems |= self._odd_lengths()
        if problems:
            raise DataError(f"{next(iter(problems.values()))} Pass {drop_flags(problems)} to convert the other arrays.")

    def _described(self, path: str, options: Options) -> Description:
        if path in self._undescribed:
            raise DataError("it has chunks, but its .zarray is missing.")
        about = describe(path, self._documents[path])
        if not about.shape:
            raise DataError("it has no time axis.")
        if about.holds_images and path not in self._filled and options.absent_chunks != "fill":
            raise DataError("all of its chunks are absent, as after an unfinished copy.")
        limits.check("The number of chunks in one step", math.prod(about.grid[1:]), limits.FIELDS * 16)
        return about

    def _odd_lengths(self) -> dict[str, str]:
        """All arrays may have too many rows, or too few, as when a recording was cut off."""
        lengths = Counter(about.shape[0] for about in self.steps.values())
        self.rows = self.ends[-1] if self.ends[-1] in lengths or len(lengths) != 1 else next(iter(lengths))
        return {
            name: f"{about.path} has {about.shape[0]:,} rows, but the episodes have {self.ends[-1]:,} steps."
            for name, about in self.steps.items()
            if about.shape[0] != self.rows
        }
