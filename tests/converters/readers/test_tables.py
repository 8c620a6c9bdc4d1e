"""What NumPy files, pickles and HDF5 files share: axes, borders between episodes, and arrays of other lengths."""

import h5py
import numpy as np
import pytest

import converters
import pipeline
from tests.converters import inputs
from tests.converters.inputs import hdf5, npz, pickled
from tests.helpers import assert_same, coded, everything, put
from tests.store.test_store import png

EPISODES = [coded(i, 6) for i in range(3)]
UNEQUAL = [coded(i, length) for i, length in enumerate([5, 7, 6])]
LENGTHS = [6, 9, 7]
RUNS = [
    {"obs": np.arange(3.0 * n).reshape(n, 3) + 100 * i, "action": np.full((n, 2), i + 1.0)}
    for i, n in enumerate(LENGTHS)
]
FLAT = {name: np.concatenate([own[name] for own in RUNS]) for name in RUNS[0]}
NUMBER, STEP = np.repeat(range(3), LENGTHS), np.concatenate([np.arange(n) for n in LENGTHS])
WRITERS = {
    "npz": lambda folder, arrays: npz(folder / "a.npz", **arrays),
    "hdf5": lambda folder, arrays: hdf5(folder / "a.h5", arrays),
    "pickle": lambda folder, arrays: pickled(folder / "a.pkl", arrays),
}


def run(tmp_path, **options):
    reports = converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options)
    assert converters.verify(tmp_path / "out", tmp_path / "in", transform=options.get("transform")).ok
    return reports


def converted(tmp_path, **options):
    return everything(run(tmp_path, **options)[0].path)


def advised(tmp_path, **options):
    """The flags of the refusal's first fix, and the episodes that it gives."""
    with pytest.raises((pipeline.UsageError, pipeline.DataError)) as refusal:
        run(tmp_path, **options)
    fix = refusal.value.fixes[0]
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1, overwrite=True, **options, **fix.options)
    return fix.flags, everything(tmp_path / "out")


def following(tmp_path, flags):
    given, found = advised(tmp_path)
    assert given == flags
    return found


def ids(tmp_path, **options):
    return pipeline.EpisodeSource(run(tmp_path, **options)[0].path).ids.tolist()


def objects(items):
    return np.fromiter(items, object)


def runs_in(found):
    return [{name: episode[name] for name in RUNS[0]} for episode in found]


@pytest.mark.parametrize("block", [0, 1 << 20])
@pytest.mark.parametrize("axes", ["episode,step", "step,episode"])
@pytest.mark.parametrize("write", [lambda f, a: npz(f / "a.npz", **a), lambda f, a: hdf5(f / "a.h5", a)])
def test_axes(tmp_path, monkeypatch, write, axes, block):
    monkeypatch.setattr("converters.readers.tables.axes._BLOCK_BYTES", block)
    monkeypatch.setattr("converters.readers.tables.axes._SMALLEST_BLOCK", block)
    stacked = {name: np.stack([e[name] for e in EPISODES], axes.split(",").index("episode")) for name in EPISODES[0]}
    write(tmp_path / "in", {**stacked, "label": np.arange(3)})
    assert_same(converted(tmp_path, axes=axes), [{**e, "label": i} for i, e in enumerate(EPISODES)])


def test_a_file_per_step_can_be_cut(tmp_path):
    for step in (0, 1, 2, 3, 10):
        npz(tmp_path / "in" / f"{step}.npz", x=np.float32([step, 1]), say="go", last=step == 1)
    options = {"axes": "none", "episode_end": "last"}
    flags, found = advised(tmp_path, **options)
    assert (flags, [e["x"][:, 0].tolist() for e in found]) == ("--gaps cut", [[0, 1], [2, 3], [10]])
    assert [e["x"][:, 0].tolist() for e in converted(tmp_path, gaps="join", **options)] == [[0, 1], [2, 3, 10]]


@pytest.mark.parametrize(
    ("names", "lengths"),
    [
        ("0 5 10 15", [4]),
        ("100 133 167 199 234", [5]),
        ("0 5 10 25 30", [3, 2]),
        ("e0_0 e0_1 e1_0 e1_1", [2, 2]),
        ("1_cam0 2_cam0 7_cam0", [2, 1]),
    ],
)
def test_gaps_among_the_numbers_of_step_files(tmp_path, names, lengths):
    for name in names.split():
        npz(tmp_path / "in" / f"{name}.npz", x=np.ones(2))
    assert [len(e["x"]) for e in converted(tmp_path, axes="none", gaps="cut")] == lengths


@pytest.mark.parametrize("piece", [1, 1 << 20])
def test_padding(tmp_path, monkeypatch, piece):
    monkeypatch.setattr("converters.readers.tables.table.PIECE_BYTES", piece)
    npz(tmp_path / "in" / "a.npz", obs=[1, 2, 3], action=[7, 8], say=["a", "b"])
    assert_same(
        converted(tmp_path, align="pad"),
        [{"obs": np.int64([1, 2, 3]), "action": np.int64([7, 8, 0]), "say": ["a", "b", ""]}],
    )


def test_episode_ends_share_out_what_is_listed_per_episode(tmp_path):
    npz(tmp_path / "in" / "a.npz", action=np.arange(5), ends=[2, 5], task=["a", "b"])
    expected = [{"action": np.arange(2), "task": "a"}, {"action": np.arange(2, 5), "task": "b"}]
    assert_same(converted(tmp_path, episode_ends="ends"), expected)
    npz(tmp_path / "in" / "a.npz", action=np.arange(5), ends=[2, 4])
    with pytest.raises(pipeline.DataError, match="rise to 5"):
        converted(tmp_path, episode_ends="ends")


def test_episode_per_file_is_obeyed(tmp_path):
    npz(tmp_path / "in" / "a.npz", is_first=[1, 0, 1, 0], episode=[0, 0, 1, 1])
    assert run(tmp_path, episode_per_file=True)[0].episodes == 1


def test_a_field_that_a_transform_moves_gets_its_true_shape(tmp_path):
    def trim(episode):
        episode.steps["obs"] = episode.metadata.pop("obs")[:-1]
        return episode

    npz(tmp_path / "in" / "a.npz", obs=np.ones((5, 3)), action=np.ones((4, 2)))
    assert run(tmp_path, per_episode="obs", transform=trim)[0].fields["obs"].shape == (3,)


def test_arrays_are_cut_where_episodes_begin_or_refused(tmp_path):
    (folder := tmp_path / "in").mkdir()
    np.savez(folder / "a.npz", x=np.arange(6), is_first=[1, 0, 0, 1, 0, 1])
    assert [e["x"].tolist() for e in converted(tmp_path, drop="is_first")] == [[0, 1, 2], [3, 4], [5]]
    np.savez(folder / "a.npz", x=np.arange(6), terminals=[0, 1, 0, 0, 0, 0], timeouts=[0, 0, 0, 1, 0, 1])
    with pytest.raises(pipeline.UsageError, match="--episode-end terminals,timeouts"):
        converted(tmp_path)
    assert [len(e["x"]) for e in converted(tmp_path, episode_end="terminals,timeouts")] == [2, 2, 2]


def write_hdf5(path, *names):
    with h5py.File(path, "w") as file:
        file.update({name: np.arange(3) for name in names})


def write_frames(folder, *names):
    for name in names:
        put(folder / name, png(UNEQUAL[0]["video"][0]))


def write_npy(folder, *names):
    for name in names:
        np.save(put(folder / name, b""), np.ones(3))


AMBIGUOUS = {
    "several kinds": lambda f: (write_frames(f, "0.png", "1.png", "2.png"), write_npy(f, "actions.npy")),
    "repeat from folder to folder": lambda f: write_npy(f, "0/a.npy", "0/b.npy", "1/a.npy", "1/b.npy"),
    "looks like the episode": lambda f: (
        write_hdf5(f / "0.h5", "demo_0/x"),
        write_hdf5(f / "1.h5", "demo_0/x", "demo_1b/x"),
    ),
    "look alike": lambda f: write_hdf5(f / "0.h5", "run_0/x", "run_1/x", "meta/y"),
    "folders action, obs hold": lambda f: write_npy(f, "obs/0.npy", "obs/1.npy", "action/0.npy", "action/1.npy"),
    "each hold episodes": lambda f: write_hdf5(f / "0.h5", "data/pick/demo_0/x", "data/place/demo_1/x"),
    "--merge-splits": lambda f: pickled(f / "a.pkl", {"train": RUNS, "val": RUNS[:2]}),
    "interleaved(?s:.*)--reader": lambda f: npz(f / "a.npz", x=np.ones(8), episode_id=np.arange(8) % 2),
    "list of lists(?s:.*)--reader": lambda f: pickled(f / "a.pkl", [(np.ones(3), 1, 0.5)] * 4),
    "--episode-end done": lambda f: np.savez(f / "a.npz", done=[0, 1, 0]),
    "--per-episode goal": lambda f: np.savez(
        f / "a.npz", video=UNEQUAL[0]["video"], goal=np.ones(3), origin=np.ones(3)
    ),
    "--drop late": lambda f: (np.savez(f / "a.npz", x=[1]), np.savez(f / "b.npz", x=[1], late=[1])),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_could_be_misread_is_refused(tmp_path, message):
    (folder := tmp_path / "in").mkdir()
    AMBIGUOUS[message](folder)
    with pytest.raises((pipeline.UsageError, pipeline.DataError), match=message):
        converted(tmp_path)


def test_grey_arrays_can_be_given_a_channel_axis(tmp_path):
    (folder := tmp_path / "in").mkdir()
    np.savez(folder / "a.npz", grey=np.full((2, 8, 8), 9, np.uint8))
    assert_same(
        converted(tmp_path, fields={"grey": "uint8:8x8x1"}, resize="4x4"),
        [{"grey": np.full((2, 4, 4, 1), 9, np.uint8)}],
    )


MARKS = {
    "--episode-id episode": {"episode": NUMBER},
    "--episode-id meta/Episode_ID": {"meta/Episode_ID": NUMBER[:, None] * 1.0},
    "--episode-id traj_name": {"traj_name": np.array([b"a", b"c", b"b"])[NUMBER]},
    "--episode-counter frame_index": {"frame_index": STEP},
    "--episode-counter t": {"t": STEP / 10},
    "--episode-start reset": {"reset": STEP == 0},
    "--episode-start step_type=0": {"step_type": np.minimum(STEP, 1)},
    "--episode-end next.done": {"next.done": np.roll(STEP == 0, -1)},
    "--episode-end episode_ends": {"episode_ends": np.roll(STEP == 0, -1) * 1.0},
    "--episode-lengths traj_lengths": {"traj_lengths": np.float32(LENGTHS)},
    "--episode-lengths n": {"n": np.array(LENGTHS)},
    "--episode-ends starts": {"starts": np.array([0, 6, 15])},
}


@pytest.mark.parametrize("flags", MARKS)
def test_what_marks_episodes_is_asked_about_and_each_gets_its_own_value(tmp_path, flags):
    write = list(WRITERS.values())[list(MARKS).index(flags) % 3]
    write(tmp_path / "in", {**FLAT, **MARKS[flags], "returns": np.array([5.0, 7, 9]), "seeds": np.eye(3)})
    given, found = advised(tmp_path)
    assert (given, [(e["returns"], e["seeds"].argmax()) for e in found]) == (flags, [(5, 0), (7, 1), (9, 2)])
    assert_same(runs_in(found), RUNS)


def test_ends_may_count_the_actions_where_there_is_one_more_observation(tmp_path):
    npz(
        tmp_path / "in" / "a.npz",
        obs=np.concatenate([FLAT["obs"], [[0, 0, 0]]]),
        action=FLAT["action"],
        ends=[0, 6, 15, 22],
    )
    assert_same(following(tmp_path, "--episode-ends ends --align trim"), RUNS)


def test_files_with_one_reward_each_may_be_steps(tmp_path):
    for step in range(3):
        npz(tmp_path / "in" / f"{step}.npz", obs=np.ones(7), action=np.ones(7), reward=step)
    assert following(tmp_path, "--axes none")[0]["reward"].tolist() == [0, 1, 2]


def test_a_mark_counts_though_it_is_dropped(tmp_path):
    npz(tmp_path / "in" / "a.npz", **FLAT, episode=NUMBER)
    assert_same(advised(tmp_path, drop="episode")[1], RUNS)


def test_columns_that_only_have_the_names_of_marks_convert(tmp_path):
    noise = np.random.default_rng(0).random(22)
    npz(tmp_path / "in" / "a.npz", **FLAT, episode=np.ones(22), t=np.arange(22), start=noise, last=noise, traj=STEP)
    assert run(tmp_path)[0].episodes == 1


def test_a_vector_that_has_a_number_per_episode_by_chance_is_asked_about(tmp_path):
    npz(tmp_path / "in" / "a.npz", **FLAT, is_first=STEP == 0, goal=[0.5, 1.5, 2.5])
    assert [e["goal"].tolist() for e in advised(tmp_path)[1]] == [[0.5, 1.5, 2.5]] * 3
    assert [e["goal"] for e in converted(tmp_path, fields={"goal": "float64"})] == [0.5, 1.5, 2.5]


def test_a_vector_that_has_a_number_per_step_by_chance_is_asked_about(tmp_path):
    npz(tmp_path / "in" / "a.npz", action=np.ones((3, 2)), origin=np.ones(3))
    assert advised(tmp_path)[0] == "--per-episode origin"
    assert run(tmp_path, axes="step")[0].fields["origin"].per_step
    npz(tmp_path / "in" / "b.npz", action=np.ones((4, 2)), origin=np.ones(4))
    assert run(tmp_path)[0].fields["origin"].per_step


@pytest.mark.parametrize("lengths", [[6, 9, 6], [6, 9, 8], [-1, 16, 7], [6.5, 8.5, 7]])
def test_lengths_must_add_up(tmp_path, lengths):
    npz(tmp_path / "in" / "a.npz", **FLAT, n=lengths)
    with pytest.raises(pipeline.DataError, match="add up to 22|whole numbers"):
        run(tmp_path, episode_lengths="n")


@pytest.mark.parametrize("axis", [0, 1])
def test_padded_episodes_end_at_their_lengths(tmp_path, axis):
    padded = {n: np.stack([np.pad(own[n], [(0, 9 - len(own[n])), (0, 0)]) for own in RUNS], axis) for n in FLAT}
    npz(tmp_path / "in" / "a.npz", **padded, lengths=LENGTHS)
    assert_same(advised(tmp_path, axes=["episode,step", "step,episode"][axis])[1], RUNS)


def test_a_vector_beside_an_axis_of_episodes_can_be_kept(tmp_path):
    npz(tmp_path / "in" / "a.npz", action=np.ones((2, 9, 4)), goal=np.eye(2, 3), init_qpos=np.eye(2, 5))
    flags, found = advised(tmp_path, axes="episode,step")
    assert (flags, found[1]["goal"].tolist(), found[1]["init_qpos"].argmax()) == ("--per-episode goal", [0, 1, 0], 1)


def files_of(tmp_path, shapes, dtype, lengths):
    for number, length in enumerate(lengths):
        arrays = {name: np.ones([length, *shape], dtype if len(shape) > 1 else "f4") for name, shape in shapes.items()}
        npz(tmp_path / "in" / f"{number}.npz", **arrays)


@pytest.mark.parametrize(
    ("shapes", "dtype", "lengths", "axes", "expected"),
    [
        ({"obs": (20, 11), "actions": (20, 3), "rewards": (20,)}, "f4", [3], "episode,step", [20] * 3),
        ({"obs": (21, 11), "actions": (20, 3)}, "f4", [2], "episode,step --align trim", [20] * 2),
        ({"obs": (9,), "reward": (9,)}, "f4", [2, 3], "episode,step", [9] * 5),
        ({"obs": (4, 11), "actions": (4, 3)}, "f4", [30], "step,episode", [30] * 4),
        ({"x": (10, 8, 8)}, "u1", [2], "episode,step", [10] * 2),
        ({"rgb": (32, 3), "depth": (32,)}, "u1", [24] * 3, "none", [3]),
        ({"rgb": (24, 32)}, "u1", [3] * 2, "none", [2]),
        ({"rgb": (32, 3)}, "f4", [24] * 3, "none", [3]),
    ],
)
def test_a_first_axis_that_may_not_be_time_is_asked_about(tmp_path, shapes, dtype, lengths, axes, expected):
    files_of(tmp_path, shapes, dtype, lengths)
    assert advised(tmp_path)[0] == f"--axes {axes}"
    assert pipeline.EpisodeSource(tmp_path / "out").lengths.tolist() == expected


@pytest.mark.parametrize(
    ("shapes", "dtype", "lengths"),
    [
        ({"pose": (4, 4), "quat": (4,), "action": (4,)}, "f4", [9]),
        ({"keypoints": (8, 3), "action": (7,)}, "f4", [9]),
        ({"positions": (22, 3), "rotations": (22, 4)}, "f4", [9, 12]),
        ({"cameras": (2, 8, 8, 3), "action": (7,)}, "u1", [9]),
        ({"latent": (4, 8, 8)}, "f4", [9, 9]),
        ({"tokens": (16, 16)}, "i4", [9, 9]),
        ({"left/pos": (3,), "right/pos": (3,)}, "f4", [9]),
        ({"cam0": (8, 8, 3), "cam1": (8, 8, 3)}, "u1", [9]),
    ],
)
def test_a_first_axis_that_can_only_be_time_is_taken_for_it(tmp_path, shapes, dtype, lengths):
    files_of(tmp_path, shapes, dtype, lengths)
    assert pipeline.EpisodeSource(run(tmp_path)[0].path).lengths.tolist() == lengths


def test_time_may_be_the_last_axis(tmp_path):
    npz(tmp_path / "in" / "a.npz", **{name: values.T for name, values in FLAT.items()})
    assert_same(following(tmp_path, "--axes reversed"), [FLAT])


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("npz", "demo_{0}/{1}"),
        ("npz", "ep{0}_{1}"),
        ("npz", "{1}_{0}"),
        ("pickle", "data/episode{0}/{1}"),
        ("hdf5", "{1}/traj_{0}"),
        ("hdf5", "{0}/{1}"),
    ],
)
def test_numbered_names_are_episodes(tmp_path, kind, name):
    numbered = zip((1, 2, 10), RUNS, strict=True)
    WRITERS[kind](tmp_path / "in", {name.format(n, field): own[field] for n, own in numbered for field in own})
    assert_same(converted(tmp_path), RUNS)


def test_one_episode_with_a_short_field_costs_only_itself(tmp_path):
    for number, own in enumerate([{**RUNS[1], "action": np.ones((4, 2))}, *RUNS]):
        npz(tmp_path / "in" / f"{number}.npz", **own)
    assert_same(following(tmp_path, "--on-error skip"), RUNS)


def test_an_array_of_another_length_is_no_part_of_the_id(tmp_path):
    npz(tmp_path / "in" / "a.npz", **RUNS[0])
    expected = ids(tmp_path)
    npz(tmp_path / "in" / "a.npz", **RUNS[0], audio=np.ones(99), init_qpos=np.ones(30))
    for options in ({"drop": "audio"}, {"per_episode": ["audio", "init_qpos"]}, {"keep": "action"}):
        assert ids(tmp_path, **options) == expected


def test_bytes_that_are_only_partly_text(tmp_path):
    blobs = [[b"ab", b"cd"], [b"\xff\xfe", b"ef"], [b"gh", b"ij"]]
    for number, own in enumerate(blobs):
        npz(tmp_path / "in" / f"{number}.npz", action=np.ones((2, 3)), blob=own)
    flags, found = advised(tmp_path)
    assert (flags, [list(e["blob"]) for e in found]) == ("--field blob=bytes", blobs)
    (tmp_path / "in" / "1.npz").unlink()
    assert ids(tmp_path, fields={"blob": "bytes"}) == ids(tmp_path)


CAMERAS = {
    "strings": np.array,
    "arrays": lambda files: np.array([np.frombuffer(own, np.uint8) for own in files], h5py.vlen_dtype(np.uint8)),
    "rows": lambda files: np.stack([np.frombuffer(own.ljust(900, b"\0"), np.uint8) for own in files]),
}


@pytest.mark.parametrize("kind", CAMERAS)
@pytest.mark.parametrize("step", [0, 2])
def test_a_camera_that_gave_nothing_at_a_step_spoils_its_episode(tmp_path, kind, step):
    frames = EPISODES[0]["video"][:3]
    files = [inputs.image(frame) for frame in [frames[0] * 0, *frames[1:]]]
    hdf5(tmp_path / "in" / "0.h5", {"top": CAMERAS[kind]([b"" if t == step else own for t, own in enumerate(files)])})
    hdf5(tmp_path / "in" / "1.h5", {"top": CAMERAS[kind](files)})
    with pytest.raises(pipeline.DataError, match=f"'top' holds image files, but none at step {step}") as refusal:
        run(tmp_path)
    assert refusal.value.fixes[0].flags == "--on-error skip"
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", workers=1)
    assert_same([e["top"][1:] for e in everything(tmp_path / "out")], [frames[1:]])


@pytest.mark.parametrize(
    ("column", "flags"),
    [
        ({"dones_float": np.roll(STEP == 0, -1) * 1.0}, "--episode-end dones_float"),
        ({"not_done": np.roll(STEP > 0, -1)[:, None] * 1.0}, "--episode-end not_done=0"),
        ({"video_id": NUMBER}, "--episode-id video_id"),
    ],
)
def test_the_columns_of_replay_buffers_mark_episodes(tmp_path, column, flags):
    npz(tmp_path / "in" / "a.npz", **FLAT, **column)
    assert_same(runs_in(following(tmp_path, flags)), RUNS)


@pytest.mark.parametrize("lengths", [[40], [40, 45, 41]])
def test_actions_whose_last_axis_is_time_are_asked_about(tmp_path, lengths):
    runs = [{"action": np.arange(7.0 * n).reshape(n, 7), "qpos": np.ones((n, 7))} for n in lengths]
    for number, own in enumerate(runs):
        npz(tmp_path / "in" / f"{number}.npz", **{name: values.T for name, values in own.items()})
    assert_same(following(tmp_path, "--axes reversed"), runs)


def test_a_file_that_is_padded_beyond_its_length_is_asked_about(tmp_path):
    for number, own in enumerate(RUNS):
        padded = {name: np.pad(values, [(0, 12 - len(values)), (0, 0)]) for name, values in own.items()}
        npz(tmp_path / "in" / f"{number}.npz", **padded, history_len=2, length=LENGTHS[number])
    assert_same(runs_in(following(tmp_path, "--episode-lengths length")), RUNS)


def test_a_last_step_without_an_action_is_aligned(tmp_path):
    steps = [{"obs": obs, "action": {"arm": action}} for obs, action in zip(*RUNS[1].values(), strict=True)]
    pickled(tmp_path / "in" / "a.pkl", [*steps, {"obs": np.zeros(3), "action": None}])
    assert_same(following(tmp_path, "--align trim"), [{"obs": RUNS[1]["obs"], "action/arm": RUNS[1]["action"]}])


def test_a_tuple_of_fields_is_not_read_as_steps(tmp_path):
    pickled(tmp_path / "in" / "a.pkl", tuple(RUNS[0].values()))
    with pytest.raises(pipeline.UsageError, match="(?s)unlike arrays.*--reader"):
        run(tmp_path)


def test_advice_that_gives_single_steps_gives_way(tmp_path):
    steps = [{"state": np.full((1, 5), t), "action": np.full(2, t), "done": t % 4 == 3} for t in range(8)]
    pickled(tmp_path / "in" / "a.pkl", steps)
    assert [len(own["action"]) for own in following(tmp_path, "--axes step --episode-end done")] == [4, 4]


@pytest.mark.parametrize("shard_size", [1, 1 << 20])
@pytest.mark.parametrize("odd", [0, 9])
@pytest.mark.parametrize("extra", [np.zeros(6), 1.0])
def test_an_episode_with_a_field_of_its_own_costs_only_itself(tmp_path, extra, odd, shard_size):
    for number in range(11):
        npz(tmp_path / "in" / f"{number}.npz", **coded(number, 6), **{"debug": extra} if number == odd else {})
    converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip", shard_size=shard_size, workers=1)
    assert_same(everything(tmp_path / "out"), [coded(number, 6) for number in range(11) if number != odd])
