"""What loaders read for their transforms. A live observation's arrays cannot show it, so `Preprocessing` asks here."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from pipeline.base import arguments
from pipeline.base.kinds import KINDS, strictest
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform


class InputKey(NamedTuple):
    shape: tuple[int | None, ...] | None  # of one step, with None for a side that varies; None if it is unknown
    kind: str | None = None  # as `kind_to_keep` gives it
    goal_of: str | None = None  # the field whose transforms it follows

    def merged(self, other: "InputKey") -> "InputKey":
        """What holds for both."""
        shape = None
        if self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = tuple(
                ours if ours == theirs else None for ours, theirs in zip(self.shape, other.shape, strict=True)
            )
        return InputKey(shape, strictest(self.kind, other.kind), self.goal_of or other.goal_of)

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "InputKey":
        shape, kind, goal_of = (document[name] for name in cls._fields)
        arguments.choice("kind", kind, (None, *KINDS))
        if shape is not None:
            shape = tuple(None if side is None else arguments.integer("A side in a shape", side, 1) for side in shape)
        return cls(shape, kind, None if goal_of is None else arguments.names([goal_of])[0])


Inputs = Mapping[str, InputKey]

# Apart from the transforms, whose attributes are their settings and name a frame cache's entries.
_NOTED: weakref.WeakKeyDictionary[BatchTransform, Inputs] = weakref.WeakKeyDictionary()


def note_inputs(transforms: Iterable[BatchTransform], inputs: Inputs) -> None:
    """`transforms` are all that one source's keys go through."""
    for transform in transforms:
        if isinstance(transform, UserTransform):  # it may change any shape
            inputs = {name: key._replace(shape=None) for name, key in inputs.items()}
        else:
            known = _NOTED.get(transform, {})
            _NOTED[transform] = {**known, **{name: key.merged(known.get(name, key)) for name, key in inputs.items()}}


def inputs_of(transforms: Iterable[BatchTransform]) -> Inputs:
    """A transform that several sources share knows less than one source's own."""
    result: dict[str, InputKey] = {}
    for transform in transforms:
        for name, key in _NOTED.get(transform, {}).items():
            if name not in result or (key.shape is not None and None in (result[name].shape or ())):
                result[name] = key
    return result
