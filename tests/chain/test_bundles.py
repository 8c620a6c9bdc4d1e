"""Small batches are read a few at a time, and nothing but speed shows it."""

import tracemalloc

import numpy as np
import pytest

import pipeline
from pipeline import DataError, Goal, Loader, Mixture, Window
from pipeline.chain.batch_reader import BatchReader
from tests.helpers import LENGTHS, assert_same, take, write, write_coded

AUGMENTED = [pipeline.RandomResizedCrop("video", 4), pipeline.ColorJitter("video", 0.2, 0.2)]


class Centre(pipeline.BatchTransform):
    """Its result depends on which rows are together."""

    def apply(self, batch):
        batch["action"] = batch["action"] - batch["action"].sum(axis=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("bundles"), LENGTHS, codecs={"video": "png"})


def share_memory(first, second):
    return first["code"].base is not None and first["code"].base is second["code"].base


@pytest.mark.parametrize(
    "settings",
    [
        {"transforms": [*AUGMENTED, Centre("action"), pipeline.RandomFlip("video")]},
        {"shard_index": 1, "shard_count": 3, "start_sample": 5, "provenance": True},
        {"sampling": "stream", "shard_index": 2, "shard_count": 3, "start_sample": 18, "transforms": AUGMENTED},
        {"sampling": "stream", "num_epochs": 2, "provenance": True},
        {"sampling": "tile", "num_epochs": 1, "goals": {"goal": Goal("video", anywhere=1)}},
    ],
)
def test_they_are_the_batches_that_are_read_alone(source, settings):
    window = 3 if settings.get("sampling") == "stream" else Window(3, pad="zero")
    bundled, alone = (iter(Loader(source, window, 6, num_threads=threads, **settings)) for threads in (1, 0))
    found = take(bundled, 48)
    assert share_memory(found[0], found[3])
    assert_same(found, take(alone, 48))
    assert bundled.stats().bytes_read == alone.stats().bytes_read


@pytest.mark.filterwarnings("ignore::pipeline.DataWarning")
def test_a_sources_own_transform_gets_the_rows_of_one_batch(source):
    mixture = Mixture({"a": source, "b": source}, {"a": 1, "b": 2}, transforms={"a": [Centre("action")]})
    loader = Loader(mixture, 1, 6, num_threads=1)
    assert_same(take(loader, 12), [loader.batch_at(step) for step in range(12)])


def test_a_small_prefetch_is_kept_to(source):
    first, second = take(Loader(source, 1, 6, num_threads=1, prefetch=2), 2)
    assert not share_memory(first, second)


@pytest.mark.parametrize("damaged", [4, 5, 7])
def test_the_batches_before_a_damaged_one_come_out(tmp_path, damaged):
    marks = [np.full((1, 64), episode + 100, np.uint8) for episode in range(16)]
    with pipeline.EpisodeWriter(tmp_path) as writer:
        for mark in marks:
            writer.write({"mark": mark})
    (shard,) = tmp_path.glob("*.array_record")
    shard.write_bytes(shard.read_bytes().replace(marks[damaged].tobytes(), bytes(64)))
    batches = iter(Loader(pipeline.EpisodeSource(tmp_path), 1, 1, shuffle=False, num_threads=1))
    assert_same([batch["mark"][0] for batch in take(batches, damaged)], marks[:damaged])
    with pytest.raises(DataError, match=f"episode {damaged}: .*checksum"):
        next(batches)
    assert batches.sample == damaged


def test_a_bug_in_a_bundled_read_is_not_hidden_by_reading_each_batch_alone(source, monkeypatch):
    def finish(reader, job, fetcher, real=BatchReader.finish):
        return real(reader, job, fetcher) if len(job.plan.sample) <= 6 else None + 1

    loader = Loader(source, 1, 6, num_threads=1)
    monkeypatch.setattr(BatchReader, "finish", finish)
    with pytest.raises(TypeError):
        take(loader, 1)


def test_large_frames_are_not_bundled_for_being_cropped_small(tmp_path):
    source = write_coded(tmp_path, [4], size=(512, 512))
    crop = [pipeline.CenterCrop("video", 8)]
    assert [Loader(source, 4, rows, transforms=crop, num_threads=1).prefetch for rows in (1, 16)] == [8, 2]


def test_values_of_unknown_size_are_not_bundled_but_texts_are(tmp_path):
    source = write(tmp_path, [{"boxes": [np.zeros((1, 4)), np.zeros((2, 4))], "word": ["a", "b"]}])
    assert [Loader(source, 1, 1, fields=name, num_threads=1).prefetch for name in ("word", "boxes")] == [8, 2]
    assert Loader(source, 1, 1, fields="word", goals={"goal": Goal("boxes")}, num_threads=1).prefetch == 2


def test_a_transform_that_is_added_later_counts_towards_the_size(source):
    enlarge = pipeline.Resize("video", 1024)
    loader = Loader(source, 1, 64, num_threads=4)
    assert loader.map(enlarge).prefetch == Loader(source, 1, 64, num_threads=4, transforms=[enlarge]).prefetch == 5
    assert loader.prefetch == 32


@pytest.mark.parametrize(("window", "transforms"), [(1, [pipeline.PixelNoise("x", 0.1)]), (10_000, [])])
def test_what_is_prepared_ahead_takes_little_memory(tmp_path, window, transforms):
    source = write(tmp_path, [{"x": np.zeros((10_000, 1, 1, 1), np.uint8)}], codecs={"x": "zstd"})
    loader = Loader(source, window, 1, transforms=transforms, num_threads=1, prefetch=2)
    tracemalloc.start()
    try:
        with iter(loader) as batches:
            for _ in range(3):
                next(batches)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
