"""What a set of files shows by itself: shards that are missing, copies that would repeat episodes, and cameras."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import xxhash

from converters.model.inputs import InputFile
from converters.readers.media import folders
from converters.readers.media.video import VIDEO
from pipeline.base.errors import some
from pipeline.files.local import Local

_SHARD = re.compile(r"(.*?)([0-9]{1,9})([-_]of[-_])([0-9]{1,9})(?![0-9])([^/]*)")
_BACKUP = re.compile(r"(?i)([ ._-]+(copy( ?[0-9]+)?|bak|backup|old|orig)| ?\([0-9]+\)|~)(?=[./]|$)|(?<=/)copy of ")
_GLANCE_BYTES = 4096


def about(files: Sequence[InputFile]) -> dict[InputFile, list[str]]:
    """The remarks, each under one of the files that it is about."""
    found: dict[InputFile, list[str]] = {}
    for file, text in itertools.chain(_missing_shards(files), _copies(files), _cameras(files)):
        found.setdefault(file, []).append(text)
    return found


def _missing_shards(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, str]]:
    series: dict[tuple[str, str, str, str], dict[int, InputFile]] = {}
    for file in files:
        if match := _SHARD.fullmatch(str(file)):
            series.setdefault((match[1], match[3], match[4], match[5]), {})[int(match[2])] = file
    for (before, joint, total, after), shards in series.items():
        first = int(int(total) in shards and 0 not in shards)  # some writers count from 1
        absent = (number for number in range(first, first + int(total)) if number not in shards)
        names = [f"{before}{number:0{len(total)}}{joint}{total}{after}" for number in itertools.islice(absent, 3)]
        if names:
            count = max(int(total) - len(shards), len(names))
            text = f"{count:,} of {int(total):,} shards are missing or empty: {some(names)}{', ...' * (count > 3)}."
            yield next(iter(shards.values())), text


def _copies(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, str]]:
    by_path = {str(file): file for file in files}
    pairs = {file: by_path[path] for file in files if (path := _BACKUP.sub("", str(file))) in by_path}
    pairs = {copy: original for copy, original in pairs.items() if copy != original}
    for original, *copies in _identical([file for file in files if _can_be_compared(file)]):
        pairs |= {copy: original for copy in copies if pairs.get(original) != copy}
    if pairs:
        listed = some((f"{copy} of {original}" for copy, original in pairs.items()), 3)
        yield next(iter(pairs)), f"Copies or links are converted too, and may duplicate episodes: {listed}."


def _cameras(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, str]]:
    """Videos that lie as EPISODE/CAMERA.mp4 or CAMERA/EPISODE.mp4."""
    videos = [file for file in files if file.kind == VIDEO]
    for names in ({os.path.splitext(f.location.name)[0] for f in videos}, {f.location.parent.name for f in videos}):
        if 1 < len(names) < len(videos) and all(map(folders.is_stream, names)):
            yield videos[0], f"Each video becomes an episode, though {some(sorted(names), 3)} may be cameras of one."


def _can_be_compared(file: InputFile) -> bool:
    """Equal frames are common, and remote files are slow to open."""
    is_directory = bool(file.kind and file.kind.is_directory)
    return isinstance(file.location, Local) and file.size > 0 and not file.may_be_frame and not is_directory


def _identical(files: list[InputFile]) -> list[list[InputFile]]:
    groups = [files]
    for key in (_size, _glance, _digest):
        groups = [alike for group in groups for alike in _repeated(group, key)]
    return groups


def _repeated(files: Iterable[InputFile], key: Callable[[InputFile], Hashable]) -> list[list[InputFile]]:
    groups: dict[Hashable, list[InputFile]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return [group for group in groups.values() if len(group) > 1]


def _size(file: InputFile) -> int:
    return file.size


def _glance(file: InputFile) -> int:
    return _sampled(file, (0, file.size // 2, max(0, file.size - _GLANCE_BYTES)))


def _digest(file: InputFile) -> int:
    """Of all of a small file, and of 256 places in a large one."""
    return _sampled(file, range(0, file.size, max(_GLANCE_BYTES, file.size // 256)))


def _sampled(file: InputFile, places: Iterable[int]) -> int:
    with open(file.location.path, "rb", buffering=0) as stream:
        return xxhash.xxh3_128_intdigest(b"".join(os.pread(stream.fileno(), _GLANCE_BYTES, at) for at in places))
