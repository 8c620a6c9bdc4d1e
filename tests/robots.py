"""LeRobot, Zarr and Minari datasets for tests, laid out as their own writers do it."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from tests.videos import moving, played, write_video

LENGTHS = (7, 1, 13, 6)
FPS = 10
TASKS = ["öffne", "close", "wait"]
CAMERA = "observation.images.top"


def actions(episode, length):
    return (100 * episode + np.arange(length)[:, None] + np.array([0, 0.5])).astype(np.float32)


def image_file(pixels, kind):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def put_json(path, *documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(map(json.dumps, documents)))


def edit_json(path, **changes):
    put_json(path, json.loads(path.read_text()) | changes)


def put_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def edit_column(path, name, change):
    table = pq.read_table(path)
    values = pa.array(change(table[name].to_pylist()))
    put_table(path, table.drop_columns([name] if name in table.column_names else []).append_column(name, values))


def lerobot_rows(episode, length):
    steps = np.arange(length)
    return pa.table(
        {
            "action": pa.array(actions(episode, length).tolist(), pa.list_(pa.float32(), 2)),
            "timestamp": (steps / FPS).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(length, episode),
            "task_index": (episode + steps // 5) % 3,
        }
    )


def write_lerobot(root, version="v3.0", lengths=LENGTHS, spare_frames=0, codec="libx264", options=None, **info):
    """Returns each episode's frames, as a player shows them."""
    frames, starts = moving(sum(lengths) + spare_frames), np.cumsum([0, *lengths]).tolist()
    rows = [lerobot_rows(episode, length) for episode, length in enumerate(lengths)]
    listed = [{"episode_index": episode, "length": length} for episode, length in enumerate(lengths)]
    tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
    options = options or {"g": "4"}
    if version == "v3.0":
        data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for file, own in enumerate((rows[:2], rows[2:])):
            put_table(root / data_path.format(chunk_index=0, file_index=file), pa.concat_tables(own))
        for episode, row in enumerate(listed):
            row |= {"data/chunk_index": 0, "data/file_index": int(episode > 1), f"videos/{CAMERA}/chunk_index": 0}
            row |= {f"videos/{CAMERA}/file_index": 0, f"videos/{CAMERA}/from_timestamp": starts[episode] / FPS}
        put_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(listed))
        put_table(root / "meta/tasks.parquet", pa.Table.from_pylist(tasks))
        file = root / video_path.format(video_key=CAMERA, chunk_index=0, file_index=0)
        shown = np.split(played(write_video(file, frames, codec, options, rate=FPS)), starts[1:])[:-1]
    else:
        data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        shown = []
        for episode, table in enumerate(rows):
            names = {"episode_chunk": episode // 3, "episode_index": episode, "video_key": CAMERA}
            put_table(root / data_path.format(**names), table)
            own = frames[starts[episode] : starts[episode + 1] + spare_frames]
            shown.append(played(write_video(root / video_path.format(**names), own, codec, options, rate=FPS)))
        put_json(root / "meta/episodes.jsonl", *listed)
        put_json(root / "meta/tasks.jsonl", *tasks)
    features = {CAMERA: {"dtype": "video", "shape": [3, 48, 64]}, "action": {"dtype": "float32", "shape": [2]}}
    usual = {"codebase_version": version, "fps": FPS, "chunks_size": 3, "splits": {"train": f"0:{len(lengths)}"}}
    put_json(
        root / "meta/info.json", usual | {"features": features, "data_path": data_path, "video_path": video_path} | info
    )
    return [own[:length] for own, length in zip(shown, lengths, strict=True)]


def write_zarr(root, zarr_format=2, shards=None, **settings):
    """Returns the arrays under `data`. Chunks cut through episodes, and through frames.

    `shards` says where the index of two chunks to a file lies, at its "start" or "end".
    """
    action = np.concatenate([actions(episode, length) for episode, length in enumerate(LENGTHS)])
    arrays = {"action": action, "img": moving(len(action), (12, 10))}
    group = zarr.open_group(root, mode="w", zarr_format=zarr_format)
    for name, values in arrays.items():
        chunks = (5, 8, 10, 3) if name == "img" else (5, 2)
        if shards:
            settings["shards"] = {"shape": (10, *chunks[1:]), "index_location": shards}
        group.create_array(f"data/{name}", shape=values.shape, dtype=values.dtype, chunks=chunks, **settings)[:] = (
            values
        )
    group.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    return arrays


def minari_episode(episode, length):
    pixels = moving(length + 1, (32, 32))
    return {
        "observations": {
            "pixels": [image_file(frame, "jpeg") for frame in pixels],
            "state": np.tile(actions(episode, length + 1)[:, None], (1, 3, 1)),
            "mission": [TASKS[episode % 3]] * (length + 1),
        },
        "actions": actions(episode, length),
        "rewards": np.arange(length) + 1.0,
        "terminations": np.arange(length) == length - 1,
        "truncations": np.zeros(length, bool),
    }


def write_minari(root, data_format, lengths=LENGTHS):
    def box(*shape):
        return {"type": "Box", "shape": shape}

    spaces = {"pixels": box(32, 32, 3), "state": box(3, 2), "mission": {"type": "Text"}}
    described = {
        "observation_space": json.dumps({"type": "Dict", "subspaces": spaces}),
        "action_space": json.dumps(box(2)),
    }
    put_json(root / "data/metadata.json", described | {"data_format": data_format, "total_episodes": len(lengths)})
    for episode, length in enumerate(lengths):
        attributes = {"id": episode, "total_steps": length, "seed": 2**63 + 5 if episode else 1}
        write = _minari_hdf5 if data_format == "hdf5" else _minari_table
        write(root / "data", data_format, minari_episode(episode, length), attributes)


def _minari_hdf5(folder, data_format, values, attributes):
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        group, seen = file.create_group(f"episode_{attributes['id']}"), values.pop("observations")
        group.attrs.update(attributes)
        group.update(values | {"observations/state": seen["state"], "observations/mission": seen["mission"]})
        rows = group.create_dataset("observations/pixels", len(seen["pixels"]), h5py.vlen_dtype(np.uint8))
        for step, image in enumerate(seen["pixels"]):
            rows[step] = np.frombuffer(image, np.uint8)


def _minari_table(folder, data_format, values, attributes):
    seen = values.pop("observations")
    seen["state"] = pa.FixedSizeListArray.from_arrays(seen["state"].ravel(), 6)
    columns = {name: [*column, None] for name, column in values.items()}
    table = pa.table(columns | {"observations": pa.StructArray.from_arrays(list(seen.values()), list(seen))})
    own = folder / str(attributes["id"])
    put_json(own / "metadata.json", attributes)
    if data_format == "parquet":
        put_table(own / "part-0.parquet", table)
        return
    with pa.ipc.new_file(own / "part-0.arrow", table.schema) as file:
        file.write(table)
