"""Zarr replay buffers."""

import re
import shutil

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

import converters
from converters.model.refusals import Question
from converters.readers.zarr import array
from converters.readers.zarr import format as buffers
from pipeline import DataError
from pipeline.files.local import Local
from tests.converters.readers.robot_helpers import advised, convert
from tests.helpers import assert_same, episodes
from tests.robots import LENGTHS, TASKS, edit_json, write_zarr

pytestmark = pytest.mark.filterwarnings("ignore:.*Zarr (V|version )3 specification")

ENDS = np.cumsum(LENGTHS)
STEPS = int(ENDS[-1])
NUMBERS = np.arange(1, STEPS * 12 + 1, dtype=np.int32).reshape(STEPS, 3, 4)
BIG = BytesCodec(endian="big")
DELTA = {"name": "numcodecs.delta", "configuration": {"dtype": "<i4"}}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "in"


def add(root, name, values, **settings):
    stored = zarr.open_group(root).create_array(name, shape=values.shape, **{"dtype": values.dtype, **settings})
    stored[:] = values
    return stored


def joined(source, name):
    return np.concatenate([source[number][name] for number in range(len(source))])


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
def test_a_folder_and_a_zip(root, tmp_path, settings):
    arrays = write_zarr(root, **settings)
    zips = [
        shutil.make_archive(tmp_path / "a.zarr", "zip", root),
        shutil.make_archive(tmp_path / "b", "zip", tmp_path, "in"),
    ]
    for given in (root, *zips):
        _, source = convert(given, tmp_path / "out")
        assert source.lengths.tolist() == list(LENGTHS)
        assert_same({name: joined(source, name) for name in source.fields}, arrays)


CODECS = {
    2: {
        "big": {"dtype": ">i4"},
        "big_delta": {"dtype": ">i4", "filters": [numcodecs.Delta(">i4")]},
        "narrowed": {"filters": [numcodecs.AsType("<i2", "<i4")], "compressors": numcodecs.BZ2()},
        "checked": {"filters": [numcodecs.Zlib()], "compressors": numcodecs.CRC32()},
    },
    3: {
        "transposed": {"filters": [TransposeCodec(order=(2, 0, 1))]},
        "big": {"serializer": BIG, "compressors": [GzipCodec(), Crc32cCodec()]},
        "sharded": {"filters": [TransposeCodec(order=(1, 2, 0))], "serializer": BIG, "shards": (8, 4, 3)},
        "delta": {"filters": [DELTA], "compressors": zarr.codecs.BloscCodec()},
        "dotted": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    },
}


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("memory", [1, 1 << 20])
def test_codecs_give_the_values_that_were_written(root, monkeypatch, version, memory):
    monkeypatch.setattr(buffers, "PIECE_BYTES", memory * 1000)
    monkeypatch.setattr(array, "_AHEAD_BYTES", memory)
    write_zarr(root, version)
    for name, settings in CODECS[version].items():
        add(root, f"data/{name}", NUMBERS, chunks=(4, 2, 3), **settings)
    _, source = convert(root)
    for name in CODECS[version]:
        assert_same(joined(source, name), NUMBERS)


@pytest.mark.parametrize("version", [2, 3])
def test_strings_become_text(root, version):
    write_zarr(root, version)
    texts = np.array(["lift", "räume auf", ""] * 9)
    add(root, "data/fixed", texts, chunks=(4,))
    add(root, "data/variable", texts, dtype=str, chunks=(4,), shards=(8,) if version == 3 else None)
    add(root, "data/encoded", np.char.encode(texts), chunks=(4,))
    add(root, "meta/task", np.array([*TASKS, "wait"]))
    if version == 2:
        edit_json(root / "data/variable/.zarray", fill_value=0, filters=[{"id": "vlen-utf8"}])  # as zarr 2 writes it
    _, source = convert(root)
    for name in ("fixed", "variable", "encoded"):
        assert joined(source, name).tolist() == texts.tolist()
    assert list(source.column("meta/task")) == [*TASKS, "wait"]


@pytest.mark.parametrize(("codec", "settings"), [("jpegxl", {"lossless": True}), ("jpeg2k", {}), ("png", {})])
def test_a_chunk_may_be_an_image_file(root, codec, settings):
    frames = write_zarr(root)["img"]
    add(root, "data/camera", frames, chunks=(1, *frames.shape[1:]))
    edit_json(root / "data/camera/.zarray", compressor={"id": f"imagecodecs_{codec}", "level": 99})
    for step, frame in enumerate(frames):
        (root / f"data/camera/{step}.0.0.0").write_bytes(
            getattr(imagecodecs, f"{codec}_encode")(frame.copy(), **settings)
        )
    assert_same(joined(convert(root)[1], "camera"), frames)


def test_big_endian_with_a_filter_is_refused(root):
    write_zarr(root, 3)
    add(root, "data/x", NUMBERS, filters=[DELTA], serializer=BIG)
    with pytest.raises(DataError, match="data/x: it is big-endian and has a filter.*--drop x"):
        convert(root)


def test_each_chunk_is_read_once_however_short_the_episodes(root, monkeypatch):
    write_zarr(root)
    add(root, "meta/episode_ends", np.arange(STEPS) + 1, overwrite=True)
    reads, read = [], Local.read
    monkeypatch.setattr(Local, "read", lambda file, *at: reads.append(file.path) or read(file, *at))
    converters.convert(root, root.parent / "out", dry_run=True)
    planning = reads.count(f"{root}/data/img/1.0.0.0")
    convert(root)
    assert reads.count(f"{root}/data/img/1.0.0.0") == 2 * planning + 1


def test_a_damaged_chunk_costs_only_its_episodes(root):
    arrays = write_zarr(root)
    (root / "data/action/2.0").write_bytes(b"junk")
    _, source = convert(root, on_error="skip")
    assert_same(joined(source, "action"), np.delete(arrays["action"], range(ENDS[1], ENDS[2]), 0))


@pytest.mark.parametrize("shards", [None, "end"])
def test_absent_actions_are_a_question(root, tmp_path, shards):
    arrays = write_zarr(root, 3, shards=shards)
    zarr.open_group(root)["data/action"][10:15] = arrays["action"][10:15] = 0
    with pytest.raises(Question, match=r"data/action/c/\d/0 is absent.*--absent-chunks fill"):
        convert(root, on_error="skip")
    assert advised(root, tmp_path / "rest", "may also be lost").lengths.tolist() == [7, 1, 6]
    notes, source = convert(root, absent_chunks="fill")
    assert_same(joined(source, "action"), arrays["action"])
    assert "chunks of data/action are absent" in notes
    assert "chunks of data/action" in " ".join(converters.verify(source.path, root).cautions)
    assert convert(root, drop="action")[1].ids.tolist() == source.ids.tolist()


def test_absent_frames_cost_their_episodes(root, tmp_path):
    arrays = write_zarr(root, 3, shards="end")
    zarr.open_group(root)["data/img"][:5] = arrays["img"][:5] = 0
    refusal = episodes("convert", root, "--out", tmp_path / "out", "--workers", 1).err
    assert re.search(r"Pass --on-error skip, .* --absent-chunks fill, which gives 4 episodes", refusal)
    assert convert(root, on_error="skip")[1].lengths.tolist() == list(LENGTHS[1:])
    assert_same(joined(convert(root, absent_chunks="fill")[1], "img"), arrays["img"])
    shutil.rmtree(root / "data/img/c")
    assert list(advised(root, tmp_path / "blind", "all of its chunks").fields) == ["action"]


def set_at(*steps, dtype=np.float32):
    return np.isin(np.arange(STEPS), steps).astype(dtype)


@pytest.mark.parametrize("layout", [{"chunks": (3,)}, {"chunks": (1,)}, {"chunks": (3,), "shards": (30,)}])
def test_sparse_rewards_and_flags_are_filled_without_asking(root, layout):
    write_zarr(root, 3)
    sparse = {"reward": set_at(6, 26), "next.done": set_at(*ENDS - 1, dtype=bool)}
    for name, values in sparse.items():
        add(root, f"data/{name}", values, **layout)
    _, source = convert(root)
    assert_same({name: joined(source, name) for name in sparse}, sparse)
    with pytest.raises(DataError, match="is absent"):
        convert(root, absent_chunks="fail", keep="reward")
    (root / "data/action/c/0/0").unlink()
    assert convert(root, absent_chunks="fail", on_error="skip")[1].lengths.tolist() == list(LENGTHS[1:])


@pytest.mark.parametrize(
    ("name", "values", "settings"),
    [
        ("reward", np.linspace(1, 2, STEPS), {}),
        ("reward", np.full(STEPS, -1.0), {}),
        ("reward", set_at(6, 26), {"config": {"write_empty_chunks": True}}),
        ("reward", set_at(6), {}),
        ("done", set_at(*ENDS - 1, dtype=bool), {}),
        ("gripper", set_at(6, 26, dtype=bool), {}),
    ],
    ids=["dense", "constant", "blank chunks are written", "no chunk is left", "an end is unmarked", "a state"],
)
def test_other_absent_chunks_may_be_lost(root, name, values, settings):
    write_zarr(root)
    add(root, f"data/{name}", values, chunks=(3,), **settings)
    (root / f"data/{name}/2").unlink()
    with pytest.raises(Question, match=f"data/{name}/[02] is absent"):
        convert(root)


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"shape": [23, 12, 10, 3]}, "23 rows"), ({"compressor": {"id": "pickle"}}, "'pickle' is not supported"),
     ({"filters": [{"id": "pickle"}]}, "'pickle' is not supported"), ({"chunks": [2**30, 8, 10, 3]}, "above the limit"),
     (None, "zarray is missing")],
)  # fmt: skip
def test_a_bad_array_can_be_dropped(root, tmp_path, change, problem):
    write_zarr(root)
    edit_json(root / "data/img/.zarray", **change) if change else (root / "data/img/.zarray").unlink()
    assert list(advised(root, tmp_path / "out", problem).fields) == ["action"]


@pytest.mark.parametrize("version", [2, 3])
def test_packed_values_are_unpacked(root, version):
    write_zarr(root, version)
    add(root, "data/force", np.arange(STEPS, dtype=np.int16), attributes={"scale_factor": 0.25, "add_offset": 5})
    assert joined(convert(root)[1], "force").tolist() == [5 + step / 4 for step in range(STEPS)]
    assert joined(convert(root, packed="keep")[1], "force").tolist() == list(range(STEPS))


def test_what_lies_outside_the_episodes_must_be_dropped_by_name(root):
    write_zarr(root)
    zarr.open_group(root)["meta/episode_ends"][-1] = 25
    for name, values in {
        "meta/level": np.arange(4) + 1,
        "data/seed": np.arange(4) + 5,
        "meta/level2": np.eye(3),
    }.items():
        add(root, name, values)
    add(root, "extra/force", np.ones(STEPS))
    notes, source = convert(root)
    assert "last 2 rows" in notes and "extra/force, meta/level2" in notes
    assert (source.column("meta/level").tolist(), source.column("seed").tolist()) == ([1, 2, 3, 4], [5, 6, 7, 8])
    lost = ["meta/level2", "extra/force", "rows_after_last_episode"]
    for drop in (lost[1:], lost[::2], lost[:2], lost):
        assert converters.verify(convert(root, drop=drop)[1].path, root).ok == (drop == lost)


@pytest.mark.parametrize(("rows", "kept"), [(STEPS + 3, 4), (STEPS - 2, 3)])
def test_a_recording_that_was_cut_off_keeps_its_whole_episodes(root, tmp_path, rows, kept):
    arrays, group = write_zarr(root), zarr.open_group(root)
    group["data/action"].resize((rows, 2))
    add(root, "meta/episode_ends", np.array([*ENDS, 0]), overwrite=True)
    source = advised(root, tmp_path / "out", f"data/action has {rows} rows")
    assert_same({name: joined(source, name) for name in arrays}, {k: v[: ENDS[kept - 1]] for k, v in arrays.items()})


def test_a_row_more_in_each_episode_is_not_taken_for_a_cut(root):
    write_zarr(root)
    add(root, "data/state", np.ones(STEPS + len(LENGTHS)))
    for align in (None, "trim"):
        with pytest.raises(Question, match="(?s)31 rows.*--drop state.*--reader"):
            convert(root, align=align)


def test_buffers_of_equal_size_become_one_dataset(root):
    for number in range(2):
        write_zarr(root / str(number), compressors=None)
        zarr.open_group(root / str(number))["data/action"][:] = number + 1
    assert joined(convert(root)[1], "action")[:, 0].tolist() == [1] * STEPS + [2] * STEPS


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("name", [None, "run_0/action"])
def test_another_layout_is_sent_to_a_reader(root, version, name):
    zarr.create_array(root, name=name, data=NUMBERS, zarr_format=version)
    with pytest.raises(Question, match="(?s)no meta/episode_ends.*--reader"):
        convert(root)


def test_ids_are_those_of_releases_under_any_options(root):
    write_zarr(root)
    released = [120217225908277432, 15188084245814861335, 8862443908357176492, 16514986498917068568]
    for options in ({}, {"drop": "img"}, {"keep": "img", "resize": "4x4"}):
        assert convert(root, **options)[1].ids.tolist() == released
