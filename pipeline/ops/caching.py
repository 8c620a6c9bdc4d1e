"""`CacheFrames`, and the part of the transforms before it whose result it keeps."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.dtypes import ValueType
from pipeline.base.errors import UsageError
from pipeline.files.cache import Cache
from pipeline.files.paths import PathLike
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.program import joined, joined_from_file
from pipeline.ops.frames.stage import Stage, View
from pipeline.ops.frames.transform import FrameTransform
from pipeline.ops.transform import BatchTransform
from pipeline.store.read.frame_cache import FrameChange, Writers


class CacheFrames(BatchTransform):
    """Keeps decoded frames on a local disk, as the transforms before it leave them. It changes no batch and no state.

        transforms = [Resize("image", 224), CacheFrames("/scratch/frames"), RandomCrop("image", 200)]

    It serves every field of video or compressed images that is read. Random transforms of those, and your own
    transforms, come after it.

    Args:
        path: A directory on this machine. Other processes and later runs may use the same.
        size: The most that the directory may hold, in bytes or as in "200GiB". The default is half of the free space.
    """

    def __init__(self, path: PathLike, size: int | str | None = None) -> None:
        self.fields, self.cache = (), Cache.at(path, size, "CacheFrames' path", "CacheFrames' size")

    def apply(self, batch: dict[str, Any]) -> None:
        """Refuses: it works while frames are read, and those of a batch are decoded already.

            loader = loader.map(pipeline.CacheFrames("/scratch/frames"))

        Args:
            batch: The arrays by key.
        """
        raise UsageError(
            "CacheFrames works while frames are read, and these are decoded already. Put it in the `transforms` of "
            "the Loader, or of a source of its Mixture."
        )

    def __repr__(self) -> str:
        return f"CacheFrames({self.cache.directory!r})"


class RecipeStep(NamedTuple):
    transform: FrameTransform
    given: Frames

    def stage(self) -> Stage:
        return self.transform.stage_for(self.given._replace(leading=(1,), masked={}), np.zeros(0, np.uint64))

    @property
    def identity(self) -> str:
        """All its settings, but not the names of its fields, so that loaders of other fields share what they can."""
        given, names = self.given, ("fields", "followers", "done_in_read")
        settings = sorted(item for item in vars(self.transform).items() if item[0] not in names)
        frames = (given.shape, given.dtype.name, given.channels_first, given.may_be_blended)
        return f"{type(self.transform).__name__}{settings} of {frames}"


class FrameRecipe(FrameChange):
    """Transforms that are `cacheable`, for frames that are `stored` so."""

    def __init__(self, stored: Frames, steps: Sequence[RecipeStep]) -> None:
        self._stored, self._steps = stored, steps
        last = steps[-1].stage().result if steps else stored
        self.result, self.channels_first = ValueType(last.dtype, last.shape), last.channels_first
        self.identity = ", ".join(step.identity for step in steps)

    def writers(self) -> Writers:
        stages = [step.stage() for step in self._steps] or [View.unchanged(self._stored)]
        return Writers(functools.partial(joined(stages), 0), functools.partial(joined_from_file(stages), 0))
