"""A state of each way of sampling must go on with the same batches. See docs/contributing.md first."""

import json
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline import Goal, Loader, Mixture, Window
from tests.helpers import coded, digest, take

FOLDER = Path(__file__).parent / "frozen" / "v2"
LENGTHS = [12, 5, 31, 9, 17, 6, 24, 8]
BEFORE, AFTER = 5, 8  # training steps, around the state


def write_walks(path):
    with pipeline.EpisodeWriter(path, codecs={"video": "video"}) as writer:
        for number, length in enumerate(LENGTHS):
            steps = {**coded(number, length), "is_moving": np.arange(length) % 5 != 1}
            writer.write(steps, {"level": number}, fps=(10, 30, 12.5)[number % 3])


def write_states(path):
    saved = {}
    for name, make in LOADERS.items():
        iterator = make(pipeline.EpisodeSource(FOLDER / "walks")).iter_from(BEFORE)
        saved[name] = {"state": iterator.get_state(), "batches": [digest(batch) for batch in take(iterator, AFTER)]}
    path.write_text(json.dumps(saved, indent=1) + "\n")


def scheduled(source, schedule):
    sources = {"a": source.select(range(3)), "b": source.select(range(3, 6)), "late": source.select([6, 7])}
    return Loader(Mixture(sources, {"a": 2, "b": 0.5, "late": 0}, schedule=schedule), 3, 6, provenance=True)


def with_goals(source):
    goals = {
        "value": Goal(["video", "code"], current=0.2, future=0.4, anywhere=0.3, last=0.1, discount=0.8),
        "actor": Goal("code"),
    }
    return Loader(source, 2, 8, seed=3, goals=goals)


def all_at_once(source):
    splits = source.split({"train": 0.6, "other": 0.4}, seed=2, order="given")
    sources = {
        "train": splits["train"].weighted(1 + splits["train"].column("level")),
        "other": pipeline.concat([splits["other"], source.select([2])]).select_starts("is_moving"),
    }
    mixture = Mixture(sources, {"train": 1, "other": 2}, windows={"other": Window(2, fps=8)})
    transforms = [pipeline.RandomShift(["video", "goal/video"], 2)]
    return Loader(mixture, Window(2, stride=[1, 3]), 6, goals={"goal": Goal("video")}, transforms=transforms)


WEIGHTS = [1, 0, 0.3, 5, 1, 2, 0.01, 1]
RANGES = [[(0, 2), (4, length)] for length in LENGTHS]
# A schedule has changes on both sides of the state. A long one is recorded as a digest.
SCHEDULE = {13: {"a": 1, "b": 3, "late": 0}, 45: {"a": 0, "b": 1, "late": 1}}
LONG_SCHEDULE = {sample: {"a": sample, "b": 20, "late": 0} for sample in range(1, 40)}
LOADERS = {
    "schedule": lambda source: scheduled(source, SCHEDULE),
    "long schedule": lambda source: scheduled(source, LONG_SCHEDULE),
    "stream": lambda source: Loader(source, 4, 3, seed=5, sampling="stream", provenance=True),
    "stream that ends": lambda source: Loader(source, 7, 5, sampling="stream", num_epochs=2),
    "stream that has ended": lambda source: Loader(source, 7, 7, sampling="stream", num_epochs=2),
    "goals": with_goals,
    "selected starts": lambda source: Loader(source.select_starts("is_moving"), 3, 5),
    "selected windows": lambda source: Loader(source.select_starts(RANGES), 3, 9, sampling="window"),
    "selected tiles": lambda source: Loader(source.select_starts("is_moving"), 2, 7, sampling="tile"),
    "weighted episodes": lambda source: Loader(source.weighted(WEIGHTS), 3, 5, seed=1),
    "weighted windows": lambda source: Loader(source.weighted(WEIGHTS), 3, 9, sampling="window"),
    "strides of episodes": lambda source: Loader(source, Window(3, stride=[1, 2, 2, 5]), 6),
    "strides of windows": lambda source: Loader(source, Window(3, stride=[1, 4]), 9, sampling="window"),
    "frame rate": lambda source: Loader(source, Window(3, fps=8, pad="edge", starts="all"), 6),
    "first steps": lambda source: Loader(source, Window(10, offsets={"code": [-1, 0]}, pad="zero", starts="first"), 3),
    "all at once": all_at_once,
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_continues_with_the_same_batches(name):
    saved = json.loads((FOLDER / "streams.json").read_text())[name]
    with iter(LOADERS[name](pipeline.EpisodeSource(FOLDER / "walks"))) as iterator:
        iterator.set_state(saved["state"])
        assert iterator.get_state() == saved["state"]
        assert [digest(batch) for batch in take(iterator, AFTER)] == saved["batches"]


def test_the_same_content_still_gets_the_same_ids(tmp_path):
    write_walks(tmp_path)
    assert pipeline.EpisodeSource(tmp_path).fingerprint == pipeline.EpisodeSource(FOLDER / "walks").fingerprint
