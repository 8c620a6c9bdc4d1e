"""An id says which recording an episode is, so no option that keeps its steps moves it to another split."""

import numpy as np
import pytest
import zarr

import converters
import pipeline
from converters import Episode
from tests.converters.inputs import hdf5, image, npz, pickled, records
from tests.helpers import coded, write

EPISODES = [{**coded(n, length, (16, 16)), "reward": np.ones(length, np.float32)} for n, length in enumerate((5, 7, 6))]


def files(episode):
    return {**episode, "video": [image(frame) for frame in episode["video"]]}


WRITERS = {
    "npz": lambda folder: [npz(folder / f"{n}.npz", **own) for n, own in enumerate(EPISODES)],
    "pickle": lambda folder: [pickled(folder / f"{n}.pkl", own) for n, own in enumerate(EPISODES)],
    "hdf5": lambda folder: hdf5(folder / "a.h5", {f"demo_{n}/{k}": e[k] for n, e in enumerate(EPISODES) for k in e}),
    "tfrecord": lambda folder: records(folder / "a.tfrecord", list(map(files, EPISODES))),
}
OPTIONS = [
    {"resize": (8, 8)},
    {"drop": "video"},
    {"keep": "action"},
    {"rename": {"action": "a"}},
    {"codecs": "jpeg"},
    {"codecs": "h264"},
    {"fields": {"action": "float64"}},
    {"fields": {"video": "uint8:?x?x3"}},
    {"per_episode": "reward"},
    {"fps": 10},
    {"transform": lambda episode: Episode({"tokens": np.zeros(len(episode))})},
]


def ids(given, out, **options):
    converters.convert(given, out, workers=1, overwrite=True, **options)
    return pipeline.EpisodeSource(out).ids.tolist()


@pytest.mark.parametrize("kind", WRITERS)
def test_no_option_that_keeps_the_steps_changes_an_id(tmp_path, kind):
    WRITERS[kind](tmp_path / "in")
    plain = ids(tmp_path / "in", tmp_path / "out")
    assert plain == write(tmp_path / "own", map(files, EPISODES) if kind == "tfrecord" else EPISODES).ids.tolist()
    assert [options for options in OPTIONS if ids(tmp_path / "in", tmp_path / "out", **options) != plain] == []


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_packed_values_count_as_they_are_stored(tmp_path, kind):
    force, scale = np.int16([1, 2, 3]), {"scale_factor": 0.25}
    if kind == "hdf5":
        hdf5(tmp_path / "in" / "a.h5", {"force": force}, {"force": scale})
    else:
        buffer = zarr.open_group(tmp_path / "in")
        buffer.create_array("data/force", data=force, attributes=scale)
        buffer.create_array("meta/episode_ends", data=np.array([3]))
    stored = write(tmp_path / "own", [({"force": force}, {"force/scale_factor": 0.25} if kind == "hdf5" else {})])
    for packed in (None, "keep", "unpack"):
        assert ids(tmp_path / "in", tmp_path / "out", packed=packed) == stored.ids.tolist()


def test_the_ways_round_a_refusal_give_the_same_ids(tmp_path):
    for number, episode in enumerate(EPISODES):
        npz(tmp_path / "a" / f"{number}.npz", **episode, sound=np.ones(900 + number))
        npz(tmp_path / "b" / f"{number}.npz", **episode, boxes=np.ones((len(episode["code"]), 1 + number)))
    out = tmp_path / "out"
    assert ids(tmp_path / "a", out, drop="sound") == ids(tmp_path / "a", out, per_episode="sound")
    assert ids(tmp_path / "b", out, drop="boxes") == ids(tmp_path / "b", out, fields={"boxes": "float64:?"})


@pytest.mark.parametrize("options", [{}, {"resize": (8, 8)}])
def test_clips_split_with_their_recording(tmp_path, options):
    WRITERS["npz"](tmp_path / "in")
    whole = ids(tmp_path / "in", tmp_path / "whole")
    clips = ids(tmp_path / "in", tmp_path / "clips", transform=lambda e: [e[:4], e[2:]], **options)
    ids(tmp_path / "clips", tmp_path / "again", transform=lambda e: [e[:1], e[1:]])
    assert len({*whole, *clips}) == 9
    assert pipeline.EpisodeSource(tmp_path / "clips").parents.tolist() == [own for own in whole for _ in range(2)]
    assert pipeline.EpisodeSource(tmp_path / "again").parents.tolist() == [own for own in whole for _ in range(4)]


def test_episodes_that_two_splits_share_are_named(tmp_path):
    for name, number in {"train/a": 0, "train/b": 1, "val/a": 2, "val/b": 1}.items():
        npz(tmp_path / "in" / f"{name}.npz", **EPISODES[number])
    train, val = converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert train.notes[0] == "The split 'val' has 1 of these episodes too: 1."
    assert val.notes[0] == "The split 'train' has 1 of these episodes too: 1."


@pytest.mark.parametrize(
    ("transform", "counted"), [(None, 4), (lambda e: e[:-1], 4), (lambda e: [e[:3], e[3:]], 4), (lambda e: e[::2], 2)]
)
def test_steps_that_were_added_stay_out_of_statistics(tmp_path, transform, counted):
    npz(tmp_path / "a.npz", obs=np.ones((5, 3)), action=np.ones((4, 2)))
    ids(tmp_path / "a.npz", tmp_path / "padded", align="pad", rename={"action": "a"})
    ids(tmp_path / "padded", tmp_path / "out", transform=transform)
    stats = pipeline.EpisodeSource(tmp_path / "out").stats(["a"])["a"]
    assert (stats.count.max(), stats.mean.tolist()) == (counted, [1, 1])
