"""Damaged LeRobot, Zarr and Minari datasets convert or are refused, within the limits."""

import json
import os
import shutil
import struct
import sys

import numpy as np
import pytest

import converters
from pipeline import DataError, UsageError
from tests.converters.test_limits import CAPPED, zeros_stream
from tests.helpers import run_python
from tests.robots import edit_column, edit_json, write_lerobot, write_minari, write_zarr

pytestmark = pytest.mark.stress

ROUNDS = int(os.environ.get("FUZZ_EXAMPLES", 30))
ODD_VALUES = [None, -1, 0, 1.5, 2**70, float("nan"), "", "x", "{", [], [0], [[]], {}, {"id": "zlib"}, True]


def write_zip(root):
    write_zarr(root / "store")
    shutil.make_archive(root / "a.zarr", "zip", root / "store")
    shutil.rmtree(root / "store")


WRITERS = {
    "lerobot v2": lambda root: write_lerobot(root, "v2.1", lengths=[3, 2]),
    "lerobot v3": lambda root: write_lerobot(root, lengths=[3, 2, 2]),
    "zarr 2": write_zarr,
    "zarr 3": lambda root: write_zarr(root, 3),
    "zarr shards": lambda root: write_zarr(root, 3, shards="end"),
    "zarr zip": write_zip,
    **{kind: lambda root, kind=kind: write_minari(root, kind, [3, 2]) for kind in ("hdf5", "arrow", "parquet")},
}


def with_odd_value(document, rng):
    if not isinstance(document, dict | list) or not document or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    keys = list(document) if isinstance(document, dict) else range(len(document))
    key = keys[rng.integers(len(keys))]
    document[key] = with_odd_value(document[key], rng)
    return document


def damaged(data, rng):
    if data.startswith(b"{") and rng.random() < 0.8:
        document, end = json.JSONDecoder().raw_decode(data.decode())
        return json.dumps(with_odd_value(document, rng)).encode() + data[end:]
    at = rng.integers(len(data))
    return data[:at] if rng.random() < 0.2 else data[:at] + rng.bytes(2) + data[at + 2 :]


@pytest.mark.parametrize("kind", WRITERS)
def test_damage_gives_a_dataset_or_a_refusal(tmp_path, kind):
    WRITERS[kind](tmp_path / "in")
    files, rng, refused = sorted(p for p in (tmp_path / "in").rglob("*") if p.is_file()), np.random.default_rng(0), 0
    descriptions = [file for file in files if file.read_bytes().startswith(b"{")] or files
    for number in range(ROUNDS):
        file = rng.choice(descriptions if number % 2 else files)
        original = file.read_bytes()
        file.write_bytes(damaged(original, rng))
        try:
            converters.convert(tmp_path / "in", tmp_path / "out", dry_run=True)
        except (DataError, UsageError):
            refused += 1
        file.write_bytes(original)
    assert refused


def zarr_chunk(compressor, data):
    def prepare(root):
        write_zarr(root)
        edit_json(root / "data/action/.zarray", compressor={"id": compressor})
        (root / "data/action/0.0").write_bytes(data())

    return prepare


def long_episode(root):
    write_lerobot(root)
    edit_column(root / "meta/episodes/chunk-000/file-000.parquet", "length", lambda lengths: [2**39, *lengths[1:]])


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_what_asks_for_too_much_is_refused_under_a_memory_cap(tmp_path):
    bombs = [
        zarr_chunk("zlib", zeros_stream),
        zarr_chunk("blosc", lambda: struct.pack("<4B3I", 2, 1, 1, 4, 2**31 - 99, 1 << 16, 32) + bytes(16)),
        long_episode,
    ]
    for number, prepare in enumerate(bombs):
        prepare(tmp_path / str(number))
    each = """
    for given in sys.argv[1:]:
        try:
            converters.convert(given, given + "-out", workers=1)
        except pipeline.DataError as error:
            print(error)
"""
    code = CAPPED.replace("    main()\n", each).replace(
        "import resource,", "import converters, pipeline, pyarrow.parquet, sys, resource,"
    )
    printed = str(run_python(code, *sorted(tmp_path.iterdir())))
    assert printed.count("larger than its array says") == 2 and "549,755,813,888 steps" in printed
