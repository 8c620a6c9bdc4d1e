"""Chooses what executes read plans: the kernel, with the best instructions that the CPU has, or the reference."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

from pipeline.base import arguments
from pipeline.store.read import reference
from pipeline.store.read.extents import Extents
from pipeline.store.read.plan import Failure, Outputs, ReadPlan

SWITCH = "EPISODE_PIPELINE_EXECUTOR"
REFERENCE = "reference"


class Executor(NamedTuple):
    name: str
    execute: Callable[[ReadPlan, Extents, Outputs], tuple[int, list[Failure]]]
    survives_bus_errors: bool  # so that it may read from a mapped file


@functools.cache
def available() -> dict[str, Executor]:
    """By the names that the switch takes, fastest first."""
    fallback = {REFERENCE: Executor(REFERENCE, reference.execute, survives_bus_errors=False)}
    try:
        from pipeline.store.read import _kernel
    except ImportError:
        return fallback

    def native(variant: str) -> Executor:
        def execute(plan: ReadPlan, extents: Extents, out: Outputs) -> tuple[int, list[Failure]]:
            return _kernel.execute(variant, plan, extents.table, out)

        return Executor(f"native ({variant})", execute, survives_bus_errors=True)

    return {variant: native(variant) for variant in _kernel.variants()} | fallback


def chosen_variant() -> str:
    name = os.environ.get(SWITCH) or next(iter(available()))
    arguments.choice(f"executor in {SWITCH}", name, available())
    return name


def chosen() -> Executor:
    return available()[chosen_variant()]


@functools.cache
def warn_once_if_the_kernel_is_missing() -> None:
    if len(available()) == 1 and not os.environ.get(SWITCH):
        warnings.warn(
            "episode-pipeline was installed without its native kernel, so it reads far more slowly. Install a C "
            "compiler and Python's headers (on Debian: apt install gcc python3-dev), then install it again with "
            f"`pip install --force-reinstall --no-deps --no-cache-dir`. Set {SWITCH}={REFERENCE} to do without.",
            RuntimeWarning,
            stacklevel=1,
        )
