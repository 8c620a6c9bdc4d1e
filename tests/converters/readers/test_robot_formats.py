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
from converters.readers.lerobot import steps
from converters.readers.media import keeping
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


ENCODERS = {
    "b-frames": ("libx264", {"x264-params": "keyint=6:bframes=3:b-adapt=0:scenecut=0"}),
    "open groups": ("libx264", {"x264-params": "open-gop=1:keyint=6:bframes=3:b-adapt=0:scenecut=0"}),
    "hevc": ("libx265", {"x265-params": "log-level=none:keyint=6:min-keyint=6"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
    "vp9": ("libvpx-vp9", {"g": "5"}),
}


@pytest.mark.parametrize(("version", "encoder"), [("v2.1", "b-frames"), *(("v3.0", name) for name in ENCODERS)])
def test_lerobot_keeps_packets_and_gives_the_frames_of_the_whole_file(root, monkeypatch, version, encoder):
    monkeypatch.setattr(steps, "_PIECE_STEPS", 9)
    codec, options = ENCODERS[encoder]
    frames = write_lerobot(root, version, codec=codec, options=options)
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert source.fields[CAMERA].codec == "video" and "cannot be kept" not in notes
    assert source.fps.tolist() == [FPS] * 4
    assert source[2]["task"].tolist() == [TASKS[2]] * 5 + [TASKS[0]] * 5 + [TASKS[1]] * 3
    assert source.ids.tolist() == write(root.parent / "plain", [source[n] for n in range(4)]).ids.tolist()
    assert converters.verify(source.path, root).ok


@pytest.mark.parametrize("encoder", ["b-frames", "av1", "vp9"])
def test_a_shared_video_is_decoded_about_once(root, monkeypatch, encoder):
    codec, options = ENCODERS[encoder]
    write_lerobot(root, lengths=[30] * 8, codec=codec, options=options)
    _, source = convert(root)
    decoded, array_of, add_packet = [], keeping.video.Stream.array_of, keeping.Keeper.add_packet
    monkeypatch.setattr(keeping.video.Stream, "array_of", lambda *given: decoded.append("pixels") or array_of(*given))
    monkeypatch.setattr(keeping.Keeper, "add_packet", lambda *given: decoded.append("packet") or add_packet(*given))
    converters.convert(root, root.parent / "planned", dry_run=True)
    planning = {kind: decoded.count(kind) for kind in ("pixels", "packet")}
    convert(root)
    for kind, spent in planning.items():
        assert 240 <= decoded.count(kind) - 2 * spent <= 1.3 * source.lengths.sum()


def test_other_codecs_and_resizing_decode(root):
    frames = write_lerobot(root, codec="mpeg4")
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert "mpeg4 packets cannot be kept" in notes
    assert convert(root, resize="8x8")[1][2][CAMERA].shape == (13, 8, 8, 3)


def test_stale_data_pointers_and_left_over_files_change_no_row(root):
    frames = write_lerobot(root)
    edit_column(root / EPISODES, "data/file_index", lambda files: [0, 0, 0, 1])
    assert_episodes(convert(root)[1], frames)
    put_table(root / "data/chunk-000/file-002.parquet", pq.read_table(root / "data/chunk-000/file-000.parquet")[:3])
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert "episode 0 has more rows" in notes


@pytest.mark.parametrize("drift", [0.3, 0.6, 1, -1])
def test_a_drifting_start_gives_the_right_frames(root, drift):
    frames = write_lerobot(root)
    edit_column(root / EPISODES, START, lambda starts: [*starts[:2], *(start + drift / FPS for start in starts[2:])])
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert ("timestamps miss their frames" in notes) == (abs(drift) > 0.5)


@pytest.mark.parametrize("spare_frames", [0, 3])
@pytest.mark.parametrize("start", [0.0, 1.0, 99.0, None])
def test_a_stale_start_is_refused_by_episode(root, spare_frames, start):
    frames = write_lerobot(root, spare_frames=spare_frames)
    edit_column(root / EPISODES, START, lambda starts: [*starts[:3], start])
    with pytest.raises(DataError, match=r"episode \d: videos/"):
        convert(root)
    _, source = convert(root, on_error="skip")
    numbers = [int(source[place]["episode_index"][0]) for place in range(len(source))]
    assert 3 not in numbers
    assert_episodes(source, frames, numbers)


def test_a_start_that_is_late_by_a_frame_is_refused_where_no_count_corrects_it(root):
    write_lerobot(root, lengths=[8, 4, 8, 6], spare_frames=3)
    edit_column(root / EPISODES, START, lambda starts: [*starts[:3], starts[3] + 1 / FPS])
    with pytest.raises(DataError, match="episode 3: videos/"):
        convert(root)


def test_spare_frames_and_wrong_timestamps_are_told(root):
    frames = write_lerobot(root, "v2.0", spare_frames=2)
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert "more frames than" in notes
    edit_column(root / "data/chunk-000/episode_000002.parquet", "timestamp", lambda times: [t / 2 for t in times])
    with pytest.raises(DataError, match="episode 2: .*step 1 wants"):
        convert(root)


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("frame_index", lambda values: values[::-1], "out of order"),
        ("episode_index", lambda values: [3] * len(values), "another episode"),
        ("task_index", lambda values: [9] * len(values), "no text for task 9"),
        ("action", lambda values: [None, *values[1:]], "'action' lacks some"),
    ],
)
def test_bad_rows_are_refused_by_episode(root, name, change, problem):
    write_lerobot(root, "v2.1")
    edit_column(root / "data/chunk-000/episode_000002.parquet", name, change)
    with pytest.raises(DataError, match=f"episode 2: .*{problem}"):
        convert(root)


def test_an_incomplete_download_converts_by_its_advice(root, tmp_path):
    frames = write_lerobot(root, "v2.1")
    (root / "data/chunk-000/episode_000000.parquet").unlink()
    (root / f"videos/chunk-001/{CAMERA}/episode_000003.mp4").write_text("version https://git-lfs.github.com/spec/v1")
    assert_episodes(
        advised(root, tmp_path / "a", r"(?s)episode_000000.parquet is missing.*LFS.*2 of 4"), frames, [1, 2]
    )
    shutil.rmtree(root / "videos")
    source = advised(root, tmp_path / "b", "3 of 4")
    assert (source.lengths.tolist(), CAMERA in source.fields) == (list(LENGTHS[1:]), False)


def test_an_unfinished_recording_converts_by_its_advice(root, tmp_path):
    frames, file = write_lerobot(root), root / "data/chunk-000/file-001.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    assert_episodes(advised(root, tmp_path / "out", "never finished"), frames, [0, 1])


def test_splits_become_datasets_and_merge_without_repeats(root, tmp_path):
    frames = write_lerobot(root, splits={"train": "0:2", "val": "1:3", "test": "7:9"})
    reports = converters.convert(root, tmp_path / "parts", workers=1)
    for report, numbers in zip(reports, ([0, 1], [3], [1, 2]), strict=True):
        assert_episodes(EpisodeSource(report.path), frames, numbers)
    assert [report.split for report in reports] == ["train", "unassigned", "val"]
    assert converters.verify(tmp_path / "parts", root).ok
    assert_episodes(convert(root, merge_splits=True)[1], frames)
    edit_json(root / "meta/info.json", splits={"train": "0:2"})
    notes, source = convert(root)
    assert (len(source), "2, 3 are in no split" in notes) == (4, True)


def test_datasets_for_testing_stay_apart_from_those_for_training(root, tmp_path):
    write_lerobot(root / "a", "v2.1", lengths=[2])
    write_lerobot(root / "b", "v2.1", lengths=[3], splits={"val": "0:1"})
    write_lerobot(root / "c_test", "v2.1", lengths=[4])
    reports = converters.convert(root, tmp_path / "out", workers=1)
    assert {report.split: report.steps for report in reports} == {"train": 2, "val": 3, "test": 4}


@pytest.mark.parametrize(
    "change",
    [{"video_path": "../{video_key}.mp4"}, {"data_path": "/data/x.parquet"}, {"data_path": "data/{episode_index.real}"},
     {"data_path": "data/{episode_index:999999999d}"}, {"splits": {"../up": "0:1", "b": "1:4"}}],
)  # fmt: skip
def test_paths_in_metadata_stay_inside(root, change):
    write_lerobot(root, **change)
    with pytest.raises(DataError, match="outside the dataset|cannot be filled in|has the split"):
        convert(root)


@pytest.mark.parametrize(("far", "codec", "dtype"), [(8, "video", "uint16"), (80, "zstd", "uint32")])
def test_depth_video_keeps_its_packets_and_reads_as_millimetres(root, far, codec, dtype):
    write_lerobot(root, lengths=[9, 8, 7])
    codes = moving(24)[..., 0].astype(np.uint16) * 16
    write_video(root / VIDEO, codes, "libx265", {"x265-params": "lossless=1:keyint=2:log-level=none"}, "gray12le", FPS)
    scale = {"is_depth_map": True, "video.use_log": False, "video.depth_min": 0, "video.depth_max": far}
    edit_json(root / "meta/info.json", features={CAMERA: {"dtype": "video", "info": scale}})
    _, source = convert(root)
    expected = np.rint(codes[..., None] / 4095 * far * 1000).astype(dtype)
    assert_episodes(source, np.split(expected, [9, 17]))
    assert_same(source.read(1, 3, 6)[CAMERA], expected[12:15])
    assert source.fields[CAMERA].codec == codec
    assert converters.verify(source.path, root).ok
    decoded = convert(root.parent / "out", root.parent / "decoded", codecs={CAMERA: "zstd"})[1]
    assert_episodes(decoded, np.split(expected, [9, 17]))
    assert convert(root, codecs={CAMERA: "zstd"})[1].ids.tolist() == decoded.ids.tolist()


def test_depth_images_and_odd_columns(root):
    write_lerobot(root, lengths=[3, 2, 1])
    codes = np.arange(6 * 48 * 64, dtype=np.uint16).reshape(6, 48, 64) % 4096
    write_video(root / VIDEO, codes, "libx265", {"x265-params": "lossless=1:log-level=none"}, "gray12le", FPS)
    features = {CAMERA: {"dtype": "video", "info": {"is_depth_map": True}}, "rgb": {"dtype": "image"}}
    edit_json(root / "meta/info.json", features=features | {"range": {"dtype": "image"}})
    pictures, metres = moving(5), np.float32(codes / 7)
    for file in (root / "data/chunk-000").iterdir():
        table = pq.read_table(file)
        more = {
            "rgb": [{"bytes": image_file(picture, "png"), "path": "x"} for picture in pictures],
            "range": [{"bytes": image_file(frame, "tiff"), "path": "x"} for frame in metres],
            "action.extra": [[1.0] * step for step in range(5)],
            "events": [[{"say": "hi"}]] * 5,
        }
        put_table(file, pa.table(table.to_pydict() | {name: cells[: len(table)] for name, cells in more.items()}))
    episode = convert(root)[1][0]
    expected = 1000 * (3.51 * (13.5 / 3.51) ** (codes[:3] / 4095) - 3.5)
    assert abs(episode[CAMERA][..., 0] - expected).max() <= 0.5
    assert_same(episode["rgb"], pictures[:3])
    assert_same(episode["range"][..., 0], metres[:3])
    assert [len(values) for values in episode["action.extra"]] == [0, 1, 2]
    assert json.loads(episode["events"][0]) == [{"say": "hi"}]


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


def test_a_parquet_step_is_measured_before_it_is_decoded(root, monkeypatch):
    write_lerobot(root, "v2.1", lengths=[2])
    edit_column(root / "data/chunk-000/episode_000000.parquet", "action", lambda _: [np.zeros(50_000)] * 2)
    monkeypatch.setattr(limits, "VALUE_BYTES", 399_999)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(DataError, match="one step of a column is 400,000, above the limit"):
        convert(root)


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


def test_the_incomplete_samples_convert_by_their_advice(samples, tmp_path):
    folder = samples / "robot_formats"
    assert advised(folder / "lerobot_v30_cosmos_novideo", tmp_path / "a", "incomplete").lengths.tolist() == [722]
    expected = json.loads((folder / "lerobot_v21_internvla_partial/expected.json").read_text())
    source = advised(folder / "lerobot_v21_internvla_partial", tmp_path / "b", "incomplete")
    for step, mean in expected["frame_means_by_step"]["video.ego_view"].items():
        assert source.read(0, int(step), int(step) + 1)["video.ego_view"].mean() == pytest.approx(mean, abs=1e-3)
