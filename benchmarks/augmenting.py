"""A robot policy's whole image path: JPEG decoding, a crop, a resize and four colour changes."""

import time
from functools import partial

import numpy as np

from benchmarks import data, robots, scale
from benchmarks.harness import BATCH, Result, apart, race

RESULT, SCALE, RATIO = 224, (0.8, 1.0), (0.9, 1.1)
BRIGHTNESS, CONTRAST, SATURATION, HUE = 0.1, 0.1, 0.1, 0.05


def ours(path, reduce_jpeg=False, **settings):
    import pipeline

    transforms = [
        pipeline.RandomResizedCrop("image", RESULT, SCALE, RATIO, reduce_jpeg=reduce_jpeg),
        pipeline.ColorJitter("image", BRIGHTNESS, CONTRAST, saturation=SATURATION, hue=HUE),
    ]
    return robots.ours_rlds(path, transforms=transforms, **settings)


def tf_clip(size, files):
    """Decodes only the crop, and resizes without antialiasing: both are faster than what ours does."""
    import tensorflow as tf

    area, ratio = tf.random.uniform((), *SCALE), tf.exp(tf.random.uniform((), *tf.unstack(tf.math.log(RATIO))))
    sides = tf.cast(tf.minimum(tf.sqrt([area / ratio, area * ratio]), 1) * size, tf.int32)
    corner = tf.cast(tf.random.uniform([2]) * tf.cast(size - sides, tf.float32), tf.int32)
    box = tf.concat([corner, sides], 0)
    crops = tf.stack([tf.io.decode_and_crop_jpeg(files[i], box, 3) for i in range(robots.HISTORY)])
    clip = tf.image.resize(crops, (RESULT, RESULT))
    clip = tf.image.random_contrast(clip, 1 - CONTRAST, 1 + CONTRAST)
    clip = tf.image.random_brightness(clip, 255 * BRIGHTNESS)
    clip = tf.image.random_saturation(clip, 1 - SATURATION, 1 + SATURATION)
    return tf.saturate_cast(tf.image.random_hue(clip, HUE), tf.uint8)


def augmented(settings):
    for size in ((256, 256), (480, 640)):
        title = f"RLDS, {size[0]}x{size[1]} JPEG, 2 frames and 8 actions, augmented, cached"
        with data.scratch(settings.warm) as folder:
            apart(robots.prepare_rlds, folder, settings, size)
            converted, original = folder / "ours" / "train", folder / "robot" / "1.0.0"
            contenders = {
                "ours": partial(ours, converted),
                "ours, reduce_jpeg": partial(ours, converted, reduce_jpeg=True),
                "TFDS with tf.data": partial(robots.tfds_rlds, original, partial(tf_clip, size)),
                "bare JPEG decoding": partial(robots.bare_jpeg, original, size),
            }
            result = race(title, "windows", BATCH, contenders, settings)
            share = scale.gil_share(ours, converted, folder, settings)
        result.compare("ours", "TFDS with tf.data", 2 if size == (256, 256) else None)
        result.compare("ours, reduce_jpeg", "TFDS with tf.data", 2)
        result.compare("ours", "bare JPEG decoding", 0.5 if size == (256, 256) else None)
        result.check("Share of one thread's time that holds the GIL", share, at_most=0.05)
        yield result


def live_milliseconds(seconds):
    """The wall and CPU time of each call of `Preprocessing`, on frames that differ from call to call."""
    import pipeline

    rng, cameras = np.random.default_rng(0), ["top", "left", "right"]
    preprocessing = pipeline.Preprocessing(
        [
            pipeline.Resize(cameras, RESULT, fit="pad"),
            pipeline.ColorJitter(cameras, BRIGHTNESS, CONTRAST),
            pipeline.Normalize(cameras, range=(-1, 1)),
            pipeline.Normalize(["state", "action"], {"mean": np.zeros(14), "std": np.ones(14)}),
            pipeline.PadVector(["state", "action"], 32),
        ]
    )
    observations = [
        {name: rng.integers(0, 256, (480, 640, 3), np.uint8) for name in cameras} | {"state": rng.random(14, "float32")}
        for _ in range(30)
    ]
    preprocessing(observations[-1])
    times, end = [], time.perf_counter() + seconds
    while (wall := time.perf_counter()) < end:
        cpu = time.thread_time()
        preprocessing(observations[len(times) % len(observations)])
        times.append((time.perf_counter() - wall, time.thread_time() - cpu))
    return 1000 * np.array(times).T


def live(settings):
    wall, cpu = apart(live_milliseconds, settings.seconds * settings.rounds)
    result = Result("Preprocessing of one observation: three 480x640 cameras to 224x224 floats, and a state")
    result.check("Median ms", float(np.median(wall)), at_most=5)
    result.check("99th percentile, ms", float(np.percentile(wall, 99)))
    result.check("Median CPU ms", float(np.median(cpu)))
    yield result
