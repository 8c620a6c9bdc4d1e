import inspect
import json
import pickle

import jax
import numpy as np
import pytest

import pipeline as p
from pipeline import DataError, Loader, Preprocessing, UsageError, Window
from tests.helpers import assert_same, write

FIELDS = ["image", "planar", "grey", "depth", "objects", "state", "action", "text", "other_text", "captions", "views"]
IMAGES = ["image", "grey", "depth", "objects"]
STATS = {"mean": np.float32([0.1, 0.2, 0.3]), "std": [0.7, 1.3, 0.0], "q01": [-1, 0, 0.1], "q99": [2, 3, 0.9]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    rng = np.random.default_rng(0)

    def episode(n):
        steps = {
            "image": rng.integers(0, 256, (n, 20, 28, 3), np.uint8),
            "planar": rng.integers(0, 256, (n, 3, 20, 28), np.uint8),
            "grey": rng.integers(0, 256, (n, 20, 28), np.uint8),
            "objects": rng.integers(0, 9, (n, 20, 28, 3), np.uint8),  # only its Field says that these are labels
            "depth": rng.random((n, 20, 28), np.float32),
            "state": rng.normal(3, 2, (n, 3)).astype(np.float32),
            "action": rng.normal(-5, 9, (n, 3)).astype(np.float32),
            "views": rng.random((n, 2, 4)),
            "text": [""] * n,
            "other_text": [f"step {step}" for step in range(n)],
        }
        return steps, {"captions": ["", "pick", "grasp"]}

    fields = {"objects": p.Field("uint8", (20, 28, 3), kind="labels")}
    return write(tmp_path_factory.mktemp("robot") / "data", map(episode, [9, 7]), fields=fields)


def same(*transforms):
    return transforms, transforms


# What to train with, and what a loader needs to give the same values as the robot.
CASES = [
    same(p.Cast(["state", "views"], "bfloat16")),
    same(p.CenterCrop(IMAGES, (9, 12))),
    same(p.ChannelsFirst("image")),
    same(p.ChannelsLast("planar"), p.Resize("planar", 8), p.ChannelsLast("image", already=True)),
    same(p.Resize(IMAGES, (8, 12)), p.Normalize(["image", "grey"], range=(-1, 1), dtype="float16")),
    same(p.Resize(IMAGES, 12, "bicubic", fit="pad"), p.Normalize("image", mean=[0.4, 0.5, 0.6], std=0.2)),
    same(p.Rename({"depth": "range", "objects": "things"}), p.Resize(["range", "things"], 12, fit="crop")),
    same(p.Normalize(["state", "action"], STATS, clip=1.5), p.PadVector(["state", "action"], 8, mask=True)),
    same(p.Normalize("state", STATS, "percentile", range=(0, 2), clip=True, skip=[-1])),
    same(p.Normalize("state", {"mean": [1, 2, np.nan], "std": [3, 4, np.nan]}, skip=[2])),
    same(p.PadVector("state", 5), p.Normalize("state", {"mean": np.ones(5), "std": np.ones(5)})),
    same(p.RandomFlip(IMAGES, 1, vertical=True)),
    ([p.RandomFlip("image"), p.RandomShift("image", 2), p.Cutout("image", 3), p.PixelNoise("image", 0.1)], []),
    ([p.ColorJitter("image", 0.3, hue=0.1), p.TimeMajor()], []),
    ([p.RandomCrop(IMAGES, 11)], [p.CenterCrop(IMAGES, 11)]),
    ([p.RandomResizedCrop(IMAGES, (10, 14), (0.1, 0.4), (0.5, 2))], [p.CenterCrop(IMAGES, (10, 14))]),
    ([p.RandomResizedCrop(IMAGES, 9, (1, 1), (1, 1))], [p.Resize(IMAGES, 9)]),
    ([p.Dequantize("image", 4, range=(0, 1))], [p.Dequantize("image", 4, noise=False, range=(0, 1))]),
    *(
        ([p.PickOne(fields)], [p.PickOne(fields, first=True)])
        for fields in (["text", "other_text"], "captions", "views")
    ),
    (
        [p.Resize("image", 8), p.CacheFrames("frames"), p.Normalize("image")],
        [p.Resize("image", 8), p.Normalize("image")],
    ),
]
WINDOWS = [
    Window(1, offsets={name: 0 for name in FIELDS if name != "captions"}),
    Window(6, offsets={"action": range(8)}, pad={"action": "zero", "*": "edge"}, starts="all"),
]


def sample(batch, row):
    return {key: value[row] for key, value in batch.items()}


def saved(transforms, folder):
    Preprocessing(transforms).save(folder / "checkpoint" / "preprocessing.json")
    return Preprocessing.load(folder / "checkpoint" / "preprocessing.json")


def test_every_built_in_transform_has_a_case():
    classes = [getattr(p, name) for name in p.__all__]
    built_in = {cls for cls in classes if inspect.isclass(cls) and issubclass(cls, p.BatchTransform)}
    assert {type(each) for trained, _ in CASES for each in trained} == built_in - {p.BatchTransform, p.PerSample}


@pytest.mark.parametrize(("trained", "evaluated"), CASES, ids=lambda own: "-".join(type(t).__name__ for t in own))
def test_an_observation_gets_the_values_of_its_training_sample(source, tmp_path, trained, evaluated):
    trained = [p.CacheFrames(tmp_path) if isinstance(each, p.CacheFrames) else each for each in trained]
    for window in WINDOWS:
        Loader(source, window, 3, fields=FIELDS, transforms=trained)
        preprocessing = saved(trained, tmp_path)
        raw, expected = (
            Loader(source, window, 3, fields=FIELDS, transforms=own).batch_at(0) for own in ([], evaluated)
        )
        for row in range(3):
            observation = sample(raw, row)
            before = pickle.dumps(observation)
            assert_same(preprocessing(observation), sample(expected, row))
            assert pickle.dumps(observation) == before


@pytest.mark.parametrize("window", WINDOWS)
def test_transforms_that_no_loader_has_had_go_by_names_and_shapes(source, window):
    def transforms():
        return [p.Rename({"depth": "range"}), p.Resize(["image", "range"], 8), p.Normalize("image")]

    settings = {"fields": ["image", "depth"], "goals": {"goal": p.Goal("image", last=1)}}
    raw, expected = (Loader(source, window, 1, transforms=own, **settings).batch_at(0) for own in ([], transforms()))
    assert_same(Preprocessing(transforms())(sample(raw, 0)), sample(expected, 0))


def test_a_goal_follows_its_field_and_a_field_with_such_a_name_does_not(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 4, 12, 12, 3), np.uint8)
    source = write(tmp_path / "data", [{"image": frames[0], "goal/image": frames[1]}])
    transforms, goals = [p.Resize("image", 5), p.Normalize("image")], {"target": p.Goal("image", last=1)}
    raw, expected = (sample(Loader(source, 2, 1, goals=goals, transforms=t).batch_at(0), 0) for t in ([], transforms))
    del raw["_distance/target"], expected["_distance/target"]
    preprocessing = saved(transforms, tmp_path)
    assert_same(preprocessing(raw), expected)
    assert preprocessing.inverse(expected)["target/image"].dtype == np.uint8


def test_an_observation_may_lack_fields_be_nested_and_hold_other_things():
    transforms = [
        p.PickOne(["prompt", "prompt_2"]),
        p.PickOne("caption"),
        p.Normalize(["arm/state", "action"], {"mean": 1.0, "std": 2.0}),
        p.Rename({"action": "actions"}),
    ]
    observation = {"arm": {"state": [3, 5]}, "prompt_2": "wave", "caption": "a robot", "time": 7}
    expected = {"arm": {"state": np.float32([1, 2])}, "prompt": "wave", "caption": "a robot", "time": 7}
    assert_same(Preprocessing(transforms)(observation), expected)


def test_a_result_that_is_kept_never_changes():
    preprocessing = pickle.loads(pickle.dumps(Preprocessing([p.Normalize("image", range=(0, 255))])))
    kept = [preprocessing({"image": np.full((224, 224, 3), level, np.uint8)})["image"][0] for level in range(80)]
    assert [set(np.unique(line)) for line in kept] == [{level} for level in range(80)]


def test_frames_of_varying_size_go_through(tmp_path):
    episodes = [{"image": np.full((3, side, 9, 3), side, np.uint8)} for side in (6, 12)]
    source = write(tmp_path / "data", episodes, fields={"image": p.Field("uint8", (None, None, 3))})
    transforms = [p.Resize("image", 8, fit="pad")]
    raw, expected = (Loader(source, 2, 2, fields="image", transforms=own).batch_at(0) for own in ([], transforms))
    assert_same(saved(transforms, tmp_path)(sample(raw, 1)), sample(expected, 1))


@pytest.mark.parametrize("pads_first", [False, True])
def test_the_inverse_gives_the_stored_actions(source, tmp_path, pads_first):
    pad, rename = p.PadVector(["action", "state"], 8, mask=True), p.Rename({"action": "actions"})
    stats = Loader(source, 2, 4, fields=["action", "state"], transforms=[pad] * pads_first).stats("action", samples=20)
    steps = [p.Normalize("action", stats, "percentile"), pad][:: -1 if pads_first else 1]
    transforms = [p.Resize("image", 8), *steps, rename]
    raw, batch = (Loader(source, 4, 2, transforms=own, fields=FIELDS).batch_at(0) for own in ([], transforms))
    preprocessing = saved(transforms, tmp_path)
    for inverse in (preprocessing.inverse, jax.jit(preprocessing.inverse)):
        for rows in (slice(None), 0):
            found = inverse({"actions": batch["actions"][rows]})
            assert list(found) == ["action"] and found["action"].dtype == np.float32
            np.testing.assert_allclose(found["action"], raw["action"][rows], atol=1e-5)
    assert_same(preprocessing.inverse({"state": batch["state"]}), {"state": raw["state"]})


def test_the_statistics_say_how_long_an_action_is_and_are_those_of_the_start():
    stats = {"mean": np.array([1.0, 2.0]), "std": np.array([2.0, 4.0])}
    transforms = [p.Normalize("action", stats), p.PadVector("action", 4)]
    stats["mean"] += 100
    assert_same(Preprocessing(transforms).inverse({"action": np.ones(4)}), {"action": np.float32([3, 6])})


def test_a_misnamed_key_does_not_pass_unscaled():
    preprocessing = Preprocessing([p.Normalize(["state", "action"], STATS), p.Resize("wrist_image", 8)])
    vector = np.ones(3)
    for call, values, message in [
        (preprocessing.inverse, {"state": vector, "actions": vector}, "'actions' of the outputs. Name it 'action'"),
        (preprocessing.inverse, {"move": vector}, "any key of the outputs"),
        (preprocessing.inverse, vector, "must be a dict"),
        (preprocessing, {"state": vector, "wrist.image": np.ones((9, 9, 3))}, "Name it 'wrist_image'"),
        (preprocessing, {"qpos": vector}, "any key of the observation: 'qpos'.*'state'"),
        (preprocessing, {"state": np.ones(4)}, "statistics of 'state' have the shape"),
        (preprocessing, {"state": [[1, 2, 3], [1]]}, "'state' is no array of one shape"),
        (preprocessing, {"wrist_image": np.ones((3, 9, 9), np.uint8)}, "channels first"),
        (Preprocessing([p.PickOne("views")]), {"views": np.ones((2, 4))}, "steps or PickOne's alternatives"),
    ]:
        with pytest.raises(UsageError, match=message):
            call(values)


@pytest.mark.parametrize("steps", [(), (2,)])
def test_a_crop_or_padding_does_not_hide_another_shape_than_trainings(source, tmp_path, steps):
    transforms = [p.Rename({"image": "top"}), p.RandomCrop(["top", "grey"], 16), p.PadVector("state", 8)]
    Loader(source, 2, 2, goals={"goal": p.Goal("grey", last=1)}, transforms=transforms)
    preprocessing, large = saved(transforms, tmp_path), np.zeros((*steps, 40, 56, 3), np.uint8)
    for key, value in {"image": large, "goal/grey": large[..., 0], "state": np.ones((*steps, 2), np.float32)}.items():
        with pytest.raises(UsageError, match=f"'{key}' has the shape .* in training.*put a Resize"):
            preprocessing({key: value})
    resizing = saved([p.Resize("image", (20, 28)), *transforms], tmp_path)
    assert resizing({"image": large})["top"].shape == (*steps, 16, 16, 3)


def test_what_cannot_be_saved_is_refused_by_name():
    def to_deltas(sample):
        return sample

    class Resize(p.Resize):
        pass

    for transform, message in [
        (to_deltas, "your to_deltas"),
        (p.PerSample(to_deltas), "your to_deltas"),
        (Resize("image", 8), "your Resize"),
        (p.RandomResizedCrop("image", 8, reduce_jpeg=True), "reduce_jpeg=True"),
    ]:
        with pytest.raises(UsageError, match=message):
            Preprocessing([p.Normalize("image"), transform])


CROP = {"transform": "RandomCrop", "fields": ["image"], "size": [2, 2]}
SCALE = {
    **{"transform": "Normalize", "fields": ["action"], "method": None, "range": None, "mean": None, "std": None},
    **{
        "stats": {"action": {"mean": [1.0], "std": [2.0], "dtype": None}},
        "clip": False,
        "skip": [],
        "dtype": "float32",
    },
}
FILE = {"version": 1, "transforms": [CROP, SCALE], "inputs": {}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_this_file(tmp_path, encoding):
    Preprocessing([p.RandomCrop("image", 2), p.Normalize("action", {"mean": [1], "std": [2]})]).save(tmp_path / "ours")
    assert json.loads((tmp_path / "ours").read_text()) == FILE
    floats = json.loads(json.dumps(FILE), parse_int=float)
    (tmp_path / "edited").write_text(json.dumps(floats, indent=4, sort_keys=True), encoding, newline="\r\n")
    assert Preprocessing.load(tmp_path / "edited").inverse({"action": [3]})["action"] == [7]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "Upgrade episode-pipeline"),
        ({"version": None}, "version must be an integer"),
        ({"transforms": {}}, "must be a list"),
        ({"transforms": [{"transform": "os.getcwd"}]}, "Unknown transform 'os.getcwd'"),
        ({"transforms": [{"transform": "PerSample"}]}, "Unknown transform"),
        ({"transforms": [CROP | {"sise": 3}]}, "Did you mean 'size'"),
        ({"transforms": [CROP | {"size": "2"}]}, "must be an integer"),
        ({"transforms": [{k: v for k, v in SCALE.items() if k != "clip"}]}, "'clip' is missing"),
        ({"transforms": [SCALE | {"stats": {"action": {"mean": [None], "std": [1]}}}]}, "not finite"),
        ({"inputs": {"image": {"shape": [2], "kind": "label", "goal_of": None}}}, "Did you mean 'labels'"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, changes, message):
    (tmp_path / "file.json").write_text(json.dumps(FILE | changes))
    with pytest.raises(DataError, match=f"file.json.*{message}"):
        Preprocessing.load(tmp_path / "file.json")


def test_another_file_or_none_is_refused(source, tmp_path):
    source.stats(["action"]).save(tmp_path / "stats.json")
    with pytest.raises(DataError, match="no preprocessing file"):
        Preprocessing.load(tmp_path / "stats.json")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        Preprocessing.load(tmp_path / "absent.json")
