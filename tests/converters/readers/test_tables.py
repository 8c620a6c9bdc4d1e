"""NumPy, HDF5 and pickle files as robots write them."""

import io
import json
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import hdf5, npz, pickled
from tests.helpers import assert_same, coded, everything, put, write

EPISODES = [coded(i, 6) for i in range(3)]


def run(tmp_path, **options):
    reports = converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in", transform=options.get("transform")).ok
    return reports


def converted(tmp_path, **options):
    return everything(run(tmp_path, **options)[0].path)


@pytest.mark.parametrize("block", [0, 1 << 20])
@pytest.mark.parametrize("axes", ["episode,step", "step,episode"])
@pytest.mark.parametrize("write", [lambda f, a: npz(f / "a.npz", **a), lambda f, a: hdf5(f / "a.h5", a)])
def test_axes(tmp_path, monkeypatch, write, axes, block):
    monkeypatch.setattr("converters.readers.tables.axes._BLOCK_BYTES", block)
    monkeypatch.setattr("converters.readers.tables.axes._SMALLEST_BLOCK", block)
    stacked = {name: np.stack([e[name] for e in EPISODES], axes.split(",").index("episode")) for name in EPISODES[0]}
    write(tmp_path / "in", {**stacked, "label": np.arange(3)})
    assert_same(converted(tmp_path, axes=axes), [{**e, "label": i} for i, e in enumerate(EPISODES)])


def test_a_file_per_step_can_be_cut(tmp_path):
    for step in (0, 1, 2, 3, 10):
        npz(tmp_path / "in" / f"{step}.npz", x=np.float32([step, 1]), say="go", last=step == 1)
    (report,) = run(tmp_path, axes="none", episode_end="last")
    assert [e["x"][:, 0].tolist() for e in everything(report.path)] == [[0, 1], [2, 3, 10]]
    assert any("numbers are missing" in note for note in report.notes)


@pytest.mark.parametrize("piece", [1, 1 << 20])
def test_padding(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("converters.readers.tables.table.PIECE_BYTES", piece)
    npz(tmp_path / "in" / "a.npz", obs=[1, 2, 3], action=[7, 8], say=["a", "b"])
    assert_same(
        converted(tmp_path, align="pad"),
        [{"obs": np.int64([1, 2, 3]), "action": np.int64([7, 8, 0]), "say": ["a", "b", ""]}],
    )


def test_episode_ends_share_out_what_is_listed_per_episode(tmp_path):
    npz(tmp_path / "in" / "a.npz", action=np.arange(5), ends=[2, 5], task=["a", "b"])
    expected = [{"action": np.arange(2), "task": "a"}, {"action": np.arange(2, 5), "task": "b"}]
    assert_same(converted(tmp_path, episode_ends="ends"), expected)
    npz(tmp_path / "in" / "a.npz", action=np.arange(5), ends=[2, 4])
    with pytest.raises(pipeline.DataError, match="rise to 5"):
        converted(tmp_path, episode_ends="ends")


def test_episode_per_file_is_obeyed_and_the_flags_inside_are_named(tmp_path):
    npz(tmp_path / "in" / "a.npz", is_first=[1, 0, 1, 0])
    (report,) = run(tmp_path, episode_per_file=True)
    assert (report.episodes, "'is_first' is set inside" in report.notes[0]) == (1, True)


def test_a_field_that_a_transform_moves_gets_its_true_shape(tmp_path):
    def trim(episode):
        episode.steps["obs"] = episode.metadata.pop("obs")[:-1]
        return episode

    npz(tmp_path / "in" / "a.npz", obs=np.ones((5, 3)), action=np.ones((4, 2)))
    assert run(tmp_path, per_episode="obs", transform=trim)[0].fields["obs"].shape == (3,)


def test_a_structured_zip_is_inflated_a_few_times_only(tmp_path, monkeypatch):
    table = np.zeros(2000, [("obs", "f4", 3), ("act", "f4"), ("done", "?")])
    table["done"][19::20] = True
    np.savez_compressed(put(tmp_path / "in" / "a.npz", b""), t=table)
    rewinds, seek = [], zipfile.ZipExtFile.seek
    monkeypatch.setattr(zipfile.ZipExtFile, "seek", lambda f, at: (rewinds.append(at < f.tell()), seek(f, at))[1])
    assert converters.convert(tmp_path / "in", tmp_path / "out", episode_end="t/done", workers=1)[0].episodes == 100
    assert sum(rewinds) < 10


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
    assert "--per-episode env_args" in run(tmp_path)[0].notes[-1]
    assert set(source(per_episode="env_args").fields) == {*plain.fields, "env_args"}


def test_overlapping_and_partial_masks_lose_nothing(tmp_path):
    demos(tmp_path / "in", {"train": [0, 1], "valid": [1]})
    reports = run(tmp_path)
    assert [(report.split, report.episodes) for report in reports] == [("other", 1), ("train", 2), ("valid", 1)]
    assert "/data/demo_1 into several splits" in reports[1].notes[-1]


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


STEPS = [{"obs": {"rgb": EPISODES[0]["video"][t]}, "action": EPISODES[0]["action"][t], "say": "go"} for t in range(6)]
COLUMNS = {"obs/rgb": EPISODES[0]["video"], "action": EPISODES[0]["action"], "say": ["go"] * 6}


@pytest.mark.parametrize("value", [STEPS, {"steps": STEPS}, COLUMNS], ids=["list", "nested", "columns"])
@pytest.mark.parametrize(
    "write", [lambda f, v: np.save(put(f / "a.npy", b""), v), lambda f, v: pickled(f / "a.pkl", v)]
)
def test_step_dicts(tmp_path, write, value):
    write(tmp_path / "in", value)
    assert_same(converted(tmp_path), [COLUMNS])


def test_step_dicts_may_hold_plain_values_only(tmp_path):
    pickled(tmp_path / "in" / "a.pkl", [{"x": 1, "kind": json.JSONDecoder}])
    with pytest.raises(pipeline.DataError, match="only plain values"):
        converted(tmp_path)


def damaged_npz(path, **arrays):
    """Flips a bit in the first frame of `video`, far from the end at which a zip checks its CRC."""
    npz(path, **arrays)
    data = bytearray(path.read_bytes())
    data[data.index(arrays["video"].tobytes()[:64]) + 5] ^= 1
    put(path, data)


LARGE_FRAMES = coded(0, 6, (64, 64))["video"]


def test_trimming_does_not_pass_over_the_crc_of_an_npz(tmp_path):
    damaged_npz(tmp_path / "in" / "a.npz", video=LARGE_FRAMES, action=np.ones((5, 2)))
    with pytest.raises(pipeline.DataError, match=r"a\.npz.*CRC"):
        converted(tmp_path, align="trim")
    assert_same(converted(tmp_path, align="trim", drop="video"), [{"action": np.ones((5, 2))}])


def test_skipping_keeps_no_episode_of_an_npz_array_with_a_wrong_crc(tmp_path):
    arrays = {"video": LARGE_FRAMES, "is_first": np.arange(6) % 3 == 0}
    damaged_npz(tmp_path / "in" / "a.npz", **arrays)
    npz(tmp_path / "in" / "b.npz", **arrays)
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1)
    assert_same([episode["video"] for episode in everything(tmp_path / "out")], np.split(LARGE_FRAMES, 2))


def test_pickled_lists_of_bytes_keep_their_last_zeros(tmp_path):
    blobs = [b"\xff\x00", b"\xfe\x00\x00"]
    pickled(tmp_path / "in" / "a.pkl", [{"action": 1.0, "blobs": blobs}] * 3)
    assert_same(converted(tmp_path)[0]["blobs"], [blobs] * 3)
