"""Statistics of frames and latents whose size varies."""

import jax
import numpy as np
import pytest

import pipeline

SIZES = [(4, 6), (6, 4), (3, 3)]  # the last as many as there are channels


@pytest.mark.parametrize("shape", [(None, None, 3), (3, None, None), (None, None)])
def test_they_are_by_channel_and_normalize_each_size(tmp_path, shape):
    random, is_first = np.random.default_rng(0), shape[0] == 3
    centres = np.array([1, 50, -9]) if len(shape) == 3 else np.array(7)
    last = [(random.normal(size=(1, *size, *centres.shape)) + centres).astype(np.float32) for size in SIZES]
    values = [np.moveaxis(own, 3, 1) if is_first else own for own in last]
    with pipeline.EpisodeWriter(tmp_path / "out", fields={"z": pipeline.Field("float32", shape)}) as writer:
        for own in values:
            writer.write({"z": own})
    source = pipeline.EpisodeSource(tmp_path / "out")
    pixels = np.concatenate([own.reshape(-1, *centres.shape) for own in last]).astype(float)
    loader = pipeline.Loader(source, pipeline.Window(2, pad="zero"), 3, fields="z", shuffle=False, num_epochs=1)
    source.stats("z").save(tmp_path / "stats.json")
    for stats in pipeline.Statistics.load(tmp_path / "stats.json"), loader.stats("z"):
        assert stats["z"].mean.shape == centres.shape
        np.testing.assert_allclose([stats["z"].mean, stats["z"].std], [pixels.mean(0), pixels.std(0)])
        normalize = pipeline.Normalize("z", stats)
        batch = loader.map(normalize).batch_at(0)["z"]
        buckets = {str(size): pipeline.SizeBucket(1, size, 1) for size in SIZES}
        dense = [b["z"][0, 0] for b in pipeline.size_buckets(source, "z", buckets, transforms=normalize, num_epochs=1)]
        for row, own in enumerate(last):
            expected = (own[0] - pixels.mean(0)) / pixels.std(0)
            expected = np.moveaxis(expected, 2, 0) if is_first else expected
            (bucketed,) = (frame for frame in dense if frame.shape == expected.shape)
            for found in batch[row, 0], bucketed, jax.jit(normalize)(values[row][0]):
                np.testing.assert_allclose(found, expected, atol=1e-4)
            assert not batch[row, 1].size
            np.testing.assert_allclose(normalize.inverse(batch)[row, 0], values[row][0], atol=1e-4)
            np.testing.assert_allclose(normalize.inverse(bucketed), values[row][0], atol=1e-4)


def test_lists_of_boxes_have_no_channels(tmp_path):
    with pipeline.EpisodeWriter(tmp_path / "out") as writer:
        writer.write({"boxes": [np.zeros((2, 4)), np.zeros((3, 4))]})
    source = pipeline.EpisodeSource(tmp_path / "out")
    for measure in source.stats, pipeline.Loader(source, 1, 1, fields="boxes").stats:
        with pytest.raises(pipeline.UsageError, match=r"float64:\?x4"):
            measure("boxes")
