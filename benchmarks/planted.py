"""Plants one fault at a time in converted datasets, and counts those that `audit` finds.

python -m benchmarks.planted DATASET...
"""

import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

import converters
import pipeline

EPISODES_TRIED = 5  # of each dataset


def _faults(steps: dict[str, Any], other: dict[str, Any], camera: str | None, vector: str | None) -> Iterator[Any]:
    """Each kind, and the steps with it."""
    length = len(next(iter(steps.values())))
    middle = length // 2

    def changed(name: str, where: Any, value: Any) -> dict[str, Any]:
        values = steps[name].copy()
        values[where] = value
        return {**steps, name: values}

    yield "copy", other
    yield "length", {name: values[np.arange(10 * length) // 10] for name, values in steps.items()}
    if camera:
        yield "blank", changed(camera, slice(middle, None), 0)
    if camera and vector:
        yield "frozen", changed(camera, slice(length // 4, None), steps[camera][length // 4])
    if vector:
        values = steps[vector]
        yield "not_finite", changed(vector, (middle, 0), np.nan)
        yield "scale", changed(vector, slice(None), np.degrees(values))
        yield "jump", changed(vector, (middle, 0), values[middle, 0] + 10 * np.ptp(values[:, 0]))


def trials(source: pipeline.EpisodeSource) -> Iterator[tuple[str, bool, int]]:
    """Each fault's kind, whether it was found, and how many other episodes were then named that were not before."""
    fields = {name: field for name, field in source.fields.items() if field.per_step}
    vectors = [name for name, field in fields.items() if field.dtype.kind == "f" and 1 < field.nbytes // 4 < 200]
    vector = next((name for name in vectors if "state" in name or "obs" in name), next(iter(vectors), None))
    known = {(own.episode, own.kind, own.field) for own in converters.audit(source)}
    cameras = [name for name, field in fields.items() if field.is_image and (0, "blank", name) not in known]
    codecs = {name: "h264" for name in cameras if fields[name].codec == "video" and fields[name].dtype == np.uint8}
    episodes = [source.read(number, fields=list(fields)) for number in range(len(source))]
    for number in range(min(len(source), EPISODES_TRIED)):
        for kind, steps in _faults(episodes[number], episodes[number - 1], next(iter(cameras), None), vector):
            with tempfile.TemporaryDirectory() as folder:
                with pipeline.EpisodeWriter(folder, codecs=codecs) as writer:
                    for place, own in enumerate(episodes):
                        writer.write(steps if place == number else own)
                found = [own for own in converters.audit(folder) if (own.episode, own.kind, own.field) not in known]
            guilty = {number, (number - 1) % len(source) if kind == "copy" else number}
            is_found = any(own.episode in guilty and own.kind == kind for own in found)
            yield kind, is_found, len({own.episode for own in found} - guilty)


def main() -> None:
    planted, found, false = Counter[str](), Counter[str](), Counter[str]()
    for path in sys.argv[1:]:
        missed = Counter[str]()
        for kind, is_found, others in trials(pipeline.EpisodeSource(path)):
            planted[kind] += 1
            (found if is_found else missed)[kind] += 1
            false[kind] += others
        print(f"{path}: missed {dict(missed) or 'none'}")
    print("| Fault | Planted | Found | Sound episodes named |\n|---|--:|--:|--:|")
    for kind, count in sorted(planted.items()):
        print(f"| `{kind}` | {count} | {found[kind]} | {false[kind]} |")


if __name__ == "__main__":
    main()
