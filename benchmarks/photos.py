"""Converting a million photos in one folder, and a fifth of them for the slope. Tiny JPEGs leave the cost per photo."""

import contextlib
import io
import os
import resource
import shutil
import threading
import time

import numpy as np
import psutil
from PIL import Image

import converters
from benchmarks import data
from benchmarks.conversion import WORKERS
from benchmarks.harness import Result, apart, peak_megabytes, summary
from pipeline import EpisodeSource

_PHOTOS, _DIFFERENT = 1_000_000, 1000


def _add_photos(folder, numbers):
    """Hard links, so that a million take no space."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        if number >= _DIFFERENT:
            os.link(folder / f"{number % _DIFFERENT:09}.jpg", folder / f"{number:09}.jpg")
            continue
        pixels, file = np.random.default_rng(number).integers(0, 256, (24, 24 + number % 17, 3), np.uint8), io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG")
        (folder / f"{number:09}.jpg").write_bytes(file.getvalue())


def _convert(folder, out):
    """Seconds, then the CPU seconds and the peak MB of this process and of its workers."""
    peaks, done = [0.0], threading.Event()

    def watch():  # rusage would count the memory that a worker had from this process before its exec
        while not done.wait(0.25):
            for worker in psutil.Process().children():
                with contextlib.suppress(psutil.NoSuchProcess, OSError):
                    peaks.append(peak_megabytes(worker.pid) * ("serve" in " ".join(worker.cmdline())))

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    converters.convert(folder, out, episode_per_image=True, workers=WORKERS, progress=False)
    done.set()
    own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu = [usage.ru_utime + usage.ru_stime for usage in (own, workers)]
    return time.perf_counter() - began, *cpu, own.ru_maxrss / 1000, max(peaks)


def _open(out):
    began = time.perf_counter()
    source = EpisodeSource(out)
    opened = time.perf_counter()
    sizes = source.frame_sizes("video")
    assert source.read(len(source) - 1, fields="video")["video"][0].shape[:2] == tuple(sizes[-1])
    return opened - began, time.perf_counter() - began


def million(settings):
    most = max(10, round(_PHOTOS * settings.scale))
    result, peaks, written = Result("Converting tiny JPEGs from one folder, in memory", "photos/s"), [], 0
    with data.scratch(settings.warm) as folder:
        for count in (most // 5, most):
            _add_photos(folder / "in", range(written, count))
            seconds, own_cpu, workers_cpu, own_peak, worker_peak = apart(_convert, folder / "in", folder / "out")
            cpu_ms = 1000 * (own_cpu + workers_cpu)
            result.rows[f"{count:,} photos"] = summary([count / seconds], cpu_ms=cpu_ms, peak_mb=worker_peak)
            result.check(f"{count:,}: the main process's peak MB", own_peak)
            result.check(f"{count:,}: the main process's CPU seconds", own_cpu)
            opening, first_read = apart(_open, folder / "out")
            peaks, written = [*peaks, worker_peak], count
            shutil.rmtree(folder / "out")
    result.check("A worker's peak memory, over that for a fifth", peaks[1] / max(peaks[0], 1), at_most=1.25)
    result.check("Seconds to open", opening, at_most=1)
    result.check("Seconds to open, get all frame sizes and read a photo", first_read)
    yield result
