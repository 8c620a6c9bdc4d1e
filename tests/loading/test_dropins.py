import json
import shlex
from pathlib import Path

import grain
import numpy as np
import pytest

import pipeline
from pipeline import jasmine
from tests.helpers import assert_same, coded, episodes, take, write, write_coded, write_videos


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(write_coded(tmp_path_factory.mktemp("videos"), [9, 5, 30, 7, 6], shard_size=1).path)


def test_the_old_call_gives_floats_and_resumes(folder):
    iterator = pipeline.get_dataloader(folder, 5, 4, 8, 6, 3)
    first = next(iterator)
    expected = pipeline.Loader(pipeline.EpisodeSource(folder), 5, 4, seed=42).batch_at(0)["video"]
    assert_same(first, expected.astype(np.float32) / 255)
    other = pipeline.get_dataloader(
        sorted(map(str, folder.glob("*.array_record")), reverse=True), 5, 4, 8, 6, 3, 999, 1
    )
    other.set_state(json.loads(json.dumps(iterator.get_state())))
    assert_same(take(other, 5), take(iterator, 5))


def test_a_shuffle_buffer_of_zero_keeps_the_order(folder):
    batch = next(pipeline.get_dataloader([folder], 5, 10, 8, 6, 3, shuffle_buffer_size=0))
    assert (batch[:, 0, 0, 0, 0] * 255).round().tolist() == [1, 2, 3, 4, 5] * 2


@pytest.mark.parametrize(
    ("paths", "size", "message"),
    [
        (lambda folder: [], 8, "paths is empty"),
        (lambda folder: sorted(folder.glob("*.array_record"))[:4], 8, "4 of the 5 shards.*split"),
        (lambda folder: folder / "nothing", 8, "does not exist"),
        (lambda folder: [folder, folder], 8, "Mixture"),
        (lambda folder: folder, 9, "9x6x3.*8x6x3"),
    ],
)
def test_bad_paths_and_sizes_are_explained(folder, paths, size, message):
    with pytest.raises(pipeline.UsageError, match=message):
        pipeline.get_dataloader(paths(folder), 5, 4, size, 6, 3)


@pytest.mark.parametrize("form", [lambda f: f, lambda f: sorted(f.iterdir()), lambda f: f"{f}/*.tfrecord"])
def test_tfrecords_get_a_command_that_works(tmp_path, form):
    write_videos(tmp_path / "my records", 2, 2)
    with pytest.raises(pipeline.UsageError) as refusal:
        pipeline.get_dataloader(form(tmp_path / "my records"), 5, 4, 8, 6, 3)
    words = shlex.split(str(refusal.value).rpartition("episodes convert")[2])
    assert episodes("convert", *words).status == 0
    assert next(pipeline.get_dataloader(words[-1], 5, 4, 8, 6, 3)).shape == (4, 5, 8, 6, 3)


def test_jasmines_batches(tmp_path, folder):
    write(
        tmp_path, [{"video": (e := coded(i, 9))["video"], "actions": e["code"], "other": e["action"]} for i in range(3)]
    )
    iterator = iter(jasmine.get_dataloader(list(tmp_path.glob("*.array_record")), 4, 6, 8, 6, 3, num_workers=8))
    assert iterator
    for batch in take(iterator, 5):
        assert batch.keys() == {"videos", "actions"}
        assert (batch["videos"].dtype, batch["videos"].shape) == (np.uint8, (6, 4, 8, 6, 3))
        assert np.array_equal(batch["actions"] % 1000, batch["videos"][:, :, 0, 0, 1])
    assert list(next(iter(jasmine.get_dataloader(folder, 4, 6, 8, 6, 3)))) == ["videos"]


def test_an_old_grain_state_points_to_iter_from(folder):
    old = iter(grain.DataLoader(data_source=[1, 2], sampler=grain.samplers.IndexSampler(2))).get_state()
    for state in (old, json.loads(old)):
        with pytest.raises(pipeline.UsageError, match="iter_from"):
            iter(jasmine.get_dataloader(folder, 4, 6, 8, 6, 3)).set_state(state)
