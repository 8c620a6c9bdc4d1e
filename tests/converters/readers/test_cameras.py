"""Videos and folders of frames become the cameras of one episode, episodes by themselves, or a question."""

import shutil

import numpy as np
import pytest

import converters
import pipeline
from converters.model.refusals import BadInput, Question
from converters.readers.media import keeping
from converters.readers.videos import footage
from tests.converters.inputs import follow, image, movie
from tests.helpers import assert_same, everything, put
from tests.videos import moving, played, write_video

FRAMES = moving(50, (16, 16))


def video(path, frames, **settings):
    return played(write_video(path.with_name(f"{path.name}.mp4"), frames, **settings))


def images(path, frames):
    for step, frame in enumerate(frames):
        put(path / f"{step}.png", image(frame))
    return frames


both = pytest.mark.parametrize("write", [video, images])


def written(tmp_path, write, lengths):
    """By each path, frames that no other has."""
    return {path: write(tmp_path / "in" / path, FRAMES[i:][:own]) for i, (path, own) in enumerate(lengths.items())}


def converted(tmp_path, **options):
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options)
    return everything(tmp_path / "out")


@both
@pytest.mark.parametrize(
    ("path", "names", "lengths"),
    [
        ("{e}/{n}", ("left", "right"), (3, 3)),
        ("{e}/{n}", ("cam0", "cam1"), (3,)),
        ("{e}/{n}", ("images0", "images1"), (3, 3)),
        ("{e}/{n}", ("zed1_left", "zed1_right", "zed2_left", "zed2_right"), (3, 3)),
        ("{n}/{e}", ("rgb", "wrist"), (3, 4)),
        ("{e}/{n}", ("alpha", "beta"), (3, 3)),
        ("{n}/{e}", ("alpha", "beta"), (3, 4)),
        ("{e}_{n}", ("left", "right"), (3, 3)),
        ("{e}_{n}", ("cam_high", "cam_left_wrist"), (3, 4)),
        ("{e}-{n}", ("cam_left", "cam_right"), (3,)),
        ("{e}_{n}", ("realsense", "zed"), (3, 4)),
        ("{n}_{e}", ("front", "side"), (3, 3)),
    ],
)
def test_cameras_are_fields(tmp_path, write, path, names, lengths):
    paths = [{name: path.format(e=f"episode_{e}", n=name) for name in names} for e in range(len(lengths))]
    found = written(tmp_path, write, {p: n for own, n in zip(paths, lengths, strict=True) for p in own.values()})
    expected = [{**{n: found[p] for n, p in own.items()}, "file_name": f"episode_{e}"} for e, own in enumerate(paths)]
    assert_same(converted(tmp_path), expected)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    assert len(converted(tmp_path, episode_per_file=True)) == len(found)


@both
@pytest.mark.parametrize(
    "lengths",
    [
        {"walk": 3, "run": 3},
        {"IMG_0001": 3, "IMG_0002": 3},
        {"front_0": 3, "front_1": 5},
        {"a/IMG_0001": 3, "a/IMG_0002": 3, "b/IMG_0003": 3, "b/IMG_0004": 3},
        {"clip_1_dog": 3, "clip_2_cat": 3, "clip_3_dog": 3},
        {"turn_left/0": 3, "turn_left/1": 5, "turn_right/0": 7, "turn_right/1": 9},
        {"cats/0": 3, "cats/1": 4, "dogs/0": 4, "dogs/1": 8},
        {"cats/tom": 3, "cats/felix": 3, "dogs/rex": 3, "dogs/fido": 3},
    ],
)
def test_clips_stay_episodes(tmp_path, write, lengths):
    written(tmp_path, write, lengths)
    assert sorted(len(episode["video"]) for episode in converted(tmp_path)) == sorted(lengths.values())


@both
def test_where_both_readings_are_plausible_the_user_is_asked(tmp_path, write):
    found = written(tmp_path, write, dict.fromkeys(("run/0", "run/1", "walk/0", "walk/1"), 3))
    with pytest.raises(Question, match="--group-cameras, which gives 2 episodes.*--episode-per-file, which gives 4"):
        converted(tmp_path, on_error="skip")
    assert_same([episode["video"] for episode in converted(tmp_path, episode_per_file=True)], list(found.values()))
    assert_same(
        converted(tmp_path, group_cameras=True, drop="file_name"),
        [{name: found[f"{name}/{e}"] for name in ("run", "walk")} for e in (0, 1)],
    )


@both
@pytest.mark.parametrize(
    "lengths",
    [
        {"0/left": 3, "0/right": 3, "1/left": 4, "2/left": 5},
        {"ep0_left": 3, "ep0_right": 3, "ep1_left": 4, "ep1_right": 4, "overview": 9},
        {"monday/wrist": 3, "monday/zed": 6, "friday/wrist": 4, "friday/zed": 8},
        {f"{day}/front_{take}": 3 for day in ("monday", "friday") for take in range(5)},
    ],
)
def test_untidy_cameras_are_not_converted_on_a_guess(tmp_path, write, lengths):
    written(tmp_path, write, lengths)
    with pytest.raises((Question, BadInput)):
        converted(tmp_path)
    assert len(converted(tmp_path, episode_per_file=True)) == len(lengths)


@both
def test_cameras_of_other_lengths_are_not_taken_for_episodes(tmp_path, write):
    found = written(tmp_path, write, {"0/left": 4, "0/right": 8, "1/left": 3, "1/right": 6})
    with pytest.raises(Question, match="left, right may be cameras"):
        converted(tmp_path)
    episodes = converted(tmp_path, group_cameras=True, drop="left")
    assert_same([episode["right"] for episode in episodes], [found["0/right"], found["1/right"]])


@both
def test_a_camera_that_is_one_frame_short_can_be_aligned(tmp_path, write):
    left, right = written(tmp_path, write, {"ep0/left": 5, "ep0/right": 4}).values()
    with pytest.raises(BadInput, match="'right' has 4 frames, but 'left' has 5.*--align trim"):
        converted(tmp_path)
    assert_same(converted(tmp_path, align="trim", drop="file_name"), [{"left": left[:4], "right": right}])
    trimmed = pipeline.EpisodeSource(tmp_path / "out").ids
    assert_same(converted(tmp_path, align="pad", drop="file_name"), [{"left": left, "right": right[[0, 1, 2, 3, 3]]}])
    assert_same(pipeline.EpisodeSource(tmp_path / "out").ids, trimmed)


@both
@pytest.mark.parametrize("right", [{}, {"0/right": 9}])
def test_a_missing_or_longer_camera_costs_its_episode(tmp_path, write, right):
    written(tmp_path, write, {"0/left": 3, **right} | {f"{e}/{n}": 3 for e in (1, 2, 3) for n in ("left", "right")})
    with pytest.raises(pipeline.DataError, match="right"):
        converted(tmp_path)
    assert [episode["file_name"] for episode in converted(tmp_path, on_error="skip")] == ["1", "2", "3"]


@both
def test_ids_depend_on_the_recording_alone(tmp_path, write):
    def ids(**options):
        converted(tmp_path, **options)
        return pipeline.EpisodeSource(tmp_path / "out").ids.tolist()

    written(tmp_path, write, {f"{e}/{name}": 4 for e in (0, 1) for name in ("left", "right")})
    plain = ids()
    assert len(set(plain)) == 2
    for options in ({"drop": "left"}, {"keep": "left"}, {"resize": "8x8"}, {"codecs": "jpeg"}, {"fps": 10}):
        assert ids(**options) == plain
    for path in list((tmp_path / "in").glob("*/left*")):
        path.rename(path.with_stem("wrist"))
    shutil.move(tmp_path / "in/0", tmp_path / "in/7")
    assert ids() == plain[::-1]


def test_cameras_whose_pieces_end_at_other_steps_stay_in_step(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "_PIECE_STEPS", 10)
    monkeypatch.setattr(footage, "PIECE_BYTES", 7 * FRAMES[0].nbytes)
    expected = {
        "left": video(tmp_path / "in/0/left", FRAMES, options={"g": "12"}),
        "right": video(tmp_path / "in/0/right", FRAMES[::-1], options={"g": "5"}),
        "top": video(tmp_path / "in/0/top", np.roll(FRAMES, 9, 0), codec="mpeg4"),
    }
    assert_same(converted(tmp_path, drop="file_name"), [expected])
    fields = pipeline.EpisodeSource(tmp_path / "out").fields
    assert [field.codec for field in fields.values()] == ["video", "video", "zstd"]


def test_cameras_of_two_rates_are_brought_to_one(tmp_path):
    left, right = (
        video(tmp_path / "in/0/left", FRAMES[:8], rate=20),
        video(tmp_path / "in/0/right", FRAMES[:4], rate=10),
    )
    with pytest.raises(Question, match="--group-cameras --fps 10"):
        converted(tmp_path)
    assert_same(
        converted(tmp_path, group_cameras=True, fps=10, drop="file_name"), [{"left": left[::2], "right": right}]
    )


def test_one_missing_video_costs_its_episode_before_the_camera(tmp_path):
    for number, camera in [(n, camera) for n in range(4) for camera in ("left", "right")][:-1]:
        put(tmp_path / "in" / f"ep{number}" / f"{camera}.mp4", movie(3 + number)[0])
    assert follow(tmp_path / "in", tmp_path / "out")[0] == "--on-error skip"
