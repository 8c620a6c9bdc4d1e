"""Which steps a sample takes, and where it may start."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import UsageError
from pipeline.base.types import Array

OTHER_FIELDS = "*"
_ON_TIME = 1e-6  # of a step: a tick that rounding has put just before a step still shows it


@dataclass(frozen=True, init=False)
class Window:
    """Which steps of an episode a row takes.

        pipeline.Window(16, stride=2)
        pipeline.Window(1, offsets={"video": [-1, 0], "state": 0, "action": range(8)}, pad="edge", starts="all")

    Args:
        length: The number of steps.
        stride: How far apart they are. From a list, each sample draws one that fits, and the batch has it as `_stride`.
        offsets: By field, the steps that it takes instead, counted from the window's start. They may be negative. An
            int in place of a list gives that one step, without a time axis.
        pad: Fills steps outside the episode with the nearest step ("edge") or with zeros ("zero"), and adds masks. A
            dict says it by field, with "*" for all others.
        starts: Where it may start: wherever it and all offsets lie inside the episode ("fit"), at every step ("all"),
            or at step 0 alone ("first").
        fps: In place of a stride, takes the step that is on screen at each tick of this rate, by `source.fps`.
    """

    length: int
    stride: int | tuple[int, ...]
    offsets: Mapping[str, int | tuple[int, ...]]
    pad: str | Mapping[str, str] | None
    starts: str
    fps: float | None = None

    def __init__(
        self,
        length: int,
        stride: int | Iterable[int] = 1,
        offsets: Mapping[str, int | Iterable[int]] | None = None,
        pad: Literal["edge", "zero"] | Mapping[str, str] | None = None,
        starts: Literal["fit", "all", "first"] = "fit",
        *,
        fps: float | None = None,
    ) -> None:
        arguments.choice("starts", starts, ("fit", "all", "first"))
        if starts == "all" and pad is None:
            raise UsageError("starts='all' lets windows run past the episode's end. Add pad='edge' or pad='zero'.")
        if not isinstance(offsets or {}, Mapping):
            raise UsageError(f"offsets must map field names to steps, as in {{'action': range(8)}}, not {offsets!r}.")
        vars(self).update(
            length=arguments.integer("The window's length", length, 1),
            stride=_stride(stride),
            offsets={name: _offsets(name, steps) for name, steps in (offsets or {}).items()},
            pad=_pad(pad),
            starts=starts,
            fps=None if fps is None else arguments.positive("fps", fps),
        )
        if self.fps and self.stride != 1:
            raise UsageError("`fps` and `stride` both say how far apart the window's steps are. Give only one.")
        arguments.at_most("The window's length", self.length, limits.WINDOW_STEPS, "Use a shorter window.")
        arguments.at_most("The stride", self.strides[-1], limits.STEPS, "No episode is that long. Use a smaller one.")
        if (widest := max(self.span, (self.length - 1) * self.strides[-1] + 1)) > limits.STEPS:
            raise UsageError(
                f"The window spans {widest:,} steps, more than an episode can have. Use smaller strides or offsets."
            )

    @property
    def draws_stride(self) -> bool:
        return isinstance(self.stride, tuple)

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that a sample may have, smallest first."""
        return self.stride if isinstance(self.stride, tuple) else (self.stride,)

    @property
    def _all_offsets(self) -> list[int]:
        """With the start's own."""
        return [0, *(step for own in self.offsets.values() for step in ([own] if isinstance(own, int) else own))]

    @property
    def before(self) -> int:
        """How many steps before the start are needed."""
        return -min(self._all_offsets)

    @property
    def span(self) -> int:
        """The shortest episode that needs no padding, at the smallest stride."""
        return self.before + max((self.length - 1) * self.strides[0], *self._all_offsets) + 1

    def spans(self, rates: Array | None) -> int | Array:
        """As `span`. With `fps` it has an entry for each of the episodes' `rates`."""
        if self.fps is None or rates is None:
            return self.span
        last = self.steps_at(rates, np.array([self.length - 1]))[:, 0]
        return np.asarray(self.before + last.clip(max(self._all_offsets)) + 1)

    def steps(self, field: str | None = None) -> Array:
        """A field's steps, counted from the window's start, at the smallest stride."""
        if field is not None and field in self.offsets:
            return np.array(self.offsets[field], np.int64, ndmin=1)
        return np.arange(self.length) * self.strides[0]

    def pad_of(self, field: str) -> str | None:
        return self.pad.get(field, self.pad.get(OTHER_FIELDS)) if isinstance(self.pad, Mapping) else self.pad

    def steps_at(self, rates: Array, ticks: Array) -> Array:
        """With `fps`: the (episodes, ticks) steps on screen, counted from the start, in episodes of these rates."""
        exact = rates[:, None] * ticks / self.fps
        return np.asarray(np.minimum(exact + _ON_TIME, limits.STEPS).astype(np.int64))

    def valid_starts(self, lengths: Array, tile: bool = False, rates: Array | None = None) -> tuple[Array, Array]:
        """Each episode's first start and its number of starts."""
        first, span = np.zeros(len(lengths), np.int64), self.spans(rates)
        if self.starts == "first":
            count = (lengths >= (1 if self.pad else span)).astype(np.int64)
        elif self.starts == "all" or (tile and self.pad):
            count = lengths
        else:
            count = lengths - (span - 1)
            if self.before:
                first[count > 0] = self.before
            np.maximum(count, lengths > 0 if self.pad else 0, out=count)
        return first, self.tiles_among(count) if tile else count

    def tiles_among(self, count: Array) -> Array:
        """How many tiles start in the first `count` steps."""
        stride = self.strides[0]
        blocks, rest = np.divmod(count, self.length * stride)
        return np.asarray(blocks * stride + np.minimum(rest, stride))

    def tile_start(self, number: Array) -> Array:
        """Strided tiles interleave: `stride` of them together cover a block of `length * stride` steps."""
        stride = self.strides[0]
        block, phase = np.divmod(number, stride)
        return np.asarray(block * (self.length * stride) + phase)


def as_window(window: int | Window) -> Window:
    return window if isinstance(window, Window) else Window(window)


def _stride(given: Any) -> int | tuple[int, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        return arguments.integer("stride", given, 1)
    if strides := tuple(sorted(arguments.integer("A stride", stride, 1) for stride in _listed("stride", given))):
        return strides
    raise UsageError("stride must be a number or a list of at least one, as in [1, 2, 4], but is empty.")


def _pad(given: Any) -> Any:
    if not isinstance(given, Mapping):
        arguments.choice("pad", given, (None, "edge", "zero"))
        return given
    if not given:
        raise UsageError(
            "pad is an empty dict. Give it fields, as in {'reward': 'zero', '*': 'edge'}, or leave it out."
        )
    for name in arguments.names(given):
        arguments.choice(f"pad of {name!r}", given[name], ("edge", "zero"))
    return dict(given)


def _offsets(name: str, steps: Any) -> int | tuple[int, ...]:
    if not isinstance(steps, Iterable) or getattr(steps, "ndim", 1) == 0:
        return arguments.integer(f"The offset of {name!r}", steps)
    result = tuple(arguments.integer(f"An offset of {name!r}", step) for step in _listed(f"offsets[{name!r}]", steps))
    if not result:
        raise UsageError(f"offsets[{name!r}] must list at least one step, as in range(8), but is {steps!r}.")
    return result


def _listed(name: str, given: Iterable[Any]) -> list[Any]:
    """Only an iterator has to be read to find that it is too long, and it may be endless."""
    most = limits.WINDOW_ENTRIES
    entries = given[: most + 1] if isinstance(given, range | np.ndarray) else list(itertools.islice(given, most + 1))
    if len(entries) > most:
        raise UsageError(f"{name} has more entries than the limit of {most:,}. List fewer.")
    return list(entries)
