"""`source.frame_sizes`."""

import numpy as np

from pipeline.base.dtypes import frame_axes
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sources.table import EpisodeTable
from pipeline.store.format.manifest import SIZES
from pipeline.store.read.fetcher import run_all
from pipeline.store.read.request import Request

_READ_AT_ONCE = 16  # frames, which may be large


def frame_sizes(table: EpisodeTable, name: str) -> Array:
    field = table.fields[name]
    if (axes := frame_axes(field)) is None:
        raise UsageError(f"{name!r} is {field.type_name}, which has no height and width. Name a field of frames.")
    if None not in (size := [field.shape[axis] for axis in axes]):
        return np.tile(np.array(size, np.int64), (len(table), 1))
    sizes = table.of_field(SIZES, name).astype(np.int64)
    # The index of an earlier release has none, and nor has an added column.
    unknown = (~sizes.any(axis=1) & ((table.lengths() > 0) | (not field.per_step))).nonzero()[0]
    for first in range(0, len(unknown), _READ_AT_ONCE):
        episodes = unknown[first : first + _READ_AT_ONCE]
        steps = np.zeros((len(episodes), 1), np.int64) if field.per_step else None
        frames = field.empty(episodes.shape if steps is None else steps.shape)
        run_all(table.plan(Request(episodes, {name: steps})), {name: frames})
        sizes[episodes] = [[frame.shape[axis] for axis in axes] for frame in frames.flat]
    return sizes
