"""Streams, drawn strides and goals beside plain windows, and what planning costs one host among many."""

import statistics
import time
from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.harness import BATCH, LENGTH, WINDOW, Result, apart, race, summary
from benchmarks.video import SHAPES, count_for

_SMALL_BATCH, _HOSTS, _PLANNED_EPISODES = 256, 64, 100_000
_STRIDES = [1, 2, 4]


def _prepare(folder, settings):
    from pipeline import EpisodeWriter

    rng, count = np.random.default_rng(0), count_for(440e6, SHAPES[1], settings)
    with EpisodeWriter(folder / "video") as writer:
        for video in data.episodes(settings.videos, *SHAPES[1][:2], count):
            length = LENGTH - rng.integers(WINDOW)  # so that episodes do not end where a stream's windows do
            writer.write({"video": video[:length], "action": rng.random((length, 7), np.float32)})
    with EpisodeWriter(folder / "small") as writer:
        for length in rng.integers(100, 1000, max(20, int(2000 * settings.scale))):
            writer.write({"state": rng.random((length, 56), np.float32), "action": rng.random((length, 8), np.float32)})


def _settings(source, how, length):
    """The source, the window and the other arguments of a loader."""
    from pipeline import Goal, Mixture, Window

    goals = {"value": Goal("state", current=0.2, future=0.5, anywhere=0.3, discount=0.99), "actor": Goal("state")}
    if how == "selected starts":
        source = source.select_starts([[(0, 20), (40, int(length))] for length in source.lengths])
    elif how == "weighted":
        source = source.weighted(np.random.default_rng(0).random(len(source)))
    elif how == "scheduled mixture":
        source = Mixture({"a": source, "b": source}, {"a": 9, "b": 1}, schedule={10**6: {"a": 1, "b": 1}})
    window = Window(length, _STRIDES if how == "drawn strides" else 1)
    if how == "two goals" and "state" not in source.fields:
        goals = {name: Goal("action", future=0.7, anywhere=0.3, discount=0.99) for name in goals}
    return source, window, {"stream": {"sampling": "stream"}, "two goals": {"goals": goals}}.get(how, {})


def _loader(path, how, length, batch_size):
    import pipeline

    source, window, more = _settings(pipeline.EpisodeSource(path), how, length)
    return pipeline.Loader(source, window, batch_size, **more)


def _race(title, path, ways, length, batch_size, settings):
    contenders = {how: partial(_loader, path, how, length, batch_size) for how in ("plain windows", *ways)}
    return race(title, "steps", batch_size * length, contenders, settings)


def _bytes_read(path, how):
    with iter(_loader(path, how, WINDOW, _SMALL_BATCH)) as batches:
        for _ in range(20):
            next(batches)
        return batches.stats().bytes_read


def _planning_seconds(path, how):
    """The CPU time of planning one host's batch, over a stream's whole epoch of a large dataset."""
    import pipeline

    stored = pipeline.EpisodeSource(path)
    source, window, more = _settings(stored.select(np.arange(_PLANNED_EPISODES) % len(stored)), how, WINDOW)
    rows, planner = pipeline.ShardRows(BATCH * _HOSTS, 7, _HOSTS), pipeline.SliceWindows(source, window, **more)
    steps, began = int(_PLANNED_EPISODES * stored.lengths.mean()) // (BATCH * _HOSTS * WINDOW), time.process_time()
    for step in range(steps):
        planner.map(rows.map(step))
    return (time.process_time() - began) / steps


def _planning(path, batch_ms, settings):
    result = Result(f"Planning for one host of {_HOSTS}, {_PLANNED_EPISODES:,} episodes", "microseconds a batch")
    for how in (
        "plain windows",
        "stream",
        "drawn strides",
        "two goals",
        "selected starts",
        "weighted",
        "scheduled mixture",
    ):
        times = [1e6 * _planning_seconds(path, how) for _ in range(settings.rounds)]
        result.rows[how] = summary(times)
        result.check(f"{how}, % of the CPU time of a video batch", statistics.median(times) / 10 / batch_ms, at_most=5)
    return result


def ways(settings):
    others = ("stream", "drawn strides")
    with data.scratch(settings.warm) as folder:
        apart(_prepare, folder, settings)
        video = _race("Ways of sampling, 64x64x3 and actions", folder / "video", others, WINDOW, BATCH, settings)
        small = _race("Ways of sampling, 256 B steps", folder / "small", others, WINDOW, _SMALL_BATCH, settings)
        goals = _race("Goals, 256 B steps", folder / "small", ["two goals"], 2, _SMALL_BATCH, settings)
        # Small steps share records, which are checked whole: a stride reads the steps that it skips too.
        strided, plain = (apart(_bytes_read, folder / "small", how) for how in ("drawn strides", "plain windows"))
        small.check("Bytes read, drawn strides / plain windows", strided / plain)
        planning = apart(_planning, folder / "video", video.rows["plain windows"]["cpu_ms"], settings)
    for result in (video, small):
        for how in others:
            result.compare(how, "plain windows", 0.85)
    cost = goals.rows["two goals"]["cpu_ms"] / goals.rows["plain windows"]["cpu_ms"]
    goals.check("CPU time, two goals / plain windows", cost, at_most=3)
    yield from (video, small, goals, planning)
