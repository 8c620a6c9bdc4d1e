"""Foreign files are named, a doubt that would change values is a question, and all else is said by verify too."""

import gzip
import shutil

import h5py
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import hdf5, npz, records
from tests.helpers import coded, framed, put, video_example

NOISE = np.random.default_rng(0).bytes(3000)
FOREIGN = {
    "a.parquet": (b"PAR1" + NOISE, "Parquet"),
    "a.arrow": (b"ARROW1" + NOISE, "Arrow"),
    "a.mcap": (b"\x89MCAP0\r\n" + NOISE, "MCAP"),
    "a.zip": (b"PK\3\4" + NOISE, "zip archive"),
    "video.bin": (NOISE, "raw binary"),
    "video.gz": (gzip.compress(NOISE), "raw binary"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_file_is_named_and_not_called_damaged(tmp_path, name):
    data, kind = FOREIGN[name]
    put(tmp_path / "in" / name, data)
    with pytest.raises(pipeline.UsageError, match=f"(?s){kind}.*def read.*--reader"):
        converters.convert(tmp_path / "in", tmp_path / "out")


def test_a_riegeli_file_is_named(tmp_path):
    writer = ArrayRecordWriter(str(tmp_path / "whole"), "group_size:1")
    writer.write(b"record")
    writer.close()
    data = (tmp_path / "whole").read_bytes()
    end = 64 + 40 + int.from_bytes(data[72:80], "little")  # after the signature and the first chunk
    with pytest.raises(pipeline.DataError, match="Riegeli.*reader"):
        converters.convert(put(tmp_path / "a.riegeli", data[:end]), tmp_path / "out")


def test_videos_are_not_taken_out_of_a_dataset_with_tables(tmp_path):
    put(tmp_path / "in" / "videos" / "0.mp4", inputs.movie(2)[0])
    put(tmp_path / "in" / "data" / "0.parquet", FOREIGN["a.parquet"][0])
    with pytest.raises(pipeline.UsageError, match="Parquet.*only a part"):
        converters.convert(tmp_path / "in", tmp_path / "out")
    assert converters.convert(tmp_path / "in" / "*" / "*.mp4", tmp_path / "out")[0].steps == 2


def episode(path, number=0, length=3, **more):
    put(path, framed(video_example(coded(number, length)["video"], **more)))


def unwritten(folder):
    with h5py.File(put(folder / "a.h5", b""), "w") as file:
        file.create_dataset("action", (4, 2), "f4", chunks=(2, 2))[:2] = 1


def late(write):
    """The doubt is in the last of many files, which no sample reaches."""

    def write_all(folder):
        for number in range(12):
            hdf5(folder / f"{number}.h5", {"demo_0/action": [[number]], "demo_1/action": [[-1]]})
        with h5py.File(folder / "11.h5", "a") as file:
            write(file)

    return write_all


REMARKS = {
    "b.tfrecord of": lambda f: (episode(f / "a.tfrecord"), (f / "b.tfrecord").symlink_to("a.tfrecord")),
    "c.tfrecord of": lambda f: (episode(f / "a.tfrecord"), shutil.copy(f / "a.tfrecord", f / "c.tfrecord")),
    "a.tfrecord.bak of": lambda f: (episode(f / "a.tfrecord"), episode(f / "a.tfrecord.bak", 1)),
    "may be the rest": lambda f: npz(f / "a.npz", is_first=[0, 0, 1]),
    "/demo_2 are links": late(lambda file: file.update(demo_2=file["demo_0"])),
    "test_easy, test_hard": lambda f: [episode(f / d / "a", n) for n, d in enumerate(["test_easy", "test_hard"])],
}
LOSSES = {
    "a.mcap": lambda f: (episode(f / "a.tfrecord"), put(f / "a.mcap", FOREIGN["a.mcap"][0])),
    "11.h5": late(lambda file: file.update(extra=[1])),
}
QUESTIONS = {
    "d-00001-of-00003": lambda f: [episode(f / f"d-0000{n}-of-00003", n) for n in (0, 2)],
    "'frame_index' jumps": lambda f: npz(f / "a.npz", frame_index=[0, 1, 2, 50, 51]),
    "'is_first' is set inside": lambda f: records(f / "a", [{"steps/is_first": np.array([1, 0, 1])}]),
    "--per-episode goal": lambda f: episode(f / "a", goal=np.ones(3)),
    "--per-episode origin": lambda f: npz(f / "a.npz", action=np.ones((3, 2)), origin=np.ones(3)),
    "step,episode, which gives 7 episodes of 5": lambda f: np.save(put(f / "a.npy", b""), np.zeros((5, 7, 8, 8), "u1")),
    "never written": unwritten,
}


@pytest.mark.parametrize("text", [*REMARKS, *LOSSES])
def test_the_summary_and_verify_say_the_same(tmp_path, text):
    (REMARKS | LOSSES)[text](tmp_path / "in")
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    verdict = converters.verify(tmp_path / "out", tmp_path / "in")
    assert text in "\n".join(report.lines())
    assert verdict.ok is (text in REMARKS)
    assert text in "\n".join(verdict.problems or verdict.cautions)


@pytest.mark.parametrize("text", QUESTIONS)
def test_a_doubt_that_would_change_values_is_a_question(tmp_path, text):
    QUESTIONS[text](tmp_path / "in")
    with pytest.raises((pipeline.UsageError, pipeline.DataError), match=text):
        converters.convert(tmp_path / "in", tmp_path / "out", workers=1)


def test_gaps_in_the_counter_that_cuts_are_a_question(tmp_path):
    records(tmp_path / "in", [{"n": n} for n in (0, 4, 8, 0, 4, 20)])
    with pytest.raises(pipeline.DataError, match="'n' jumps from 4 to 20.*--gaps cut, which gives 3 episodes"):
        converters.convert(tmp_path / "in", tmp_path / "out", episode_counter="n")


@pytest.mark.parametrize("names", [("test_seen/a", "test_unseen/a"), ("test/seen/a", "test/unseen/a", "train/a")])
def test_seen_and_unseen_stay_apart(tmp_path, names):
    for number, name in enumerate(names):
        episode(tmp_path / "in" / name, number)
    reports = converters.convert(tmp_path / "in", tmp_path / "out")
    assert [report.split for report in reports] == ["test_seen", "test_unseen", "train"][: len(names)]
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
