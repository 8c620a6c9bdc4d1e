"""Fine-tuning on a LeRobot dataset: three cameras resized to 224, and 50 actions, for many epochs."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import threading
import time
from functools import partial
from pathlib import Path

import av
import numpy as np

from benchmarks import data, lerobot_set, loaders
from benchmarks.harness import BATCH, CORES, Result, apart, race, summary
from benchmarks.lerobot import FPS
from benchmarks.lerobot_set import CAMERAS

EPISODES, SIDE, CHUNK = 4, 224, 50
PEERS = ("LeRobot", "Lance")
PLAIN, COLD, WARM = "ours, no cache", "ours, cold cache", "ours, warm cache"
BARE = "bare decoding"
AUGMENTED = ", crop and jitter"


def ours(path, side, cache=None, augmented=False, **settings):
    import pipeline

    transforms = [pipeline.Resize(CAMERAS, side), *([pipeline.CacheFrames(cache)] if cache else [])]
    if augmented:
        jitter = pipeline.ColorJitter(CAMERAS, brightness=0.1, contrast=0.1, saturation=0.1, hue=0.05)
        transforms += [pipeline.RandomCrop(CAMERAS, side * 9 // 10), jitter]
    window = pipeline.Window(1, offsets={"action": range(CHUNK)}, pad="edge", starts="all")
    fields = [*CAMERAS, "action", "observation.state"]
    return loaders.ours(path, window, sampling="window", fields=fields, transforms=transforms, **settings)


def ours_from_files(root, path, side, link=False):
    import converters

    converters.convert(root, path, link=link, progress=False)
    yield from ours(path, side)


def bare_decoding(clip):
    """Random frames from packets in memory, each from its keyframe on, with no RGB and no resizing."""
    local = threading.local()

    def batch(step):
        if not vars(local):
            local.container = av.open(str(clip))
            local.container.streams.video[0].thread_count = 1
            local.packets = [packet for packet in local.container.demux(video=0) if packet.size]
        decoder, packets = local.container.streams.video[0].codec_context, local.packets
        for last in np.random.default_rng(step).integers(len(packets), size=BATCH * len(CAMERAS)):
            first = next(number for number in range(last, -1, -1) if packets[number].is_keyframe)
            assert sum(len(decoder.decode(packet)) for packet in [*packets[first : last + 1], None])
            decoder.flush_buffers()

    return loaders.in_threads(batch)


def peer(python, name, root, converted, side):
    """Lance first converts the dataset, unless it has done so before."""
    job = {"peer": name, "root": str(root), "converted": str(converted), "workers": CORES, "rows": BATCH}
    job |= {"side": side, "fps": FPS, "chunk": CHUNK}
    # -P keeps this folder's lerobot.py from hiding the real one.
    command = [python, "-P", Path(__file__).with_name("lerobot_peer.py"), json.dumps(job)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(converted.with_name("arrow"))}
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        while process.stdin.write(b".") and process.stdout.read(1):
            yield None
    raise RuntimeError(f"{name} failed in {python}. It needs lerobot[dataset] and lerobot-lancedb.")


def _seconds_to_first_batch(make):
    began, batches = time.perf_counter(), make()
    next(batches)
    seconds = time.perf_counter() - began
    batches.close()
    return seconds


def _first_epochs(path, side, cache, rounds):
    """The rows of a table, from whole epochs. It leaves the cache warm."""
    rates, cpu = {PLAIN: [], COLD: []}, {PLAIN: [], COLD: []}
    for _, name in itertools.product(range(rounds), rates):
        shutil.rmtree(cache, ignore_errors=True)
        loader = ours(path, side, cache if name == COLD else None, num_epochs=1)
        began, cpu_before = time.perf_counter(), time.process_time()
        for _ in loader:
            pass
        rates[name].append(loader.epoch_size / (time.perf_counter() - began))
        cpu[name].append(1000 * (time.process_time() - cpu_before) / len(loader))
    return {name: summary(own, cpu_ms=statistics.median(cpu[name])) for name, own in rates.items()}


def measure(folder, clip, episodes, settings, side=SIDE, footage="made up"):
    root, path, cache = folder / "lerobot", folder / "ours", folder / "frames"
    job = f"LeRobot set, {lerobot_set.write(root, clip, episodes):,} steps of three cameras ({footage})"
    peers = {
        name: partial(peer, settings.peers, name, root, folder / "lance", side) for name in PEERS if settings.peers
    }

    starts = {"ours, linking": partial(ours_from_files, root, folder / "linked", side, link=True)}
    starts |= {"ours, copying": partial(ours_from_files, root, path, side), **peers}
    rows = {name: summary([apart(_seconds_to_first_batch, make)]) for name, make in starts.items()}
    yield Result(f"{job}: from the files to the first batch, with imports", "s", rows)

    rows = apart(_first_epochs, path, side, cache, settings.rounds)
    result = Result(f"{job}: the first epoch", "samples/s", rows)
    result.compare(COLD, PLAIN, 1.1)
    result.check("the video, in MB", _megabytes(root, "*.mp4"))
    result.check("the cache, in MB", _megabytes(cache, "*.shard"))
    yield result

    contenders = {
        name + AUGMENTED * augmented: partial(ours, path, side, own_cache, augmented)
        for augmented in (False, True)
        for name, own_cache in ((WARM, cache), (PLAIN, None))
    }
    contenders[BARE] = partial(bare_decoding, clip)
    result = race(f"{job}: later epochs", "samples", BATCH, contenders | peers, settings)
    result.compare(WARM, PLAIN, 20)
    result.compare(WARM + AUGMENTED, PLAIN + AUGMENTED, 8)
    result.compare(PLAIN, BARE)
    if peers:
        result.compare(WARM, "LeRobot", 30)
        result.compare(PLAIN, "Lance", 1.3)
    yield result


def _megabytes(folder, pattern):
    return sum(file.stat().st_size for file in folder.rglob(pattern)) / 1e6


def fine_tuning(settings):
    with data.scratch(settings.disk) as folder:
        clip, footage = lerobot_set.clip_for(settings, folder)
        episodes = max(1, round(EPISODES * settings.scale))
        yield from measure(folder.resolve(), clip, episodes, settings, footage=footage)
