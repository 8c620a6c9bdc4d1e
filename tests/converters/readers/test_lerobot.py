"""LeRobot."""

import json
import re
import shlex
import shutil

import av
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import converters
from converters.readers import arrow
from converters.readers.lerobot import loading
from converters.readers.media import keeping
from pipeline import DataError, EpisodeSource, UsageError
from pipeline.base import limits
from tests.helpers import assert_same, episodes, run_python
from tests.robots import (
    CAMERA,
    FPS,
    LENGTHS,
    TASKS,
    actions,
    edit_column,
    edit_json,
    image_file,
    put_json,
    put_table,
    write_lerobot,
)
from tests.videos import moving, played, write_video

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
FROZEN_IDS = [12947355324713814221, 13357011803804493918, 440948763762054331, 17813363037625441928]
LINES = "meta/episodes.jsonl"
END = f"videos/{CAMERA}/to_timestamp"
START = f"videos/{CAMERA}/from_timestamp"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "in"


def convert(given, out=None, **options):
    (report,) = converters.convert(given, out or given.parent / "out", **{"workers": 1, "overwrite": True, **options})
    return "\n".join(report.notes), EpisodeSource(report.path)


def edit_lines(path, change):
    put_json(path, *change([json.loads(line) for line in path.read_text().splitlines()]))


def edit_tables(root, change):
    for file in sorted(root.glob("data/*/*.parquet")):
        put_table(file, change(pq.read_table(file)))


def add_column(root, name, value):
    """`value` is a function of the episode's number."""
    edit_tables(root, lambda rows: rows.append_column(name, pa.array(map(value, rows["episode_index"].to_pylist()))))


def declare(root, features):
    edit_json(
        root / "meta/info.json", features=json.loads((root / "meta/info.json").read_text())["features"] | features
    )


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
    monkeypatch.setattr(loading, "_PIECE_STEPS", 9)
    codec, options = ENCODERS[encoder]
    frames = write_lerobot(root, version, codec=codec, options=options)
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert source.fields[CAMERA].codec == "video" and "cannot be kept" not in notes
    assert source.fps.tolist() == [FPS] * 4
    assert source[2]["task"].tolist() == [TASKS[2]] * 5 + [TASKS[0]] * 5 + [TASKS[1]] * 3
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
    assert 240 <= decoded.count("packet") - 2 * planning["packet"] <= 1.3 * source.lengths.sum()
    assert decoded.count("pixels") - 2 * planning["pixels"] < 240  # only those that prove the first keyframes


def test_other_codecs_and_resizing_decode(root):
    frames = write_lerobot(root, codec="mpeg4")
    notes, source = convert(root)
    assert_episodes(source, frames)
    assert "cannot be kept, since they are mpeg4" in notes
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
    assert_episodes(convert(root)[1], frames)


@pytest.mark.parametrize("spare_frames", [0, 3])
@pytest.mark.parametrize("start", [0.0, 1.0, 99.0, None])
def test_a_stale_start_is_refused_by_episode(root, spare_frames, start):
    frames = write_lerobot(root, spare_frames=spare_frames)
    edit_column(root / EPISODES, START, lambda starts: [*starts[:3], start])
    with pytest.raises(DataError, match=r"episode \d: videos/"):
        convert(root)
    _, source = convert(root, on_error="skip")
    numbers = [int(source[place]["episode_index"][0]) for place in range(len(source))]
    assert numbers == [0, 1, 2] if not spare_frames or start in (99.0, None) else 3 not in numbers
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
    assert "episodes 1 are in several splits" in " ".join(reports[0].notes)


@pytest.mark.parametrize(
    ("numbers", "info", "expected"),
    [
        ([0, 1, 2, 3], {"splits": {"train": "0:3"}}, {"train": 3, "unassigned": 1}),
        ([0, 1, 2, 3], {"splits": {"train": "1:"}, "total_episodes": 4}, {"train": 3, "unassigned": 1}),
        ([0, 1, 2, 3], {"splits": {"train": "0:2", "val": "8:9"}}, {"train": 2, "unassigned": 2}),
        ([0, 3], {"splits": {"train": "0:2"}, "total_episodes": 4}, {"train": 1, "unassigned": 1}),
        ([0, 3], {"splits": {"train": "0:2"}, "total_episodes": 2}, {"": 2}),
        ([0, 1, 2, 3], {"splits": {"train": "0:2"}, "total_episodes": 2}, {"": 4}),
        ([2, 3], {"splits": {"train": "0:2"}}, {"": 2}),
        ([0, 1], {"splits": {"train": "0:57639"}}, {"": 2}),
    ],
)
def test_unassigned_episodes_stay_out_of_train_and_stale_ranges_lose_none(root, tmp_path, numbers, info, expected):
    write_lerobot(root, "v2.1", **info)
    edit_lines(root / LINES, lambda rows: [rows[number] for number in numbers])
    reports = converters.convert(root, tmp_path / "out", drop=CAMERA, workers=1)
    assert {report.split or "": report.episodes for report in reports} == expected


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


def write_depth(path, codes, pixels):
    with av.open(str(path), "w") as file:
        options = {"x265-params": "lossless=1:keyint=2:log-level=none"}
        stream = file.add_stream("libx265", rate=FPS, width=64, height=48, pix_fmt=pixels, options=options)
        for own in codes:
            frame = av.VideoFrame(64, 48, pixels)
            for number, plane in enumerate(frame.planes):
                np.frombuffer(plane, "<u2").reshape(plane.height, -1)[:, : plane.width] = 2048 if number else own
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


@pytest.mark.parametrize("pixels", ["gray12le", "yuv420p12le"])
@pytest.mark.parametrize(("far", "codec", "dtype"), [(8, "video", "uint16"), (80, "zstd", "uint32")])
def test_depth_video_keeps_its_packets_and_reads_as_millimetres(root, pixels, far, codec, dtype):
    write_lerobot(root, lengths=[9, 8, 7])
    codes = moving(24)[..., 0].astype(np.uint16) * 16
    write_depth(root / VIDEO, codes, pixels)
    scale = {"is_depth_map": True, "video.use_log": False, "video.depth_min": 0, "video.depth_max": far}
    edit_json(root / "meta/info.json", features={CAMERA: {"dtype": "video", "info": scale}})
    _, source = convert(root)
    expected = np.rint(codes[..., None] / 4095 * far * 1000).astype(dtype)
    assert_episodes(source, np.split(expected, [9, 17]))
    assert_same(source.read(1, 3, 6)[CAMERA], expected[12:15])
    assert (source.fields[CAMERA].codec, source.fields[CAMERA].kind) == (codec, "depth")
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


def test_a_parquet_step_is_measured_before_it_is_decoded(root, monkeypatch):
    write_lerobot(root, "v2.1", lengths=[2])
    edit_column(root / "data/chunk-000/episode_000000.parquet", "action", lambda _: [np.zeros(50_000)] * 2)
    monkeypatch.setattr(limits, "VALUE_BYTES", 399_999)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    with pytest.raises(DataError, match="one step of a column is 400,000, above the limit"):
        convert(root)


def test_the_incomplete_samples_convert_by_their_advice(samples, tmp_path):
    folder = samples / "robot_formats"
    assert advised(folder / "lerobot_v30_cosmos_novideo", tmp_path / "a", "incomplete").lengths.tolist() == [722]
    expected = json.loads((folder / "lerobot_v21_internvla_partial/expected.json").read_text())
    source = advised(folder / "lerobot_v21_internvla_partial", tmp_path / "b", "incomplete")
    for step, mean in expected["frame_means_by_step"]["video.ego_view"].items():
        assert source.read(0, int(step), int(step) + 1)["video.ego_view"].mean() == pytest.approx(mean, abs=1e-3)


def test_ids_come_from_the_rows_alone(root, tmp_path):
    write_lerobot(root)
    ids = convert(root)[1].ids.tolist()
    assert ids == FROZEN_IDS
    for options in (
        {"keep": "action"},
        {"drop": "action"},
        {"rename": {"action": "a"}},
        {"resize": "8x8"},
        {"codecs": "jpeg"},
    ):
        assert convert(root, **options)[1].ids.tolist() == ids
    write_lerobot(other := tmp_path / "other", "v2.1")
    shutil.rmtree(other / "videos")
    edit_tables(other, lambda rows: rows.select(rows.column_names[::-1]))
    for file in other.glob("data/*/*.parquet"):
        table = pq.read_table(file)
        table = table.set_column(4, "action", table["action"].cast(pa.large_list(pa.float32())))
        pictures = [{"bytes": image_file(frame, "png"), "path": "x"} for frame in moving(len(table))]
        pq.write_table(table.append_column("picture", pa.array(pictures)), file, row_group_size=2)
    declare(other, {"picture": {"dtype": "image"}})
    assert convert(other, drop=CAMERA)[1].ids.tolist() == ids
    edit_column(other / "data/chunk-000/episode_000002.parquet", "action", lambda rows: [None, *rows[1:]])
    assert (convert(other, keep="task")[1].ids == np.uint64(ids)).tolist() == [True, True, False, True]


def test_an_id_does_not_depend_on_the_pieces(root, monkeypatch):
    write_lerobot(root)
    add_column(root, "said", lambda number: [{"text": "x" * number, "at": [1.5] * number}] if number else None)
    ids = convert(root, drop=CAMERA)[1].ids.tolist()
    for module in (loading, arrow):
        monkeypatch.setattr(module, "PIECE_BYTES", 1)
    assert convert(root, drop=CAMERA)[1].ids.tolist() == ids != FROZEN_IDS


def write_uneven(root, counts, has_ends, keyframes, follows=True):
    """Episodes of 6 steps whose clips have `counts` frames. With a keyframe every 2, each clip begins with one."""
    write_lerobot(root, lengths=[6] * 4)
    edges, frames = np.cumsum([0, *counts]), moving(sum(counts))
    with av.open(str(root / VIDEO), "w") as file:
        options = {"x264-params": "keyint=99:scenecut=0:bframes=0", "forced-idr": "1"}
        stream = file.add_stream("libx264", rate=FPS, width=64, height=48, options=options)
        for step, pixels in zip(np.concatenate([np.arange(count) for count in counts]), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pict_type = int(step % keyframes == 0)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    said = (edges if follows else np.arange(5) * 6) / FPS
    edit_column(root / EPISODES, START, lambda _: said[:-1])
    if has_ends:
        put_table(root / EPISODES, pq.read_table(root / EPISODES).append_column(END, pa.array(said[1:])))
    return [own[:6] for own in np.split(played(root / VIDEO), edges[1:-1])]


@pytest.mark.parametrize(
    ("counts", "has_ends", "keyframes"),
    [([6, 5, 6, 6], True, 1), ([6, 5, 6, 6], False, 1), ([2, 6, 6, 6], False, 2), ([6, 6, 6, 5], True, 2),
     ([6, 5, 6, 7], True, 1), ([7, 6, 5, 6], False, 2), ([6, 5, 9, 6], True, 2)],
)  # fmt: skip
def test_a_dropped_frame_costs_only_its_episode_and_shifts_no_other(root, counts, has_ends, keyframes):
    frames, short = write_uneven(root, counts, has_ends, keyframes), counts.index(min(counts))
    with pytest.raises(DataError, match=f"episode {short}: .*{min(counts)} frames"):
        convert(root)
    assert_episodes(convert(root, on_error="skip")[1], frames, [number for number in range(4) if number != short])


def test_pointers_that_ignore_a_dropped_frame_give_no_shifted_frames(root):
    frames = write_uneven(root, [6, 5, 6, 6], True, 2, follows=False)
    assert_episodes(convert(root, on_error="skip")[1], frames, [0])


@pytest.mark.parametrize("key", [START, f"videos/{CAMERA}/file_index", "length"])
def test_a_null_in_the_list_costs_one_episode(root, tmp_path, key):
    frames = write_lerobot(root)
    edit_column(root / EPISODES, key, lambda values: [values[0], None, *values[2:]])
    with pytest.raises(DataError, match="episode 1"):
        convert(root)
    assert_episodes(convert(root, on_error="skip")[1], frames, [0, 2, 3])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_killed_session_costs_only_its_episodes(root, tmp_path, version):
    frames, file = write_lerobot(root, version), root / LINES
    if version == "v3.0":
        listed, file = pq.read_table(root / EPISODES), (root / EPISODES).with_stem("file-001")
        put_table(root / EPISODES, listed[:3]), put_table(file, listed[3:])
    file.write_bytes(file.read_bytes()[:-9])
    assert_episodes(advised(root, tmp_path / "out", file.name), frames, [0, 1, 2])
    assert not converters.verify(tmp_path / "out", root).ok


def test_an_unreadable_dataset_costs_no_other(root):
    frames, _ = write_lerobot(root / "b"), write_lerobot(root / "a", "v2.1")
    (root / "a/meta/info.json").write_text("{")
    with pytest.raises(DataError, match="not valid JSON"):
        convert(root)
    assert_episodes(convert(root, on_error="skip")[1], frames)


def test_lance_is_named(root):
    write_lerobot(root, storage_format="lance")
    shutil.rmtree(root / "data")
    with pytest.raises(UsageError, match="(?s)stored in Lance.*--reader"):
        convert(root)


def name_joints(root, names, order=(0, 1)):
    write_lerobot(root, "v2.1", lengths=[3])
    declare(root, {"action": {"dtype": "float32", "shape": [2], "names": names}})
    edit_column(root / "data/chunk-000/episode_000000.parquet", "action", lambda rows: list(np.float32(rows)[:, order]))


@pytest.mark.parametrize("names", [["y", "x"], {"motors": ["y", "x"]}, [["y", "x"]], {"x": 1, "y": 0}])
def test_joints_in_another_order_are_lined_up(root, names):
    name_joints(root / "a", ["x", "y"]), name_joints(root / "b", names, (1, 0))
    _, source = convert(root, rename={"action": "a"}, drop=CAMERA)
    assert_same([source[0]["a"], source[1]["a"]], [actions(0, 3)] * 2)
    assert source.attributes["names"] == {"a": ["x", "y"]}
    assert source.ids[1] == convert(root / "b", root.parent / "alone", drop=CAMERA)[1].ids[0]


def test_groots_slices_line_joints_up_too(root):
    for name, order in {"a": (0, 1), "b": (1, 0)}.items():
        name_joints(root / name, None, order)
        parts = {part: {"start": at, "end": at + 1} for part, at in zip(("arm", "hand"), order, strict=True)}
        put_json(root / name / "meta/modality.json", {"action": parts})
    assert_same(convert(root)[1][1]["action"], actions(0, 3))


def test_joints_with_other_names_are_a_question(root, tmp_path):
    name_joints(root / "a", ["x", "y"]), name_joints(root / "b", ["x", "z"])
    with pytest.raises(UsageError, match="'action' x, y, but .* x, z"):
        convert(root, on_error="skip")
    source = advised(root, tmp_path / "out", "--by-position action")
    assert (len(source), "names" in source.attributes) == (2, False)
    name_joints(root / "b", None)
    assert "names" not in convert(root)[1].attributes
    name_joints(root / "b", ["y", "x"])
    edit_json(root / "b/meta/info.json", splits={"val": "0:1"})
    with pytest.raises(UsageError, match="'action' x, y, but .* y, x"):
        converters.convert(root, tmp_path / "splits")


def test_renaming_unites_cameras(root, tmp_path):
    frames, _ = write_lerobot(root / "a", "v2.1", lengths=[3]), write_lerobot(root / "b", "v2.1", lengths=[3])
    (root / "b/videos/chunk-000" / CAMERA).rename(root / "b/videos/chunk-000/front")
    (root / "b/meta/info.json").write_text((root / "b/meta/info.json").read_text().replace(CAMERA, "front"))
    assert_episodes(advised(root, tmp_path / "out", "--rename"), frames, [0, 0])


@pytest.mark.parametrize("absent", ["column", "file"])
def test_tasks_come_from_the_list_where_the_rows_lead_to_none(root, absent):
    write_lerobot(root, "v2.1")
    edit_lines(root / LINES, lambda rows: [row | {"tasks": [f"task {n}"]} for n, row in enumerate(rows)])
    if absent == "column":
        edit_tables(root, lambda rows: rows.drop_columns("task_index"))
    else:
        (root / "meta/tasks.jsonl").unlink()
    _, source = convert(root, drop=CAMERA)
    assert [source[n]["task"].tolist() for n in range(4)] == [[f"task {n}"] * own for n, own in enumerate(LENGTHS)]


def test_all_that_the_list_says_of_an_episode_is_kept(root):
    write_lerobot(root, "v2.1", lengths=[2, 2])
    more = [{"tasks": [TASKS[0], "reworded"], "success": True, "score": 1, "plan": [{"do": "x"}], "action": "push"}]
    more += [{"tasks": [TASKS[1]], "success": False, "score": 0.5}]
    edit_lines(root / LINES, lambda rows: [row | own for row, own in zip(rows, more, strict=True)])
    _, source = convert(root)
    assert {name: source.column(name).tolist() for name, own in source.fields.items() if not own.per_step} == {
        "tasks": [f"{TASKS[0]}\nreworded", TASKS[1]],
        "success": [True, False],
        "score": [1, 0.5],
        "plan": ['[{"do": "x"}]', "null"],
        "episode.action": ["push", ""],
    }
    assert converters.verify(source.path, root).ok


def test_annotations_and_subtasks_become_text(root):
    write_lerobot(root, "v2.1")
    keys = {
        "human.said": {},
        "other": {"original_key": "wording"},
        "object": {},
        "same": {"original_key": "task_index"},
    }
    put_json(root / "meta/modality.json", {"annotation": keys, "state": {"arm": [0, 7]}, "action": ["arm"]})
    put_table(root / "meta/tasks_high_level.parquet", pa.table({"task_index": [4], "user_prompt": ["tidy up"]}))
    add_column(root, "task_index_high_level", lambda number: 4)
    put_json(root / "meta/subtasks.jsonl", {"subtask_index": 0, "subtask": "reach"})
    add_column(root, "annotation.human.said", lambda number: number % 3)
    add_column(root, "wording", lambda number: [2])
    add_column(root, "annotation.object", lambda number: 77)
    add_column(root, "subtask_index", lambda number: -(number == 1))
    _, source = convert(root, drop=CAMERA)
    assert {name: own[0] for name, own in source[1].items() if isinstance(own[0], str)} == {
        "task": TASKS[1],
        "subtask": "",
        "task_high_level": '{"user_prompt": "tidy up"}',
        "annotation.human.said.text": TASKS[1],
        "wording.text": TASKS[2],
    }
    assert source[0]["subtask"][0] == "reach"


def test_null_columns_convert_without_flags(root):
    write_lerobot(root, "v2.1")
    declare(root, {"events": {"dtype": "language"}, "said": {"dtype": "string"}, "force": {"dtype": "float32"}})
    add_column(root, "events", lambda number: [{"say": "hi"}] if number == 3 else None)
    add_column(root, "said", lambda number: "hi" if number == 2 else None)
    add_column(root, "force", lambda number: None)
    notes, source = convert(root, drop=CAMERA)
    assert [source[n]["events"][0] for n in (0, 3)] == ["null", '[{"say": "hi"}]']
    assert [source[n]["said"][0] for n in (0, 2)] == ["", "hi"]
    assert "force" not in source.fields and "'force' has no values" in notes
    assert converters.verify(source.path, root).ok


def add_to_first_file(root):
    file = root / "data/chunk-000/episode_000000.parquet"
    put_table(file, pq.read_table(file).append_column("action2", pa.array([1] * LENGTHS[0])))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("action2", add_to_first_file),
        ("unlisted_files", lambda root: edit_lines(root / LINES, lambda rows: rows[:3])),
        ("unlisted_files", lambda root: write_video(root / "videos/chunk-000/side/episode_000000.mp4", moving(7))),
        ("unlisted_files", lambda root: put_json(root / "meta/rewards.jsonl", {"reward": 1})),
        ("unlisted_files", lambda root: put_json(root / "meta/subtask_annotations.json", {"0": "reach"})),
        ("spare_frames", lambda root: write_lerobot(root, "v2.1", spare_frames=1)),
    ],
)
def test_what_is_not_converted_fails_verify_unless_it_is_dropped(root, name, change):
    write_lerobot(root, "v2.1")
    change(root)
    notes, source = convert(root)
    assert f"{name!r} is not converted" in notes and not converters.verify(source.path, root).ok
    assert converters.verify(convert(root, drop=name)[1].path, root).ok


def test_a_folder_of_annotations_fails_verify_unless_it_is_dropped(root):
    write_lerobot(root, "v2.1")
    put_json(root / "upload.json", {})
    assert converters.verify(path := convert(root)[1].path, root).ok
    put_json(root / "annotations/task-0000/episode_000000.json", {"skill": "reach"})
    assert "episode_000000.json" in converters.verify(path, root).problems[0]
    assert converters.verify(path, root, drop="*.json").ok


def test_missing_rows_are_a_gap_whatever_is_kept(root):
    write_lerobot(root, "v2.1", lengths=[8])
    edit_column(root / "data/chunk-000/episode_000000.parquet", "frame_index", lambda _: [0, 1, 2, 3, 4, 8, 9, 10])
    with pytest.raises(DataError, match="'frame_index' jumps"):
        convert(root, keep="action")
    assert convert(root, keep=["action", CAMERA], gaps="cut")[1].lengths.tolist() == [5, 3]


def test_a_declared_depth_camera_stays_exact_whatever_its_name(root):
    write_lerobot(root, lengths=[3, 3, 2])
    write_depth(root / VIDEO, moving(8)[..., 0].astype(np.uint16) * 16, "gray12le")
    add_column(root, "picture", lambda number: {"bytes": image_file(moving(1)[0], "png")})
    declare(root, {CAMERA: {"dtype": "video", "info": {"is_depth_map": True}}, "picture": {"dtype": "image"}})
    exact = convert(root)[1][0][CAMERA]
    _, source = convert(root, codecs="h264")
    assert_same(source[0][CAMERA], exact)
    assert (source.fields[CAMERA].codec, source.fields["picture"].codec) == ("video", "h264")
    assert np.isin(convert(root, resize="10x10")[1][0][CAMERA], exact).all()


def test_a_listed_file_is_not_asked_for_its_metadata_again(root, monkeypatch):
    write_lerobot(root, "v2.1")
    memory, url, asked = fsspec.filesystem("memory"), "memory://bucket/counted", []
    memory.put(str(root), url, recursive=True)
    info = type(memory).info
    monkeypatch.setattr(type(memory), "info", lambda *given, **more: asked.append(given[1]) or info(*given, **more))
    convert(url, root.parent / "out")
    assert asked and not [path for path in asked if "episode_0" in path]
    memory.rm(url, recursive=True)


def test_no_damaged_footer_aborts_the_process(tmp_path):
    """PyArrow does, if it is asked for a column whose counts of levels are damaged."""
    put_table(tmp_path / "whole", pa.table({"action": [[1.0, 2.0]] * 3, "said": [[{"text": "x"}]] * 3}))
    code = """
import pathlib, sys
from converters.model.inputs import Input
from converters.readers.arrow import Parquet
from pipeline import DataError
from pipeline.files.local import Local

data, file, refused = pathlib.Path(sys.argv[1]).read_bytes(), pathlib.Path(sys.argv[1] + "-damaged"), 0
for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), data.index(b"ARROW:schema")):
    for flip in (2, 16):
        file.write_bytes(data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :])
        try:
            table = Parquet(Input(Local(str(file)), len(data), "", True), "it")
            table.read(table.columns, 0, table.rows), table.close()
        except DataError:
            refused += 1
print("refused" if refused else "")
"""
    assert "refused" in str(run_python(code, tmp_path / "whole"))


def test_joints_in_another_order_are_not_appended(root, tmp_path):
    name_joints(root / "a", ["x", "y"]), name_joints(root / "b", ["y", "x"], (1, 0))
    convert(root / "a", tmp_path / "out")
    with pytest.raises(UsageError, match="'action' are in another order"):
        convert(root / "b", tmp_path / "out", append=True, overwrite=False)
