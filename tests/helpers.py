import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import struct
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import xxhash

import pipeline
from converters import cli
from converters.readers import protos, tfrecord

ROOT = Path(__file__).parent.parent
LENGTHS = [1, 3, 4, 5, 9, 300, 17, 4, 12, 2, 30, 8, 6]


def coded(episode, length, size=(8, 6)):
    step = np.arange(length)
    video = np.zeros((length, *size, 3), np.uint8)
    video[..., 0] = episode + 1
    video[..., 1] = step[:, None, None] % 256
    video[..., 2] = np.arange(size[0] * size[1]).reshape(size) % 256
    code = (episode + 1) * 1000 + step
    return {"video": video, "code": code, "action": np.stack([code, -code], axis=1).astype(np.float32)}


def write_coded(path, lengths, size=(8, 6), **settings):
    with pipeline.EpisodeWriter(path, **settings) as writer:
        for episode, length in enumerate(lengths):
            writer.write(coded(episode, length, size), {"level": episode, "title": f"film {episode // 2}"})
    return pipeline.EpisodeSource(path)


def write(path, episodes, **settings):
    """`episodes` are dicts of steps, or (steps, metadata) pairs."""
    with pipeline.EpisodeWriter(path, **settings) as writer:
        for episode in episodes:
            writer.write(*episode) if isinstance(episode, tuple) else writer.write(episode)
    return pipeline.EpisodeSource(path)


def take(batches, count):
    return list(itertools.islice(batches, count))


def join(batches):
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def canonical(value):
    """A form that compares equal only if dtypes, shapes and bytes do."""
    if isinstance(value, dict):
        return {name: canonical(item) for name, item in value.items()}
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, list) or np.asarray(value).dtype == object:
        return [canonical(item) for item in value]
    value = np.asarray(value)
    return str(value.dtype), value.shape, value.ravel().tolist() if value.dtype.char in "gG" else value.tobytes()


def assert_same(found, expected):
    found, expected = canonical(found), canonical(expected)
    if found != expected:  # pytest's own diff of megabytes would take minutes
        names = [k for k in {**found, **expected} if found.get(k) != expected.get(k)] if isinstance(found, dict) else []
        raise AssertionError(f"{names}: {found!r:.300} != {expected!r:.300}")


def digest(value):
    value = dict(sorted(value.items())) if isinstance(value, dict) else value
    return hashlib.sha256(repr(canonical(value)).encode()).hexdigest()[:16]


def everything(path):
    source = pipeline.EpisodeSource(path)
    return [source[i] for i in range(len(source))]


def files_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in sorted(Path(folder).rglob("*")) if p.is_file()}


def index_of(folder):
    (file,) = Path(folder).glob("index*.bin")
    return file


def shards_of(folder):
    return sorted(Path(folder).glob("shard-*.array_record"))


def listing(folder):
    """The files' names, without the checksums in them."""
    return sorted(re.sub("-[0-9a-f]{16}", "", name) for name in files_of(folder))


def write_manifest(folder, document):
    """Gives an edited manifest the checksum that docs/format.md describes."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    Path(folder, "manifest.json").write_text(json.dumps({**content, "checksum": checksum}))


def _fill(feature, values):
    if isinstance(values, bytes | str):
        values = [values]
    if isinstance(values, list) and (not values or isinstance(values[0], bytes | str)):
        feature.bytes_list.value.extend(value.encode() if isinstance(value, str) else value for value in values)
    else:
        values = np.ravel(values)
        values = values.astype(np.int64) if values.dtype == bool else values
        (feature.float_list if values.dtype.kind == "f" else feature.int64_list).value.extend(values.tolist())


def example(features, lists=None):
    record = protos.record_class()()
    for key, values in features.items():
        _fill(record.context.entries.add(key=key).value, values)
    for key, steps in (lists or {}).items():
        entry = record.lists.entries.add(key=key)
        for values in steps:
            _fill(entry.value.feature.add(), values)
    return record.SerializeToString()


def video_example(video, **more):
    shape = dict(zip(("sequence_length", "height", "width", "channels"), video.shape, strict=True))
    return example({"raw_video": video.tobytes(), **shape, **more})


def framed(*records):
    parts = [part for record in records for part in (struct.pack("<Q", len(record)), record)]
    return b"".join(part + struct.pack("<I", tfrecord.masked_crc(part)) for part in parts)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_videos(folder, files, per_file, length=6, size=(8, 6)):
    """TFRecords of raw video. Returns the videos in the order of conversion."""
    videos = [coded(i % 250, length + i % 3, size)["video"] for i in range(files * per_file)]
    for number in range(files):
        put(folder / f"part{number}.tfrecord", framed(*map(video_example, videos[number * per_file :][:per_file])))
    return videos


def episodes(*arguments):
    """Runs the command line in this process. An exception that would print a traceback fails the test."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["episodes", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", pipeline.DataWarning)
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code or 0
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def start_python(code, *arguments, **settings):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **settings.pop("env", {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes, **settings)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == status, f"{process.returncode}\n{out}\n{err}"
    # Grain says this on import beside an old JAX.
    return SimpleNamespace(out=out, err=re.sub("WARNING:absl:Failed to load jax profiler.*\n", "", err))


def run_python(code, *arguments, status=0, **settings):
    return finish(start_python(code, *arguments, **settings), status)
