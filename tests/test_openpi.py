"""The manual's recipe, on datasets that LeRobot wrote, against the same steps in NumPy and Pillow."""

import numpy as np
from PIL import Image

import converters
import pipeline
from tests import manual
from tests.helpers import write


def test_the_recipe_gives_openpis_batch_and_the_robot_the_same_values(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converters.convert(samples / "robot_formats/lerobot_v30_video/dataset", "data/franka", workers=1, progress=False)
    two_arms = [
        {
            f"observation.images.{name}": own["observation.images.wrist"] // n
            for n, name in enumerate(["top", "left", "right"], 1)
        }
        | {key: np.hstack([own["action"], 2 - own["action"]]) for key in ("observation.state", "action")}
        | {"task": own["task"]}
        for own in pipeline.EpisodeSource("data/franka")
    ]
    write("data/aloha", two_arms)
    recipe = {}
    exec((manual.DOCS / "trainers.md").read_text().split("```python\n")[1].split("```")[0], recipe)
    loader, batch = recipe["loader"], recipe["batch"]
    assert not loader.chain.runs_users_code and set(batch["_source"]) == {0, 1}
    plain = pipeline.Loader(
        loader.source, recipe["window"], 4, fields=recipe["offsets"], sampling="window", transforms=recipe["shared"][1:]
    ).batch_at(0)

    plan = loader.plan(0)
    for row, (number, episode, start) in enumerate(zip(plan.source, plan.episode, plan.start, strict=True)):
        name = loader.source.names[number]
        source, rename = recipe["sources"][name], recipe["rename"][name]
        steps = source[episode]
        chunk = steps["action"][np.minimum(start + np.arange(50), len(steps["action"]) - 1)]
        stats = source.stats(["action"])["action"]
        scaled = (chunk - stats.p01) / (stats.p99 - stats.p01) * 2 - 1
        np.testing.assert_allclose(batch["actions"][row], np.pad(scaled, [(0, 0), (0, 32 - chunk.shape[1])]), atol=1e-5)
        assert batch["prompt"][row] == steps["task"][start]
        assert [mask[row] for _, mask in sorted(batch["image_mask"].items())] == [True, True, name == "aloha"]
        assert (batch["image"]["right_wrist_0_rgb"][row] == -1).all() == (name == "franka")

        frame = Image.fromarray(steps[next(iter(rename))][start]).resize((224, 149), Image.Resampling.BILINEAR)
        expected = np.pad(frame, [(37, 38), (0, 0), (0, 0)]) / 127.5 - 1
        np.testing.assert_allclose(plain["image/base_0_rgb"][row], expected, atol=1.01 / 127.5)

        preprocessing = pipeline.Preprocessing([pipeline.Rename(rename), *recipe["own"][name], *recipe["shared"]])
        live = preprocessing({key: steps[key][start] for key in rename if key != "action"})
        assert len(live) == len(rename) - 1 and all(np.array_equal(live[key], plain[key][row]) for key in live)
        np.testing.assert_allclose(
            preprocessing.inverse({"actions": batch["actions"][row]})["action"], chunk, atol=1e-5
        )
