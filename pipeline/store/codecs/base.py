"""What every codec provides. Code elsewhere asks a codec what it does, and never tests its name."""

import abc
import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipeline.base.dtypes import ValueType
from pipeline.base.errors import DataError, UsageError
from pipeline.base.types import Array, Bytes
from pipeline.store.codecs.sink import PIECE_BYTES, FrameSink


class Payloads(NamedTuple):
    """Records' payloads, end to end. Record `i` is `data[edges[i]:edges[i + 1]]`, and holds `steps[i]` steps."""

    data: memoryview
    edges: Array
    steps: Array

    def split(self) -> list[memoryview]:
        return [self.data[low:high] for low, high in itertools.pairwise(self.edges.tolist())]


class Wanted(NamedTuple):
    """Step `steps[i]`, counted through all the payloads, goes to `out[slots[i]]`. The slots rise."""

    steps: Array
    slots: Array

    def slots_by_step(self) -> dict[int, list[int]]:
        slots: dict[int, list[int]] = {}
        for step, slot in zip(self.steps.tolist(), self.slots.tolist(), strict=True):
            slots.setdefault(step, []).append(slot)
        return slots

    def pieces(self, most: int) -> Iterator["Wanted"]:
        """Cuts it into runs of consecutive slots, none longer than `most`."""
        gaps = (np.diff(self.slots) != 1).nonzero()[0] + 1
        for first, stop in itertools.pairwise([0, *gaps.tolist(), len(self.slots)]):
            for low in range(first, stop, most):
                high = min(low + most, stop)
                yield Wanted(self.steps[low:high], self.slots[low:high])


class PayloadError(DataError):
    """Record number `record` of some `Payloads` cannot be decoded."""

    def __init__(self, problem: str, record: int = 0) -> None:
        super().__init__(problem)
        self.record = record


class Codec(abc.ABC):
    name: str
    compresses = True
    holds_images = False  # a record is one image file
    holds_video = False  # a record is one packet, and a step needs several
    is_lossy = False

    @property
    def compresses_arrays(self) -> bool:
        """Whether it compresses values of any type, and can do so for several steps at once."""
        return self.compresses and not self.holds_images and not self.holds_video

    def writes(self, file_format: str) -> bool:
        """Whether `encode` gives image files of this format."""
        return self.holds_images and file_format == self.name

    def suits(self, kind: ValueType) -> bool:
        """Whether `check` would pass."""
        try:
            self.check(kind)
        except UsageError:
            return False
        return True

    def check(self, kind: ValueType) -> None:  # noqa: B027
        """Refuses a type that the codec cannot hold."""

    @abc.abstractmethod
    def decode(self, kind: ValueType, payloads: Payloads, wanted: Wanted, out: Array) -> None:
        """Fills the wanted slots of `out`, an array like `kind.blank((n,))`, or raises `PayloadError`."""

    def decode_frames(self, kind: ValueType, payloads: Payloads, wanted: Wanted, sink: FrameSink) -> None:
        """As `decode`, for a sink."""
        at_once = max(PIECE_BYTES // kind.nbytes, int(payloads.steps.max())) if kind.nbytes else 1
        frames, firsts = kind.empty((at_once,)), payloads.steps.cumsum() - payloads.steps
        for steps, slots in wanted.pieces(at_once):
            low, high = firsts.searchsorted([steps.min(), steps.max()], side="right").tolist()
            part = Payloads(payloads.data, payloads.edges[low - 1 : high + 1], payloads.steps[low - 1 : high])
            try:
                self.decode(kind, part, Wanted(steps - firsts[low - 1], slots - slots[0]), frames)
            except PayloadError as error:
                raise PayloadError(str(error), error.record + low - 1) from error
            sink.put(int(slots[0]), frames[: len(slots)] if kind.is_fixed else frames[0][None])


class SingleValueCodec(Codec):
    """A record decodes by itself. Unless a subclass says otherwise, it holds one step."""

    @abc.abstractmethod
    def encode(self, kind: ValueType, steps: Array, quality: int) -> Bytes:
        """The payload of one record, from an array of its steps. Only a lossy codec has a use for `quality`."""

    @abc.abstractmethod
    def decode_value(self, kind: ValueType, payload: Bytes, out: Array, slot: int) -> None: ...

    def decode(self, kind: ValueType, payloads: Payloads, wanted: Wanted, out: Array) -> None:
        records, decoded_at = payloads.split(), dict[int, int]()
        for record, slot in zip(wanted.steps.tolist(), wanted.slots.tolist(), strict=True):
            if record in decoded_at:
                value = out[decoded_at[record]]
                out[slot] = value if kind.is_fixed else copy.deepcopy(value)  # so that editing one leaves the rest
                continue
            try:
                self.decode_value(kind, records[record], out, slot)
            except DataError as error:
                raise PayloadError(str(error), record) from error
            decoded_at[record] = slot
