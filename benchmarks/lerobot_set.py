"""A LeRobot v3.0 dataset of any size that LeRobot itself opens, made by muxing one clip over and over."""

import json

import av
import numpy as np

from benchmarks import data
from benchmarks.lerobot import ENCODERS, FPS, LENGTH, SIZE, encode_clip, repeat_clip

CAMERAS = [f"observation.images.{name}" for name in ("top", "left", "right")]
_SAMPLE = "robot_formats/lerobot_v21_internvla_partial/dataset/videos/chunk-000/video.ego_view/episode_000002.mp4"
_FILE, _TASK, _JOINTS = "chunk-000/file-000", "Put the cup on the plate.", 14


def clip_for(settings, folder):
    """A robot's 480x640 AV1 as LeRobot wrote it, or else footage in the same encoding. Also says which."""
    if settings.samples and not settings.videos and (settings.samples / _SAMPLE).exists():
        return settings.samples / _SAMPLE, "a real clip"
    frames = next(data.episodes(settings.videos, *SIZE, 1, LENGTH))
    return encode_clip(folder / "clip.mp4", frames, ENCODERS["AV1"]), "your frames" if settings.videos else "made up"


def write(root, clip, episodes):
    """Returns the number of steps."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with av.open(str(clip)) as container:
        track = container.streams.video[0]
        length, size = track.frames, [track.height, track.width, 3]
    for camera in CAMERAS:
        repeat_clip(clip, root / f"videos/{camera}/{_FILE}.mp4", episodes)
    rows = _rows(episodes, length)
    tables = {
        f"data/{_FILE}": {name: _column(values) for name, values in rows.items()},
        f"meta/episodes/{_FILE}": _episodes(episodes, length),
        "meta/tasks": {"task_index": [0], "task": [_TASK]},
    }
    for path, table in tables.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), root / f"{path}.parquet")
    features = {name: {"dtype": own.dtype.name, "shape": own.shape[1:] or [1]} for name, own in rows.items()}
    features |= {
        camera: {"dtype": "video", "shape": size, "names": ["height", "width", "channels"]} for camera in CAMERAS
    }
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": {name: {"names": None, **feature} for name, feature in features.items()},
        "total_episodes": episodes,
        "total_frames": episodes * length,
        "total_tasks": 1,
        "splits": {"train": f"0:{episodes}"},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return episodes * length


def _rows(episodes, length):
    numbers, steps = np.divmod(np.arange(episodes * length), length)
    action, state = np.random.default_rng(0).random((2, len(steps), _JOINTS), np.float32)
    rows = {"action": action, "observation.state": state, "timestamp": np.float32(steps / FPS), "frame_index": steps}
    return rows | {"episode_index": numbers, "index": np.arange(len(steps)), "task_index": 0 * steps}


def _column(values):
    import pyarrow as pa

    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if values.ndim > 1 else values


def _episodes(count, length):
    numbers = np.arange(count)
    firsts, stops = numbers * length, (numbers + 1) * length
    table = {"episode_index": numbers, "tasks": [[_TASK]] * count, "length": stops - firsts}
    table |= {"dataset_from_index": firsts, "dataset_to_index": stops}
    for folder in ("data", "meta/episodes", *(f"videos/{camera}" for camera in CAMERAS)):
        table |= {f"{folder}/chunk_index": 0 * numbers, f"{folder}/file_index": 0 * numbers}
    for camera in CAMERAS:
        table |= {f"videos/{camera}/from_timestamp": firsts / FPS, f"videos/{camera}/to_timestamp": stops / FPS}
    return table
