"""Converting raw-video TFRecords, beside a typical script and a plain copy. Ours is timed as a whole command."""

import resource
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import data
from benchmarks.harness import Result, apart, summary
from benchmarks.video import SHAPES, count_for

WORKERS = 2


def script(out, *files):
    """Reads with TensorFlow and writes each episode's frames to ArrayRecord, uncompressed. Prints when it began."""
    import tensorflow as tf
    from array_record.python import array_record_module  # noqa: F401

    print(time.time())

    def videos(file):
        for record in tf.data.TFRecordDataset(file).as_numpy_iterator():
            yield tf.train.Example.FromString(record).features.feature["raw_video"].bytes_list.value[0]

    for file in files:
        data.write_array_record(Path(out, f"{Path(file).stem}.array_record"), videos(file), "group_size:1,uncompressed")


def _prepare(folder, shape, settings):
    data.write_tfrecords(folder, data.episodes(settings.videos, *shape[:2], count_for(2700e6, shape, settings)))


def _run(words):
    """The command's seconds. The script's count from the moment that it prints, after its imports."""
    began = time.time()
    printed = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True).stdout
    return time.time() - (float(printed) if __name__ in words else began)


def timed(commands):
    with ThreadPoolExecutor(len(commands)) as pool:
        seconds = max(pool.map(_run, commands))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def raw(settings):
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder:
            apart(_prepare, folder / "in", shape, settings)
            files, out = sorted((folder / "in").iterdir()), folder / "out"
            megabytes = sum(file.stat().st_size for file in files) / 1e6
            contenders = {
                "ours": [[sys.executable, "-m", "converters", "convert", *files, "--out", out, "--workers", WORKERS]],
                "script, 2 processes": [
                    [sys.executable, "-m", __name__, out, *files[i::WORKERS]] for i in range(WORKERS)
                ],
                "cp": [["cp", *files, out]],
            }
            timings = {name: [] for name in contenders}
            for _ in range(settings.rounds):
                for name, commands in contenders.items():
                    out.mkdir()
                    timings[name].append(apart(timed, commands))
                    shutil.rmtree(out)
        result = Result(f"Converting {megabytes:,.0f} MB of {'x'.join(map(str, shape))}, in memory", "MB/s")
        for name, runs in timings.items():
            seconds, cpu, peak = zip(*runs, strict=True)
            result.rows[name] = summary([megabytes / s for s in seconds], cpu_ms=1000 * min(cpu), peak_mb=max(peak))
        result.compare("ours", "script, 2 processes")
        result.compare("ours", "cp", 0.5)
        yield result


if __name__ == "__main__":
    script(*sys.argv[1:])
