"""`EpisodeSource`."""

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pipeline.base import arguments, hashing
from pipeline.base.errors import DataError, RangeError, UsageError
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, locate
from pipeline.sampling import splits
from pipeline.statistics import compute
from pipeline.statistics.results import Statistics
from pipeline.store.format.fields import Field
from pipeline.store.read.reader import Store


class EpisodeSource:
    """Random access to the episodes of a dataset, at a path or an fsspec URL. It is a Grain data source."""

    def __init__(self, path: PathLike | Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._store = Store(locate(path, storage_options))
        self._selection: Array | None = None
        self._lineage: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return self._store.directory.path

    @property
    def fields(self) -> dict[str, Field]:
        return dict(self._store.layout.fields)

    @property
    def attributes(self) -> dict[str, Any]:
        """What the writer was given as `attributes`."""
        return copy.deepcopy(self._store.manifest.attributes)

    @cached_property
    def lengths(self) -> Array:
        return self._from_table("length")

    @cached_property
    def ids(self) -> Array:
        """Each episode's uint64 id."""
        return self._from_table("id")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the ids and lengths in order. The path and the codecs play no part."""
        return hashing.digest(self.ids, self.lengths)

    def _from_table(self, name: str) -> Array:
        column = self._store.table[name]
        result: Array = column.copy() if self._selection is None else column[self._selection]
        result.flags.writeable = False
        return result

    def __len__(self) -> int:
        return len(self._store.table if self._selection is None else self._selection)

    def __repr__(self) -> str:
        # grain.DataLoader compares this text when it restores a state.
        return f"EpisodeSource(episodes={len(self)}, fingerprint={self.fingerprint})"

    def __getitem__(self, episode: int) -> dict[str, Any]:
        return self.read(episode)

    def read(
        self, episode: int, start: int = 0, stop: int | None = None, fields: str | Iterable[str] | None = None
    ) -> dict[str, Any]:
        """Steps `start` to `stop - 1` of an episode, with its per-episode fields. No other step is read."""
        episode = arguments.integer("The episode's number", episode)
        if not -len(self) <= episode < len(self):
            raise RangeError(f"There is no episode {episode}: the source has {len(self):,}.")
        length = int(self.lengths[episode])
        start, stop = arguments.integer("start", start), length if stop is None else arguments.integer("stop", stop)
        if not 0 <= start <= stop <= length:
            raise RangeError(f"Cannot read steps {start} to {stop} of episode {episode}, which has {length:,}.")
        known, steps = self._store.layout.fields, np.arange(start, stop)[None]
        names = known if fields is None else arguments.names(fields, known)
        wanted = {name: steps if known[name].per_step else None for name in names}
        values, _ = self.gather(np.array([episode % len(self)]), wanted)
        return {name: value[0] for name, value in values.items()}

    def gather(self, episodes: Array, steps: Mapping[str, Array | None]) -> tuple[dict[str, Array], int]:
        """Reads many windows at once, and counts the bytes that took.

        `steps[name]` is an int64 array with a row of step numbers for each episode, or None for a per-episode field.
        """
        if len(episodes) and not 0 <= episodes.min() <= episodes.max() < len(self):
            raise RangeError(f"Episode numbers must lie in range({len(self)}).")
        lengths = self.lengths[episodes][:, None].view(np.uint64)
        for wanted in {id(wanted): wanted for wanted in steps.values() if wanted is not None}.values():
            if wanted.dtype != np.int64 or (wanted.view(np.uint64) >= lengths).any():
                raise RangeError("Step numbers must be int64 and lie inside their episodes.")
        return self._store.read(episodes if self._selection is None else self._selection[episodes], steps)

    def column(self, field: str) -> Array:
        """A per-episode field for all episodes at once. No step is read."""
        known = self._store.layout.fields
        arguments.choice("field", field, known)
        if known[field].per_step:
            raise UsageError(f"{field!r} has a value per step. Only per-episode fields are columns; use source.read.")
        return self.gather(np.arange(len(self)), {field: None})[0][field]

    def select(self, indices_or_mask: ArrayLike) -> Self:
        """A view of some episodes, in the order given. It is a source itself."""
        chosen = np.asarray(indices_or_mask)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
            raise UsageError(f"select takes a list of episode numbers or a mask, not {chosen.dtype}{chosen.shape}.")
        if chosen.dtype == bool:
            if len(chosen) != len(self):
                raise UsageError(f"The mask has {len(chosen):,} entries, but the source has {len(self):,} episodes.")
            chosen = chosen.nonzero()[0]
        if len(outside := chosen[(chosen >= len(self)) | (chosen < -len(self))]):
            raise RangeError(f"There is no episode {outside[0]}: the source has {len(self):,}.")
        view = object.__new__(type(self))
        view._store, view._lineage = self._store, self._lineage
        view._selection = (np.arange(len(self)) if self._selection is None else self._selection)[chosen.astype(int)]
        return view

    def split(self, fractions: Mapping[str, float], seed: int = 0, by: str | None = None) -> dict[str, Self]:
        """Disjoint views. An episode's split follows from its id alone, or from its value of the field `by`."""
        keys = self.ids if by is None else splits.group_keys(self.column(by))
        views = {name: self.select(mask) for name, mask in splits.assign(keys, fractions, seed, self._lineage).items()}
        for name, view in views.items():
            view._lineage += (name,)
        return views

    def stats(self, fields: str | Iterable[str] | None = None, *, frames: int = 1000, seed: int = 0) -> Statistics:
        """Statistics of the named fields; by default of all numeric ones but images. Images use `frames` samples."""
        return compute.statistics(self, fields, frames, seed)

    def close(self) -> None:
        """Closes the shards that are open. The source stays usable, and opens them again when it must."""
        self._store.files.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Location, str, Array | None, tuple[str, ...]]:
        return self._store.directory, self._store.manifest.checksum, self._selection, self._lineage

    def __setstate__(self, state: tuple[Location, str, Array | None, tuple[str, ...]]) -> None:
        directory, checksum, self._selection, self._lineage = state
        self._store = Store(directory)
        if self._store.manifest.checksum != checksum:
            raise DataError(f"{directory} was replaced after this source was opened. Open it again.")
