"""Appending to and overwriting a dataset with the writer, beside readers and other writers."""

import errno
import fcntl
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Field, Loader, Mixture
from pipeline.files import local
from pipeline.store.format import index
from tests.helpers import assert_same, coded, everything, files_of, run_python, take, write
from tests.interleaving import no_locks


def numbered(numbers):
    return [(coded(i, 4 + i % 3), {"level": i, "title": "film" * i}) for i in numbers]


def whole(numbers):
    return [{**steps, **metadata} for steps, metadata in numbered(numbers)]


@pytest.fixture
def old(tmp_path):
    write(tmp_path / "d", numbered(range(3)), codecs={"video": "zstd"}, attributes={"fps": 10, "day": 1})
    return tmp_path / "d"


def test_appending_equals_writing_at_once_and_leaves_old_shards_alone(tmp_path, old):
    shard = (old / "shard-00000-00000.array_record").stat()
    write(old, numbered([3, 4]), append=True, attributes={"day": 2})
    grown = write(old, numbered([5]), append=True)
    at_once = write(tmp_path / "at once", numbered(range(6)), codecs={"video": "zstd"})
    assert_same(list(grown), whole(range(6)))
    assert (grown.fields, grown.attributes) == (at_once.fields, {"fps": 10, "day": 2})
    assert (grown.fingerprint, np.fromfile(old / "index.bin", "<u8", 2)[1]) == (at_once.fingerprint, grown.ids[0])
    assert len(files_of(old)["index.bin"]) == len(files_of(tmp_path / "at once")["index.bin"])
    assert os.path.samestat(shard, (old / "shard-00000-00000.array_record").stat())
    before = files_of(old)
    write(old, [], append=True)
    assert files_of(old) == before


def test_open_and_pickled_sources_keep_their_episodes(old):
    source = EpisodeSource(old)
    early = pickle.dumps(source.select([2, 0]))
    write(old, numbered([3]), append=True, attributes={"day": 2})
    for kept in (source, pickle.loads(pickle.dumps(source))):
        assert_same(list(kept), whole(range(3)))
        assert kept.attributes["day"] == 1
    assert_same(list(pickle.loads(early)), whole([2, 0]))


def test_a_pickled_source_notices_that_its_frame_rates_were_overwritten(tmp_path):
    with EpisodeWriter(tmp_path) as writer:
        writer.write(coded(0, 3), fps=10)
    sent = pickle.dumps(EpisodeSource(tmp_path))
    write(tmp_path, [coded(0, 3)], overwrite=True)
    with pytest.raises(pipeline.DataError, match="was replaced"):
        pickle.loads(sent)[0]


def test_an_attribute_may_be_nan(old):
    for number in (3, 4):
        grown = write(old, numbered([number]), append=True, attributes={"noise": np.nan})
    assert np.isnan(grown.attributes["noise"])
    assert_same(list(grown), whole(range(5)))


def test_opening_survives_a_change_between_manifest_and_index(old, monkeypatch):
    def late(*arguments):
        monkeypatch.undo()
        write(old, numbered([7]), overwrite=True)
        return index.read_table(*arguments)

    monkeypatch.setattr(index, "read_table", late)
    assert_same(everything(old), whole([7]))


def test_a_dataset_can_be_read_while_it_is_written_back(old):
    source, unread = EpisodeSource(old), EpisodeSource(old)
    with EpisodeWriter(old, overwrite=True, shard_size=1) as writer:
        for episode in range(len(source)):
            source.close()
            writer.write({"twice": source[episode]["code"] * 2})
    assert_same(everything(old), [{"twice": episode["code"] * 2} for episode in whole(range(3))])
    for field in ("code", "level"):
        with pytest.raises(pipeline.DataError, match="was replaced"):
            unread.read(0, fields=field)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_an_exception_leaves_the_directory_as_it_was(old, mode):
    before = files_of(old)
    with pytest.raises(ZeroDivisionError), EpisodeWriter(old, shard_size=1, **{mode: True}) as writer:
        for episode in numbered(range(3)):
            writer.write(*episode)
        raise ZeroDivisionError
    assert files_of(old) == before


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"more": np.ones(4)}, {}, "'more'"),
        ({"action": np.ones((4, 3), np.float32)}, {}, "'action'.*shape"),
        ({"action": np.ones((4, 2))}, {}, "'action'.*float64"),
        ({}, {"codecs": {"video": "png"}}, "'video'.*zstd.*png"),
        ({}, {"fields": {"code": Field("int8")}}, "'code'.*int8"),
        ({}, {"overwrite": True}, "only one"),
    ],
)
def test_other_fields_or_types_are_refused(old, change, settings, message):
    before = files_of(old)
    with pytest.raises(ValueError, match=message):
        write(old, [({**coded(3, 4), **change}, {"level": 3, "title": ""})], append=True, **settings)
    assert files_of(old) == before


def test_hosts_append_in_parts(old):
    write(old, numbered([5]), append=True, part=(1, 2))
    with pytest.raises(pipeline.DataError, match="part 0 of 2"):
        pipeline.join_parts(old)
    with pytest.raises(pipeline.UsageError, match="finished parts"):
        EpisodeWriter(old, append=True)
    assert len(write(old, numbered([3, 4]), append=True, part=(0, 2))) == 3
    for _ in range(2):
        pipeline.join_parts(old)
    assert_same(everything(old), whole(range(6)))


def test_hosts_without_locks_may_join_the_same_parts_at_once(old, monkeypatch):
    def overtaken(file, data, real=local.Local.write):
        if file.name == "manifest.json":
            monkeypatch.setattr(local.Local, "write", real)
            pipeline.join_parts(old)
        real(file, data)

    write(old, numbered([3]), append=True, part=(0, 1))
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(local.Local, "write", overtaken)
    pipeline.join_parts(old)
    assert_same(everything(old), whole(range(4)))


def test_a_damaged_dataset_can_be_overwritten(old):
    (old / "manifest.json").write_text("{")
    assert_same(list(write(old, numbered([4]), overwrite=True)), whole([4]))


def test_a_state_from_before_an_append_names_the_selection_that_continues_it(tmp_path):
    def loaders(source, view):
        return Loader(source, 2, 4), Loader(view, 2, 4), Loader(Mixture({"a": source}), 2, 4)

    def held_in(source):
        return source.split({"a": 0.5, "b": 0.5})["a"]

    before = write(tmp_path, numbered(range(12)))
    write(tmp_path, numbered(range(12, 20)), append=True)
    grown, count = write(tmp_path, numbered([20]), append=True), len(held_in(before))
    fixed = loaders(grown.select(range(12)), held_in(grown).select(range(count)))
    cases = loaders(before, held_in(before)), loaders(grown, held_in(grown)), fixed, (12, count, 12)
    for first, refusing, accepting, size in zip(*cases, strict=True):
        with first.iter_from(3) as running, iter(refusing) as wrong, iter(accepting) as resumed:
            with pytest.raises(pipeline.UsageError, match=rf"source\.select\(range\({size}\)\)"):
                wrong.set_state(running.get_state())
            resumed.set_state(running.get_state())
            assert_same(take(resumed, 1), take(running, 1))


def test_without_locks_the_later_writer_wins_and_the_earlier_says_so(old, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    earlier = EpisodeWriter(old, append=True)
    earlier.write(*numbered([9])[0])
    write(old, numbered([3]), append=True)
    with pytest.raises(pipeline.UsageError, match="taken over"):
        earlier.close()
    assert_same(everything(old), whole(range(4)))


def test_a_failure_after_publishing_is_no_error_that_invites_a_second_append(old, monkeypatch):
    def write_until_published(file, data, real=local.Local.write):
        if len(EpisodeSource(old)) == 4:
            raise OSError(errno.ENOSPC, "full")
        real(file, data)

    with monkeypatch.context() as patch:
        patch.setattr(local.Local, "write", write_until_published)
        write(old, numbered([3]), append=True)
    assert_same(everything(old), whole(range(4)))


def test_threads_may_share_a_writer(tmp_path):
    with EpisodeWriter(tmp_path, shard_size=20_000) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda episode: writer.write(*episode), numbered(range(60))))
    assert_same(sorted(everything(tmp_path), key=lambda episode: episode["level"]), whole(range(60)))


def test_episodes_from_forked_processes_are_refused_even_if_nobody_sees_their_errors(old):
    code = """
        import multiprocessing, sys, pipeline
        def work(number):
            writer.write({"x": [number]})
        with pipeline.EpisodeWriter(sys.argv[1], overwrite=True) as writer:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map_async(work, range(4)).wait()
    """
    assert "part=(i, n)" in run_python(code, old, status=1).err
    assert_same(everything(old), whole(range(3)))
