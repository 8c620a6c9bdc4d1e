"""The manual's n-step recipe, on the same runs as each format stores them, against a loop over the runs."""

import re
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import converters
import pipeline
from tests import manual
from tests.helpers import example, framed, put
from tests.robots import put_json

SECTION = (manual.DOCS / "trainers.md").read_text().partition("## Offline RL")[2]
GAMMA, JUNK = 0.9, 1e6
# The number of actions, and how the run ends. An observation is 100 * run + step, and a reward a half more.
RUNS = [(5, "terminal"), (1, "terminal"), (4, "cut"), (1, "cut"), (3, "both"), (2, "terminal"), (6, "unfinished")]


def runs():
    for number, (count, end) in enumerate(RUNS):
        seen, last = 100 * number + np.arange(count + 1, dtype=np.float32), np.arange(count) == count - 1
        terminal, cut = last & (end in ("terminal", "both")), last & (end in ("cut", "both"))
        yield SimpleNamespace(seen=seen, reward=seen[:-1] + 0.5, terminal=terminal, cut=cut)


def write_rlds(folder):
    dtypes = {"observation": "float32", "reward": "float32", "is_terminal": "bool", "is_last": "bool"}
    step = {name: {"tensor": {"dtype": dtype, "encoding": "none", "shape": {}}} for name, dtype in dtypes.items()}
    steps = {"sequence": {"length": "-1", "feature": {"featuresDict": {"features": step}}}}
    put_json(folder / "features.json", {"featuresDict": {"features": {"steps": steps}}})
    records = [
        {
            "steps/observation": run.seen,
            "steps/reward": np.append(run.reward, JUNK),
            "steps/is_terminal": np.append(0, run.terminal),
            "steps/is_last": (run.seen == run.seen[-1]) * 1,
        }
        for run in runs()
    ]
    put(folder / "runs-train.tfrecord-00000-of-00001", framed(*map(example, records)))
    return {"merge_splits": True}


def write_minari(folder):
    put_json(folder / "data/metadata.json", {"data_format": "hdf5", "total_episodes": len(RUNS)})
    with h5py.File(folder / "data/main_data.hdf5", "w") as file:
        for number, run in enumerate(runs()):
            group = file.create_group(f"episode_{number}")
            group.update(observations=run.seen, actions=run.reward, rewards=run.reward)
            group.update(terminations=run.terminal, truncations=run.cut)
    return {}


def write_d4rl(folder):
    folder.mkdir()
    rows = [(run.seen[:-1], run.reward, run.terminal, run.cut) for run in runs()]
    with h5py.File(folder / "runs.hdf5", "w") as file:
        for name, values in zip(("observations", "rewards", "terminals", "timeouts"), np.hstack(rows), strict=True):
            file[name] = values[:, None]  # as floats in a column, which some of its files have
    return {"episode_end": "terminals,timeouts"}


def write_tf_agents(folder):
    records = []
    for run in runs():
        kinds = [0, *[1] * (len(run.reward) - 1), 2]
        rows = zip(run.seen, [*run.reward, JUNK], [*1.0 - run.terminal, 0.0], kinds, [*kinds[1:], 0], strict=True)
        names = ("observation", "reward", "discount", "step_type", "next_step_type")
        records += [example(dict(zip(names, row, strict=True))) for row in rows]
    put(folder / "runs.tfrecord", framed(*records))
    return {"episode_start": "step_type=0"}


FORMATS = {
    "RLDS": (write_rlds, "observation", "reward"),
    "Minari": (write_minari, "observations", "rewards"),
    "D4RL": (write_d4rl, "observations", "rewards"),
    "TF-Agents": (write_tf_agents, "observation", "reward"),
}


def transitions(source, format, n):
    """An epoch's observations, returns, discounts and next observations, by the page's code and its table."""
    _, observation, reward = FORMATS[format]
    observation = min(name for name in source.fields if name.startswith(observation))
    names = {"source": source}
    exec(re.search(r"```python\n(.*?)\nwalks = ", SECTION, re.DOTALL)[1], names)
    last_is_terminal, terminal = re.search(rf"^\| {format} \| `(.*)` \| `(.*)` \|$", SECTION, re.MULTILINE).groups()
    fields = [reward, *re.findall(r'"(\w+)"', terminal)]
    given = (source, [observation], fields, n)
    size = names["transition_loader"](*given, 1, eval(last_is_terminal, names)).epoch_size
    batch = names["batch"] = names["transition_loader"](*given, size, eval(last_is_terminal, names)).batch_at(0)
    returns, discount = names["n_step"](batch[reward], eval(terminal, names), batch["_mask"], GAMMA)
    return batch[observation][:, 0], returns, discount, batch[observation][:, 1]


def expected(n, has_final_observation):
    for run in runs():
        known = len(run.reward) - (not has_final_observation and not run.terminal[-1])
        for start in range(known):
            stop = min(start + n, known)
            total = sum(GAMMA ** (step - start) * run.reward[step] for step in range(start, stop))
            future = (0, 0) if run.terminal[stop - 1] else (GAMMA ** (stop - start), run.seen[stop])
            yield run.seen[start], total, *future


@pytest.mark.parametrize("format", FORMATS)
def test_the_recipe_gives_every_known_transition_once(format, tmp_path):
    converters.convert(tmp_path / "in", tmp_path / "out", workers=1, **FORMATS[format][0](tmp_path / "in"))
    source = pipeline.EpisodeSource(tmp_path / "out")
    for n in (1, 3, 8):
        first, returns, discount, following = map(np.ravel, transitions(source, format, n))
        found = sorted(zip(first, returns, discount, following * (discount > 0), strict=True))
        np.testing.assert_allclose(found, list(expected(n, format != "D4RL")), rtol=1e-6)
    if "is_last" in source.fields:
        assert pipeline.Loader(source.select_starts("~is_last"), 1, 1, sampling="window").epoch_size == len(found)


@pytest.mark.parametrize(
    ("format", "path", "options"),
    [
        ("Minari", "robot_formats/minari_hdf5", {}),
        (
            "TF-Agents",
            "ibc_kitchen",
            {"episode_start": "step_type=0", "fields": dict.fromkeys(("step_type", "next_step_type"), "int32")},
        ),
    ],
)
def test_on_real_files_each_reward_comes_once(samples, tmp_path, format, path, options):
    converters.convert(samples / path, tmp_path / "out", workers=1, **options)
    source = pipeline.EpisodeSource(tmp_path / "out")
    _, returns, discount, _ = transitions(source, format, 1)
    episodes = [source[episode] for episode in range(len(source))]
    rewards = np.concatenate([np.ravel(episode[FORMATS[format][2]][:-1]) for episode in episodes])
    assert np.array_equal(np.sort(returns), np.sort(rewards))
    ends = [own["terminations"][-2] if format == "Minari" else own["discount"][-2] == 0 for own in episodes]
    assert (discount == 0).sum() == np.sum(ends)
