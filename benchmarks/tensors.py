"""`pipeline.torch.Loader` beside the NumPy loader, where batches are large and where they are many."""

from functools import partial

import numpy as np

from benchmarks import data, loaders
from benchmarks.harness import BATCH, WINDOW, apart, race
from benchmarks.video import SHAPES, count_for

_SMALL_BATCH = 256


def _prepare(folder, settings):
    from pipeline import EpisodeWriter

    rng, count = np.random.default_rng(0), count_for(440e6, SHAPES[1], settings)
    with EpisodeWriter(folder / "video") as video_writer, EpisodeWriter(folder / "small") as small_writer:
        for video in data.episodes(settings.videos, *SHAPES[1][:2], count):
            action = rng.random((len(video), 8), np.float32)
            video_writer.write({"video": video, "action": action})
            small_writer.write({"state": rng.random((len(video), 56), np.float32), "action": action})


def _as_tensors(path, batch):
    import pipeline

    return pipeline.torch.Loader(pipeline.EpisodeSource(path), WINDOW, batch)


def _by_hand(path, batch):
    """The least that any tensors cost."""
    import torch

    for arrays in loaders.ours(path, WINDOW, batch):
        yield {name: torch.from_numpy(array) for name, array in arrays.items()}


def beside_numpy(settings):
    with data.scratch(settings.warm) as folder:
        apart(_prepare, folder, settings)
        for name, title, batch in (("video", "64x64x3 and actions", BATCH), ("small", "256 B steps", _SMALL_BATCH)):
            contenders = {
                "ours, tensors": partial(_as_tensors, folder / name, batch),
                "ours, NumPy": partial(loaders.ours, folder / name, WINDOW, batch),
                "bare from_numpy": partial(_by_hand, folder / name, batch),
            }
            result = race(f"PyTorch, {title}, cached", "steps", batch * WINDOW, contenders, settings)
            result.compare("ours, tensors", "ours, NumPy", 0.95)
            result.compare("ours, tensors", "bare from_numpy")
            yield result
