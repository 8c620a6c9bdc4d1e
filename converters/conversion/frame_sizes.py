"""`--resize`: which fields hold frames, and where their height and width lie."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.model.refusals import Fix, Question
from pipeline.base.errors import UsageError
from pipeline.base.kinds import is_named_as_depth, is_named_as_labels
from pipeline.base.resizing import FITS, resize
from pipeline.base.types import Array
from pipeline.store.toolkit import Field, conform, decoded, shapes_of

Size = tuple[int | None, int | None]

_FEW_CHANNELS, _MOST_CHANNELS = 4, 32  # of one picture, and of a stack of them
_SMALLEST_FRAME = 16  # a side; anything smaller is more likely a matrix
_MOST_LABELS, _LOOKED_AT = 32, 8
_SAME_ASPECT = 0.02  # as 854x480 is to 1280x720
_FITS = (
    Fix("to cut off what juts out", fit="crop"),
    Fix("to add black borders", fit="pad"),
    Fix("to distort them", fit="stretch"),
)


class FrameAxes(NamedTuple):
    """A field seen as pictures. Their width follows their height, and any other axes count as channels."""

    field: Field
    height_axis: int

    @classmethod
    def of(cls, field: Field) -> "FrameAxes | None":
        """None unless one end of the shape is few enough to be channels.

        `axes.looks_channels_first` picks the likelier reading of what is known to be an image. Here a field may be
        none, and the choice decides what is stored, which `verify` must find again in datasets of any release.
        """
        sides = [math.inf if side is None else side for side in field.shape]
        if not field.is_numeric or len(sides) < 2 or 0 in sides:
            return None
        if len(sides) == 2:
            return cls(field, 0)
        first, middle, last = sides[-3:]
        if last <= _FEW_CHANNELS or (last <= _MOST_CHANNELS and last < min(first, middle)):
            return cls(field, len(sides) - 3)
        is_channels_first = first <= _MOST_CHANNELS and first < min(middle, last)
        return cls(field, len(sides) - 2) if is_channels_first else None

    @property
    def size(self) -> Size:
        return self.field.shape[self.height_axis], self.field.shape[self.height_axis + 1]

    @property
    def is_plane(self) -> bool:
        shape = self.field.shape
        return all(side == 1 for side in (*shape[: self.height_axis], *shape[self.height_axis + 2 :]))

    @property
    def is_large(self) -> bool:
        return self._has_sides_from(_SMALLEST_FRAME)

    def _has_sides_from(self, least: int) -> bool:
        return all(side is None or side >= least for side in self.size)

    def are_surely_frames(self, name: str, image_sizes: Collection[Size]) -> bool:
        """Whether a size that was given without a field's name is meant for it."""
        if self.field.is_image:
            return True
        if len(self.field.shape) > 3 or not self._has_sides_from(_FEW_CHANNELS + 1):
            return False
        if self.field.dtype.name in ("uint8", "uint16") and (self.is_large or self.height_axis):
            return True
        is_named_so = is_named_as_depth(name) or (
            is_named_as_labels(name) and self.is_large and self.field.dtype.kind in "iu"
        )
        return self.is_plane and (bool(is_named_so) or self.size in image_sizes)

    def have_few_values(self, name: str, value: Any) -> bool:
        """Whether grey frames look like ids. Rendered colour frames have few values as well, so they never do."""
        if self.field.dtype != np.uint8 or not self.is_plane or not self.is_large:
            return False
        some = value[:: max(1, len(value) // _LOOKED_AT)] if self.field.per_step else value
        frames = decoded(conform(name, some, self._any_size), self.field)
        return 1 < len(set().union(*(np.unique(frame).tolist() for frame in frames))) <= _MOST_LABELS

    def sizes_in(self, name: str, value: Any) -> list[tuple[int, ...]]:
        """Each once, in order, and without decoding."""
        checked = conform(name, value, self._any_size)
        sizes = (own[self.height_axis : self.height_axis + 2] for own in shapes_of(checked))
        return [size for size in dict.fromkeys(sizes) if 0 not in size]

    @property
    def _any_size(self) -> Field:
        return replace(self.field, shape=self._shape_with((None, None)))

    def _shape_with(self, size: Size) -> tuple[Any, ...]:
        return (*self.field.shape[: self.height_axis], *size, *self.field.shape[self.height_axis + 2 :])

    def resized(self, name: str, value: Any, size: tuple[int, int], method: str, fit: str) -> Any:
        if None in self._shape_with(size):
            raise no_frames(name, self.field)
        checked = conform(name, value, self._any_size)
        result = np.zeros((len(checked), *self._shape_with(size)), self.field.dtype)
        for place, frame in enumerate(decoded(checked, self.field)):
            pixels, target = self._channels_last(frame), self._channels_last(result[place])
            if not pixels.size:
                continue
            box, (height, width) = FITS[fit](pixels.shape[0], pixels.shape[1], size)
            top, left = (size[0] - height) // 2, (size[1] - width) // 2
            target = target[top : top + height, left : left + width]
            target[...] = resize(pixels.reshape(*pixels.shape[:2], -1), (height, width), method, box).reshape(
                target.shape
            )
        return result if self.field.per_step else result[0]

    def _channels_last(self, frame: Array) -> Array:
        return np.moveaxis(frame, (self.height_axis, self.height_axis + 1), (0, 1))


def may_be_frames(field: Field) -> bool:
    """Whether a user could have expected it to be resized."""
    return field.is_numeric and sum(side is not None and side >= _SMALLEST_FRAME for side in field.shape) > 1


def check_aspect(name: str, size: tuple[int, ...], first: tuple[int, ...]) -> None:
    """Frames that are all stretched alike may be what the user wants. Others would be distorted against each other."""
    if abs(math.log(size[0] * first[1] / (size[1] * first[0]))) > _SAME_ASPECT:
        raise Question(
            f"{name!r} has frames of {size[0]}x{size[1]}, and others of {first[0]}x{first[1]}. They differ in aspect "
            "ratio, so resizing would squash some.",
            fixes=_FITS,
            remedy="Without --resize, each video or photo keeps its size.",
        )


def no_frames(name: str, field: Field) -> UsageError:
    return UsageError(
        f"--resize needs frames, as height x width with any channels before or after, but {name!r} is "
        f"{field.type_name}."
    )
