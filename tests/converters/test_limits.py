"""Input that asks for too much is refused under a memory cap, and large honest input stays in bounds."""

import gzip
import io
import json
import struct
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest

from converters.readers.records import tfrecord
from tests.helpers import episodes, example, framed, put, run_python, video_example
from tests.videos import write_video
from tests.warm import WarmPython

pytestmark = [pytest.mark.stress, pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")]

CAPPED = """
    import resource, psutil
    from converters.cli import main
    cap = psutil.Process().memory_info().vms + (400 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    main()
"""
MEASURED = """
    from converters.cli import main
    try:
        main()
    finally:
        print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def header(length):
    return struct.pack("<QI", length, tfrecord.masked_crc(struct.pack("<Q", length)))


def zeros_stream():
    """A zlib stream of 2 GB of zeros, made from one repeated block."""
    stream = zlib.compressobj()
    first, block = (stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + block * 2000


def png_of(side):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(bytes(1000)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )


def tfds_with(node, value):
    schema = {
        "featuresDict": {
            "features": {
                "steps": {"sequence": {"length": "-1", "feature": {"featuresDict": {"features": {"x": node}}}}}
            }
        }
    }
    return {"features.json": json.dumps(schema).encode(), "data": framed(example({"steps/x": value}))}


def zlib_tensor(size):
    return {"tensor": {"dtype": "uint8", "encoding": "zlib", "shape": {"dimensions": [size]}}}


def nested(depth):
    return {"text": {}} if not depth else {"featuresDict": {"features": {"a": nested(depth - 1)}}}


def huge_npz():
    array, archive = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(array, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("x.npy", array.getvalue())
    return archive.getvalue()


def hdf5_with(fill):
    file = io.BytesIO()
    with h5py.File(file, "w") as written:
        fill(written)
    return {"a.h5": file.getvalue()}


def hollow(shape, chunks):
    return hdf5_with(lambda file: file.create_dataset("done", shape, "u1", chunks=chunks, compression="gzip"))


def branching_links(file):
    file["x"], group = [1], file.create_group("g")
    for _ in range(25):
        group["b"] = group = group.create_group("a")


CASES = {
    "hdf5 steps": (lambda: hollow((2**38,), (1024,)), "never written"),
    "hdf5 chunk": (lambda: hollow((2**15, 2**16), (2**15, 2**16)), "above the limit"),
    "hdf5 links": (lambda: hdf5_with(branching_links), "above the limit"),
    "length field": (lambda: {"data": header(2**60)}, "above the limit"),
    "length past the end": (lambda: {"data": header(2**30) + bytes(100)}, "truncated"),
    "length in gzip": (lambda: {"data": gzip.compress(header(2**30) + bytes(100))}, "truncated"),
    "gzip bomb": (
        lambda: {"data": gzip.compress(header(2**33)) + gzip.compress(bytes(1 << 24)) * 512},
        "above the limit",
    ),
    "gzip bomb within the limit": (
        lambda: {"data": gzip.compress(header(2**30)) + gzip.compress(bytes(1 << 24)) * 65},
        "record 0",
    ),
    "zlib bomb": (lambda: tfds_with(zlib_tensor("7"), zeros_stream()), "expands past"),
    "zlib bomb of unknown shape": (lambda: tfds_with(zlib_tensor("-1"), zeros_stream()), "above the limit"),
    "png bomb": (lambda: {"0.png": png_of(60_000)}, "above the limit"),
    "frame size": (
        lambda: {"data": framed(video_example(np.zeros((1, 1, 1, 1), np.uint8), height=2**20, width=2**20))},
        "above the limit",
    ),
    "steps": (
        lambda: {"data": framed(video_example(np.zeros((1, 1, 1, 1), np.uint8), sequence_length=2**39))},
        "raw_video",
    ),
    "fields": (lambda: {"data": framed(example(dict.fromkeys(map("k{}".format, range(5000)), 1)))}, "above the limit"),
    "nesting": (lambda: tfds_with(nested(50), "x"), "above the limit"),
    "deep json": (lambda: {**tfds_with(nested(0), "x"), "features.json": b"[" * 10**6}, "not valid JSON"),
    "npz header": (lambda: {"a.npz": huge_npz()}, "needs 1,000,000,000,000 bytes"),
    "git lfs": (
        lambda: {"a.tfrecord": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"},
        "git lfs pull",
    ),
}


@pytest.fixture(scope="module")
def python():
    with WarmPython("converters.cli") as warm:
        yield warm


@pytest.mark.parametrize("case", CASES)
def test_refused_under_a_memory_cap(python, tmp_path, case):
    files, message = CASES[case]
    for name, data in files().items():
        put(tmp_path / "in" / name, data)
    err = python.run(CAPPED, "convert", tmp_path / "in", "--out", tmp_path / "out", "--workers", 1, status=1).err
    assert message in err
    assert str(tmp_path / "in") in err
    assert "Traceback" not in err


def test_a_split_cannot_name_a_path(tmp_path):
    info = {"name": "d", "splits": [{"name": "../escaped", "shardLengths": ["1"], "filepathTemplate": "data"}]}
    for name, data in {**tfds_with(nested(0), "x"), "dataset_info.json": json.dumps(info).encode()}.items():
        put(tmp_path / "in" / name, data)
    assert "cannot name a split" in episodes("convert", tmp_path / "in", "--out", tmp_path / "out").err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def peak_megabytes(folder, *flags):
    result = run_python(MEASURED, "convert", folder / "in", "--out", folder / "out", "--workers", 1, *flags)
    return int(result.out.split()[-1]) / 1000


def test_memory_stays_within_four_records_and_200_mb(tmp_path):
    put(tmp_path / "in", framed(video_example(np.ones((1000, 200, 200, 3), np.uint8))) * 3)
    assert peak_megabytes(tmp_path) < 4 * 120 + 200


def test_a_long_video_streams_through(tmp_path):
    greys = np.broadcast_to((np.arange(700) * 4).astype(np.uint8)[:, None, None, None], (700, 512, 512, 3))  # 550 MB
    write_video(tmp_path / "clip.mp4", greys, "mpeg4")
    (tmp_path / "clip.mp4").rename(tmp_path / "in")
    assert peak_megabytes(tmp_path, "--codec", "lz4") < 200
