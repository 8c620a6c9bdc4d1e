"""Packets that stay in the file which they came from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pipeline.base.errors import DataError
from pipeline.base.types import Array, Bytes
from pipeline.files.location import Location

PLACE = np.dtype([("offset", "<i8"), ("size", "<u4"), ("checksum", "<u8")])
packet_checksum = xxhash.xxh3_64_intdigest
_LARGEST_HOLE = 1 << 20

Place = tuple[int, int, int]


class LinkedFile(NamedTuple):
    """`root` is the folder that users would move it with. `identity` differs for other packets."""

    root: Location
    name: str
    size: int
    identity: int

    @property
    def location(self) -> Location:
        return self.root / self.name


@dataclass(frozen=True, eq=False)
class LinkedPackets(Sequence[bytes]):
    """Unless they are `loaded`, they are read and checked when they are asked for. A slice reads nothing."""

    file: LinkedFile
    places: Array
    held: list[bytes] | None = None

    def loaded(self) -> "LinkedPackets":
        return LinkedPackets(self.file, self.places, list(self))

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LinkedPackets(self.file, self.places[index], self.held and self.held[index])
        return next(iter(self[index:][:1]))

    def __iter__(self) -> Iterator[bytes]:
        if self.held is not None:
            return iter(self.held)
        location, places = self.file.location, self.places.tolist()
        try:
            found = [(start, location.read(start, stop - start)) for start, stop in spans(places, _LARGEST_HOLE)]
            return map(bytes, checked(places, found))
        except (FileNotFoundError, NotADirectoryError, DataError) as error:
            raise DataError(f"{location}: {complaint(self.file, error)}") from error


Numbering = Callable[[LinkedFile], int]  # gives the key by which a shard refers to a file


def spans(places: Iterable[Place], largest_hole: int) -> list[tuple[int, int]]:
    """The (start, stop) of the ranges to read for these packets."""
    found: list[tuple[int, int]] = []
    for offset, size, _ in sorted(places):
        if found and offset - found[-1][1] <= largest_hole:
            found[-1] = found[-1][0], max(found[-1][1], offset + size)
        else:
            found.append((offset, offset + size))
    return found


def checked(places: Iterable[Place], found: Sequence[tuple[int, Bytes]]) -> list[memoryview]:
    """The packets, out of the start and the bytes of each of their `spans`."""
    packets, backwards = [], [(start, memoryview(data)) for start, data in reversed(found)]
    for offset, size, checksum in places:
        packet = next(data[offset - start :][:size] for start, data in backwards if start <= offset)
        if packet_checksum(packet) != checksum:
            raise DataError(f"the packet at byte {offset:,} {'differs' if len(packet) == size else 'is cut short'}")
        packets.append(packet)
    return packets


def check_files(files: Sequence[LinkedFile]) -> tuple[list[str], set[str]]:
    """What is wrong with their sizes, and the paths of those that are missing: `problems, _ = check_files(files)`."""
    found = {file: file.location.stat() for file in files}
    missing = {file.location.path for file, stat in found.items() if not stat}
    is_moved = len(missing) > 1 and not any(found.values())
    problems = []
    for file, stat in found.items():
        if not stat or stat.size != file.size:
            error = DataError(f"it has {stat.size:,} bytes in place of {file.size:,}") if stat else FileNotFoundError()
            problems.append(f"{file.location}: {complaint(file, error)}")
    return [f"{problems[0]} So are all the others."] if is_moved else problems, missing


def complaint(file: LinkedFile, error: Exception) -> str:
    """For a file that is absent, or in which `checked` has found other bytes."""
    if isinstance(error, DataError):
        return f"this linked video has changed: {error}. Restore the file, or convert again."
    return (
        f"this linked video is missing. Restore it or, if {file.root} is now elsewhere, pass that place as linked_root "
        "(--linked-root)."
    )
