"""Makes the same episodes in every contender's format."""

import contextlib
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import LENGTH, RECORD_FRAMES

_FILES = 8
_MARGIN = 16


@contextlib.contextmanager
def scratch(parent):
    folder = Path(tempfile.mkdtemp(prefix="episode-bench-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def footage(videos, height, width):
    """Frames a little larger than asked for: from the user's videos, or else a drifting texture with sensor noise."""
    size = (width + _MARGIN, height + _MARGIN)
    frames = []
    for path in videos:
        import av

        with av.open(path) as container:
            for frame, _ in zip(container.decode(video=0), range(2 * LENGTH), strict=False):
                frames.append(frame.to_ndarray(format="rgb24", width=size[0], height=size[1], interpolation="AREA"))
    if not frames:
        rng = np.random.default_rng(0)
        coarse = Image.fromarray(rng.integers(0, 256, (12, 40, 3), np.uint8))
        texture = np.asarray(coarse.resize((size[0] + 2 * LENGTH, size[1]), Image.Resampling.BICUBIC)) // 8 * 8
        frames = [texture[:, t : t + size[0]] + (rng.random((*size[::-1], 1)) < 0.3) for t in range(2 * LENGTH)]
    return np.stack(frames)


def episodes(videos, height, width, count, length=LENGTH):
    """Each episode is a different stretch and crop of the footage."""
    frames, rng = footage(videos, height, width), np.random.default_rng(0)
    for _ in range(count):
        first, top, left = rng.integers(len(frames)), *rng.integers(_MARGIN, size=2)
        yield frames[(first + np.arange(length)) % len(frames), top : top + height, left : left + width]


def write_tfrecords(folder, videos):
    import tensorflow as tf

    folder.mkdir()
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(tf.io.TFRecordWriter(str(folder / f"{i}.tfrecord"))) for i in range(_FILES)]
        for number, video in enumerate(videos):
            example = tf.train.Example()
            example.features.feature["raw_video"].bytes_list.value.append(video.tobytes())
            for key, size in zip(("sequence_length", "height", "width", "channels"), video.shape, strict=True):
                example.features.feature[key].int64_list.value.append(size)
            writers[number % _FILES].write(example.SerializeToString())


def write_array_record(path, records, options):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()


def write_ours(path, videos, codec="raw"):
    from pipeline import EpisodeWriter

    with EpisodeWriter(path, codecs={"video": codec}, shard_size=64 << 20) as writer:
        for video in videos:
            writer.write({"video": video})


def write_like_jasmine(path, videos):
    pickles = (pickle.dumps({"raw_video": video.tobytes(), "sequence_length": len(video)}) for video in videos)
    write_array_record(path, pickles, "group_size:1")


def write_for_peers(folder, videos):
    import granular

    np.save(folder / "videos.npy", videos)
    write_tfrecords(folder / "tfrecords", videos)
    write_array_record(folder / "raw.array_record", (video.tobytes() for video in videos), "group_size:1,uncompressed")
    runs = videos.reshape(-1, RECORD_FRAMES, *videos.shape[2:])
    write_array_record(folder / "short.array_record", (run.tobytes() for run in runs), "group_size:1,uncompressed")
    for name, values in (("episodes", videos), ("frames", videos.reshape(-1, *videos.shape[2:]))):
        with granular.DatasetWriter(folder / f"granular-{name}", {"video": "bytes"}, None) as writer:
            for value in values:
                writer.append({"video": value.tobytes()}, flush=len(value.shape) == 4)
