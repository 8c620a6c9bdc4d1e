"""Costs that must not grow: with episode length, hosts, the training step, episodes and time."""

import itertools
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import data, loaders
from benchmarks.harness import BATCH, CORES, LENGTH, SPAWN, WINDOW, Result, apart, peak_megabytes, race
from benchmarks.video import SHAPES, count_for

_SHARD_EPISODES = 500
_GIL_TARGETS = {(SHAPES[0], "raw"): 0.05, (SHAPES[1], "raw"): 0.12}


def write(path, shape, settings, length=LENGTH, codec="raw"):
    count = max(1, count_for(440e6, shape, settings) * LENGTH // length)
    data.write_ours(path, data.episodes(settings.videos, *shape[:2], max(count, 2), length), codec)


def _bytes_read(loader, batches=50):
    """What the kernel says that the process read, and what the batches held."""
    delivered, before = 0, psutil.Process().io_counters().read_chars
    for step in range(batches):
        delivered += loader.batch_at(step)["video"].nbytes
    return psutil.Process().io_counters().read_chars - before, delivered


def _overhead(path):
    os.environ["EPISODE_PIPELINE_MMAP"] = "0"  # the system does not count what is read from a map
    read, delivered = _bytes_read(loaders.ours(path))
    return read / delivered


def long_episodes(settings):
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder:
            for length in (LENGTH, 10_000):
                write(folder / str(length), shape, settings, length)
            contenders = {f"{n:,} frames": partial(loaders.ours, folder / str(n)) for n in (LENGTH, 10_000)}
            title = f"Episode length, {'x'.join(map(str, shape))}, cached"
            result = race(title, "frames", BATCH * WINDOW, contenders, settings)
            result.compare("10,000 frames", "160 frames", 0.85)
            result.check("bytes read / bytes delivered", apart(_overhead, folder / "10000"), at_most=1.5)
        yield result


def _share_of_the_bytes(path):
    os.environ["EPISODE_PIPELINE_MMAP"] = "0"
    one_host, all_hosts = (loaders.ours(path, batch=64 * BATCH, shard_index=0, shard_count=n) for n in (64, 1))
    return _bytes_read(one_host, 5)[0] / _bytes_read(all_hosts, 5)[0]


def _share_of_planning(path):
    import pipeline

    one_host = loaders.ours(path, batch=64 * BATCH, shard_index=0, shard_count=64)
    shard, slicer = pipeline.ShardRows(64 * BATCH, 0, 64), pipeline.SliceWindows(one_host.source, WINDOW)
    began = time.process_time()
    for step in range(1024):
        slicer.map(shard.map(step))
    planned = time.process_time()
    for _ in itertools.islice(one_host, 1024):
        pass
    return (planned - began) / (time.process_time() - planned)


def _first_batches(path):
    seconds = {0: [], 10**9: []}
    for _, step in itertools.product(range(50), seconds):
        loader = loaders.ours(path)
        state, began = loader.iter_from(step).get_state(), time.perf_counter()
        with iter(loader) as iterator:
            iterator.set_state(state)
            next(iterator)
            seconds[step].append(time.perf_counter() - began)
    return [statistics.median(times) for times in seconds.values()]


def _own_memory():
    """Without mapped files, whose pages are the system's cache."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def _memory(path, batches):
    loader = loaders.ours(path)
    before, marks = _own_memory(), []
    for step, batch in enumerate(itertools.islice(loader, batches)):
        if step % (batches // 20) == 0:
            marks.append(_own_memory() - before - loader.prefetch * batch["video"].nbytes)
    return (max(marks[10:]) - max(marks[:10])) / 1e6, max(marks) / 1e6


def steady(settings):
    result = Result("Hosts, resuming and memory, 64x64x3, cached")
    with data.scratch(settings.warm) as folder:
        write(folder / "raw", SHAPES[1], settings)
        share, planning = apart(_share_of_the_bytes, folder / "raw"), apart(_share_of_planning, folder / "raw")
        result.check("one host of 64: its share of the bytes, times 64", share * 64, 0.99, 1.01)
        result.check("one host of 64: planning's share of its CPU time", planning, at_most=0.05)
        first, late = apart(_first_batches, folder / "raw")
        result.check("first batch at step 0, ms", first * 1000)
        result.check("first batch at step 10^9 / at step 0", late / first, at_most=1.15)
        batches = max(100, round(20_000 * settings.scale))
        growth, most = apart(_memory, folder / "raw", batches)
        result.check(f"memory growth in the second half of {batches:,} batches, MB", max(growth, 0), at_most=10)
        result.check("memory beyond the prefetched batches, MB", most, at_most=64)
    yield result


def _write_part(path, part, parts):
    from pipeline import EpisodeWriter

    with EpisodeWriter(path, part=(part, parts)) as writer:
        for number in range(part * _SHARD_EPISODES, (part + 1) * _SHARD_EPISODES):
            writer.write({"state": np.full((16 + number % 8, 2), number, np.int32)})


def _open(path):
    from pipeline import EpisodeSource, Loader

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    loader = Loader(EpisodeSource(path), 8, 1024, shard_index=0, shard_count=1, provenance=True)
    iterator = iter(loader)
    iterator.get_state()
    seconds = time.perf_counter() - began
    for batch in itertools.islice(iterator, 20):
        np.testing.assert_array_equal(batch["state"][:, 0, 0], batch["_episode"])
    return seconds, peak_megabytes(os.getpid()) - before / 1e6


def many_episodes(settings):
    from pipeline import join_parts

    result, costs = Result("Opening a source and a loader, with a limit of 256 descriptors"), []
    for shards in (max(1, round(200 * settings.scale)), max(10, round(2000 * settings.scale))):
        with data.scratch(settings.warm) as folder, ProcessPoolExecutor(CORES, SPAWN) as pool:
            list(pool.map(partial(_write_part, folder, parts=shards), range(shards), chunksize=10))
            join_parts(folder)
            seconds, megabytes = map(statistics.median, zip(*(apart(_open, folder) for _ in range(3)), strict=True))
        costs.append(seconds)
        what = f"{shards * _SHARD_EPISODES:,} episodes in {shards:,} shards"
        result.check(f"{what}: seconds", seconds, at_most=1)
        result.check(f"{what}: peak MB", megabytes, at_most=150)
    result.check("time for ten times the episodes, as a ratio", costs[1] / costs[0], at_most=10)
    yield result


_PROFILED = """
import importlib, sys
module, function, path = sys.argv[1:]
iterator = iter(getattr(importlib.import_module(module), function)(path, num_threads=1))
next(iterator)
print(flush=True)
for _ in iterator:
    pass
"""


def gil_share(make_loader, path, folder, settings):
    """py-spy's samples that hold the GIL, over all its samples of a loader that keeps one thread busy."""
    spy, rate = shutil.which("py-spy", path=Path(sys.executable).parent), 250
    seconds = max(1, round(12 * settings.seconds))
    program = [sys.executable, "-c", _PROFILED, make_loader.__module__, make_loader.__name__, str(path)]
    with subprocess.Popen(program, stdout=subprocess.PIPE) as loader:
        try:
            loader.stdout.readline()
            flags = ["--gil", "--nonblocking", "--format", "raw", "--rate", rate, "--duration", seconds]
            command = [spy, "record", *flags, "--pid", loader.pid, "--output", folder / "samples"]
            report = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout
        finally:
            loader.kill()
    # A sample that fails has caught the interpreter at work, so it counts as holding the GIL.
    words = report.split()
    return (int(words[words.index("Samples:") + 1]) + int(words[words.index("Errors:") + 1])) / (rate * seconds)


def gil(settings):
    result = Result("Share of one thread's time that holds the GIL")
    for shape, codec in itertools.product(SHAPES, ("raw", "zstd", "jpeg")):
        with data.scratch(settings.warm) as folder:
            write(folder / "data", shape, settings, codec=codec)
            share = gil_share(loaders.ours, folder / "data", folder, settings)
        result.check(f"{'x'.join(map(str, shape))}, {codec}", share, at_most=_GIL_TARGETS.get((shape, codec)))
    yield result
