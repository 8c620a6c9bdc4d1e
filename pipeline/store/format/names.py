"""The names of a dataset's files. A shard's or an index's holds its checksum, so no other content can have it."""

import re

from pipeline.store.format.container import SUFFIX

MANIFEST = "manifest.json"
COMMITS = "commits"
SKIPPED = "skipped.jsonl"
WORK = ".unfinished"
OLD_INDEX = "index.bin"  # of format versions 1 and 2, whose names hold no generation

SHARD = re.compile(rf"shard-(?:(\d+)-\d+-\d+-[0-9a-f]{{16}}|\d+-\d+){re.escape(SUFFIX)}")
INDEX = re.compile(r"index(?:-(\d+)-[0-9a-f]{16})?\.bin")
COMMIT = re.compile(r"(\d+)\.json")
TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]+\.tmp")  # what a kill leaves of a write to a disk


def shard(generation: int, part: int, number: int, checksum: str) -> str:
    return f"shard-{generation:05d}-{part:05d}-{number:05d}-{checksum}{SUFFIX}"


def index(generation: int, checksum: str) -> str:
    return f"index-{generation:05d}-{checksum}.bin"


def commit(generation: int) -> str:
    return f"{COMMITS}/{generation}.json"


def generation_of(name: str) -> int | None:
    """The generation that a shard, an index or a temporary file was written for. None for any other file."""
    if temporary := TEMPORARY.fullmatch(name):
        name = temporary[1]
        if name in (MANIFEST, SKIPPED):
            return 0
    match = SHARD.fullmatch(name) or INDEX.fullmatch(name) or (temporary and COMMIT.fullmatch(name))
    return int(match[1] or 0) if match else None
