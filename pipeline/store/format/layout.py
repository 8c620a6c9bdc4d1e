"""Which fields share records, and in which order an episode's records lie."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.dtypes import TEXT, frame_axes
from pipeline.base.lazy import cached_property
from pipeline.base.types import Array
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format import container
from pipeline.store.format.fields import Field, can_vary_later, check_names, with_any_size

OFFSETS = "offsets"  # the codec of a group that says where the records of other groups lie
ENTRY_BYTES = 16  # a payload's offset from the start of the episode and its size, as two int64
_SMALL_FIELD = 1024
_RECORD = 4096
_OFFSETS_RECORD = 1024


@dataclass(frozen=True)
class Group:
    """Fields whose values are interleaved step by step. `step_bytes` is 0 where a step's size varies."""

    fields: tuple[str, ...]
    codec: str
    per_step: bool
    step_bytes: int
    steps_per_record: int

    @property
    def is_indexed(self) -> bool:
        """Whether its records vary in size, so that an offsets group lists them."""
        return self.codec != OFFSETS and (CODECS[self.codec].compresses or not self.step_bytes)

    def extent(self, lengths: Array) -> Array:
        """The logical bytes that a fixed-size group takes in episodes of these lengths."""
        steps = lengths if self.per_step else np.ones_like(lengths)
        return container.extent(steps, self.step_bytes, self.steps_per_record)


@dataclass(frozen=True)
class Layout:
    """Groups come in the order in which they are stored, fixed-size ones first."""

    fields: dict[str, Field]
    groups: tuple[Group, ...]

    @classmethod
    def for_fields(cls, fields: Mapping[str, Field], compress_together: Mapping[str, int]) -> "Layout":
        check_names(fields)
        groups: list[Group] = []
        small: list[str] = []

        def flush() -> None:
            if small:
                groups.append(_group(small, fields))
                small.clear()

        # Sorted, so that writers that were given the fields in different orders agree.
        for name, field in sorted(fields.items()):
            if _is_column(field) or (field.is_fixed and not field.nbytes):
                continue
            if _shares_records(field):
                if field.nbytes + sum(fields[other].nbytes for other in small) > _RECORD:
                    flush()
                small.append(name)
            else:
                groups.append(_group([name], fields, compress_together.get(name, 1)))
        flush()
        indexed = [group for group in groups if group.is_indexed]
        for per_step in (True, False):
            if names := tuple(group.fields[0] for group in indexed if group.per_step == per_step):
                width = ENTRY_BYTES * len(names)
                groups.append(Group(names, OFFSETS, per_step, width, max(1, _OFFSETS_RECORD // width)))
        return cls(dict(fields), (*(group for group in groups if not group.is_indexed), *indexed))

    @cached_property
    def group_of(self) -> dict[str, Group]:
        return {name: group for group in self.groups if group.codec != OFFSETS for name in group.fields}

    @cached_property
    def columns(self) -> list[str]:
        """The per-episode fields that live in the index."""
        return [name for name, field in self.fields.items() if not field.per_step and name not in self.group_of]

    @cached_property
    def varying_frames(self) -> dict[str, tuple[int, int]]:
        """The axes of the height and the width, of each field in which one of them varies."""
        axes = {name: own for name, field in self.fields.items() if (own := frame_axes(field))}
        return {name: own for name, own in axes.items() if None in (self.fields[name].shape[axis] for axis in own)}

    def with_kinds(self, kinds: Mapping[str, str | None]) -> "Layout":
        """A kind changes no stored byte."""
        fields = {name: replace(field, kind=kinds.get(name, field.kind)) for name, field in self.fields.items()}
        return Layout(fields, self.groups)

    def with_any_size(self, names: Collection[str]) -> "Layout":
        """Changes no stored byte either."""
        assert all(can_vary_later(self.fields[name]) for name in names)
        fields = {name: with_any_size(field) if name in names else field for name, field in self.fields.items()}
        changed = [self.group_of[name] for name in names]
        return Layout(fields, tuple(replace(own, step_bytes=0) if own in changed else own for own in self.groups))

    def to_json(self) -> dict[str, Any]:
        fields = [{"name": name, **field.to_json()} for name, field in self.fields.items()]
        return {"fields": fields, "groups": [asdict(group) for group in self.groups]}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Layout":
        fields = {f["name"]: Field.from_json(f) for f in document["fields"]}
        check_names(fields)
        groups = tuple(Group(**{**group, "fields": tuple(group["fields"])}) for group in document["groups"])
        layout = cls(fields, groups)
        layout._check()
        return layout

    def _check(self) -> None:
        for group in self.groups:
            steps = arguments.integer("steps_per_record", group.steps_per_record, 1)
            size = steps * arguments.integer("step_bytes", group.step_bytes, 0)
            limits.check("The size in bytes of a record", size, limits.VALUE_BYTES)
            if not self._matches_its_fields(group):
                raise ValueError(f"the group of {group.fields} does not match its fields")
        if not self._covers_the_fields():
            raise ValueError("the groups do not cover the fields")

    def _matches_its_fields(self, group: Group) -> bool:
        if group.codec == OFFSETS:
            return group.step_bytes == ENTRY_BYTES * len(group.fields) > 0
        model = _group(list(group.fields), self.fields)
        if replace(model, steps_per_record=group.steps_per_record) != group:
            return False
        members = [self.fields[name] for name in group.fields]
        one_step_each = not group.step_bytes or _has_a_step_per_record(members[0])
        if one_step_each and group.steps_per_record > 1:
            return False
        return len(members) == 1 or all(f.is_fixed and f.per_step and not f.coder.compresses for f in members)

    def _covers_the_fields(self) -> bool:
        indexed = sorted((group.fields[0], group.per_step) for group in self.groups if group.is_indexed)
        located = sorted((name, g.per_step) for g in self.groups if g.codec == OFFSETS for name in g.fields)
        stored = {name for name, f in self.fields.items() if f.per_step and (f.nbytes or not f.is_fixed)}
        order = [group.is_indexed for group in self.groups]
        return indexed == located and stored <= set(self.group_of) and order == sorted(order)


def _has_a_step_per_record(field: Field) -> bool:
    return field.coder.holds_images or field.coder.holds_video


def _shares_records(field: Field) -> bool:
    is_small = 0 < field.nbytes <= _SMALL_FIELD
    return field.per_step and is_small and not field.coder.compresses and not field.is_image


def _is_column(field: Field) -> bool:
    # A column is loaded whole, so images and other bulky values stay in the shards.
    small = field.is_fixed and field.nbytes <= _RECORD and not field.coder.holds_images
    return not field.per_step and (small or field.dtype == TEXT)


def _group(names: list[str], fields: Mapping[str, Field], together: int = 1) -> Group:
    first = fields[names[0]]
    size = sum(fields[name].nbytes for name in names)
    steps = 1
    if size and first.per_step and not _has_a_step_per_record(first):
        steps = max(1, _RECORD // size, min(together, limits.VALUE_BYTES // size) if first.coder.compresses else 1)
    return Group(tuple(names), first.codec, first.per_step, size, steps)
