"""A user's function from a path to episodes is a format like any other."""

import functools
import sys

import fsspec
import numpy as np
import pytest

import converters
import pipeline
from converters import Episode
from tests.converters.inputs import follow, image, movie
from tests.helpers import assert_same, coded, episodes, everything, put

SCRIPT = """
import numpy as np
import converters

def read(path):
    for line in path.read_text().splitlines():
        yield converters.Episode({"x": np.array(line.split(), int)}, {"name": path.stem})
"""


def read(path, scale=1):
    for line in path.read_text().splitlines():
        yield Episode({"x": scale * np.array(line.split(), int)}, {"name": path.stem})


@pytest.fixture
def logs(tmp_path):
    for number in range(4):
        put(tmp_path / "in" / f"{number}.log", f"{number} 1 2\n{number} 3\n".encode())
    put(tmp_path / "in" / "README.md", b"Not for the reader.")
    return tmp_path / "in"


EXPECTED = [{"x": np.array([n, *rest]), "name": str(n)} for n in range(4) for rest in ([1, 2], [3])]


@pytest.mark.parametrize(
    "settings", [{"workers": 1}, {"workers": 2, "shard_size": 8}, {"runner": "FnApiRunner", "shard_size": 8}]
)
def test_it_converts_and_verifies_anywhere(logs, tmp_path, settings):
    converters.convert(logs, tmp_path / "out", reader=lambda path: read(path), **settings)
    assert_same(everything(tmp_path / "out"), EXPECTED)
    assert converters.verify(tmp_path / "out", logs, reader=read).ok
    assert not converters.verify(tmp_path / "out", logs, reader=functools.partial(read, scale=2)).ok
    with pytest.raises(pipeline.UsageError, match="made with a reader"):
        converters.verify(tmp_path / "out", logs)


@pytest.mark.parametrize("name", ["my_logs:read", "my_logs.py:read"])
def test_the_command_finds_it_in_the_current_folder(logs, tmp_path, monkeypatch, name):
    put(tmp_path / "my_logs.py", SCRIPT.encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert episodes("convert", "in", "--out", "out", "--reader", name, "--shard-size", 8).status == 0
    assert_same(everything(tmp_path / "out"), EXPECTED)
    assert episodes("verify", "out", "--reader", name, "--against", "in").status == 0
    assert "Did you mean 'read'" in episodes("convert", "in", "--out", "x", "--reader", "my_logs:raed").err
    assert "cannot be imported" in episodes("convert", "in", "--out", "x", "--reader", "no_logs:read").err


def test_a_job_array_shares_the_work_but_not_with_another_reader(logs, tmp_path):
    def task(number, reader):
        return converters.convert(logs, tmp_path / "out", reader=reader, task=(number, 2), shard_size=8)[0]

    def differs_only_later(path):
        yield from read(path, 1 if path.stem == "0" else 2)

    assert not task(0, read).finished
    for other in (functools.partial(read, scale=2), differs_only_later):
        with pytest.raises(pipeline.UsageError, match="whose reader differed"):
            task(1, other)
    assert task(1, read).finished
    assert_same(everything(tmp_path / "out"), EXPECTED)


def test_a_run_carries_on_from_the_finished_files(logs, tmp_path):
    put(logs / "0.log", b"4 1\n" * 8)  # the sample ends with this file
    opened, outage = [], [OSError(5, "Input/output error")]

    def flaky(path):
        opened.append(path.stem)
        if path.stem == "2" and outage:
            raise outage.pop()
        yield from read(path)

    run = functools.partial(converters.convert, logs, tmp_path / "out", reader=flaky, workers=1, shard_size=8)
    with pytest.raises(OSError, match="Input/output"):
        run(on_error="skip")
    opened.clear()
    assert run(on_error="skip")[0].episodes == 14
    assert set(opened) == {"0", "2", "3"}


def test_an_exception_costs_the_rest_of_its_file(logs, tmp_path):
    put(logs / "1.log", b"1 1 2\nx\n1 4\n")
    with pytest.raises(pipeline.DataError, match=r"1\.log: the reader raised ValueError in test_own_reader.py, line"):
        converters.convert(logs, tmp_path / "out", reader=read, workers=1)
    (report,) = converters.convert(logs, tmp_path / "out", reader=read, workers=1, on_error="skip")
    assert report.skipped == 1
    assert_same(everything(report.path), EXPECTED[:3] + EXPECTED[4:])


def test_pieces_may_reuse_their_arrays_and_give_the_same_dataset(logs, tmp_path):
    whole = coded(0, 12)

    def pieces():
        held = {name: values[:3].copy() for name, values in whole.items()}
        for start in range(0, 12, 3):
            for name, values in held.items():
                values[...] = whole[name][start : start + 3]
            yield Episode(held, {"level": 3}, fps=5)

    converters.convert(logs / "0.log", tmp_path / "a", reader=lambda path: [pieces()], workers=1)
    converters.convert(logs / "0.log", tmp_path / "b", reader=lambda path: Episode(whole, {"level": 3}, fps=5))
    a, b = pipeline.EpisodeSource(tmp_path / "a"), pipeline.EpisodeSource(tmp_path / "b")
    assert_same(a[0], b[0])
    assert (a.ids.tolist(), a.fps.tolist()) == (b.ids.tolist(), [5])


@pytest.mark.parametrize("as_given", [lambda path: path, lambda path: path.read_bytes()])
def test_videos_and_image_files_keep_their_bytes(tmp_path, as_given):
    data, frames = movie(5)
    stills = coded(0, 5)["video"]
    paths = [put(tmp_path / f"{step}.png", image(frame)) for step, frame in enumerate(stills)]

    def reader(path):
        yield Episode({"film": as_given(path), "still": list(map(as_given, paths)), "action": np.arange(5)})

    (report,) = converters.convert(put(tmp_path / "a.mp4", data), tmp_path / "out", reader=reader, workers=1)
    assert [field.codec for field in report.fields.values()] == ["video", "png", "raw"]
    source = pipeline.EpisodeSource(report.path)
    assert_same(source[0], {"film": frames, "still": stills, "action": np.arange(5)})
    assert source.fps.tolist() == [10]


def test_a_file_in_a_bucket_comes_as_a_local_path(logs, tmp_path):
    for file in logs.glob("*.log"):
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{file.name}", file.read_bytes())
    converters.convert(f"memory://{tmp_path.name}", tmp_path / "out", reader=read, workers=1)
    assert_same(everything(tmp_path / "out"), EXPECTED)


def test_a_file_without_episodes_is_named(logs, tmp_path):
    put(logs / "notes.txt", b"calibrated")
    (report,) = converters.convert(logs, tmp_path / "out", reader=lambda p: read(p) if p.suffix == ".log" else None)
    assert (report.episodes, report.dropped) == (8, 0)
    assert "notes.txt: the reader gave no episode" in report.notes[0]


@pytest.mark.parametrize("result", [{"x": [1]}, [{"x": [1]}], [[{"x": [1]}]], 3, [Episode({})]])
def test_other_results_are_refused_even_when_skipping(logs, tmp_path, result):
    with pytest.raises(pipeline.UsageError, match="Episode"):
        converters.convert(logs, tmp_path / "out", reader=lambda path: result, on_error="skip")


def test_the_example_in_a_refusal_runs(tmp_path, monkeypatch):
    message = episodes("convert", put(tmp_path / "a.mcap", b"\x89MCAP0\r\n"), "--out", tmp_path / "out").err
    code = "\n".join(line[4:] for line in message.splitlines() if line.startswith("    "))
    load = "load = lambda path: [type('Run', (), dict(actions=[1, 2, 3], frames=[4, 5], task='a'))]"
    put(tmp_path / "my_data.py", f"{code}\n{load}".encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_data", raising=False)
    assert "--reader my_data:read" in message
    assert follow("a.mcap", "out", "--reader", "my_data:read") == ("--align trim", "1 episode of 2 steps")


def test_an_id_is_the_same_in_pieces_and_under_another_file_name(logs, tmp_path):
    def in_pieces(path):
        for whole in read(path):
            yield [whole[:1], Episode(whole[1:].steps)]

    for reader in (read, in_pieces):
        converters.convert(logs, tmp_path / reader.__name__, reader=reader)
        for file in list(logs.glob("*.log")):
            file.rename(file.with_stem(f"take{file.stem}"))
    assert_same(*(pipeline.EpisodeSource(tmp_path / name).ids for name in ("read", "in_pieces")))


def test_only_the_last_piece_is_aligned(logs, tmp_path):
    even, uneven = Episode({"a": [1, 2], "b": [1, 2]}), Episode({"a": [3], "b": [3, 4]})
    converters.convert(logs / "0.log", tmp_path / "out", reader=lambda path: [[even, uneven]], align="pad")
    assert_same(everything(tmp_path / "out"), [{"a": np.array([1, 2, 3, 0]), "b": np.array([1, 2, 3, 4])}])
    with pytest.raises(pipeline.DataError, match="in a piece that is not the last"):
        converters.convert(logs / "0.log", tmp_path / "bad", reader=lambda path: [[uneven, even]], align="pad")


def test_the_code_of_a_callable_object_counts_too(logs, tmp_path):
    class Plain:
        def __call__(self, path):
            return Episode({"x": [int(path.stem)]})

    class Doubler:
        def __call__(self, path):
            return Episode({"x": [2 * int(path.stem)]})

    share = functools.partial(converters.convert, logs, tmp_path / "out", shard_size=1)
    share(reader=Plain(), task=(0, 2))
    with pytest.raises(pipeline.UsageError, match="whose reader differed"):
        share(reader=Doubler(), task=(1, 2))
    assert share(reader=Plain(), task=(1, 2))[0].finished
