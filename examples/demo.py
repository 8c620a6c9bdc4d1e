"""Makes small TFRecords, converts them, trains on 2 hosts, and resumes on 3. It needs no TensorFlow."""

import json
import struct
import tempfile
from pathlib import Path

import numpy as np

import converters
import pipeline
from converters.readers import protos, tfrecord


def write_tfrecord(path, videos):
    """One tf.train.Example per episode: the frames' bytes and their shape."""
    with open(path, "wb") as file:
        for video in videos:
            record = protos.record_class()()
            record.context.entries.add(key="raw_video").value.bytes_list.value.append(video.tobytes())
            for key, size in zip(("sequence_length", "height", "width", "channels"), video.shape, strict=True):
                record.context.entries.add(key=key).value.int64_list.value.append(size)
            data = record.SerializeToString()
            for part in (struct.pack("<Q", len(data)), data):
                file.write(part + struct.pack("<I", tfrecord.masked_crc(part)))


def hosts(source, count):
    """An iterator for each of `count` simulated hosts."""
    settings = {"window": 16, "global_batch_size": 12, "seed": 0, "transforms": [pipeline.Normalize("video")]}
    return [iter(pipeline.Loader(source, shard_index=i, shard_count=count, **settings)) for i in range(count)]


def global_batch(iterators):
    return np.concatenate([next(iterator)["video"] for iterator in iterators])


def main(folder):
    rng = np.random.default_rng(0)
    for number in range(3):
        videos = [rng.integers(0, 256, (rng.integers(20, 60), 32, 32, 3), np.uint8) for _ in range(10)]
        write_tfrecord(folder / f"part{number}.tfrecord", videos)
    (report,) = converters.convert(folder / "*.tfrecord", folder / "dataset")
    print(*report.lines(), sep="\n")

    source = pipeline.EpisodeSource(folder / "dataset")
    two = hosts(source, 2)
    batches = [global_batch(two) for _ in range(4)]
    saved = json.dumps(two[0].get_state())
    print(f"\n2 hosts took 4 batches of {batches[0].shape}. The state:\n  {saved}")

    three = hosts(source, 3)
    for iterator in three:
        iterator.set_state(json.loads(saved))
    batches += [global_batch(three) for _ in range(4)]
    print("3 hosts restored it and took 4 more.")

    one = hosts(source, 1)
    for batch in batches:
        np.testing.assert_array_equal(batch, global_batch(one))
    print("All 8 batches agree, byte for byte, with an unbroken run on 1 host.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
