"""Many files as a few large ones. A cache goes through all its entries whenever it makes one, so they must be few."""

import bisect
from collections.abc import Sequence

import xxhash

from pipeline.files.copies import BLOCK
from pipeline.files.storage.base import FetchError, Range, Storage
from pipeline.files.storage.extents import Extent

_PACK_BYTES = 256 << 20


class PackedStorage(Storage):
    """A pack is consecutive files of the `origin`, each filled up to whole blocks. A range lies within one of them."""

    def __init__(self, origin: Storage) -> None:
        self._origin, self.largest_hole = origin, origin.largest_hole
        self._places: list[tuple[int, int]] = []  # of each file: its pack, and its offset there
        packs: list[list[int]] = []
        sizes: list[int] = []
        for number, file in enumerate(origin.files):
            if not packs or sizes[-1] + file.size > _PACK_BYTES:
                packs.append([])
                sizes.append(0)
            self._places.append((len(packs) - 1, sizes[-1]))
            packs[-1].append(number)
            sizes[-1] += file.size + -file.size % BLOCK
        checksums = (
            xxhash.xxh3_64_hexdigest(" ".join(origin.files[n].checksum for n in own).encode()) for own in packs
        )
        described = zip(packs, sizes, checksums, strict=True)
        super().__init__([origin.files[own[0]]._replace(size=size, checksum=digest) for own, size, digest in described])

    def packed(self, wanted: Range) -> Range:
        """Where a range of the origin lies. All of its file is `around` it."""
        pack, at = self._places[wanted.file]
        return Range(pack, at + wanted.start, at + wanted.stop, (at, at + self._origin.files[wanted.file].size))

    async def fetch(self, ranges: Sequence[Range], turn: int, past_cache: bool = False) -> list[Extent]:
        originals = []
        for pack, start, stop, _ in ranges:
            file = bisect.bisect(self._places, (pack, start)) - 1
            at = self._places[file][1]
            originals.append(Range(file, start - at, min(stop - at, self._origin.files[file].size)))
        try:
            extents = await self._origin.fetch(originals, turn, past_cache)
        except FetchError as error:
            raise FetchError(self._places[error.file][0]) from error.__cause__
        found = []
        for wanted, original, extent in zip(ranges, originals, extents, strict=True):
            assert extent.memory is not None
            data = extent.memory.tobytes()
            filled = data.ljust(wanted.stop - wanted.start, b"\0") if extent.stop == original.stop else data
            found.append(Extent.of(wanted.file, wanted.start, filled))
        return found

    def release(self) -> None:
        self._origin.release()
