"""In a transform a video behaves as its array, and is decoded only if its frames are looked at."""

import copy

import numpy as np
import pytest

import converters
import pipeline
from converters import Episode
from pipeline.store.toolkit.video import EncodedVideo
from tests.converters.inputs import movie
from tests.helpers import assert_same, put

DATA, FRAMES = movie(12)


def through_a_slice(video):
    video[2:6][::2] = 7
    return video


def in_place(video):
    video //= 2
    return video


def before_a_change(video):
    chosen = video[[1, 3]]
    video[:] = 0
    return chosen


BLIND = [
    lambda v: v,
    lambda v: v[1 : len(v) - 1][::2],
    lambda v: v[np.arange(v.shape[0]) % 3 > 0],
    lambda v: v.copy()[::-1],
    lambda v: copy.deepcopy(v)[: v.ndim],
]
LOOKING = [
    through_a_slice,
    in_place,
    before_a_change,
    lambda v: v[:, ::2, ..., :1],
    lambda v: 255 - v,
    lambda v: v.astype(np.float32).mean(axis=(1, 2)),
    lambda v: np.concatenate([v[:2], v[5:]]) // 2,
    lambda v: np.stack([frame.T for frame in v]),
    lambda v: np.mean(v, axis=1) + v[0, 0],
]


def converted(tmp_path, change):
    def transform(episode):
        return Episode({**episode.steps, "video": change(episode.steps["video"])}, {"caption": "grey"})

    (report,) = converters.convert(put(tmp_path / "a.mp4", DATA), tmp_path / "out", transform=transform, workers=1)
    return report


@pytest.mark.parametrize("change", BLIND)
def test_choosing_steps_decodes_nothing(tmp_path, monkeypatch, change):
    monkeypatch.setattr(EncodedVideo, "__iter__", lambda video: pytest.fail("It was decoded."))
    assert converted(tmp_path, change).fields["video"].codec == "video"
    assert_same(pipeline.EpisodeSource(tmp_path / "out")[0]["video"], change(FRAMES))


@pytest.mark.parametrize("change", LOOKING)
def test_all_else_is_as_in_numpy(tmp_path, change):
    converted(tmp_path, change)
    assert_same(pipeline.EpisodeSource(tmp_path / "out")[0]["video"], change(FRAMES.copy()))


def test_frames_that_were_only_looked_at_keep_their_packets_and_show_their_rate(tmp_path):
    assert converted(tmp_path, lambda video: np.asarray(video)[::2]).fields["video"].codec == "video"
    assert pipeline.EpisodeSource(tmp_path / "out").fps.tolist() == [5]


def test_a_rate_that_is_lost_is_named(tmp_path):
    assert "set no fps" in converted(tmp_path, lambda video: video.reshape(3, -1)).notes[0]
