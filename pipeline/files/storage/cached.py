"""A local cache in front of slow storage."""

from collections.abc import Sequence

from pipeline.files import background
from pipeline.files.cache import Cache
from pipeline.files.copies import BLOCK
from pipeline.files.storage.admission import Admission
from pipeline.files.storage.base import Needs, Range, Storage
from pipeline.files.storage.disk import DiskStorage
from pipeline.files.storage.extents import Extent

# The next epoch takes other ranges, so a miss fetches all that lies around this one, or a piece of it if that is long.
_LARGEST_WHOLE, _PIECE = 32 << 20, 8 << 20


class CachedStorage(Storage):
    """What the cache holds is read in its files, like a local dataset. All else comes through memory."""

    is_cached = True

    def __init__(self, origin: Storage, cache: Cache, may_map: bool) -> None:
        super().__init__(origin.files)
        self.largest_hole, self._origin = origin.largest_hole, origin
        self._admission = Admission(cache, origin.files)
        self._copies = DiskStorage(self._admission.as_files(), may_map)

    def release(self) -> None:
        self._copies.release()
        self._admission.release()
        self._origin.release()

    def in_place(self, needs: Needs, is_ahead: bool) -> DiskStorage | None:
        copies = self._admission.copies
        is_held = self._admission.complete.issuperset(needs.files.tolist()) or all(
            (copy := copies.get(file)) and copy.has(start, stop) for file, start, stop, _ in needs.bounds()
        )
        return self._copies if is_held else None

    async def fetch(self, ranges: Sequence[Range], turn: int, past_cache: bool = False) -> list[Extent]:
        await self._admission.ask_for({wanted.file for wanted in ranges})
        return await background.together([self._fetch_one(wanted, turn, past_cache) for wanted in ranges])

    async def _fetch_one(self, wanted: Range, turn: int, past_cache: bool) -> Extent:
        file, start, stop, _ = wanted
        copy = self._admission.copies.get(file)
        if copy is None or stop > copy.capacity:
            return await self._from_origin(wanted, turn)
        low, high = _widened(wanted)
        # Ranges of one stretch come close together in a small dataset. The later ones wait, and find it cached.
        async with self._admission.filling(file, low):
            data = None if past_cache else await self._admission.read(file, start, stop)
            if data is None and not self._admission.takes_writes:
                return await self._from_origin(wanted, turn)
            if data is None:
                whole = Range(file, low, min(high, copy.capacity, self.files[file].size))
                data = await self._fill(whole, slice(start - low, stop - low), turn)
        return Extent.of(file, start, data)

    async def _from_origin(self, wanted: Range, turn: int) -> Extent:
        return (await self._origin.fetch([wanted], turn))[0]

    async def _fill(self, whole: Range, part: slice, turn: int) -> bytes:
        """Copies a range into the cache, and gives a part of it."""
        async with self._admission.room_in_memory(turn, whole.stop - whole.start):
            fetched = (await self._from_origin(whole, turn)).memory
            assert fetched is not None
            if len(fetched) == whole.stop - whole.start:
                await self._admission.write(whole.file, whole.start, fetched.data)
            return fetched[part].tobytes()


def _widened(wanted: Range) -> tuple[int, int]:
    """Whole blocks that hold the range, and as much around it as is worth fetching."""
    _, start, stop, around = wanted
    low, high = around or (start, stop)
    if high - low > _LARGEST_WHOLE:
        low, high = max(low, start - start % _PIECE), min(high, stop + -stop % _PIECE)
    low, high = min(low, start), max(high, stop)
    return low - low % BLOCK, high + -high % BLOCK
