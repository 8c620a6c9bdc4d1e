"""TFRecords without a schema."""

import numpy as np
import pytest

import converters
import pipeline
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
    ("options", "shape"), [({"resize": "4x2"}, (4, 2, 3)), ({"fields": {"raw_video": "uint8:?x?x3"}}, (None, None, 3))]
)
def test_frames_of_two_sizes_need_a_flag(tmp_path, options, shape):
    records = [video_example(coded(0, 3, size)["video"]) for size in ((8, 6), (8, 6), (6, 8))]
    with pytest.raises(pipeline.DataError, match=r"record 2.*--resize.*--field"):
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


@pytest.mark.parametrize("damaged", [0, 3, 4, 5, 20, 34, 35, 55])
@pytest.mark.parametrize("cut", CUTS[1:], ids=str)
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


def test_a_guess_from_equally_long_episodes_is_named(tmp_path):
    file = put(tmp_path / "in", framed(*[video_example(coded(0, 4)["video"], embedding=np.ones(8))] * 2))
    assert "'embedding' are taken to be per step" in episodes("convert", file, "--out", tmp_path / "a").out
    assert converters.convert(file, tmp_path / "b", per_episode="embedding")[0].notes == []


PICTURES = list(map(png, EPISODES[0]["video"][:2]))


@pytest.mark.parametrize(
    ("features", "advice"),
    [
        (lambda e: {"action": e["action"]}, "--steps-from KEY"),
        (lambda e: {"goals": PICTURES, "code": e["code"]}, "--steps-from code"),
        (lambda e: {"cameras": PICTURES, "action": np.ones(4), "is_first": 1}, "--episode-start is_first"),
        (lambda e: {"steps/action": np.ones(4), "steps/is_first": 1}, "--episode-start KEY"),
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
        in converters.convert(tmp_path / "in", tmp_path / "out", episode_start="step_type=5")[0].notes[0]
    )


def test_every_bad_step_of_an_episode_is_recorded(tmp_path):
    write_steps(tmp_path / "in", damaged=7)
    put(tmp_path / "in" / "3.tfrecord", framed(b"no example"))
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", episode_start="first")
    (line,) = (tmp_path / "out" / "skipped.jsonl").read_text().splitlines()
    assert all(place in line for place in ("1.tfrecord, record 2", "3.tfrecord, record 0"))
