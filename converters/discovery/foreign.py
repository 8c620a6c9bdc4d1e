"""Names healthy files of kinds that no reader takes, so that they are neither called damaged nor passed over."""

import re
import zlib
from collections.abc import Sequence

from converters.model.inputs import FileKind, InputFile
from converters.readers.jasmine import unpickle
from converters.readers.records import tfrecord
from pipeline.base.errors import UsageError, some

WAY_IN = "Read it with its own library, and write the episodes with pipeline.EpisodeWriter."
_START_BYTES = 1 << 20
_OPENED_PER_SUFFIX = 8
_RAW = "raw binary, or of a format that is not known here"
_PICKLE = "a pickle"
_ARROW_STREAM = "an Arrow stream"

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


def name_of(start: bytes) -> str | None:
    if start[257:262] == b"ustar":
        return "a tar archive, such as a WebDataset shard"
    if start[:4] == b"\xff" * 4 and start[6:12] == b"\0\0\x10\0\0\0":
        return _ARROW_STREAM
    if start[4:10] == b'\0\0\0\0{"' and b"data_offsets" in start:
        return "a safetensors file"
    if unpickle.has_magic(start):
        return _PICKLE
    if start.startswith(b"\x1f\x8b"):
        return _gzipped(start)
    return next((name for magic, name in (_STEP_DATA | _OTHERS).items() if start.startswith(magic)), None)


def _gzipped(start: bytes) -> str | None:
    try:
        inner = zlib.decompressobj(47).decompress(start, 4096)
    except zlib.error:
        return None
    name = None if inner.startswith(b"\x1f\x8b") else name_of(inner)
    return name and f"{name}, inside gzip"


def _named(files: Sequence[InputFile]) -> dict[InputFile, str]:
    """What the files of no known kind are. A few of each suffix are opened, since there can be millions."""
    by_suffix: dict[str, list[InputFile]] = {}
    for file in files:
        if file.kind is None and file.size:
            by_suffix.setdefault(suffix_of(file), []).append(file)
    sampled = (file for own in by_suffix.values() for file in own[:_OPENED_PER_SUFFIX])
    return {file: name for file in sampled if (name := name_of(file.location.read(0, 4096)))}


def suffix_of(file: InputFile) -> str:
    match = re.search(r"\.[a-z]+[0-9]?$", file.location.name.lower())
    return match[0] if match else ""


def refuse_unknown(files: Sequence[InputFile], is_described: bool) -> None:
    """For inputs of which no reader knows any. Only what shows signs of a TFRecord goes on to be called damaged."""
    filled = [file for file in files if file.size]
    if is_described or any(file.kind for file in files) or not filled:
        return
    if found := _named(filled):
        raise _unsupported(*next(iter(found.items())))
    if not any(tfrecord.has_traces(file.location.read(0, _START_BYTES), file.size) for file in filled[:4]):
        raise _unsupported(filled[0], _RAW)


def refuse_archives(side_files: Sequence[str]) -> None:
    if archives := [path for path in side_files if path.lower().endswith(".zip")]:
        raise _unsupported(archives[0], "a zip archive")


def _unsupported(file: object, name: str) -> UsageError:
    unpack = "Unpack it first. Or: " if "archive" in name or "gzip" in name else ""
    return UsageError(f"{file} is {name}, which the converter does not read. {unpack}{WAY_IN}")


def beside(files: Sequence[InputFile], kind: FileKind) -> tuple[set[InputFile], list[str]]:
    """The foreign files among inputs of this kind, and what is to be said of them."""
    found = _named(files)
    for file, name in found.items():
        if file.named and name != _PICKLE:
            raise _unsupported(file, name)
    steps = [
        file for file, name in found.items() if name in (_ARROW_STREAM, *_STEP_DATA.values()) and not _is_index(file)
    ]
    if steps and (kind.is_frame or kind.name == "video"):
        raise UsageError(
            f"{steps[0]} is {found[steps[0]]}, which the converter does not read, and the images or videos beside it "
            f"are likely only a part of its episodes. {WAY_IN} To convert them alone, name them by a glob."
        )
    names = dict.fromkeys(found.values())
    by_name = {name: [file for file in found if found[file] == name] for name in names}
    return set(found), [f"Not converted, since each is {name}: {some(own, 3)}." for name, own in by_name.items()]


def _is_index(file: InputFile) -> bool:
    """A table with a row per video, as Hugging Face's folders have."""
    return bool(re.match(r"(?i)(meta|caption|label|annot|index)", file.location.name))
