"""Input files, and the sets of them that become a dataset."""

import re
from dataclasses import dataclass, field
from typing import Any

from pipeline.files.location import Location

SPLITS = ("train", "training", "val", "valid", "validation", "eval", "test", "testing")


@dataclass(frozen=True)
class InputFile:
    location: Location
    size: int
    stamp: str
    kind: str | None
    named: bool  # given by itself, not found in a directory

    def __str__(self) -> str:
        return self.location.path


@dataclass
class Members:
    """The files of one dataset, all of one kind, and what TFDS says about them."""

    files: list[InputFile]
    kind: str
    schema: dict[str, Any] | None = None
    schema_file: str = "--schema"
    record_counts: dict[str, int] = field(default_factory=dict)


def natural_key(path: str) -> tuple[list[list[str | int]], str]:
    parts = [re.split(r"([0-9]+)", part) for part in path.split("/")]
    return [[int(text) if i % 2 else text for i, text in enumerate(part)] for part in parts], path
