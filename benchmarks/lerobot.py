"""Converting a LeRobot v3.0 dataset in one process, beside merely decoding its video."""

import json
import shutil
import time

import av
import numpy as np

import converters
from benchmarks import data
from benchmarks.harness import Result, summary

FPS, LENGTH, EPISODES, SIZE = 30, 300, 20, (480, 640)
CAMERA = "observation.images.top"
ENCODERS = {
    "AV1": ("libsvtav1", {"g": "2", "crf": "30", "preset": "12"}),
    "H.264": ("libx264", {"g": "2", "crf": "30"}),
}


def encode_clip(clip, frames, encoder):
    codec, options = encoder
    with av.open(str(clip), "w") as container:
        stream = container.add_stream(codec, FPS, options=options)
        stream.height, stream.width, stream.pix_fmt = *SIZE, "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return clip


def repeat_clip(clip, path, episodes):
    """Joins a clip to itself without encoding, as LeRobot joins its episodes."""
    path.parent.mkdir(parents=True)
    with av.open(str(path), "w") as container:
        for episode in range(episodes):
            with av.open(str(clip)) as given:
                track = given.streams.video[0]
                if not episode:
                    stream = container.add_stream_from_template(track, opaque=True)
                shift = round(episode * track.frames / FPS / track.time_base)
                for packet in filter(lambda packet: packet.size, given.demux(track)):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)


def _write_tables(root, episodes):
    import pyarrow as pa
    import pyarrow.parquet as pq

    numbers, steps = np.divmod(np.arange(episodes * LENGTH), LENGTH)
    joints = list(np.random.default_rng(0).random((len(steps), 7), np.float32))
    rows = {"action": joints, "observation.state": joints, "timestamp": np.float32(steps / FPS), "frame_index": steps}
    rows |= {"episode_index": numbers, "index": np.arange(len(steps)), "task_index": 0 * steps}
    starts = np.arange(episodes) * LENGTH / FPS
    listed = {
        "episode_index": range(episodes),
        "length": [LENGTH] * episodes,
        f"videos/{CAMERA}/from_timestamp": starts,
    }
    tasks = {"task_index": [0], "task": ["Put the cup on the plate."]}
    for path, table in {"data/0": rows, "meta/episodes/0": listed, "meta/tasks": tasks}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(table), root / f"{path}.parquet")
    paths = {"data_path": "data/{file_index}.parquet", "video_path": "videos/{file_index}.mp4"}
    info = {"codebase_version": "v3.0", "fps": FPS, "features": {CAMERA: {"dtype": "video"}}, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))


def _decode(path, to_rgb):
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            if to_rgb:
                frame.to_ndarray(format="rgb24")


def _seconds(run):
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def measure(name, folder, frames, episodes, rounds):
    root, out, video = folder / "in", folder / "out", folder / "in/videos/0.mp4"
    repeat_clip(encode_clip(folder / "clip.mp4", frames, ENCODERS[name]), video, episodes)
    _write_tables(root, episodes)
    contenders = {
        "ours": lambda: converters.convert(root, out, workers=1, progress=False),
        "PyAV, to RGB": lambda: _decode(video, to_rgb=True),
        "PyAV, no RGB": lambda: _decode(video, to_rgb=False),
    }
    rates = {contender: [] for contender in contenders}
    for _ in range(rounds):
        shutil.rmtree(out, ignore_errors=True)
        for contender, run in contenders.items():
            rates[contender].append(episodes * LENGTH / _seconds(run))
    result = Result(f"Converting LeRobot, {episodes * LENGTH:,} frames of {SIZE[0]}x{SIZE[1]} in {name}", "frames/s")
    result.rows = {contender: summary(own) for contender, own in rates.items()}
    result.compare("ours", "PyAV, to RGB", 0.7)
    result.compare("ours", "PyAV, no RGB")
    result.check("output / input", _bytes(out) / _bytes(root), at_most=1.15)
    return result


def converting(settings):
    frames = next(data.episodes(settings.videos, *SIZE, 1, LENGTH))
    for name in ENCODERS:
        with data.scratch(settings.warm) as folder:
            yield measure(name, folder, frames, max(1, round(EPISODES * settings.scale)), settings.rounds)
