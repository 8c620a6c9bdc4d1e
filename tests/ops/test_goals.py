"""A goal goes through its field's built-in transforms. Here it is the current step, so the two must stay equal."""

import jax
import numpy as np
import pytest

import pipeline
from pipeline import CenterCrop, Goal, Loader, Mixture, Normalize, PickOne, RandomCrop, RandomFlip, Rename
from tests.helpers import assert_same, write

NAMES = ["video", "wrist", "state", "captions"]
GOALS = {"goal": Goal(NAMES, current=1), "other": Goal(NAMES, current=1)}
STATS = {"mean": [300, 200, 100], "std": [20, 10, 5]}
SCALE = Normalize("state", STATS)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    rng = np.random.default_rng(0)
    steps = {name: rng.integers(0, 256, (9, 12, 12, 3), np.uint8) for name in NAMES[:2]}
    steps |= {"state": rng.normal(300, 20, (9, 3)), "captions": np.array([[f"a{t}", f"b{t}"] for t in range(9)])}
    return write(tmp_path_factory.mktemp("robot"), [steps], codecs={"video": "png"})


def loader(source, *transforms, goals=GOALS):
    return Loader(source, 1, 8, fields=NAMES, goals=goals, transforms=transforms)


def assert_goals_equal_their_fields(batch):
    for name in (name for name in NAMES if name in batch):
        assert_same([batch[f"{goal}/{name}"] for goal in GOALS], [batch[name][:, 0]] * 2)


@pytest.mark.parametrize(
    "transform",
    [
        *(SCALE, Normalize("video"), pipeline.Cast("state", "float16"), pipeline.PadVector("state", 5)),
        *(RandomCrop("video", 5), CenterCrop("video", 5), RandomFlip("video"), pipeline.RandomShift("video", 3)),
        *(pipeline.Resize("video", 5), pipeline.RandomResizedCrop("video", 5), pipeline.ChannelsFirst("video")),
        *(pipeline.ColorJitter("video", 0.3, 0.3), pipeline.Cutout("video", 4), PickOne("captions")),
        *(pipeline.Dequantize("video", noise=False), PickOne(["video", "wrist"])),
    ],
    ids=repr,
)
def test_a_goal_follows_every_built_in_transform_wherever_it_stands(robot, transform):
    batch = loader(robot, transform).batch_at(0)
    assert_goals_equal_their_fields(batch)
    alone = loader(robot, transform, goals=None).batch_at(0)
    assert_same({name: batch[name] for name in alone}, alone)
    assert_same(loader(robot, lambda x: x, transform).batch_at(0), batch)
    assert_same(loader(robot).dataset.map(transform)[0], batch)
    assert_goals_equal_their_fields(loader(Mixture({"a": robot}, transforms={"a": [transform]})).batch_at(0))
    assert_goals_equal_their_fields(loader(Mixture({"a": robot, "b": robot}), transform).batch_at(0))


@pytest.mark.parametrize(
    "transforms",
    [
        [Normalize(["state", "goal/state"], STATS)],
        [SCALE, Normalize("goal/state", STATS)],
        [Normalize("goal/state", STATS), SCALE],
    ],
)
def test_a_goal_that_is_named_is_scaled_once(robot, transforms):
    assert_same(loader(robot, *transforms).batch_at(0), loader(robot, SCALE).batch_at(0))


def test_a_goal_with_a_crop_of_its_own_still_follows_the_rest(robot):
    batch = loader(robot, RandomCrop("video", 5), CenterCrop("goal/video", 8), Normalize("video")).batch_at(0)
    assert_same(batch["goal/video"], loader(robot).batch_at(0)["goal/video"][:, 2:10, 2:10] / np.float32(255))
    assert_same(batch["other/video"], batch["video"][:, 0])


def test_a_goal_follows_under_new_names_and_may_be_dropped(robot):
    expected = loader(robot, SCALE).batch_at(0)["goal/state"]
    renamed = [Rename({"state": "x", "goal/state": "target"}), Normalize("x", STATS)]
    assert_same(loader(robot, *renamed).batch_at(0)["target"], expected)
    assert_same(loader(robot).dataset.map(renamed[0]).map(renamed[1])[0]["target"], expected)
    kept = loader(robot, lambda x: {name: x[name] for name in NAMES}, SCALE, RandomFlip("video")).batch_at(0)
    assert_same(kept["state"][:, 0], expected)


def test_in_a_dict_inside_jit_and_back(robot):
    raw = Loader(robot, 1, 8, fields="state", goals={"goal": Goal("state", current=1)}).batch_at(0)
    scaled = jax.jit(SCALE)(raw)
    np.testing.assert_allclose(scaled["goal/state"], (raw["goal/state"] - STATS["mean"]) / STATS["std"], atol=1e-5)
    np.testing.assert_allclose(SCALE.inverse(scaled)["goal/state"], raw["goal/state"], rtol=1e-6)


def test_statistics_see_the_goal_as_the_batch_has_it(robot):
    stats = loader(robot, RandomCrop("video", 5), SCALE, Normalize("goal/state", STATS)).stats(
        ["state", "goal/state", "other/state"], samples=50
    )
    assert_same([stats["goal/state"].mean, stats["other/state"].mean], [stats["state"].mean] * 2)


def test_what_would_part_a_goal_from_its_field_is_refused(robot):
    with pytest.raises(pipeline.UsageError, match="twice"):
        loader(Mixture({"a": robot}, transforms={"a": [SCALE]}), Normalize("goal/state", STATS))
    with pytest.raises(pipeline.UsageError, match="twice"):
        loader(robot, SCALE).dataset.map(Normalize("goal/state", STATS))[0]
    with pytest.raises(pipeline.UsageError, match="may pick 'wrist'"):
        loader(robot, PickOne(["video", "wrist"]), goals={"goal": Goal("video")})


def test_the_distance_is_zero_exactly_where_the_goal_is_the_current_step(robot):
    batch = Loader(robot, 1, 64, fields="state", goals={"goal": Goal("state", anywhere=1)}).batch_at(0)
    is_current = (batch["goal/state"] == batch["state"][:, 0]).all(axis=1)
    assert is_current.any()
    assert_same(batch["_distance/goal"], np.where(is_current, 0, -1))


def on_goal(field, function):
    return lambda sample: {**sample, f"goal/{field}": function(sample[f"goal/{field}"])}


BY_HAND = on_goal("state", lambda x: (x - STATS["mean"]) / STATS["std"])


@pytest.mark.parametrize(
    ("own", "common"),
    [
        ([], [SCALE, BY_HAND]),
        ([], [BY_HAND, SCALE, pipeline.TimeMajor()]),
        ([SCALE], [on_goal("state", SCALE)]),
        ([], [RandomCrop("video", 5), Normalize("video", range=(-1, 1)), on_goal("video", lambda x: x / 127.5 - 1)]),
    ],
)
def test_a_goal_that_a_function_scales_too_is_refused(robot, own, common):
    cast = pipeline.Cast("state", "float32")
    mixture = Mixture({"a": robot, "b": robot}, transforms={"a": [cast], "b": [*own, cast]})
    with pytest.raises(pipeline.UsageError, match="is scaled twice"):
        loader(mixture if own else robot, *common)


@pytest.mark.parametrize("function", [np.zeros_like, np.negative, np.copy, lambda x: x[:2]])
def test_a_function_may_change_a_scaled_goal_in_other_ways(robot, function):
    batch = loader(robot, SCALE, Normalize("video"), on_goal("state", function)).batch_at(0)
    assert_same(batch["goal/state"], np.stack([function(state) for state in batch["state"][:, 0]]))
