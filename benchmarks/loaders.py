"""The contenders on video. Each function makes an endless iterable of (32, 16, H, W, 3) batches."""

import functools
import itertools
import mmap
import os
import pickle
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import BATCH, CORES, LENGTH, RECORD_FRAMES, WINDOW


def ours(path, window=WINDOW, batch=BATCH, **settings):
    import pipeline

    return pipeline.Loader(pipeline.EpisodeSource(path), window, batch, **settings)


def ours_with(path, **environment):
    os.environ.update(environment)
    return ours(path)


def ours_float(path, shape):
    import pipeline

    return pipeline.get_dataloader(path, WINDOW, BATCH, *shape)


class AsNumpy:
    """A tf.data dataset that starts reading only when it is iterated."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return self.dataset.as_numpy_iterator()


def tf_data(folder, shape, to_float):
    """The usual way: a TFRecord per episode, parsed whole and cut to a window."""
    import tensorflow as tf

    spec = {key: tf.io.FixedLenFeature([], tf.int64) for key in ("height", "width", "channels", "sequence_length")}
    spec["raw_video"] = tf.io.FixedLenFeature([], tf.string)

    def window(record):
        example = tf.io.parse_single_example(record, spec)
        video = tf.reshape(tf.io.decode_raw(example["raw_video"], tf.uint8), (example["sequence_length"], *shape))
        start = tf.random.uniform((), 0, example["sequence_length"] - WINDOW + 1, tf.int64)
        clip = tf.ensure_shape(video[start : start + WINDOW], (WINDOW, *shape))
        return tf.cast(clip, tf.float32) / 255 if to_float else clip

    files = sorted(map(str, folder.iterdir()))
    records = tf.data.TFRecordDataset(files, num_parallel_reads=tf.data.AUTOTUNE).shard(1, 0).shuffle(10).repeat()
    windows = records.map(window, tf.data.AUTOTUNE)
    return AsNumpy(windows.batch(BATCH, drop_remainder=True).prefetch(2))


def _cut(video, shape, rng):
    frames = np.frombuffer(video, np.uint8).reshape(-1, *shape)
    start = rng.integers(len(frames) - WINDOW + 1)
    return frames[start : start + WINDOW].copy()


def jasmine(path, shape, workers):
    """Grain's DataLoader over one pickled episode per zstd record. Jasmine itself unpickles each twice."""
    import grain

    class Window(grain.transforms.RandomMap):
        def random_map(self, record, rng):
            return _cut(pickle.loads(record)["raw_video"], shape, rng)

    source = grain.sources.ArrayRecordDataSource([str(path)])
    return grain.DataLoader(
        data_source=source,
        sampler=grain.samplers.IndexSampler(len(source), shuffle=True, seed=0),
        operations=[Window(), grain.transforms.Batch(BATCH, drop_remainder=True)],
        worker_count=workers,
        read_options=grain.ReadOptions(num_threads=1 if workers else CORES, prefetch_buffer_size=2 * CORES),
    )


def grain_raw(path, shape):
    import grain

    source = grain.sources.ArrayRecordDataSource([str(path)])
    windows = grain.MapDataset.source(source).shuffle(0).repeat().random_map(lambda r, rng: _cut(r, shape, rng), seed=0)
    return windows.batch(BATCH).to_iter_dataset(grain.ReadOptions(num_threads=CORES, prefetch_buffer_size=2 * CORES))


def grain_short_records(path, shape):
    """Records of a few frames each, so that a window reads little that it does not use."""
    import grain

    source = grain.sources.ArrayRecordDataSource([str(path)])

    def window(episode, rng):
        first = episode * LENGTH + int(rng.integers(LENGTH - WINDOW + 1))
        records = source.__getitems__(range(first // RECORD_FRAMES, (first + WINDOW - 1) // RECORD_FRAMES + 1))
        return np.frombuffer(b"".join(records), np.uint8).reshape(-1, *shape)[first % RECORD_FRAMES :][:WINDOW]

    episodes = grain.MapDataset.range(len(source) * RECORD_FRAMES // LENGTH).shuffle(0).repeat()
    options = grain.ReadOptions(num_threads=CORES, prefetch_buffer_size=2 * CORES)
    return episodes.random_map(window, seed=0).batch(BATCH).to_iter_dataset(options)


def _granular_window(reader, shape, by_frame, step):
    rng = np.random.default_rng(step)
    if not by_frame:
        return {"video": _cut(reader[int(rng.integers(len(reader)))]["video"], shape, rng)}
    first = int(rng.integers(len(reader) // LENGTH) * LENGTH + rng.integers(LENGTH - WINDOW + 1))
    return {
        "video": np.frombuffer(b"".join(reader[range(first, first + WINDOW)]["video"]), np.uint8).reshape(-1, *shape)
    }


def granular_loader(path, shape, by_frame):
    import granular

    source = functools.partial(_granular_window, granular.DatasetReader(path, None), shape, by_frame)
    return granular.Loader(source, BATCH, prefetch=2 * CORES, workers=CORES, recycle_after=2)


def in_threads(make):
    """make(0), make(1), ... from as many threads as our loader uses, each with a batch in hand and one to come."""
    with ThreadPoolExecutor(CORES) as pool:
        ahead = deque(pool.submit(make, step) for step in range(2 * CORES))
        for step in itertools.count(len(ahead)):
            batch = ahead.popleft().result()
            ahead.append(pool.submit(make, step))
            yield batch


def _windows_in_threads(episodes, shape, fill):
    """Calls fill(out, episode, start) for each row of reused batches. Choosing the windows costs nothing."""
    outputs = np.zeros((2 * CORES + 1, BATCH, WINDOW, *shape), np.uint8)
    picks = np.random.default_rng(0).integers([episodes, LENGTH - WINDOW + 1], size=(4096, BATCH, 2)).tolist()

    def gather(step):
        out = outputs[step % len(outputs)]
        for row, (episode, start) in enumerate(picks[step % len(picks)]):
            fill(out[row], episode, start)
        return out

    return in_threads(gather)


def numpy_gather(path, mmap_mode=None):
    """From memory: no file, no checksum, no allocation."""
    videos = np.asarray(np.load(path, mmap_mode))

    def fill(out, episode, start):
        out[...] = videos[episode, start : start + WINDOW]

    return _windows_in_threads(len(videos), videos.shape[2:], fill)


def granular_threads(path, shape):
    """Granular's reader of frames, without its worker processes and their copies."""
    import granular

    reader = granular.DatasetReader(path, None)

    def fill(out, episode, start):
        first, flat = episode * LENGTH + start, out.reshape(WINDOW, -1)
        for step, frame in enumerate(reader[range(first, first + WINDOW)]["video"]):
            flat[step] = np.frombuffer(frame, np.uint8)

    return _windows_in_threads(len(reader) // LENGTH, shape, fill)


def bare_zstd(path):
    """A window's frames, compressed as ours are, lie end to end in memory and take one call."""
    import imagecodecs

    videos = np.load(path, "r")
    frames = [imagecodecs.zstd_encode(frame.tobytes(), level=3) for video in videos for frame in video]
    data, edges = memoryview(b"".join(frames)), [0, *itertools.accumulate(map(len, frames))]

    def fill(out, episode, start):
        first = episode * LENGTH + start
        imagecodecs.zstd_decode(data[edges[first] : edges[first + WINDOW]], out=out.reshape(-1))

    return _windows_in_threads(len(videos), videos.shape[2:], fill)


def byte_ranges(path, batches):
    """The (file's name, start, stop) of each window that the loader would read."""
    from pipeline.store.read.ranges import ranges_of
    from pipeline.store.read.request import Request

    loader, ranges = ours(path), []
    for plan in map(loader.plan, range(batches)):
        (read,) = loader.source.table.plan(Request(plan.episode, {"video": plan.start[:, None] + np.arange(WINDOW)}))
        storage = read.datasets.shards.storage
        found = ranges_of(read.plan, storage.sizes, mmap.PAGESIZE)
        ranges += [(storage.files[file].name, start, stop) for file, start, stop, _ in found]
    return ranges
