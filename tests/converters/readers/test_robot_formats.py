"""LeRobot, Zarr and Minari."""

import io
import json
import re
import shlex
import shutil
import sys

import fsspec
import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import converters
from converters.readers.minari import reader as minari
from converters.readers.whole import arrow
from pipeline import DataError, EpisodeSource, UsageError
from pipeline.base import limits
from tests.helpers import assert_same, episodes, files_of, write
from tests.robots import (
    CAMERA,
    FPS,
    LENGTHS,
    TASKS,
    actions,
    edit_column,
    edit_json,
    image_file,
    minari_episode,
    put_table,
    write_lerobot,
    write_minari,
    write_zarr,
)
from tests.videos import moving, write_video

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
START = f"videos/{CAMERA}/from_timestamp"
WRITERS = {"lerobot": write_lerobot, "zarr": write_zarr, "minari": lambda root: write_minari(root, "hdf5")}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "in"


def convert(given, out=None, **options):
    (report,) = converters.convert(given, out or given.parent / "out", **{"workers": 1, "overwrite": True, **options})
    return "\n".join(report.notes), EpisodeSource(report.path)


def assert_episodes(source, frames, numbers=None):
    numbers = range(len(frames)) if numbers is None else numbers
    assert len(source) == len(numbers)
    for place, number in enumerate(numbers):
        assert_same(source[place][CAMERA], frames[number])
        assert_same(source[place]["action"], actions(number, len(frames[number])))


def advised(given, out, problem):
    """Follows the first suggestion of the refusal, as a newcomer would."""
    call = ["convert", given, "--out", out, "--workers", 1]
    refusal = episodes(*call)
    assert refusal.status and re.search(problem, refusal.err), refusal.err
    flags = re.search(r"Pass (--.*?), which gives", " ".join(refusal.err.split()))[1]
    assert episodes(*call, *shlex.split(flags)).status == 0
    return EpisodeSource(out)


@pytest.mark.parametrize(
    "settings",
    [
        {"compressors": numcodecs.Blosc("zstd", shuffle=2)},
        {"compressors": None, "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        {"compressors": numcodecs.GZip(), "filters": [numcodecs.Shuffle(2)]},
        {"compressors": numcodecs.LZ4()},
        {"zarr_format": 3},
        {"zarr_format": 3, "shards": "end"},
        {"zarr_format": 3, "shards": "start"},
    ],
)
def test_zarr_as_a_folder_and_as_a_zip(root, tmp_path, settings):
    arrays = write_zarr(root, **settings)
    zips = [
        shutil.make_archive(tmp_path / "a.zarr", "zip", root),
        shutil.make_archive(tmp_path / "b", "zip", tmp_path, "in"),
    ]
    for given in (root, *zips):
        _, source = convert(given, tmp_path / "out")
        assert source.lengths.tolist() == list(LENGTHS)
        assert_same({name: np.concatenate([source[n][name] for n in range(4)]) for name in source.fields}, arrays)


def test_absent_chunks_follow_the_flag_in_shards_too(root, tmp_path):
    arrays = write_zarr(root, 3, shards="end")
    zarr.open_group(root)["data/img"][:5] = arrays["img"][:5] = 0
    (root / "data/action/c/2/0").unlink()
    refusal = episodes("convert", root, "--out", tmp_path / "out", "--workers", 1).err
    assert re.search(r"Pass --on-error skip, .* --absent-chunks fill, which gives 4 episodes", refusal)
    notes, source = convert(root, absent_chunks="fill")
    assert_same(source[0]["img"], arrays["img"][:7])
    assert "chunks of data/img are absent" in notes and "data/action/c/2/0" in notes
    with pytest.raises(DataError, match="data/action/c/2/0 is absent"):
        convert(root, absent_chunks="fail", drop="img")


def test_absent_chunks_are_never_silent(root, tmp_path):
    write_zarr(root)
    (root / "data/action/2.0").unlink()
    notes, source = convert(root)
    assert "episode 2 (data/action/2.0): chunks of data/action are absent" in notes
    assert "data/action/2.0" in " ".join(converters.verify(source.path, root).cautions)
    (root / "data/img/0.1.0.0").unlink()
    assert advised(root, tmp_path / "rest", "data/img/0.1.0.0 is absent").lengths.tolist() == list(LENGTHS[1:])
    for chunk in (root / "data/img").glob("[0-9]*"):
        chunk.unlink()
    assert list(advised(root, tmp_path / "blind", "all of its chunks").fields) == ["action"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"shape": [26, 12, 10, 3]}, "26 rows"), ({"compressor": {"id": "pickle"}}, "'pickle' is not supported"),
     ({"chunks": [2**30, 8, 10, 3]}, "above the limit"), (None, "zarray is missing")],
)  # fmt: skip
def test_a_bad_zarr_array_can_be_dropped(root, tmp_path, change, problem):
    write_zarr(root)
    edit_json(root / "data/img/.zarray", **change) if change else (root / "data/img/.zarray").unlink()
    assert list(advised(root, tmp_path / "out", problem).fields) == ["action"]


def test_zarr_tells_what_lies_outside_the_episodes(root):
    write_zarr(root)
    group = zarr.open_group(root)
    group["meta/episode_ends"][-1] = 25
    group.create_array("meta/level", data=np.arange(4) + 1)
    group.create_array("meta/camera", data=np.eye(3))
    group.create_array("data/text", shape=(27,), dtype=str)[:] = np.array(TASKS * 9)
    notes, source = convert(root)
    assert "last 2 rows" in notes and "meta/camera" in notes
    assert (source.column("meta/level").tolist(), source[1]["text"].tolist()) == ([1, 2, 3, 4], ["close"])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_minari_has_a_step_per_observation(root, monkeypatch, data_format, piece_bytes):
    monkeypatch.setattr(minari, "PIECE_BYTES", piece_bytes)
    lengths = (*LENGTHS, *[2] * 7)
    write_minari(root, data_format, lengths)
    _, source = convert(root)
    assert source.column("seed").tolist() == [1] + [2**63 + 5] * 10
    for number, length in enumerate(lengths):
        given, episode = minari_episode(number, length), source[number]
        seen = given.pop("observations")
        for name, values in given.items():
            assert_same(episode[name], np.concatenate([values, np.zeros_like(values[:1])]))
        assert_same(episode["observations/state"], seen["state"])
        assert episode["observations/mission"].tolist() == seen["mission"]
        assert episode["is_last"].tolist() == [False] * length + [True]
        pixels = np.array([Image.open(io.BytesIO(file)) for file in seen["pixels"]], int)
        assert abs(episode["observations/pixels"] - pixels).mean() < 1


def test_minari_in_parquet_streams_through_several_files(root, monkeypatch):
    write_minari(root, "parquet", [40])
    expected = convert(root)[1].ids.tolist()
    table = pq.read_table(root / "data/0/part-0.parquet")
    for number, part in enumerate((table[:17], table[17:])):
        put_table(root / f"data/0/part-{number}.parquet", part)
    asked, read = [], arrow.Parquet.read
    monkeypatch.setattr(minari, "PIECE_BYTES", 1)
    monkeypatch.setattr(arrow.Parquet, "read", lambda *given: asked.append(given[3] - given[2]) or read(*given))
    assert convert(root)[1].ids.tolist() == expected
    assert max(asked) == 3


def test_minari_with_a_missing_episode_or_seed(root, tmp_path):
    write_minari(root, "hdf5")
    with h5py.File(root / "data/main_data.hdf5", "a") as file:
        del file["episode_1"], file["episode_2"].attrs["seed"]
    assert advised(root, tmp_path / "rest", "episode 1 is missing").column("id").tolist() == [0, 2, 3]
    assert "'seed' is not converted" in convert(root / "data/main_data.hdf5", tmp_path / "out", on_error="skip")[0]


@pytest.mark.parametrize("kind", WRITERS)
def test_tasks_object_stores_and_appends_give_the_same_episodes(root, tmp_path, kind):
    WRITERS[kind](root)
    _, whole = convert(root, shard_size=100)
    for task in (1, 0):
        converters.convert(root, tmp_path / "tasks", shard_size=100, task=(task, 2), workers=1)
    assert files_of(tmp_path / "tasks") == files_of(tmp_path / "out")
    memory, url = fsspec.filesystem("memory"), f"memory://bucket/{kind}"
    memory.put(str(root), url, recursive=True)
    assert convert(url, tmp_path / "remote")[1].ids.tolist() == whole.ids.tolist()
    memory.rm(url, recursive=True)
    with pytest.raises(UsageError, match="already holds"):
        convert(root, append=True, overwrite=False)
    with pytest.raises(UsageError, match="--episode-per-file does not apply"):
        convert(root, episode_per_file=True)


def test_several_datasets_on_workers_and_by_appending(root, tmp_path):
    first, second = write_lerobot(root / "a"), write_lerobot(root / "b", "v2.1", lengths=[3, 4])
    (root / "a/README.md").write_text("A card.")
    _, source = convert(root, workers=2, shard_size=100)
    assert_episodes(source.select(range(4)), first)
    assert_episodes(source.select([4, 5]), second)
    for name in "ab":
        _, grown = convert(root / name, tmp_path / "grown", append=True, overwrite=False)
    assert grown.ids.tolist() == source.ids.tolist()
    assert converters.verify(grown.path, root).ok


def test_a_changed_file_stops_a_resumed_run(root):
    write_lerobot(root)
    converters.convert(root, root.parent / "out", shard_size=100, task=(0, 2), workers=1)
    edit_column(root / "data/chunk-000/file-000.parquet", "task_index", lambda values: [0] * len(values))
    with pytest.raises(UsageError, match="inputs"):
        converters.convert(root, root.parent / "out", shard_size=100, task=(1, 2), workers=1)


def test_a_part_of_a_dataset_is_refused(root):
    write_lerobot(root / "l"), write_zarr(root / "z"), write_minari(root / "m", "arrow")
    for part in ("l/videos", f"l/{VIDEO}", "l/*", "l/data", "z/data", "z/data/img", "m/data/0"):
        with pytest.raises(UsageError, match=f"only a part of .* Pass {root / part[0]}"):
            convert(root / part, root.parent / "out")
    (root / "l/meta/info.json").unlink()
    with pytest.raises(DataError, match="LeRobot dataset .* meta/info.json is missing"):
        convert(root / "l")


@pytest.mark.parametrize(
    ("kind", "module"), [("lerobot", "pyarrow.parquet"), ("zarr", "numcodecs"), ("minari", "h5py")]
)
def test_a_missing_library_is_named(root, monkeypatch, kind, module):
    write_zarr(root, compressors=numcodecs.Blosc()) if kind == "zarr" else WRITERS[kind](root)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{module}.*pip install '.\[inputs\]'"):
        convert(root, on_error="skip")


@pytest.mark.parametrize(
    "name",
    ["lerobot_v20_image", "lerobot_v21_video", "lerobot_v30_depth", "lerobot_v30_image", "lerobot_v30_video",
     "minari_arrow", "minari_hdf5", "zarr_diffusion_policy", "zarr_dp_jpeg2k_zip"],
)  # fmt: skip
def test_the_samples_equal_their_upstream_readers(samples, tmp_path, name):
    expected = json.loads((samples / "robot_formats" / name / "expected.json").read_text())
    _, source = convert(samples / "robot_formats" / name / expected["root"], tmp_path / "out")
    assert source.lengths.tolist() == [own.get("observation_rows", own["length"]) for own in expected["episodes"]]
    for number, own in enumerate(expected["episodes"]):
        episode, prefix = source[number], "observations/" * name.startswith("minari")
        for key in own.keys() & {"action", "actions", "task", "timestamp", "rewards", "terminations", "truncations"}:
            assert episode[key][: len(own[key])].tolist() == own[key]
        for key, means in own["frame_means"].items():
            np.testing.assert_allclose(episode[prefix + key].mean((1, 2, 3), np.float64), means, atol=0.02)
