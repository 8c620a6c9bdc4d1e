"""Input files, and the sets of them that become a dataset."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.base.errors import UsageError
from pipeline.files.location import Location

SPLITS = ("train", "training", "val", "valid", "validation", "eval", "test", "testing")


@dataclass(frozen=True)
class FileKind:
    """How to recognise a file format. Each reader lists the kinds that it reads."""

    name: str
    has_magic: Callable[[bytes], object]  # given the file's first bytes
    name_hint: str | None = None  # a pattern for when no magic fits, so that the right reader says what is wrong
    suffixes: tuple[str, ...] = ()  # claimed without being opened
    lookalikes: tuple[str, ...] = ()  # the suffixes of side files that have the same magic
    weak_magic: bool = False  # so short that a side file's name counts for more
    holds_records: bool = False
    is_directory: bool = False
    is_frame: Callable[[str], bool] | None = None  # if a file is one step: whether a name is that of a step


@dataclass(frozen=True)
class InputFile:
    location: Location
    size: int
    stamp: str
    kind: FileKind | None
    named: bool  # given by itself, not found in a directory
    part: str = ""  # the split that it stands for, if the location holds several

    def __str__(self) -> str:
        return f"{self.location.path} ({self.part})" if self.part else self.location.path

    @property
    def may_be_frame(self) -> bool:
        return bool(self.kind and self.kind.is_frame)

    @property
    def is_frame(self) -> bool:
        return bool(self.kind and self.kind.is_frame and self.kind.is_frame(self.location.name))


@dataclass
class Catalogue:
    """What a directory's own description says of the files in it."""

    schema: dict[str, Any]
    schema_file: str
    listed_in: str  # the name of the file that lists the splits
    split_of: dict[str, str] = field(default_factory=dict)
    record_counts: dict[str, int] = field(default_factory=dict)

    @property
    def own_files(self) -> tuple[str, str]:
        """The paths of the description itself."""
        return self.schema_file, f"{self.schema_file.rpartition('/')[0]}/{self.listed_in}"

    def split(self, file: InputFile) -> str:
        if str(file) not in self.split_of:
            raise UsageError(f"{file} is in no split of {self.listed_in}. Move it away, or pass the shards by a glob.")
        return self.split_of[str(file)]


@dataclass
class Members:
    """The files of one dataset, all of one kind, and what a catalogue or --schema says about them."""

    files: list[InputFile]
    kind: FileKind
    schema: dict[str, Any] | None = None
    schema_file: str = "--schema"
    record_counts: dict[str, int] = field(default_factory=dict)
    subset: str = ""  # the split to take, if the files themselves sort their episodes into splits
    doubts: list[str] = field(default_factory=list)  # what the set of files lacks or repeats


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [[int(text) if i % 2 else text for i, text in enumerate(part)] for part in parts], path


def has_gaps(numbers: Sequence[Any]) -> bool:
    """Whether some are missing from files' numbers that count, or mostly rise evenly. Times that jitter do neither."""
    rises = [after - before for before, after in itertools.pairwise(numbers)]
    return len(set(rises)) > 1 and (min(rises) == 1 or 2 * rises.count(min(rises)) > len(rises))
