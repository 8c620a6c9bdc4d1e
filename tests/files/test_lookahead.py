"""Fetching ahead of the threads that decode: from a server, a slow mount and a disk."""

import itertools
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline import Loader, Window
from pipeline.files import disks, hedging, retry
from pipeline.files.storage import readahead
from pipeline.files.storage.disk import DiskStorage
from pipeline.store.read import fetcher
from pipeline.store.read.shards import ShardBytes
from tests.helpers import LENGTHS, assert_same, coded, take, write, write_coded

pytestmark = [
    pytest.mark.stress,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]

WINDOW = Window(3, stride=2, offsets={"action": [-1, 30]}, pad="zero")


@pytest.fixture
def both(tmp_path, web):
    """Makes a dataset, and gives it as a local source and as a served one."""

    def make(codec="raw", lengths=LENGTHS):
        local = write_coded(tmp_path / codec, lengths, (16, 16), codecs={"video": codec}, shard_size=20_000)
        return local, pipeline.EpisodeSource(f"s3://{codec}", storage_options=web.options)

    return make


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("codec", ["raw", "zstd", "h264"])
def test_it_changes_no_batch_and_makes_no_request_twice(web, both, codec):
    local, served = both(codec)
    expected = list(Loader(local, WINDOW, 4, num_epochs=1, num_threads=0))
    assert_same(list(Loader(served, WINDOW, 4, num_epochs=1, num_threads=0)), expected)
    on_demand, web.requests = web.ranges, []
    with iter(Loader(served, WINDOW, 4, num_epochs=1)) as iterator:
        assert_same(list(iterator), expected)
    assert sorted(web.ranges) == sorted(on_demand)
    assert iterator.stats().bytes_read == sum(stop - start for _, start, stop in on_demand)


@pytest.mark.parametrize("codec", ["zstd", "h264"])
def test_every_stage_is_fetched_while_the_only_thread_is_busy(web, both, gate, codec):
    _, served = both(codec)
    list(Loader(served, 1, 2, num_epochs=1, num_threads=0))
    needed, web.requests, blocks = sorted(web.ranges), [], False

    def busy(sample):
        return gate.wait() and sample if blocks else sample

    iterator = iter(Loader(served, 1, 2, num_epochs=1, num_threads=1, transforms=[busy]))
    web.requests, blocks = [], True
    iterator.start_prefetch()
    until(lambda: sorted(web.ranges) == needed)
    gate.set()
    iterator.close()


def test_views_and_mixtures_are_fetched_ahead_too(web, both, gate):
    local, served = both()

    def loader(source):
        parts = {"a": pipeline.concat([source.select([5]), local]), "b": source.select([6, 10]).join(source)}
        return Loader(pipeline.Mixture(parts, {"a": 1, "b": 3}), 1, 8, fields="code", num_threads=1)

    web.on_shards(lambda: gate.wait() and None)
    with iter(loader(served)) as iterator:
        iterator.start_prefetch()
        until(lambda: len(web.requests) >= 100)
        gate.set()
        assert_same(take(iterator, 3), take(loader(local), 3))


def test_hundreds_of_requests_are_in_flight_and_again_after_set_state(web, both, gate):
    local, served = both()
    loader = Loader(served, 1, 8, fields="code", num_threads=1)
    web.on_shards(lambda: gate.wait() and None)
    with iter(loader) as iterator:
        for step in (0, 1000):
            iterator.set_state(loader.iter_from(step).get_state())  # it must not wait for the answers
            web.requests = []
            iterator.start_prefetch()
            until(lambda: len(web.requests) >= 200)
        gate.set()
        assert_same(next(iterator), Loader(local, 1, 8, fields="code").batch_at(1000))


@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_it_stays_within_its_bytes(tmp_path, web, monkeypatch, codec):
    noise = np.random.default_rng(0).integers(0, 256, (8, 4, 64, 64, 3), np.uint8)
    write(tmp_path / "noise", [{"video": video} for video in noise], codecs={"video": codec})
    step_bytes = 2 * noise[0].nbytes
    monkeypatch.setattr(fetcher, "MOST_BYTES", 5 * step_bytes)
    served = pipeline.EpisodeSource("s3://noise", storage_options=web.options)

    def steps_fetched():
        return sum(stop - start for _, start, stop in web.ranges) // step_bytes

    with iter(Loader(served, 4, 2, num_threads=1, prefetch=1)) as iterator:
        for taken in (1, 2, 3):
            next(iterator)
            until(lambda taken=taken: steps_fetched() >= taken + 4)
            time.sleep(0.05)
            assert steps_fetched() <= taken + 1 + 5


def test_steps_far_larger_than_those_before_stay_within_its_bytes_too(tmp_path, web, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (8, 1, 128, 128, 3), np.uint8)
    videos = np.concatenate([np.zeros_like(noise), noise])
    write(tmp_path / "uneven", [{"video": video} for video in videos], codecs={"video": "zstd"})
    monkeypatch.setattr(fetcher, "MOST_BYTES", int(2.5 * noise[0].nbytes))
    served = pipeline.EpisodeSource("s3://uneven", storage_options=web.options)

    def noisy_steps_fetched():
        return sum(stop - start >= noise[0].nbytes for _, start, stop in web.ranges)

    with iter(Loader(served, 1, 1, shuffle=False, num_epochs=1, num_threads=1, prefetch=1)) as iterator:
        batches = take(iterator, 4)
        until(lambda: noisy_steps_fetched() >= 2)
        time.sleep(0.1)
        assert noisy_steps_fetched() == 2
        assert_same(np.concatenate([batch["video"] for batch in [*batches, *iterator]]), videos)


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("codec", ["raw", "zstd"])
def test_a_batch_larger_than_its_bytes_is_held_a_piece_at_a_time(tmp_path, web, monkeypatch, codec, threads):
    def add(source, extents, real=ShardBytes.add):
        size = sum(extent.stop - extent.start for extent in extents)
        changes.append(size)
        weakref.finalize(source, changes.append, -size)
        real(source, extents)

    noise = np.random.default_rng(0).integers(0, 256, (4, 2, 64, 64, 3), np.uint8)
    local, changes = write(tmp_path / "noise", [{"video": video} for video in noise], codecs={"video": codec}), []
    monkeypatch.setattr(fetcher, "MOST_BYTES", budget := 40 * noise[0, 0].nbytes)
    monkeypatch.setattr(ShardBytes, "add", add)
    served = pipeline.EpisodeSource("s3://noise", storage_options=web.options)
    settings = {"transforms": [pipeline.RandomResizedCrop("video", 8)], "num_threads": threads}
    assert_same(*(take(Loader(source, 1, 100, **settings), 2) for source in (served, local)))
    assert budget / 4 < np.cumsum(changes).max() <= 1.1 * budget


@pytest.mark.parametrize("call", ["close", "set_state"])
def test_an_outage_does_not_hold_up(tmp_path, web, monkeypatch, call):
    """A column is read by the thread itself, and not fetched ahead."""
    write(tmp_path / "d", [({"x": [1]}, {"level": 1})])
    monkeypatch.setenv(retry.SWITCH, "600")
    iterator = iter(Loader(pipeline.EpisodeSource("s3://d", storage_options=web.options), 1, 1, num_threads=1))
    web.hook = lambda request: "503 SlowDown" if "/index" in request.path else None
    web.requests = []
    iterator.start_prefetch()
    until(lambda: any("/index" in request.path for request in web.requests))
    began = time.monotonic()
    iterator.close() if call == "close" else iterator.set_state(iterator.get_state())
    assert time.monotonic() - began < 60


def test_an_outage_does_not_hold_up_close_while_another_thread_waits_in_next(web, both, monkeypatch):
    monkeypatch.setenv(retry.SWITCH, "600")
    iterator = iter(Loader(both()[1], 1, 1, fields="code", num_threads=1))
    web.on_shards(lambda: "503 SlowDown")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(next, iterator)
        until(lambda: web.ranges)
        iterator.close()
        assert isinstance(waiting.exception(), InterruptedError)


def test_a_step_larger_than_its_bytes_is_still_read(both, monkeypatch):
    monkeypatch.setattr(fetcher, "MOST_BYTES", 1)
    assert_same(*(take(Loader(source, WINDOW, 2), 3) for source in both("zstd")))


def test_damage_is_reported_at_its_own_step(tmp_path, both):
    local, served = both("zstd", [4] * 6)
    last = sorted((tmp_path / "zstd").glob("shard-*"))[-1]
    with open(last, "r+b") as file:
        file.seek(int(local.table.segments[0].datasets.table["offset"][-1]) + 24)  # past the block's header
        file.write(b"x" * 2000)
    with iter(Loader(served, 4, 1, shuffle=False, num_epochs=1)) as iterator:
        assert [batch["code"][0, 0] for batch in take(iterator, 5)] == [1000, 2000, 3000, 4000, 5000]
        with pytest.raises(pipeline.DataError, match="episode 5.*checksum"):
            next(iterator)


def test_an_outage_that_is_given_up_keeps_the_state(web, both, monkeypatch):
    local, served = both()
    monkeypatch.setenv(retry.SWITCH, "0")
    web.on_shards(lambda: "503 SlowDown")
    with iter(Loader(served, 1, 4, num_epochs=1)) as iterator:
        with pytest.raises(OSError, match="episode.*503"):
            next(iterator)
        web.reset()
        assert_same(list(iterator), list(Loader(local, 1, 4, num_epochs=1)))


def test_a_refusal_is_reported_at_its_own_step(tmp_path, web):
    write(tmp_path / "d", [{"x": np.full((1, 4096), episode, np.uint8)} for episode in range(16)], shard_size=1)
    iterator = iter(Loader(pipeline.EpisodeSource("s3://d", storage_options=web.options), 1, 1, shuffle=False))
    web.hook = lambda request: "403 AccessDenied" if "-00007-" in request.path else None
    assert [batch["x"].max() for batch in take(iterator, 7)] == list(range(7))
    with pytest.raises(PermissionError):
        next(iterator)


def test_an_outage_is_waited_out_only_once_for_batches_that_are_read_together(web, both, monkeypatch):
    monkeypatch.setenv(retry.SWITCH, "0")
    loader = Loader(both(lengths=[1] * 8)[1], 1, 1, fields="code", num_epochs=1, num_threads=1)
    web.hook, read_alone = lambda request: "503 SlowDown", []
    monkeypatch.setattr(loader.chain, "batch", read_alone.append)
    with iter(loader) as iterator, pytest.raises(OSError, match="Gave up"):
        next(iterator)
    assert (loader.prefetch, read_alone) == (8, [])


def test_a_straggler_is_overtaken(web, both, gate, monkeypatch):
    monkeypatch.setattr(hedging, "SOONEST", 0.05)
    monkeypatch.setattr(retry, "LONGEST_STALL", 600)
    monkeypatch.setattr(retry, "SHORTEST_STALL", 600)
    (local, served), arrivals = both(), itertools.count()
    web.on_shards(lambda: gate.wait(60) and None if next(arrivals) == 3 else None)
    began = time.monotonic()
    assert_same(*(list(Loader(source, 1, 4, fields="code", num_epochs=4)) for source in (served, local)))
    assert time.monotonic() - began < 60, "it waited for the answer that was held back"


@pytest.mark.parametrize("is_slow", [True, False])
def test_a_mount_is_read_from_many_threads_if_it_is_slow(both, monkeypatch, is_slow):
    (local, _), together, real = both("zstd"), threading.Barrier(16, timeout=30), DiskStorage._read
    calls, expected = itertools.count(), take(Loader(local, WINDOW, 4, num_threads=0), 9)

    def read(*arguments):
        if next(calls) < together.parties:
            together.wait()
        return real(*arguments)

    monkeypatch.setattr(disks, "is_a_disk", lambda directory: False)
    monkeypatch.setattr(readahead, "_SLOW", 0 if is_slow else 60)
    monkeypatch.setattr(DiskStorage, "_read", read)
    with iter(Loader(pipeline.EpisodeSource(local.path), WINDOW, 4, num_threads=1)) as iterator:
        assert_same(take(iterator, 9), expected)
    assert (next(calls) > 0) == is_slow


@pytest.fixture
def advised(monkeypatch):
    """The (path, start, stop) of all advice, on what passes for a disk."""
    found = []

    def record(descriptor, start, size, kind):
        found.append((os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")), start, start + size))

    monkeypatch.setattr(disks, "is_a_disk", lambda directory: True)
    monkeypatch.setattr(disks, "is_in_memory", lambda directory: False)
    monkeypatch.setattr(os, "posix_fadvise", record)
    return found


@pytest.mark.parametrize("codec", ["raw", "zstd", "h264"])
def test_a_disk_is_advised_of_the_pages_that_will_be_read(web, both, advised, monkeypatch, codec):
    def pages(ranges):
        return {
            (os.path.basename(path), n) for path, start, stop in ranges for n in range(start >> 12, (stop + 4095) >> 12)
        }

    local, served = both(codec)
    monkeypatch.setattr(readahead, "_blocks_read", itertools.count().__next__)
    assert_same(*(list(Loader(source, Window(3, pad="edge"), 2, num_epochs=1)) for source in (local, served)))
    assert pages(advised) == pages(web.ranges)


def test_advice_stops_while_all_is_cached_and_resumes_when_it_is_not(tmp_path, advised, monkeypatch):
    # Advice is decided when a read is begun, and is only sure to have been given once its batch is taken.
    blocks, beyond_look_ahead = 0, 100
    monkeypatch.setattr(readahead, "_blocks_read", lambda: blocks)
    with iter(Loader(write(tmp_path, [coded(0, 9)]), 1, 256, fields="code", num_threads=1)) as iterator:
        take(iterator, beyond_look_ahead)
        assert advised
        advised.clear()
        take(iterator, beyond_look_ahead)
        assert not advised
        blocks = 8
        take(iterator, beyond_look_ahead)
        assert advised
