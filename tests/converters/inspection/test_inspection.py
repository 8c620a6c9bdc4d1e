import json
import os
import re

import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from tests.helpers import (
    assert_same,
    coded,
    episodes,
    framed,
    put,
    video_example,
    write,
    write_videos,
)


@pytest.mark.parametrize("change", ["value", "missing", "extra"])
def test_verify_sees_any_difference_from_the_inputs(tmp_path, change):
    videos = write_videos(tmp_path / "in", 2, 2)
    converters.convert(tmp_path / "in", tmp_path / "out")
    assert episodes("verify", tmp_path / "out", "--against", *sorted((tmp_path / "in").iterdir())).status == 0
    if change == "value":
        videos[3][2, 1, 1, 1] ^= 1
    changed = {"value": videos[2:], "missing": videos[2:3], "extra": videos[2:] + videos[:1]}[change]
    put(tmp_path / "in" / "part1.tfrecord", framed(*map(video_example, changed)))
    result = episodes("verify", tmp_path / "out", "--against", tmp_path / "in")
    assert result.status == 1
    assert {"value": "episode 3, differs", "missing": "only 3", "extra": "ends before it"}[change] in result.out


def test_info(source):
    about = json.loads(episodes("info", source.path, "--json").out)
    assert (about["episodes"], about["steps"], about["fields"]["video"]["stored_bytes"]) == (13, 401, 401 * 144)
    assert [row["episodes"] for row in about["lengths"]["histogram"]] == [12, *[0] * 8, 1]
    assert re.search(
        r"video +uint8:8x6x3 +step +raw +57.7 kB.*1-30 +12 +####", episodes("info", source.path).out, re.DOTALL
    )


def test_info_says_which_executor_reads(source, monkeypatch):
    assert f"Executor: {source.table.executor}\n" in episodes("info", source.path).out
    monkeypatch.setenv("EPISODE_PIPELINE_EXECUTOR", "reference")
    assert json.loads(episodes("info", source.path, "--json").out)["executor"] == "reference"


def test_names_from_data_stay_plain_text(tmp_path):
    name = "[bold]\x1b[2J../../x\n"
    file = put(tmp_path / "in" / "\x1b[31m.tfrecord", framed(video_example(coded(0, 2)["video"], **{name: 1})))
    out = tmp_path / "in" / "out"
    results = [
        episodes("convert", file, "--out", out),
        episodes("info", out),
        episodes("stats", out, "--out", out / "s"),
    ]
    assert all(r"[bold]\x1b[2J../../x\n" in result.out for result in results)
    assert "\x1b" not in "".join(
        r.out + r.err for r in [*results, episodes("convert", put(file, b"bad"), "--out", out)]
    )
    assert os.listdir(tmp_path) == ["in"]


def test_previews_show_the_right_frames(tmp_path, source):
    assert episodes("preview", source.path, "--out", tmp_path / "a.GIF", "--episode", 4).status == 0
    with Image.open(tmp_path / "a.GIF") as gif:
        gif.seek(8)
        assert (gif.n_frames, gif.convert("RGB").getpixel((3, 16))) == (9, (5, 8, 0))
    flags = ["--step", 7, "--seed", 3, "--window", 1, "--batch-size", 5]
    assert episodes("preview", source.path, "--out", tmp_path / "b.png", *flags).status == 0
    with Image.open(tmp_path / "b.png") as sheet:
        edge = np.asarray(sheet)[:, 0]
    is_frame = (edge != 255).any(axis=1)  # labels and gaps are white
    corners = edge[1:][is_frame[1:] & ~is_frame[:-1]]
    assert_same(corners, pipeline.Loader(source, 1, 5, seed=3).batch_at(7)["video"][:, 0, 0, 0])
    assert episodes("preview", source.path, "--out", tmp_path / "c.png", "--episode", 99).status == 2
    assert episodes("preview", write(tmp_path / "x", [{"x": [1]}]).path, "--out", tmp_path / "c.png").status == 2
