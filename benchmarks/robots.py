"""Robot data: JPEG frames with action chunks from RLDS, and small fields without images."""

import contextlib
import io
import itertools
from functools import partial

import numpy as np
import simplejpeg

from benchmarks import data, loaders
from benchmarks.harness import BATCH, CORES, LENGTH, apart, race

SIZE, HISTORY, CHUNK = (256, 256), 2, 8
WIDTHS = {f"field{i}": width for i, width in enumerate((7, 7, 7, 14, 3, 4, 6, 2, 1, 1, 1, 1))}
SMALL_BATCH, SMALL_WINDOW = 1024, 8


def _tfds():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def prepare_rlds(folder, settings, size=SIZE):
    import tensorflow as tf

    import converters

    tfds, rng = _tfds(), np.random.default_rng(0)
    image = tfds.features.Image(shape=(*size, 3), encoding_format="jpeg")
    action = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset({"image": image, "action": action})})
    directory = folder / "robot" / "1.0.0"
    directory.mkdir(parents=True)
    with tf.io.TFRecordWriter(str(directory / "robot-train.tfrecord-00000-of-00001")) as writer:
        for video in data.episodes(settings.videos, *size, max(4, round(64 * settings.scale))):
            files = [simplejpeg.encode_jpeg(np.ascontiguousarray(frame), 95, colorsubsampling="420") for frame in video]
            steps = [{"image": io.BytesIO(file), "action": rng.random(7, np.float32)} for file in files]
            writer.write(features.serialize_example({"steps": steps}))
    splits = [tfds.core.SplitInfo("train", [max(4, round(64 * settings.scale))], num_bytes=0)]
    with contextlib.redirect_stdout(io.StringIO()):
        tfds.folder_dataset.write_metadata(data_dir=directory, features=features, split_infos=splits, check_data=False)
    converters.convert(directory, folder / "ours", workers=1)


def ours_rlds(path, **settings):
    from pipeline import Window

    window = Window(1, offsets={"image": [-1, 0], "action": range(CHUNK)})
    return loaders.ours(path, window, sampling="window", **settings)


def tf_clip(files):
    """With TensorFlow's default decoding, which is faster and less exact than ours."""
    import tensorflow as tf

    return tf.stack([tf.io.decode_jpeg(files[i], 3) for i in range(HISTORY)])


def tfds_rlds(directory, make_clip=tf_clip):
    """Shuffles windows while their frames are still encoded, and decodes only the two that it uses."""
    import tensorflow as tf

    tfds = _tfds()
    skip = {"steps": tfds.decode.SkipDecoding()}
    episodes = tfds.builder_from_directory(directory).as_dataset("train", shuffle_files=True, decoders=skip)

    def windows(episode):
        steps = episode["steps"]
        starts = tf.range(HISTORY - 1, tf.shape(steps["action"])[0] - CHUNK + 1)[:, None]
        images = tf.gather(steps["image"], starts + tf.range(1 - HISTORY, 1))
        return images, tf.gather(steps["action"], starts + tf.range(CHUNK))

    def decode(files, actions):
        return make_clip(files), actions

    shuffled = episodes.repeat().map(windows, tf.data.AUTOTUNE).unbatch().shuffle(64 * LENGTH)
    return shuffled.map(decode, tf.data.AUTOTUNE).batch(BATCH).prefetch(2).as_numpy_iterator()


def bare_jpeg(directory, size=SIZE):
    from converters.readers import protos, tfrecord

    (path,) = directory.glob("*.tfrecord*")
    with path.open("rb") as stream:
        records = tfrecord.records(stream, path.name, path.stat().st_size)
        files = [file for record in records for file in protos.parse(record.take()).features["steps/image"]]
    outputs = np.zeros((2 * CORES + 1, BATCH * HISTORY, *size, 3), np.uint8)

    def decode(step):
        out = outputs[step % len(outputs)]
        for place, number in enumerate(np.random.default_rng(step).integers(len(files), size=len(out)).tolist()):
            simplejpeg.decode_jpeg(files[number], buffer=out[place])
        return out

    return loaders.in_threads(decode)


def rlds(settings):
    with data.scratch(settings.warm) as folder:
        apart(prepare_rlds, folder, settings)
        contenders = {
            "ours": partial(ours_rlds, folder / "ours" / "train"),
            "TFDS with tf.data": partial(tfds_rlds, folder / "robot" / "1.0.0"),
            "bare JPEG decoding": partial(bare_jpeg, folder / "robot" / "1.0.0"),
        }
        result = race("RLDS, 256x256 JPEG, 2 frames and 8 actions, cached", "windows", BATCH, contenders, settings)
    result.compare("ours", "TFDS with tf.data", 1.5)
    result.compare("ours", "bare JPEG decoding", 0.8)
    yield result


def _prepare_small(folder, settings):
    import tensorflow as tf

    from pipeline import EpisodeWriter

    rng = np.random.default_rng(0)
    with EpisodeWriter(folder / "ours") as ours, tf.io.TFRecordWriter(str(folder / "small.tfrecord")) as theirs:
        for _ in range(max(64, round(4000 * settings.scale))):
            steps = {name: rng.random((LENGTH, width), np.float32) for name, width in WIDTHS.items()}
            ours.write(steps)
            example = tf.train.Example()
            for name, values in steps.items():
                example.features.feature[name].float_list.value.extend(values.ravel().tolist())
            theirs.write(example.SerializeToString())


def tf_small(path):
    """Takes every window of an episode that it has parsed, and shuffles them in a buffer of 100,000."""
    import tensorflow as tf

    spec = {name: tf.io.FixedLenFeature((LENGTH, width), tf.float32) for name, width in WIDTHS.items()}
    steps = tf.range(LENGTH - SMALL_WINDOW + 1)[:, None] + tf.range(SMALL_WINDOW)

    def windows(record):
        fields = tf.io.parse_single_example(record, spec)
        return tf.gather(tf.concat([fields[name] for name in WIDTHS], axis=1), steps)

    def named(batch):
        return dict(zip(WIDTHS, tf.split(batch, list(WIDTHS.values()), axis=2), strict=True))

    rows = tf.data.TFRecordDataset(str(path)).repeat().map(windows, tf.data.AUTOTUNE).unbatch().shuffle(100_000)
    return rows.batch(SMALL_BATCH).map(named, tf.data.AUTOTUNE).prefetch(2).as_numpy_iterator()


def numpy_small(path):
    """The same windows from an array per field in memory, on one thread. Choosing them costs nothing."""
    from pipeline import EpisodeSource

    episodes = list(EpisodeSource(path))
    fields = {name: np.concatenate([episode[name] for episode in episodes]) for name in WIDTHS}
    rng = np.random.default_rng(0)
    episode, start = (rng.integers(n, size=(256, SMALL_BATCH, 1)) for n in (len(episodes), LENGTH - SMALL_WINDOW + 1))
    for steps in itertools.cycle(episode * LENGTH + start + np.arange(SMALL_WINDOW)):
        yield {name: values.take(steps, axis=0) for name, values in fields.items()}


def small(settings):
    with data.scratch(settings.warm) as folder:
        apart(_prepare_small, folder, settings)
        ours = partial(loaders.ours, folder / "ours", SMALL_WINDOW, SMALL_BATCH, sampling="window")
        contenders = {
            "ours": ours,
            "ours, 1 thread": partial(ours, num_threads=1),
            "NumPy in memory, 1 thread": partial(numpy_small, folder / "ours"),
            "tf.data, buffer shuffle": partial(tf_small, folder / "small.tfrecord"),
        }
        result = race("A dozen small fields, batch 1,024 x 8, cached", "windows", SMALL_BATCH, contenders, settings)
    result.compare("ours", "tf.data, buffer shuffle", 3)
    result.compare("ours", "NumPy in memory, 1 thread", 0.8)
    yield result
