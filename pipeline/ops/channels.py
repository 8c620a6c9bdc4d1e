"""Transforms that move the channel axis."""

from collections.abc import Iterable

from pipeline.base import arguments, axes
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.stage import Stage, View
from pipeline.ops.frames.transform import FrameTransform


class ChannelsLast(FrameTransform):
    """Turns (channels, height, width) into (height, width, channels), which the other image transforms need.

        ChannelsLast("pixels")

    Frames that are plainly that way already stay as they are.

    Args:
        fields: The name of an image field, or several.
        already: Move nothing, and only vouch for frames whose shape makes their channels look first.
    """

    is_random = needs_channels_last = False
    takes_varying_sizes = is_cacheable = True

    def __init__(self, fields: str | Iterable[str], *, already: bool = False) -> None:
        super().__init__(fields)
        self.already = arguments.boolean("already", already)

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        known = given.channels_first
        is_last = axes.is_plainly_channels_last(given.shape) if known is None else not known
        return _moved(given, (0, 1, 2) if is_last or self.already else (1, 2, 0), channels_first=False)


class ChannelsFirst(FrameTransform):
    """Turns (height, width, channels) into (channels, height, width). It comes after the other image transforms.

        ChannelsFirst("image")

    Frames that are plainly that way already stay as they are.

    Args:
        fields: The name of an image field, or several.
    """

    is_random = needs_channels_last = False
    is_cacheable = True

    def stage_for(self, given: Frames, keys: Array) -> Stage:
        if given.is_bare:
            raise UsageError(f"ChannelsFirst needs a channel axis, but {given.name!r} is {given.size}. Leave it out.")
        known = given.channels_first
        is_first = axes.is_plainly_channels_first(given.shape) if known is None else known
        return _moved(given, (0, 1, 2) if is_first else (2, 0, 1), channels_first=True)


def _moved(given: Frames, order: tuple[int, int, int], channels_first: bool) -> View:
    first, middle, last = (given.shape[axis] for axis in order)
    result = given._replace(shape=(first, middle, last), channels_first=channels_first)
    frame_axes = (0, *(axis + 1 for axis in order))
    return View(given, result, lambda row, frames: frames.transpose(frame_axes))
