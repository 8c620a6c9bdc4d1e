"""Windows of video, cached and cold."""

import os
import time
from functools import partial

import numpy as np

from benchmarks import data, loaders
from benchmarks.harness import BATCH, CORES, LENGTH, WINDOW, Result, apart, race, summary

SHAPES = ((90, 160, 3), (64, 64, 3))


def count_for(size, shape, settings):
    return max(8, round(size * settings.scale / (LENGTH * np.prod(shape))))


def size_name(shape):
    return "x".join(map(str, shape))


def _videos(shape, settings):
    return np.stack(list(data.episodes(settings.videos, *shape[:2], count_for(440e6, shape, settings))))


def _prepare(folder, shape, settings):
    videos = _videos(shape, settings)
    data.write_for_peers(folder, videos)
    data.write_ours(folder / "raw", videos)


def _peers(folder, shape):
    return {
        "tf.data, uint8": partial(loaders.tf_data, folder / "tfrecords", shape, False),
        "Grain, episode records": partial(loaders.grain_raw, folder / "raw.array_record", shape),
        "Grain, 4-frame records": partial(loaders.grain_short_records, folder / "short.array_record", shape),
        "Granular's loader, frames": partial(loaders.granular_loader, folder / "granular-frames", shape, True),
        "Granular's loader, episodes": partial(loaders.granular_loader, folder / "granular-episodes", shape, False),
        "Granular's reader in threads": partial(loaders.granular_threads, folder / "granular-frames", shape),
    }


def cached(settings):
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder:
            apart(_prepare, folder, shape, settings)
            peers = _peers(folder, shape)
            contenders = {
                "ours, raw": partial(loaders.ours, folder / "raw"),
                "limit: NumPy gather": partial(loaders.numpy_gather, folder / "videos.npy"),
                "ours, float32": partial(loaders.ours_float, folder / "raw", shape),
                "np.memmap, no checksums": partial(loaders.numpy_gather, folder / "videos.npy", "r"),
                "ours, raw, not mapped": partial(loaders.ours_with, folder / "raw", EPISODE_PIPELINE_MMAP="0"),
                "ours, raw, no kernel": partial(
                    loaders.ours_with, folder / "raw", EPISODE_PIPELINE_EXECUTOR="reference"
                ),
                **peers,
                "tf.data, float32": partial(loaders.tf_data, folder / "tfrecords", shape, True),
            }
            result = race(f"Video, {size_name(shape)}, cached", "frames", BATCH * WINDOW, contenders, settings)
        result.compare("ours, raw", "limit: NumPy gather", 0.9 if shape == SHAPES[0] else 0.75)
        result.compare("ours, float32", "limit: NumPy gather", 0.35 if shape == SHAPES[0] else 0.25)
        result.compare("ours, raw", "np.memmap, no checksums", None)
        result.compare("ours, raw", result.best(*peers), None)
        result.compare("ours, raw", "tf.data, uint8", 25)
        result.compare("ours, float32", "tf.data, float32", 12)
        yield result


def _prepare_zstd(folder, shape, settings):
    videos = _videos(shape, settings)
    np.save(folder / "videos.npy", videos)
    data.write_like_jasmine(folder / "jasmine.array_record", videos)
    data.write_ours(folder / "zstd", videos, "zstd")


def zstd(settings):
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder:
            apart(_prepare_zstd, folder, shape, settings)
            contenders = {
                "ours": partial(loaders.ours, folder / "zstd"),
                "limit: bare decompression": partial(loaders.bare_zstd, folder / "videos.npy"),
                "Jasmine's way, processes": partial(loaders.jasmine, folder / "jasmine.array_record", shape, CORES),
                "Jasmine's way, threads": partial(loaders.jasmine, folder / "jasmine.array_record", shape, 0),
            }
            result = race(f"zstd, {size_name(shape)}, cached", "frames", BATCH * WINDOW, contenders, settings)
        result.compare("ours", "limit: bare decompression", 0.85)
        result.compare("ours", result.best("Jasmine"), None)
        yield result


def _prepare_cold(folder, count, settings):
    videos = partial(data.episodes, settings.videos, *SHAPES[0][:2], count)
    data.write_ours(folder / "raw", videos())
    data.write_tfrecords(folder / "tfrecords", videos())
    data.write_array_record(folder / "raw.array_record", (v.tobytes() for v in videos()), "group_size:1,uncompressed")


def _first_epoch(make, folder, batches):
    loader = make()
    for file in filter(os.path.isfile, folder.rglob("*")):
        with open(file) as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began, iterator = time.perf_counter(), iter(loader)
    for _ in range(batches):
        next(iterator)
    return batches * BATCH * WINDOW / (time.perf_counter() - began)


def cold(settings):
    """One epoch from the disk, after the files have been dropped from the page cache."""
    count = count_for(1330e6, SHAPES[0], settings)
    with data.scratch(settings.disk) as folder:
        apart(_prepare_cold, folder, count, settings)
        contenders = {
            "ours, raw": partial(loaders.ours, folder / "raw"),
            "ours, raw, not mapped": partial(loaders.ours_with, folder / "raw", EPISODE_PIPELINE_MMAP="0"),
            "ours, raw, 8 threads": partial(loaders.ours, folder / "raw", num_threads=8),
            "tf.data, uint8": partial(loaders.tf_data, folder / "tfrecords", SHAPES[0], False),
            "Grain, episode records": partial(loaders.grain_raw, folder / "raw.array_record", SHAPES[0]),
        }
        rounds = [
            {name: apart(_first_epoch, make, folder, max(1, count // BATCH)) for name, make in contenders.items()}
            for _ in range(settings.rounds)
        ]
    result = Result("Video, 90x160x3, cold", "frames/s", {n: summary([r[n] for r in rounds]) for n in contenders})
    result.compare("ours, raw", result.best("tf.data", "Grain"), None)
    yield result


def own_dataset(settings):
    if settings.dataset:
        counts = sorted({CORES, 2 * CORES})
        contenders = {f"ours, {n} threads": partial(loaders.ours, settings.dataset, num_threads=n) for n in counts}
        yield race("Your dataset", "windows", BATCH, contenders, settings)
