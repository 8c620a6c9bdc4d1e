"""Chooses the loops over uint8 frames: the kernel's or the reference's, as for reading."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from pipeline import kernel
from pipeline.base.types import Array
from pipeline.ops.frames import reference
from pipeline.ops.frames.reference import Recolouring


class Loops(NamedTuple):
    """`copy` takes arrays of four axes with any strides. The others take contiguous ones."""

    copy: Callable[[Array, Array], None]
    blend: Callable[[Array, int, Array, Array], None]
    recolour: Callable[[Recolouring, Array, Array, Array], None]
    scale: Callable[[Array, Array, Array], None] | None  # by a `scaling_table`; the reference is Normalize itself


@functools.cache
def of_variant(variant: str) -> Loops:
    if variant == kernel.REFERENCE:
        return Loops(reference.copy, reference.blend, reference.recolour, None)
    from pipeline.kernel import _kernel

    return Loops(
        functools.partial(_kernel.copy, variant),
        functools.partial(_kernel.blend, variant),
        functools.partial(_kernel.recolour, variant),
        functools.partial(_kernel.scale, variant),
    )


def chosen() -> Loops:
    return of_variant(kernel.chosen_variant())
