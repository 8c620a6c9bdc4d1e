"""Where frames go that are to be changed one by one, so that no array has to hold them all."""

import abc

from pipeline.base.types import Array, Bytes

PIECE_BYTES = 512 << 10  # how much a sink is handed at a time: it should still be in the core's cache


class FrameSink(abc.ABC):
    """Stands in for a field's output array. Slots number that array's frames in order, and each is filled once."""

    @abc.abstractmethod
    def put(self, slot: int, frames: Array) -> None:
        """Takes the (n, height, width, channels) of the slots from `slot` on. It keeps no reference to them."""

    @abc.abstractmethod
    def put_file(self, slots: list[int], file: Bytes) -> None:
        """Takes an image file that one window shows in these slots, and decodes it as suits the sink."""

    @abc.abstractmethod
    def put_blank(self, slots: list[int]) -> None:
        """Says that these slots are padded with zeros."""

    def needs(self, slots: Array) -> bool:
        """Whether the frames for these slots are still worth decoding."""
        return True

    @property
    @abc.abstractmethod
    def blank(self) -> Array:
        """A frame of zeros, of the type that it takes."""
