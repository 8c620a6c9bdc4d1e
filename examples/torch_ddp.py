"""Trains with DistributedDataParallel, saves when it is preempted, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py DATASET CHECKPOINTS [STEPS]

It needs the `torch` extra, and a dataset whose `action` is a vector.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import pipeline


def train(dataset, checkpoints, steps, device):
    source = pipeline.EpisodeSource(dataset)
    normalize = pipeline.Normalize("action", source.stats("action"))
    loader = pipeline.torch.Loader(source, 2, 32, device=device, fields="action", transforms=[normalize])

    (size,) = source.fields["action"].shape
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(size, size).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "data": loader}

    # A checkpoint is whole once it has its .metadata.
    done = max((int(file.parent.name) for file in Path(checkpoints).glob("*/.metadata")), default=0)
    if done:
        dcp.load(saved := state(), checkpoint_id=f"{checkpoints}/{done}")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        loss = torch.nn.functional.mse_loss(model(batch["action"][:, 0]), batch["action"][:, 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # The signal may reach only some ranks, and all must stop at the same step.
        totals = torch.tensor([loss.item() / dist.get_world_size(), preempted.is_set()], device=device)
        dist.all_reduce(totals)
        mean_loss, stopping = totals.tolist()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean_loss:.6f}", flush=True)
        if stopping or step == steps or step % 1000 == 0:
            dcp.save(state(), checkpoint_id=f"{checkpoints}/{step}")
        if stopping:
            break


if __name__ == "__main__":
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 100, device)
    dist.destroy_process_group()
