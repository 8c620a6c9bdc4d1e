"""What a set of files shows by itself: shards that are missing, and copies that would repeat episodes."""

import itertools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import xxhash

from converters.model.findings import Finding
from converters.model.inputs import SHARD, Input
from converters.model.refusals import BadInput
from pipeline.base.errors import some
from pipeline.files.local import Local

_BACKUP = re.compile(r"(?i)([ ._-]+(copy( ?[0-9]+)?|bak|backup|old|orig)| ?\([0-9]+\)|~)(?=[./]|$)|(?<=/)copy of ")
_GLANCE_BYTES = 4096


def missing_shards(files: Sequence[Input]) -> Iterator[BadInput]:
    """One shard given alone, or some of those present, are a choice."""
    series: dict[tuple[str, str, str, str], dict[int, Input]] = {}
    for file in files:
        if match := SHARD.fullmatch(str(file)):
            series.setdefault((match[1], match[3], match[4], match[5]), {})[int(match[2])] = file
    for (before, joint, total, after), shards in series.items():
        first, present = int(int(total) in shards and 0 not in shards), next(iter(shards.values()))  # some count from 1
        absent = (number for number in range(first, first + int(total)) if number not in shards)
        paths = [f"{before}{number:0{len(total)}}{joint}{total}{after}" for number in itertools.islice(absent, 3)]
        if not paths or (present.named and (len(shards) == 1 or all(_is_there(present, path) for path in paths))):
            continue
        count = max(int(total) - len(shards), len(paths))
        problem = f"{count:,} of {int(total):,} shards are missing or empty: {some(paths)}{', ...' * (count > 3)}."
        yield BadInput(problem, present.root, remedy="Or fetch them.", file=str(present))


def _is_there(sibling: Input, path: str) -> bool:
    stat = (sibling.root / path.rpartition("/")[2]).stat()
    return bool(stat and stat.size)


def copies(files: Sequence[Input]) -> Iterator[Finding]:
    by_path = {str(file): file for file in files}
    pairs = {file: by_path[path] for file in files if (path := _BACKUP.sub("", str(file))) in by_path}
    pairs = {copy: original for copy, original in pairs.items() if copy != original}
    local = [file for file in files if isinstance(file.location, Local) and not file.is_folder]  # others are slow
    for original, *equal in _identical(local):
        pairs |= {copy: original for copy in equal if pairs.get(original) != copy}
    if pairs:
        listed = some((f"{copy} of {original}" for copy, original in pairs.items()), 3)
        yield Finding(f"Copies or links are converted too, and may duplicate episodes: {listed}")


def _identical(files: list[Input]) -> list[list[Input]]:
    groups = [files]
    for key in (lambda file: file.size, _glance, _digest):
        groups = [alike for group in groups for alike in _repeated(group, key)]
    return groups


def _repeated(files: Iterable[Input], key: Callable[[Input], Hashable]) -> list[list[Input]]:
    groups: dict[Hashable, list[Input]] = {}
    for file in files:
        groups.setdefault(key(file), []).append(file)
    return [group for group in groups.values() if len(group) > 1]


def _glance(file: Input) -> int:
    return _sampled(file, (0, file.size // 2, max(0, file.size - _GLANCE_BYTES)))


def _digest(file: Input) -> int:
    """Of all of a small file, and of 256 places in a large one."""
    return _sampled(file, range(0, file.size, max(_GLANCE_BYTES, file.size // 256)))


def _sampled(file: Input, places: Iterable[int]) -> int:
    with open(file.location.path, "rb", buffering=0) as stream:
        return xxhash.xxh3_128_intdigest(b"".join(os.pread(stream.fileno(), _GLANCE_BYTES, at) for at in places))
