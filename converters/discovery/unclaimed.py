"""Files that no format claims: what they are, and whether they may hold recorded data."""

import os
import re
import shlex
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from converters.model.inputs import SPLITS, Folder, Input, is_paperwork
from converters.model.refusals import Question, unknown_layout
from converters.readers import timeline, unpickle
from pipeline.base.jsonfile import LFS_POINTER

SIDE, UNKNOWN, POINTER = "a side file", "raw binary or some other format", "a Git LFS pointer"
PICKLE = "a pickle"
TAR, PACKED_TAR = "a tar archive that was not named as an input", "a compressed tar archive"
_UNPACKERS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"\x04\x22\x4d\x18": "lz4",
}
_TAR_NAME = re.compile(r"(?i)\.(tar(\.(gz|zstd?|xz|bz2|lz4))?|tgz|tzst|txz|tbz2?)$")
_ARROW_STREAM = "an Arrow stream"
_TEXTS = ".json .txt .yaml .yml .toml .ini .cfg .log .pbtxt .xml .idx .index".split()  # noqa: SIM905
_TABLES = ".jsonl .ndjson .csv .tsv .srt .vtt .db".split()  # noqa: SIM905
_PICTURES = ".png .jpg .jpeg .bmp .webp .gif .tif .tiff .svg".split()  # noqa: SIM905
_ABOUT_THE_DATA = re.compile(r"(?i)(?<![a-z])(stat(istic)?s|config|cfg|schema|features|info|index|idx)(?![a-z])")

_STEP_DATA = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x89MCAP": "an MCAP recording",
    b"#ROSBAG": "a ROS bag",
    b"SQLite format 3": "an SQLite database, such as a ROS 2 bag",
    b"RRF": "a Rerun recording",
}
_OTHERS = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\xfd7zXZ": "an xz archive",
    b"BZh": "a bzip2 archive",
    b"\x04\x22\x4d\x18": "an LZ4 archive",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
    b"Obj\x01": "an Avro file",
    b"CDF": "a NetCDF file",
    b"MATLAB 5": "a MATLAB file before version 7.3",
    b"v/1\x01": "an OpenEXR image",
    b"\x93NUMPY": "a NumPy file",
}


class Other(NamedTuple):
    input: Input
    kind: str  # as in "it is ..."

    @property
    def is_foreign(self) -> bool:
        return self.kind not in (SIDE, UNKNOWN, POINTER)

    @property
    def holds_steps(self) -> bool:
        """Not a table with a row per video, as Hugging Face's folders have."""
        is_index = re.match(r"(?i)(meta|caption|label|annot|index)", self.input.location.name)
        return self.kind in (_ARROW_STREAM, *_STEP_DATA.values()) and not is_index

    def refusal(self, more: str = "") -> Question:
        if self.kind == TAR:
            return Question(f"{self.input} is a tar inside a tar. Unpack the outer one with tar -xf.")
        if self.kind == PACKED_TAR:
            start, path = self.input.location.read(0, 8), str(self.input)
            tool = next(tool for magic, tool in _UNPACKERS.items() if start.startswith(magic))
            plain = without_tar_suffix(path) + (".plain.tar" if path.lower().endswith(".tar") else ".tar")
            command = f"{tool} -dc {shlex.quote(path)} > {shlex.quote(plain)}"
            if "://" in path or self.input.is_in_tar:
                command = f"{tool} -dc"
            return Question(
                f"{path} is {self.kind}, whose members cannot be read where they lie. Decompress it with `{command}`, "
                "and convert the plain tars. They need not be unpacked."
            )
        unpack = " Unpack it, if it holds files of a known kind." * bool(re.search("archive|gzip", self.kind))
        return unknown_layout(f"{self.input} is {self.kind}, which has no built-in reader.{unpack}{more}")


def of(folder: Folder) -> Iterator[Other]:
    for name, stat in folder.hidden.items():
        yield Other(Input(folder.location / name, stat.size, stat.stamp, named=False), SIDE)
    for name in folder.files:
        yield Other(folder.file(name), _kind(name, folder.starts.get(name, b"")))


def inside(folder: Folder) -> Iterator[Other]:
    """What lies in a dataset's folder and is no part of the dataset. It is not opened."""
    below = folder.listing(name for name in folder.folders if not name.startswith("."))
    for path, stat in {**folder.files, **below}.items():
        yield Other(Input(folder.location / path, stat.size, stat.stamp, named=False), SIDE)


def _kind(name: str, start: bytes) -> str:
    if _TAR_NAME.search(name) and not start.startswith(LFS_POINTER):  # an empty or a damaged one too
        if start.startswith(tuple(_UNPACKERS)) and start[257:262] != b"ustar":
            return PACKED_TAR
        if name.lower().endswith(".tar") and _name_of(start) is None:
            return TAR
    if not start or is_paperwork(name) or suffix_of(name) in (*_TEXTS, *_TABLES, *_PICTURES):
        return SIDE
    return POINTER if start.startswith(LFS_POINTER) else _name_of(start) or UNKNOWN


def _name_of(start: bytes) -> str | None:
    if start[257:262] == b"ustar":
        return TAR
    if start[:4] == b"\xff" * 4 and start[6:12] == b"\0\0\x10\0\0\0":
        return _ARROW_STREAM
    if start[4:10] == b'\0\0\0\0{"' and b"data_offsets" in start:
        return "a safetensors file"
    if unpickle.has_magic(start):
        return PICKLE
    if start.startswith(b"\x1f\x8b"):
        return _gzipped(start)
    return next((name for magic, name in (_STEP_DATA | _OTHERS).items() if start.startswith(magic)), None)


def _gzipped(start: bytes) -> str | None:
    try:
        inner = zlib.decompressobj(47).decompress(start, 4096)
    except zlib.error:
        return None
    name = None if inner.startswith(b"\x1f\x8b") else _name_of(inner)
    return PACKED_TAR if name == TAR else name and f"{name}, inside gzip"


def without_tar_suffix(path: str) -> str:
    return _TAR_NAME.sub("", path)


def suffix_of(name: str) -> str:
    match = re.search(r"\.[a-z]+[0-9]?$", name.lower())
    return match[0] if match else ""


def with_data(side_files: Sequence[Input], inputs: Collection[Input], are_self_contained: bool) -> list[Input]:
    """The side files that may hold recorded data. One that is named like an input, or that many folders have, does."""
    names = Counter(file.location.name for file in side_files if file.root.name.lower() not in SPLITS)
    datasets = tuple(f"{own}/" for own in inputs if own.is_folder and are_self_contained)
    stems = {os.path.splitext(str(own))[0] for own in inputs}

    def holds_data(file: Input) -> bool:
        name, suffix = file.location.name, suffix_of(file.location.name)
        if not file.size or name.startswith(".") or is_paperwork(name) or suffix in (".spec", ".idx", ".index"):
            return False
        if suffix not in (*_TEXTS, *_PICTURES) or os.path.splitext(str(file))[0] in stems:
            return True
        is_programs_log = suffix == ".log" and not timeline.is_named_like_steps(name)
        is_about_it = is_programs_log or suffix in _PICTURES or _ABOUT_THE_DATA.search(name)
        if are_self_contained:  # but a dataset's own further folders, such as annotations/, are not its description
            return not is_about_it and str(file.root).startswith(datasets)
        return not is_about_it or names[name] > 1

    return [file for file in side_files if holds_data(file)]
