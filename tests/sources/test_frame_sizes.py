import json

import numpy as np
import pytest

import pipeline
from tests.helpers import shards_of, write, write_coded, write_manifest

SIZES = [(16, 32), (32, 16), (48, 48), (16, 32)]


def write_sizes(path, sizes, codec="raw", **settings):
    field = pipeline.Field("uint8", (None, None, 3), codec=codec)
    episodes = [{"video": np.zeros((3, *size, 3), np.uint8)} for size in sizes]
    return write(path, episodes, fields={"video": field}, **settings)


@pytest.mark.parametrize("codec", ["raw", "zstd", "png", "jpeg", "h264"])
def test_they_come_from_the_index_through_appends_and_views(tmp_path, codec):
    write_sizes(tmp_path, SIZES[:2], codec)
    source = write_sizes(tmp_path, SIZES[2:], codec, append=True)
    for shard in shards_of(tmp_path):
        shard.unlink()
    sizes = pipeline.concat([source.select([2, 1]), source]).frame_sizes("video")
    assert sizes.dtype == np.int64 and list(map(tuple, sizes)) == [SIZES[2], SIZES[1], *SIZES]


def test_a_dataset_without_them_has_a_frame_of_each_episode_read(tmp_path):
    write_sizes(tmp_path, SIZES * 5, "png")
    document = json.loads((tmp_path / "manifest.json").read_text())
    del document["index"]["sizes"]
    write_manifest(tmp_path, document)
    assert list(map(tuple, pipeline.EpisodeSource(tmp_path).frame_sizes("video"))) == SIZES * 5
    assert list(map(tuple, write_sizes(tmp_path, SIZES, "png", append=True).frame_sizes("video"))) == SIZES * 6


def test_latents_have_them_on_the_axes_that_vary(tmp_path):
    shapes = {"last": (None, None, 4), "first": (4, None, None), "grid": (None, None)}
    fields = {name: pipeline.Field("float16", shape) for name, shape in shapes.items()}
    episodes = [
        {
            name: np.zeros((n, *shape), np.float16)
            for name, shape in zip(shapes, [(h, w, 4), (4, h, w), (h, w)], strict=True)
        }
        for n, h, w in [(2, 3, 5), (0, 3, 5), (1, 6, 2)]
    ]
    source = write(tmp_path, episodes, fields=fields).with_columns({"added": [np.ones((n, 2)) for n in (1, 2, 3)]})
    for name in shapes:
        assert source.frame_sizes(name).tolist() == [[3, 5], [0, 0], [6, 2]]
    assert source.frame_sizes("added").tolist() == [[1, 2], [2, 2], [3, 2]]


def test_a_field_of_one_size_has_it_everywhere_and_a_vector_has_none(tmp_path):
    source = write_coded(tmp_path, [2, 3])
    assert source.frame_sizes("video").tolist() == [[8, 6]] * 2
    with pytest.raises(pipeline.UsageError, match="no height and width"):
        source.frame_sizes("action")
