"""A refusal's first suggestion has been tried, says what it gives, and leads to the right dataset."""

import numpy as np
import pytest

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import follow, hdf5, npz, pickled, records
from tests.helpers import assert_same, coded, episodes, framed, put, video_example

EQUAL = [coded(i, 6) for i in range(3)]
UNEQUAL = [coded(i, length) for i, length in enumerate([6, 9, 7])]


def pick(episode, steps=slice(None)):
    return {name: episode[name][steps] for name in ("video", "action")}


def flat(found):
    return {name: np.concatenate([episode[name] for episode in found]) for name in ("video", "action")}


def one_more_frame(episode):
    return {"video": np.concatenate([episode["video"], episode["video"][:1] * 0]), "action": episode["action"]}


def files(video):
    return [inputs.image(frame) for frame in video]


def offline_rl(folder):
    ends = np.isin(np.arange(22), [5, 14, 21])
    layers = {f"metadata/policy/fc{n}/{part}": np.ones((256, 17)) for n in range(4) for part in ("weight", "bias")}
    hdf5(folder / "a.h5", {**flat(UNEQUAL), "terminals": ends & False, "timeouts": ends, **layers})


def step_records(folder):
    steps = [(e, t) for e in UNEQUAL for t in range(len(e["code"]))]
    features = [{"video": inputs.image(e["video"][t]), "action": e["action"][t], "is_first": t == 0} for e, t in steps]
    records(folder / "a.tfrecord", features)


def file_per_step(folder):
    for number, episode in enumerate(UNEQUAL):
        for step in range(len(episode["code"])):
            npz(folder / f"run{number}" / f"{step}.npz", **pick(episode, step))


def each(write):
    return lambda folder: [write(folder, number, episode) for number, episode in enumerate(UNEQUAL)]


CASES = {
    "a flag that stays set": (
        lambda f: npz(
            f / "a.npz", **flat(UNEQUAL), terminals=np.arange(22) < 3, timeouts=np.isin(np.arange(22), [5, 14, 21])
        ),
        "--episode-end timeouts",
        UNEQUAL,
    ),
    "weights": (offline_rl, "--episode-end terminals,timeouts --drop 'metadata/*'", UNEQUAL),
    "sound": (
        each(lambda f, n, e: npz(f / f"{n}.npz", **pick(e), audio=np.ones(9000))),
        "--per-episode audio",
        UNEQUAL,
    ),
    "T+1 arrays": (each(lambda f, n, e: npz(f / f"{n}.npz", **one_more_frame(e))), "--align trim", UNEQUAL),
    "T+1 groups": (
        lambda f: hdf5(
            f / "a.h5", {f"traj_{n}/{k}": v for n, e in enumerate(UNEQUAL) for k, v in one_more_frame(e).items()}
        ),
        "--align trim",
        UNEQUAL,
    ),
    "T+1 flat lists": (
        lambda f: records(f / "a", [{**e, "video": files(e["video"])} for e in map(one_more_frame, UNEQUAL)]),
        "--align trim",
        UNEQUAL,
    ),
    "T+1 feature lists": (
        lambda f: records(f / "a", [{}] * 3, [{**e, "video": files(e["video"])} for e in map(one_more_frame, UNEQUAL)]),
        "--align trim",
        UNEQUAL,
    ),
    "T+1 raw video": (
        lambda f: put(f / "a", framed(*(video_example(**one_more_frame(e)) for e in UNEQUAL))),
        "--align trim",
        UNEQUAL,
    ),
    "ends": (lambda f: npz(f / "a.npz", **flat(UNEQUAL), ends=[6, 15, 22]), "--episode-ends ends", UNEQUAL),
    "offsets": (lambda f: hdf5(f / "a.h5", {**flat(UNEQUAL), "at": [0, 6, 15, 22]}), "--episode-ends at", UNEQUAL),
    "starts": (lambda f: npz(f / "a.npz", **flat(UNEQUAL), offsets=[0, 6, 15]), "--episode-ends offsets", UNEQUAL),
    "clips": (
        lambda f: npz(f / "a.npz", **{name: np.stack([e[name] for e in EQUAL]) for name in ("video", "action")}),
        "--axes episode,step",
        EQUAL,
    ),
    "a file per step": (file_per_step, "--axes none", UNEQUAL),
    "a record per step": (step_records, "--episode-start is_first", UNEQUAL),
    "pickled episodes": (lambda f: pickled(f / "a.pkl", list(map(pick, EQUAL))), "--axes episode,step", EQUAL),
    "groups": (
        lambda f: hdf5(f / "a.h5", {f"{n}/{k}": e[k] for n, e in zip("abc", UNEQUAL, strict=True) for k in e}),
        "--group '*'",
        UNEQUAL,
    ),
    "objects": (
        each(lambda f, n, e: npz(f / f"{n}.npz", **pick(e), info=np.array([{1}] * len(e["code"])))),
        "--drop info",
        UNEQUAL,
    ),
    "a late field": (
        each(lambda f, n, e: npz(f / f"{n}.npz", **pick(e), **({"late": 1} if n else {}))),
        "--drop late",
        UNEQUAL,
    ),
    "splits": (
        each(lambda f, n, e: npz(f / ("a", "b_test", "c_train")[n] / "e.npz", **pick(e))),
        "--merge-splits",
        UNEQUAL,
    ),
    "damage": (
        lambda f: (each(lambda f, n, e: npz(f / f"{n}.npz", **pick(e)))(f), put(f / "3.npz", b"PK\3\4")),
        "--on-error skip",
        UNEQUAL,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_following_the_advice_gives_the_right_dataset(tmp_path, case):
    write, flags, expected = CASES[case]
    write(tmp_path / "in")
    promise = "3 episodes of 6 steps" if expected is EQUAL else "3 episodes of 6 to 9 steps"
    assert follow(tmp_path / "in", tmp_path / "out") == (flags, promise)
    source = pipeline.EpisodeSource(tmp_path / "out")
    assert_same([pick(source[i]) for i in range(len(source))], list(map(pick, expected)))
    batch = pipeline.Loader(source, 4, 2, num_threads=0).batch_at(0)
    assert (batch["video"].shape, batch["action"].shape) == ((2, 4, 8, 6, 3), (2, 4, 2))
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok is (case != "damage")


def test_frames_of_two_sizes_are_offered_to_keep_them(tmp_path):
    for number, size in enumerate([(8, 6), (4, 4)]):
        npz(tmp_path / "in" / f"{number}.npz", **pick(coded(0, 3, size)))
    assert follow(tmp_path / "in", tmp_path / "out")[0] == "--field 'video=uint8:?x?x3'"


def test_advice_that_fails_is_not_given(tmp_path):
    put(tmp_path / "in" / "a.npz", b"PK\3\4")
    err = episodes("convert", tmp_path / "in", "--out", tmp_path / "out").err
    assert "Pass" not in err
    assert "no episode is left" in err


def test_both_readings_are_shown(tmp_path):
    npz(tmp_path / "a.npz", video=np.zeros((3, 5, 4, 4, 3), np.uint8), action=np.zeros((3, 5)))
    with pytest.raises(pipeline.UsageError, match="3 episodes of 5 steps.*step,episode, which gives 5 episodes of 3"):
        converters.convert(tmp_path / "a.npz", tmp_path / "out")


def advice(tmp_path, changed, count=6):
    """The refusal of some episodes, of which those in `changed` have these other fields."""
    for number in range(count):
        fields = {**coded(number, 5), **changed.get(number, {})}
        npz(tmp_path / "in" / f"{number:03}.npz", **{name: own for name, own in fields.items() if own is not None})
    with pytest.raises(pipeline.DataError) as refusal:
        converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    return str(refusal.value)


@pytest.mark.parametrize("odd", [0, 3])
def test_the_actions_are_not_dropped_for_one_episode(tmp_path, odd):
    message = advice(tmp_path, {odd: {"action": None}})
    assert f"00{odd}.npz" in message and "--drop" not in message
    assert "Pass --on-error skip, which gives 5 episodes of 5 steps and skips 1" in message


def test_a_camera_is_not_the_first_to_go_for_one_episode(tmp_path):
    assert inputs.first_advice(advice(tmp_path, {2: {"video": None}}))[0] == ["--on-error", "skip"]


def test_most_episodes_are_not_skipped_while_a_flag_keeps_them(tmp_path):
    message = advice(tmp_path, {number: {"boxes": np.ones((5, 1 + number))} for number in range(6)})
    assert "Pass --field 'boxes=float64:?'" in message and "--on-error" not in message


def test_the_first_episode_does_not_set_the_schema_against_the_others(tmp_path):
    assert "pass --resize video=8x6" in advice(tmp_path, {0: {"video": coded(0, 5, (4, 4))["video"]}})
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1)
    assert (report.episodes, report.fields["video"].shape) == (5, (8, 6, 3))


def test_whole_numbers_in_the_first_episode_do_not_refuse_the_others(tmp_path):
    for number, reward in enumerate([[0, 0], [0, 0.5], [0.25, 1]]):
        npz(tmp_path / "in" / f"{number}.npz", reward=reward)
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1)
    assert pipeline.EpisodeSource(tmp_path / "out")[1]["reward"].tolist() == [0, 0.5]


@pytest.mark.parametrize(("odd", "other"), [("force[xy]", "forcex"), ("q*", "qpos"), ("a b'$x", "a")])
def test_a_name_in_advice_stays_that_name(tmp_path, odd, other):
    for number in range(4):
        npz(tmp_path / "in" / f"{number}.npz", **{other: np.ones(3)}, **({odd: np.ones(3)} if number % 2 else {}))
    follow(tmp_path / "in", tmp_path / "out")
    assert list(pipeline.EpisodeSource(tmp_path / "out").fields) == [other]
