"""The episodes of several sources, in turn."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.base import joints
from pipeline.base.errors import UsageError
from pipeline.base.kinds import strictest
from pipeline.sources.table import EpisodeTable, Segment
from pipeline.store.format.fields import Field, can_vary_later, with_any_size
from pipeline.store.read.datasets import DatasetGroup


def concatenated(tables: Sequence[EpisodeTable]) -> EpisodeTable:
    """Datasets that are laid out alike share a segment, so that a batch is one read however many there are."""
    # A dataset without episodes may never have learnt its fields.
    filled = [table for table in tables if len(table)] or tables[:1]
    first, size, earlier, added = filled[0], 0, [], []
    total = sum(map(len, filled))
    varying = [name for name in first.fields if _differ_only_in_size([own.fields.get(name) for own in filled])]
    alike: dict[object, list[tuple[int, Segment]]] = {}
    for table in filled:
        _check_agreement(first, table, varying)
        for segment in table.segments:
            alike.setdefault(_kind_of(segment), []).append((size, segment))
        earlier += [size + own for own in (0, *table.earlier_sizes)]
        around = size, total - size - len(table)
        added += [replace(own, places=np.pad(own.places, around, constant_values=-1)) for own in table.added]
        size += len(table)
    attributes = {
        name: value
        for name, value in first.attributes.items()
        if all(name in table.attributes and table.attributes[name] == value for table in filled)
    }
    if joints.NAMES not in attributes and (names := joints.agreed(table.attributes for table in filled)):
        attributes[joints.NAMES] = names
    segments = tuple(_merged(members, size) for members in alike.values())
    fields = {
        name: replace(
            with_any_size(field) if name in varying else field,
            kind=strictest(*(table.fields[name].kind for table in filled)),
        )
        for name, field in first.fields.items()
    }
    path = " + ".join(table.path for table in tables)
    return EpisodeTable(segments, size, path, fields, attributes, tuple(earlier), tuple(added))


def check_joint_order(tables: Sequence[EpisodeTable]) -> None:
    filled = [table for table in tables if len(table)]
    for name, field in filled[0].fields.items() if filled else ():
        named = ((table.path, joints.names_of(table.attributes, name, field)) for table in filled)
        if problem := joints.disagreement(name, named):
            raise UsageError(
                f"{problem} Use a Mixture, with a function in its `transforms` that lines them up. If only the names "
                "are wrong, correct them with source.with_attributes({'names': ...})."
            )


def _kind_of(segment: Segment) -> object:
    store = segment.datasets.stores[0]
    layout = store.layout.groups, frozenset(store.layout.fields.items())
    return type(store.directory), store.cache, layout, segment.fields, segment.side


def _merged(members: list[tuple[int, Segment]], size: int) -> Segment:
    """Each member comes with the number that its table's first episode gets."""
    first = members[0][1]
    stores = list(dict.fromkeys(store for _, segment in members for store in segment.datasets.stores))
    datasets = first.datasets if stores == list(first.datasets.stores) else DatasetGroup(stores)
    first_of = dict(zip(stores, datasets.firsts, strict=False))
    episodes = np.full(size + 1, -1)
    for start, segment in members:
        numbers, old = segment.numbers(), segment.datasets
        shifts = np.array([first_of[store] for store in old.stores]) - old.firsts[:-1]
        own = (numbers >= 0).nonzero()[0]
        episodes[start + own] = numbers[own] + shifts[old.owners(numbers[own])]
    is_in_order = np.array_equal(episodes[:-1], np.arange(len(datasets.table)))
    return replace(first, datasets=datasets, episodes=None if is_in_order else episodes)


def _differ_only_in_size(fields: Sequence[Field | None]) -> bool:
    """As videos and photos may. Arrays that each have one size are more likely a mistake."""
    images = [own for own in fields if own and own.is_image and own.per_step]
    if len(images) < len(fields) or len({own.shape for own in images}) == 1:
        return False
    is_usual = any(can_vary_later(own) or not own.is_fixed for own in images)
    return is_usual and len({with_any_size(own).type_name for own in images}) == 1


def _check_agreement(first: EpisodeTable, other: EpisodeTable, varying: Sequence[str]) -> None:
    for name in {**first.fields, **other.fields}:
        ours, theirs = _kind(first.fields.get(name)), _kind(other.fields.get(name))
        if ours != theirs and name not in varying:
            raise UsageError(
                f"{name!r} is {ours} in {first.path}, but {theirs} in {other.path}. concat needs the same fields; a "
                "Mixture takes sources that differ. Or add a per-episode field with source.with_columns."
            )


def _kind(field: Field | None) -> str:
    return f"{field.type_name} per {'step' if field.per_step else 'episode'}" if field else "missing"
