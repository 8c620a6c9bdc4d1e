"""What LeRobot, Zarr and Minari have in common."""

import json
import sys

import fsspec
import numpy as np
import pytest

import converters
from pipeline import DataError, UsageError
from tests.converters.readers.robot_helpers import convert
from tests.helpers import assert_same, files_of
from tests.robots import (
    CAMERA,
    actions,
    edit_column,
    write_lerobot,
    write_minari,
    write_zarr,
)

VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
WRITERS = {"lerobot": write_lerobot, "zarr": write_zarr, "minari": lambda root: write_minari(root, "hdf5")}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "in"


def assert_episodes(source, frames, numbers=None):
    numbers = range(len(frames)) if numbers is None else numbers
    assert len(source) == len(numbers)
    for place, number in enumerate(numbers):
        assert_same(source[place][CAMERA], frames[number])
        assert_same(source[place]["action"], actions(number, len(frames[number])))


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
    with pytest.raises(DataError, match="l: meta/info.json is missing"):
        convert(root / "l")


@pytest.mark.parametrize(("kind", "module"), [("lerobot", "pyarrow.parquet"), ("zarr", "zarr"), ("minari", "h5py")])
def test_a_missing_library_is_named(root, monkeypatch, kind, module):
    WRITERS[kind](root)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{module}.*pip install .*'{module.partition('.')[0]}>="):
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
