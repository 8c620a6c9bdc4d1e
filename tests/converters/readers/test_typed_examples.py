"""Examples that hold serialized tensors or video files, and Examples in ArrayRecords."""

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import follow, movie, records
from tests.helpers import assert_same, coded, everything, video_example
from tests.videos import moving, write_video

EPISODES = [coded(i, length) for i, length in enumerate([5, 1, 7])]


def converted(tmp_path, **options):
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    return everything(tmp_path / "out")


@pytest.fixture
def packed(tf):
    return lambda value: tf.io.serialize_tensor(value).numpy()


@pytest.mark.parametrize("options", [{}, {"fields": {"action": "float32"}}])
def test_a_tensor_per_episode(tmp_path, packed, options):
    stored = [{**e, "pose": np.eye(4), "level": np.int8(3), "say": ["go"] * len(e["code"])} for e in EPISODES]
    records(tmp_path / "in", [{**{k: packed(v) for k, v in e.items()}, "code": e["code"]} for e in stored])
    assert_same(converted(tmp_path, **options), stored)


@pytest.mark.parametrize("as_sequence", [False, True])
def test_a_tensor_per_step(tmp_path, packed, as_sequence):
    lists = [{name: list(map(packed, values)) for name, values in e.items()} for e in EPISODES]
    records(tmp_path / "in", [{}] * 3, lists) if as_sequence else records(tmp_path / "in", lists)
    assert_same(converted(tmp_path), EPISODES)


def test_a_tensor_per_record_of_one_step(tmp_path, packed):
    records(tmp_path / "in", [{name: packed(values[t]) for name, values in EPISODES[0].items()} for t in range(5)])
    with pytest.raises(pipeline.UsageError, match="If a record is one step"):
        converted(tmp_path)
    assert_same(converted(tmp_path, episode_per_file=True), EPISODES[:1])


@pytest.mark.parametrize("step", [{"obs": np.ones(17), "action": np.ones(6)}, {"action": np.ones(6), "reward": 1.0}])
def test_the_entries_of_a_vector_are_not_taken_for_steps(tmp_path, packed, step):
    records(tmp_path / "in", [{name: packed(value) for name, value in step.items()}] * 3)
    with pytest.raises(pipeline.UsageError, match="If a record is one step"):
        converted(tmp_path)


def test_a_video_file_keeps_its_packets(tmp_path):
    movies = [(inputs.movie(len(e["code"])), e["action"]) for e in EPISODES]
    records(tmp_path / "in", [{"clip": data, "action": action} for (data, _), action in movies])
    assert_same(converted(tmp_path), [{"clip": frames, "action": action} for (_, frames), action in movies])
    assert pipeline.EpisodeSource(tmp_path / "out").fields["clip"].coder.holds_video


def test_examples_in_an_array_record(tmp_path):
    writer = ArrayRecordWriter(str(tmp_path / "in"), "group_size:1")
    for episode in EPISODES:
        writer.write(video_example(**episode))
    writer.close()
    assert_same(converted(tmp_path), EPISODES)


def test_a_video_in_the_context_of_a_sequence_has_steps(tmp_path):
    file, frames = movie(5)
    records(tmp_path / "a.tfrecord", [{"clip": file}], [{"action": np.ones((4, 2), np.float32)}])
    assert follow(tmp_path / "a.tfrecord", tmp_path / "out") == ("--align trim", "1 episode of 4 steps")
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert_same(source[0]["clip"], frames[:4])
    assert (source.fields["clip"].codec, source.fps.tolist()) == ("video", [10])


def test_an_embedded_video_of_uneven_rate_has_none(tmp_path):
    file = write_video(tmp_path / "a.mkv", moving(5), rate=10, times=[0, 1, 2, 3, 8])
    records(tmp_path / "in", [{"clip": file.read_bytes()}])
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out")
    assert np.isnan(pipeline.EpisodeSource(tmp_path / "out").fps).all()
    assert "in 'clip', the frame rate varies" in report.notes[0]


def test_a_first_record_without_its_tensors_costs_only_itself(tmp_path, packed):
    stored = [{name: packed(values) for name, values in e.items()} for e in EPISODES]
    records(tmp_path / "in", [{**stored[0], "action": []}, *stored])
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert_same(everything(tmp_path / "out"), EPISODES)


def test_a_name_that_the_loader_reserves_is_renamed_by_advice(tmp_path):
    records(tmp_path / "a.tfrecord", [{"_id": 7}], [{"action": np.ones((4, 2), np.float32)}])
    assert follow(tmp_path / "a.tfrecord", tmp_path / "out")[0] == "--rename _id=id"


def test_videos_of_two_rates_give_their_sequence_none(tmp_path):
    clips = {
        f"at_{rate}": write_video(tmp_path / f"{rate}.mp4", moving(4), rate=rate).read_bytes() for rate in (10, 20)
    }
    records(tmp_path / "in", [clips], [{"action": np.ones((4, 2), np.float32)}])
    converted(tmp_path)
    assert np.isnan(pipeline.EpisodeSource(tmp_path / "out").fps).all()
