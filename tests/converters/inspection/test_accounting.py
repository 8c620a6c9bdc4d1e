"""People delete their inputs on the word of `verify --against`."""

import shlex

import numpy as np
import pytest

import converters
import pipeline
from tests.converters.inputs import image, movie, npz
from tests.helpers import coded, episodes, put


def converted(tmp_path, name, data=b"1,2\n", **options):
    put(tmp_path / "in" / "take.mp4", movie(3)[0])
    put(tmp_path / "in" / name, data)
    return converters.convert(tmp_path / "in", tmp_path / "out", workers=1, **options)[0]


@pytest.mark.parametrize(
    "name",
    ["take.jsonl", "take.json", "take.TXT", "logs/joints.CSV", "actions.json", "imu.bin", "take.log", "a b*.tsv"],
)
def test_a_side_file_with_data_fails_until_it_is_dropped(tmp_path, name):
    assert name in converted(tmp_path, name).notes[0]
    command = ["verify", tmp_path / "out", "--against", tmp_path / "in"]
    result = episodes(*command)
    assert (result.status, name in result.out) == (1, True)
    assert episodes(*command, *shlex.split(result.out.strip().rpartition("verify with ")[2][:-1])).status == 0


def test_a_log_of_actions_is_data(tmp_path):
    converted(tmp_path, "actions.log")
    assert not converters.verify(tmp_path / "out", tmp_path / "in").ok


def test_the_conversions_own_drop_counts(tmp_path):
    assert not any("jsonl" in note for note in converted(tmp_path, "take.jsonl", drop="*.jsonl").notes)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok


@pytest.mark.parametrize("name", ["README.md", "SHA256SUMS", "record.py", ".DS_Store", "dataset_stats.json", "run.log"])
def test_paperwork_is_no_data(tmp_path, name):
    converted(tmp_path, name)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok


@pytest.mark.parametrize("name", ["info.json", "goal.png", "robot.log"])
@pytest.mark.parametrize(("folders", "is_data"), [(["ep0", "ep1"], True), (["train", "val"], False)])
def test_a_side_file_of_each_episode_is_data(tmp_path, name, folders, is_data):
    for number, folder in enumerate(folders):
        npz(tmp_path / "in" / folder / "steps.npz", **coded(number, 3))
        put(tmp_path / "in" / folder / name, image(np.zeros((2, 2), np.uint8)) if name.endswith("png") else b"{}")
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok != is_data
    assert converters.verify(tmp_path / "out", tmp_path / "in", drop=name).ok


def test_another_input_shows_in_a_lossy_camera_that_is_no_part_of_the_id(tmp_path):
    def write(shade):
        with pipeline.EpisodeWriter(tmp_path / "in", overwrite=True) as writer:
            writer.write({"video": np.full((2, 16, 16, 3), shade, np.uint8)}, id=1)

    write(10)
    converters.convert(tmp_path / "in", tmp_path / "out", codecs="jpeg", workers=1)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    write(40)
    assert "PSNR" in converters.verify(tmp_path / "out", tmp_path / "in").problems[0]


@pytest.mark.parametrize("middle", [None, b""])
def test_a_missing_shard_is_refused_unless_the_others_were_picked(tmp_path, middle):
    paths = [tmp_path / "in" / f"d-0000{number}-of-00003.npz" for number in range(3)]
    for number in (0, 2):
        npz(paths[number], **coded(number, 3))
    if middle is not None:
        put(paths[1], middle)
    for given in (tmp_path / "in", tmp_path / "in" / "*.npz"):
        with pytest.raises(pipeline.DataError, match="1 of 3 shards are missing or empty.*d-00001-of-00003"):
            converters.convert(given, tmp_path / "out")
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1)
    assert (report.episodes, report.skipped, converters.verify(report.path, tmp_path / "in").ok) == (2, 1, False)
    assert converters.convert(paths[0], tmp_path / "one", workers=1)[0].episodes == 1
    npz(paths[1], **coded(1, 3))
    assert converters.convert(paths[::2], tmp_path / "two", workers=1)[0].episodes == 2


def test_a_preview_is_named_but_fails_nothing(tmp_path):
    converted(tmp_path, "plot1.png", image(coded(0, 1)["video"][0]))
    verdict = converters.verify(tmp_path / "out", tmp_path / "in")
    assert (verdict.ok, "plot1.png" in verdict.cautions[0]) == (True, True)
