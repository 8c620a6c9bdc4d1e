"""What all kinds of input share: finding files, options, and the commands that look at data."""

import json
import os
import re
import sys

import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from converters import Episode
from converters.inspection import preview
from tests.helpers import (
    assert_same,
    coded,
    episodes,
    everything,
    example,
    framed,
    put,
    video_example,
    write,
    write_videos,
)
from tests.store.test_store import all_records, png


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


def test_a_dry_run_estimates_and_writes_nothing(tmp_path):
    write_videos(tmp_path / "in", 3, 20, 20, (32, 32))
    result = episodes("convert", tmp_path / "in", "--out", tmp_path / "out", "--dry-run")
    assert all(text in result.out for text in ("raw_video", "uint8:32x32x3", "Estimated size"))
    (planned,) = converters.convert(tmp_path / "in", tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    assert 0.9 < planned.size / converters.convert(tmp_path / "in", tmp_path / "out")[0].size < 1.1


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
        (["--fps", "10"], "does not apply"),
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
    assert sorted(os.listdir(tmp_path / "out")) == ["index.bin", "manifest.json", "shard-00000-00000.array_record"]


@pytest.mark.parametrize(("module", "name", "extra"), [("av", "a.mp4", "video"), ("h5py", "a.h5", "hdf5")])
def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch, module, name, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in episodes("convert", put(tmp_path / name, b"x"), "--out", tmp_path / "out").err


@pytest.mark.parametrize("change", ["value", "missing", "extra"])
def test_verify_sees_any_difference_from_the_inputs(tmp_path, change):
    videos = write_videos(tmp_path / "in", 2, 2)
    converters.convert(tmp_path / "in", tmp_path / "out")
    assert episodes("verify", tmp_path / "out", "--against", *sorted((tmp_path / "in").iterdir())).status == 0
    videos[3][2, 1, 1, 1] ^= change == "value"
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
        corners = np.asarray(sheet)[preview._LABEL :: preview._LABEL + preview._TILE_HEIGHT + preview._GAP, 0]
    assert_same(corners, pipeline.Loader(source, 1, 5, seed=3).batch_at(7)["video"][:, 0, 0, 0])
    assert episodes("preview", source.path, "--out", tmp_path / "c.png", "--episode", 99).status == 2
    assert episodes("preview", write(tmp_path / "x", [{"x": [1]}]).path, "--out", tmp_path / "c.png").status == 2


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


def test_foreign_files_are_listed_and_verify_warns_of_them(tmp_path):
    write_videos(tmp_path / "in", 1, 1)
    put(tmp_path / "in" / "actions.pkl", b"\x80\x04.")
    assert "actions.pkl" in episodes("convert", tmp_path / "in", "--out", tmp_path / "out").out
    assert "actions.pkl" in converters.verify(tmp_path / "out", tmp_path / "in").cautions[0]


def test_steps_share_a_compressed_record_only_where_that_pays(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (8, 48, 48, 3), np.uint8)
    np.savez_compressed(tmp_path / "a.npz", camera=noise, game=noise[[0] * 8])
    converters.convert(tmp_path / "a.npz", tmp_path / "out")
    groups = json.loads((tmp_path / "out" / "manifest.json").read_text())["groups"]
    assert {g["fields"][0]: g["steps_per_record"] for g in groups if g["codec"] == "zstd"} == {"camera": 1, "game": 4}
