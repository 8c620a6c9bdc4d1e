"""Tells a file's kind by asking the readers, and knows the side files that none of them wants."""

import os
import re
from typing import Literal

from converters.discovery import foreign
from converters.model.inputs import FileKind
from converters.readers.registry import KINDS
from pipeline.base.errors import DataError
from pipeline.base.jsonfile import LFS_ADVICE, LFS_POINTER
from pipeline.files.location import Location

_START_BYTES = 4096
_SIDE_SUFFIXES = (
    ".spec .json .jsonl .txt .md .rst .yaml .yml .toml .ini .cfg .csv .tsv .log .html .pdf .py .pyc .sh .ipynb .md5 "
    ".sha1 .sha256 .sha512 .crc .checksum .checksums .idx .index .lock .pbtxt .srt .vtt .db"
)
_SIDE_NAMES = re.compile(r"(?i)(readme|licen[cs]e|notice|citation|checksums|(md5|sha\d+)sums?|_success)|.*_\$folder\$")


def kind_of(file: Location, size: int) -> FileKind | Literal["side"] | None:
    """None stands for a file that is empty, or of no known kind."""
    suffix = os.path.splitext(file.name)[1].lower()
    if file.name.startswith(".") or suffix == ".spec":  # a .spec is a valid TFRecord, but holds no episode
        return "side"
    for kind in KINDS:
        if suffix in kind.suffixes:
            return kind
    return _by_content(file, suffix) if size else None


def _by_content(file: Location, suffix: str) -> FileKind | Literal["side"] | None:
    start = file.read(0, _START_BYTES)
    if start.startswith(LFS_POINTER):
        raise DataError(f"{file} {LFS_ADVICE}")
    if kind := _by_magic(start, weak=False):
        return "side" if suffix in kind.lookalikes else kind
    if suffix in _SIDE_SUFFIXES.split() or _SIDE_NAMES.fullmatch(file.name):
        return "side"
    is_foreign = foreign.name_of(start)  # as in tfrecords.tar, whose name would mislead
    return _by_magic(start, weak=True) or (None if is_foreign else _by_name(file.name.lower()))


def _by_magic(start: bytes, weak: bool) -> FileKind | None:
    return next((kind for kind in KINDS if kind.weak_magic == weak and kind.has_magic(start)), None)


def _by_name(name: str) -> FileKind | None:
    return next((kind for kind in KINDS if kind.name_hint and re.search(kind.name_hint, name)), None)
