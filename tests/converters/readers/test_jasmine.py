import os
import pickle

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import converters
import pipeline
from tests.helpers import assert_same, coded, everything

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
        with pytest.raises((pipeline.DataError, pipeline.UsageError), match="record 0"):
            converted(tmp_path, fields=SHAPE)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_array_record_is_not_an_empty_one(tmp_path, folder):
    for name in "ab":
        write_pickles(folder / f"{name}.array_record", map(as_jasmine, EPISODES))
    os.truncate(folder / "b.array_record", 70_000)
    with pytest.raises(pipeline.DataError, match=r"b\.array_record.*truncated"):
        converted(tmp_path, fields=SHAPE)


def test_an_odd_first_pickle_costs_only_itself(tmp_path, folder):
    values = [as_jasmine(coded(9, 4), other=1), *(as_jasmine(e, actions=e["code"]) for e in EPISODES)]
    write_pickles(folder / "a", values)
    with pytest.raises(pipeline.DataError, match="record 0: it lacks 'actions'.*skip, which gives 3 episodes"):
        converted(tmp_path, fields=SHAPE)
    expected = [{"video": e["video"], "actions": e["code"]} for e in EPISODES]
    assert_same(converted(tmp_path, fields=SHAPE, on_error="skip"), expected)


def test_actions_of_another_length_are_not_taken_for_one_value(tmp_path, folder):
    write_pickles(folder / "a", [as_jasmine(e, actions=e["code"][1:]) for e in EPISODES])
    with pytest.raises(pipeline.UsageError, match="'actions' has 4 entries for 5 steps. Pass --align trim"):
        converted(tmp_path, fields=SHAPE)
    expected = [{"video": e["video"][:-1], "actions": e["code"][1:]} for e in EPISODES]
    assert_same(converted(tmp_path, fields=SHAPE, align="trim"), expected)


def test_pickles_of_another_layout_are_shown_a_reader(tmp_path, folder):
    write_pickles(folder / "a", EPISODES)
    with pytest.raises(pipeline.UsageError, match="(?s)record 0: it is no episode.*--reader"):
        converted(tmp_path)
