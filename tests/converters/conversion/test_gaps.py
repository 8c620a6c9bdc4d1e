"""No window runs across missing steps or a restart, unless the user says so."""

import numpy as np
import pytest

import converters
import pipeline
from converters import Episode
from tests.helpers import put

JUMP = np.r_[0:10, 50:58]
BREAKS = {
    "frame_index": JUMP,
    "observation/step": np.r_[0:10, 11:19],
    "frameNumber": np.r_[0:20:2, 0:16:2],
    "timestamp": 1.7e9 + JUMP / 30 + np.random.default_rng(0).normal(0, 0.003, 18),
    "time_ms": np.r_[100:110, 0:8] * 33,
    "is_first": np.isin(np.arange(18), [0, 10]),
}
UNBROKEN = {
    "frame_index": np.arange(18) * 3 // 2,  # a camera at another rate
    "frame_id": np.arange(18) // 3,
    "step": np.arange(18) * 4 + 7,
    "timestamp": np.cumsum(np.random.default_rng(0).choice([0.02, 0.03, 0.08], 18)),
    "time": np.zeros(18),
    "camera/frame_number": np.cumsum([1, 1, 1, 0, 2, *[1] * 13]),  # read at the same rate, on another clock
    "is_first": np.arange(18) == 0,
}


def convert(tmp_path, columns, at_once=18, **options):
    whole = Episode({"action": np.arange(18), **columns})

    def read(path):
        yield (whole[start : start + at_once] for start in range(0, 18, at_once))

    converters.convert(put(tmp_path / "a", b"."), tmp_path / "out", reader=read, workers=1, overwrite=True, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "a", reader=read).ok
    return pipeline.EpisodeSource(tmp_path / "out")


@pytest.mark.parametrize("at_once", [18, 10, 7, 1])
@pytest.mark.parametrize("name", BREAKS)
def test_a_break_is_a_question_with_two_answers(tmp_path, name, at_once):
    columns = {name: BREAKS[name]}
    with pytest.raises(pipeline.DataError, match=f"'{name}'.*Pass --gaps cut, which gives 2 episodes of 8 to 10 steps"):
        convert(tmp_path, columns, at_once, drop=name)
    assert convert(tmp_path, columns, at_once, gaps="join").lengths.tolist() == [18]
    cut = convert(tmp_path, columns, at_once, gaps="cut")
    assert [cut[n]["action"].tolist() for n in range(2)] == [list(range(10)), list(range(10, 18))]
    assert (len(set(cut.ids)), len(set(cut.parents))) == (2, 1)


@pytest.mark.parametrize("at_once", [18, 1])
def test_jitter_and_other_rates_are_no_breaks(tmp_path, at_once):
    plain = convert(tmp_path, UNBROKEN, at_once).ids.tolist()
    assert convert(tmp_path, UNBROKEN, at_once, gaps="cut").ids.tolist() == plain


def test_durations_and_noise_are_no_clocks(tmp_path):
    noise = {name: np.random.default_rng(seed).uniform(0.03, 0.04, 18) for seed, name in enumerate(["t", "timestep"])}
    for sign in (1, -1):
        assert convert(tmp_path, {name: own[::sign] for name, own in noise.items()}).lengths.tolist() == [18]


def test_a_flag_that_is_always_set_is_not_cut_at_first(tmp_path):
    with pytest.raises(pipeline.DataError, match="Pass --gaps join, which gives 1 episode of 18 steps"):
        convert(tmp_path, {"is_first": np.ones(18, bool)})


def test_fps_sets_a_rate_but_changes_none(tmp_path):
    assert convert(tmp_path, {}, fps=20).fps.tolist() == [20]
    with pytest.raises(pipeline.UsageError, match="have 20 steps a second.*Window\\(fps=5\\)"):
        converters.convert(tmp_path / "out", tmp_path / "slow", fps=5)
