import gzip
import io
import json
import os
import re
import zlib

import numpy as np
import pytest

import converters
import pipeline
from converters.readers.records import protos, tfrecord
from tests.helpers import assert_same, coded, episodes, everything, framed, put, video_example

VIDEOS = [coded(i, 2, (2, 2))["video"] for i in range(3)]
RECORDS = [framed(video_example(video)) for video in VIDEOS]
FILE = b"".join(RECORDS)
STARTS = np.cumsum([0, *map(len, RECORDS)]).tolist()
WRAPPERS = {
    "plain": lambda data: data,
    "gzip": gzip.compress,
    "members": lambda data: gzip.compress(data[:50]) + gzip.compress(b"") + gzip.compress(data[50:]) + bytes(100),
    "zlib": zlib.compress,
}


@pytest.fixture
def _advice_is_followed():
    """Replaces the shared check, which would write a dataset for each damaged byte. `survivors` stands in for it."""


def survivors(data):
    """The records that skipping leaves, framed again."""
    return [framed(record.data) for record in tfrecord.records(io.BytesIO(data), "file", len(data)) if record.data]


def promise(episodes):
    return f"--on-error skip, which gives {episodes} episode" if episodes else ""


def read(data):
    return [record.take() for record in tfrecord.records(io.BytesIO(data), "file", len(data))]


def record_at(byte):
    return int(np.searchsorted(STARTS, byte, side="right")) - 1


def place(byte):
    record = record_at(byte)
    return re.escape(f"data, record {record} (byte {STARTS[record]})")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_compression_is_told_by_content(tmp_path, wrapper):
    file = put(tmp_path / ("DATA.GZ" if wrapper == "plain" else "data.tfrecord"), WRAPPERS[wrapper](FILE))
    (report,) = converters.convert(file, tmp_path / "out")
    assert_same(everything(tmp_path / "out"), [{"video": video} for video in VIDEOS])
    assert report.fields["video"].codec == ("raw" if wrapper == "plain" else "zstd")


@pytest.mark.parametrize("size", [35_615, 40_056])
def test_a_plain_file_that_starts_with_compression_magic(size):
    record = os.urandom(size)
    assert framed(record)[:2] in (b"\x1f\x8b", b"\x78\x9c")
    assert read(framed(record)) == [record]


def test_a_compressed_record_may_be_larger_than_the_read_size():
    record = bytes(range(256)) * 150_000
    assert read(gzip.compress(framed(record, b"x"), 1)) == [record, b"x"]


@pytest.mark.stress
def test_a_cut_at_any_byte_names_file_record_and_offset(tmp_path):
    for cut in range(1, len(FILE)):
        file = put(tmp_path / "data", FILE[:cut])
        assert survivors(FILE[:cut]) == RECORDS[: record_at(cut)]
        if cut in STARTS:
            assert converters.convert(file, tmp_path / str(cut))[0].episodes == STARTS.index(cut)
        else:
            with pytest.raises(pipeline.DataError, match=f"{place(cut)}.*truncated.*{promise(record_at(cut))}"):
                converters.convert(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.stress
def test_a_flip_in_any_byte_names_file_record_and_offset(tmp_path):
    for byte in range(len(FILE)):
        data = FILE[:byte] + bytes([FILE[byte] ^ 1 << byte % 8]) + FILE[byte + 1 :]
        assert survivors(data) == [record for number, record in enumerate(RECORDS) if number != record_at(byte)]
        with pytest.raises(pipeline.DataError, match=f"{place(byte)}.*CRC.*{promise(2)}"):
            converters.convert(put(tmp_path / "data", data), tmp_path / "out")


@pytest.mark.parametrize("wrapper", ["gzip", "zlib"])
def test_a_compressed_file_cut_anywhere_is_an_error(tmp_path, wrapper):
    data = WRAPPERS[wrapper](FILE)
    for cut in range(1, len(data)):
        left = survivors(data[:cut])
        assert left == RECORDS[: len(left)]
        with pytest.raises(pipeline.DataError, match=rf"data, record \d \(byte \d+.*truncated.*{promise(len(left))}"):
            converters.convert(put(tmp_path / "data", data[:cut]), tmp_path / "out")


@pytest.mark.parametrize("byte", [0, 5, 9, 40, len(RECORDS[0]) - 1])
@pytest.mark.parametrize("record", [0, 1, 2])
def test_skipping_loses_only_the_damaged_record_and_says_why(tmp_path, record, byte):
    data = bytearray(FILE)
    data[STARTS[record] + byte] ^= 4
    result = episodes("convert", put(tmp_path / "data", data), "--out", tmp_path / "out", "--on-error", "skip")
    assert (result.status, "Skipped 1 bad" in result.out) == (0, True)
    assert_same(everything(tmp_path / "out"), [{"video": v} for i, v in enumerate(VIDEOS) if i != record])
    (skipped,) = map(json.loads, (tmp_path / "out" / "skipped.jsonl").read_text().splitlines())
    assert re.search(place(STARTS[record]), skipped["where"])
    assert "CRC" in skipped["why"]
    assert episodes("verify", tmp_path / "out", "--against", tmp_path / "data").status == 1


def test_skipping_ends_on_garbage(tmp_path):
    put(tmp_path / "in" / "a.tfrecord", np.random.default_rng(0).bytes(300_000))
    put(tmp_path / "in" / "b.tfrecord", gzip.compress(FILE)[:-30])
    put(tmp_path / "in" / "c.tfrecord", framed(b"\xff\xff", b"") + FILE + bytes(100_000))
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert report.skipped == 5
    assert_same(everything(tmp_path / "out")[-3:], [{"video": video} for video in VIDEOS])


def test_records_of_an_unknown_kind_are_refused_without_reading_them_all(tmp_path, monkeypatch):
    parsed, parse = [], protos.parse
    monkeypatch.setattr(protos, "parse", lambda data: parsed.append(data) or parse(data))
    with pytest.raises(pipeline.UsageError, match="(?s)record 0 .*no tf.train.Example.*--reader"):
        converters.convert(put(tmp_path / "data", framed(b"0,1,2") * 1000), tmp_path / "out")
    assert 0 < len(parsed) < 100
