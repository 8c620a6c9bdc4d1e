import numpy as np
import pytest

import converters
import pipeline
from tests.converters.inputs import records


@pytest.mark.parametrize(
    ("kept", "fields", "shape"),
    [(slice(3), {}, (3,)), (slice(-1), {}, (None,)), (slice(3), {"tokens": "int64:?"}, (None,))],
)
def test_a_side_that_a_transform_makes_constant_is_fixed(tmp_path, kept, fields, shape):
    def trim(episode):
        episode.steps["tokens"] = [step[kept] for step in episode.steps["tokens"]]
        episode.metadata["goal"] = episode.metadata["goal"][kept]
        return episode

    contexts = [{"goal": np.arange(4 + n)} for n in range(2)]
    records(tmp_path / "a.tfrecord", contexts, [{"tokens": [np.arange(4), np.arange(5 + n)]} for n in range(2)])
    converters.convert(tmp_path / "a.tfrecord", tmp_path / "out", transform=trim, fields=fields, workers=1)
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert source.fields["tokens"].shape == shape
    assert source.fields["goal"].shape == (kept.stop if kept.stop > 0 else None,)
    assert source[1]["tokens"][1].tolist() == list(range(6))[kept]
    assert converters.verify(source.path, tmp_path / "a.tfrecord", transform=trim).ok
