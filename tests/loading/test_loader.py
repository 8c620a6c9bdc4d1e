import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import grain
import jax
import numpy as np
import pytest

import pipeline
from pipeline import Loader, Normalize, RandomCrop, Window
from pipeline.base import cores
from pipeline.loading import scheduler
from tests.helpers import assert_same, coded, digest, join, take, write_coded


def augmented(source, **settings):
    defaults = {"window": 4, "global_batch_size": 12, "seed": 3, "provenance": True}
    return Loader(source, **{**defaults, "transforms": [RandomCrop("video", 4), Normalize("video")], **settings})


@pytest.mark.parametrize(("hosts", "threads"), [(1, 5), (2, 0), (3, 1), (4, 2), (6, 3)])
def test_host_batches_joined_equal_the_one_host_batch(long_enough, hosts, threads):
    loaders = [augmented(long_enough, shard_index=h, shard_count=hosts, num_threads=threads) for h in range(hosts)]
    joined = [join(step) for step in zip(*(take(loader, 8) for loader in loaders), strict=True)]
    assert_same(joined, take(augmented(long_enough), 8))


def test_every_state_continues_in_a_new_process_on_other_hosts(python, long_enough):
    iterator, states, digests = iter(augmented(long_enough, global_batch_size=6)), [], []
    for _ in range(9):
        states.append(iterator.get_state())
        digests.append(digest(next(iterator)))
    code = """
        import json, sys, pipeline
        from tests.helpers import digest, join
        from tests.loading.test_loader import augmented
        source = pipeline.EpisodeSource(sys.argv[1])
        source = source.select(source.lengths >= 4)
        for state in json.loads(sys.argv[2]):
            hosts = [iter(augmented(source, global_batch_size=6, shard_index=h, shard_count=3)) for h in range(3)]
            for host in hosts:
                host.set_state(state)
            print(*(digest(join([next(host) for host in hosts])) for _ in range(2)))
    """
    lines = python.run(code, long_enough.path, json.dumps(states[:-1])).out.splitlines()
    assert lines == [f"{digests[step]} {digests[step + 1]}" for step in range(8)]


def test_short_episodes_are_left_out_with_one_warning(source):
    with pytest.warns(pipeline.DataWarning, match="3 of 13 episodes") as caught:
        loader = Loader(source, 4, 4, provenance=True)
        episodes = join(take(loader, 10))["_episode"].reshape(4, 10)
    assert [warning.filename for warning in caught] == [__file__]
    assert all(sorted(epoch) == np.nonzero(source.lengths >= 4)[0].tolist() for epoch in episodes)
    assert len(set(map(tuple, episodes))) == 4


def test_plan_batch_at_iter_from_and_dataset_agree(source):
    view = source.select([7, 2, 5])
    loader = Loader(view, 4, 6, shard_index=1, shard_count=2, start_sample=5)
    batches = take(loader, 4)
    for step, batch in enumerate(batches):
        plan = loader.plan(step)
        assert batch["code"][:, 0].tolist() == ((np.array([8, 3, 6])[plan.episode] * 1000) + plan.start)[3:].tolist()
        assert plan.sample.tolist() == list(range(5 + 6 * step, 11 + 6 * step))
        for other in (loader.batch_at(step), next(loader.iter_from(step)), loader.dataset[step]):
            assert type(other) is dict
            assert_same(other, batch)
    assert_same(next(loader.iter_from(10**9)), pickle.loads(pickle.dumps(loader)).batch_at(10**9))
    assert_same(take(loader.dataset.map(lambda batch: batch["code"]), 2), [batch["code"] for batch in batches[:2]])


def test_a_chain_built_by_hand_equals_the_loader(long_enough):
    chain = (
        grain.MapDataset.range(5)
        .map(pipeline.ShardRows(12, shard_index=1, shard_count=2))
        .map(pipeline.SliceWindows(long_enough, 4, seed=3))
        .map(pipeline.ReadWindows(long_enough, 4, provenance=True))
        .map(RandomCrop("video", 4))
        .map(Normalize("video"))
    )
    assert_same(list(chain), take(augmented(long_enough, shard_index=1, shard_count=2), 5))
    assert jax.tree.map(np.shape, chain[0])["video"] == (6, 4, 4, 4, 3)


def test_a_state_survives_changes_that_leave_the_order_alone(tmp_path, source, long_enough):
    iterator = iter(Loader(long_enough, 4, 5))
    take(iterator, 3)
    state = iterator.get_state()
    assert state.keys() == {"version", "sample", "fingerprint", "starts"}
    recoded = write_coded(tmp_path, source.lengths, codecs={"video": "zstd"}).select(source.lengths >= 4)
    other = iter(Loader(recoded, Window(2, stride=3), np.int64(7), fields="code", seed=np.uint8(0), start_sample=99))
    next(other)
    for form in (json.dumps(state), json.loads(json.dumps(state, sort_keys=True)), {**state, "sample": np.array(15)}):
        other.set_state(form)
        assert other.sample == 15
    assert next(other)["code"][:, 0].tolist() == join(take(iterator, 2))["code"][:7, 0].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: 0 in the state, 1 here"),
        ({"sampling": "tile"}, "sampling"),
        ({"shuffle": False}, "shuffle"),
        ({"window": 3}, "valid starts"),
    ],
)
def test_a_state_of_another_stream_is_refused(long_enough, change, message):
    iterator = iter(Loader(**{"source": long_enough, "window": 4, "global_batch_size": 2, **change}))
    with pytest.raises(pipeline.UsageError, match=f"{message}.*start_sample=6"):
        iterator.set_state(Loader(long_enough, 4, 2).iter_from(3).get_state())
    assert iterator.sample == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fingerprint": "0"}, "dataset"),
        ({"version": 2}, "Upgrade"),
        ({"sample": -1}, "at least 0"),
        ({"later": 1}, "Upgrade"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused(long_enough, change, message):
    iterator = iter(Loader(long_enough, 4, 2))
    with pytest.raises(pipeline.UsageError, match=message):
        iterator.set_state({**iterator.get_state(), **change})


def test_a_finite_loader_ends_and_can_go_on_with_more_epochs(long_enough):
    loader = Loader(long_enough, 4, 4, num_epochs=1)
    iterator = iter(loader)
    assert len(list(iterator)) == len(loader) == len(loader.dataset) == 3
    assert next(iterator, None) is None
    assert list(loader.iter_from(3)) == []
    with pytest.raises(IndexError):
        loader.batch_at(3)
    longer = iter(Loader(long_enough, 4, 4, num_epochs=2))
    longer.set_state(iterator.get_state())
    assert join(list(longer))["_valid"].sum() == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shard_index": 0, "shard_count": 3}, "8 is not divisible by the 3 hosts"),
        ({"shard_index": 2, "shard_count": 2}, "below shard_count"),
        ({"shard_index": 1}, "both"),
        ({"window": 301}, "needs 301 steps.*has 300"),
        ({"window": 0}, "at least 1"),
        ({"window": 2.0}, "integer"),
        ({"fields": ["acton"]}, "Did you mean 'action'"),
        ({"fields": []}, "nothing to read"),
        ({"sampling": "tiles"}, "Did you mean 'tile'"),
        ({"shuffle": "no"}, "True or False"),
        ({"num_epochs": 0}, "at least 1"),
        ({"window": Window(2, offsets={"actions": [0]})}, "Did you mean 'action'"),
        ({"window": Window(2, offsets={"level": [0]})}, "per episode"),
        ({"transforms": [RandomCrop("video", 7)]}, "7x7 is larger than the 8x6"),
        ({"transforms": [lambda sample: sample, RandomCrop("video", 7)]}, "7x7 is larger"),
        ({"transforms": [Normalize("vido")]}, "Did you mean 'video'"),
        ({"transforms": [Normalize("action")]}, "uint8 pixels"),
        ({"transforms": [Normalize]}, "no transform"),
        ({"transforms": [pipeline.TimeMajor(), RandomCrop("video", 2)]}, "TimeMajor after"),
    ],
)
def test_settings_that_cannot_work_are_refused_up_front(long_enough, settings, message):
    with pytest.raises(pipeline.UsageError, match=message):
        Loader(long_enough, **{"window": 4, "global_batch_size": 8, **settings})


@pytest.mark.parametrize(
    "settings", [{"stride": 0}, {"starts": "all"}, {"pad": "zeros"}, {"offsets": {"a": []}}, {"offsets": {"a": 0.5}}]
)
def test_impossible_windows_are_refused(settings):
    with pytest.raises(pipeline.UsageError):
        Window(4, **settings)


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_a_failed_batch_is_tried_again(long_enough, threads, raised, seen):
    expected, broken = take(Loader(long_enough, 4, 1), 6), threading.Event()

    def flaky(sample):
        if broken.is_set() and sample["code"][0] == expected[2]["code"][0, 0]:
            raise raised
        return sample

    broken.set()
    iterator = iter(Loader(long_enough, 4, 1, transforms=[flaky], num_threads=threads))
    found = take(iterator, 2)
    for _ in range(2):
        with pytest.raises(seen):
            next(iterator)
        assert iterator.get_state()["sample"] == 2
    broken.clear()
    assert_same(found + take(iterator, 4), expected)
    assert iterator.stats().batches == 6


@pytest.mark.parametrize("bundled", [1, 3])
def test_memory_is_reused_only_when_nothing_refers_to_it(tmp_path, bundled):
    source = write_coded(tmp_path, [40] * 5, (64, 64))
    loader = Loader(source, 8, 4, fields="video", num_threads=1, prefetch=2 * bundled)
    kept, addresses = {}, []
    for step, batch in zip(range(60 * bundled), loader, strict=False):
        addresses.append(batch["video"].ctypes.data)
        if step % (7 * bundled) == 0:
            kept[step] = batch["video"][1:, ::2] if step % 2 else jax.device_put(batch["video"])
    for step, held in kept.items():
        expected = loader.batch_at(step)["video"]
        assert_same(np.asarray(held), expected[1:, ::2] if step % 2 else expected)
    assert len(set(addresses)) < 30 * bundled


def test_stats_show_a_slow_input(long_enough):
    def slow(sample):
        threading.Event().wait(0.02)
        return sample

    iterator = iter(Loader(long_enough, 4, 1, transforms=[slow], num_threads=0))
    take(iterator, 3)
    assert iterator.stats().wait_seconds >= 0.06
    assert iterator.stats().bytes_read > 3 * coded(0, 4)["video"].nbytes


def test_defaults_follow_cores_and_batch_bytes(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "cpu.max").write_text("max 100000\n")
    (tmp_path / "job" / "cpu.max").write_text("250000 100000\n")
    (tmp_path / "membership").write_text("0::/job/task\n")
    (tmp_path / "memory.max").write_text("123456789\n")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    assert (cores.available_cores(), cores.available_memory()) == (3, 123456789)
    monkeypatch.setattr(scheduler, "available_cores", lambda: 6)
    assert scheduler.defaults(None, None, 32, 10**6, 1) == (6, 12)
    assert scheduler.defaults(None, None, 32, 10**6, 4) == (6, 33)
    assert scheduler.defaults(None, None, 32, 10**7, 1) == (3, 3)
    assert scheduler.defaults(None, None, 1024, 2000, 4) == (4, 32)
    assert scheduler.defaults(None, None, 32, 2000, 4) == (1, 8)
    assert scheduler.defaults(None, 0, 32, 10**6, 1) == (0, 0)


@pytest.mark.parametrize("threads", [0, 2])
def test_threads_that_share_an_iterator_get_each_sample_once(long_enough, threads):
    iterator = iter(Loader(long_enough, 4, 2, fields="code", sampling="window", num_epochs=1, num_threads=threads))
    with ThreadPoolExecutor(4) as pool:
        batches = [batch for own in pool.map(list, [iterator] * 4) for batch in own]
    everything = [code for episode in long_enough for code in episode["code"][:-3].tolist()]
    assert sorted(join(batches)["code"][join(batches)["_valid"], 0].tolist()) == everything
