from collections.abc import Hashable

from pipeline.base.types import Array
from pipeline.store.read.plan import ReadPlan

def variants() -> list[str]: ...
def execute(
    variant: str, plan: ReadPlan, extents: Array, out: dict[Hashable, Array], /
) -> tuple[int, list[tuple[int, int, int]]]: ...
