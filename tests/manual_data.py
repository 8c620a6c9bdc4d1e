"""The inputs and datasets that the manual's examples speak of."""

import pickle
import tarfile
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image
from pyarrow import csv, parquet

import converters
import pipeline
from tests.helpers import example, framed, put, write, write_videos
from tests.robots import image_file, put_json, write_lerobot
from tests.videos import moving, write_video


def write_all(folder):
    write_videos(folder / "recordings", 2, 4, 19, (32, 32))
    converters.convert(folder / "recordings", folder / "data" / "videos", workers=1)
    _write_datasets(folder / "data")
    write_lerobot(folder / "kitchen", lengths=(30, 24, 41, 35))
    _write_arms(folder / "data")
    write_video(folder / "clips" / "walk.mp4", moving(120), options={"g": "60", "sc_threshold": "0"})
    _write_own_layouts(folder)
    _write_corpus(folder)
    _write_photos(folder / "photos")
    _write_pushes(folder / "pushes")
    _write_rlds(folder / "bridge_dataset" / "1.0.0")
    for split, count in (("train", 12), ("val", 4)):
        _write_jasmine(folder / "coinrun" / split, count)


def _write_datasets(folder):
    rng = np.random.default_rng(0)

    def frames(steps, side):
        return rng.integers(0, 256, (steps, side, side, 3), np.uint8)

    robot = [
        {"video": frames(n, 32), "wrist": frames(n, 8), "action": rng.random((n, 7), np.float32), "reward": np.ones(n)}
        for n in range(16, 36)
    ]
    write(folder / "robot", [(steps, {"level": i, "film": f"f{i // 2}"}) for i, steps in enumerate(robot)])
    shapes = [(12, 36, 64), (9, 64, 36), (10, 72, 128), (1, 48, 48), (16, 40, 64), (8, 64, 36)]
    any_size = {"video": pipeline.Field("uint8", (None, None, 3))}
    write(folder / "mixed", [{"video": moving(n, size)} for n, *size in shapes], fields=any_size)
    write(folder / "games", [{"video": frames(9, 16), "buttons": np.ones((9, 3), bool)}])
    with pipeline.EpisodeWriter(folder / "walks") as writer:
        for i, n in enumerate(range(20, 40)):
            state, step = rng.normal(size=(n, 7)).cumsum(axis=0).astype(np.float32), np.arange(n)
            steps = {"video": frames(n, 8), "state": state, "action": np.roll(state, -1, axis=0), "reward": np.ones(n)}
            writer.write({**steps, "is_moving": step >= 3, "is_terminal": step == n - 1 + i % 2}, fps=10)


def _write_own_layouts(folder):
    rng = np.random.default_rng(0)
    for name in ("a.csv", "b.csv", "c.parquet"):
        table = pa.table({column: rng.random(12) for column in ("dx", "dy", "grip", "force")})
        (csv.write_csv if name.endswith("csv") else parquet.write_table)(table, put(folder / "logs" / name, b""))
    runs = [SimpleNamespace(film=f"{steps}.mp4", commands=rng.random((steps, 2)), task="lift") for steps in (6, 9)]
    for run in runs:
        write_video(folder / "lab" / run.film, moving(len(run.commands)))
    put(folder / "lab" / "monday.pkl", pickle.dumps(runs))


def _write_photos(folder):
    folder.mkdir()
    for number, size in enumerate([(48, 64), (64, 48), (40, 40)]):
        Image.fromarray(moving(1, size)[0]).save(folder / f"{number}.jpg")


def _write_corpus(folder):
    """Clips with sidecars in `plays`, and the same in `shards`."""
    for number, (steps, size) in enumerate([(20, (48, 64)), (24, (64, 40))]):
        write_video(folder / "plays" / f"{number}.mp4", moving(steps, size))
        put(folder / "plays" / f"{number}.txt", f"lap {number}".encode())
        put(folder / "plays" / f"{number}.csv", b"steer\n" + b"0.5\n" * steps)
        put_json(folder / "plays" / f"{number}.json", {"score": steps})
        with tarfile.open(put(folder / "shards" / f"{number}.tar", b""), "w") as shard:
            for file in sorted((folder / "plays").glob(f"{number}.*")):
                shard.add(file, file.name)


def _write_pushes(folder):
    """Of twelve recordings, one is in degrees, one has a frozen camera, one is a copy, and one has failed."""
    rng, time, episodes = np.random.default_rng(0), np.arange(40)[:, None], []
    for number in range(12):
        state = 1 + np.sin(time / 8 + rng.uniform(0, 6, 3)).astype(np.float32) / 2
        camera, reward = rng.integers(0, 256, (40, 16, 16, 3), np.uint8), np.float32(time[:, 0] > 35) * (number != 5)
        episodes.append({"camera": camera, "state": state, "reward": reward})
    episodes[7]["state"] = np.degrees(episodes[7]["state"])
    episodes[3]["camera"][21:] = episodes[3]["camera"][20]
    episodes[10] = episodes[2]
    folder.mkdir()
    for number, steps in enumerate(episodes):
        np.savez(folder / f"take{number:02}.npz", **steps)


def _write_arms(folder):
    """Two robots, with the fields that LeRobot gives them."""
    rng = np.random.default_rng(0)
    for name, joints, cameras in (("aloha", 14, ["top", "left", "right"]), ("franka", 7, ["exterior", "wrist"])):
        episodes = [
            {f"observation.images.{camera}": rng.integers(0, 256, (n, 24, 32, 3), np.uint8) for camera in cameras}
            | {key: rng.normal(size=(n, joints)).astype(np.float32) for key in ("observation.state", "action")}
            | {"task": ["fold the towel"] * n}
            for n in (20, 30, 25)
        ]
        write(folder / name, episodes)


def _write_rlds(folder):
    def group(**features):
        return {"featuresDict": {"features": features}}

    vector = {"tensor": {"dtype": "float32", "encoding": "none", "shape": {"dimensions": ["7"]}}}
    image = {"image": {"dtype": "uint8", "encodingFormat": "jpeg", "shape": {"dimensions": ["48", "64", "3"]}}}
    step = group(observation=group(image_0=image, state=vector), action=vector, language_instruction={"text": {}})
    put_json(folder / "features.json", group(steps={"sequence": {"length": "-1", "feature": step}}))

    rng, splits = np.random.default_rng(0), {"train": range(10, 16), "val": range(10, 12)}
    for split, lengths in splits.items():
        records = [
            {
                "steps/observation/image_0": [image_file(frame, "JPEG") for frame in moving(n)],
                "steps/observation/state": rng.random((n, 7)),
                "steps/action": rng.random((n, 7)),
                "steps/language_instruction": ["close the drawer"] * n,
            }
            for n in lengths
        ]
        put(folder / f"bridge_dataset-{split}.tfrecord-00000-of-00001", framed(*map(example, records)))
    listed = [{"name": split, "shardLengths": [str(len(lengths))]} for split, lengths in splits.items()]
    put_json(folder / "dataset_info.json", {"name": "bridge_dataset", "fileFormat": "tfrecord", "splits": listed})


def _write_jasmine(folder, count):
    folder.mkdir(parents=True)
    rng, writer = (
        np.random.default_rng(count),
        ArrayRecordWriter(str(folder / "data_0000.array_record"), "group_size:1"),
    )
    for _ in range(count):
        video, actions = rng.integers(0, 256, (20, 64, 64, 3), np.uint8), rng.integers(0, 15, 20)
        writer.write(pickle.dumps({"raw_video": video.tobytes(), "sequence_length": 20, "actions": actions}))
    writer.close()
