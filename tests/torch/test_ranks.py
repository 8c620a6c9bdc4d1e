"""Real Gloo ranks on loopback."""

import contextlib
import importlib.util
import json
import signal
import textwrap

import numpy as np
import pytest

import pipeline
from tests.helpers import digest, finish, take
from tests.warm import WarmPython

pytestmark = [pytest.mark.stress, pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is absent")]

SETUP = """
import json, os, socket, sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import pipeline
from tests.helpers import digest, take, write

rank, count, meeting, dataset, checkpoints = int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:6]
os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
source = pipeline.EpisodeSource(dataset)

def join():
    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=count)
"""


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Starts so many processes. They meet through a file, since PyTorch's own server listens on every interface."""
    with WarmPython("pipeline.torch", "examples.torch_ddp", "torch._dynamo") as warm, contextlib.ExitStack() as stack:

        def start(count, code, *arguments):
            code, meeting = SETUP + textwrap.dedent(code), tmp_path_factory.mktemp("ranks") / "meeting"
            code += "dist.destroy_process_group()"
            return [stack.enter_context(warm.start(code, rank, count, meeting, *arguments)) for rank in range(count)]

        yield start


def test_ranks_share_the_batch_and_resume_on_another_number_without_waking_jax(ranks, source, tmp_path):
    code = """
        early = pipeline.torch.Loader(source, 1, 6)
        join()
        transforms = [pipeline.RandomFlip("video"), pipeline.Normalize("video"), lambda sample: sample]
        loader = pipeline.torch.Loader(source, 1, 6, seed=5, transforms=transforms)
        if count == 3:
            dcp.load({"data": loader}, checkpoint_id=checkpoints)
        print(json.dumps([digest({name: value.numpy() for name, value in batch.items()}) for batch in take(loader, 3)]))
        if count == 2:
            dcp.save({"data": loader}, checkpoint_id=checkpoints)

        loader.batch_at(0), loader.explain(0), loader.stats("action", samples=6), loader.dataset[0]
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        for use in (lambda: next(iter(early)), lambda: early.batch_at(0)):
            try:
                use()
                sys.exit("A loader from before the group gave every rank the whole batch.")
            except pipeline.UsageError as error:
                assert f"is rank {rank} of {count}, but the loader was built as rank 0 of 1" in str(error)

        if count == 2:  # rank 0 opens a dataset before an append, and rank 1 after it
            for turn in range(2):
                if rank == turn:
                    grown = write(f"{checkpoints}/grown", [{"x": [turn]}], append=bool(turn))
                    try:
                        pipeline.torch.Loader(grown, 1, 2)
                        assert rank == 0
                    except pipeline.UsageError as error:
                        assert rank == 1 and "has 2 episodes and another 1" in str(error)
                dist.barrier()
    """
    transforms = [pipeline.RandomFlip("video"), pipeline.Normalize("video")]
    whole = take(pipeline.Loader(source, 1, 6, seed=5, transforms=transforms), 6)
    for count, batches in ((2, whole[:3]), (3, whole[3:])):
        for rank, process in enumerate(ranks(count, code, source.path, tmp_path)):
            own = [{name: np.split(value, count)[rank] for name, value in batch.items()} for batch in batches]
            assert json.loads(finish(process).out) == list(map(digest, own))


def test_the_example_saves_when_one_rank_is_preempted_and_goes_on_with_the_same_losses(ranks, source, tmp_path):
    code = """
        import warnings
        from examples.torch_ddp import train
        warnings.simplefilter("ignore", pipeline.DataWarning)
        join()
        train(dataset, checkpoints, int(sys.argv[6]), "cpu")
    """

    def losses(text):
        return [float(line.split()[-1]) for line in text.splitlines()]

    first, second = ranks(2, code, source.path, tmp_path / "broken", 10**6)
    printed = first.stdout.readline()
    second.send_signal(signal.SIGTERM)
    before = losses(printed + finish(first).out)
    finish(second)
    after, unbroken = (
        losses(finish(*ranks(1, code, source.path, tmp_path / name, len(before) + 5)).out)
        for name in ("broken", "unbroken")
    )
    assert len(after) == 5 and before + after == pytest.approx(unbroken, rel=1e-3, abs=1e-5)
