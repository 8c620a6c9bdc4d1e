"""What a batch's arrays cannot show by themselves. The step that makes a key declares it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.dtypes import ValueType
from pipeline.base.kinds import PICTURE, kind_of
from pipeline.base.types import Array

MASK = "_mask"
VALID = "_valid"
STRIDE = "_stride"
DISTANCE = "_distance/"  # before a goal's name


def mask_of(field: str) -> str:
    return f"{MASK}/{field}"


def dimensions_of(field: str) -> str:
    """The key that says which dimensions of a padded vector are real."""
    return f"_dims/{field}"


def blank_of(kind: ValueType) -> Any:
    """The `blank` of a key that holds such values."""
    return None if kind.is_fixed or 0 in kind.shape else kind.blank((1,)).flat[0]


def kind_to_keep(name: str, stored: ValueType, stated: str | None) -> str | None:
    """Labels and depth stay so under any later name or dtype. A field that only seems a picture may yet be renamed."""
    if not stored.is_numeric or len(stored.shape) < 2 or stated:
        return stated
    return None if (kind := kind_of(name, stored)) == PICTURE else kind


def zero_of(dtype: np.dtype[Any], blank: Any) -> Array:
    zero = np.zeros((), dtype)
    if zero.dtype == object:
        zero.fill("" if blank is None else blank)
    return zero


class KeySpec(NamedTuple):
    per_step: bool | None = None  # None if a user's transform has made the key, and it cannot be told
    time_major: bool = False
    mask: str | None = None  # the key that says where it has real data
    padded: bool = False  # whether that mask can be false in a real row
    has_added_steps: bool = False  # whether it can be so for stored steps, which nobody recorded
    pads_with_zeros: tuple[bool, ...] = ()  # by source, where `pad` goes by field; otherwise the batch's holds
    absent: tuple[bool, ...] = ()  # by a mixture's source, whether it lacks the key
    real_size: tuple[int, ...] = ()  # by source: the last axis before a `PadVector` that left no mask
    lost_marks: tuple[str, ...] = ()  # the mask or `_dims` that it may need, which a user's transform did not make
    blank: Any = None  # the zero of an object array, whose dtype says nothing about its items
    channels_first: bool | None = None  # of images; None unless a transform has said which
    is_reshaped: bool = False  # by a user's transform, so that two axes of a step need not be a picture
    from_files: bool = False  # whether it was decoded from image files, and no image transform has had it since
    kind: str | None = None  # of images, as `kind_to_keep` gives it

    def reshaped(self) -> "KeySpec":
        return self._replace(channels_first=None, is_reshaped=True)


_UNKNOWN = KeySpec()


class GoalLink(NamedTuple):
    """Ties a goal's key to that of its field. The two sets hold families of transforms, such as "scaling"."""

    goal: str
    field: str
    followed: frozenset[str] = frozenset()  # those that it went through with its field
    own: frozenset[str] = frozenset()  # those that named it without its field
    scalings: tuple[Any, ...] = ()  # each `Scaling` that it went through with its field


class BatchSpec(NamedTuple):
    """Batches share it, so it never changes."""

    declared: Mapping[str, KeySpec]
    unread: tuple[str, ...] = ()  # the source's fields that are not being read
    pads_with_zeros: tuple[bool, ...] = ()  # by source, whether any field does, if that is known
    goals: Mapping[str, GoalLink] = {}  # by key
    step_shapes: frozenset[tuple[int, ...]] = frozenset()  # (steps, ...) of all that users' transforms were given

    def of(self, name: str) -> KeySpec:
        return self.declared.get(name, _UNKNOWN)

    def plus(self, keys: Mapping[str, KeySpec]) -> "BatchSpec":
        return BatchSpec({**self.declared, **keys}, *self[1:])

    def only(self, names: Collection[str]) -> "BatchSpec":
        return BatchSpec({name: key for name, key in self.declared.items() if name in names}, *self[1:])

    @property
    def has_time_major(self) -> bool:
        return any(key.time_major for key in self.declared.values())

    def advice_for(self, name: object) -> str | None:
        """How to get a key that the batch lacks, if the source has it."""
        if name not in self.unread:
            return None
        return f"{name!r} is stored, but is not being read. Name it, with the others, in Loader(fields=[...])."
