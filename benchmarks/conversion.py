"""Converting raw-video TFRecords, beside a typical script and a plain copy. Whole commands are timed."""

import pickle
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
    """Reads with TensorFlow, pickles each episode, and writes ArrayRecord with its default compression."""
    import tensorflow as tf

    def pickles(file):
        for record in tf.data.TFRecordDataset(file).as_numpy_iterator():
            feature = tf.train.Example.FromString(record).features.feature
            video, length = feature["raw_video"].bytes_list.value[0], feature["sequence_length"].int64_list.value[0]
            yield pickle.dumps({"raw_video": video, "sequence_length": length})

    for file in files:
        data.write_array_record(Path(out, f"{Path(file).stem}.array_record"), pickles(file), "group_size:1")


def _prepare(folder, shape, settings):
    data.write_tfrecords(folder, data.episodes(settings.videos, *shape[:2], count_for(2700e6, shape, settings)))


def _timed(commands):
    began = time.perf_counter()
    with ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(lambda words: subprocess.run(list(map(str, words)), check=True, capture_output=True), commands))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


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
                    timings[name].append(apart(_timed, commands))
                    shutil.rmtree(out)
        result = Result(f"Converting {megabytes:,.0f} MB of {'x'.join(map(str, shape))}, in memory", "MB/s")
        for name, runs in timings.items():
            seconds, cpu, peak = zip(*runs, strict=True)
            result.rows[name] = summary([megabytes / s for s in seconds], cpu_ms=1000 * min(cpu), peak_mb=max(peak))
        result.compare("ours", "script, 2 processes", 5)
        result.compare("ours", "cp", 0.5)
        yield result


if __name__ == "__main__":
    script(*sys.argv[1:])
