"""Sources that list their joints in another order never share a column."""

import numpy as np
import pytest

import pipeline
from pipeline import Loader, Mixture, UsageError, concat
from tests.helpers import write

PLACES = {"shoulder": 10, "elbow": 20, "wrist": 30, "gripper": 40}
USUAL, OTHER = ["shoulder", "elbow", "gripper"], ["elbow", "gripper", "shoulder"]


def robot(path, joints, names=None, field="action", **settings):
    """Each joint has a value of its own."""
    steps = {field: np.tile(np.float32([PLACES[joint] for joint in joints]), (4, 1)), "reward": np.zeros(4)}
    return write(path, [steps], attributes={"names": {field: joints if names is None else names}}, **settings)


def lined_up(sample):
    return {**sample, "action": sample["action"][..., [2, 0, 1]]}


def halved(sample):
    return {**sample, "action": sample["action"] / 2}


def from_the_first_step(sample):
    return {**sample, "action": sample["action"] - sample["action"][0]}


@pytest.fixture
def pair(tmp_path):
    return {"a": robot(tmp_path / "a", USUAL), "b": robot(tmp_path / "b", OTHER)}


@pytest.mark.parametrize(
    "names",
    [OTHER, {"motors": OTHER}, [OTHER], {"gripper": 1, "shoulder": 2, "elbow": 0}, [name.title() for name in OTHER]],
)
def test_another_order_is_refused_however_it_is_listed(tmp_path, names):
    usual, other = robot(tmp_path / "a", USUAL), robot(tmp_path / "b", OTHER, names)
    unnamed = robot(tmp_path / "c", USUAL, [])
    for combine in (
        lambda: concat([unnamed, usual, other]),
        lambda: concat([concat([unnamed, usual]), other]),
        lambda: concat([usual.join(usual.with_attributes({"names": {"reward": ["r"]}})), other]),
        lambda: Loader(Mixture({"a": unnamed, "b": usual, "c": other}), 2, 4),
        lambda: robot(tmp_path / "a", OTHER, names, append=True),
    ):
        with pytest.raises(UsageError, match=r"'action' are in another order in .*\(shoulder, elbow, gripper\)"):
            combine()
    assert len(pipeline.EpisodeSource(tmp_path / "a")) == 1


@pytest.mark.parametrize("also", [[], [halved], [pipeline.Cast("action", "float16")]])
def test_a_function_that_lines_them_up_is_the_way_through(pair, also):
    batch = Loader(Mixture(pair, transforms={"a": also, "b": [*also, lined_up]}), 2, 8).batch_at(0)
    assert set(batch["_source"].tolist()) == {0, 1}
    assert (batch["action"] / batch["action"][..., :1] == [1, 2, 4]).all()


@pytest.mark.parametrize(
    "transforms",
    [
        [lambda sample: sample],
        [halved],
        [from_the_first_step],
        [lined_up, lined_up],
        [pipeline.Cast("action", "float32")],
    ],
)
def test_no_other_transform_is(pair, transforms):
    with pytest.raises(UsageError, match="another order"):
        Loader(Mixture(pair, transforms={"b": transforms}), 2, 8)


def test_names_follow_a_rename_and_count_for_goals(pair, tmp_path):
    sources = pair | {"b": robot(tmp_path / "c", OTHER, field="joints")}
    with pytest.raises(UsageError, match="'action' are in another order"):
        Loader(Mixture(sources, rename={"b": {"joints": "action"}}), 2, 8)
    with pytest.raises(UsageError, match="'goal/action' are in another order"):
        Loader(Mixture(pair), 2, 8, fields="reward", goals={"goal": pipeline.Goal("action")})


def test_wrong_names_can_be_corrected(pair, tmp_path):
    misnamed = robot(tmp_path / "c", USUAL, OTHER)
    corrected = misnamed.with_attributes({"names": {"action": USUAL}})
    assert concat([pair["a"], corrected]).attributes == {"names": {"action": USUAL}}
    assert misnamed.attributes == {"names": {"action": OTHER}} and corrected.fingerprint == misnamed.fingerprint


def test_unread_fields_other_robots_and_the_axes_of_images_are_not_refused(pair, tmp_path):
    assert Loader(Mixture(pair), 2, 8, fields="reward").batch_at(0)["reward"].shape == (8, 2)
    larger = Mixture(
        pair | {"b": robot(tmp_path / "c", list(PLACES))}, transforms={"a": [pipeline.PadVector("action", 4)]}
    )
    assert Loader(larger, 2, 8).batch_at(0)["action"].shape == (8, 2, 4)
    axes = ["height", "width", "channels"]
    image = write(tmp_path / "d", [{"x": np.zeros((1, 3, 3, 3), np.uint8)}], attributes={"names": {"x": axes}})
    assert len(concat([image, image.with_attributes({"names": {"x": axes[::-1]}})])) == 2
