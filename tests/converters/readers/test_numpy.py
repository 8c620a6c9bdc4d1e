"""NumPy files and pickles."""

import collections
import json
import warnings
import zipfile

import numpy as np
import pytest

import converters
import pipeline
from converters.readers import unpickle
from tests.converters.inputs import npz, pickled
from tests.converters.readers.test_tables import EPISODES, RUNS, UNEQUAL, advised, converted, following, objects, run
from tests.helpers import assert_same, coded, everything, put


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    (folder := tmp_path / "in").mkdir()
    stored = [
        {**e, "action": np.asfortranarray(e["action"]), "level": np.int8(3), "say": np.array("hi")} for e in UNEQUAL
    ]
    for number, arrays in zip((1, 2, 10), stored, strict=True):
        with open(folder / f"{number}.NPZ", "wb") as file:
            save(file, **arrays)
    assert_same(converted(tmp_path), [{**arrays, "say": "hi"} for arrays in stored])


def test_npy_in_several_pieces_and_structured(tmp_path, monkeypatch):
    (folder := tmp_path / "in").mkdir()
    monkeypatch.setattr("converters.readers.tables.table.PIECE_BYTES", 300)
    np.save(folder / "a.npy", UNEQUAL[1]["video"])
    assert_same(converted(tmp_path), [{"video": UNEQUAL[1]["video"]}])
    table = np.array([(1, [2, 3]), (4, [5, 6])], [("t", ">i4"), ("q", "f4", (2,))])
    np.save(folder / "a.npy", table)
    assert_same(converted(tmp_path), [{"t": np.int32([1, 4]), "q": table["q"]}])


def test_arrays_of_other_lengths_objects_and_damage(tmp_path):
    (folder := tmp_path / "in").mkdir()
    for number, episode in enumerate(UNEQUAL):
        np.savez(
            folder / f"{number}.npz", **episode, goal=np.arange(number + 1), info=np.array([{1}] * len(episode["code"]))
        )
    with pytest.raises(pipeline.DataError, match="--per-episode goal"):
        converted(tmp_path)
    held = r"pickled objects, and it refers to builtins\.set" if np.__version__.startswith("1.") else "set"
    with pytest.raises(pipeline.DataError, match=f"'info' holds {held}"):
        converted(tmp_path, per_episode="goal")
    assert converted(tmp_path, per_episode="goal", drop="info")[2]["goal"].tolist() == [0, 1, 2]
    data = bytearray((folder / "1.npz").read_bytes())
    data[500] ^= 1
    put(folder / "1.npz", data)
    with pytest.raises(pipeline.DataError, match=r"1\.npz.*CRC"):
        converted(tmp_path, per_episode="goal", drop="info")


def test_a_structured_zip_is_inflated_a_few_times_only(tmp_path, monkeypatch):
    table = np.zeros(2000, [("obs", "f4", 3), ("act", "f4"), ("done", "?")])
    table["done"][19::20] = True
    np.savez_compressed(put(tmp_path / "in" / "a.npz", b""), t=table)
    rewinds, seek = [], zipfile.ZipExtFile.seek
    monkeypatch.setattr(zipfile.ZipExtFile, "seek", lambda f, at: (rewinds.append(at < f.tell()), seek(f, at))[1])
    assert converters.convert(tmp_path / "in", tmp_path / "out", episode_end="t/done", workers=1)[0].episodes == 100
    assert sum(rewinds) < 10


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
    with pytest.raises(pipeline.DataError, match="only plain values(?s:.*)--reader"):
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


def npy(path, array):
    np.save(put(path, b""), array)


def test_names_in_format_3(tmp_path):
    table = np.array([(1, [2, 3]), (4, [5, 6])], [("θ", "f4"), ("速度", "f4", (2,))])
    with warnings.catch_warnings(action="ignore"):
        npy(tmp_path / "in" / "a.npy", table)
    assert_same(converted(tmp_path), [{"θ": table["θ"], "速度": table["速度"]}])


@pytest.mark.parametrize("name", ["run{0}/{1}", "ep{0}_{1}", "{1}_{0:03}", "ep{0}/ep{0}-{1}"])
def test_a_file_per_field(tmp_path, name):
    for number, own in enumerate(RUNS):
        for field, values in own.items():
            npy(tmp_path / "in" / f"{name.format(number, field)}.npy", values)
    (report,) = run(tmp_path)
    assert_same(everything(report.path), RUNS)
    assert report.input_files == 6


def test_files_of_fields_may_name_their_splits_and_hold_the_ends(tmp_path):
    for split in ("train", "val"):
        npy(tmp_path / "in" / f"{split}_ends.npy", [6, 15, 22])
        for field in RUNS[0]:
            npy(tmp_path / "in" / f"{split}_{field}.npy", np.concatenate([own[field] for own in RUNS]))
    assert_same({r.split: everything(r.path) for r in run(tmp_path, episode_ends="ends")}, {"train": RUNS, "val": RUNS})


@pytest.mark.parametrize(
    "names", ["apple pear plum", "video_a video_b video_c", "pick_0 pick_1 place_0", "a/v b/v c/v"]
)
def test_files_that_are_named_by_words_may_still_be_episodes(tmp_path, names):
    for name, own in zip(names.split(), EPISODES, strict=True):
        npy(tmp_path / "in" / f"{name}.npy", own["video"])
    assert_same(converted(tmp_path), [{"video": own["video"]} for own in EPISODES])


def test_a_field_whose_file_is_missing_or_damaged_costs_one_episode(tmp_path):
    for number, own in enumerate([RUNS[0], *RUNS, RUNS[1]]):
        for field, values in own.items():
            npy(tmp_path / "in" / f"ep{number}_{field}.npy", values)
    (tmp_path / "in" / "ep0_obs.npy").unlink()
    put(tmp_path / "in" / "ep4_obs.npy", (tmp_path / "in" / "ep4_obs.npy").read_bytes()[:-5])
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1)
    assert_same(everything(tmp_path / "out"), RUNS)


def as_steps(run):
    return [{name: values[step] for name, values in run.items()} for step in range(len(run["obs"]))]


LISTS = {
    "dicts": RUNS,
    "dicts of lists": [{name: values.tolist() for name, values in own.items()} for own in RUNS],
    "lists of steps": list(map(as_steps, RUNS)),
    "dicts with steps": [{"steps": as_steps(own)} for own in RUNS],
    "numbered": dict(enumerate(RUNS)),
    "under a key": {"episodes": RUNS},
}


@pytest.mark.parametrize(
    ("kind", "file"), [*((kind, "a.pkl") for kind in LISTS), ("dicts", "a.npy"), ("numbered", "a.npy")]
)
def test_lists_and_dicts_of_episodes(tmp_path, kind, file):
    value = LISTS[kind]
    if file == "a.pkl":
        pickled(tmp_path / "in" / file, value)
    else:
        npy(tmp_path / "in" / file, objects(value) if isinstance(value, list) else value)
    assert_same(converted(tmp_path), RUNS)


def test_a_list_of_episodes_in_an_npz_with_a_value_for_each(tmp_path):
    npz(tmp_path / "in" / "a.npz", episodes=objects(RUNS), returns=[1.0, 2, 3], robot="arm")
    assert_same(converted(tmp_path), [{**own, "returns": n + 1.0, "robot": "arm"} for n, own in enumerate(RUNS)])


def test_an_empty_or_bad_episode_in_a_list_costs_no_other(tmp_path):
    pickled(tmp_path / "in" / "a.pkl", [{"obs": [], "action": []}, *RUNS, {**RUNS[0], "action": [[1], [2, [3]]] * 3}])
    flags, found = advised(tmp_path)
    assert (flags, len(found[0]["obs"])) == ("--on-error skip", 0)
    assert_same(found[1:], RUNS)


RAGGED = {name: [own[name] for own in RUNS] for name in RUNS[0]}


@pytest.mark.parametrize(
    ("write", "flags"),
    [
        (lambda f: npz(f / "a.npz", **{name: objects(own) for name, own in RAGGED.items()}), "--axes episode,step"),
        (lambda f: [npy(f / f"{name}.npy", objects(own)) for name, own in RAGGED.items()], "--axes episode,step"),
        (lambda f: pickled(f / "a.pkl", collections.defaultdict(list, RAGGED)), "--axes episode,step"),
        (lambda f: pickled(f / "a.pkl", dict(zip(["apple", "pear", "plum"], RUNS, strict=True))), "--group '*'"),
    ],
)
def test_ragged_arrays_and_named_dicts_are_asked_about(tmp_path, write, flags):
    write(tmp_path / "in")
    assert_same(following(tmp_path, flags), RUNS)


def test_equally_long_episodes_are_asked_about(tmp_path):
    pickled(tmp_path / "in" / "a.pkl", [RUNS[0]] * 2)
    assert_same(following(tmp_path, "--axes episode,step"), [RUNS[0]] * 2)
    assert_same(converted(tmp_path, axes="step"), [{name: np.stack([own] * 2) for name, own in RUNS[0].items()}])


@pytest.mark.parametrize(
    "step",
    [
        lambda t: {"points": np.ones((5 + t, 3)), "colors": np.ones((5 + t, 3)), "action": np.ones(7)},
        lambda t: {"image": np.ones((8, 8, 3), np.uint8), "rotation": np.eye(3), "action": np.ones(3)},
        lambda t: {"obs": np.ones((2, 7)), "action": np.ones((8, 7))},
    ],
)
def test_steps_that_hold_tables_are_still_steps(tmp_path, step):
    pickled(tmp_path / "in" / "a.pkl", list(map(step, range(9))))
    assert [len(e["action"]) for e in converted(tmp_path)] == [9]


def test_dicts_in_an_npz_become_fields_and_can_be_dropped_as_one(tmp_path):
    npz(tmp_path / "in" / "a.npz", **RUNS[0], info=objects({"won": t == 5, "lives": 3} for t in range(6)))
    assert converted(tmp_path)[0]["info/won"].tolist() == [False] * 5 + [True]
    assert_same(converted(tmp_path, drop="info"), RUNS[:1])


def test_a_pickle_beside_other_inputs_is_a_side_file(tmp_path):
    npz(tmp_path / "in" / "a.npz", **RUNS[0])
    pickled(tmp_path / "in" / "stats.pkl", {"mean": np.ones(3)})
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out")
    assert (report.episodes, "stats.pkl" in "".join(report.lines())) == (1, True)


@pytest.mark.parametrize("readahead", [0, 100, 1 << 16])
def test_short_episodes_are_read_from_rows_that_are_held(tmp_path, monkeypatch, readahead):
    monkeypatch.setattr("converters.readers.numpy.npy._READAHEAD", readahead)
    x, starts = np.arange(120.0).reshape(60, 2), [0, 1, 4, 5, 19, 20, 27, 59]
    np.savez_compressed(put(tmp_path / "in" / "a.npz", b""), x=x, is_first=np.isin(range(60), starts))
    assert_same([e["x"] for e in converted(tmp_path)], np.split(x, starts[1:]))


@pytest.mark.parametrize("claim", [b"\x8e" + bytes(5) + b"\1\0\0", b"Nr\xff\xff\xff\x7f", b"Np99999999\n", b"\xff"])
def test_a_pickle_with_a_wrong_length_or_memo_number_is_refused_unread(monkeypatch, claim):
    monkeypatch.setattr(unpickle, "_Unpickler", lambda stream: pytest.fail("it was unpickled"))
    with pytest.raises(pipeline.DataError, match="damaged"):
        unpickle.load(b"\x80\x04" + claim + b".")


def test_an_archive_of_very_many_arrays(tmp_path):
    npz(tmp_path / "in" / "a.npz", **{f"ep{n}/x{k}": np.full(2, n) for n in range(30) for k in range(10)})
    assert [e["x9"].tolist() for e in converted(tmp_path)] == [[n, n] for n in range(30)]
