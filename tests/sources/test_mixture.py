import json

import grain
import numpy as np
import psutil
import pytest

import pipeline
from pipeline import Loader, Mixture, Normalize, PadVector, Resize, Window
from tests.helpers import assert_same, coded, join, take, write


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """Other names, a larger image, a longer action and a wrist camera."""
    episodes = []
    for number, length in enumerate([6, 11, 3, 20]):
        steps = coded(100 + number, length, (12, 12))
        action = np.random.default_rng(number).normal(50, 9, (length, 3)).astype(np.float32)
        episodes.append(
            (
                {"rgb": steps["video"], "wrist": steps["video"][:, :4, :4], "code": steps["code"], "action": action},
                {"level": number},
            )
        )
    return write(tmp_path_factory.mktemp("arm"), episodes, codecs={"rgb": "png"})


class Jitter(grain.transforms.RandomMap):
    def random_map(self, sample, rng):
        return {**sample, "action": sample["action"] + rng.random(dtype=np.float32)}


def mixture(source, arm, **changes):
    settings = {
        "sources": {"toy": source.select(source.column("level") % 3 > 0), "arm": arm},
        "weights": {"toy": 0.7, "arm": 0.3},
        "rename": {"arm": {"rgb": "video"}},
        "transforms": {
            "arm": [Resize("video", (8, 6)), Normalize("action", arm.stats("action"))],
            "toy": [PadVector("action", 3), Jitter()],
        },
        "absent": {"toy": ["wrist"]},
    }
    return Mixture(**{**settings, **changes})


def loader(mixed, **settings):
    window = Window(2, offsets={"video": [-1, 0], "action": range(4)}, pad="edge", starts="all")
    transforms = [pipeline.RandomCrop("video", 5), pipeline.PixelNoise("video", 0.1), Jitter()]
    return Loader(mixed, window, 12, sampling="window", transforms=transforms, provenance=True, **settings)


def test_four_hosts_resumed_on_three_then_six_equal_one(source, arm):
    mixed, state, found = mixture(source, arm), None, []
    for count in (4, 3, 6):
        hosts = [iter(loader(mixed, shard_index=h, shard_count=count)) for h in range(count)]
        for host in hosts if state else ():
            host.set_state(json.loads(state))
        found += [join([next(host) for host in hosts]) for _ in range(5)]
        (state,) = {json.dumps(host.get_state()) for host in hosts}
    assert_same(found, take(loader(mixed), 15))
    assert_same(found[9], loader(mixed).batch_at(9))


def test_each_source_has_its_own_transforms_epochs_and_gaps(source, arm):
    mixed = mixture(source, arm)
    found = join(take(Loader(mixed, Window(2, pad="zero", starts="all"), 50, sampling="window", provenance=True), 8))
    from_arm = found["_source"] == mixed.names.index("arm")
    assert from_arm.sum() == 120
    assert (found["code"][:, 0] > 100_000).tolist() == from_arm.tolist()
    assert np.array_equal(found["_mask/wrist"], found["_mask"] & from_arm[:, None])
    assert not found["wrist"][~from_arm].any()
    assert (found["wrist"][from_arm, 0, 0, 0, 0] > 100).all()
    assert abs(found["action"][from_arm, 0].mean()) < 1e-5
    assert np.array_equal(found["_length"][from_arm], arm.lengths[found["_episode"][from_arm]])
    epochs = found["code"][from_arm, 0].reshape(3, 40)
    assert all(len(set(epoch)) == 40 for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_neither_dict_order_nor_weight_scale_matters(source, arm):
    first = mixture(source, arm)
    second = mixture(
        source, arm, sources={part.name: part.source for part in first.components}, weights={"arm": 3, "toy": 7}
    )
    assert_same(take(loader(first), 3), take(loader(second), 3))
    other = iter(loader(mixture(source, arm, weights={"arm": 1, "toy": 1})))
    with pytest.raises(pipeline.UsageError, match="weights"):
        other.set_state(iter(loader(first)).get_state())


def test_twenty_five_sources_with_a_tiny_weight(long_enough):
    weights = {f"s{i:02}": 0.0007 if i == 11 else (i + 1) / 313 for i in range(25)}
    mixed = Mixture(dict.fromkeys(weights, long_enough), weights)
    plan = Loader(mixed, 4, 20_000).plan(0)
    counts = np.cumsum(plan.source[:, None] == np.arange(25), axis=0)
    assert np.abs(counts - np.arange(1, 20_001)[:, None] * list(mixed.weights.values())).max() <= 5
    assert plan.episode[plan.source == 0][:10].tolist() != plan.episode[plan.source == 1][:10].tolist()


def test_a_source_may_build_a_field_from_others_and_lack_text(tmp_path, source):
    parts = write(tmp_path, [{"x": np.ones(5, np.float32), "y": np.zeros(5, np.float32)}])
    mixed = Mixture(
        {"parts": parts, "toy": source.select([4])},
        fields={"parts": ["x", "y"]},
        transforms={"parts": [lambda sample: {"action": np.stack([sample["x"], sample["y"]], axis=1)}]},
        absent={"parts": ["title"]},
    )
    batch = Loader(mixed, 3, 2, fields=["action", "title"]).batch_at(0)
    rows = batch["_source"].argsort()
    assert batch["action"][rows[0]].tolist() == [[1, 0]] * 3
    assert batch["title"][rows].tolist() == ["", "film 2"]
    assert batch["_mask/title"][rows].tolist() == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transforms": {"toy": [PadVector("action", 3)]}}, r"disagree on 'video'.*12, 12, 3.*8, 6, 3"),
        ({"absent": {}}, "'toy' lacks 'wrist'"),
        ({"absent": {"toy": ["wirst"]}}, "Did you mean 'wrist'"),
        ({"weights": {"toy": 1, "arm": -1}}, "'arm' must be positive"),
        ({"weights": {"toy": 1, "arm": float("nan")}}, "finite"),
        ({"weights": {"toy": 1}}, "lacks 'arm'"),
        ({"weights": {"toy": 1, "arms": 1}}, "Did you mean 'arm'"),
        ({"rename": {"arm": {"rgb": "wrist"}}}, "two fields"),
        ({"transforms": {"arm": [Resize("rgb", 4)]}}, "Source 'arm'.*'rgb'"),
    ],
)
def test_mixtures_that_cannot_work_are_refused_up_front(source, arm, changes, message):
    with pytest.raises(pipeline.UsageError, match=message):
        loader(mixture(source, arm, **changes))


def test_mixtures_are_endless(source, arm):
    with pytest.raises(pipeline.UsageError, match="endless"):
        loader(mixture(source, arm), num_epochs=1)


def test_a_field_made_by_a_transform_cannot_skip_its_offsets(long_enough):
    sources = {"a": long_enough, "b": long_enough}
    mixed = Mixture(sources, rename={"a": {"code": "x"}}, transforms={"a": [pipeline.Rename({"x": "code"})]})
    with pytest.raises(pipeline.UsageError, match="'a' makes 'code'.*offsets"):
        Loader(mixed, Window(2, offsets={"code": [2, 3]}), 2)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (({"x": np.ones(4), "n": np.ones(4)}, {}), ({"n": np.ones(4)}, {"x": np.ones(4)}), "per step.*per episode"),
        ({"x": ["a"] * 4}, {"x": [b"a"] * 4}, "str.*bytes"),
    ],
)
def test_fields_that_only_look_alike_are_refused(tmp_path, first, second, message):
    mixed = Mixture({"a": write(tmp_path / "a", [first]), "b": write(tmp_path / "b", [second])})
    with pytest.raises(pipeline.UsageError, match=message):
        Loader(mixed, 4, 2, fields=list(mixed.components[0].schema))


@pytest.mark.parametrize("window", [2, Window(2, offsets={"wrist_2": 0})])
def test_a_camera_that_no_source_has_is_not_taken_for_a_misspelling(arm, window):
    with pytest.raises(pipeline.UsageError, match="No source gives 'wrist_2', so its shape is unknown.*add zeros"):
        Loader(Mixture({"arm": arm}, absent={"arm": ["wrist_2"]}), window, 2, fields=["wrist", "wrist_2"])


def test_an_absent_alternative_is_never_picked(tmp_path):
    both = write(tmp_path, [{"first": np.ones(3), "second": np.full(3, 2.0)}])
    mixed = Mixture({"a": both, "b": both}, absent={"b": ["first"]})
    batch = Loader(mixed, 3, 60, transforms=[pipeline.PickOne(["first", "second"])]).batch_at(0)
    assert [set(batch["first"][batch["_source"] == source].flat) for source in (0, 1)] == [{1, 2}, {2}]
    assert batch["_mask/first"].all()


def test_like_sources_share_one_read_and_errors_name_their_own_episodes(tmp_path):
    sources = {name: write(tmp_path / name, [coded(0, 4), coded(number, 4)]) for number, name in enumerate("abc", 1)}
    loader = pipeline.Loader(pipeline.Mixture(sources), 4, 12, provenance=True)
    batch = loader.batch_at(0)
    assert len(loader.chain.prepare(0).reads) == 1
    assert_same(batch["code"][:, 0], 1000 * (1 + batch["_episode"] * (1 + batch["_source"])))
    (shard,) = (tmp_path / "c").glob("*.array_record")
    shard.write_bytes(shard.read_bytes().replace(coded(3, 4)["video"][0].tobytes(), bytes(144)))
    with pytest.raises(pipeline.DataError, match=f"c/{shard.name}, episode 1: "):
        loader.batch_at(0)
    with pytest.raises(pipeline.DataError, match="array_record, episode 1: "):
        pipeline.concat(sources.values())[5]


def test_closing_the_sources_closes_what_their_mixture_has_opened(tmp_path):
    def open_shards():
        return [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]

    sources = {name: write(tmp_path / name, [coded(0, 4)]) for name in "ab"}
    loader = pipeline.Loader(pipeline.Mixture(sources), 4, 8)
    loader.batch_at(0)
    assert len(open_shards()) == 2
    for source in sources.values():
        source.close()
    assert not open_shards()
