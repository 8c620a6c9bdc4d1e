"""Finds the input files in files, globs and directories, tells their kinds by content, and sets side files apart."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from converters.model.inputs import InputFile, natural_key
from converters.readers.records import tfrecord
from pipeline.base.errors import DataError, NotFoundError, UsageError
from pipeline.base.jsonfile import LFS_ADVICE, LFS_POINTER
from pipeline.files.local import Local
from pipeline.files.location import Location, Stat
from pipeline.store.toolkit import is_shard_name, sniff_image

_SIDE_SUFFIXES = (
    ".spec .json .jsonl .txt .md .rst .yaml .yml .toml .ini .cfg .csv .tsv .log .html .pdf .py .pyc .sh .ipynb .md5 "
    ".sha1 .sha256 .sha512 .crc .checksum .checksums .idx .index .lock .pbtxt .srt .vtt .db"
)
_SIDE_NAMES = re.compile(r"(?i)(readme|licen[cs]e|notice|citation|checksums|(md5|sha\d+)sums?|_success)|.*_\$folder\$")
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".gif")
_MAGIC = {
    b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": "arrayrecord",
    b"\x93NUMPY": "numpy",
    b"PK\x03\x04": "numpy",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"\x1a\x45\xdf\xa3": "video",
    b"OggS": "video",
    b"FLV\x01": "video",
    b"\x00\x00\x01\xba": "video",
}
# Only for a file whose first bytes say nothing, so that the right reader gets to explain what is wrong with it.
_NAME_HINTS = {
    "tfrecord": r"tfrec",
    "arrayrecord": r"array_?record",
    "numpy": r"\.np[yz]$",
    "hdf5": r"\.(h5|hdf5?)$",
    "video": r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|m?ts|wmv|y4m)$",
}


class Found(NamedTuple):
    files: list[InputFile]
    side_files: list[str]
    root: str  # the deepest directory that holds all inputs


def find(inputs: Sequence[Location], out: Location | None) -> Found:
    if not inputs:
        raise UsageError("There are no inputs. Pass files, globs or directories.")
    candidates: dict[str, tuple[Location, Stat, bool]] = {}
    side: list[str] = []
    roots = []
    for given in inputs:
        literal = given.stat()
        matches = [(given, literal)] if literal else list(_glob(given))
        if not matches:
            raise NotFoundError(f"{given} does not exist, and matches no file. Check the path.")
        for location, stat in matches:
            roots.append(location.path if stat.is_dir else location.parent.path)
            for file, file_stat in _walk(location, out, side, ()) if stat.is_dir else [(location, stat)]:
                candidates.setdefault(_identity(file), (file, file_stat, not stat.is_dir))

    with ThreadPoolExecutor(1 if isinstance(inputs[0], Local) else 32) as pool:
        kinds = list(pool.map(lambda item: _kind(*item[:2]), candidates.values()))
    files = []
    for (location, stat, named), kind in zip(candidates.values(), kinds, strict=True):
        if kind == "side":
            side.append(location.path)
        else:
            files.append(InputFile(location, stat.size, stat.stamp, kind, named))
    files.sort(key=lambda file: natural_key(file.location.path))
    levels = zip(*(root.split("/") for root in roots), strict=False)
    root = "/".join(names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return Found(files, sorted(set(side), key=natural_key), root)


def _identity(file: Location) -> str:
    # A linked directory gives the same files twice. Links to one file under two names are two inputs.
    return f"{os.path.realpath(file.parent.path)}/{file.name}" if isinstance(file, Local) else file.path


def _walk(
    directory: Location, out: Location | None, side: list[str], above: tuple[str, ...]
) -> Iterator[tuple[Location, Stat]]:
    own = _identity(directory / "")
    if own in above or (out is not None and own == _identity(out / "") and above):
        return
    children = directory.children()
    if any(map(is_shard_name, children)):
        if not above:
            raise UsageError(f"{directory} is already a converted dataset. Open it with pipeline.EpisodeSource.")
        side.append(directory.path)
        return
    for name, stat in sorted(children.items()):
        if name.startswith(".") or name in ("__MACOSX", "__pycache__"):
            side.append((directory / name).path)
        elif stat is None:
            raise NotFoundError(f"{directory / name} is a link to nothing. Restore its target, or remove it.")
        elif stat.is_dir:
            yield from _walk(directory / name, out, side, (*above, own))
        else:
            yield directory / name, stat


def _glob(pattern: Location) -> Iterator[tuple[Location, Stat]]:
    """Matches one part of the path at a time, taking a part literally where it exists as it is."""
    if stat := pattern.stat():
        yield pattern, stat
        return
    if not re.search(r"[*?\[]", pattern.path):
        return
    for parent, _ in _glob(pattern.parent):
        if pattern.name == "**":
            yield from _folders(parent, 64)
            continue
        children = {name: stat for name, stat in parent.children().items() if stat}
        names = [pattern.name] if pattern.name in children else fnmatch.filter(children, pattern.name)
        yield from ((parent / name, children[name]) for name in names if name[0] != "." or pattern.name[0] == ".")


def _folders(directory: Location, depth: int) -> Iterator[tuple[Location, Stat]]:
    yield directory, Stat(True, 0, "")
    for name, stat in directory.children().items():
        if depth and stat and stat.is_dir and not name.startswith("."):
            yield from _folders(directory / name, depth - 1)


def _kind(file: Location, stat: Stat) -> str | None:
    suffix = os.path.splitext(file.name)[1].lower()
    if file.name.startswith(".") or suffix == ".spec":  # a .spec is a valid TFRecord, but holds no episode
        return "side"
    if suffix in _IMAGE_SUFFIXES:
        return "image"  # there can be millions, and their reader looks at the content
    if not stat.size:
        return "empty"
    start = file.read(0, 4096)
    if start.startswith(LFS_POINTER):
        raise DataError(f"{file} {LFS_ADVICE}")
    if tfrecord.is_tfrecord(start):
        return "tfrecord"
    if kind := next((kind for magic, kind in _MAGIC.items() if start.startswith(magic)), None):
        return "side" if kind == "numpy" and suffix in (".zip", ".xlsx", ".docx") else kind
    if start[4:8] in (b"ftyp", b"moov", b"mdat") or (start.startswith(b"RIFF") and start[8:12] == b"AVI "):
        return "video"
    if suffix in _SIDE_SUFFIXES.split() or _SIDE_NAMES.fullmatch(file.name):
        return "side"
    if sniff_image(start):
        return "image"
    return next((kind for kind, hint in _NAME_HINTS.items() if re.search(hint, file.name.lower())), None)
