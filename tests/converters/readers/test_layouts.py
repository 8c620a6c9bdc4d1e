"""TFRecords without a schema."""

import re

import numpy as np
import pytest

import converters
import pipeline
from tests.converters.inputs import follow
from tests.helpers import assert_same, coded, episodes, everything, example, framed, put, video_example
from tests.store.test_store import png

EPISODES = [coded(i, length) for i, length in enumerate([5, 7, 6])]


def converted(tmp_path, records, **options):
    converters.convert(put(tmp_path / "in.tfrecord", framed(*records)), tmp_path / "out", **options)
    return everything(tmp_path / "out")


def test_extra_features_come_along_with_raw_video(tmp_path):
    extras = [
        {
            "actions": e["code"],
            "state": e["action"],
            "say": ["go"] * len(e["code"]),
            "level": i,
            "goal": np.float32([1, 2, 3]),
        }
        for i, e in enumerate([*EPISODES, coded(3, 0)])
    ]
    videos = [e["video"] for e in [*EPISODES, coded(3, 0)]]
    found = converted(tmp_path, [video_example(video, **more) for video, more in zip(videos, extras, strict=True)])
    assert_same(found, [{"video": video, **more} for video, more in zip(videos, extras, strict=True)])


def test_raw_video_of_the_wrong_size(tmp_path):
    records = [video_example(e["video"]) for e in EPISODES]
    records[1] = video_example(EPISODES[1]["video"], sequence_length=8)
    with pytest.raises(
        pipeline.DataError, match=r"record 1 .*'raw_video' has 1,008 bytes.*need 1,152.*--on-error skip"
    ):
        converted(tmp_path, records)
    assert len(converted(tmp_path, records, on_error="skip")) == 2


@pytest.mark.parametrize(
    ("options", "shape"),
    [({"resize": "4x2", "fit": "crop"}, (4, 2, 3)), ({"fields": {"raw_video": "uint8:?x?x3"}}, (None, None, 3))],
)
def test_frames_of_two_sizes_need_a_flag(tmp_path, options, shape):
    records = [video_example(coded(0, 3, size)["video"]) for size in ((8, 6), (8, 6), (6, 8))]
    with pytest.raises(pipeline.DataError, match=r"record 2.*--field.*--resize video=8x6 --fit crop"):
        converted(tmp_path, records)
    assert converted(tmp_path, records, **options)[2]["video"][0].shape == (shape[0] or 6, shape[1] or 8, 3)
    assert pipeline.EpisodeSource(tmp_path / "out").fields["video"].shape == shape


def test_a_list_that_does_not_divide_is_never_guessed(tmp_path):
    records = [video_example(e["video"], actions=e["code"][1:]) for e in EPISODES]
    with pytest.raises(pipeline.UsageError, match="4 values for 5 steps.*--per-episode actions"):
        converted(tmp_path, records)
    assert_same(
        [e["actions"] for e in converted(tmp_path, records, per_episode="actions")], [e["code"][1:] for e in EPISODES]
    )


def test_a_key_that_only_a_late_record_has_is_not_dropped_silently(tmp_path):
    records = [video_example(EPISODES[0]["video"])] * 40 + [video_example(EPISODES[1]["video"], surprise=1)]
    with pytest.raises(pipeline.DataError, match="record 40.*'surprise'.*--drop surprise"):
        converted(tmp_path, records)
    assert len(converted(tmp_path, records, drop="surprise")) == 41


def test_flat_lists_take_their_length_from_images(tmp_path):
    records = [
        example({**e, "video": list(map(png, e["video"])), "none": np.float32([]), "id": -(2**62)}) for e in EPISODES
    ]
    assert_same(
        converted(tmp_path, records),
        [{**e, "none": np.zeros((len(e["code"]), 0), np.float32), "id": -(2**62)} for e in EPISODES],
    )


@pytest.mark.parametrize("as_bytes", [np.ndarray.tobytes, lambda video: [frame.tobytes() for frame in video]])
def test_raw_bytes_need_their_shape(tmp_path, as_bytes):
    records = [example({**e, "video": as_bytes(e["video"])}) for e in EPISODES]
    with pytest.raises(pipeline.UsageError, match="'video' holds raw bytes.*--field"):
        converted(tmp_path, records)
    with pytest.raises(pipeline.UsageError, match="does not divide"):
        converted(tmp_path, records, fields={"video": "uint8:2x6x3"})
    assert_same(converted(tmp_path, records, fields={"video": "uint8:8x6x3"}), EPISODES)


@pytest.mark.parametrize("options", [{"steps_from": "code"}, {"steps_from": "n"}, {"fields": {"action": "float32:2"}}])
def test_numbers_alone_need_a_key_that_counts_steps(tmp_path, options):
    stored = [{"code": e["code"], "action": e["action"], "n": len(e["code"])} for e in EPISODES]
    with pytest.raises(pipeline.UsageError, match="--steps-from code"):
        converted(tmp_path, map(example, stored))
    assert_same(converted(tmp_path, map(example, stored), **options), stored)


def test_sequence_examples_keep_their_lists(tmp_path):
    ragged = [[np.arange(t % 3) for t in range(len(e["code"]))] for e in EPISODES]
    records = [
        example({"name": "n", "size": np.array([8, 6])}, {**e, "video": list(map(png, e["video"])), "ragged": r})
        for e, r in zip(EPISODES, ragged, strict=True)
    ]
    expected = [
        {**e, "ragged": r, "name": "n", "size": np.array([8, 6])} for e, r in zip(EPISODES, ragged, strict=True)
    ]
    assert_same(converted(tmp_path, records), expected)


def test_feature_lists_of_unlike_lengths_need_a_flag(tmp_path):
    records = [example({}, {"code": e["code"], "more": e["code"], "action": e["action"][1:]}) for e in EPISODES]
    with pytest.raises(pipeline.DataError, match="'action' has 4 steps.*--per-episode action"):
        converted(tmp_path, records)
    assert_same(converted(tmp_path, records, per_episode="action")[1]["action"], EPISODES[1]["action"][1:])


def test_numbered_keys_sort_as_numbers_and_may_not_have_gaps(tmp_path):
    episode = coded(0, 12)
    features = {f"{t}/{name}": episode[name][t] for name in ("code", "action") for t in sorted(range(12), key=str)}
    assert_same(
        converted(tmp_path, [example({**features, "n": 3})]),
        [{"code": episode["code"], "action": episode["action"], "n": 3}],
    )
    gapped = {key: value for key, value in features.items() if not key.startswith("4/")}
    with pytest.raises(pipeline.DataError, match="no step 4"):
        converted(tmp_path / "gap", [example(gapped)])


LENGTHS = [4, 1, 30, 2, 2, 9, 1, 1, 6]
CUTS = [
    {"episode_start": "first"},
    {"episode_start": "step_type=0"},
    {"episode_end": "last"},
    {"episode_id": "name"},
    {"episode_counter": "frame_number"},
]


def write_steps(folder, damaged=None):
    records = [
        framed(
            example(
                {
                    "code": 1000 * e + t,
                    "image": png(np.full((2, 2, 3), t, np.uint8)),
                    "first": int(t == 0),
                    "last": int(t == n - 1),
                    "step_type": min(t, 1),
                    "name": f"e{e}",
                    "frame_number": 4 * t,
                }
            )
        )
        for e, n in enumerate(LENGTHS)
        for t in range(n)
    ]
    if damaged is not None:
        records[damaged] = records[damaged][:-1] + bytes([records[damaged][-1] ^ 1])
    for number, start in enumerate(range(0, len(records), 5)):
        put(folder / f"{number}.tfrecord", b"".join(records[start : start + 5]))


@pytest.mark.parametrize("shard_size", [1, 1500, 1 << 20])
@pytest.mark.parametrize("cut", CUTS, ids=str)
def test_steps_make_episodes_across_files_and_tasks(tmp_path, cut, shard_size):
    write_steps(tmp_path / "in")
    converters.convert(
        tmp_path / "in", tmp_path / "out", keep=["code", "image"], shard_size=shard_size, workers=1, **cut
    )
    expected = [
        {"code": 1000 * e + np.arange(n), "image": np.arange(n, dtype=np.uint8).repeat(12).reshape(n, 2, 2, 3)}
        for e, n in enumerate(LENGTHS)
    ]
    assert_same(everything(tmp_path / "out"), expected)


@pytest.mark.parametrize("missing", [0, 1, 4, 11])
@pytest.mark.parametrize("cut", CUTS[1:], ids=str)
def test_no_episode_runs_across_a_missing_shard(tmp_path, cut, missing):
    write_steps(tmp_path / "in")
    (tmp_path / "in" / f"{missing}.tfrecord").unlink()
    for file in list((tmp_path / "in").iterdir()):
        file.rename(file.with_name(f"steps-{int(file.stem):05}-of-00012"))
    found = []
    for shard_size in (900, 1 << 20):
        out, chosen = tmp_path / str(shard_size), {"on_error": "skip", "gaps": "join"}
        converters.convert(tmp_path / "in", out, shard_size=shard_size, workers=1, **chosen, **cut)
        found.append([episode["code"].tolist() for episode in everything(out)])
    assert found[0] == found[1] != []
    assert all(codes == [codes[0] // 1000 * 1000 + t for t in range(LENGTHS[codes[0] // 1000])] for codes in found[0])


@pytest.mark.parametrize("damaged", [0, 3, 4, 5, 20, 34, 35, 55])
@pytest.mark.parametrize("cut", CUTS[1:], ids=str)
@pytest.mark.stress
def test_a_bad_step_never_leaves_an_episode_with_a_hole(tmp_path, cut, damaged):
    write_steps(tmp_path / "in", damaged)
    found = []
    for shard_size in (900, 1 << 20):
        out = tmp_path / str(shard_size)
        converters.convert(tmp_path / "in", out, on_error="skip", shard_size=shard_size, workers=1, **cut)
        found.append([episode["code"].tolist() for episode in everything(out)])
        assert f"{damaged // 5}.tfrecord, record {damaged % 5}" in (out / "skipped.jsonl").read_text()
    assert found[0] == found[1]
    assert len(LENGTHS) - 3 <= len(found[0]) < len(LENGTHS)
    assert all(codes == list(range(codes[0], codes[0] + LENGTHS[codes[0] // 1000])) for codes in found[0])


def test_steps_need_to_be_told_where_episodes_end(tmp_path):
    write_steps(tmp_path / "in")
    result = episodes("convert", tmp_path / "in", "--out", tmp_path / "out")
    assert (result.status, "--episode-start step_type=0" in result.err) == (2, True)
    assert episodes("convert", tmp_path / "in", "--out", tmp_path / "out", "--episode-per-file").status == 0
    assert pipeline.EpisodeSource(tmp_path / "out").lengths.tolist() == [5] * 11 + [1]


def test_a_picture_stored_byte_by_byte_is_no_episode(tmp_path):
    records = [example({"image": [bytes([65 + i % 9]) for i in range(75)], "x": np.float32([1, 2])})] * 3
    for options in ({}, {"fields": {"image": "uint8:5x5x3"}}):
        with pytest.raises(pipeline.UsageError, match="no episodes"):
            converted(tmp_path, records, **options)


@pytest.mark.parametrize(
    ("steps", "name", "size"), [(4, "embedding", 8), (3, "origin", 3), (16, "clip", 512), (70, "goal_state", 70)]
)
def test_a_list_that_may_be_per_step_by_chance_is_asked_about(tmp_path, steps, name, size):
    values = np.arange(size, dtype=np.float32)
    records = [video_example(coded(n, steps)["video"], **{name: values}) for n in range(2)]
    with pytest.raises(pipeline.UsageError, match=f"{size} values of '{name}' may be per step") as refusal:
        converted(tmp_path, records, on_error="skip")
    found = {}
    for fix in refusal.value.fixes:
        found[next(iter(fix.options))] = converted(tmp_path, records, overwrite=True, **fix.options)[0][name]
    assert_same(found, {"per_episode": values, "fields": values.reshape(steps, -1).squeeze()})


@pytest.mark.parametrize(("steps", "name", "width"), [(4, "actions", 2), (100, "gripper", 1), (30, "joints", 7)])
def test_a_list_that_can_hardly_be_one_vector_is_per_step(tmp_path, steps, name, width):
    values = np.arange(steps * width).reshape(steps, width).squeeze()
    assert_same(converted(tmp_path, [video_example(coded(0, steps)["video"], **{name: values})] * 2)[0][name], values)


PICTURES = list(map(png, EPISODES[0]["video"][:2]))


@pytest.mark.parametrize(
    ("features", "advice"),
    [
        (lambda e: {"action": e["action"]}, "Pass --field action=float32:2, which gives 3 episodes of 5 to 7"),
        (lambda e: {"goals": PICTURES, "code": e["code"]}, "--steps-from code"),
        (lambda e: {"cameras": PICTURES, "action": np.ones(4), "is_first": 1}, "--episode-start is_first"),
        (lambda e: {"steps/action": np.ones(4), "steps/is_first": 1}, "--episode-start steps/is_first"),
    ],
)
def test_a_time_axis_is_not_read_into_other_lists(tmp_path, features, advice):
    with pytest.raises(pipeline.UsageError, match=advice):
        converted(tmp_path, [example(features(e)) for e in EPISODES])


def test_numbered_cameras_and_a_list_of_goal_images(tmp_path):
    records = [example({"0/image": list(map(png, e["video"])), "goals": PICTURES}) for e in EPISODES]
    assert_same(converted(tmp_path, records), [{"0/image": e["video"], "goals": PICTURES} for e in EPISODES])


def test_a_cut_that_never_fires_is_pointed_out(tmp_path):
    write_steps(tmp_path / "in")
    assert (
        "no place to cut"
        in converters.convert(tmp_path / "in", tmp_path / "out", episode_start="step_type=5", gaps="join")[0].notes[0]
    )


def test_every_bad_step_of_an_episode_is_recorded(tmp_path):
    write_steps(tmp_path / "in", damaged=7)
    put(tmp_path / "in" / "3.tfrecord", framed(b"no example"))
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", episode_start="first")
    (line,) = (tmp_path / "out" / "skipped.jsonl").read_text().splitlines()
    assert all(place in line for place in ("1.tfrecord, record 2", "3.tfrecord, record 0"))


def test_a_file_with_several_steps_of_an_episode_is_cut_between_its_records(tmp_path):
    steps = [example({"code": 1000 * e + t, "first": int(t == 0)}) for e, n in enumerate(LENGTHS) for t in range(n)]
    found = converted(tmp_path, steps, episode_start="first", shard_size=200, workers=1)
    assert [e["code"].tolist() for e in found] == [[1000 * e + t for t in range(n)] for e, n in enumerate(LENGTHS)]


def test_the_size_of_step_records_is_estimated(tmp_path):
    steps = [example({"obs": np.ones(500, np.float32), "first": int(t % 20 == 0)}) for t in range(400)]
    file = put(tmp_path / "in", framed(*steps))
    said = episodes("convert", file, "--out", tmp_path / "out", "--episode-start", "first", "--dry-run").out
    assert 800 < float(re.findall(r"Estimated size: ([0-9.]+) kB", said)[0]) < 1000


@pytest.mark.parametrize(
    ("features", "flags"),
    [
        (lambda e: {"action": e["action"], "reward": e["code"]}, "--steps-from reward"),
        (lambda e: {"action": e["action"], "n": len(e["code"])}, "--steps-from n"),
        (lambda e: {"action": e["action"], "pose": e["action"], "goal": np.ones(3)}, "--field action=float32:2"),
    ],
)
def test_the_keys_that_could_count_the_steps_are_tried(tmp_path, features, flags):
    stored = [coded(i, length) for i, length in enumerate([4, 6, 10] if "reward" in flags else [5, 7, 6])]
    put(tmp_path / "in", framed(*(example(features(e)) for e in stored)))
    assert follow(tmp_path / "in", tmp_path / "out")[0] == flags
    assert_same([e["action"] for e in everything(tmp_path / "out")], [e["action"] for e in stored])


@pytest.mark.parametrize(
    ("key", "mark", "flag"),
    [
        ("done", lambda e, t: int(t == LENGTHS[e] - 1), "--episode-end"),
        ("meta/episode_index", lambda e, t: e, "--episode-id"),
        ("timestep", lambda e, t: t, "--episode-counter"),
    ],
)
def test_the_keys_that_could_cut_are_tried(tmp_path, key, mark, flag):
    steps = [example({"action": np.ones(3), key: mark(e, t)}) for e, n in enumerate(LENGTHS) for t in range(n)]
    assert follow(put(tmp_path / "in", framed(*steps)), tmp_path / "out")[0] == f"{flag} {key}"
    assert pipeline.EpisodeSource(tmp_path / "out").lengths.tolist() == LENGTHS


def with_files(episode, **more):
    return {**episode, "video": list(map(png, episode["video"])), **more}


LAYOUTS = {
    "flat": lambda e, **more: example(with_files(e, **more)),
    "sequence": lambda e, **more: example(more, with_files(e)),
    "raw video": lambda e, **more: video_example(**e, **more),
    "numbered": lambda e, **more: example(
        {f"{t}/{name}": value for name, own in with_files(e).items() for t, value in enumerate(own)} | more
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("first", [b"", example({"header": "v1"}), example({}, {"x": [1]})], ids=str)
def test_an_odd_first_record_costs_only_itself(tmp_path, layout, first):
    records = [first, *map(LAYOUTS[layout], EPISODES)]
    with pytest.raises(pipeline.DataError, match="record 0.*Pass --on-error skip, which gives 3 episodes"):
        converted(tmp_path, records)
    assert_same(converted(tmp_path, records, on_error="skip"), EPISODES)


@pytest.mark.parametrize("layout", ["flat", "sequence", "raw video"])
def test_a_first_episode_without_steps_sets_no_type(tmp_path, layout):
    found = converted(tmp_path, map(LAYOUTS[layout], [coded(9, 0), *EPISODES]))
    assert_same(found, [coded(9, 0), *EPISODES])


@pytest.mark.parametrize("layout", ["flat", "sequence"])
@pytest.mark.parametrize("empty", [1, 4])
def test_a_camera_that_gave_nothing_at_first_is_still_a_camera(tmp_path, layout, empty):
    stored = list(map(with_files, EPISODES))
    stored[0]["video"][:empty] = [b""] * empty
    records = [example(e) if layout == "flat" else example({}, e) for e in stored]
    with pytest.raises(pipeline.DataError, match="record 0.*'video' holds image files, but its value 0 is empty"):
        converted(tmp_path, records)
    assert_same(converted(tmp_path, records, on_error="skip"), EPISODES[1:])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("odd", [0, 2])
def test_text_that_is_partly_not_utf8_can_be_kept_as_bytes(tmp_path, layout, odd):
    tasks = ["café".encode("latin1" if n == odd else "utf8") for n in range(3)]
    file = put(tmp_path / "in", framed(*(LAYOUTS[layout](e, task=t) for e, t in zip(EPISODES, tasks, strict=True))))
    assert follow(file, tmp_path / "out")[0] == "--field task=bytes"
    assert [e["task"] for e in everything(tmp_path / "out")] == tasks


def test_advice_names_a_key_with_wildcards_alone(tmp_path):
    records = [example(with_files(e, qpos=e["code"], **({"q*": 1} if n else {}))) for n, e in enumerate(EPISODES)]
    assert follow(put(tmp_path / "in", framed(*records)), tmp_path / "out")[0] == "--drop 'q[*]'"
    assert set(everything(tmp_path / "out")[0]) == {"video", "action", "code", "qpos"}


@pytest.mark.parametrize("layout", [*LAYOUTS, "steps"])
def test_ids_stay_under_options(tmp_path, layout):
    stored = [{**e, "action": e["action"] / 3} for e in EPISODES]
    if layout == "steps":
        steps = [(with_files(e), t) for e in stored for t in range(len(e["code"]))]
        records = [example({k: own[t] for k, own in e.items()} | {"say": "go", "first": int(not t)}) for e, t in steps]
    else:
        records = [LAYOUTS[layout](e, say="go") for e in stored]

    def ids(**options):
        cut = {"episode_start": "first"} if layout == "steps" else {}
        found = converted(tmp_path, records, overwrite=True, **cut, **options)
        return pipeline.EpisodeSource(tmp_path / "out").ids.tolist(), found

    expected, _ = ids()
    whole = [] if layout == "steps" else [{"per_episode": "action"}]
    for options in ({"keep": "action"}, {"drop": "action"}, {"resize": "4x4"}, *whole):
        assert ids(**options)[0] == expected, options
    found, typed = ids(fields={"action": "float16:2x1", "say": "bytes", "code": "int16"})
    assert found == expected
    assert_same(typed[0]["action"], stored[0]["action"].astype(np.float16)[..., None])


def test_a_dropped_key_that_cannot_be_read_is_no_obstacle(tmp_path):
    records = [example(with_files(e, blob=b"\0\xff", odd=e["code"][2:])) for e in EPISODES]
    assert_same(converted(tmp_path, records, drop=["blob", "odd"]), EPISODES)
