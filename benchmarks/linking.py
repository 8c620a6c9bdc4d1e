"""Linking a LeRobot dataset beside decoding it, and reading it linked beside a copy, on a disk and from S3."""

import shutil
import time
from functools import partial

import av

import converters
from benchmarks import data, epochs, lerobot_set, remote
from benchmarks.harness import BATCH, Result, race, summary
from pipeline.files.paths import locate

EPISODES = 10
LINKING, DECODING = "ours, linking", "PyAV, decoding every frame"


def _decode(root):
    """On one thread, as linking is, and without making RGB. The cameras are alike, so one stands for all."""
    with av.open(str(next(root.rglob("*.mp4")))) as container:
        container.streams.video[0].thread_count = 1
        for _ in container.decode(video=0):
            pass


def _bytes(folder, pattern="*"):
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file())


def _linking(folder, title, steps, rounds):
    root, out = folder / "lerobot", folder / "linked"
    contenders = {
        LINKING: partial(converters.convert, root, out, link=True, workers=1, progress=False),
        DECODING: partial(_decode, root),
    }
    frames = {LINKING: steps * len(lerobot_set.CAMERAS), DECODING: steps}
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        shutil.rmtree(out, ignore_errors=True)
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            rates[name].append(frames[name] / (time.perf_counter() - began))
    result = Result(f"{title}: linking", "frames/s", {name: summary(own) for name, own in rates.items()})
    result.compare(LINKING, DECODING, 25)
    converters.convert(root, folder / "tables", drop=lerobot_set.CAMERAS, link=True, progress=False)
    added = _bytes(out) - _bytes(folder / "tables")
    result.check("written beyond the tables, in % of the video", 100 * added / _bytes(root, "*.mp4"), at_most=3)
    return result


def _in_s3(port, name):
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "bench", "secret": "bench"}
    return locate(f"s3://even/{name}", options)


def measure(folder, clip, episodes, settings, footage="made up"):
    steps = lerobot_set.write(folder / "lerobot", clip, episodes)
    title = f"LeRobot set, {steps:,} steps of three cameras ({footage})"
    yield _linking(folder, title, steps, settings.rounds)

    converters.convert(folder / "lerobot", folder / "copied", link=False, progress=False)
    with remote.slow_store(folder) as (port, _):
        contenders = {
            f"{name}, local": partial(epochs.ours, folder / name, epochs.SIDE) for name in ("linked", "copied")
        }
        contenders |= {
            f"{name}, S3": partial(epochs.ours, _in_s3(port, name), epochs.SIDE) for name in ("linked", "copied")
        }
        result = race(f"{title}: reading it linked", "samples", BATCH, contenders, settings)
    for place in ("local", "S3"):
        result.compare(f"linked, {place}", f"copied, {place}", 0.9)
    yield result


def linked(settings):
    with data.scratch(settings.disk) as folder:
        clip, footage = lerobot_set.clip_for(settings, folder)
        episodes = max(1, round(EPISODES * settings.scale))
        yield from measure(folder.resolve(), clip, episodes, settings, footage=footage)
