"""Sources made of several datasets, beside one dataset with the same content."""

from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.harness import BATCH, LENGTH, WINDOW, apart, race
from benchmarks.video import SHAPES, count_for

_PARTS = 4
_WAYS = ("one dataset", "concat of 4", "mixture of 4", "join of 2")


def _prepare(folder, settings):
    from pipeline import EpisodeWriter

    names = ["whole", "video", "action", *(f"part{n}" for n in range(_PARTS))]
    writers, rng = {name: EpisodeWriter(folder / name) for name in names}, np.random.default_rng(0)
    for number, video in enumerate(
        data.episodes(settings.videos, *SHAPES[1][:2], count_for(440e6, SHAPES[1], settings))
    ):
        steps = {"video": video, "action": rng.random((LENGTH, 7), np.float32)}
        for name in ("whole", f"part{number % _PARTS}"):
            writers[name].write(steps, id=number)
        for name, values in steps.items():
            writers[name].write({name: values}, id=number)
    for writer in writers.values():
        writer.close()


def _loader(folder, how):
    import pipeline

    def opened(name):
        return pipeline.EpisodeSource(folder / name)

    sources = {
        "one dataset": lambda: opened("whole"),
        "concat of 4": lambda: pipeline.concat([opened(f"part{n}") for n in range(_PARTS)]),
        "mixture of 4": lambda: pipeline.Mixture({f"part{n}": opened(f"part{n}") for n in range(_PARTS)}),
        "join of 2": lambda: opened("video").join(opened("action")),
    }
    return pipeline.Loader(sources[how](), WINDOW, BATCH)


def combined(settings):
    with data.scratch(settings.warm) as folder:
        apart(_prepare, folder, settings)
        contenders = {how: partial(_loader, folder, how) for how in _WAYS}
        result = race("Combined sources, 64x64x3 and actions, cached", "frames", BATCH * WINDOW, contenders, settings)
    for how in list(contenders)[1:]:
        result.compare(how, "one dataset", 0.85)
    ratio = result.rows["mixture of 4"]["cpu_ms"] / result.rows["concat of 4"]["cpu_ms"]
    result.check("CPU time, mixture of 4 / concat of 4", ratio, at_most=1.2)
    yield result
