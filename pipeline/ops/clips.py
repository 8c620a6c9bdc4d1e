"""The parts of a stream's rows that each lie in one episode, and so share a random draw."""

from typing import NamedTuple

import numpy as np

from pipeline.base import hashing
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch


class Clips(NamedTuple):
    """`edges` has each one's first place among the batch's (rows * steps), and then their number."""

    edges: Array
    runs: Array
    samples: Array  # of the rows

    @classmethod
    def of(cls, batch: Batch, name: str, leading: tuple[int, ...], user: str) -> "Clips | None":
        """None if each row is one clip. `leading` is the key's rows and any steps."""
        if batch.runs is None or len(leading) < 2:
            return None
        if leading[1] != batch.runs.shape[1]:
            raise UsageError(
                f"In a stream, {user} draws anew where an episode begins, but {name!r} has {leading[1]} steps in place "
                f"of the window's {batch.runs.shape[1]}. Put {user} before the transform that changes them."
            )
        begins = np.ones(batch.runs.shape, bool)
        np.not_equal(batch.runs[:, 1:], batch.runs[:, :-1], out=begins[:, 1:])
        return cls(np.append(np.flatnonzero(begins), begins.size), batch.runs[begins], batch.samples)

    def keys(self, key: np.uint64, lasting: bool) -> Array:
        """One for each clip. A `lasting` one is the same in every batch that the episode goes on in."""
        if lasting or not len(self.samples):
            return hashing.draw(key, self.runs)
        rows, columns = np.divmod(self.edges[:-1], self.edges[-1] // len(self.samples))
        return np.asarray(hashing.draw(key, self.samples[rows]) + columns.astype(np.uint64))
