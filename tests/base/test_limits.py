"""A setting past a limit is refused before memory is allocated for it, and one at the limit is taken."""

import itertools
import tracemalloc

import numpy as np
import pytest

import converters
import pipeline
from pipeline import Loader, PadVector, ShardRows, Window
from tests.helpers import write

PIXELS = "8193x8193, so the number of pixels in a frame is 67,125,249, above the limit of 67,108,864"
REFUSED = [
    (lambda: Window(2**24 + 1), "length is 16,777,217, above the limit"),
    (lambda: Window(1, stride=2**70), "stride is .* above the limit"),
    (lambda: Window(1, stride=[1, 2**40]), "stride is .* above the limit"),
    (lambda: Window(1, stride=range(1, 2**70)), "stride has more entries"),
    (lambda: Window(3, stride=2**39), "spans .* Use smaller"),
    (lambda: Window(1, offsets={"x": [-(2**70)]}), "spans .* Use smaller"),
    (lambda: Window(1, offsets={"x": range(2**41)}), r"offsets\['x'\] has more entries"),
    (lambda: Window(1, offsets={"x": np.broadcast_to(0, 2**41)}), r"offsets\['x'\] has more entries"),
    (lambda: Window(1, offsets={"x": itertools.repeat(0)}), r"offsets\['x'\] has more entries"),
    (lambda: pipeline.Resize("x", 8193), PIXELS),
    (lambda: pipeline.RandomResizedCrop("x", 8193), PIXELS),
    (lambda: pipeline.CenterCrop("x", 8193), PIXELS),
    (lambda: pipeline.RandomCrop("x", (8193, 8193)), PIXELS),
    (lambda: pipeline.Cutout("x", 8193), PIXELS),
    (lambda: pipeline.RandomShift("x", 2**63), "pixels is .* above the limit"),
    (lambda: PadVector("x", 2**30 + 1), "size is .* above the limit"),
    (lambda: ShardRows(2**24 + 1, 0, 1), "global_batch_size is 16,777,217, above the limit"),
    (lambda: ShardRows(8, rows=range(2**70)), r"rows must lie in range\(8\)"),
]


@pytest.mark.parametrize(("call", "message"), REFUSED)
def test_a_setting_past_its_limit_is_refused_at_once(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(pipeline.UsageError, match=message):
            call()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_setting_at_its_limit_is_taken():
    assert Window(2**24).span == 2**24
    assert Window(1, stride=2**40 - 1).strides == (2**40 - 1,)
    assert pipeline.Resize("x", 8192).size == (8192, 8192)
    assert len(ShardRows(2**24, 0, 1).rows) == 2**24
    assert ShardRows(8, rows=range(8)).rows == range(8)


def test_a_padded_step_is_held_to_the_size_of_a_stored_one(tmp_path):
    source = write(tmp_path / "data", [{"x": np.zeros((3, 2, 5), np.float32)}])
    assert Loader(source, 2, 2, transforms=[PadVector("x", 2**27)]).global_batch_size == 2
    with pytest.raises(pipeline.UsageError, match="bytes in a step of 'x' is 1,073,741,832, above the limit"):
        Loader(source, 2, 2, transforms=[PadVector("x", 2**27 + 1)])


def test_too_many_parts_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(pipeline.UsageError, match="number of parts is 1,048,577, above the limit"):
        pipeline.EpisodeWriter(tmp_path / "out", part=(0, 2**20 + 1))
    with pytest.raises(pipeline.UsageError, match="--task I/N is 1,048,577, above the limit"):
        converters.convert(tmp_path, tmp_path / "out", task=(0, 2**20 + 1))
    assert not (tmp_path / "out").exists()
