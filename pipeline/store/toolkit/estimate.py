"""Tells what episodes will take on disk, by encoding their first steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.store.format import container
from pipeline.store.format.fields import Field
from pipeline.store.format.layout import Layout
from pipeline.store.write.encoder import Encoded, Encoder
from pipeline.store.write.lossy import Lossy

_SAMPLED_STEPS = 256
_RUN_STEPS = 4
_SAMPLED_RUNS = 8
_LARGEST_STEP_IN_A_RUN = 256 << 10
_WORTHWHILE = 0.75  # the size in runs, over the size step by step

_Values = Mapping[str, Any]


class SizeEstimator:
    """Encodes samples as the writer would, and writes nothing.

        estimator = SizeEstimator(fields, Lossy())
        estimator.choose_runs(steps, metadata)
        estimator.stored_bytes(steps, metadata, length=500)

    Args:
        fields: The dataset's fields, with their codecs.
        lossy: The settings of the lossy codecs.
        links: Whether packets that know their place stay there.
    """

    def __init__(self, fields: dict[str, Field], lossy: Lossy, links: bool = False) -> None:
        self.fields, self._numbering = fields, (lambda file: 0) if links else None
        self.compress_together: dict[str, int] = {}
        self._lossy = lossy

    def choose_runs(self, steps: _Values, metadata: _Values) -> None:
        """Sets `compress_together`, for the writer, by trying it on one episode's `steps` and `metadata`.

        Rendered frames shrink far more in runs. Camera frames do not, and a run decodes steps that go unused.
        """
        runs = {
            name: _RUN_STEPS
            for name, field in self.fields.items()
            if field.coder.compresses_arrays and 0 < field.nbytes <= _LARGEST_STEP_IN_A_RUN
        }
        if runs:
            first = _first(steps, _SAMPLED_RUNS * _RUN_STEPS)
            alone = self._encoded(first, metadata, {}).stored_bytes
            together = self._encoded(first, metadata, runs).stored_bytes
            self.compress_together = {name: _RUN_STEPS for name in runs if together[name] < _WORTHWHILE * alone[name]}

    def stored_bytes(self, steps: _Values, metadata: _Values, length: int) -> float:
        """The size of an episode of `length` steps that begins with `steps`, and has this `metadata`."""
        encoded = self._encoded(_first(steps, _SAMPLED_STEPS), metadata, self.compress_together)
        in_shards = sum(int(container.chunk_size(np.asarray(run.sizes)).sum()) for run in encoded.runs)
        in_index = sum(map(len, encoded.columns.values()))
        return in_shards * max(length / max(encoded.length, 1), 1) + in_index

    def _encoded(self, steps: _Values, metadata: _Values, together: Mapping[str, int]) -> Encoded:
        encoder = Encoder(Layout.for_fields(self.fields, together), self._lossy, numbering=self._numbering)
        encoder.append(steps)
        return encoder.finish(metadata)


def _first(steps: _Values, count: int) -> _Values:
    """A video that is not cut keeps its known hash, and so is not decoded again."""
    return {name: values[:count] if len(values) > count else values for name, values in steps.items()}
