"""The base class of image transforms, and how one or several of them are applied."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pipeline.base import hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, spec_of
from pipeline.ops.clips import Clips
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.program import Program
from pipeline.ops.frames.stage import Stage, View
from pipeline.ops.goals import FieldTransform

_NO_KEYS = np.zeros(0, np.uint64)


class FrameTransform(FieldTransform):
    """Describes its work as a `Stage`, so that it gives the same result alone, among others and during a read."""

    is_random = True
    draws_last = True  # through an episode of a stream, as all but noise do
    takes_varying_sizes = False
    needs_channels_last = True
    reduce_jpeg = False
    is_cacheable = False  # whether, unless it is random, it only moves and resamples the pixels of each frame by itself
    done_in_read: frozenset[str] = frozenset()  # the fields that come from a frame cache, with its work done

    @abc.abstractmethod
    def stage_for(self, given: Frames, keys: Array) -> Stage:
        """Its work on one field. If it is random, `keys` has one for each row, the same for all of its fields."""

    def stage_in(self, batch: dict[str, Any], given: Frames, keys: Array) -> Stage:
        """For a transform that must see the batch's masks."""
        return self.stage_for(given, keys)

    def apply(self, batch: dict[str, Any]) -> None:
        run([self], batch, self.fields)


def stages_for(
    transforms: Sequence[FrameTransform], batch: dict[str, Any], fields: Collection[str], unread: Collection[str] = ()
) -> dict[str, list[Stage]]:
    """Makes the transforms' draws, and the stages of each of these fields. The `unread` ones are yet to be decoded."""
    stages: dict[str, list[Stage]] = {name: [] for name in fields}
    clips: dict[str, Clips | None] = {}
    for transform in transforms:
        key = transform.planned(batch).next_key(*transform.purpose) if transform.is_random else None
        keys = _NO_KEYS if key is None else hashing.draw(key, transform.planned(batch).samples)
        for name in (name for name in transform.fields if name in fields):
            given = stages[name][-1].result if stages[name] else None
            may_be_decoded = spec_of(batch, name).from_files or not isinstance(batch, Batch)
            is_done = name in transform.done_in_read
            if transform.reduce_jpeg and not is_done and not given and name not in unread and may_be_decoded:
                raise UsageError(
                    f"{type(transform).__name__} has reduce_jpeg=True, but {name!r} is decoded before it gets there. "
                    "Put it in the Loader's `transforms`, before CacheFrames, your own functions and all that change "
                    "this field, or leave reduce_jpeg out."
                )
            given = given or Frames.of_values(batch, name, type(transform).__name__, transform.needs_channels_last)
            given = given if is_done else checked_frames(transform, given)
            if not stages[name]:
                clips[name] = _clips(transforms, batch, given)
            own_keys = keys
            if cut := clips[name]:
                given = given if given.cuts else given.cut_into(cut)
                own_keys = keys if key is None else cut.keys(key, transform.draws_last)
            stages[name].append(View.unchanged(given) if is_done else transform.stage_in(batch, given, own_keys))
    for name, own in stages.items():
        if own[-1].result.varies:
            raise UsageError(f"The frames of {name!r} vary in size. Follow ChannelsLast with a Resize or a crop.")
    return stages


def _clips(transforms: Sequence[FrameTransform], batch: dict[str, Any], given: Frames) -> Clips | None:
    if isinstance(batch, Batch) and batch.runs is not None:
        for transform in transforms:
            is_whole = given.leading[:2] == batch.runs.shape
            if transform.is_random and given.name in transform.fields and (transform.draws_last or is_whole):
                return Clips.of(batch, given.name, given.leading, type(transform).__name__)
    return None


def checked_frames(transform: FrameTransform, given: Frames) -> Frames:
    user = type(transform).__name__
    if transform.needs_channels_last:
        given.check_channels_last(user)
        given = given._replace(channels_first=False)  # so that no crop of it can look otherwise
    if not transform.takes_varying_sizes:
        given.check_one_size(user)
    return given


def run(transforms: Sequence[FrameTransform], batch: dict[str, Any], fields: Collection[str]) -> None:
    for name, stages in stages_for(transforms, batch, fields).items():
        program = Program(stages)
        program.put_all(np.asarray(batch[name]))
        deliver(program, batch)


def deliver(program: Program, batch: dict[str, Any]) -> None:
    """Puts a finished program's values into the batch."""
    result = program.result
    batch[result.name] = program.finish()
    if isinstance(batch, Batch):
        batch.declare(result.name, channels_first=result.channels_first, from_files=False)
