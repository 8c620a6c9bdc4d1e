"""Windows of video, cached and cold."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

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
                "bare NumPy gather": partial(loaders.numpy_gather, folder / "videos.npy"),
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
        result.compare("ours, raw", "bare NumPy gather", 0.9 if shape == SHAPES[0] else 0.75)
        result.compare("ours, float32", "bare NumPy gather", 0.35 if shape == SHAPES[0] else 0.25)
        result.compare("ours, raw", "np.memmap, no checksums")
        result.compare("ours, raw", result.best(*peers))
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
                "bare decompression": partial(loaders.bare_zstd, folder / "videos.npy"),
                "Jasmine's way, processes": partial(loaders.jasmine, folder / "jasmine.array_record", shape, CORES),
                "Jasmine's way, threads": partial(loaders.jasmine, folder / "jasmine.array_record", shape, 0),
            }
            result = race(f"zstd, {size_name(shape)}, cached", "frames", BATCH * WINDOW, contenders, settings)
        result.compare("ours", "bare decompression", 0.85)
        result.compare("ours", result.best("Jasmine"))
        yield result


def _prepare_cold(folder, count, settings):
    videos = partial(data.episodes, settings.videos, *SHAPES[0][:2], count)
    data.write_ours(folder / "raw", videos())
    data.write_tfrecords(folder / "tfrecords", videos())
    data.write_array_record(folder / "raw.array_record", (v.tobytes() for v in videos()), "group_size:1,uncompressed")


def _drop_from_the_page_cache(folder):
    for file in filter(os.path.isfile, folder.rglob("*")):
        with open(file) as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _first_epoch(make, folder, batches):
    """The frames a second, and the bytes that came from the disk for each byte of them."""
    loader = make()
    _drop_from_the_page_cache(folder)
    before, began = psutil.Process().io_counters().read_bytes, time.perf_counter()
    iterator = iter(loader)
    for _ in range(batches):
        next(iterator)
    frames, seconds = batches * BATCH * WINDOW, time.perf_counter() - began
    return frames / seconds, (psutil.Process().io_counters().read_bytes - before) / (frames * np.prod(SHAPES[0]))


class _BarePread:
    """The loader's ranges with 32 reads in flight, and nothing checked or kept."""

    def __init__(self, path, ranges):
        self._ranges, self._own = ranges, threading.local()
        self._files = {name: os.open(path / name, os.O_RDONLY) for name in {name for name, _, _ in ranges}}
        for descriptor in self._files.values():
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def _read(self, name, start, stop):
        if not hasattr(self._own, "buffer"):
            self._own.buffer = memoryview(bytearray(1 << 20))
        os.preadv(self._files[name], [self._own.buffer[: stop - start]], start)

    def __iter__(self):
        with ThreadPoolExecutor(32) as pool:
            yield from itertools.islice(pool.map(self._read, *zip(*self._ranges, strict=True)), BATCH - 1, None, BATCH)


def _race_cold(title, contenders, folder, batches, settings):
    rounds = [
        {name: apart(_first_epoch, make, folder, batches) for name, make in contenders.items()}
        for _ in range(settings.rounds)
    ]
    result = Result(title, "frames/s", {name: summary([each[name][0] for each in rounds]) for name in contenders})
    return result, max(each["ours, raw"][1] for each in rounds)


def cold(settings):
    """One epoch from the disk, after the files have been dropped from the page cache."""
    count = count_for(1330e6, SHAPES[0], settings)
    with data.scratch(settings.disk) as folder:
        apart(_prepare_cold, folder, count, settings)
        contenders = {
            "ours, raw": partial(loaders.ours, folder / "raw", num_epochs=1),
            "tf.data, uint8": partial(loaders.tf_data, folder / "tfrecords", SHAPES[0], False),
            "Grain, episode records": partial(loaders.grain_raw, folder / "raw.array_record", SHAPES[0]),
        }
        result, _ = _race_cold("Video, 90x160x3, cold", contenders, folder, max(1, count // BATCH), settings)
    result.compare("ours, raw", result.best("tf.data", "Grain"))
    yield result


def disk(settings):
    """As `cold`, against the disk's own speed. The epoch takes half of each episode."""
    batches = max(1, count_for(1330e6, SHAPES[0], settings) * LENGTH // WINDOW // BATCH)
    with data.scratch(settings.disk) as folder:
        data.write_ours(folder / "raw", data.episodes(settings.videos, *SHAPES[0][:2], batches * BATCH, 2 * WINDOW))
        contenders = {
            "ours, raw": partial(loaders.ours, folder / "raw", num_epochs=1),
            "ours, raw, not mapped": partial(_not_mapped, folder / "raw"),
            "bare pread": partial(_BarePread, folder / "raw", apart(loaders.byte_ranges, folder / "raw", batches)),
        }
        result, overhead = _race_cold("Video, 90x160x3, from the disk", contenders, folder, batches, settings)
    result.compare("ours, raw", "bare pread", 0.85)
    result.compare("ours, raw, not mapped", "bare pread", 0.85)
    result.check("bytes from the disk / bytes delivered", overhead, at_most=1.05)
    yield result


def _not_mapped(path):
    """As a dataset larger than memory is read."""
    os.environ["EPISODE_PIPELINE_MMAP"] = "0"
    return loaders.ours(path, num_epochs=1)


def own_dataset(settings):
    if settings.dataset:
        counts = sorted({CORES, 2 * CORES})
        contenders = {f"ours, {n} threads": partial(loaders.ours, settings.dataset, num_threads=n) for n in counts}
        yield race("Your dataset", "windows", BATCH, contenders, settings)
