"""The episodes of several sources, in turn."""

from collections.abc import Sequence

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sources.backing import Backing, executors_of, in_turn
from pipeline.store.format.fields import Field
from pipeline.store.read.reader import Reader
from pipeline.store.read.request import Reading, Request
from pipeline.store.read.store import Store


class Concatenation(Backing):
    def __init__(self, parts: Sequence[Backing]) -> None:
        # A dataset without episodes may never have learnt its fields.
        first = next((part for part in parts if len(part)), parts[0])
        for part in filter(len, parts):
            _check_agreement(first, part)
        self._given = parts
        self._parts = [leaf for part in parts if len(part) for leaf in _leaves(part)] or [first]
        self._readers, self._reader_of, self._numbers = _shared_readers(self._parts)
        self._firsts = np.cumsum([0, *map(len, self._parts)])
        self.path, self.fields = " + ".join(part.path for part in parts), first.fields
        self.executor = executors_of(parts)
        self.attributes = {
            name: value
            for name, value in first.attributes.items()
            if all(name in part.attributes and part.attributes[name] == value for part in self._parts)
        }

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def lengths(self) -> Array:
        return np.concatenate([part.lengths for part in self._parts])

    @property
    def ids(self) -> Array:
        return np.concatenate([part.ids for part in self._parts])

    @property
    def fps(self) -> Array:
        return np.concatenate([part.fps for part in self._parts])

    @property
    def earlier_sizes(self) -> list[int]:
        firsts = self._firsts[:-1].tolist()
        return [
            first + size for first, part in zip(firsts, self._parts, strict=True) for size in (0, *part.earlier_sizes)
        ]

    def plan(self, request: Request) -> Reading:
        chosen, numbers = self._reader_of[request.episodes], self._numbers[request.episodes]
        if len(self._readers) == 1:
            return self._readers[0].plan(request.renumbered(numbers))
        # Each fills its own rows, and leaves the others alone.
        own = {reader: np.where(chosen == reader, numbers, -1) for reader in sorted(set(chosen.tolist()) - {-1})}
        return in_turn([self._readers[reader].plan(request.renumbered(rows)) for reader, rows in own.items()])

    def scales(self, field: str) -> bool:
        return all(reader.scales(field) for reader in self._readers)

    def has_record_per_step(self, field: str) -> bool:
        return all(part.has_record_per_step(field) for part in self._parts)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def __reduce__(self) -> tuple[type["Concatenation"], tuple[Sequence[Backing]]]:
        return Concatenation, (self._given,)


def _leaves(part: Backing) -> list[Backing]:
    return part._parts if isinstance(part, Concatenation) else [part]


def _shared_readers(parts: Sequence[Backing]) -> tuple[list[Backing | Reader], Array, Array]:
    """Datasets that are laid out alike get one reader, so that a batch is one read however many there are.

    Also returns each episode's reader and its number there, each with a last entry for the episode -1.
    """
    alike: dict[object, list[tuple[int, Store, Array]]] = {}
    readers: list[Backing | Reader] = []
    places: dict[int, tuple[int, Array]] = {}
    for number, part in enumerate(parts):
        if found := part.in_store():
            store = found[0]
            kind = type(store.directory), store.cache, store.layout.groups, frozenset(store.layout.fields.items())
            alike.setdefault(kind, []).append((number, *found))
        else:
            places[number] = len(readers), np.arange(len(part))
            readers.append(part)
    for members in alike.values():
        stores = list(dict.fromkeys(store for _, store, _ in members))
        firsts = dict(zip(stores, np.cumsum([0, *(len(store.table) for store in stores)]), strict=False))
        places |= {number: (len(readers), firsts[store] + episodes) for number, store, episodes in members}
        readers.append(Reader(stores))
    reader_of, numbers = zip(*(places[number] for number in range(len(parts))), strict=True)
    reader_of_episode = np.repeat(reader_of, [len(part) for part in parts])
    return readers, np.append(reader_of_episode, -1), np.concatenate([*numbers, [-1]])


def _check_agreement(first: Backing, other: Backing) -> None:
    for name in {**first.fields, **other.fields}:
        ours, theirs = _kind(first.fields.get(name)), _kind(other.fields.get(name))
        if ours != theirs:
            raise UsageError(
                f"{name!r} is {ours} in {first.path}, but {theirs} in {other.path}. concat needs the same fields; a "
                "Mixture takes sources that differ."
            )


def _kind(field: Field | None) -> str:
    return f"{field.type_name} per {'step' if field.per_step else 'episode'}" if field else "missing"
