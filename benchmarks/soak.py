"""A long run with everything on: video and JPEG, augmented, from a bucket, through a cache that holds half of it."""

import contextlib
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import data, remote
from benchmarks.harness import Result, apart

_WATCHED = ("MB of private memory", "threads", "connections", "other descriptors")
_MARKS = 40
_RESUME_EVERY = 100  # batches


def _write(path, settings):
    import pipeline

    codecs, rng = {"video": "h264", "wrist": "jpeg"}, np.random.default_rng(0)
    with pipeline.EpisodeWriter(path, codecs=codecs, shard_size=2 << 20) as writer:
        for video in data.episodes(settings.videos, 96, 160, 32):
            writer.write({"video": video, "wrist": video, "action": rng.random((len(video), 7), np.float32)})


def _loader(port, cache, cache_size):
    import pipeline

    cameras = ["video", "wrist"]
    transforms = [
        pipeline.RandomResizedCrop(cameras, 64),
        pipeline.ColorJitter(cameras, 0.1, 0.1, saturation=0.1, hue=0.05),
        pipeline.Normalize(cameras),
    ]
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "bench", "secret": "bench"}
    source = pipeline.EpisodeSource("s3://cached/data", storage_options=options, cache=cache, cache_size=cache_size)
    return pipeline.Loader(source, 4, 8, transforms=transforms)


def _usage(process):
    memory, sockets, others = process.memory_info(), 0, 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            is_socket = str(descriptor.readlink()).startswith("socket:")
            sockets, others = sockets + is_socket, others + (not is_socket)
    return (memory.rss - memory.shared) / 1e6, process.num_threads(), sockets, others


def _run(port, cache, cache_size, seconds):
    """What the process uses at evenly spaced times, and the number of batches."""
    batches, process, began, marks = iter(_loader(port, cache, cache_size)), psutil.Process(), time.monotonic(), []
    for count, _ in enumerate(batches, 1):
        if count % _RESUME_EVERY == 0:
            batches.set_state(batches.get_state())
        elif count % _RESUME_EVERY >= 10 and time.monotonic() - began > seconds * (len(marks) + 1) / _MARKS:
            marks.append(_usage(process))
        if len(marks) == _MARKS:
            break
    batches.close()
    return np.array(marks), count


def soak(settings):
    seconds = 600 * settings.scale
    with data.scratch(settings.warm) as folder, remote.slow_store(folder) as (port, requests):
        apart(_write, folder / "data", settings)
        size = sum(file.stat().st_size for file in (folder / "data").iterdir())
        marks, batches = apart(_run, port, folder / "cache", size // 2, seconds)
    result = Result(f"A run of {seconds:,.0f} seconds: {batches:,} batches, {requests.value:,} requests")
    first_half, second_half = marks.reshape(2, -1, marks.shape[1]).max(axis=1)
    for what, early, late in zip(_WATCHED, first_half, second_half, strict=True):
        # The pool keeps a connection for each request that was ever in flight at once, up to its limit.
        most = 300 if what == "connections" else 1.1 * early
        result.check(f"{what}: most in the first half", early)
        result.check(f"{what}: most in the second half", late, at_most=most)
    yield result
