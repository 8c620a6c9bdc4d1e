"""A part: episodes whose shards are written, with a manifest and an index of their own, in one file."""

import re
from dataclasses import dataclass

from pipeline.files.location import Location
from pipeline.store.format import index
from pipeline.store.format.manifest import Manifest, Section

_NAME = re.compile(r"part-(\d+)-of-(\d+)")

PartNumber = tuple[int, int]  # (i, n): part i of n, from 0


@dataclass(frozen=True)
class Part:
    """`file` is where it lies, for messages."""

    manifest: Manifest
    index: bytes
    file: Location

    @classmethod
    def read(cls, file: Location) -> "Part":
        text, _, data = file.read().partition(b"\0")
        return cls(Manifest.parse(text, file), data, file)

    def __str__(self) -> str:
        return self.file.name.replace("-", " ")

    def to_bytes(self) -> bytes:
        return self.manifest.text + b"\0" + self.index

    def section(self, section: Section) -> bytes:
        return index.checked(self.file, self.index[section.offset : section.offset + section.size], section)


def part_file(folder: Location, number: PartNumber) -> Location:
    return folder / f"part-{number[0]}-of-{number[1]}"


def parts_in(folder: Location) -> list[PartNumber]:
    return sorted((int(match[1]), int(match[2])) for match in map(_NAME.fullmatch, folder.children()) if match)
