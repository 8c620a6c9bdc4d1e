"""`loader.stats`, and the normalization of padded vectors."""

import jax
import numpy as np
import pytest

import pipeline
from pipeline import Goal, Loader, Mixture, Normalize, PadVector, Window
from pipeline.store.read.read import Read
from tests.helpers import assert_same, write

LENGTHS = [3, 11, 6, 20]
RNG = np.random.default_rng(0)
EPISODES = [
    {
        "video": RNG.integers(0, 256, (length, 8, 8, 3), np.uint8),
        "wrist": RNG.integers(0, 256, (length, 8, 8, 3), np.uint8),
        "state": RNG.normal(5, 2, (length, 3)),
        "action": RNG.normal(9, 3, (length, 3)),
    }
    for length in LENGTHS
]
CHUNKS = Window(1, offsets={"action": range(5), "video": [-1, 0]}, pad="edge", starts="all")
DELTAS = np.concatenate(
    [own["action"][t : t + 5] - own["state"][t] for own in EPISODES for t in range(len(own["state"]))]
)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return write(tmp_path_factory.mktemp("robot"), EPISODES, codecs={"video": "png"})


@pytest.fixture
def read(monkeypatch):
    """The fields that any store is asked for."""
    names, plan = set(), Read.of
    monkeypatch.setattr(Read, "of", lambda datasets, request: names.update(request.steps) or plan(datasets, request))
    return names


def assert_describes(stats, values):
    assert (stats.count == len(values)).all()
    expected = values.mean(0), values.std(0), values.min(0), values.max(0), *np.percentile(values, [1, 99], axis=0)
    np.testing.assert_allclose([stats.mean, stats.std, stats.min, stats.max, stats.p01, stats.p99], expected)


def delta(sample):
    return sample["action"] - sample["state"][0]


class BatchDeltas(pipeline.BatchTransform):
    def apply(self, batch):
        batch["action"] = batch["action"] - batch["state"]


@pytest.mark.parametrize(
    ("key", "transforms"),
    [
        ("action", [lambda s: {**s, "action": delta(s)}]),
        ("action", [BatchDeltas("action"), pipeline.TimeMajor()]),
        ("delta", [pipeline.RandomCrop(["video", "wrist"], 4), Normalize("video"), lambda s: {**s, "delta": delta(s)}]),
        ("out/delta", [lambda s: {**s, "out": {"delta": delta(s), "image": s["video"]}}]),
        ("action", [lambda s: {**s, "video": np.flip(s["video"].astype("f") / 255, 1), "action": delta(s)}]),
        (
            "a",
            [
                pipeline.Rename({"video": "v"}),
                pipeline.Resize("v", 4),
                BatchDeltas("state"),
                pipeline.Rename({"action": "a"}),
            ],
        ),
    ],
)
def test_deltas_are_measured_without_padding_or_images(robot, read, key, transforms):
    loader = Loader(robot, CHUNKS, 6, sampling="window", transforms=transforms, shard_index=1, shard_count=2)
    before = loader.batch_at(0)
    read.clear()
    assert_describes(loader.stats(key, samples=sum(LENGTHS))[key], DELTAS)
    assert read == {"state", "action"}
    assert_same(loader.batch_at(0), before)


def swallowing(sample):
    try:
        return float(sample["wrist"].max())
    except Exception:
        return 0


@pytest.mark.parametrize(
    "brightest",
    [
        lambda s: s["wrist"].max(),
        lambda s: np.asarray(s["wrist"]).max(),
        lambda s: max(s["wrist"].flat),
        lambda s: np.add(s["wrist"].max(), 0, out=np.zeros(())),
        swallowing,
        lambda s: s["wrist"].max() if isinstance(s["wrist"], np.ndarray) else 0,
    ],
)
def test_an_image_is_read_if_a_key_depends_on_it(robot, read, brightest):
    transforms = [pipeline.RandomFlip("wrist"), lambda s: {**s, "state": s["state"] * brightest(s)}]
    loader = Loader(robot, 1, 7, sampling="window", num_epochs=1, transforms=transforms)
    read.clear()
    expected = np.concatenate([own["state"] * own["wrist"].max(axis=(1, 2, 3))[:, None] for own in EPISODES])
    assert_describes(loader.stats("state")["state"], expected)
    assert read == {"state", "action", "wrist"}


def test_images_goals_and_streams(robot, read):
    frames, states = (np.concatenate([own[name] for own in EPISODES]) for name in ("video", "state"))
    goals, transforms = {"goal": Goal(["state", "wrist"], current=1)}, [pipeline.ChannelsFirst("video")]
    stats = Loader(robot, 1, 7, sampling="window", goals=goals, transforms=transforms, num_epochs=1)
    read.clear()
    stats = stats.stats(["video", "goal/state"])
    assert "wrist" not in read
    assert_describes(stats["video"], frames.reshape(-1, 3))
    assert_describes(stats["goal/state"], states)
    assert_describes(Loader(robot, 6, 3, sampling="stream", num_epochs=1).stats("state")["state"], states)
    assert (Loader(robot, 3, 4).stats("video", frames=5)["video"].count == 5 * 64).all()


def test_absent_fields_and_padded_dimensions_do_not_count(robot, read):
    def short(sample):
        return {**sample, "action": sample["action"][:, :2]}

    pad = PadVector("action", 4, mask=True)
    mixed = Mixture(
        {"long": robot, "short": robot},
        transforms={"long": [pad, pipeline.Resize("video", 4)], "short": [short, pad, pipeline.Resize("video", 4)]},
        absent={"short": ["state", "wrist"]},
    )
    loader = Loader(mixed, 1, 8, sampling="window")
    read.clear()
    stats = loader.stats(["action", "state"], samples=80)
    assert read == {"state", "action"}
    assert_describes(stats["state"], np.concatenate([own["state"] for own in EPISODES]))
    assert (stats["action"].count.tolist(), stats["action"].nan_count.sum()) == ([80, 80, 40, 0], 0)
    np.testing.assert_allclose(stats["action"].mean, [*robot.stats("action")["action"].mean, 0])
    batch = loader.map(Normalize("action", stats)).map(pipeline.Rename({"action": "a"})).batch_at(0)
    assert_same(batch["_dims/a"].sum(axis=1), 3 - batch["_source"].astype(int))
    assert_same(batch["a"][:, 0] != 0, batch["_dims/a"])


@pytest.mark.parametrize("other", [[], [PadVector("action", 3, mask=True)]], ids=["no mask", "another source's mask"])
@pytest.mark.parametrize(
    "later",
    [[], [pipeline.TimeMajor()], [lambda s: {**s, "action": s["action"] * 1}], [PadVector("action", 5)]],
    ids=["alone", "time major", "computed", "padded again"],
)
def test_the_zeros_of_pad_vector_do_not_count_without_a_mask(robot, other, later):
    short = [lambda s: {**s, "action": s["action"][:, :2] * 1}, PadVector("action", 3)]
    mixed = Mixture({"long": robot, "short": robot}, transforms={"short": short, "long": other})
    loader = Loader(mixed, 1, 8, sampling="window", transforms=later)
    stats = loader.stats("action", samples=80)
    assert stats["action"].count[:3].tolist() == [80, 80, 40]
    np.testing.assert_allclose(stats["action"].std[:3], robot.stats("action")["action"].std)
    batch = loader.map(Normalize("action", stats)).batch_at(0)
    assert_same(batch["action"][..., 2].ravel() == 0, batch["_source"] == 1)
    assert ("_dims/action" in batch) == bool(other)


def test_an_absent_field_does_not_count_once_its_steps_are_gone(robot):
    mixed = Mixture({"a": robot, "b": robot}, absent={"b": ["state"]})
    loader = Loader(mixed, 1, 8, sampling="window", transforms=[lambda s: {**s, "state": s["state"][0]}])
    stats = loader.stats("state", samples=80)
    assert_describes(stats["state"], np.concatenate([own["state"] for own in EPISODES]))
    batch = loader.map(Normalize("state", stats)).batch_at(0)
    assert_same(batch["state"].any(axis=1), batch["_source"] == 0)


def test_values_that_a_transform_puts_into_the_padding_count(robot):
    def filled(s):
        return {**s, "action": np.concatenate([s["action"][:, :3], s["state"][:, :1]], axis=1)}

    stats = Loader(robot, 1, 8, sampling="window", transforms=[PadVector("action", 4), filled]).stats(
        "action", samples=40
    )
    assert_describes(
        stats["action"], np.concatenate([np.hstack([own["action"], own["state"][:, :1]]) for own in EPISODES])
    )


def test_a_key_that_is_made_of_a_padded_vector_is_refused(robot):
    with pytest.raises(pipeline.UsageError, match="Put the PadVector last"):
        Loader(robot, 2, 8, transforms=[PadVector("action", 4), lambda s: {"new": s["action"] * 2}]).stats("new")


def test_marks_of_dimensions_follow_their_vectors(robot):
    twice = [PadVector("action", 4, mask=True), lambda s: {"a": s["action"]}, PadVector("a", 5)]
    batch = Loader(robot, 2, 3, transforms=twice).batch_at(0)
    assert batch.keys() == {"a", "_dims/a"}
    assert batch["_dims/a"].tolist() == [[True] * 3 + [False] * 2] * 3
    mixed = Mixture(
        {"a": robot, "b": robot, "c": robot},
        transforms={"a": [PadVector("action", 3, mask=True)]},
        absent={"c": ["action"]},
    )
    batch = Loader(mixed, 2, 6).batch_at(0)
    assert_same(batch["_dims/action"].all(axis=1), batch["_source"] < 2)


@pytest.mark.parametrize(
    ("key", "transform", "message"),
    [
        ("actoin", lambda s: s, "Did you mean 'action'"),
        ("wrist", lambda s: s, "not being read"),
        ("jerk", lambda s: {**s, "jerk": np.diff(s["action"], axis=0)}, "return '_mask/jerk' too"),
        ("text", lambda s: {**s, "text": "a"}, "real numbers"),
        ([], lambda s: s, "at least one"),
    ],
)
def test_what_cannot_be_measured_is_refused(robot, key, transform, message):
    with pytest.raises(pipeline.UsageError, match=message):
        Loader(robot, CHUNKS, 4, fields=["action", "video"], transforms=[transform]).stats(key, samples=40)


@pytest.mark.parametrize("inverse", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_quantiles_by_openpis_names_invert_padded_vectors(inverse):
    low, high, x = np.array([0, -2.0]), np.array([4, 2.0]), np.array([[1, 0], [4, -3]], np.float32)
    normalize = Normalize("action", {"action": {"q01": low, "q99": high, "min": None}}, "percentile")
    np.testing.assert_allclose(normalize(x), (x - low) / (high - low) * 2 - 1)
    further = np.full((2, 3), 0.25, np.float32)
    np.testing.assert_allclose(inverse(normalize.inverse)(np.hstack([normalize(x), further])), np.hstack([x, further]))
    with pytest.raises(pipeline.UsageError, match="shape"):
        normalize.inverse(x[:, :1])
