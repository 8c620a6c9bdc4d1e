"""The files in which an open dataset's linked video lies."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.base.lazy import cached_property
from pipeline.files import disks
from pipeline.files.cache import Cache
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.files.storage.base import Range, Storage, StoredFile
from pipeline.files.storage.cached import CachedStorage
from pipeline.files.storage.disk import DiskStorage
from pipeline.files.storage.objects import ObjectStorage
from pipeline.files.storage.packed import PackedStorage
from pipeline.store.codecs.video.linked import LinkedFile


class LinkedRoot:
    """The files of one folder, by the keys that directories call them. Threads may share it."""

    def __init__(self, location: Location, files: dict[int, tuple[str, int]], cache: Cache | None) -> None:
        self.location, self._files, self._cache = location, files, cache
        self.numbers = {key: number for number, key in enumerate(files)}

    def __iter__(self) -> Iterator[LinkedFile]:
        return map(self.file, self._files)

    def file(self, key: int) -> LinkedFile:
        return LinkedFile(self.location, *self._files[key], key)

    @cached_property
    def _origin(self) -> Storage:
        """It maps nothing, since no kernel guards these reads against a file that shrinks."""
        first = f"linked {next(iter(self._files))}"
        files = [StoredFile(self.location, *file, str(key), first) for key, file in self._files.items()]
        origin = DiskStorage(files, may_map=False) if isinstance(self.location, Local) else ObjectStorage(files)
        return PackedStorage(origin) if self._cache else origin

    @cached_property
    def storage(self) -> Storage:
        return CachedStorage(self._origin, self._cache, may_map=False) if self._cache else self._origin

    def range_of(self, key: int, start: int, stop: int) -> Range:
        """As the `storage` takes it."""
        wanted = Range(self.numbers[key], start, stop)
        return self._origin.packed(wanted) if isinstance(self._origin, PackedStorage) else wanted

    @property
    def is_local(self) -> bool:
        """Whether its files can be read where they lie."""
        return isinstance(self.location, Local) and not self._cache

    @cached_property
    def is_on_a_disk(self) -> bool:
        """If not, its bytes are worth fetching ahead. The first file stands for all, and may be a symbolic link."""
        return self.is_local and disks.is_a_disk(os.path.dirname(os.path.realpath(next(iter(self)).location.path)))

    def release(self) -> None:
        if "storage" in vars(self):
            self.storage.release()


class RootedFile(NamedTuple):
    root: LinkedRoot
    key: int

    @property
    def file(self) -> LinkedFile:
        return self.root.file(self.key)
