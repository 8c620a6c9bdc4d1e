from collections import Counter

import numpy as np
import pytest

import pipeline
from pipeline import SizeBucket, size_buckets
from tests.helpers import assert_same, take, write

BUCKETS = {
    "wide": SizeBucket(4, (8, 16), 2),
    "large wide": SizeBucket(4, (16, 32), 1),
    "tall": SizeBucket(4, (16, 8), 2),
    "square": SizeBucket(4, 16, 2),
    "photo": SizeBucket(1, 16, 4),
}
EPISODES = [  # steps, height, width, bucket
    (6, 32, 64, "large wide"),
    (4, 16, 32, "large wide"),
    (6, 15, 32, "wide"),
    (6, 4, 8, "wide"),
    (9, 20, 34, "large wide"),
    (5, 48, 16, "tall"),
    (5, 20, 24, "square"),
    (1, 20, 24, "photo"),
    (3, 16, 32, "photo"),
]


def write_sized(path, episodes, name="video", field=None):
    field = field or pipeline.Field("uint8", (None, None, 3), codec="png")
    rng, written = np.random.default_rng(0), []
    for number, (steps, height, width, _) in enumerate(episodes):
        sides = iter([height, width])
        frames = rng.integers(0, 256, (steps, *(side or next(sides) for side in field.shape))).astype(field.dtype)
        written.append(({name: frames, "step": np.arange(steps)}, {"number": number}))
    return write(path, written, fields={name: field})


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_sized(tmp_path_factory.mktemp("sizes"), EPISODES)


def test_each_episode_comes_once_from_its_bucket_resized_and_cropped(source):
    alternate, seen = size_buckets(source, "video", BUCKETS, num_epochs=1), {}
    for step, batch in enumerate(alternate):
        bucket = BUCKETS[name := alternate.name_at(step)]
        assert batch["video"].shape == (bucket.global_batch_size, bucket.window.length, *bucket.size, 3)
        for video, steps, number in zip(
            *(batch[key][batch["_valid"]] for key in ("video", "step", "number")), strict=True
        ):
            stored = np.stack(source[number]["video"][steps])[None]
            assert_same(video, pipeline.Resize("video", bucket.size, fit="crop").map({"video": stored})["video"][0])
            assert seen.setdefault(int(number), step) == step and name == EPISODES[number][3]
    assert len(seen) == len(EPISODES)


@pytest.mark.parametrize("sampling", ["episode", "window"])
def test_episodes_come_as_often_as_from_one_loader(source, sampling):
    weights = np.array([1, 2, 1, 0, 1, 3, 1, 1, 0.5])
    alternate = size_buckets(source.weighted(weights), "video", BUCKETS, sampling=sampling, seed=1)
    counts = Counter(row.episode for step in range(1500) for row in alternate.explain(step))
    windows = [steps - BUCKETS[name].window.length + 1 if sampling == "window" else 1 for steps, _, _, name in EPISODES]
    expected = weights * windows / (weights * windows).sum()
    assert np.allclose([counts[number] / counts.total() for number in range(len(EPISODES))], expected, atol=0.012)


def test_a_state_goes_on_with_all_batch_sizes_tripled(source):
    state = size_buckets(source, "video", BUCKETS).iter_from(50).get_state()
    larger = {name: SizeBucket(own.window, own.size, 3 * own.global_batch_size) for name, own in BUCKETS.items()}
    batches = iter(size_buckets(source, "video", larger))
    batches.set_state(state)
    assert batches.get_state() == state


def test_a_padded_window_takes_only_what_fills_no_other(source):
    padded = {"clip": SizeBucket(pipeline.Window(5, pad="zero"), (16, 32), 2), "brief": SizeBucket(3, 16, 2)}
    loaders = size_buckets(source, "video", padded).loaders
    assert loaders["clip"].source.column("number").tolist() == [0, 2, 3, 4, 7]


def test_those_that_fit_no_bucket_are_counted(source):
    with pytest.warns(pipeline.DataWarning, match=r"Leaving out 2 of 9 episodes, which fit no bucket.*episode 7"):
        alternate = size_buckets(source, "video", {"wide": BUCKETS["wide"], "unused": SizeBucket(50, 8, 2)})
    assert alternate.names == ("wide",)
    with pytest.raises(pipeline.UsageError, match="No episode of .* fits a bucket"):
        size_buckets(source, "video", {"long": SizeBucket(50, 8, 2)})


def test_a_window_by_time_takes_the_clips_and_leaves_photos_to_their_bucket(tmp_path):
    with pipeline.EpisodeWriter(tmp_path) as writer:
        for steps, fps in (1, None), (7, 30), (3, 10), (3, None):
            writer.write({"video": np.zeros((steps, 8, 8, 3), np.uint8), "step": np.arange(steps)}, fps=fps)
    source = pipeline.EpisodeSource(tmp_path)
    buckets = {"clip": SizeBucket(pipeline.Window(3, fps=10), 8, 2), "photo": SizeBucket(1, 8, 1)}
    loaders = size_buckets(source.select(range(3)), "video", buckets, shuffle=False).loaders
    assert loaders["clip"].batch_at(0)["step"].tolist() == [[0, 3, 6], [0, 1, 2]]
    assert loaders["photo"].source.lengths.tolist() == [1]
    with pytest.raises(pipeline.UsageError, match="needs every episode's rate.*episode 3"):
        size_buckets(source, "video", buckets)


def test_exclude_reaches_every_bucket_and_names_one_that_it_empties(source):
    alternate = size_buckets(source, "video", BUCKETS, exclude=iter(source.ids[[0, 2, 7]]), num_epochs=1)
    assert sorted(n for batch in alternate for n in batch["number"][batch["_valid"]]) == [1, 3, 4, 5, 6, 8]
    with pytest.raises(pipeline.UsageError, match=r"no episode in the bucket 'wide'.*source\.select"):
        size_buckets(source, "video", BUCKETS, exclude=source.ids[[0, 2, 3]])


def test_the_options_go_to_every_loader(source, tmp_path):
    transforms = [pipeline.RandomFlip("video"), pipeline.Normalize("video")]
    options = {"fields": "number", "exclude": [source.ids[0]], "seed": 2}
    expected = take(size_buckets(source, "video", BUCKETS, transforms=transforms, **options), 20)
    assert all(batch.keys() == {"video", "number"} and 0 not in batch["number"] for batch in expected)
    for _ in range(2):
        with iter(
            size_buckets(source, "video", BUCKETS, transforms=[pipeline.CacheFrames(tmp_path), *transforms], **options)
        ) as batches:
            for batch in expected:
                assert_same(next(batches), batch)
    assert batches.stats().frames_decoded == 0 < batches.stats().frames_cached


@pytest.mark.parametrize("shape", [(None, None, 4), (16, None, None), (None, None)])
@pytest.mark.parametrize("sampling", ["episode", "stream"])
def test_latents_come_dense_and_unchanged_from_buckets_of_their_size(tmp_path, shape, sampling):
    episodes = [(5, 2, 4, "wide"), (3, 4, 2, "tall"), (2, 2, 4, "wide"), (5, 4, 8, None)]
    source = write_sized(tmp_path, episodes, "latent", pipeline.Field("bfloat16", shape, codec="zstd"))
    window = 3 if sampling == "stream" else pipeline.Window(3, pad="zero")
    goals = {} if sampling == "stream" else {"last": pipeline.Goal("latent", last=1)}
    buckets = {"wide": SizeBucket(window, (2, 4), 2), "tall": SizeBucket(window, (4, 2), 3)}
    with pytest.warns(pipeline.DataWarning, match="1 of 4 episodes.*5 steps of 4x8.*exactly its size"):
        alternate = size_buckets(source, "latent", buckets, sampling=sampling, goals=goals)
    for batch in take(alternate, 8):
        assert batch["latent"].dtype.name == "bfloat16"
        numbers = np.broadcast_to(batch["number"].reshape(len(batch["step"]), -1), batch["step"].shape)
        for place, number in np.ndenumerate(numbers):
            stored = source[number]["latent"]
            is_real = batch["_mask"][place] if "_mask" in batch else True
            assert np.array_equal(batch["latent"][place], stored[batch["step"][place]] * is_real)
            assert not goals or np.array_equal(batch["last/latent"][place[0]], stored[-1])


def test_a_latent_that_changes_size_in_mid_episode_is_an_error(tmp_path):
    steps = {"latent": [np.ones((2, 4), np.float32), np.ones((1, 4), np.float32)]}
    source = write(tmp_path, [steps], fields={"latent": pipeline.Field("float32", (None, None))})
    with pytest.raises(pipeline.DataError, match=r"episode 0.*changes from \(2, 4\) to \(1, 4\)"):
        size_buckets(source, "latent", {"only": SizeBucket(2, (2, 4), 1)}).batch_at(0)


def test_what_cannot_work_is_refused(source):
    for call, message in [
        (lambda: size_buckets(pipeline.Mixture({"a": source}), "video", BUCKETS), "with concat"),
        (lambda: size_buckets(source, "video", {}), "at least one"),
        (lambda: size_buckets(source, "video", {"a": (4, 8, 2)}), "maps names to SizeBuckets"),
        (lambda: size_buckets(source, "step", BUCKETS), "no height and width"),
        (lambda: size_buckets(source, "video", BUCKETS, global_batch_size=2), "its own global_batch_size"),
        (lambda: SizeBucket(4, (8, 0), 2), "size"),
    ]:
        with pytest.raises(pipeline.UsageError, match=message):
            call()
