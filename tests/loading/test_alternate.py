import json
import pickle
import threading
from collections import Counter

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import pipeline
from pipeline.base import buffers
from tests.helpers import LENGTHS, assert_same, join, take, write_coded

WEIGHTS = {"long": 3, "short": 1, "single": 0.5}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_coded(tmp_path_factory.mktemp("coded"), [length + 8 for length in LENGTHS])


def loaders(source, scale=1, **settings):
    return {
        "short": pipeline.Loader(source, 2, 8 * scale, transforms=[pipeline.RandomCrop("video", 4)], **settings),
        "long": pipeline.Loader(source.select(range(5)), 8, 4 * scale, seed=1, **settings),
        "single": pipeline.Loader(source, 1, 4 * scale, fields=["code"], sampling="window", **settings),
    }


def test_each_loader_goes_on_from_its_own_batch_in_its_share_of_the_steps(source):
    own = loaders(source)
    alternate, turns = pipeline.Alternate(own, WEIGHTS, seed=3), Counter()
    for step, batch in enumerate(take(alternate, 45)):
        name = alternate.name_at(step)
        assert_same(batch, own[name].batch_at(turns[name]))
        assert_same(batch, alternate.batch_at(step))
        assert tuple(alternate.explain(step)) == tuple(own[name].explain(turns[name]))
        turns[name] += 1
    assert turns == {"long": 30, "short": 10, "single": 5}


def test_the_turns_follow_from_the_seed_and_step_alone(source):
    def names(own, seed):
        return "".join(pipeline.Alternate(own, seed=seed).name_at(step)[1] for step in (*range(12), 10**12))

    backwards = dict(reversed(loaders(source, 2).items()))
    assert names(loaders(source), 0) == names(backwards, 0) == "iohiohoihoihh" != names(backwards, 1)


def test_hosts_share_each_global_batch(source):
    whole = take(pipeline.Alternate(loaders(source, num_threads=0), WEIGHTS), 10)
    hosts = [take(pipeline.Alternate(loaders(source, shard_index=i, shard_count=4), WEIGHTS), 10) for i in range(4)]
    for batch, *parts in zip(whole, *hosts, strict=True):
        assert_same(join(parts), batch)


@pytest.mark.parametrize("first", [0, 508, 10**12])
def test_a_state_of_any_step_goes_on(source, first):
    alternate = pickle.loads(pickle.dumps(pipeline.Alternate(loaders(source), WEIGHTS)))
    with alternate.iter_from(first) as batches, iter(alternate) as restored:
        for step in range(first, first + 8):
            restored.set_state(json.dumps(batches.get_state()))
            assert restored.step == batches.step == step
            assert_same(next(restored), next(batches))
            assert tuple(restored.explain()) == tuple(alternate.explain(step))
        assert len(json.dumps(batches.get_state())) < 600


@pytest.mark.parametrize("change", ["batch size", "weights"])
def test_no_sample_is_lost_or_repeated_when_the_run_changes(source, change):
    before, own = iter(pipeline.Alternate(loaders(source), WEIGHTS)), loaders(source, 2 if change != "weights" else 1)
    after = pipeline.Alternate(own, None if change == "weights" else WEIGHTS)
    rows = [before.explain() for _ in range(7) if next(before)]
    state, batches = before.get_state(), iter(after)
    if change == "weights":
        with pytest.raises(pipeline.UsageError, match="differs in the weights"):
            batches.set_state(state)
        state["weights"] = None
    batches.set_state(state)
    rows += [batches.explain() for _ in range(9) if next(batches)]
    names = [pipeline.Alternate(own, WEIGHTS).name_at(n) for n in range(7)] + [after.name_at(n) for n in range(7, 16)]
    for name in own:
        samples = [row.sample for batch, its in zip(rows, names, strict=True) if its == name for row in batch]
        assert samples == list(range(len(samples))) != []


def test_finite_loaders_give_every_batch_once(source):
    own = loaders(source.select(range(6, 13)), num_epochs=2)
    alternate = pipeline.Alternate(own)
    batches = iter(alternate)
    found = list(batches)
    assert len(found) == len(alternate) == sum(map(len, own.values()))
    for name, loader in own.items():
        assert_same(join([batch for n, batch in enumerate(found) if alternate.name_at(n) == name]), join(list(loader)))
    ended = iter(alternate)
    ended.set_state(batches.get_state())
    assert list(ended) == list(alternate.iter_from(10**6)) == []
    with pytest.raises(IndexError):
        alternate.name_at(len(alternate))


def test_global_arrays_are_saved_with_orbax(source, tmp_path):
    sharding = NamedSharding(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1]), PartitionSpec("data"))
    plain, own = pipeline.Alternate(loaders(source)), loaders(source, sharding=sharding)
    batches = iter(pipeline.Alternate(own | {"single": plain.loaders["single"]}))
    for step, batch in enumerate(take(batches, 6)):
        assert isinstance(batch["code"], np.ndarray if plain.name_at(step) == "single" else jax.Array)
        assert np.array_equal(batch["code"], plain.batch_at(step)["code"])
    with ocp.CheckpointManager(tmp_path) as manager, iter(plain) as restored:
        manager.save(6, args=ocp.args.Composite(data=pipeline.IteratorSave(batches)))
        manager.wait_until_finished()
        manager.restore(6, args=ocp.args.Composite(data=pipeline.IteratorRestore(restored)))
        assert_same(next(restored), plain.batch_at(6))


def test_nine_loaders_have_the_threads_of_one(source):
    def threads(dataset):
        before = set(threading.enumerate())
        with iter(dataset) as batches:
            take(batches, 30)
            return Counter(own.name.rstrip("0123456789") for own in set(threading.enumerate()) - before)

    nine = {str(length): pipeline.Loader(source, length, 4, num_threads=2) for length in range(1, 10)}
    assert 0 < sum(threads(pipeline.Alternate(nine)).values()) <= 2 + 2  # readers, and those that look ahead
    assert not threads(pipeline.Alternate(nine | {"0": pipeline.Loader(source, 1, 4, num_threads=0)}))


def test_spare_memory_of_many_sizes_keeps_to_one_budget():
    recycler, sizes = buffers.Recycler(2, most_spare=3 << 20), [(1 << 20) + 4096 * n for n in range(9)]
    kept = recycler.empty((5 << 20,), np.dtype(np.uint8), 5 << 20)
    for size in sizes * 2:
        recycler.empty((size,), np.dtype(np.uint8), size)
    held = [len(memory) for leases in recycler._by_size.values() for memory, _ in leases]
    assert kept.nbytes in held and 2 << 20 < sum(held) - kept.nbytes <= (3 << 20) + max(sizes)


def test_an_error_leaves_the_state_at_its_batch(source):
    failing = [False]

    def check(sample):
        if failing[0]:
            raise KeyError("once")
        return sample

    alternate = pipeline.Alternate(
        {"a": pipeline.Loader(source, 1, 2, transforms=[check]), "b": pipeline.Loader(source, 2, 2)}
    )
    failing[0], batches = True, iter(alternate)
    with pytest.raises(KeyError):
        take(batches, 3)
    failing[0], step = False, batches.step
    assert alternate.name_at(step) == "a"
    assert_same(next(batches), alternate.batch_at(step))


def test_map_joins_every_loader(source):
    alternate = pipeline.Alternate(loaders(source), WEIGHTS, 2)
    mapped = alternate.map(pipeline.Cast("code", "float32"))
    assert mapped.name_at(5) == alternate.name_at(5) and mapped.batch_at(5)["code"].dtype == np.float32
    assert take(alternate.map(len), 1) == [len(alternate.batch_at(0))]


def test_what_cannot_work_is_refused(source):
    own, finite = loaders(source), loaders(source, num_epochs=1)
    state, batches = pipeline.Alternate(own).iter_from(5).get_state(), iter(pipeline.Alternate(own))
    for call, message in [
        (lambda: pipeline.Alternate(list(own.values())), "a dict of at least one Loader"),
        (lambda: pipeline.Alternate({"a": source}), "maps names to Loaders"),
        (lambda: pipeline.Alternate(own, {"long": 1}), "weights lacks"),
        (lambda: pipeline.Alternate(finite, WEIGHTS), "leave out the weights"),
        (lambda: pipeline.Alternate(own | {"long": finite["long"]}), "to all, or to none"),
        (lambda: iter(own["long"]).set_state(state), "state of an Alternate"),
        (lambda: batches.set_state(state["loaders"]["long"]), "An Alternate's state has"),
        (lambda: batches.set_state(state | {"seed": 1}), "differs in the seed"),
        (lambda: batches.set_state(state | {"step": -1}), "step"),
        (lambda: iter(pipeline.Alternate({"a": own["long"]})).set_state(state), "continues the loaders"),
        (lambda: iter(pipeline.Alternate(own | {"long": own["short"]})).set_state(state), "The loader 'long'"),
    ]:
        with pytest.raises(pipeline.UsageError, match=message):
            call()
    assert batches.step == 0
