"""What a transform knows of a field's frames before it sees any."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipeline.base import axes, kinds
from pipeline.base.dtypes import ValueType, is_float
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import leading_axes, spec_of
from pipeline.ops.clips import Clips
from pipeline.ops.spec import MASK, KeySpec, mask_of


class Frames(NamedTuple):
    """A field as a clip of frames for each row. A height or width of None varies."""

    name: str
    leading: tuple[int, ...]  # the rows, and any axes between them and a frame's
    shape: tuple[Any, Any, Any]
    dtype: np.dtype[Any]
    channels_first: bool | None
    masked: Mapping[int, list[int]]  # by row, the frames of its clip that are padding, or of an absent camera
    is_bare: bool = False  # stored as height x width, and given an axis of one channel only while it is changed
    spec: KeySpec = KeySpec()
    cuts: list[int] | None = None  # the `edges`, if a stream's rows were cut into clips that each count as a row

    @classmethod
    def of_type(cls, batch: Mapping[str, Any], name: str, leading: tuple[int, ...], kind: ValueType) -> "Frames":
        first, middle, last = (*kind.shape, 1)[:3]
        layout = False if len(kind.shape) == 2 else spec_of(batch, name).channels_first
        masked = _masked_frames(batch, name, leading)
        return cls(
            name, leading, (first, middle, last), kind.dtype, layout, masked, len(kind.shape) == 2, spec_of(batch, name)
        )

    @classmethod
    def of_values(cls, batch: Mapping[str, Any], name: str, user: str, channels_last: bool) -> "Frames":
        """`user` names the transform, for the error if the values are no images of the kind that it needs."""
        values, known, spec = np.asarray(batch[name]), leading_axes(batch, name), spec_of(batch, name)
        if values.dtype == object:
            like = values.flat[0] if values.size else spec.blank
            if not isinstance(like, np.ndarray) or like.ndim != 3 or like.dtype == object:
                raise UsageError(f"{user} needs images (height, width, channels), but {name!r} holds none.")
            return cls.of_type(batch, name, values.shape, _varying_type(like, spec.blank))
        is_bare = values.ndim == known + 2 and (not known or (spec.per_step is not None and not spec.is_reshaped))
        # A user's (steps, height, width) must not pass for one image.
        may_have_steps = known == 1 and spec.per_step is None and spec.channels_first is None
        unclear = channels_last and may_have_steps and values.ndim == 4 and values.shape[3] > 4
        if unclear or (values.ndim < known + 3 and not is_bare):
            advice = (
                f"If its channels come first, put ChannelsLast({name!r}) before it. If it is steps of height x width, "
                "add a last axis of one channel."
                if unclear
                else "Name only image fields."
            )
            raise UsageError(
                f"{user} needs images (height, width, channels), but {name!r} holds {values.dtype} of shape "
                f"{values.shape[known:]}. {advice}"
            )
        own = 2 if is_bare else 3
        return cls.of_type(batch, name, values.shape[:-own], ValueType(values.dtype, values.shape[-own:]))

    def cut_into(self, clips: Clips) -> "Frames":
        slots = [row * self.per_clip + place for row, places in self.masked.items() for place in places]
        cut = self._replace(cuts=(clips.edges * math.prod(self.leading[2:])).tolist())
        return cut._replace(masked=cut.by_row(slots))

    def by_row(self, slots: Iterable[int]) -> dict[int, list[int]]:
        """The places of some frames in their clips."""
        edges, places = self.edges, dict[int, list[int]]()
        for slot in slots:
            row = bisect.bisect(edges, slot) - 1
            places.setdefault(row, []).append(slot - edges[row])
        return places

    @property
    def edges(self) -> list[int]:
        """The slot of each clip's first frame, and then the number of frames."""
        return self.cuts or list(itertools.islice(itertools.count(0, self.per_clip), self.rows + 1))

    @property
    def rows(self) -> int:
        return len(self.cuts) - 1 if self.cuts else self.leading[0] if self.leading else 1

    @property
    def per_clip(self) -> int:
        """The most frames that a clip has."""
        return math.prod(self.leading[1:])

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[0], self.shape[1]

    @property
    def channels(self) -> int:
        return int(self.shape[2])

    @property
    def may_be_blended(self) -> bool:
        """A picture that a transform has scaled or cast is still one. What was stored otherwise has its kind."""
        may_be_cast = is_float(self.dtype) or (self.shape[2] == 3 and self.dtype.itemsize != 2)
        pixel = ValueType(np.dtype(np.uint8) if may_be_cast else self.dtype, (None, None, self.shape[2]))
        return kinds.may_be_blended(self.name, pixel, self.spec.kind)

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.leading + (self.size if self.is_bare else self.shape)

    def sized(self, size: tuple[int, int]) -> "Frames":
        return self._replace(shape=(*size, self.channels))

    def empty(self, count: int) -> Array:
        return np.empty((count, *self.shape), self.dtype)

    def check_channels_last(self, user: str) -> None:
        if self.channels_first or (self.channels_first is None and axes.looks_channels_first(self.shape)):
            doubt = "" if self.channels_first else " If they are right as they are, give that `already=True`."
            raise UsageError(
                f"{user} needs images as (height, width, channels), but those of {self.name!r} are {self.shape}, with "
                f"the channels first. Put ChannelsLast({self.name!r}) before it.{doubt}"
            )
        if self.shape[2] is None:
            raise UsageError(f"{user} needs one number of channels, but the last axis of {self.name!r} varies.")

    def check_one_size(self, user: str) -> None:
        if self.varies:
            raise UsageError(
                f"{user} needs images of one size, but those of {self.name!r} vary. Put a Resize or a crop before it."
            )


def _varying_type(like: Array, blank: Any) -> ValueType:
    """A stored field's blank value has a side of 0 wherever its frames vary."""
    sides = blank.shape if isinstance(blank, np.ndarray) and not blank.size else (0, 0, like.shape[2])
    return ValueType(like.dtype, tuple(side or None for side in sides))


def _masked_frames(batch: Mapping[str, Any], name: str, leading: tuple[int, ...]) -> dict[int, list[int]]:
    own = spec_of(batch, name).mask
    key = next((key for key in (mask_of(name), own, MASK) if key in batch), None)
    mask = np.asarray(batch[key]) if key else None
    if mask is None or not mask.ndim or mask.shape != leading[: mask.ndim] or mask.all():
        return {}
    real = mask.astype(bool).reshape(len(mask), -1).repeat(math.prod(leading[mask.ndim :]), axis=1)
    masked: dict[int, list[int]] = {}
    for row, place in np.argwhere(~real).tolist():
        masked.setdefault(row, []).append(place)
    return masked
