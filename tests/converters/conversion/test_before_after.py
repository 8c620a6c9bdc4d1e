import numpy as np
import pytest

import converters
import pipeline
from tests.converters.inputs import records
from tests.helpers import write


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


def named(path, names, field="state"):
    steps = {field: np.arange(12.0).reshape(4, 3), "action": np.arange(8.0).reshape(4, 2)}
    write(path, [steps], attributes={"names": {field: names, "action": ["x", "y"]}})
    return path


def test_joints_keep_their_names_unless_a_transform_changes_them(tmp_path):
    def turn(episode):
        episode.steps["action"] = episode.steps["action"][:, ::-1]
        return episode[1:]

    given = named(tmp_path / "in", ["a", "b", "c"])
    converters.convert(given, tmp_path / "out", transform=turn, rename={"state": "arm"}, workers=1)
    assert pipeline.EpisodeSource(tmp_path / "out").attributes == {"names": {"arm": ["a", "b", "c"]}}


def test_datasets_with_joints_in_another_order_do_not_become_one(tmp_path):
    given = [named(tmp_path / "a", ["a", "b", "c"]), named(tmp_path / "b", ["c", "b", "a"], "arm")]
    with pytest.raises(pipeline.UsageError, match="'state' are in another order"):
        converters.convert(given, tmp_path / "out", rename={"arm": "state"})
    converters.convert(given[0], tmp_path / "out", workers=1)
    with pytest.raises(pipeline.UsageError, match="'state' are in another order"):
        converters.convert(given[1], tmp_path / "out", rename={"arm": "state"}, append=True, workers=1)
