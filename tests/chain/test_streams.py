"""Streams against an oracle that deals out the steps one by one."""

import json
import pickle

import fsspec
import grain
import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats

import pipeline
from pipeline import Goal, Loader, Mixture, Window
from pipeline.base import hashing
from tests.helpers import LENGTHS, assert_same, coded, join, take, write, write_coded

SIZE = (40, 36)  # a raw frame then has a record to itself
subsets = st.lists(st.sampled_from([0, 1, 2, 3, 4, 6, 7, 8, 9, 10]), min_size=1, max_size=6, unique=True)


@pytest.fixture(scope="module")
def by_layout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    layouts = [{}, {"codecs": {"video": "png"}}, {"codecs": {"video": "zstd"}, "compress_together": {"video": 3}}]
    return [write_coded(folder / str(n), [*LENGTHS[:5], 0, *LENGTHS[6:]], SIZE, **own) for n, own in enumerate(layouts)]


def stream(source, length, rows, **more):
    return Loader(source, length, rows, sampling="stream", num_threads=0, **more)


def expected_rows(lengths, rows, epochs, seed):
    """Each row's (episode, step) pairs. A seed of None keeps the episodes in order."""
    result, total = [[] for _ in range(rows)], sum(lengths)
    for epoch in range(epochs):
        order = np.arange(len(lengths))
        if seed is not None:
            order = hashing.draw(hashing.draw(hashing.make_key(seed, "stream"), epoch), order).argsort()
        tape = [(episode, step) for episode in order.tolist() for step in range(lengths[episode])]
        for row, size in enumerate(np.bincount(np.arange(epoch * total, (epoch + 1) * total) % rows)):
            result[row], tape = result[row] + tape[:size], tape[size:]
    return result


@settings(max_examples=25)
@given(
    subsets, st.integers(1, 12), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2), st.sampled_from([None, 0, 5])
)
def test_rows_walk_their_lanes(by_layout, subset, length, hosts, per_host, layout, seed):
    lengths, rows = [LENGTHS[episode] for episode in subset], hosts * per_host
    assume(rows <= sum(lengths))
    source, more = by_layout[layout].select(subset), {"seed": seed or 0, "shuffle": seed is not None, "num_epochs": 3}
    more |= {"provenance": True, "shard_count": hosts, "fields": ["video", "code", "action", "level", "title"]}
    steps = zip(*(stream(source, length, rows, shard_index=host, **more) for host in range(hosts)), strict=True)
    batches = [join(step) for step in steps]
    for batch in batches:
        assert_same(batch.pop("_valid"), batch["_mask"].any(axis=1))
        assert_same(batch.pop("_start"), batch["_step"][:, 0])
    found = {name: np.concatenate([batch[name] for batch in batches], axis=1) for name in batches[0]}
    assert batches[-1]["_mask"].any()
    stored = [coded(episode, LENGTHS[episode], SIZE) for episode in subset]
    for row, pairs in enumerate(expected_rows(lengths, rows, 3, seed)):
        expected = {name: np.array([stored[episode][name][step] for episode, step in pairs]) for name in stored[0]}
        (episodes, numbers), levels = np.array(pairs).T, np.array([subset[episode] for episode, _ in pairs])
        follows = [
            before == (episode, step - 1) for before, (episode, step) in zip([None, *pairs], pairs, strict=False)
        ]
        expected |= {
            "level": levels,
            "title": [f"film {level // 2}" for level in levels],
            "_is_first": ~np.array(follows),
        }
        expected |= {"_episode": episodes, "_step": numbers, "_length": source.lengths[episodes], "_mask": levels >= 0}
        assert_same({name: value[row, : len(pairs)] for name, value in found.items()}, expected)
        assert not any(found[name][row, len(pairs) :].any() for name in ("video", "code", "level", "title", "_mask"))


def test_far_steps_are_reached_at_once_and_go_on_from_the_one_before(source):
    loader = stream(source, 7, 5, fields="code")
    codes, is_first = (
        np.hstack([loader.batch_at(10**14 + n)[key] for n in range(40)]) for key in ("code", "_is_first")
    )
    assert_same(is_first[:, 1:], np.diff(codes) != 1)
    counts = np.unique(codes, return_counts=True)[1]  # 1,400 steps, of which an epoch has 401
    assert len(counts) == sum(LENGTHS)
    assert counts.min() >= 2 and counts.max() <= 5


def test_golden_stream(source):
    plan = stream(source, 4, 3, seed=3).plan(1000)
    assert (plan.stream.episodes.tolist(), plan.stream.steps.tolist()) == (
        [[5, 5, 5, 5], [5, 5, 5, 5], [5, 5, 5, 5]],
        [[22, 23, 24, 25], [156, 157, 158, 159], [290, 291, 292, 293]],
    )


def test_every_episode_is_equally_likely_at_each_place(source):
    batch = stream(source.select([0] * 6), 6 * 600, 1, fields="code", provenance=True).batch_at(0)
    _, counts = np.unique(batch["_episode"].reshape(-1, 6)[:, :2], axis=0, return_counts=True)
    assert len(counts) == 30
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_state_continues_on_other_hosts_and_threads(source):
    whole = take(stream(source, 8, 6), 9)
    state = json.dumps(stream(source, 8, 6).iter_from(4).get_state())
    hosts = [iter(Loader(source, 8, 6, sampling="stream", shard_index=host, shard_count=3)) for host in range(3)]
    for host in hosts:
        host.set_state(state)
    assert_same([join([next(host) for host in hosts]) for _ in range(5)], whole[4:])
    assert_same(pickle.loads(pickle.dumps(stream(source, 8, 6))).batch_at(7), whole[7])


@pytest.mark.parametrize(
    ("length", "rows", "message"),
    [(8, 5, "global_batch_size: 6 in the state, 5 here.*start_sample=25"), (4, 6, "window length: 8 in the state")],
)
def test_a_state_of_other_lanes_is_refused(source, length, rows, message):
    with pytest.raises(pipeline.UsageError, match=message):
        iter(stream(source, length, rows)).set_state(stream(source, 8, 6).iter_from(4).get_state())


def test_more_epochs_continue_a_stream_only_until_it_has_given_filler(source):
    short, longer = stream(source, 8, 6, num_epochs=1), iter(stream(source, 8, 6, num_epochs=2))
    longer.set_state(short.iter_from(len(short) - 1).get_state())
    assert next(longer)["_mask"].all()
    with pytest.raises(pipeline.UsageError, match="num_epochs"):
        longer.set_state(short.iter_from(len(short)).get_state())


@pytest.mark.parametrize("layout", range(3))
def test_transforms_give_what_they_give_after_the_read(by_layout, layout):
    source = by_layout[layout].select([1, 4, 2])
    for transforms in ([pipeline.Normalize("video", range=(-1, 1))], [pipeline.RandomCrop("video", 9)]):
        by_hand = (
            grain.MapDataset.range(3)
            .map(pipeline.ShardRows(2))
            .map(pipeline.SliceWindows(source, 3, sampling="stream", num_epochs=1))
            .map(pipeline.ReadWindows(source, 3, sampling="stream"))
            .map(transforms[0])
        )
        assert_same(list(stream(source, 3, 2, num_epochs=1, transforms=transforms)), [by_hand[n] for n in range(3)])


@pytest.fixture(scope="module")
def still(tmp_path_factory):
    """Episodes in which nothing moves."""
    frame = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    episodes = [
        (
            {"video": np.stack([frame] * n), "wrist": np.stack([frame[::-1]] * n)},
            {"captions": list("abcd")[: 2 + n % 3]},
        )
        for n in (13, 2, 29, 7)
    ]
    fields = {"captions": pipeline.Field("text", (None,), per_step=False)}
    return write(tmp_path_factory.mktemp("still"), episodes, codecs={"wrist": "jpeg"}, fields=fields)


def rows_of(loader, name, steps):
    batches = [loader.batch_at(step) for step in range(steps)]
    return (np.concatenate([batch[key] for batch in batches], axis=1) for key in (name, "_is_first"))


@pytest.mark.parametrize(
    "transform",
    [
        *(pipeline.RandomCrop("video", 9), pipeline.RandomFlip("video"), pipeline.RandomShift("video", 3)),
        *(pipeline.RandomResizedCrop("wrist", 9), pipeline.ColorJitter("wrist", 0.2, 0.2), pipeline.Cutout("video", 5)),
        *(pipeline.PickOne(["video", "wrist"]), pipeline.PickOne("captions")),
    ],
    ids=repr,
)
def test_a_draw_lasts_until_is_first(still, transform):
    name, settings = transform.fields[0], {"fields": ["video", "wrist", "captions"], "transforms": [transform]}
    values, is_first = rows_of(stream(still, 5, 3, **settings), name, 20)
    changes = (values[:, 1:] != values[:, :-1]).reshape(3, 99, -1).any(axis=2)
    assert not changes[~is_first[:, 1:]].any()
    assert changes[is_first[:, 1:]].mean() > 0.25
    hosts = [next(rows_of(stream(still, 20, 3, shard_index=n, shard_count=3, **settings), name, 5)) for n in range(3)]
    assert_same(np.concatenate(hosts), values)
    threaded = take(Loader(still, 5, 3, sampling="stream", num_threads=1, prefetch=8, **settings), 20)
    assert_same(np.concatenate([batch[name] for batch in threaded], axis=1), values)


@settings(max_examples=40)
@given(subsets, st.integers(1, 6), st.integers(1, 7), st.booleans())
def test_runs_change_exactly_at_is_first_also_across_epochs(by_layout, subset, length, rows, shuffle):
    assume(rows <= sum(LENGTHS[episode] for episode in subset))
    loader = stream(by_layout[0].select(subset), length, rows, shuffle=shuffle)
    plans = [loader.plan(step).stream for step in range(60)]
    runs, episodes, steps = (np.hstack([getattr(plan, key) for plan in plans]) for key in ("runs", "episodes", "steps"))
    assert_same(np.diff(runs) == 0, (np.diff(episodes) == 0) & (np.diff(steps) == 1))


def test_contrast_does_not_depend_on_where_a_batch_ends(source):
    jitter = [pipeline.ColorJitter("video", contrast=0.9)]
    short, long = (next(rows_of(stream(source, n, 2, transforms=jitter), "video", 24 // n)) for n in (3, 24))
    assert_same(short, long)
    plain = next(rows_of(stream(source, 24, 2), "video", 1))
    floats = next(rows_of(stream(source, 24, 2, transforms=[pipeline.Normalize("video"), *jitter]), "video", 1))
    np.testing.assert_allclose(floats * 255, long, atol=1)
    assert (long != plain).any() and ((long < 128) == (plain < 128)).all()


def test_noise_is_new_in_every_step(still):
    values, _ = rows_of(stream(still, 5, 3, transforms=[pipeline.PixelNoise("video", 0.1)]), "video", 8)
    assert len({frame.tobytes() for row in values for frame in row}) == 3 * 40


class Own(grain.transforms.RandomMap):
    def __init__(self, change):
        self.change = change

    def random_map(self, sample, rng):
        return {**sample, "video": self.change(sample["video"], rng)}


def test_draws_that_would_jump_are_refused(still):
    with pytest.raises(pipeline.UsageError, match="jump in mid-episode"):
        stream(still, 4, 2, transforms=[Own(lambda video, rng: video[:, :, :: rng.choice([1, -1])])])
    with pytest.raises(pipeline.UsageError, match="Put RandomFlip before"):
        stream(still, 4, 2, transforms=[lambda x: {"video": x["video"][::2]}, pipeline.RandomFlip("video")])
    noisy = stream(still, 4, 2, transforms=[Own(lambda video, rng: video + rng.normal(size=video.shape))])
    assert (noisy.batch_at(0)["video"] - stream(still, 4, 2).batch_at(0)["video"]).std() == pytest.approx(1, abs=0.05)


def test_rows_begin_anew_at_the_start_sample(source):
    unbroken, restarted = stream(source, 8, 6), Loader(source, 8, 6, sampling="stream", start_sample=18)
    expected = [unbroken.batch_at(step) for step in range(3, 9)]
    assert not expected[0]["_is_first"][:, 0].all()
    expected[0]["_is_first"][:, 0] = True
    assert_same([take(restarted, 6), [restarted.batch_at(step) for step in range(6)]], [expected] * 2)
    plan = pipeline.SliceWindows(source, 8, sampling="stream").map(pipeline.ShardRows(6, start_sample=18).map(0))
    assert_same([plan.stream.is_first, restarted.plan(0).stream.is_first], [expected[0]["_is_first"]] * 2)


def test_video_concat_join_and_sharding(tmp_path):
    lengths = [9, 3, 14]
    frames = write(
        tmp_path / "frames",
        [{"video": coded(40 * n, own, (16, 16))["video"]} for n, own in enumerate(lengths)],
        codecs={"video": "h264"},
    )
    with pipeline.EpisodeWriter(tmp_path / "numbers") as writer:
        for episode, id in enumerate(frames.ids.tolist()):
            writer.write({"number": np.arange(lengths[episode])}, id=id)
    source = pipeline.concat([frames.select([2]), frames.select([0, 1])]).join(
        pipeline.EpisodeSource(tmp_path / "numbers")
    )
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    batch = jax.device_get(stream(source, 10, 3, provenance=True, sharding=sharding).batch_at(1))
    decoded = [source[episode]["video"] for episode in range(3)]
    expected = [
        decoded[episode][step] for episode, step in zip(batch["_episode"].flat, batch["_step"].flat, strict=True)
    ]
    assert_same(batch["video"].reshape(30, 16, 16, 3), np.array(expected))
    assert_same(batch["number"], batch["_step"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda source: {"window": Window(4, stride=2)}, "Leave out stride"),
        (lambda source: {"window": Window(4, fps=2, pad="edge")}, "Leave out pad and fps"),
        (lambda source: {"window": Window(4, offsets={"code": [0]})}, "Leave out offsets"),
        (lambda source: {"source": Mixture({"a": source})}, "concat"),
        (lambda source: {"source": source.weighted(source.lengths)}, "weighted"),
        (lambda source: {"source": source.select_starts([[(0, 1)]] * len(source))}, "select_starts"),
        (lambda source: {"goals": {"goal": Goal("code")}}, "goals"),
        (lambda source: {"start_sample": 3}, "multiple"),
        (lambda source: {"source": source.select([0])}, "cannot fill 2 rows"),
        (lambda source: {"source": source.select([])}, "no episodes"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(source, change, message):
    with pytest.raises(pipeline.UsageError, match=message):
        Loader(**{"source": source, "window": 4, "global_batch_size": 2, "sampling": "stream", **change(source)})


@pytest.mark.parametrize("layout", range(2))
def test_a_remote_stream_takes_a_request_per_piece_not_per_step(by_layout, layout, tmp_path, monkeypatch):
    memory, requests = fsspec.filesystem("memory"), []
    memory.put(by_layout[layout].path, str(tmp_path), recursive=True)
    remote, cat = pipeline.EpisodeSource(f"memory://{tmp_path}"), type(memory).cat_file
    loader, local = (stream(own.select([10]), 15, 2, fields="video") for own in (remote, by_layout[layout]))
    monkeypatch.setattr(type(memory), "cat_file", lambda *given, **more: requests.append(1) or cat(*given, **more))
    assert_same(loader.batch_at(0), local.batch_at(0))
    assert 1 <= len(requests) <= 4
    memory.rm(str(tmp_path), recursive=True)


def test_a_plan_and_a_reader_must_agree(source):
    plan = stream(source, 4, 2).plan(0)
    with pytest.raises(pipeline.UsageError, match="Give it to both"):
        pipeline.ReadWindows(source, 4).map(plan)
    with pytest.raises(pipeline.UsageError, match="another stream"):
        pipeline.ReadWindows(source, 2, sampling="stream").map(plan)


@pytest.mark.parametrize("sampling", ["stream", "window"])
def test_a_used_loader_pickles_without_its_planned_steps(source, sampling):
    loader = pipeline.Loader(source, 1, 4, sampling=sampling, fields="code")
    fresh, batch = len(pickle.dumps(loader)), loader.batch_at(3)
    used = pickle.dumps(loader)
    assert len(used) < fresh + 10_000
    assert_same(pickle.loads(used).batch_at(3), batch)
