import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats as distributions

import pipeline
from pipeline import Batch, Loader, Normalize, Window
from tests.helpers import assert_same, digest, join, write

LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)


def clips(frame=LEVELS, rows=200, first=0, **more):
    """Each row is three steps of one frame."""
    video = np.broadcast_to(frame, (rows, 3, *frame.shape))  # read-only, so no transform can write to it
    values = {"video": video, **more}
    return Batch(values, first + np.arange(rows), 0, dict.fromkeys(values, True))


def test_the_default_is_exactly_float32_over_255():
    assert_same(Normalize("video").map({"video": LEVELS})["video"], LEVELS.astype(np.float32) / 255)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, LEVELS / 255),
        ({"range": (-1, 1)}, LEVELS / 127.5 - 1),
        ({"range": (-0.5, 0.5)}, LEVELS / 255 - 0.5),
        ({"mean": [0.5, 0.4, 0.3], "std": 0.25}, (LEVELS / 255 - [0.5, 0.4, 0.3]) / 0.25),
    ],
)
def test_pixels_go_there_and_back_in_numpy_and_under_jit(settings, expected, dtype):
    normalize = Normalize("video", dtype=dtype, **settings)
    for wrap in (lambda function: function, jax.jit):
        scaled = wrap(normalize)({"video": LEVELS})["video"]
        assert scaled.dtype == jnp.dtype(dtype)
        np.testing.assert_allclose(np.asarray(scaled, np.float64), expected, atol=2 * float(jnp.finfo(dtype).eps))
        back = np.asarray(wrap(normalize.inverse)(scaled))
        assert back.dtype == np.uint8
        assert np.abs(back.astype(int) - LEVELS).max() <= (dtype == "bfloat16")


@pytest.fixture(scope="module")
def actions(tmp_path_factory):
    rng = np.random.default_rng(0)
    values = np.stack([rng.normal(5, 2, 999), np.full(999, 0.1), rng.normal(1e4, 0.01, 999), rng.random(999) < 0.5], 1)
    values = values.astype(np.float32)
    return values, write(tmp_path_factory.mktemp("actions"), [{"action": values}]).stats()


@pytest.mark.parametrize("method", ["mean_std", "min_max", "percentile"])
def test_vectors_go_there_and_back(actions, method):
    values, stats = actions
    x = values[:, [0, 2]].astype(np.float64)
    low, high = np.percentile(x, [0, 100] if method == "min_max" else [1, 99], axis=0)
    expected = (x - x.mean(0)) / x.std(0) if method == "mean_std" else 2 * (x - low) / (high - low) - 1
    normalize = Normalize("action", stats, method, skip=[-1])
    for wrap in (lambda function: function, jax.jit):
        scaled = np.asarray(wrap(normalize)(values))
        np.testing.assert_allclose(scaled[:, [0, 2]], expected, atol=1e-5)
        np.testing.assert_allclose(scaled[:, 1], 0, atol=1e-7)
        assert_same(scaled[:, 3], values[:, 3])
        np.testing.assert_allclose(wrap(normalize.inverse)(scaled), values, rtol=1e-6, atol=1e-6)


def test_clipping_spares_skipped_dimensions(actions):
    far = np.full((1, 4), 1e5, np.float32)
    assert Normalize("action", actions[1], "percentile", clip=True, skip=[3])(far).tolist() == [[1, 1, 1, 1e5]]
    assert Normalize("action", actions[1], clip=5)(-far).tolist() == [[-5] * 4]
    assert Normalize("x", {"mean": [1, 2], "std": [2, 4]})(np.array([3, 10])).tolist() == [1, 2]


def test_skip_holds_for_every_field_however_it_is_given():
    normalize = Normalize(["a", "b"], {"mean": [1, 1], "std": [2, 2]}, skip=(d for d in [1]))
    found = normalize({"a": np.array([5, 5]), "b": np.array([5, 5])})
    assert found["a"].tolist() == found["b"].tolist() == [2, 5]
    with pytest.raises(pipeline.UsageError, match=r"skip.*\[-1\]"):
        Normalize("a", {"mean": [1, 1], "std": [2, 2]}, skip=-1)


@pytest.mark.parametrize("steps", [1, 3, 4])
def test_padded_dimensions_stay_zero_with_time_first(long_enough, steps):
    def narrow(sample):
        return {"action": sample["action"][:, :1]}

    pad, normalize = pipeline.PadVector("action", 2, mask=True), Normalize("action", {"mean": [5, 5], "std": [2, 2]})
    mixed = pipeline.Mixture({"a": long_enough, "b": long_enough}, transforms={"a": [pad], "b": [narrow, pad]})

    def batch(*transforms):
        return Loader(mixed, steps, 4, fields="action", transforms=[lambda x: x, *transforms]).batch_at(0)

    assert_same(batch(pipeline.TimeMajor(), normalize), batch(normalize, pipeline.TimeMajor()))
    if steps != 4:  # a plain dict does not say which axis has the rows
        with pytest.raises(pipeline.UsageError, match="'_dims/action'.*TimeMajor"):
            normalize(batch(pipeline.TimeMajor()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: Normalize("action", s)(np.zeros((4, 3))), r"\(4,\).*\(4, 3\)"),
        (lambda s: Normalize("actoin", s), "Did you mean 'action'"),
        (lambda s: Normalize("action", s, "quantile"), "percentile"),
        (lambda s: Normalize("action", s, skip=[4]), "dimension 4"),
        (lambda s: Normalize("action", s, clip=True), "no range"),
        (lambda s: Normalize("action", method="min_max"), "needs statistics"),
        (lambda s: Normalize("video", mean=120, std=60), r"pixels in \[0, 1\]"),
        (lambda s: Normalize("video", dtype="int32"), "float32"),
        (lambda s: Normalize("x", {"mean": [np.nan], "std": [1]}), "not finite"),
        (lambda s: pipeline.RandomFlip("video").map({"video": LEVELS}), "Loader"),
        (lambda s: pipeline.Cutout("video", 17).map(clips()), "larger than"),
        (lambda s: pipeline.PixelNoise("video", 0.1).map(clips(LEVELS - np.float32(9))), "its `range`"),
    ],
)
def test_bad_settings_are_explained(actions, make, message):
    with pytest.raises(pipeline.UsageError, match=message):
        make(actions[1])


RANDOM = [
    pipeline.RandomCrop("video", (5, 9)),
    pipeline.RandomFlip("video"),
    pipeline.ColorJitter("video", 0.2, 0.5),
    pipeline.Cutout("video", (3, 4), 7),
    pipeline.PixelNoise("video", 0.1),
    pipeline.Dequantize("video", 3),
]


@pytest.mark.parametrize("transform", RANDOM, ids=repr)
def test_draws_follow_the_sample_number(transform):
    whole = transform.map(clips(rows=20))["video"]
    assert_same(transform.map(clips(rows=7, first=13))["video"], whole[13:])
    assert len({row.tobytes() for row in whole}) > 1
    per_pixel = isinstance(transform, pipeline.PixelNoise | pipeline.Dequantize)
    assert np.array_equal(whole[:, 0], whole[:, 2]) != per_pixel


def test_golden_draws():
    found = [digest(transform.map(clips(rows=8))["video"]) for transform in RANDOM]
    assert found == [
        "24ae7108228cb4e3",
        "5db06d67da99d21b",
        "9450e8f9fac41e58",
        "a41f77e0e84336fc",
        "9c4861ace515fe03",
        "14249eb05e22046f",
    ]


def test_crops_reach_every_place_evenly_and_agree_between_fields():
    batch = clips(rows=4000, depth=clips(rows=4000)["video"][..., :1].astype(np.float32))
    cropped = pipeline.RandomCrop(["video", "depth"], (13, 14)).map(batch)
    corners = cropped["video"][:, 0, 0, 0, 0]
    assert set(corners) == {16 * top + left for top in range(4) for left in range(3)}
    assert distributions.chisquare(np.unique(corners, return_counts=True)[1]).pvalue > 1e-3
    assert np.array_equal(cropped["depth"][..., 0], cropped["video"][..., 0])
    assert_same(pipeline.CenterCrop("video", (4, 7)).map({"video": LEVELS})["video"], LEVELS[6:10, 4:11])


def test_flips_and_cutouts():
    for vertical, mirrored in ((False, LEVELS[:, ::-1]), (True, LEVELS[::-1])):
        frames = pipeline.RandomFlip("video", 0.3, vertical=vertical).map(clips())["video"][:, 0]
        flipped = (frames == mirrored).all(axis=(1, 2, 3))
        assert 40 < flipped.sum() < 80
        assert (frames[~flipped] == LEVELS).all()
    cutout, grey = pipeline.Cutout("video", (3, 4)), clips(np.ones_like(LEVELS))
    assert ((cutout.map(grey)["video"][:, 0, ..., 0] == 0).sum(axis=(1, 2)) == 12).all()
    assert (cutout.map(cutout.map(grey))["video"][:, 0, ..., 0] == 0).sum() > 200 * 20  # the second draws anew


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
def test_brightness_and_contrast_stay_within_their_amounts(scale):
    frame = (LEVELS // 4 + 96) * scale
    found = pipeline.ColorJitter("video", 0.1, 0.5).map(clips(frame))["video"] / scale
    shifts, factors = found.mean(axis=(1, 2, 3, 4)) - 127.5, found.std(axis=(1, 2, 3, 4)) / (frame / scale).std()
    np.testing.assert_allclose([shifts.min(), shifts.max()], [-25.5, 25.5], atol=1.5)
    np.testing.assert_allclose([factors.min(), factors.max()], [0.5, 1.5], atol=0.03)


def test_noise_is_truncated_normal_and_clipped():
    noise = pipeline.PixelNoise("video", 0.05, range=(-1, 1))
    found = noise.map(clips(np.zeros((16, 16, 3), np.float32), 20))["video"].ravel()
    assert distributions.kstest(found / 0.1, distributions.truncnorm(-2, 2).cdf).pvalue > 1e-3
    white = pipeline.PixelNoise("video", 0.1).map(clips(np.full_like(LEVELS, 255), 5))["video"]
    assert (white.dtype, white.max()) == (np.uint8, 255)
    assert 204 <= white.min() < 210


def test_dequantization_fills_each_bin_evenly():
    found = (pipeline.Dequantize("video", 5).map(clips(rows=20))["video"] + 0.5) * 32
    assert (np.floor(found) == LEVELS // 8).all()
    assert distributions.kstest(found.ravel() % 1, "uniform").pvalue > 1e-3
    assert_same(
        pipeline.Dequantize("video", 1, noise=False, range=(0, 1)).map(clips(rows=1))["video"][0, 0],
        (LEVELS // 128 / 2).astype(np.float32),
    )


def test_casts_refuse_to_wrap():
    assert_same(
        pipeline.Cast("x", "int32").map({"x": np.array([-5, 2**31 - 1])})["x"], np.array([-5, 2**31 - 1], np.int32)
    )
    for value, dtype in (
        (2**31, "int32"),
        (-1, "uint64"),
        (0.5, "int32"),
        (1e9, "float16"),
        (np.float16("-inf"), "i4"),
    ):
        with pytest.raises(pipeline.DataError, match="'x'"):
            pipeline.Cast("x", dtype).map({"x": np.array([value])})


def test_time_major_moves_steps_and_masks_only(source):
    settings = {"window": Window(4, pad="edge", offsets={"action": range(2)}), "global_batch_size": 4}
    plain, moved = (Loader(source, transforms=t, **settings).batch_at(1) for t in ([], [pipeline.TimeMajor()]))
    assert_same(moved, {name: value if name == "level" else value.swapaxes(0, 1) for name, value in plain.items()})


def test_one_alternative_is_picked(tmp_path):
    steps = {"say": ["x", "x"], "say2": ["", ""], "say3": ["z", "z"]}
    episodes = [(steps, {"captions": c, "vectors": np.eye(3)}) for c in (["a", "b", "c"], ["d"], [])]
    source, fields = write(tmp_path, episodes), [*steps, "captions", "vectors"]

    def picked(first):
        transforms = [pipeline.PickOne(names, first=first) for names in ("captions", "vectors", list(steps))]
        return Loader(source, 2, 90, fields=fields, transforms=transforms).batch_at(0)

    training, evaluation = picked(False), picked(True)
    assert list(training) == ["say", "captions", "vectors"]
    assert set(training["captions"]) == {"a", "b", "c", "d", ""}
    assert set(map(tuple, training["say"])) == {("x", "x"), ("z", "z")}
    assert set(training["vectors"].argmax(axis=1)) == {0, 1, 2}
    assert (set(evaluation["captions"]), set(evaluation["say"].flat)) == ({"a", "d", ""}, {"x"})


def test_user_transforms_see_one_sample_and_are_seeded_by_it(long_enough):
    class Draw(grain.transforms.RandomMap):
        def random_map(self, sample, rng):
            return {**sample, "draws": np.append(sample.get("draws", []), rng.random())}

    class Trim(grain.transforms.Map):
        def map(self, sample):
            assert sample["video"].shape == (4, 8, 6, 3)
            return {"draws": sample["draws"], "name": sample["title"].upper()}

    def batch(**settings):
        transforms = [Draw(), Draw(), Trim()]
        return Loader(
            long_enough, 4, 12, fields=["video", "title"], transforms=transforms, num_epochs=1, **settings
        ).batch_at(0)

    whole = batch()
    assert whole.keys() == {"draws", "name", "_valid"}
    assert len({draw for own in (whole, batch(seed=1)) for draw in own["draws"][own["_valid"]].flat}) == 40
    assert_same(join([batch(shard_index=h, shard_count=3) for h in range(3)]), whole)


def test_a_user_transform_cannot_confuse_the_time_axis(long_enough):
    def batch(*transforms):
        return Loader(long_enough, 4, 2, fields="video", transforms=transforms).batch_at(0)

    def first_frame(sample):
        return {"video": sample["video"][0]}

    assert batch(first_frame, pipeline.RandomCrop("video", 5), Normalize("video"))["video"].shape == (2, 5, 5, 3)
    assert batch(lambda sample: {"rgb": sample["video"]}, pipeline.TimeMajor())["rgb"].shape[:2] == (4, 2)
    with pytest.raises(pipeline.UsageError, match="cannot tell"):
        batch(first_frame, pipeline.TimeMajor())
    with pytest.raises(pipeline.UsageError, match="needs images"):
        batch(lambda sample: {"grey": sample["video"][..., 0]}, pipeline.RandomCrop("grey", 3))


def test_ragged_values_pass_through_user_transforms_but_shapes_may_not_vary(tmp_path):
    episodes = [({"points": [np.ones(1), np.ones(2)]}, {"captions": ["a", "b", "c"][:n]}) for n in (1, 2, 3)]

    def batches(rows, transform):
        source, window = write(tmp_path, episodes, overwrite=True), Window(4, pad="edge")
        return list(Loader(source, window, rows, fields=list(source.fields), num_epochs=1, transforms=[transform]))

    def double_in_place(sample):
        for points in sample["points"]:
            points *= 2
        return sample

    (whole,) = batches(3, double_in_place)
    assert_same(join(batches(1, double_in_place)), whole)
    assert [points.tolist() for points in whole["points"][0]] == [[2], [2, 2], [2, 2], [2, 2]]
    for rows in (1, 3):
        with pytest.raises(pipeline.UsageError, match="shape"):
            batches(rows, lambda sample: {"counts": np.ones(len(sample["captions"]))})


def test_padding_does_not_count_towards_contrast(tmp_path):
    source = write(tmp_path, [{"video": np.full((2, 4, 4, 3), 200, np.uint8)}])
    batch = Loader(
        source, Window(16, pad="zero"), 8, transforms=[pipeline.ColorJitter("video", contrast=0.5)]
    ).batch_at(0)
    assert (batch["video"][:, :2] == 200).all()


def test_results_stay_finite_and_in_range():
    assert Normalize("x", {"mean": 0, "std": 1e-3}, dtype="float16")(np.array([1e4])).tolist() == [65504]
    edges = (LEVELS % 2).astype(np.float32)
    resized = pipeline.Resize("x", 40, "bicubic").map({"x": edges})["x"]
    assert (resized.min(), resized.max()) == (0, 1)
