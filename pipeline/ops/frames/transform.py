"""The base class of image transforms, and how one or several of them are applied."""

import abc
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch, spec_of
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.program import Program
from pipeline.ops.frames.stage import Stage
from pipeline.ops.transform import BatchTransform

_NO_KEYS = np.zeros(0, np.uint64)


class FrameTransform(BatchTransform):
    """Describes its work as a `Stage`, so that it gives the same result alone, among others and during a read."""

    is_random = True
    takes_varying_sizes = False
    needs_channels_last = True
    reduce_jpeg = False

    @abc.abstractmethod
    def stage_for(self, given: Frames, keys: Array) -> Stage:
        """Its work on one field. If it is random, `keys` has one for each row, the same for all of its fields."""

    def apply(self, batch: dict[str, Any]) -> None:
        run([self], batch, self.fields)


def stages_for(
    transforms: Sequence[FrameTransform], batch: dict[str, Any], fields: Collection[str], unread: Collection[str] = ()
) -> dict[str, list[Stage]]:
    """Makes the transforms' draws, and the stages of each of these fields. The `unread` ones are yet to be decoded."""
    stages: dict[str, list[Stage]] = {name: [] for name in fields}
    for transform in transforms:
        keys = transform.keys(batch) if transform.is_random else _NO_KEYS
        for name in (name for name in transform.fields if name in fields):
            given = stages[name][-1].result if stages[name] else None
            may_be_decoded = spec_of(batch, name).from_files or not isinstance(batch, Batch)
            if transform.reduce_jpeg and not given and name not in unread and may_be_decoded:
                raise UsageError(
                    f"{type(transform).__name__} has reduce_jpeg=True, but {name!r} is decoded before it gets there. "
                    "Put it in the Loader's `transforms`, before your own functions and all that change this field, "
                    "or leave reduce_jpeg out."
                )
            stages[name].append(transform.stage_for(_checked(transform, batch, name, given), keys))
    for name, own in stages.items():
        if own[-1].result.varies:
            raise UsageError(f"The frames of {name!r} vary in size. Follow ChannelsLast with a Resize or a crop.")
    return stages


def _checked(transform: FrameTransform, batch: dict[str, Any], name: str, given: Frames | None) -> Frames:
    user = type(transform).__name__
    given = given or Frames.of_values(batch, name, user, transform.needs_channels_last)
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
