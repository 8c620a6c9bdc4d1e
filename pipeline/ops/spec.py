"""What a batch's arrays cannot show by themselves. The step that makes a key declares it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pipeline.base.dtypes import ValueType
from pipeline.base.kinds import PICTURE, kind_of

MASK = "_mask"
VALID = "_valid"
STRIDE = "_stride"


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


class KeySpec(NamedTuple):
    per_step: bool | None = None  # None if a user's transform has made the key, and it cannot be told
    time_major: bool = False
    mask: str | None = None  # the key that says where it has real data
    padded: bool = False  # whether that mask can be false in a real row
    blank: Any = None  # the zero of an object array, whose dtype says nothing about its items
    channels_first: bool | None = None  # of images; None unless a transform has said which
    is_reshaped: bool = False  # by a user's transform, so that two axes of a step need not be a picture
    from_files: bool = False  # whether it was decoded from image files, and no image transform has had it since
    kind: str | None = None  # of images, as `kind_to_keep` gives it

    def reshaped(self) -> "KeySpec":
        return self._replace(channels_first=None, is_reshaped=True)


_UNKNOWN = KeySpec()


class BatchSpec(NamedTuple):
    """Batches share it, so it never changes. `unread` names the source's fields that are not being read."""

    declared: Mapping[str, KeySpec]
    unread: tuple[str, ...] = ()

    def of(self, name: str) -> KeySpec:
        return self.declared.get(name, _UNKNOWN)

    def plus(self, keys: Mapping[str, KeySpec]) -> "BatchSpec":
        return BatchSpec({**self.declared, **keys}, self.unread)

    def only(self, names: Collection[str]) -> "BatchSpec":
        return BatchSpec({name: key for name, key in self.declared.items() if name in names}, self.unread)

    @property
    def has_time_major(self) -> bool:
        return any(key.time_major for key in self.declared.values())

    def advice_for(self, name: object) -> str | None:
        """How to get a key that the batch lacks, if the source has it."""
        if name not in self.unread:
            return None
        return f"{name!r} is stored, but is not being read. Name it, with the others, in Loader(fields=[...])."
