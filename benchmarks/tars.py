"""Converting tar shards, beside the same files in a folder. Each is timed as a whole command."""

import json
import shutil
import sys
import tarfile

from PIL import Image

from benchmarks import data
from benchmarks.conversion import WORKERS, timed
from benchmarks.harness import Result, apart, summary
from benchmarks.packets import encode

_SHARDS, _CLIPS, _PHOTOS, _DIFFERENT = 4, 400, 8000, 8


def _write_clips(folder, count, settings):
    for number, frames in enumerate(data.episodes(settings.videos, 192, 320, min(count, _DIFFERENT), length=60)):
        encode(folder / f"{number:06}.mp4", frames)
    for number in range(_DIFFERENT, count):
        shutil.copy(folder / f"{number % _DIFFERENT:06}.mp4", folder / f"{number:06}.mp4")


def _write_photos(folder, count, settings):
    (frames,) = data.episodes(settings.videos, 256, 256, 1, length=_DIFFERENT)
    for number in range(count):
        Image.fromarray(frames[number % _DIFFERENT]).save(folder / f"{number:06}.jpg", quality=90)


def _prepare(folder, write, count, settings):
    loose, shards = folder / "folder", folder / "tars"
    loose.mkdir(), shards.mkdir()
    write(loose, count, settings)
    media = sorted(loose.iterdir())
    for shard in range(_SHARDS):
        with tarfile.open(shards / f"{shard}.tar", "w") as archive:
            for file in media[shard * count // _SHARDS : (shard + 1) * count // _SHARDS]:
                file.with_suffix(".txt").write_text(f"a caption of {file.stem}")
                file.with_suffix(".json").write_text(json.dumps({"key": file.stem, "score": 0.5}))
                for own in (file, file.with_suffix(".json"), file.with_suffix(".txt")):
                    archive.add(own, own.name)


def _measure(what, write, count, flags, settings):
    count = max(_SHARDS, round(count * settings.scale))
    with data.scratch(settings.warm) as folder:
        apart(_prepare, folder, write, count, settings)
        timings, out = {"tars": [], "folder": []}, folder / "out"
        for _ in range(settings.rounds):
            for name, runs in timings.items():
                command = [sys.executable, "-m", "converters", "convert", folder / name, "--out", out, "--sidecars"]
                runs.append(apart(timed, [[*command, *flags, "--workers", WORKERS]]))
                shutil.rmtree(out)
    result = Result(f"Converting {count:,} {what} with captions and JSON, in memory", "episodes/s")
    for name, runs in timings.items():
        seconds, cpu, peak = zip(*runs, strict=True)
        result.rows[name] = summary([count / s for s in seconds], cpu_ms=1000 * min(cpu), peak_mb=max(peak))
    result.compare("tars", "folder", 0.9)
    result.check("tars / folder, by CPU time", result.rows["folder"]["cpu_ms"] / result.rows["tars"]["cpu_ms"], 0.9)
    return result


def converting(settings):
    yield _measure("clips", _write_clips, _CLIPS, [], settings)
    yield _measure("photos", _write_photos, _PHOTOS, ["--episode-per-image"], settings)
