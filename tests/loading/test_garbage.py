"""A batch's memory must be free once it is dropped. In a cycle it would wait for the collector, by the gigabyte."""

import gc

import grain
import numpy as np
import pytest

import pipeline
from tests.helpers import write


class Noise(grain.transforms.RandomMap):
    def random_map(self, sample, rng):
        return {"obs": {"video": sample["video"][::2]}, "_mask/obs": sample["_mask"][::2], "draw": rng.random()}


CASES = {
    **{codec: (codec, []) for codec in ("raw", "lz4", "zstd", "jpeg", "png", "video", "h264", "av1")},
    "built-in": ("raw", [pipeline.Normalize("video"), pipeline.RandomCrop("video", 8), pipeline.TimeMajor()]),
    "function": ("raw", [lambda sample: {**sample, "other": sample["video"][::2]}]),
    "random": ("raw", [Noise()]),
}


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Or each would walk all that the libraries have made."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize(("codec", "transforms"), CASES.values(), ids=CASES)
def test_making_batches_leaves_no_cycles(tmp_path, codec, transforms, threads):
    steps = {"video": np.random.default_rng(0).integers(0, 256, (12, 16, 16, 3), np.uint8), "action": np.ones((12, 2))}
    write(tmp_path / "data", [steps] * 3, codecs={"video": codec})
    source, window = pipeline.EpisodeSource(tmp_path / "data"), pipeline.Window(4, pad="edge")
    with iter(pipeline.Loader(source, window, 4, transforms=transforms, num_threads=threads)) as batches:
        for _ in range(10):
            next(batches)
        gc.collect()
        gc.disable()
        try:
            for _ in range(50):
                next(batches)
            assert gc.collect() < 25
        finally:
            gc.enable()
