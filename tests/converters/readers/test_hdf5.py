"""HDF5 files as robots write them."""

import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import hdf5
from tests.converters.readers.test_tables import EPISODES, RUNS, UNEQUAL, advised, converted, following, run
from tests.helpers import assert_same, everything, put, write
from tests.store.test_store import png


def test_hdf5_with_an_episode_per_file(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, episode in enumerate(UNEQUAL):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/images/top"], file["action"], file["task"] = episode["video"], episode["action"], "lift"
            files = file.create_dataset("wrist", (len(episode["video"]),), h5py.vlen_dtype(np.uint8))
            for step, frame in enumerate(episode["video"]):
                files[step] = np.frombuffer(png(frame), np.uint8)
            file.attrs["sim"] = True
    expected = [
        {"observations/images/top": e["video"], "wrist": e["video"], "action": e["action"], "task": "lift", "sim": True}
        for e in UNEQUAL
    ]
    assert_same(converted(tmp_path), expected)


@pytest.mark.parametrize("names", [("demo_1", "demo_2", "demo_10"), ("apple", "pear", "plum")])
def test_hdf5_with_an_episode_per_group(tmp_path, names):
    (folder := tmp_path / "in").mkdir()
    with h5py.File(folder / "all.h5", "w") as file:
        for name, episode in zip(names, UNEQUAL, strict=True):
            file.create_group(f"data/{name}").update(episode)
            file[f"data/{name}"].attrs["name"] = name
        file["mask/train"] = [1]
    options = {} if "demo_1" in names else {"group": "data/*"}
    if options:
        with pytest.raises(pipeline.UsageError, match=r"--group 'data/\*'"):
            converters.convert(folder, tmp_path / "out")
    (report,) = converters.convert(folder, tmp_path / "out", shard_size=4000, workers=1, **options)
    assert "mask" in report.notes[0]
    assert_same(everything(tmp_path / "out"), [{**e, "name": name} for e, name in zip(UNEQUAL, names, strict=True)])


def demos(folder, masks):
    arrays = {f"data/demo_{i}/{name}": values for i, e in enumerate(EPISODES) for name, values in e.items()}
    arrays |= {f"mask/{name}": np.array([f"demo_{i}" for i in own], "S") for name, own in masks.items()}
    info = json.dumps({"language_instruction": "lift it"})
    hdf5(folder / "a.hdf5", arrays, {"data": {"problem_info": info, "total": 18}})


def test_masks_are_splits_and_parents_attributes_are_inherited(tmp_path):
    demos(tmp_path / "in", {"train": [0, 2], "valid": [1], "better": [2]})
    found = {report.split: everything(report.path) for report in run(tmp_path, shard_size=2000)}
    assert {split: [e["code"][0] for e in own] for split, own in found.items()} == {
        "train": [1000, 3000],
        "valid": [2000],
    }
    assert [(e["language_instruction"], e["total"], e["mask/better"]) for e in found["train"]] == [
        ("lift it", 18, False),
        ("lift it", 18, True),
    ]
    assert [e["mask/valid"] for e in converted(tmp_path, merge_splits=True)] == [False, True, False]


def test_what_lies_around_an_episode_changes_neither_ids_nor_robomimics_fields(tmp_path):
    def source(**options):
        return pipeline.EpisodeSource(run(tmp_path, merge_splits=True, **options)[0].path)

    plain = write(tmp_path / "plain", EPISODES)
    demos(tmp_path / "in", {"better": [2]})
    assert source().ids.tolist() == plain.ids.tolist()
    demos(tmp_path / "in", {})
    with h5py.File(tmp_path / "in" / "a.hdf5", "a") as file:
        file["data"].attrs["env_args"] = file["data"].attrs.pop("problem_info")
    assert (set(source().fields), source().ids.tolist()) == (set(plain.fields), plain.ids.tolist())
    assert "--per-episode env_args" in "".join(run(tmp_path)[0].notes)
    assert set(source(per_episode="env_args").fields) == {*plain.fields, "env_args"}


def test_overlapping_and_partial_masks_lose_nothing(tmp_path):
    demos(tmp_path / "in", {"train": [0, 1], "valid": [1]})
    reports = run(tmp_path)
    assert [(report.split, report.episodes) for report in reports] == [("other", 1), ("train", 2), ("valid", 1)]
    assert "The split 'valid' has 1 of these episodes too" in "".join(reports[1].notes)


def test_zero_padded_jpeg_rows(tmp_path):
    files = [inputs.image(frame, "JPEG", quality=20 + 10 * t) for t, frame in enumerate(EPISODES[0]["video"])]
    rows = np.stack([np.frombuffer(file.ljust(1000, b"\0"), np.uint8) for file in files])
    hdf5(tmp_path / "in" / "a.h5", {"top": rows, "compress_len": [list(map(len, files))], "action": np.ones((6, 2))})
    expected = np.stack([np.array(Image.open(io.BytesIO(file))) for file in files])
    assert np.abs(converted(tmp_path)[0]["top"].astype(int) - expected).max() <= 2


@pytest.mark.parametrize("wrap", [lambda data: np.frombuffer(data, np.uint8), np.void])
@pytest.mark.parametrize(("codec", "container", "is_kept"), [("libx264", "mp4", True), ("ffv1", "matroska", False)])
def test_a_video_file_in_an_array(tmp_path, wrap, codec, container, is_kept):
    data, frames = inputs.movie(7, codec, container)
    hdf5(tmp_path / "in" / "a.h5", {"camera": wrap(data), "action": np.ones((7, 2))})
    assert_same(converted(tmp_path), [{"camera": frames, "action": np.ones((7, 2))}])
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert (source.fields["camera"].coder.holds_video, source.fps[0]) == (is_kept, 10)


@pytest.mark.parametrize("block", [512, 8192])
def test_user_blocks_named_types_and_a_file_that_is_open(tmp_path, block):
    hdf5(tmp_path / "in" / "a.mat", {"action": np.ones((3, 2)), "type": np.dtype("f4")}, userblock_size=block)
    with h5py.File(tmp_path / "in" / "a.mat", "r"):
        assert_same(converted(tmp_path), [{"action": np.ones((3, 2))}])


def test_plugin_filters(tmp_path):
    plugin = pytest.importorskip("hdf5plugin")
    with h5py.File(put(tmp_path / "in" / "a.h5", b""), "w") as file:
        file.create_dataset("video", data=EPISODES[0]["video"], **plugin.Zstd())
        file.create_dataset("odd", (6,), "f4", chunks=(6,), compression=60000, allow_unknown_filter=True)
    with pytest.raises(pipeline.DataError, match="filter 60000"):
        converted(tmp_path)
    assert_same(converted(tmp_path, drop="odd"), [{"video": EPISODES[0]["video"]}])


@pytest.mark.parametrize(
    ("source", "key", "problem"),
    [
        ("parts/s.h5", "x", None),
        ("gone.h5", "x", "missing"),
        ("parts/s.h5", "y", "missing"),
        ("../s.h5", "x", "outside"),
    ],
)
def test_a_virtual_dataset_needs_its_source_among_the_inputs(tmp_path, source, key, problem):
    for place in (tmp_path / "in" / "parts", tmp_path):
        hdf5(place / "s.h5", {"x": np.arange(1.0, 4)})
    layout = h5py.VirtualLayout((3,), "f8")
    layout[:] = h5py.VirtualSource(source, key, (3,))
    with h5py.File(file := tmp_path / "in" / "a.h5", "w") as written:
        written.create_virtual_dataset("x", layout)
    if problem:
        with pytest.raises(pipeline.DataError, match=problem):
            converters.convert(file, tmp_path / "out")
    else:
        assert everything(converters.convert(file, tmp_path / "out")[0].path)[0]["x"].tolist() == [1, 2, 3]


def test_external_storage_stays_inside_the_inputs(tmp_path):
    with h5py.File(put(tmp_path / "in" / "a.h5", b""), "w") as file:
        file.create_dataset("x", (4,), "u1", external=[(put(tmp_path / "other", b"abcd"), 0, 4)])
    with pytest.raises(pipeline.DataError, match="outside the inputs"):
        converted(tmp_path)


def test_what_lies_outside_the_episodes_is_lost_unless_it_is_dropped(tmp_path):
    hdf5(tmp_path / "in" / "a.h5", {"demo_0/action": np.ones((3, 2)), "force": np.ones((99, 6))})
    converters.convert(tmp_path / "in", tmp_path / "out")
    assert not converters.verify(tmp_path / "out", tmp_path / "in").ok
    run(tmp_path, drop="force")


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("left", [{}, {"obs": np.array([]), "action": np.array([])}, {"action": np.zeros((0, 2))}])
def test_an_aborted_demo_has_no_steps_and_an_initial_state_is_one_value(tmp_path, place, left):
    own = [*RUNS[:place], left, *RUNS[place:]]
    arrays = {f"data/demo_{n}/{name}": values for n, demo in enumerate(own) for name, values in demo.items()}
    hdf5(tmp_path / "in" / "a.h5", arrays | {f"data/demo_{n}/initial_state/q": [[n] * 9] for n in range(4)})
    found = converted(tmp_path)
    assert [e.pop("initial_state/q").tolist() for e in found] == [[[n] * 9] for n in range(4)]
    assert len(found.pop(place)["action"]) == 0
    assert_same(found, RUNS)


def recording(path, written, rows, fill=0):
    """Makes room for 20 steps, and writes so many of each array."""
    with h5py.File(put(path, b""), "w") as file:
        for (name, values), count in zip(RUNS[1].items(), written, strict=True):
            shape = values.shape[1:]
            file.create_dataset(name, (20, *shape), "f8", chunks=rows and (rows, *shape), fillvalue=fill)[:count] = (
                np.resize(values, (count, *shape))
            )


@pytest.mark.parametrize(
    ("written", "rows", "fill"),
    [((9, 9), 1, 0), ((10, 9), 1, 0), ((15, 9), 4, 0), ((9, 9), 4, np.nan), ((9, 9), 20, -1), ((9, 9), None, 0)],
)
def test_a_killed_recording_ends_where_it_ends(tmp_path, written, rows, fill):
    recording(tmp_path / "in" / "a.h5", written, rows, fill)
    assert_same(following(tmp_path, "--absent-chunks trim"), [RUNS[1]])
    assert len(converted(tmp_path, absent_chunks="fill")[0]["obs"]) == 20


def test_an_array_that_was_written_only_in_part_is_asked_about(tmp_path):
    recording(tmp_path / "in" / "a.h5", (20, 4), 2)
    with pytest.raises(pipeline.DataError, match="'action' is blank or was never written from step 4 on"):
        run(tmp_path, absent_chunks="fail")
    assert len(converted(tmp_path, absent_chunks="trim")[0]["obs"]) == 4
    flags, (found,) = advised(tmp_path)
    assert (flags, found["action"][:, 0].tolist()) == ("--absent-chunks fill", [2] * 4 + [0] * 16)
    assert len(converted(tmp_path, drop="action")[0]["obs"]) == 20


def test_an_array_that_was_never_written_ends_no_episode(tmp_path):
    recording(tmp_path / "in" / "a.h5", (20, 0), 2)
    with pytest.raises(pipeline.DataError, match="'action' was never written"):
        run(tmp_path, absent_chunks="trim")


def test_short_episodes_are_cut_out_of_compressed_chunks(tmp_path):
    x, starts = np.arange(120.0).reshape(60, 2), [0, 1, 4, 5, 19, 20, 27, 59]
    with h5py.File(put(tmp_path / "in" / "a.h5", b""), "w") as file:
        file.create_dataset("x", data=x, chunks=(8, 2), compression="gzip")
        file["is_first"] = np.isin(range(60), starts)
    assert_same([e["x"] for e in converted(tmp_path)], np.split(x, starts[1:]))


def test_an_episode_may_come_to_rest(tmp_path):
    arrays = {"action": np.repeat([[1.0], [0]], 5, 0), "reward": np.zeros(10)}
    hdf5(tmp_path / "in" / "a.h5", arrays)
    assert_same(converted(tmp_path), [arrays])


def test_packed_values_are_unpacked(tmp_path):
    packing = {"scale_factor": np.float32(0.25), "add_offset": np.float32(5), "_FillValue": np.int16(-1), "unit": "N"}
    hdf5(tmp_path / "in" / "a.h5", {"force": np.int16([0, 2, -1])}, {"force": packing})
    (found,) = converted(tmp_path)
    np.testing.assert_array_equal(found.pop("force"), np.float32([5, 5.5, np.nan]), strict=True)
    assert found == {"force/unit": "N"}
    (kept,) = converted(tmp_path, packed="keep")
    assert (kept["force"].tolist(), kept["force/scale_factor"]) == ([0, 2, -1], 0.25)


def test_files_of_one_step_are_each_unpacked_by_their_own_scale(tmp_path):
    for step, scale in enumerate([0.5, 1.0, 4.0]):
        hdf5(tmp_path / "in" / f"{step}.h5", {"wind": np.int16([2, 6])}, {"wind": {"scale_factor": scale}})
    assert_same(converted(tmp_path, axes="none"), [{"wind": np.array([[1.0, 3], [2, 6], [8, 24]])}])


def test_a_packed_value_of_the_episode_is_unpacked_whatever_is_kept(tmp_path):
    arrays = {"action": np.ones((3, 2)), "mass": np.int16(6)}
    hdf5(tmp_path / "in" / "a.h5", arrays, {"mass": {"scale_factor": [0.5]}})
    (found,) = converted(tmp_path, keep=["action", "mass"])
    assert (sorted(found), found["mass"].tolist()) == (["action", "mass"], 3)


def test_a_scale_on_frames_is_asked_about(tmp_path):
    depth = np.full((2, 8, 8), 1500, np.uint16)
    hdf5(tmp_path / "in" / "a.h5", {"depth": depth}, {"depth": {"scale_factor": 0.001}})
    assert_same(advised(tmp_path)[1][0]["depth"], depth)
    assert_same(converted(tmp_path, packed="unpack"), [{"depth": depth * 0.001}])


@pytest.mark.parametrize("names", [["obs"], ["obs", "action"]])
def test_matlabs_axes_are_reversed(tmp_path, names):
    arrays = {name: RUNS[1][name].T for name in names}
    hdf5(tmp_path / "in" / "a.mat", arrays, {name: {"MATLAB_class": "double"} for name in names}, userblock_size=512)
    flags, (found,) = advised(tmp_path)
    assert flags == "--axes reversed"
    assert_same([found[name] for name in names], [RUNS[1][name] for name in names])
