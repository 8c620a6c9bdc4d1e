"""Files behind URLs."""

from collections.abc import Sequence

from pipeline.files.remote import RangeFailure, Remote, read_ranges
from pipeline.files.storage.base import FetchError, Range, Storage, StoredFile
from pipeline.files.storage.extents import Extent


class ObjectStorage(Storage):
    largest_hole = 8 << 20  # a stride's skipped steps cost less than a request each

    def __init__(self, files: Sequence[StoredFile]) -> None:
        super().__init__(files)
        self._locations: dict[int, Remote] = {}

    def _location(self, file: int) -> Remote:
        if file not in self._locations:
            location = self.files[file].location
            assert isinstance(location, Remote)
            self._locations[file] = location
        return self._locations[file]

    async def fetch(self, ranges: Sequence[Range], turn: int, past_cache: bool = False) -> list[Extent]:
        try:
            answers = await read_ranges([(self._location(r.file), r.start, r.stop - r.start) for r in ranges], turn)
        except RangeFailure as failure:
            raise FetchError(ranges[failure.number].file) from failure.__cause__
        return [Extent.of(asked.file, asked.start, data) for asked, data in zip(ranges, answers, strict=True)]
