"""Appending to and overwriting a dataset with the writer, beside readers and other writers."""

import errno
import fcntl
import functools
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Field, Loader, Mixture
from pipeline.base import limits
from pipeline.files import local
from pipeline.store.format import index
from tests.helpers import assert_same, coded, everything, files_of, index_of, put, run_python, shards_of, take, write
from tests.interleaving import no_locks
from tests.videos import moving


def numbered(numbers):
    return [(coded(i, 4 + i % 3), {"level": i, "title": "film" * i}) for i in numbers]


def whole(numbers):
    return [{**steps, **metadata} for steps, metadata in numbered(numbers)]


@pytest.fixture
def old(tmp_path):
    write(tmp_path / "d", numbered(range(3)), codecs={"video": "zstd"}, attributes={"fps": 10, "day": 1})
    return tmp_path / "d"


def test_appending_equals_writing_at_once_and_leaves_old_shards_alone(tmp_path, old):
    shard = shards_of(old)[0].stat()
    write(old, numbered([3, 4]), append=True, attributes={"day": 2})
    grown = write(old, numbered([5]), append=True)
    at_once = write(tmp_path / "at once", numbered(range(6)), codecs={"video": "zstd"})
    assert_same(list(grown), whole(range(6)))
    assert (grown.fields, grown.attributes) == (at_once.fields, {"fps": 10, "day": 2})
    assert (grown.fingerprint, np.fromfile(index_of(old), "<u8", 2)[1]) == (at_once.fingerprint, grown.ids[0])
    assert index_of(old).stat().st_size == index_of(tmp_path / "at once").stat().st_size
    assert os.path.samestat(shard, shards_of(old)[0].stat())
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


@pytest.mark.parametrize(("appends", "damaged"), [(0, "manifest.json"), (2, "manifest.json"), (2, "commits/3.json")])
def test_a_damaged_dataset_can_be_overwritten(old, appends, damaged):
    for number in range(appends):
        write(old, numbered([number]), append=True)
    (old / damaged).write_text("{")
    with pytest.raises(pipeline.DataError, match=damaged):
        write(old, numbered([4]), append=True)
    assert_same(list(write(old, numbered([4]), overwrite=True)), whole([4]))
    assert len(shards_of(old)) == 1


def test_a_part_is_appended_to_once_in_a_round(old):
    write(old, numbered([3]), append=True, part=(0, 1))
    with pytest.raises(pipeline.UsageError, match="finished already. Call pipeline.join_parts"):
        EpisodeWriter(old, append=True, part=(0, 1))
    pipeline.join_parts(old)
    write(old, numbered([4]), append=True, part=(0, 1))
    pipeline.join_parts(old)
    assert_same(everything(old), whole(range(5)))


def test_a_part_of_a_new_dataset_may_be_written_again_only_with_the_same_episodes(tmp_path):
    def write_part(number):
        with EpisodeWriter(tmp_path, part=(0, 1)) as writer:
            writer.write(*numbered([number])[0])

    write_part(0)
    write_part(0)
    with pytest.raises(pipeline.UsageError, match="finished already"):
        write_part(1)
    pipeline.join_parts(tmp_path)
    assert_same(everything(tmp_path), whole([0]))


def test_an_overtaken_part_is_named_once_and_the_others_are_joined(old):
    with EpisodeWriter(old, append=True, part=(1, 2)) as writer:
        writer.write(*numbered([3])[0], id=77)
    write(old, numbered([4]), overwrite=True)
    write(old, numbered([5]), append=True, part=(0, 1))
    with pytest.raises(
        pipeline.DataError, match=r"part 1 of 2 \(episodes: 1, with the ids 77\).*other parts are joined"
    ):
        pipeline.join_parts(old)
    pipeline.join_parts(old)
    assert_same(everything(old), whole([4, 5]))
    assert not list(old.glob(".*"))


def test_the_shards_of_a_killed_writer_are_freed_before_the_next_one_writes(old):
    code = """
        import os, sys, pipeline
        writer = pipeline.EpisodeWriter(sys.argv[1], overwrite=True, shard_size=1)
        for number in range(3):
            writer.write({"x": [number]})
        os._exit(0)
    """
    run_python(code, old)
    assert len(list(old.rglob("*.array_record"))) == 3
    with EpisodeWriter(old, append=True):
        assert len(list(old.rglob("*.array_record"))) == 1


def test_a_writer_does_not_build_on_a_dataset_that_was_deleted_and_written_anew(old):
    with pytest.raises(pipeline.UsageError, match="has changed"), EpisodeWriter(old, overwrite=True):
        shutil.rmtree(old)
        write(old, numbered([7]))
    assert_same(everything(old), whole([7]))


def test_a_dataset_copied_over_another_is_refused(tmp_path, old):
    write(old, numbered([3]), append=True)
    shutil.copytree(write(tmp_path / "other", numbered([7])).path, old, dirs_exist_ok=True)
    with pytest.raises(pipeline.DataError, match="1.json belongs to another dataset"):
        EpisodeSource(old)


def test_parts_of_an_earlier_release_are_not_swept_away(old):
    put(old / ".unfinished" / "append-0123456789abcdef" / "part-00000-of-00002.json", b"{}")
    for call in (pipeline.join_parts, functools.partial(EpisodeWriter, append=True)):
        with pytest.raises(pipeline.UsageError, match="earlier release"):
            call(old)


@pytest.mark.parametrize(
    ("codec", "setting", "first", "default"), [("jpeg", "jpeg_quality", 30, 95), ("h264", "keyframes", 2, 8)]
)
def test_an_append_has_the_datasets_settings_unless_given_others(tmp_path, codec, setting, first, default):
    steps = [{"v": moving(9)}]
    write(tmp_path / "d", steps, codecs={"v": codec}, **{setting: first})
    write(tmp_path / "d", steps, append=True)
    grown = write(tmp_path / "d", steps, append=True, **{setting: default})
    plain = write(tmp_path / "plain", steps, codecs={"v": codec})
    assert_same([grown[1], grown[2]], [grown[0], plain[0]])
    assert not np.array_equal(grown[0]["v"], plain[0]["v"])


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def json_gives_up(depth):
    """From Python 3.12 on, it may get far enough for our own limit to speak first."""
    try:
        json.dumps(nested(depth))
    except RecursionError:
        return True
    return False


VARYING = {"fields": {"x": Field("uint8", (None, None, 1), codec="video")}}


@pytest.mark.parametrize(
    ("steps", "settings", "message"),
    [
        (np.zeros((2**40, 0)), {}, "steps in an episode"),
        ([np.broadcast_to(np.uint8(0), (2**13 + 1, 2**13, 1))], VARYING, "pixels in a frame"),
        ([np.zeros((0, 4, 1), np.uint8)], VARYING, "holds images"),
        ([1], {"attributes": {"deep": nested(200)}}, "nested more than 100"),
        ([1], {"attributes": {"deep": nested(5000)}}, "plain JSON" if json_gives_up(5000) else "nested more than 100"),
        ([1], {"attributes": {"long": "a" * 10_000}}, "size in bytes"),
    ],
)
def test_what_no_reader_could_open_is_refused(old, monkeypatch, steps, settings, message):
    monkeypatch.setattr(limits, "JSON_BYTES", 10_000)
    before = files_of(old)
    with pytest.raises(ValueError, match=message):
        write(old, [{"x": steps}], overwrite=True, **settings)
    assert files_of(old) == before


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


def test_without_locks_the_first_to_close_wins_and_the_other_says_so(old, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    earlier = EpisodeWriter(old, append=True)
    earlier.write(*numbered([9])[0])
    write(old, numbered([3]), append=True)
    with pytest.raises(pipeline.UsageError, match="Another writer has changed"):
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


def test_a_writer_that_refused_forked_processes_raises_but_loses_nothing(old, tmp_path):
    code = """
        import os, sys, pipeline
        with pipeline.EpisodeWriter(sys.argv[1], overwrite=os.path.exists(sys.argv[1])) as writer:
            writer.write({"x": [1]})
            if not os.fork():
                try:
                    writer.write({"x": [2]})
                finally:
                    os._exit(0)
            os.wait()
    """
    assert "Only the 1 episodes of its own" in run_python(code, tmp_path / "fresh", status=1).err
    assert [episode["x"].tolist() for episode in everything(tmp_path / "fresh")] == [[1]]
    assert "part=(i, n)" in run_python(code, old, status=1).err
    assert_same(everything(old), whole(range(3)))
