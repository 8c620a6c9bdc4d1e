"""What all kinds of input share: finding files, options, and the commands that look at data."""

import json
import re
import sys

import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from converters import Episode
from tests.converters.inputs import npz, pickled
from tests.helpers import (
    assert_same,
    coded,
    episodes,
    everything,
    example,
    framed,
    listing,
    put,
    write_videos,
)
from tests.store.test_store import all_records, png


@pytest.fixture
def pictures(tmp_path):
    stored = [coded(i, 5 + i, (16, 16)) for i in range(4)]
    records = [example({**e, "video": list(map(png, e["video"])), "level": i}) for i, e in enumerate(stored)]
    return put(tmp_path / "in.tfrecord", framed(*records)), stored


def test_fields_can_be_kept_dropped_and_renamed(tmp_path, pictures):
    flags = ["--keep", "*o*", "--drop", "code", "--rename", "video=rgb", "--codec", "rgb=lz4"]
    result = episodes("convert", pictures[0], "--out", tmp_path / "out", *flags)
    assert "Dropped as asked: code, level" in result.out
    assert_same(everything(tmp_path / "out"), [{"rgb": e["video"], "action": e["action"]} for e in pictures[1]])
    assert pipeline.EpisodeSource(tmp_path / "out").fields["rgb"].codec == "lz4"
    assert "it lacks code, level" in episodes("verify", tmp_path / "out", "--against", pictures[0]).out


def test_resizing_is_lossless_after_the_resize_and_jpeg_reports_its_psnr(tmp_path, pictures):
    converters.convert(pictures[0], tmp_path / "small", resize=(8, 12))
    small = np.concatenate([episode["video"] for episode in everything(tmp_path / "small")])
    assert_same(
        small[0], np.asarray(Image.fromarray(pictures[1][0]["video"][0]).resize((12, 8), Image.Resampling.BILINEAR))
    )
    result = episodes(
        "convert",
        pictures[0],
        "--out",
        tmp_path / "lossy",
        "--resize",
        "video=8x12",
        "--codec",
        "jpeg",
        "--jpeg-quality",
        50,
    )
    lossy = np.concatenate([episode["video"] for episode in everything(tmp_path / "lossy")])
    assert f"PSNR {10 * np.log10(255**2 / np.mean((lossy.astype(float) - small) ** 2)):.1f} dB" in result.out
    assert "lossy JPEG" in episodes("verify", tmp_path / "lossy", "--against", pictures[0]).out


def test_codecs_do_not_change_the_fingerprint(tmp_path, pictures):
    codecs = ("png", "raw", "jpeg")
    for codec in codecs:
        assert bool(converters.convert(pictures[0], tmp_path / codec, codecs=codec)[0].psnr) == (codec == "jpeg")
    assert len({pipeline.EpisodeSource(tmp_path / codec).fingerprint for codec in codecs}) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_function_rewrites_or_drops_episodes_and_slices_keep_their_bytes(tmp_path, pictures, workers):
    def rewrite(episode):
        if episode.metadata["level"] % 2 == 0:
            return None
        episode = episode[:-1]
        episode.steps["action"] *= 2
        return Episode(
            {**episode.steps, "mean": np.asarray(episode.steps["video"]).mean(axis=(1, 2, 3))}, {"n": len(episode)}
        )

    (report,) = converters.convert(pictures[0], tmp_path / "out", transform=rewrite, workers=workers, shard_size=1)
    kept = [{name: values[:-1] for name, values in e.items()} for e in pictures[1][1::2]]
    expected = [
        {**e, "action": e["action"] * 2, "mean": e["video"].mean(axis=(1, 2, 3)), "n": len(e["code"])} for e in kept
    ]
    assert_same(everything(tmp_path / "out"), expected)
    assert report.dropped == 2
    assert set(map(png, kept[0]["video"])) < {record[4:-4] for record in all_records(tmp_path / "out")}
    assert converters.verify(tmp_path / "out", pictures[0], transform=rewrite).ok


def test_an_edit_in_place_reaches_only_its_own_episode(tmp_path):
    def double(episode):
        episode.steps["reward"] *= 2
        episode.metadata["goal"] *= 2
        return episode

    shared = {"reward": np.ones(4), "goal": np.ones(3)}  # a pickle holds each of these once
    pickled(tmp_path / "a.pkl", [{"code": np.arange(4) + number, **shared} for number in range(3)])
    converters.convert(tmp_path / "a.pkl", tmp_path / "out", axes="episode,step", per_episode="goal", transform=double)
    found = [(episode["reward"].tolist(), episode["goal"].tolist()) for episode in everything(tmp_path / "out")]
    assert found == [([2] * 4, [2] * 3)] * 3


def test_a_renamed_field_never_replaces_one_that_only_later_episodes_have(tmp_path):
    npz(tmp_path / "in" / "0.npz", act=np.zeros(4))
    npz(tmp_path / "in" / "1.npz", act=np.zeros(4), action=np.ones(4))
    with pytest.raises(pipeline.UsageError, match="1.npz.*two fields one name, 'action'"):
        converters.convert(tmp_path / "in", tmp_path / "out", rename={"act": "action"})


def test_a_dry_run_estimates_and_writes_nothing(tmp_path):
    write_videos(tmp_path / "in", 3, 20, 20, (32, 32))
    result = episodes("convert", tmp_path / "in", "--out", tmp_path / "out", "--dry-run")
    assert all(text in result.out for text in ("raw_video", "uint8:32x32x3", "Estimated size"))
    (planned,) = converters.convert(tmp_path / "in", tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    assert 0.9 < planned.size / converters.convert(tmp_path / "in", tmp_path / "out")[0].size < 1.1


def test_paths_are_shown_as_they_were_given(tmp_path, monkeypatch):
    write_videos(tmp_path / "in", 1, 2)
    put(tmp_path / "in" / "README", b"text")
    monkeypatch.chdir(tmp_path)
    summary = episodes("convert", "in", "--out", "data/out").out
    assert (summary.startswith("data/out: "), "files: in/README\n" in summary) == (True, True)
    assert episodes("convert", "in", "--out", "data/out").err.startswith("Error: data/out already holds")
    assert episodes("info", "data/out").out.startswith("data/out\n")
    assert episodes("info", tmp_path / "data/out").out.startswith(f"{tmp_path}/data/out\n")


def test_the_progress_bar_reaches_the_end(tmp_path, capsys):
    write_videos(tmp_path / "in", 2, 2)
    converters.convert(tmp_path / "in", tmp_path / "out", progress=True)
    assert "4.4/4.4 kB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--field", "video"], "NAME=VALUE"),
        (["--field", "video=uint9:3"], "Did you mean 'uint8'"),
        (["--field", "video=uint8:axb"], "DTYPE:SHAPE"),
        (["--keep", "vidoe"], "Did you mean 'video'"),
        (["--drop", "vidoe"], "Did you mean 'video'"),
        (["--keep", "level"], "time axis"),
        (["--codec", "vidoe=zstd"], "Did you mean 'video'"),
        (["--codec", "video=zip"], "zstd"),
        (["--codec", "action=jpeg"], "'action'.*images"),
        (["--resize", "action=4x4"], "'action'"),
        (["--resize", "4"], "HEIGHTxWIDTH"),
        (["--rename", "code=action"], "one name"),
        (["--rename", "code=_code"], "--rename"),
        (["--workers", "0"], "at least 1"),
        (["--task", "2/2"], "I < N"),
        (["--on-error", "ignore"], "skip"),
        (["--group", "a"], "does not apply"),
        (["--wokers=2"], "No such option"),
        (["nothing*"], "matches no file"),
    ],
)
def test_a_bad_call_exits_with_2_and_writes_nothing(tmp_path, pictures, flags, message):
    result = episodes("convert", pictures[0], "--out", tmp_path / "out", *flags)
    assert result.status == 2
    assert re.search(message, result.err)
    assert not (tmp_path / "out").exists()


def test_a_dataset_is_replaced_only_on_request_and_only_by_input_that_reads(tmp_path, pictures):
    command = ("convert", pictures[0], "--out", tmp_path / "out")
    assert episodes(*command).status == 0
    again = episodes(*command)
    assert (again.status, "--overwrite" in again.err) == (2, True)
    assert episodes("convert", put(tmp_path / "bad.tfrecord", b"garbage"), *command[2:], "--overwrite").status == 1
    assert len(everything(tmp_path / "out")) == 4
    assert episodes(*command, "--overwrite", "--drop", "code").status == 0
    assert listing(tmp_path / "out") == [
        "commits/0.json",
        "commits/1.json",
        "index-00001.bin",
        "manifest.json",
        "shard-00001-00000-00000.array_record",
    ]


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    said = episodes("convert", put(tmp_path / "a.h5", b"x"), "--out", tmp_path / "out").err
    assert "the 'hdf5' extra" in said and "'h5py>=" in said and said.count("pip install") == 1


def test_steps_share_a_compressed_record_only_where_that_pays(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (8, 48, 48, 3), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", camera=noise, game=noise[[0] * 8])
    converters.convert(tmp_path / "a.npz", tmp_path / "out")
    groups = json.loads((tmp_path / "out" / "manifest.json").read_text())["groups"]
    assert {g["fields"][0]: g["steps_per_record"] for g in groups if g["codec"] == "zstd"} == {"camera": 1, "game": 4}
