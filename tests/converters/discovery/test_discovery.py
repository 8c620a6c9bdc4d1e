import json
import os

import pytest

import converters
import pipeline
from tests.helpers import (
    assert_same,
    coded,
    episodes,
    everything,
    example,
    framed,
    put,
    video_example,
    write_videos,
)


def test_order_is_natural_and_side_files_are_listed(tmp_path):
    folder = tmp_path / "é [x] *"
    videos = write_videos(folder, 12, 1)
    side = ["README", "a.json", "SHA256SUMS", ".hidden", "part0.tfrecord.spec", "empty.tfrecord", "plot1.png"]
    for name in side:
        put(folder / name, b"" if "empty" in name else framed(b"x") if "spec" in name else b"text")
    (folder / "loop").symlink_to(folder)
    (tmp_path / "link").symlink_to(folder)
    forms = [
        folder,
        f"{folder}/part*.tfrecord",
        f"{tmp_path}/l*/part?*d",
        [*sorted(folder.glob("*d"), reverse=True), folder],
        tmp_path / "link",
    ]
    for number, inputs in enumerate(forms):
        (report,) = converters.convert(inputs, tmp_path / str(number))
        assert_same(everything(tmp_path / str(number)), [{"video": video} for video in videos])
    assert {os.path.basename(path) for path in report.side_files} == set(side)


def test_a_description_that_was_read_is_no_side_file(tmp_path):
    step = {"featuresDict": {"features": {"say": {"text": {}}}}}
    schema = {"featuresDict": {"features": {"steps": {"sequence": {"length": "-1", "feature": step}}}}}
    info = {"name": "d", "splits": [{"name": "train", "shardLengths": ["1"]}]}
    for name, document in {"features.json": schema, "dataset_info.json": info, "notes.json": {}}.items():
        put(tmp_path / "in" / name, json.dumps(document).encode())
    put(tmp_path / "in" / "d-train.tfrecord-00000-of-00001", framed(example({"steps/say": ["a", "b"]})))
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out")
    assert (report.split, report.side_files) == ("train", [str(tmp_path / "in" / "notes.json")])


def test_an_output_inside_the_input_is_not_read(tmp_path):
    write_videos(tmp_path, 2, 1)
    for _ in range(2):
        assert converters.convert(tmp_path, tmp_path / "out", overwrite=True)[0].episodes == 2


@pytest.mark.parametrize("names", [("train/a", "train/b", "val/a"), ("x_train_0", "x_train_1", "x-val")])
def test_splits_stay_apart_unless_merged(tmp_path, names):
    for name in names:
        put(tmp_path / "in" / name, framed(video_example(coded(0, 2)["video"])))
    assert [(r.split, r.episodes) for r in converters.convert(tmp_path / "in", tmp_path / "a")] == [
        ("train", 2),
        ("val", 1),
    ]
    assert json.loads(episodes("info", tmp_path / "a", "--json").out)["splits"]["val"]["episodes"] == 1
    assert not converters.verify(tmp_path / "a" / "train", tmp_path / "in").ok
    put(tmp_path / "in" / "other", framed(video_example(coded(0, 2)["video"])))
    with pytest.raises(pipeline.UsageError, match="--merge-splits"):
        converters.convert(tmp_path / "in", tmp_path / "b")
    assert [r.episodes for r in converters.convert(tmp_path / "in", tmp_path / "b", merge_splits=True)] == [4]


@pytest.mark.parametrize(
    "names", [("trainset", "testset"), ("pushTrain", "pushTest"), ("train_test/train", "train_test/test")]
)
def test_splits_are_found_in_longer_names(tmp_path, names):
    for name in names:
        put(tmp_path / "in" / name, framed(video_example(coded(0, 2)["video"])))
    assert [report.split for report in converters.convert(tmp_path / "in", tmp_path / "out")] == ["test", "train"]
    converters.convert(tmp_path / "in", tmp_path / "out", merge_splits=True, overwrite=True)
    assert not list((tmp_path / "out").glob("*/manifest.json"))


def test_split_names_inside_a_split_folder_are_not_merged(tmp_path):
    for name in ("train/train", "train/val"):
        put(tmp_path / "in" / name, framed(video_example(coded(0, 2)["video"])))
    with pytest.raises(pipeline.UsageError, match="--merge-splits"):
        converters.convert(tmp_path / "in", tmp_path / "out")


def test_foreign_files_are_listed_and_verify_fails_for_them(tmp_path):
    write_videos(tmp_path / "in", 1, 1)
    put(tmp_path / "in" / "actions.pkl", b"\x80\x04.")
    assert "actions.pkl" in episodes("convert", tmp_path / "in", "--out", tmp_path / "out").out
    assert "actions.pkl" in converters.verify(tmp_path / "out", tmp_path / "in").problems[0]
