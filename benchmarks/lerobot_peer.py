"""LeRobot's or Lance's loader, as a script for a Python that has them. It takes a batch for each byte on its input."""

import json
import os
import sys
from pathlib import Path


def batches(peer, root, converted, workers, rows, side, fps, chunk):
    import torch
    from torchvision.transforms import v2

    settings = {
        "delta_timestamps": {"action": [step / fps for step in range(chunk)]},
        "image_transforms": v2.Resize((side, side), antialias=True),
        "return_uint8": True,
    }
    if peer == "LeRobot":
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        dataset, context = LeRobotDataset("local/robot", root=root, **settings), "fork"
    else:
        from lerobot_lancedb import LanceDBDataset, convert

        if not os.path.exists(converted):
            convert.convert(Path(converted), root=Path(root))
        dataset, context = LanceDBDataset(root=converted, **settings), "spawn"
    # One endless epoch, so that a small dataset costs it no restarts of its workers.
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**12)
    return torch.utils.data.DataLoader(
        dataset, rows, sampler=sampler, num_workers=workers, multiprocessing_context=context
    )


def main():
    answers = os.dup(1)
    os.dup2(2, 1)  # the libraries print
    job = json.loads(sys.argv[1])
    for batch in batches(**job):
        shapes = [tuple(value.shape) for name, value in batch.items() if "images" in name or name == "action"]
        assert shapes.count((job["rows"], 3, job["side"], job["side"])) == 3, shapes
        assert batch["action"].shape[1] == job["chunk"]
        if not os.read(0, 1):
            break
        os.write(answers, b".")


if __name__ == "__main__":
    main()
