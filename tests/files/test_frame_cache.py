"""The frame cache on its disk: full, damaged, stale, shared, killed and in front of a bucket."""

import errno
import functools
import os
import shutil
import signal
import stat

import numpy as np
import pytest

import pipeline
from pipeline import CacheFrames, Loader, Resize
from pipeline.files import handles
from pipeline.store.codecs.video import decoding
from pipeline.store.read import frame_cache
from pipeline.store.read.undecoded import Undecoded
from tests.files import servers
from tests.helpers import assert_same, finish, shards_of, write
from tests.videos import moving, write_cameras

pytestmark = pytest.mark.filterwarnings(
    "ignore:Leaving out.*shorter than", "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)

BOTH = ["top", "wrist"]
FRAMES, FRAME_BYTES = 2 * 49, 12 * 16 * 3
SMALL = Resize(BOTH, (12, 16))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return functools.cache(lambda codec: write_cameras(tmp_path_factory.mktemp(codec), codec).path)


@pytest.fixture
def codec():
    return "h264"


@pytest.fixture
def local(tmp_path, written, codec):
    """A copy of its own for each test, which may damage it."""
    return pipeline.EpisodeSource(shutil.copytree(written(codec), tmp_path / "data"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "frames"


def loader_of(source, *cache, before=SMALL, window=1, **settings):
    settings = {"fields": BOTH, "sampling": "window", "num_epochs": 1, "num_threads": 0, **settings}
    return Loader(source, window, 7, transforms=[before, *cache], **settings)


def epoch(source, folder, size=None, like=None, **settings):
    """Checks the batches against those without a cache, and returns the iterator's totals."""
    with iter(loader_of(source, CacheFrames(folder, size), **settings)) as batches:
        assert_same(list(batches), list(loader_of(like or source, **settings)))
        return batches.stats()


def entries(folder):
    return sorted(folder.rglob("*.shard"))


def held(folder):
    return sum(path.stat().st_size for path in entries(folder))


@pytest.fixture
def decoded(monkeypatch):
    """The number of packets in each run that is decoded."""
    real, counts = decoding.decode, []

    def counting(stream, packets, wanted):
        counts.append(len(packets))
        return real(stream, packets, wanted)

    monkeypatch.setattr(decoding, "decode", counting)
    return counts


@pytest.mark.parametrize("threads", [0, 1])
def test_the_first_epoch_decodes_each_packet_once_and_the_second_none(local, folder, decoded, threads):
    with iter(loader_of(local, CacheFrames(folder), num_epochs=2, num_threads=threads)) as batches:
        list(batches)
        stats = batches.stats()
    assert sum(decoded) == FRAMES
    assert stats.frames_decoded + stats.frames_cached == 2 * FRAMES and stats.frames_decoded < FRAMES / 2


def test_a_full_cache_decodes_no_more_than_none(local, folder, decoded):
    list(loader_of(local))
    plain = decoded.copy()
    decoded.clear()
    list(loader_of(local, CacheFrames(folder, 1)))
    assert decoded == plain


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("codec", ["h264", "jpeg", "png"])
def test_a_hit_makes_no_request(web, local, folder, threads):
    remote = pipeline.EpisodeSource("s3://data", storage_options=web.options)
    assert epoch(remote, folder, like=local, num_threads=threads).frames_decoded and web.ranges
    web.reset()
    stats = epoch(remote, folder, like=local, num_threads=threads, seed=1, window=3)
    assert web.requests == [] and stats.bytes_read == stats.frames_decoded == 0
    entries(folder)[0].write_bytes(b"\1" * entries(folder)[0].stat().st_size)
    assert epoch(remote, folder, like=local, num_threads=threads).frames_decoded and web.ranges


def test_both_caches_can_share_a_directory(web, local, folder):
    remote = pipeline.EpisodeSource("s3://data", storage_options=web.options, cache=folder)
    epoch(remote, folder, like=local, fields=None)
    web.reset()
    assert epoch(remote, folder, like=local, fields=None, seed=1).frames_decoded == 0 and web.requests == []


@pytest.mark.parametrize("codec", ["h264", "jpeg"])
@pytest.mark.parametrize("frames", [1, 30, 70])
def test_a_full_cache_stays_under_its_size_and_keeps_what_it_has(local, folder, frames):
    size = frames * (FRAME_BYTES + 9)
    epoch(local, folder, size)
    before = {path: path.read_bytes() for path in entries(folder)}
    assert epoch(local, folder, size, seed=1).frames_cached == frames
    assert held(folder) == size and before == {path: path.read_bytes() for path in entries(folder)}


def test_frames_that_nobody_uses_make_room_but_those_in_use_do_not(local, folder):
    size, other = FRAMES * (FRAME_BYTES + 9), Resize(BOTH, (16, 12))
    with iter(loader_of(local, CacheFrames(folder, size), num_epochs=2)) as running:
        for _ in range(7):
            next(running)
        assert epoch(local, folder, size, before=other).frames_cached == 0
    epoch(local, folder, size, before=other)
    assert epoch(local, folder, size, before=other).frames_decoded == 0 and held(folder) == size


def flip_bytes(path):
    data = np.frombuffer(path.read_bytes(), np.uint8).copy()
    data[100::700] ^= 1
    with open(path, "r+b") as file:
        file.write(data)


def shift_frames(path):
    data, block = path.read_bytes(), FRAME_BYTES + 8
    end = len(data) // (block + 1) * block
    with open(path, "r+b") as file:
        file.write(data[block:end] + data[:block])


def zero_frames(path):
    """As after a power cut, if the marks reached the disk and the frames did not."""
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size // (FRAME_BYTES + 9) * (FRAME_BYTES + 8)))


HARM = {
    "flipped": flip_bytes,
    "shifted": shift_frames,
    "zeroed": zero_frames,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "grown": lambda path: os.truncate(path, path.stat().st_size + 5000),
    "removed": lambda path: shutil.rmtree(path.parent.parent, ignore_errors=True),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("codec", ["h264", "jpeg"])
@pytest.mark.stress
def test_damaged_frames_are_decoded_again_and_mended(local, folder, harm, is_open):
    epoch(local, folder)
    loader, plain = loader_of(local, CacheFrames(folder), window=2), loader_of(local, window=2)
    for step in range(len(plain)) if is_open else ():
        loader.batch_at(step)
    for path in entries(folder):
        HARM[harm](path)
    assert_same(list(loader), list(plain))
    epoch(local, folder)
    assert epoch(local, folder).frames_decoded == 0


def test_entries_that_are_exchanged_give_no_wrong_frames(local, folder):
    epoch(local, folder)
    paths = sorted(entries(folder), key=lambda path: path.stat().st_size)
    for one, other in zip(paths[::2], paths[1::2], strict=True):  # the two cameras of a shard
        ours, theirs = one.read_bytes(), other.read_bytes()
        one.write_bytes(theirs), other.write_bytes(ours)
    assert epoch(local, folder).frames_decoded == FRAMES


def test_other_settings_libraries_and_pixels_find_nothing_stale(tmp_path, folder, monkeypatch):
    def dataset(shift):
        with pipeline.EpisodeWriter(tmp_path / "data", codecs=dict.fromkeys(BOTH, "png"), overwrite=True) as writer:
            writer.write({"top": moving(7) + shift, "wrist": moving(7) // 2}, id=7)
        return pipeline.EpisodeSource(tmp_path / "data")

    source = dataset(0)
    for more in [{}, {"method": "nearest"}, {"fit": "pad"}, {"fit": "crop"}]:
        assert epoch(source, folder, before=Resize(BOTH, 8, **more)).frames_cached == 0
    assert epoch(source, folder, before=pipeline.CenterCrop(BOTH, 8)).frames_cached == 0
    assert epoch(dataset(1), folder, before=Resize(BOTH, 8)).frames_cached == 0
    assert epoch(source := dataset(0), folder, before=Resize(BOTH, 8)).frames_decoded == 0
    monkeypatch.setattr(frame_cache, "_version", lambda package: "99")
    monkeypatch.setattr(frame_cache, "_versions", frame_cache._versions.__wrapped__)
    assert epoch(source, folder, before=Resize(BOTH, 8)).frames_cached == 0


@pytest.mark.parametrize("codec", ["jpeg"])
def test_a_dataset_keeps_its_frames_when_it_moves_or_grows(tmp_path, local, folder):
    epoch(local, folder)
    moved = shutil.move(local.path, tmp_path / "moved")
    frames = moving(3, (24, 32))
    grown = write(moved, [{"top": frames, "wrist": frames, "action": np.ones((3, 3), np.float32)}], append=True)
    stats = epoch(grown, folder)
    assert (stats.frames_cached, stats.frames_decoded) == (FRAMES, 6)


def test_a_damaged_packet_stops_only_the_batches_that_it_would_stop_anyway(tmp_path, folder):
    frames = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    source = write(tmp_path / "data", [{"top": frames}], codecs={"top": "h264"}, keyframes=4)
    plain = Loader(source, 1, 1, sampling="window", shuffle=False)
    expected = plain.batch_at(0)
    (shard,) = shards_of(source.path)
    (clip,) = Undecoded(source.table.segments[0].datasets, 0, "top", np.arange(4)).clips()
    data = shard.read_bytes()
    with open(shard, "r+b") as file:
        file.seek(data.index(clip.packets[clip.shown[3]]) + 5)
        file.write(b"damage")
    cached = plain.map(CacheFrames(folder))
    assert_same(cached.batch_at(0), expected)
    for loader in (plain, cached):
        with pytest.raises(pipeline.DataError, match="shard.*episode 0.*fails its checksum"):
            loader.batch_at(3)


@pytest.mark.parametrize("failing", ["pwrite", "preadv", "makedirs"])
def test_a_full_or_failing_disk_costs_one_warning(local, folder, monkeypatch, failing):
    def fail(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    epoch(local.select([1, 4]), folder)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="cache.*No space") as seen:
        patch.setattr(os, failing, fail)
        stats = epoch(local, folder, num_threads=2)
    assert sum(warning.category is RuntimeWarning for warning in seen) == 1
    assert stats.frames_cached == (2 * 27 if failing == "pwrite" else 0)
    epoch(local, folder)
    assert epoch(local, folder).frames_decoded == 0


def test_an_iterator_has_the_kernel_read_its_hits_ahead(local, folder, monkeypatch):
    epoch(local, folder)
    advised, frames = [], {path.stat().st_ino for path in entries(folder)}
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: advised.append(os.fstat(file).st_ino))
    with iter(loader_of(local, CacheFrames(folder), num_epochs=None, num_threads=1)) as batches:
        next(batches)
        servers.until(lambda: frames <= set(advised))


def test_it_needs_no_descriptors_to_spare(local, folder, monkeypatch):
    monkeypatch.setattr(handles, "spare_descriptors", lambda: 0)
    epoch(local, folder)
    assert epoch(local, folder).frames_decoded == 0


RANK = """
    import os, signal, sys, pipeline
    data, folder, rank, writes = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    real, calls = os.pwrite, iter(range(10**6))

    def pwrite(file, data, at):
        if next(calls) == writes:
            real(file, data[: len(data) // 2], at)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(file, data, at)

    os.pwrite = pwrite
    transforms = [pipeline.Resize(["top", "wrist"], (12, 16)), pipeline.CacheFrames(folder)]
    settings = {"sampling": "window", "num_epochs": 1, "shard_index": rank, "shard_count": 2, "num_threads": 0}
    list(pipeline.Loader(pipeline.EpisodeSource(data), 1, 4, transforms=transforms, **settings))
"""


@pytest.mark.parametrize("codec", ["jpeg"])
def test_ranks_fill_it_for_each_other_and_for_a_reader_that_has_it_open(python, local, folder):
    loader = loader_of(local, CacheFrames(folder))
    loader.batch_at(0)
    with (
        python.start(RANK, local.path, folder, 0, -1) as first,
        python.start(RANK, local.path, folder, 1, -1) as second,
    ):
        finish(first), finish(second)
    with iter(loader) as batches:
        assert_same(list(batches), list(loader_of(local)))
        assert batches.stats().frames_decoded == 0


@pytest.mark.parametrize("codec", ["jpeg"])
@pytest.mark.parametrize("writes", [20, 21], ids=["in a frame", "before its mark"])
def test_a_kill_in_a_write_loses_only_that_frame(python, local, folder, writes):
    python.run(RANK, local.path, folder, 0, writes, status=-signal.SIGKILL)
    assert epoch(local, folder).frames_cached == 10
    assert epoch(local, folder).frames_decoded == 0


@pytest.mark.parametrize(
    ("prepared", "umask", "folders", "files"),
    [(None, 0, 0o700, 0o600), (0o1777, 0, 0o700, 0o600), (0o2770, 0o077, 0o770, 0o660)],
)
def test_it_is_private_unless_its_directory_was_prepared_for_a_group(local, folder, prepared, umask, folders, files):
    if prepared:
        folder.mkdir()
        folder.chmod(prepared)
    before = os.umask(umask)
    try:
        epoch(local, folder)
    finally:
        os.umask(before)
    modes = {(path.suffix, stat.S_IMODE(path.stat().st_mode) & 0o777) for path in folder.rglob("*")}
    assert modes == {(".dataset", folders), (".shard", files), (".lock", files)}


def test_another_users_frames_are_neither_read_nor_added_to(local, folder, monkeypatch):
    epoch(local.select([1]), folder)
    before = {path: path.read_bytes() for path in entries(folder)}
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(RuntimeWarning, match="another user"):
        assert epoch(local, folder).frames_cached == 0
    assert before == {path: path.read_bytes() for path in entries(folder)}
