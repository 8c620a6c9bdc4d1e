"""The input pipeline of a robot policy, from an RLDS directory: two frames of history, a chunk of eight actions.

python examples/robot_policy.py RLDS_DIRECTORY OUT [IMAGE_FIELD]
"""

import sys
from pathlib import Path

import converters
import pipeline


def make_loader(rlds, out, image="observation/image_0"):
    out = Path(out)
    if not (out / "stats.json").exists():  # once, before training
        converters.convert(rlds, out)
        pipeline.EpisodeSource(out / "train").stats(["action"]).save(out / "stats.json")

    # The last dimension is the gripper, which is already 0 or 1.
    actions = pipeline.Normalize(
        "action", pipeline.Statistics.load(out / "stats.json"), "percentile", clip=True, skip=[-1]
    )
    loader = pipeline.Loader(
        pipeline.EpisodeSource(out / "train"),
        # Every step is a start. The masks mark history before the first step and actions after the last.
        window=pipeline.Window(1, offsets={image: [-1, 0], "action": range(8)}, pad="edge", starts="all"),
        global_batch_size=32,
        sampling="window",
        fields=[image, "action", "language_instruction"],
        transforms=[
            pipeline.Resize(image, 72),
            pipeline.RandomCrop(image, 64),
            pipeline.ColorJitter(image, brightness=0.1, contrast=0.1),
            actions,
        ],
    )
    return loader, actions


if __name__ == "__main__":
    loader, actions = make_loader(*sys.argv[1:])
    batch = next(iter(loader))
    for name, value in batch.items():
        print(f"{name:32} {value.dtype} {value.shape}")
    print("The first action, back in the robot's units:", actions.inverse(batch["action"])[0, 0])
