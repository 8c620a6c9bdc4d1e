"""What executes read plans: one of the kernel's variants, or the reference."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from pipeline import kernel
from pipeline.files.storage.extents import Extents
from pipeline.store.read import reference
from pipeline.store.read.plan import Failure, Outputs, ReadPlan


class Executor(NamedTuple):
    name: str
    execute: Callable[[ReadPlan, Extents, Outputs], tuple[int, list[Failure]]]
    survives_bus_errors: bool  # so that it may read from a mapped file


@functools.cache
def of_variant(variant: str) -> Executor:
    if variant == kernel.REFERENCE:
        return Executor(variant, reference.execute, survives_bus_errors=False)
    from pipeline.kernel import _kernel

    def execute(plan: ReadPlan, extents: Extents, out: Outputs) -> tuple[int, list[Failure]]:
        return _kernel.execute(variant, plan, extents.table, out)

    return Executor(f"native ({variant})", execute, survives_bus_errors=True)


def chosen() -> Executor:
    return of_variant(kernel.chosen_variant())
