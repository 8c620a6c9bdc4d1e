"""The local cache, in front of a server that counts requests."""

import contextlib
import errno
import fcntl
import functools
import os
import pickle
import shutil
import signal
import stat
import struct

import numpy as np
import pytest

import pipeline
from pipeline import Loader
from pipeline.files import cache, copies
from pipeline.files.storage import cached as caching
from tests.helpers import assert_same, run_python, shards_of, write

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


def write_noise(path, seed=0, codec="raw", **settings):
    videos = np.random.default_rng(seed).integers(0, 256, (6, 24, 48, 48, 3), np.uint8)
    episodes = [{"video": video, "step": np.arange(24) + seed} for video in videos]
    return write(path, episodes, codecs={"video": codec}, shard_size=400_000, **settings)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda codec: write_noise(tmp_path_factory.mktemp(codec), codec=codec).path)


@pytest.fixture
def codec():
    return "raw"


@pytest.fixture
def local(tmp_path, written, codec):
    """A copy of its own for each test, which may damage it."""
    return pipeline.EpisodeSource(shutil.copytree(written(codec), tmp_path / "data"))


@pytest.fixture
def cached(tmp_path, web):
    def open_source(name="data", size="1GiB"):
        web.reset()
        settings = {"storage_options": web.options, "cache": tmp_path / "cache", "cache_size": size}
        return pipeline.EpisodeSource(f"s3://{name}", **settings)

    return open_source


def epoch(source, seed=0, **settings):
    return list(Loader(source, 2, 3, seed=seed, **{"num_epochs": 1, **settings}))


def entries(tmp_path):
    return sorted((tmp_path / "cache").rglob("*.shard"))


def held(tmp_path):
    return sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("codec", ["raw", "zstd", "h264"])
def test_later_epochs_take_other_windows_without_a_request(web, local, cached, threads):
    assert_same(epoch(cached(), num_threads=threads), epoch(local))
    assert web.ranges
    again = pickle.loads(pickle.dumps(cached()))
    assert_same(epoch(again, seed=1, num_threads=threads), epoch(local, seed=1))
    assert_same(list(again), list(local))
    assert web.ranges == []


def test_nothing_is_fetched_twice_nor_a_field_that_is_not_read(tmp_path, web, local, cached):
    size = sum(file.stat().st_size for file in (tmp_path / "data").glob("shard-*"))
    assert_same(epoch(cached(), fields="step"), epoch(local, fields="step"))
    assert sum(stop - start for _, start, stop in web.ranges) < size / 3
    epoch(cached(), num_epochs=20)
    assert sum(stop - start for _, start, stop in web.ranges) < 1.1 * size


def test_a_long_episode_comes_in_pieces(web, local, cached, monkeypatch):
    monkeypatch.setattr(caching, "_LARGEST_WHOLE", 4 * copies.BLOCK)
    monkeypatch.setattr(caching, "_PIECE", 2 * copies.BLOCK)
    source = cached()
    for _ in range(2):
        assert_same(source.read(2, 9, 11, "video"), local.read(2, 9, 11, "video"))
    ((_, start, stop),) = web.ranges
    assert stop - start <= 4 * copies.BLOCK


@pytest.mark.parametrize("size", [100, 300_000, "0.7MB"])
def test_a_small_cache_stays_under_its_size_and_still_helps(tmp_path, web, local, cached, size):
    limit = 700_000 if size == "0.7MB" else size
    for seed in range(2):
        assert_same(epoch(cached(size=size), seed), epoch(local, seed))
        assert 0.9 * limit - copies.BLOCK <= held(tmp_path) <= limit
    assert (len(web.ranges) < 6 * 2) == (limit > copies.BLOCK)


def test_a_smaller_size_shrinks_it(tmp_path, local, cached):
    epoch(cached())
    assert_same(epoch(cached(size=600_000)), epoch(local))
    assert 0 < held(tmp_path) <= 600_000


def test_an_idle_dataset_makes_room_but_one_in_use_does_not(tmp_path, web, local, cached):
    other, size = write_noise(tmp_path / "other", seed=1), 1_500_000
    first = cached(size=size)
    list(first)
    assert_same(epoch(cached("other", size)), epoch(other))
    web.reset()
    list(first)
    assert web.ranges == []
    first.close()
    epoch(cached("other", size))
    assert_same(epoch(cached("other", size), 1), epoch(other, 1))
    assert web.ranges == [] and held(tmp_path) <= size


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("harm", ["zeros", "ones", "truncated", "removed"])
@pytest.mark.parametrize("codec", ["zstd"])
def test_a_damaged_entry_is_fetched_again(tmp_path, web, local, cached, harm, is_open):
    source = cached()
    list(source), list(source)
    for entry in entries(tmp_path):
        with open(entry, "r+b") as file:
            length = entry.stat().st_size
            file.truncate(length // 2) if harm == "truncated" else file.write(bytes([harm == "ones"]) * (length - 9))
    if harm == "removed":
        shutil.rmtree(tmp_path / "cache")
    assert_same(epoch(source if is_open else cached()), epoch(local))
    source.close()
    list(cached())
    assert_same(list(cached()), list(local))
    assert web.ranges == []


def test_damage_at_the_source_is_reported_and_not_kept(tmp_path, local, cached):
    shard, expected = next((tmp_path / "data").glob("shard-*-*-00000-*")), local.read(0)
    intact = shard.read_bytes()
    shard.write_bytes(intact[:20_000] + b"damage" + intact[20_006:])
    with pytest.raises(pipeline.DataError, match="s3://data/shard.*episode 0.*checksum"):
        cached().read(0)
    shard.write_bytes(intact)
    assert_same(cached().read(0), expected)


def test_a_replaced_dataset_gets_its_own_bytes_and_a_grown_one_keeps_them(tmp_path, web, local, cached):
    list(cached())
    new = write_noise(tmp_path / "data", seed=1, overwrite=True)
    assert_same(list(cached()), list(new))
    grown = write_noise(tmp_path / "data", seed=2, append=True)
    assert_same(list(cached().select(np.arange(6))), list(grown)[:6])
    assert web.ranges == []


def test_a_replaced_dataset_with_the_same_first_shard_gets_the_room_of_the_others(tmp_path, web, local, cached):
    episodes = list(local)
    with contextlib.closing(cached()) as old:
        list(old)
    size = held(tmp_path)
    changed = episodes[:3] + [episode | {"video": ~episode["video"]} for episode in episodes[3:]]
    new = write(tmp_path / "other", changed, shard_size=400_000)
    assert shards_of(new.path)[0].name == shards_of(local.path)[0].name
    list(cached("other", size))
    assert_same(list(cached("other", size)), changed)
    assert web.ranges == [] and held(tmp_path) <= size


@pytest.mark.parametrize("failing", ["pwrite", "pread", "makedirs"])
def test_a_failing_disk_costs_one_warning(local, cached, monkeypatch, failing):
    def fail(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = epoch(local, num_epochs=3)
    monkeypatch.setattr(os, failing, fail)
    with pytest.warns(RuntimeWarning, match="cache.*No space") as seen:
        assert_same(epoch(cached(), num_epochs=3), expected)
    assert sum(warning.category is RuntimeWarning for warning in seen) == 1


def test_a_suspended_process_that_holds_its_lock_stops_no_other(tmp_path, local, cached, monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE", 0.05)
    (tmp_path / "cache").mkdir()
    with open(tmp_path / "cache" / "episodes.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.warns(RuntimeWarning, match="cache.*keeps episodes.lock locked"):
            assert_same(cached().read(0), local.read(0))
        monkeypatch.setattr(cache, "_PATIENCE", 3600)  # it is not waited for a second time
        assert_same(cached().read(5), local.read(5))
    assert not entries(tmp_path)
    cached().read(0)
    assert entries(tmp_path)


def test_processes_share_it_and_a_kill_in_a_write_loses_only_that(tmp_path, web, local, cached):
    code = f"""
        import os, signal, pipeline
        source = pipeline.EpisodeSource("s3://data", storage_options={web.options!r}, cache={str(tmp_path / "cache")!r})
        source.read(0)
        real = os.pwrite
        os.pwrite = lambda file, data, at: real(file, data[:999], at) and os.kill(os.getpid(), signal.SIGKILL)
        source.read(5, fields="video")
    """
    source = cached()
    source.read(1, fields="step")  # it learns what is cached before the other process adds to that
    run_python(code, status=-signal.SIGKILL)
    web.reset()
    assert_same(source.read(0), local.read(0))
    assert web.ranges == []
    assert_same(source.read(5, fields="video"), local.read(5, fields="video"))
    assert len(web.ranges) == 1


def test_a_forked_child_keeps_its_hold_when_the_parent_lets_go(tmp_path):
    code = f"""
        import os
        from pipeline.files.cache import Cache, Shelf
        cache, sizes = Cache({str(tmp_path / "cache")!r}, 150_000), {{"shard": 100_000}}
        shelf, (wait, go) = Shelf(cache, "a", sizes), os.pipe()
        shelf.admit(sizes)
        if not (child := os.fork()):
            os.close(go)
            os._exit(len(os.read(wait, 1)))
        del shelf
        Shelf(cache, "b", sizes).admit(sizes)
        print(cache.entry("a", "shard").exists())
        os.close(go), os.waitpid(child, 0)
        Shelf(cache, "b", sizes).admit(sizes)
        print(cache.entry("a", "shard").exists())
    """
    assert run_python(code).out.split() == ["True", "False"]


def modes_after_a_read(folder, source, umask):
    before = os.umask(umask)
    try:
        pipeline.EpisodeSource(source.path, cache=folder).read(0)
    finally:
        os.umask(before)
    return {(path.suffix, stat.S_IMODE(path.stat().st_mode) & 0o777) for path in folder.rglob("*")}


@pytest.mark.parametrize("mode", [None, 0o755, 0o775, 0o1777, 0o2755])
def test_it_is_private_whatever_the_umask(tmp_path, local, mode):
    if mode:
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache").chmod(mode)
    assert modes_after_a_read(tmp_path / "cache", local, 0) == {
        (".dataset", 0o700),
        (".shard", 0o600),
        (".lock", 0o600),
    }


@pytest.mark.parametrize("way", ["setgid", "acl"])
def test_a_folder_prepared_for_a_group_is_shared_whatever_the_umask(tmp_path, local, way):
    (folder := tmp_path / "cache").mkdir()
    folder.chmod(0o2770 if way == "setgid" else 0o770)
    if way == "acl":  # as `setfacl -d -m u::rwx,g::rwx,o::-` writes it
        rules = b"".join(struct.pack("<HHi", tag, rights, -1) for tag, rights in [(1, 7), (4, 7), (32, 0)])
        try:
            os.setxattr(folder, "system.posix_acl_default", struct.pack("<I", 2) + rules)
        except (AttributeError, OSError):
            pytest.skip("this file system has no ACLs")
    assert modes_after_a_read(folder, local, 0o077) == {(".dataset", 0o770), (".shard", 0o660), (".lock", 0o660)}


def test_nothing_private_goes_into_another_users_folder(tmp_path, local, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert_same(pipeline.EpisodeSource(local.path, cache=tmp_path / "cache").read(0), local.read(0))
    assert not entries(tmp_path)


def test_a_program_that_ends_with_it_open_ends_quietly(tmp_path, local):
    code = f"""
        import os, pipeline
        os.kept = pipeline.EpisodeSource({local.path!r}, cache={str(tmp_path / "cache")!r})  # so it goes late
        os.kept.read(0)
    """
    assert run_python(code).err == ""


def test_a_mount_is_cached_too(tmp_path, local):
    epoch(pipeline.EpisodeSource(local.path, cache=tmp_path / "cache"))
    expected = epoch(local, seed=1)
    for shard in (tmp_path / "data").glob("shard-*"):
        shard.unlink()
    assert_same(epoch(pipeline.EpisodeSource(local.path, cache=tmp_path / "cache"), seed=1), expected)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"cache_size": 5}, "needs a cache"),
        ({"cache": "memory://cache"}, "directory on this machine"),
        ({"cache": __file__}, "directory on this machine"),
        ({"cache": "c", "cache_size": "large"}, "200GiB"),
        ({"cache": "c", "cache_size": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(source, settings, words):
    with pytest.raises(pipeline.UsageError, match=words):
        pipeline.EpisodeSource(source.path, **settings)
