import os
import pickle

import h5py
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import converters
import pipeline
from tests.helpers import assert_same, coded, everything, put
from tests.store.test_store import png

EPISODES = [coded(i, length) for i, length in enumerate([5, 7, 6])]
SHAPE = {"video": "uint8:8x6x3"}


def converted(tmp_path, **options):
    converters.convert(tmp_path / "in", tmp_path / "out", **options)
    return everything(tmp_path / "out")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def write_pickles(path, values, protocol=4):
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for value in values:
        writer.write(pickle.dumps(value, protocol))
    writer.close()


def as_jasmine(episode, **more):
    return {"raw_video": episode["video"].tobytes(), "sequence_length": len(episode["video"]), **more}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_jasmine(tmp_path, folder, protocol):
    extras = [
        {"actions": np.asfortranarray(e["action"]), "video_file_name": "a.mp4", "score": np.int16(3)} for e in EPISODES
    ]
    write_pickles(
        folder / "data.array_record", [as_jasmine(e, **x) for e, x in zip(EPISODES, extras, strict=True)], protocol
    )
    with pytest.raises(pipeline.UsageError, match="144 bytes per step.*--field video=uint8:"):
        converted(tmp_path)
    found = converted(tmp_path, fields=SHAPE, shard_size=50_000, workers=1)
    assert_same(found, [{"video": e["video"], **x} for e, x in zip(EPISODES, extras, strict=True)])


def test_a_pickle_may_hold_plain_values_only(tmp_path, folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for extra in (MakesAFolder(), np.array([MakesAFolder()]), np.array([{}]), {1, 2}, np.datetime64(0, "s")):
        write_pickles(folder / "data.array_record", [as_jasmine(EPISODES[0], extra=extra)])
        with pytest.raises(pipeline.DataError, match="record 0"):
            converted(tmp_path, fields=SHAPE)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_array_record_is_not_an_empty_one(tmp_path, folder):
    for name in "ab":
        write_pickles(folder / f"{name}.array_record", map(as_jasmine, EPISODES))
    os.truncate(folder / "b.array_record", 70_000)
    with pytest.raises(pipeline.DataError, match=r"b\.array_record.*truncated"):
        converted(tmp_path, fields=SHAPE)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, folder, save):
    stored = [
        {**e, "action": np.asfortranarray(e["action"]), "level": np.int8(3), "say": np.array("hi")} for e in EPISODES
    ]
    for number, arrays in zip((1, 2, 10), stored, strict=True):
        with open(folder / f"{number}.NPZ", "wb") as file:
            save(file, **arrays)
    assert_same(converted(tmp_path), [{**arrays, "say": "hi"} for arrays in stored])


def test_npy_in_several_pieces_and_structured(tmp_path, folder, monkeypatch):
    monkeypatch.setattr("converters.readers.tables.table.PIECE_BYTES", 300)
    np.save(folder / "a.npy", EPISODES[1]["video"])
    assert_same(converted(tmp_path), [{"video": EPISODES[1]["video"]}])
    table = np.array([(1, [2, 3]), (4, [5, 6])], [("t", ">i4"), ("q", "f4", (2,))])
    np.save(folder / "a.npy", table)
    assert_same(converted(tmp_path, overwrite=True), [{"t": np.int32([1, 4]), "q": table["q"]}])


def test_arrays_are_cut_where_episodes_begin_or_refused(tmp_path, folder):
    np.savez(folder / "a.npz", x=np.arange(6), is_first=[1, 0, 0, 1, 0, 1])
    assert [e["x"].tolist() for e in converted(tmp_path, drop="is_first")] == [[0, 1, 2], [3, 4], [5]]
    np.savez(folder / "a.npz", x=np.arange(6), terminals=[0, 1, 0, 0, 0, 0], timeouts=[0, 0, 0, 1, 0, 1])
    with pytest.raises(pipeline.UsageError, match="--episode-end terminals,timeouts"):
        converted(tmp_path, overwrite=True)
    assert [len(e["x"]) for e in converted(tmp_path, episode_end="terminals,timeouts", overwrite=True)] == [2, 2, 2]


def test_arrays_of_other_lengths_objects_and_damage(tmp_path, folder):
    for number, episode in enumerate(EPISODES):
        np.savez(
            folder / f"{number}.npz", **episode, goal=np.arange(number + 1), info=np.array([{}] * len(episode["code"]))
        )
    with pytest.raises(pipeline.DataError, match="--per-episode goal"):
        converted(tmp_path)
    with pytest.raises(pipeline.DataError, match="pickled objects"):
        converted(tmp_path, per_episode="goal")
    assert converted(tmp_path, per_episode="goal", drop="info")[2]["goal"].tolist() == [0, 1, 2]
    data = bytearray((folder / "1.npz").read_bytes())
    data[500] ^= 1
    put(folder / "1.npz", data)
    with pytest.raises(pipeline.DataError, match=r"1\.npz.*CRC"):
        converted(tmp_path, per_episode="goal", drop="info", overwrite=True)


def test_hdf5_with_an_episode_per_file(tmp_path, folder):
    for number, episode in enumerate(EPISODES):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/images/top"], file["action"], file["task"] = episode["video"], episode["action"], "lift"
            files = file.create_dataset("wrist", (len(episode["video"]),), h5py.vlen_dtype(np.uint8))
            for step, frame in enumerate(episode["video"]):
                files[step] = np.frombuffer(png(frame), np.uint8)
            file.attrs["sim"] = True
    expected = [
        {"observations/images/top": e["video"], "wrist": e["video"], "action": e["action"], "task": "lift", "sim": True}
        for e in EPISODES
    ]
    assert_same(converted(tmp_path), expected)


@pytest.mark.parametrize("names", [("demo_1", "demo_2", "demo_10"), ("apple", "pear", "plum")])
def test_hdf5_with_an_episode_per_group(tmp_path, folder, names):
    with h5py.File(folder / "all.h5", "w") as file:
        for name, episode in zip(names, EPISODES, strict=True):
            file.create_group(f"data/{name}").update(episode)
            file[f"data/{name}"].attrs["name"] = name
        file["mask/train"] = [1]
    options = {} if "demo_1" in names else {"group": "data/*"}
    if options:
        with pytest.raises(pipeline.UsageError, match=r"--group 'data/\*'"):
            converted(tmp_path)
    (report,) = converters.convert(folder, tmp_path / "out", shard_size=4000, workers=1, **options)
    assert "/mask" in report.notes[0]
    assert_same(everything(tmp_path / "out"), [{**e, "name": name} for e, name in zip(EPISODES, names, strict=True)])


def write_hdf5(path, *names):
    with h5py.File(path, "w") as file:
        file.update({name: np.arange(3) for name in names})


def write_frames(folder, *names):
    for name in names:
        put(folder / name, png(EPISODES[0]["video"][0]))


def write_npy(folder, *names):
    for name in names:
        np.save(put(folder / name, b""), np.ones(3))


AMBIGUOUS = {
    "several kinds": lambda f: (write_frames(f, "0.png", "1.png", "2.png"), write_npy(f, "actions.npy")),
    "repeat from folder to folder": lambda f: write_npy(
        f, "0/state.npy", "0/action.npy", "1/state.npy", "1/action.npy"
    ),
    "looks like the episode": lambda f: (
        write_hdf5(f / "0.h5", "demo_0/x"),
        write_hdf5(f / "1.h5", "demo_0/x", "demo_1b/x"),
    ),
    "look alike": lambda f: write_hdf5(f / "0.h5", "run_0/x", "run_1/x", "meta/y"),
    "would become fields": lambda f: np.savez(f / "a.npz", episode_0=np.ones(3), episode_1=np.ones(3)),
    "--episode-end done": lambda f: np.savez(f / "a.npz", done=[0, 1, 0]),
    "--per-episode goal": lambda f: np.savez(
        f / "a.npz", video=EPISODES[0]["video"], goal=np.ones(3), origin=np.ones(3)
    ),
    "--drop late": lambda f: (np.savez(f / "a.npz", x=[1]), np.savez(f / "b.npz", x=[1], late=[1])),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_could_be_misread_is_refused(tmp_path, folder, message):
    AMBIGUOUS[message](folder)
    with pytest.raises((pipeline.UsageError, pipeline.DataError), match=message):
        converted(tmp_path)


def test_grey_arrays_can_be_given_a_channel_axis(tmp_path, folder):
    np.savez(folder / "a.npz", grey=np.full((2, 8, 8), 9, np.uint8))
    assert_same(
        converted(tmp_path, fields={"grey": "uint8:8x8x1"}, resize="4x4"),
        [{"grey": np.full((2, 4, 4, 1), 9, np.uint8)}],
    )
