"""Nine size buckets, beside one loader of each scale. All batches decode as many pixels."""

import itertools
import statistics
import threading
from functools import partial

from benchmarks import data
from benchmarks.harness import apart, race

_WINDOW, _STEPS = 8, 32
_SHAPES, _SCALES = ((64, 144), (96, 96), (144, 64)), (1, 2, 4)
_BUCKETS = {
    f"{h * scale}x{w * scale}": ((h * scale, w * scale), 32 // scale**2) for scale in _SCALES for h, w in _SHAPES
}
_SQUARES = [name for name, ((height, width), _) in _BUCKETS.items() if height == width]
_PIXELS = 32 * _WINDOW * 120 * 120  # the clips are a quarter higher and wider than their buckets


def _prepare(folder, settings):
    from pipeline import EpisodeWriter, Field

    with EpisodeWriter(folder, fields={"video": Field("uint8", (None, None, 3), codec="h264")}) as writer:
        for (height, width), rows in _BUCKETS.values():
            for video in data.episodes(settings.videos, height * 5 // 4, width * 5 // 4, 2 * rows, _STEPS):
                writer.write({"video": video})


def _loader(folder, name):
    import pipeline

    buckets = {name: pipeline.SizeBucket(_WINDOW, *bucket) for name, bucket in _BUCKETS.items()}
    nine = pipeline.size_buckets(pipeline.EpisodeSource(folder), "video", buckets)
    return nine.loaders.get(name, nine)


def _threads(folder, name):
    with iter(_loader(folder, name)) as batches:
        for _ in itertools.islice(batches, 18):
            pass
        return threading.active_count()


def nine(settings):
    with data.scratch(settings.warm) as folder:
        apart(_prepare, folder, settings)
        contenders = {"nine buckets": partial(_loader, folder, "")}
        contenders |= {f"one loader, {name}": partial(_loader, folder, name) for name in _SQUARES}
        result = race("Size buckets, H.264, windows of 8", "decoded megapixels", _PIXELS / 1e6, contenders, settings)
        threads = [apart(_threads, folder, name) for name in ("", _SQUARES[1])]
    rounds = zip(*(row["rounds"] for row in result.rows.values()), strict=True)
    ratio = statistics.median(ours / statistics.harmonic_mean(alone) for ours, *alone in rounds)
    result.check("nine buckets / the three loaders in turn", ratio, at_least=0.9)
    result.check("Threads, nine buckets / one loader", threads[0] / threads[1], at_most=1)
    yield result
