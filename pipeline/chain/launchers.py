"""Notices that this process is one of several ranks of which JAX or PyTorch knows nothing."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from pipeline.base.errors import UsageError

SWITCH = "EPISODE_PIPELINE_INDEPENDENT_RANKS"
# The number of ranks, and this one's. Those that can run inside another come first.
_VARIABLES = (
    ("WORLD_SIZE", "RANK"),  # torchrun, Accelerate, DeepSpeed, Ray Train, Kubeflow
    ("WORLD_SIZE", "LOCAL_RANK"),  # Lightning
    ("HOROVOD_SIZE", "HOROVOD_RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),  # MPICH, Intel MPI
    ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_RANK"),  # LSF's jsrun
    ("FLUX_JOB_SIZE", "FLUX_TASK_RANK"),
)
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers the batch script and the interactive shell from here on


class _Launch(NamedTuple):
    ranks: int
    sign: str
    shard_arguments: str


def check_jax_knows_the_ranks(has_sharding: bool) -> None:
    instead = " in place of `sharding`" * has_sharding
    check_ranks_are_known("JAX", lambda: jax.process_count() > 1, "jax.distributed.initialize()", instead)


def check_ranks_are_known(library: str, knows: Callable[[], bool], call: str, instead: str = "") -> None:
    """Or else each would take the whole batch for its own."""
    launch = next(_launches(), None)
    if not launch or launch.ranks < 2 or knows() or os.environ.get(SWITCH) == "1":
        return
    raise UsageError(
        f"This process is one of {launch.ranks} ranks ({launch.sign}), but {library} takes it to be alone, so every "
        f"rank would get the same rows. Call {call} first, or give a Loader {launch.shard_arguments}{instead}. "
        f"If the ranks are separate runs, set {SWITCH}=1."
    )


def _launches() -> Iterator[_Launch]:
    torch = sys.modules.get("torch.distributed")  # its own spawn sets no variable
    if torch and torch.is_available() and torch.is_initialized():
        arguments = "shard_index=torch.distributed.get_rank(), shard_count=torch.distributed.get_world_size()"
        yield _Launch(torch.get_world_size(), "torch.distributed says so", arguments)
    for size, rank in (*_VARIABLES, *_slurm_variables()):
        if _number(size) and rank in os.environ:
            # A local rank is the global one only on a single host.
            index = "RANK" if rank == "LOCAL_RANK" else f"int(os.environ[{rank!r}])"
            arguments = f"shard_index={index}, shard_count=int(os.environ[{size!r}])"
            yield _Launch(_number(size), f"{size}={_number(size)}", arguments)


def _slurm_variables() -> Iterator[tuple[str, str]]:
    """Only srun starts several tasks. A batch script or a shell sees SLURM_NTASKS too, and runs once."""
    is_step = "SLURM_STEP_ID" in os.environ and _number("SLURM_STEP_ID") < _SPECIAL_STEPS
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID"):
        yield "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"
        if is_step or _number("SLURM_PROCID"):
            yield "SLURM_NTASKS", "SLURM_PROCID"


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else 0
