"""Which steps a sample takes, and where it may start."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import UsageError
from pipeline.base.types import Array


@dataclass(frozen=True, init=False)
class Window:
    """`length` steps, `stride` apart. A field in `offsets` takes those steps instead, counted from the start.

    `pad` fills steps outside the episode with the nearest step ("edge") or with zeros. `starts` is "fit" (where the
    window and all offsets lie inside the episode), "all" (every step) or "first" (step 0 alone).
    """

    length: int
    stride: int
    offsets: Mapping[str, tuple[int, ...]]
    pad: str | None
    starts: str

    def __init__(
        self,
        length: int,
        stride: int = 1,
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: Literal["edge", "zero"] | None = None,
        starts: Literal["fit", "all", "first"] = "fit",
    ) -> None:
        arguments.choice("pad", pad, (None, "edge", "zero"))
        arguments.choice("starts", starts, ("fit", "all", "first"))
        if starts == "all" and pad is None:
            raise UsageError("starts='all' lets windows run past the episode's end. Add pad='edge' or pad='zero'.")
        if not isinstance(offsets or {}, Mapping):
            raise UsageError(f"offsets must map field names to steps, as in {{'action': range(8)}}, not {offsets!r}.")
        vars(self).update(
            length=arguments.integer("The window's length", length, 1),
            stride=arguments.integer("stride", stride, 1),
            offsets={name: _offsets(name, steps) for name, steps in (offsets or {}).items()},
            pad=pad,
            starts=starts,
        )
        if self.span > limits.STEPS:
            raise UsageError(f"The window spans {self.span:,} steps, more than an episode can have.")

    @property
    def before(self) -> int:
        """How many steps before the start are needed."""
        return -min([0, *map(min, self.offsets.values())])

    @property
    def span(self) -> int:
        """The shortest episode that needs no padding."""
        return self.before + max([(self.length - 1) * self.stride, *map(max, self.offsets.values())]) + 1

    def steps(self, field: str | None = None) -> Array:
        """A field's steps, counted from the window's start."""
        if field is not None and field in self.offsets:
            return np.array(self.offsets[field], np.int64)
        return np.arange(self.length) * self.stride

    def valid_starts(self, lengths: Array, tile: bool = False) -> tuple[Array, Array]:
        """Each episode's first start and its number of starts."""
        first = np.zeros(len(lengths), np.int64)
        if self.starts == "first":
            count = (lengths >= (1 if self.pad else self.span)).astype(np.int64)
        elif self.starts == "all" or (tile and self.pad):
            count = lengths
        else:
            count = lengths - (self.span - 1)
            if self.before:
                first[count > 0] = self.before
            np.maximum(count, lengths > 0 if self.pad else 0, out=count)
        if tile:
            blocks, rest = np.divmod(count, self.length * self.stride)
            count = blocks * self.stride + np.minimum(rest, self.stride)
        return first, count

    def tile_start(self, number: Array) -> Array:
        """Strided tiles interleave: `stride` of them together cover a block of `length * stride` steps."""
        block, phase = np.divmod(number, self.stride)
        return np.asarray(block * (self.length * self.stride) + phase)


def as_window(window: int | Window) -> Window:
    return window if isinstance(window, Window) else Window(window)


def _offsets(name: str, steps: Iterable[int]) -> tuple[int, ...]:
    result = tuple(arguments.integer(f"An offset of {name!r}", s) for s in steps) if isinstance(steps, Iterable) else ()
    if not result:
        raise UsageError(f"offsets[{name!r}] must list at least one step, as in range(8), but is {steps!r}.")
    return result
