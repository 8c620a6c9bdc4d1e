"""A cache's entry for values that have no checksum of their own. Each block is one value, and then its checksum."""

import os

import xxhash

from pipeline.base.types import Array
from pipeline.files import handles
from pipeline.files.copies import Copy

CHECK = 8


class CheckedBlocks:
    """Threads and processes may use it at once. Blocks are passed as uint8, with room for their checksums.

    A checksum also covers the entry's `identity` and the block's number, so a block in a wrong place fails it.
    """

    def __init__(self, copy: Copy, identity: str) -> None:
        self._copy, self._block, self.count = copy, copy.block, copy.capacity // copy.block
        self._seed = xxhash.xxh3_64_intdigest(ascii(identity).encode()) >> 1
        self._kept = handles.Handle(str(copy.path)) if handles.spare_descriptors() > 0 else None

    def _handle(self) -> handles.Handle:
        return self._kept or handles.Handle(str(self._copy.path))

    def has(self, first: int, count: int) -> bool:
        """Whether they were written, by any process. They may yet fail their checksums."""
        start, stop = first * self._block, (first + count) * self._block
        if stop <= self._copy.capacity and not self._copy.has(start, stop):
            handle = self._handle()
            self._copy.learn(handle.descriptor, start, stop)
        return self._copy.has(start, stop)

    def read(self, first: int, blocks: Array) -> bool:
        """Fills (count, block), and says whether all are there and sound."""
        if not self.has(first, len(blocks)):
            return False
        handle = self._handle()
        if os.preadv(handle.descriptor, [blocks.data], first * self._block) < blocks.size:
            return False
        return all(self._check(number, block) == block.data[-CHECK:] for number, block in enumerate(blocks, first))

    def write(self, number: int, block: Array) -> None:
        block.data[-CHECK:] = self._check(number, block)
        self._copy.write(number * self._block, block.data)

    def _check(self, number: int, block: Array) -> bytes:
        return xxhash.xxh3_64_digest(block.data[:-CHECK], self._seed + number)
