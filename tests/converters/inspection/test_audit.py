"""`audit` names what was planted, and nothing that robots really do."""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from benchmarks import planted as planted_faults
from converters.inspection.audit.anomalies import KINDS
from tests.converters.inputs import npz
from tests.helpers import episodes, write
from tests.videos import moving, write_video

COUNT = 12


def healthy(number):
    """An arm that rests for a while, with a gripper, an angle that wraps round, counters, flags and a sparse reward."""
    random, length = np.random.default_rng(number), 40 + 3 * number
    step = np.arange(length)
    phase = np.cumsum((step < 10) | (step > 22)) / 6
    joints = np.sin(phase[:, None] * random.uniform(0.5, 1, 4) + random.uniform(0, 6, 4)) + random.normal(
        0, 1e-4, (length, 4)
    )
    yaw, grip = (
        (phase / 2 + 2.5 + np.pi) % (2 * np.pi) - np.pi,
        (step > 30) * (number == 3) + random.normal(0, 1e-3, length),
    )
    scene = np.random.default_rng(0).integers(0, 200, (32, 32, 3), np.uint8)
    video = np.stack([np.roll(scene, round(3 * own), axis=1) for own in phase])
    return {
        "video": video,
        "slow_camera": video[step // 3 * 3],
        "goal_image": video[-1:].repeat(length, axis=0),
        "state": np.column_stack([joints, yaw, step > 25]).astype(np.float32),
        "gripper": grip,
        "action": np.diff(joints, axis=0, append=joints[-1:]) * (number != 5),
        "timestamp": 1000.0 * number + step / 10,
        "index": 100 * number + step,
        "reward": 50.0 * (step == length - 1) * (number == 2),
    }


def changed(name, steps, value):
    def plant(episode, others):
        episode[name] = episode[name].copy()
        episode[name][steps] = value(episode[name]) if callable(value) else value
        return episode

    return plant


ALL = slice(None)
FAULTS = {
    "nan": (changed("action", (7, 2), np.nan), "not_finite", "action", [7]),
    "inf": (changed("reward", [3, 4], -np.inf), "not_finite", "reward", [3, 4]),
    "black": (changed("video", slice(30, 33), 0), "blank", "video", [30, 31, 32]),
    "grey noise": (changed("video", 5, lambda v: 100 + v[5] % 4), "blank", "video", [5]),
    "frozen": (changed("video", slice(30, 45), lambda v: v[30]), "frozen", "video", list(range(31, 45))),
    "spike": (changed("state", (33, 1), 9), "jump", "state", [33, 34]),
    "offset": (changed("state", (slice(33, None), 0), lambda s: s[33:, 0] + 3), "jump", "state", [33]),
    "degrees": (changed("state", (ALL, slice(4)), lambda s: np.degrees(s[:, :4])), "scale", "state", []),
    "one joint in degrees": (changed("state", (ALL, 2), lambda s: np.degrees(s[:, 2])), "scale", "state", []),
    "metres": (changed("state", ALL, lambda s: s / 1000), "scale", "state", []),
    "aborted": (lambda own, others: {name: values[:3] for name, values in own.items()}, "length", None, []),
    "copy": (lambda own, others: {**others[1], "index": others[1]["index"] + 9000}, "copy", None, []),
}


def planted(plants):
    found = list(map(healthy, range(COUNT)))
    for number, name in plants.items():
        found[number] = FAULTS[name][0](found[number], found)
    return found


@pytest.mark.parametrize("codec", ["raw", "h264"])
def test_a_healthy_robot_has_no_findings(tmp_path, codec):
    write(tmp_path, planted({}), codecs={"video": codec, "slow_camera": codec})
    result = episodes("audit", tmp_path)
    assert (result.status, result.out) == (0, "Found nothing.\n")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_episode_field_and_steps(tmp_path, name):
    source = write(tmp_path, planted({7: name}))
    (found,) = converters.audit(source.select(slice(1, None)))
    assert (found.episode, found.id, found.kind, found.field, found.steps) == (7, source.ids[7], *FAULTS[name][1:])


def noise(step, number, size=1e-4):
    return np.random.default_rng(number).normal(0, size, len(step))


# Of an episode's number and its steps. In a field of its own, and as one more dimension of the state.
ORDINARY = {
    "a gripper that is seldom used": lambda n, step: 0.08 * (step > 8) * (n % 6 == 0) + 1e-4 + noise(step, n),
    "fingers that stay open once": lambda n, step: (0.08 if n == 0 else 0.002) + noise(step, n),
    "a counter that wraps": lambda n, step: (step + 236.0 * (n == 0)) % 256,
    "a mode": lambda n, step: np.full(len(step), 1.0 if n else 10.0),
    "a speed that is mostly zero": lambda n, step: np.sin(step / 9) * (n < 2) + noise(step, n, 0.01),
}


@pytest.mark.parametrize("count", [2, COUNT])
@pytest.mark.parametrize("name", ORDINARY)
def test_grippers_counters_flags_and_rest_are_no_faults_under_any_name(tmp_path, name, count):
    found = []
    for number in range(count):
        joints = healthy(number)["state"][:, :4]
        values = ORDINARY[name](number, np.arange(len(joints)))
        found.append({"x": values, "state": joints if "counter" in name else np.column_stack([joints, values])})
    assert converters.audit(write(tmp_path, found)) == []


def test_a_clock_or_a_robot_out_of_sight_freezes_no_camera(tmp_path):
    found = planted({})
    for number, episode in enumerate(found):
        episode["elapsed"] = episode["timestamp"] % 1000
        episode["side"] = np.concatenate([episode["video"][:1].repeat(8, axis=0), episode["video"][8:]])
        episode["side"][:] = episode["side"][0] if number == 7 else episode["side"]
    assert [(own.episode, own.field) for own in converters.audit(write(tmp_path / "a", found))] == [(7, "side")]
    resting = [{name: own[name] for name in ("video", "state", "elapsed")} for own in found[:2]]
    assert converters.audit(write(tmp_path / "b", resting)) == []


def test_joints_in_ticks_and_frames_in_floats_are_audited(tmp_path):
    found = [
        {"state": (own["state"] * 1000).astype(np.int16), "video": own["video"] / np.float32(255)}
        for own in planted({3: "frozen", 7: "spike"})
    ]
    assert [(own.episode, own.kind) for own in converters.audit(write(tmp_path, found))] == [(3, "frozen"), (7, "jump")]


def test_a_third_of_the_episodes_in_degrees_is_found(tmp_path):
    found = converters.audit(write(tmp_path, planted(dict.fromkeys(range(4), "degrees"))))
    assert sorted((own.episode, own.kind) for own in found) == [(number, "scale") for number in range(4)]


def test_episodes_with_only_numbering_are_no_copies(tmp_path):
    assert converters.audit(write(tmp_path, [{"timestamp": np.arange(5.0) + n} for n in range(3)])) == []


@pytest.fixture
def linked(tmp_path):
    write_video(tmp_path / "in" / "a.mp4", moving(6))
    converters.convert(tmp_path / "in", tmp_path / "data", link=True, workers=1)
    return tmp_path / "data"


def test_linked_root_says_where_the_video_has_gone(tmp_path, linked):
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    _, row, message, _ = episodes("audit", linked).out.splitlines()
    assert row.split()[:2] == ["0", "damaged"]
    assert "--linked-root" in message
    assert episodes("audit", linked, "--linked-root", moved).status == 0
    assert converters.audit(linked, linked_root=moved) == []


def test_statistics_replace_no_linked_video_and_no_file_of_a_dataset(tmp_path, linked):
    for file in [tmp_path / "in" / "a.mp4", *linked.iterdir()]:
        before = file.read_bytes()
        assert episodes("stats", linked, "--field", "video", "--out", file).status == 2
        assert file.read_bytes() == before
    for _ in range(2):
        assert episodes("stats", linked, "--field", "video", "--out", tmp_path / "stats").status == 0


def test_the_command_lists_the_worst_first_draws_them_and_changes_nothing(tmp_path):
    plants = {2: "aborted", 4: "frozen", 6: "degrees", 8: "nan", 9: "spike", 11: "black"}
    for number, episode in enumerate(planted(plants)):
        npz(tmp_path / "in" / f"{number}.npz", **episode)
    converters.convert(tmp_path / "in", tmp_path / "data", workers=1, gaps="join")
    before = {file: file.read_bytes() for file in (tmp_path / "data").iterdir()}
    result = episodes("audit", tmp_path / "data", "--json", "--out", tmp_path / "sheet.png")
    listed = [(own["episode"], own["kind"], own["origin"]) for own in json.loads(result.out)]
    assert (result.status, listed) == (
        1,
        [(n, FAULTS[plants[n]][1], f"{tmp_path}/in/{n}.npz") for n in (8, 6, 4, 11, 9, 2)],
    )
    assert "6 findings in 6 episodes" in episodes("audit", tmp_path / "data").out
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.height > 6 * 128
    assert before == {file: file.read_bytes() for file in (tmp_path / "data").iterdir()}


def test_copies_and_clips_of_one_recording_are_found_across_splits(tmp_path):
    found = planted({})
    write(tmp_path / "train", found[:8])
    parent = pipeline.EpisodeSource(tmp_path / "train").ids[6]
    with pipeline.EpisodeWriter(tmp_path / "val") as writer:
        writer.write(found[9])
        writer.write(found[4], id=1)
        writer.write({name: values[5:] for name, values in found[6].items()}, parent=parent)
    listed = [(own.dataset, own.episode, own.kind, own.text[-16:]) for own in converters.audit(tmp_path)]
    assert listed == [(str(tmp_path / "val"), n, "copy", f"train, episode {other}") for n, other in ((1, 4), (2, 6))]


def test_damage_costs_only_its_episode(tmp_path):
    write(tmp_path, [{"x": np.full((50, 300), n, np.float32)} for n in range(6)])
    (shard,) = tmp_path.glob("*.array_record")
    data = bytearray(shard.read_bytes())
    data[150_000] ^= 1
    shard.write_bytes(data)
    assert [(own.episode, own.kind) for own in converters.audit(tmp_path)] == [(2, "damaged")]


def test_every_kind_of_field_and_length_can_be_audited(tmp_path):
    fields = {
        "boxes": pipeline.Field("float32", (None, 2)),
        "x": pipeline.Field("bfloat16", 2),
        "say": pipeline.Field(str),
    }
    with pipeline.EpisodeWriter(tmp_path / "odd", fields=fields) as writer:
        for length in (0, 1, 2):
            boxes = [np.full((1 + step, 2), np.nan if step else 0, np.float32) for step in range(length)]
            steps = {
                "boxes": boxes,
                "x": np.ones((length, 2)),
                "say": ["a"] * length,
                "depth": np.ones((length, 20, 20)),
            }
            writer.write(steps, {"mass": np.inf if length == 1 else 1.0})
    listed = [(own.episode, own.kind, own.field, own.steps) for own in converters.audit(tmp_path / "odd")]
    assert listed == [(2, "not_finite", "boxes", [1]), (1, "not_finite", "mass", []), (0, "length", None, [])]
    assert episodes("audit", tmp_path / "odd", "--out", tmp_path / "sheet.png").status == 1
    shutil.rmtree(tmp_path / "odd")
    assert converters.audit(write(tmp_path / "none", [])) == []


def test_stats_prints_the_values(tmp_path):
    write(tmp_path, [{"action": np.array([[1.0, 10], [3, 30]])}])
    rows = [line.split() for line in episodes("stats", tmp_path).out.splitlines()]
    assert [row[:4] for row in rows] == [
        ["field", "mean", "std", "min"],
        ["action[0]", "2", "1", "1"],
        ["action[1]", "20", "10", "10"],
    ]


def test_the_bridge_sample_has_a_black_camera_and_equal_splits_and_shows_what_is_planted(samples, tmp_path):
    converters.convert(samples / "octo_bridge_old", tmp_path, workers=1)
    found = Counter((own.kind, own.field) for own in converters.audit(tmp_path))
    assert found == {("blank", "observation/image_3"): 50, ("copy", None): 25}
    trials = itertools.islice(planted_faults.trials(pipeline.EpisodeSource(tmp_path / "train")), 7)
    assert {kind: outcome for kind, *outcome in trials} == {kind: [True, 0] for kind in KINDS[1:]}


def test_the_sheet_leaves_out_a_damaged_episode_that_is_also_too_short(tmp_path):
    for number, length in enumerate([2, 20, 21, 22, 23]):
        write_video(tmp_path / "in" / f"{number}.mp4", moving(length))
    converters.convert(tmp_path / "in", tmp_path / "data", link=True, workers=1)
    (tmp_path / "in" / "0.mp4").unlink()
    result = episodes("audit", tmp_path / "data", "--out", tmp_path / "sheet.png")
    assert "1 damaged, 1 length" in result.out
    assert (tmp_path / "sheet.png").exists()
