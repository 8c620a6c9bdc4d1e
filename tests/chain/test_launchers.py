"""Ranks of which JAX knows nothing are refused, and a process that is alone is not."""

import os
import re
import sys
import types

import jax
import pytest

import pipeline
from pipeline import Loader, UsageError

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
TORCHRUN = {"RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}


def launch(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variables", "rows"),
    [
        (TORCHRUN, range(4, 8)),
        (TORCHRUN | {"RANK": "0"}, range(4)),
        (ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}, range(4)),
        (ALLOCATION | {"SLURM_STEP_ID": "0"}, range(2)),
        (ALLOCATION | {"SLURM_PROCID": "3"}, range(6, 8)),
        (ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"} | TORCHRUN, range(4, 8)),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "1"}, range(2, 4)),
        ({"PMI_SIZE": "4", "PMI_RANK": "2"}, range(4, 6)),
    ],
)
def test_a_rank_is_refused_with_the_arguments_that_give_it_its_rows(long_enough, monkeypatch, variables, rows):
    launch(monkeypatch, variables)
    with pytest.raises(UsageError, match=r"jax\.distributed\.initialize") as refusal:
        Loader(long_enough, 2, 8)
    advised = re.search(r"shard_index=.*\]\)", str(refusal.value))[0]
    assert Loader(long_enough, 2, 8, **eval(f"dict({advised})", {"os": os})).rows == rows


@pytest.mark.parametrize(
    "variables",
    [
        ALLOCATION,
        ALLOCATION | {"SLURM_STEP_ID": "4294967290"},
        ALLOCATION | {"SLURM_STEP_ID": "3", "SLURM_STEP_NUM_TASKS": "1"},
        ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"},
        ALLOCATION | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "RANK": "0", "WORLD_SIZE": "1"},
        ALLOCATION | {"SLURM_NTASKS": "1", "SLURM_ARRAY_TASK_ID": "5", "SLURM_ARRAY_TASK_COUNT": "16"},
        {"WORLD_SIZE": "8"},
        {"WORLD_SIZE": "", "RANK": ""},
        TORCHRUN | {"EPISODE_PIPELINE_INDEPENDENT_RANKS": "1"},
    ],
)
def test_a_process_that_is_alone_gets_all_rows(long_enough, monkeypatch, variables):
    launch(monkeypatch, variables)
    assert Loader(long_enough, 2, 8).rows == range(8)


def test_every_way_to_a_batch_is_refused(long_enough, monkeypatch):
    launch(monkeypatch, {"LOCAL_RANK": "1", "WORLD_SIZE": "2"})
    for build in (
        lambda: Loader(long_enough, 2, 8, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0])),
        lambda: pipeline.ShardRows(8),
        lambda: pipeline.get_dataloader(long_enough.path, 1, 8, 8, 6, 3),
        lambda: pipeline.jasmine.get_dataloader(long_enough.path, 1, 8, 8, 6, 3),
    ):
        with pytest.raises(UsageError, match="one of 2 ranks"):
            build()


def test_ranks_that_only_torch_knows_are_refused(monkeypatch):
    torch = types.SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True, get_world_size=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch.distributed", torch)
    with pytest.raises(UsageError, match=r"one of 3 ranks.*torch\.distributed\.get_rank"):
        pipeline.ShardRows(6)


def test_ranks_that_jax_knows_take_its_numbers(monkeypatch):
    launch(monkeypatch, TORCHRUN)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert pipeline.ShardRows(8).rows == range(4, 8)
