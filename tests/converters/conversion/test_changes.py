"""Conversions that append, that read our own datasets, and that meet other runs."""

import contextlib
import functools
import os
import re
import shutil
import threading

import numpy as np
import pytest
import simplejpeg

import converters
import pipeline
from converters import Episode
from converters.conversion import convert as conversion
from pipeline import EpisodeSource, Field
from pipeline.store.toolkit import FinishedParts
from tests.helpers import assert_same, coded, episodes, everything, files_of, listing, put, write
from tests.store.test_store import all_records, png

convert = functools.partial(converters.convert, workers=1)


def arrays(folder, numbers, **more):
    folder.mkdir(parents=True, exist_ok=True)
    for name, number in enumerate(numbers):
        np.savez(folder / f"{name}.npz", **{**coded(number, 4), **more})
    return folder


def stored(numbers):
    return [coded(number, 4) for number in numbers]


@pytest.fixture
def out(tmp_path):
    convert(arrays(tmp_path / "monday", [0, 1, 2]), tmp_path / "out")
    return tmp_path / "out"


def test_an_append_with_splits_resumes_and_is_verified(tmp_path):
    for day, splits in {"a": {"train": [0, 1], "val": [2]}, "b": {"train": [3, 4], "val": [5], "test": [6]}}.items():
        for split, numbers in splits.items():
            arrays(tmp_path / day / split, numbers)
    out = tmp_path / "out"
    convert(tmp_path / "a", out, codecs="lz4")
    command = ("convert", tmp_path / "b", "--out", out, "--append", "--shard-size", 1)
    assert "still to finish" in episodes(*command, "--task", "0/2", "--workers", 1).out
    assert_same(everything(out / "train"), stored([0, 1]))
    assert "Appended 2 of" in episodes(*command, "--workers", 2).out
    for split, numbers in {"train": [0, 1, 3, 4], "val": [2, 5], "test": [6]}.items():
        assert_same(everything(out / split), stored(numbers))
    assert EpisodeSource(out / "train").fields["video"].codec == "lz4"
    assert converters.verify(out, [tmp_path / "a", tmp_path / "b"]) == converters.Verdict(7)
    assert "episodes 0 to 1 are not from" in episodes("verify", out, "--against", tmp_path / "b").out
    arrays(tmp_path / "b" / "val", [9])
    assert "val, episode 1, differs" in converters.verify(out, [tmp_path / "a", tmp_path / "b"]).problems[0]


@pytest.mark.parametrize("again", ["first", "appended", "one file", "copied", "among new ones", "transformed"])
def test_the_same_inputs_are_not_appended_twice(tmp_path, out, again):
    convert(arrays(tmp_path / "tuesday", [3, 4]), out, append=True)
    inputs = {
        "first": tmp_path / "monday",
        "one file": tmp_path / "monday" / "1.npz",
        "copied": shutil.copytree(tmp_path / "tuesday", tmp_path / "copy"),
        "among new ones": [arrays(tmp_path / "friday", [5]), tmp_path / "monday"],
    }.get(again, tmp_path / "tuesday")
    before, transform = files_of(out), (lambda episode: episode[1:]) if again == "transformed" else None
    with pytest.raises(pipeline.UsageError, match="already holds the episodes of"):
        convert(inputs, out, append=True, transform=transform, shard_size=1, on_error="skip")
    assert files_of(out) == before


@pytest.mark.parametrize(
    ("more", "flags", "message"),
    [
        ({"extra": np.ones(4)}, [], "no field 'extra'"),
        ({}, ["--drop", "code"], "lack 'code'"),
        ({"code": np.ones(4)}, [], "'code' as int64.*float64"),
        ({}, ["--codec", "png"], "raw.*png"),
    ],
)
def test_other_fields_are_refused_before_anything_is_written(tmp_path, out, more, flags, message):
    before = files_of(out)
    result = episodes("convert", arrays(tmp_path / "new", [5], **more), "--out", out, "--append", *flags)
    assert result.status == 2
    assert re.search(message, result.err)
    assert files_of(out) == before


def test_the_list_of_skipped_episodes_grows_and_goes_with_its_dataset(tmp_path):
    for number, day in enumerate("ab"):
        put(arrays(tmp_path / day, [number]) / "bad.npz", b"PK\x03\x04")
        convert(tmp_path / day, tmp_path / "out", append=True, on_error="skip")
    assert len((tmp_path / "out" / "skipped.jsonl").read_text().splitlines()) == 2
    write(tmp_path / "out", stored([0]), overwrite=True)
    assert not (tmp_path / "out" / "skipped.jsonl").exists()


def test_overwriting_with_other_splits_removes_the_old_ones_last(tmp_path, out):
    def failing(episode):
        if "val" in episode.file_name and (out / "train" / ".unfinished").exists():
            raise ZeroDivisionError
        return episode

    arrays(tmp_path / "in" / "train", [3]), arrays(tmp_path / "in" / "val", [4])
    with pytest.raises(ZeroDivisionError):
        convert(tmp_path / "in", out, overwrite=True, transform=failing)
    assert_same(everything(out), stored([0, 1, 2]))
    convert(tmp_path / "in", out, overwrite=True)
    assert sorted(os.listdir(out)) == ["train", "val"]
    convert(tmp_path / "monday", out, overwrite=True)
    assert listing(out) == ["index-00000.bin", "manifest.json", "shard-00000-00000-00000.array_record"]


@pytest.fixture
def dataset(tmp_path):
    rng, fields = np.random.default_rng(0), {"boxes": Field("float32", (None, 2)), "file": Field(bytes)}
    settings = {"fields": fields, "codecs": {"depth": "png", "mask": "lz4"}, "attributes": {"fps": 10}}
    with pipeline.EpisodeWriter(tmp_path / "dataset", **settings) as writer:
        for number, length in enumerate([6, 0, 4, 9]):
            frames = rng.integers(0, 256, (length, 16, 16, 3), np.uint8)
            steps = {
                "video": pipeline.EncodedImages(map(simplejpeg.encode_jpeg, frames)),
                "depth": frames[..., :1].astype(np.float32),
                "mask": frames > 99,
                "code": np.arange(length),
                "file": list(map(png, frames)),
                "boxes": [np.ones((step % 2, 2), np.float32) for step in range(length)],
                "say": [str(step) for step in range(length)],
            }
            metadata = {"goal": png(coded(number, 1)["video"][0]), "tags": ["a"] * (2 - number % 3), "blob": b"\0"}
            writer.write(steps, metadata, id=100 + number)
    return EpisodeSource(tmp_path / "dataset")


def jpegs(folder):
    return [record[4:-4] for record in all_records(folder) if record[4:7] == b"\xff\xd8\xff"]


@pytest.mark.parametrize(
    "settings", [{}, {"transform": lambda e: Episode(e[:].steps, e.metadata)}, {"workers": 2, "shard_size": 1}]
)
def test_a_dataset_keeps_its_ids_attributes_codecs_and_bytes(tmp_path, dataset, settings):
    convert(dataset.path, tmp_path / "copy", **settings)
    copy = EpisodeSource(tmp_path / "copy")
    assert (copy.fields, copy.attributes, copy.ids.tolist()) == (dataset.fields, {"fps": 10}, [100, 101, 102, 103])
    assert_same(list(copy), list(dataset))
    assert jpegs(copy.path) == jpegs(dataset.path) != []
    assert converters.verify(copy.path, dataset.path, transform=settings.get("transform")).ok


def test_a_dataset_is_resized_recompressed_and_compared(tmp_path, dataset):
    flags = ["--keep", "video", "--keep", "goal", "--resize", "goal=4x4", "--codec", "video=jpeg", "--jpeg-quality", 20]
    assert "PSNR" in episodes("convert", dataset.path, "--out", tmp_path / "small", *flags).out
    small = EpisodeSource(tmp_path / "small")
    assert (small.fingerprint, small[0]["goal"].shape) == (dataset.fingerprint, (4, 4, 3))
    assert sum(map(len, jpegs(small.path))) < sum(map(len, jpegs(dataset.path)))
    assert episodes("verify", small.path, "--against", dataset.path).status == 0
    convert(dataset.path, tmp_path / "other", transform=lambda episode: episode[::-1])
    assert "differs" in converters.verify(tmp_path / "other", dataset.path, transform=lambda e: e).problems[0]


def test_only_kept_fields_are_read(tmp_path, dataset):
    (shard,) = (tmp_path / "dataset").glob("*.array_record")
    shard.write_bytes(shard.read_bytes().replace(b"\xff\xd8\xff", b"bad"))  # the start of each frame of `video`
    with pytest.raises(pipeline.DataError, match="checksum"):
        convert(dataset.path, tmp_path / "all")
    convert(dataset.path, tmp_path / "out", keep="code")
    assert_same(everything(tmp_path / "out"), [{"code": np.arange(length)} for length in dataset.lengths])


def test_one_worker_is_the_caller(tmp_path, dataset):
    callers, lock = set(), threading.Lock()

    def unpicklable(episode):
        with lock:
            callers.add((os.getpid(), episode.file_name, *episode.steps))
        return episode

    convert(dataset.path, tmp_path / "out", keep="code", transform=unpicklable, shard_size=1)
    assert callers == {(os.getpid(), dataset.path, "code")}


def test_a_directory_of_datasets_keeps_its_splits_and_several_are_merged(tmp_path):
    for number, split in enumerate(("easy", "hard")):
        write(tmp_path / "in" / split, stored([number]), attributes={"fps": 10, "kind": split})
    put(tmp_path / "in" / "stats.json", b"{}")
    assert [report.split for report in convert(tmp_path / "in", tmp_path / "a")] == ["easy", "hard"]
    (report,) = convert(f"{tmp_path}/in/[eh]a*", tmp_path / "b")
    assert_same(everything(tmp_path / "b"), stored([0, 1]))
    assert (EpisodeSource(tmp_path / "b").attributes, "'kind'" in report.notes[0]) == ({"fps": 10}, True)
    with pytest.raises(pipeline.UsageError, match="is an input.*--overwrite"):
        convert(tmp_path / "in", tmp_path / "in", append=True)


@pytest.mark.parametrize("is_dataset", [False, True])
def test_a_transform_may_return_clips_with_lasting_ids_of_their_own(tmp_path, out, is_dataset):
    def clips(episode):
        return [] if episode.steps["code"][0] == 2000 else [episode[:2], episode[:2], episode[2:]]

    inputs = out if is_dataset else tmp_path / "monday"
    assert convert(inputs, tmp_path / "a", transform=clips)[0].dropped == 1
    moved = shutil.copytree(inputs, tmp_path / "moved")
    convert(moved, tmp_path / "b", transform=lambda episode: iter(clips(episode)), shard_size=1)
    first, second = EpisodeSource(tmp_path / "a"), EpisodeSource(tmp_path / "b")
    assert [episode["code"][0] for episode in first] == [1000, 1000, 1002, 3000, 3000, 3002]
    assert first.ids.tolist() == second.ids.tolist()
    assert len({*first.ids, *EpisodeSource(out).ids}) == 9
    assert converters.verify(first.path, inputs, transform=clips).ok


def test_clips_from_other_places_have_other_ids(tmp_path, out):
    convert(out, tmp_path / "a", transform=lambda episode: [episode[:2]])
    convert(out, tmp_path / "b", transform=lambda episode: [episode[1:3]])
    assert not set(EpisodeSource(tmp_path / "a").ids) & set(EpisodeSource(tmp_path / "b").ids)


def test_a_generator_may_yield_one_array_again_and_again(tmp_path, out):
    def copies(episode):
        scratch = np.zeros(2, np.int64)
        for number in range(3):
            scratch[:] = number
            yield Episode({"code": scratch})

    convert(out, tmp_path / "a", transform=copies)
    assert [episode["code"][0] for episode in EpisodeSource(tmp_path / "a")][:3] == [0, 1, 2]


@pytest.mark.parametrize("how", [{}, {"append": True}, {"overwrite": True}])
@pytest.mark.parametrize("version", [None, 1])
def test_only_a_transform_with_a_version_is_carried_on_with(tmp_path, out, how, version):
    def scaled(episode):
        if episode.file_name.endswith("2.npz") and settings["fails"] and list(target.glob(".unfinished/*/*/part-*")):
            raise ZeroDivisionError
        return Episode({**episode.steps, "code": episode.steps["code"] * 0 + settings["scale"]})

    settings, target = {"scale": 1, "fails": True}, out if how else tmp_path / "new"
    run = functools.partial(convert, arrays(tmp_path / "in", [4, 5, 6]), target, shard_size=1, transform=scaled, **how)
    with pytest.raises(ZeroDivisionError):
        run(transform_version=version)
    settings.update(scale=2, fails=False)
    run(transform_version=version)
    assert [episode["code"][0] for episode in everything(target)[-3:]] == ([1, 1, 2] if version else [2, 2, 2])
    assert not list(target.glob(".*"))


def test_a_job_array_needs_a_version_and_keeps_to_it(tmp_path):
    run = functools.partial(convert, arrays(tmp_path / "in", [0, 1]), tmp_path / "out", shard_size=1, transform=cut(1))
    with pytest.raises(pipeline.UsageError, match="Pass transform_version"):
        run(task=(0, 2))
    assert not (tmp_path / "out").exists()
    run(task=(0, 2), transform_version="one")
    for how in ({}, {"task": (1, 2)}):
        with pytest.raises(pipeline.UsageError, match="transform differed"):
            run(transform_version="two", **how)
    assert run(task=(1, 2), transform_version="one")[0].episodes == 2


def cut(steps):
    return lambda episode: episode[steps:]


@contextlib.contextmanager
def full_at_val(monkeypatch):
    def join(parts, conversion, real=FinishedParts.join):
        if conversion["split"] == "val":
            raise OSError("full")
        real(parts, conversion)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(FinishedParts, "join", join)
        yield


@pytest.fixture
def splits(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / "splits" / split, stored([0]))
    return tmp_path / "splits"


def lengths(out):
    return [EpisodeSource(out / split).lengths.tolist() for split in ("train", "val")]


def test_splits_that_were_rewritten_in_place_are_not_transformed_again(splits, monkeypatch):
    def run(steps):
        return convert(splits, splits, overwrite=True, transform=cut(steps), transform_version=steps)

    with full_at_val(monkeypatch):
        run(1)
    with pytest.raises(pipeline.UsageError, match="had rewritten .*train"):
        run(2)
    assert [report.steps for report in run(1)] == [3, 3]


def test_a_half_rewritten_dataset_may_be_finished_split_by_split(splits, monkeypatch):
    rewrite = functools.partial(convert, overwrite=True, transform=cut(1), transform_version=1)
    with full_at_val(monkeypatch):
        rewrite(splits, splits)
    rewrite(splits / "val", splits / "val")
    with pytest.raises(pipeline.UsageError, match="have changed since"):
        rewrite(splits, splits)
    assert lengths(splits) == [[3], [3]]


def test_an_interruption_during_the_report_transforms_nothing_twice(splits, monkeypatch):
    rewrite = functools.partial(convert, splits, splits, overwrite=True, transform=cut(1), transform_version=1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(conversion.report, "describe", lambda *arguments: 1 / 0)
        rewrite()
    assert [report.steps for report in rewrite()] == [3, 3]


def test_an_append_does_not_drop_the_parts_of_a_job_array(tmp_path, out):
    convert(arrays(tmp_path / "a", [3, 4]), out, append=True, shard_size=1, task=(0, 2))
    with pytest.raises(pipeline.UsageError, match="unfinished conversion whose inputs and options differed"):
        convert(arrays(tmp_path / "b", [5]), out, append=True)


def test_a_part_in_a_removed_split_is_named_and_then_cleared_away(tmp_path):
    for split in ("train", "val"):
        arrays(tmp_path / "both" / split, [0])
    convert(tmp_path / "both", tmp_path / "out")
    write(tmp_path / "out" / "val", stored([1]), append=True, part=(0, 1))
    shutil.rmtree(tmp_path / "both" / "val")
    convert(tmp_path / "both", tmp_path / "out", overwrite=True)
    with pytest.raises(pipeline.DataError, match="part 0 of 1"):
        pipeline.join_parts(tmp_path / "out" / "val")
    convert(tmp_path / "both", tmp_path / "out", overwrite=True)
    assert os.listdir(tmp_path / "out") == ["train"]


def test_a_rewritten_dataset_keeps_its_quality_for_appends(tmp_path):
    convert(arrays(tmp_path / "a", [0]), tmp_path / "out", codecs="jpeg", jpeg_quality=30)
    convert(tmp_path / "out", tmp_path / "out", overwrite=True, keep="video")
    grown = write(tmp_path / "out", [{"video": coded(0, 4)["video"]}], append=True)
    assert_same(grown[1], grown[0])


@pytest.mark.parametrize(("how", "expected"), [("overwrite", [3]), ("append", [4, 3])])
def test_without_a_version_what_cannot_be_taken_back_is_completed_once(tmp_path, splits, monkeypatch, how, expected):
    inputs = splits if how == "overwrite" else tmp_path / "in"
    for split in ("train", "val"):
        arrays(tmp_path / "in" / split, [1])
    with full_at_val(monkeypatch):
        convert(inputs, splits, transform=cut(1), **{how: True})
    for _ in range(2):
        with pytest.raises(pipeline.UsageError, match="is now complete"):
            convert(inputs, splits, transform=cut(2), **{how: True})
        assert lengths(splits) == [expected, expected]


def test_without_a_version_the_splits_of_an_interrupted_run_are_all_written_anew(tmp_path, splits, monkeypatch):
    with full_at_val(monkeypatch):
        convert(splits, tmp_path / "new", transform=cut(1))
    convert(splits, tmp_path / "new", transform=cut(2))
    assert lengths(tmp_path / "new") == [[2], [2]]
    assert not list((tmp_path / "new").rglob(".*"))


@pytest.mark.parametrize(("given", "used"), [(None, 30), (95, 95)])
def test_an_append_has_the_datasets_jpeg_quality_unless_given_another(tmp_path, given, used):
    first, second = arrays(tmp_path / "a", [0]), arrays(tmp_path / "b", [1])
    convert(first, tmp_path / "out", codecs="jpeg", jpeg_quality=30)
    convert(second, tmp_path / "out", append=True, jpeg_quality=given)
    convert(second, tmp_path / "alone", codecs="jpeg", jpeg_quality=used)
    assert jpegs(tmp_path / "out")[4:] == jpegs(tmp_path / "alone")


def test_a_field_gives_its_codec_and_whether_it_is_per_step(tmp_path):
    fields = {"video": Field("uint8", (8, 6, 3), codec="zstd"), "goal": Field("float64", (4,), per_step=False)}
    (report,) = convert(arrays(tmp_path / "in", [0], goal=np.ones(4)), tmp_path / "out", fields=fields)
    assert {name: report.fields[name] for name in fields} == fields
    assert converters.verify(report.path, tmp_path / "in").ok
    with pytest.raises(pipeline.UsageError, match="different codecs"):
        convert(tmp_path / "in", tmp_path / "b", fields=fields, codecs={"video": "lz4"})
    with pytest.raises(pipeline.UsageError, match="'code' is declared per episode"):
        convert(report.path, tmp_path / "b", fields={"code": Field("int64", per_step=False)})


@pytest.mark.parametrize("part", [None, (0, 2)])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_conversion_leaves_a_live_writer_alone(tmp_path, part, overwrite):
    with pipeline.EpisodeWriter(tmp_path / "out", part=part) as writer:
        writer.write(coded(5, 4))
        with pytest.raises(pipeline.UsageError, match="Another writer"):
            convert(arrays(tmp_path / "in", [0]), tmp_path / "out", overwrite=overwrite)
    if part:
        pipeline.EpisodeWriter(tmp_path / "out", part=(1, 2)).close()
        pipeline.join_parts(tmp_path / "out")
    assert_same(everything(tmp_path / "out"), stored([5]))


@pytest.mark.parametrize("append", [False, True])
def test_a_task_may_run_twice_at_once_and_again_after_the_end(tmp_path, out, monkeypatch, append):
    late, errors, real = [], [], conversion.run_task

    def attempt(*arguments):
        try:
            real(*arguments)
        except Exception as error:
            errors.append(error)

    def twice(job, task, advance):
        late.append((job, task))
        threads = [threading.Thread(target=attempt, args=(job, task)) for _ in range(2)]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))

    monkeypatch.setattr(conversion, "run_task", twice)
    target = out if append else tmp_path / "new"
    convert(arrays(tmp_path / "in", [3, 4]), target, append=append, shard_size=1)
    finished = files_of(target)
    attempt(*late[0])
    assert (errors, files_of(target) == finished) == ([], True)
    assert_same(everything(target), stored(range(0 if append else 3, 5)))
