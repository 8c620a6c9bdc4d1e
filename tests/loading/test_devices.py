import pickle
import threading

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import pipeline
from pipeline import Loader
from pipeline.loading.devices import x64
from tests.helpers import assert_same, take, write


@pytest.fixture
def sharding():
    return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))


def test_numbers_go_to_the_device_and_text_stays(long_enough, sharding):
    settings = {"fields": ["video", "title", "level"], "num_epochs": 1}
    for given in (sharding, SingleDeviceSharding(jax.devices()[0])):
        loader = Loader(long_enough, 4, 4, sharding=given, **settings)
        for batch, host in zip(loader, Loader(long_enough, 4, 4, **settings), strict=True):
            assert batch["video"].sharding == batch["_valid"].sharding == given
            assert isinstance(batch["title"], np.ndarray)
            assert_same(jax.device_get(batch), {**host, "level": host["level"].astype(np.int32)})
        assert isinstance(loader.batch_at(0)["video"], jax.Array)


@pytest.mark.parametrize("value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e300)])
def test_a_value_that_32_bits_cannot_hold_is_an_error(tmp_path, sharding, value):
    source = write(tmp_path, [{"stamp": np.full(2, value)}, {"stamp": np.zeros(3, value.dtype)}])
    with pytest.raises(pipeline.DataError, match=r"'stamp'.*jax_enable_x64"):
        Loader(source.select([0]), 2, 1, sharding=sharding)
    iterator = iter(Loader(source, 2, 1, shuffle=False, sharding=sharding))  # it tries the longest episode
    with pytest.raises(pipeline.DataError, match=r"'stamp'.*jax_enable_x64"):
        next(iterator)
    assert iterator.sample == 0


@pytest.mark.parametrize(
    ("stamps", "window"),
    [
        (1.7e9 + np.arange(40) / 10, 8),
        (1.7e9 + 0.7 + np.arange(40) / 10, 1),
        (1.7e12 + np.arange(40.0) * 33, 2),
        (1.7e9 + np.arange(40) / 10, pipeline.Window(64, pad="zero")),
        (5e5 + np.arange(40) / 30, 8),
        (np.stack([np.linspace(-1, 1, 40), 1.7e9 + np.arange(40) / 10], axis=1), 8),
    ],
    ids=["seconds", "one step", "milliseconds", "padded", "since boot", "a column"],
)
def test_timestamps_that_would_run_together_are_refused(tmp_path, sharding, stamps, window):
    source = write(tmp_path, [{"stamp": stamps}])
    with pytest.raises(pipeline.DataError, match=r"'stamp'.*cannot tell apart"):
        Loader(source, window, 2, sharding=sharding)
    exact = Loader(source, window, 2).batch_at(0)["stamp"]
    rounded = Loader(source, window, 2, sharding=sharding, transforms=[pipeline.Cast("stamp", "float32")])
    assert_same(np.asarray(rounded.batch_at(0)["stamp"]), exact.astype(np.float32))
    relative = Loader(
        source, window, 2, sharding=sharding, transforms=[lambda x: {"since": x["stamp"] - x["stamp"][0]}]
    )
    assert_same(np.asarray(relative.batch_at(0)["since"]), (exact - exact[:, :1]).astype(np.float32))
    with x64(True):
        assert_same(np.asarray(Loader(source, window, 2, sharding=sharding).batch_at(0)["stamp"]), exact)


@pytest.mark.parametrize("window", [1, 2, 16])
def test_ordinary_float64_values_are_rounded(tmp_path, sharding, window):
    noise = np.random.default_rng(0).normal(size=(200, 6))
    values = noise * [1, 1e-12, 1e5, 0, 1e-300, 30] + [0, 1, 1e6, 50_000.123, 0, 3e4]
    values[7, 0], values[9, 2] = np.nan, np.inf
    source = write(tmp_path, [{"action": values}])
    for step in range(20):
        found, exact = (Loader(source, window, 4, sharding=own).batch_at(step)["action"] for own in (sharding, None))
        assert_same(np.asarray(found), exact.astype(np.float32))


def test_keys_that_a_transform_adds_are_sharded_over_time(python, source):
    code = """
        import sys, jax, numpy as np, pipeline, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 4)
        sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "time")), P("data", "time"))
        source = pipeline.EpisodeSource(sys.argv[1]).select([4, 5])
        def made(x):
            return {
                "target": x["video"] / 255, "half": x["video"][::2] / 255, "nested": {"sum": x["action"].sum(axis=1)},
                "first": x["action"][0], "tokens": np.arange(6), "marked": np.arange(6),
                "_mask/marked": np.ones(6, bool), "vector": np.arange(8), "_mask/vector": True,
            }
        mixture = pipeline.Mixture({"a": source}, transforms={"a": [lambda x: {"target": x["video"] / 255}]})
        assert pipeline.Loader(mixture, 8, 2, sharding=sharding).batch_at(0)["target"].sharding.spec[1] == "time"
        batch = pipeline.Loader(source, 8, 2, sharding=sharding, transforms=[made]).batch_at(0)
        held = jax.tree.map(lambda value: value.addressable_shards[0].data.shape[1:2], batch)
        assert held == {
            "target": (4,), "half": (2,), "nested": {"sum": (4,)}, "first": (2,), "tokens": (6,), "marked": (3,),
            "_mask/marked": (3,), "vector": (8,), "_mask/vector": (),
        }, held
        with pytest.raises(pipeline.UsageError, match="'next'.*not divisible"):
            pipeline.Loader(source, 8, 2, sharding=sharding, transforms=[lambda x: {"next": x["video"][1:] / 255}])
    """
    assert python.run(code, source.path).err == ""


def test_transfers_run_ahead_in_another_thread_and_are_not_counted(long_enough, sharding, monkeypatch):
    real, transfers, threads = jax.make_array_from_callback, threading.Semaphore(0), set()

    def watched(*arguments):
        threads.add(threading.current_thread())
        transfers.release()
        return real(*arguments)

    monkeypatch.setattr(jax, "make_array_from_callback", watched)
    with iter(Loader(long_enough, 4, 2, fields="video", sharding=sharding, prefetch=8)) as iterator:
        next(iterator)
        assert all(transfers.acquire(timeout=30) for _ in range(3))
        assert iterator.get_state()["sample"] == 2
    assert not transfers.acquire(blocking=False)
    assert threading.current_thread() not in threads


def test_several_devices_with_time_major_and_a_bad_batch_size(python, source):
    code = """
        import sys, jax, numpy as np, pipeline, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 4)
        mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "time"))
        def loader(window, size, **settings):
            source = pipeline.EpisodeSource(sys.argv[1]).select([4, 5])
            return pipeline.Loader(source, window, size, transforms=[pipeline.TimeMajor()], **settings)
        batch = next(iter(loader(4, 6, sharding=NamedSharding(mesh, P("data")))))
        assert (batch["video"].sharding.spec, batch["level"].sharding.spec) == (P(None, "data"), P("data"))
        assert np.array_equal(batch["video"], loader(4, 6).batch_at(0)["video"])
        with pytest.raises(pipeline.UsageError, match="global_batch_size 5"):
            loader(4, 5, sharding=NamedSharding(mesh, P("data")))
        with pytest.raises(pipeline.UsageError, match="'video'"):
            loader(3, 6, sharding=NamedSharding(mesh, P("data", "time")))
        left_open = iter(loader(4, 6, sharding=NamedSharding(mesh, P("data"))))
        next(left_open)
    """
    assert python.run(code, source.path).err == ""


def test_a_users_key_with_time_first_is_sharded_by_its_rows(long_enough, sharding):
    transforms = [lambda sample: {"made": sample["action"] * 2}, pipeline.TimeMajor("made")]
    batch = Loader(long_enough, 4, 2, sharding=sharding, transforms=transforms).batch_at(0)
    assert (batch["made"].shape, batch["made"].sharding.spec) == ((4, 2, 2), PartitionSpec(None, "data"))


def test_an_asynchronous_save_keeps_the_state_at_its_call(tmp_path, long_enough):
    loader = Loader(long_enough, 4, 2)
    iterator, restored = loader.iter_from(5), iter(loader)
    with ocp.CheckpointManager(tmp_path) as manager:
        args = pipeline.IteratorSave(iterator)
        next(iterator)
        manager.save(0, args=args)
        expected = take(iterator, 3)
        manager.wait_until_finished()
        manager.restore(0, args=pipeline.IteratorRestore(restored))
    assert_same(take(restored, 3), expected)


@pytest.mark.parametrize("restore", [pipeline.IteratorRestore, grain.checkpoint.CheckpointRestore])
def test_an_old_data_loader_checkpoint_points_to_iter_from(tmp_path, long_enough, restore):
    old = iter(grain.DataLoader(data_source=[1, 2], sampler=grain.samplers.IndexSampler(2)))
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(old)))
    with ocp.CheckpointManager(tmp_path) as manager, pytest.raises(pipeline.UsageError, match="iter_from"):
        manager.restore(0, args=ocp.args.Composite(data=restore(iter(Loader(long_enough, 4, 2)))))


def test_a_loader_with_a_sharding_can_be_pickled(long_enough, sharding):
    for given in (sharding, SingleDeviceSharding(jax.devices()[0])):
        loader = Loader(long_enough, 4, 2, sharding=given)
        batch = next(iter(pickle.loads(pickle.dumps(loader))))
        assert batch["video"].sharding == given
        assert_same(jax.device_get(batch), jax.device_get(loader.batch_at(0)))


@pytest.mark.parametrize("threads", [0, 2])
def test_transfers_pass_the_transfer_guard(long_enough, sharding, threads):
    before = jax.config.jax_transfer_guard
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        batch = next(iter(Loader(long_enough, 4, 2, sharding=sharding, num_threads=threads)))
    finally:
        jax.config.update("jax_transfer_guard", before)
    assert_same(np.asarray(batch["video"]), Loader(long_enough, 4, 2).batch_at(0)["video"])


def test_the_threads_follow_the_callers_x64_setting(long_enough, sharding):
    def through_jax(sample):
        return {"code": sample["code"], "bits": np.int8(jax.numpy.asarray(sample["code"]).dtype.itemsize * 8)}

    with iter(Loader(long_enough, 4, 2, sharding=sharding, num_threads=2)) as iterator:
        with x64(True):
            assert next(iterator)["code"].dtype == np.int64
        assert next(iterator)["code"].dtype == np.int32
        assert iterator.sample == 4
    with x64(True):
        assert next(iter(Loader(long_enough, 4, 1, transforms=[through_jax], num_threads=2)))["bits"].tolist() == [64]


@pytest.mark.parametrize("also_ours", [False, True])
def test_a_trainer_with_its_own_handler_registry_saves_and_restores(tmp_path, long_enough, also_ours):
    def manager():
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for args in (grain.checkpoint.CheckpointSave, grain.checkpoint.CheckpointRestore):
            registry.add("data", args, grain.checkpoint.CheckpointHandler)
        for args in (pipeline.IteratorSave, pipeline.IteratorRestore) if also_ours else ():
            registry.add("data", args, pipeline.checkpoint.IteratorHandler)
        return ocp.CheckpointManager(tmp_path, handler_registry=registry)

    loader = Loader(long_enough, 4, 2)
    with manager() as saving:
        saving.save(3, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(loader.iter_from(3))))
        saving.save(5, args=ocp.args.Composite(data=pipeline.IteratorSave(loader.iter_from(5))))
    (tmp_path / "3/data/process_0-of-1.json").rename(tmp_path / "3/data/process_0-of-2.json")  # another host count
    for step in (3, 5):
        with manager() as restoring, iter(loader) as iterator:
            restoring.restore(step, args=ocp.args.Composite(data=pipeline.IteratorRestore(iterator)))
            assert_same(next(iterator), loader.batch_at(step))


def test_every_source_of_a_mixture_is_tried_when_the_loader_is_built(tmp_path):
    sources = {
        name: write(tmp_path / name, [{"time": first + np.arange(9) / 30}]) for name, first in [("a", 0), ("b", 1.7e9)]
    }
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    with pytest.raises(pipeline.DataError, match="cannot tell apart"):
        pipeline.Loader(pipeline.Mixture(sources), 4, 2, sharding=sharding)
