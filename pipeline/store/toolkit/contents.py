"""What a finished dataset's directory holds, beside the episodes that a source reads."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from pipeline.base.errors import some
from pipeline.files.location import Location
from pipeline.store.format import history, manifest, names
from pipeline.store.write.shard import file_checksum


class CheckedShard(NamedTuple):
    """What `Contents.check_shards` found of one shard. `problem` is a message, or None if the shard is intact."""

    episodes: range
    size: int
    exists: bool
    problem: str | None


class Addition(NamedTuple):
    """The episodes that a dataset began with, or those of one append."""

    episodes: range
    conversion: dict[str, Any]  # empty if no conversion made them


def additions_of(described: manifest.Manifest) -> list[Addition]:
    return [Addition(*addition) for addition in described.additions]


class Contents:
    """What the manifest in `directory` says. Raises if there is no finished dataset, and says what is there instead.

    contents = Contents(locate("data/robot"))
    contents.fields["video"], contents.additions[-1].episodes
    """

    def __init__(self, directory: Location) -> None:
        described = history.read_dataset(directory)
        self._directory, self._shards, self._index = directory, described.shards, directory / described.index
        self.additions = additions_of(described)
        self.fields, self.attributes = described.layout.fields, described.attributes
        self.checksum = described.checksum
        self.stored_bytes = described.stored_bytes  # by field
        self.columns = described.layout.columns  # the fields that lie in the index, not in shards
        self.video = described.video  # by field: tallies of its keyframes
        self.linked_bytes = sum(described.linked_bytes.values())  # of the packets that lie in other files
        self.shard_count = len(described.shards)
        self.shard_bytes = sum(shard.size for shard in described.shards)

    def index_bytes(self) -> int:
        """The size of the index: `contents.shard_bytes + contents.index_bytes()` is that of the dataset."""
        stat = self._index.stat()
        return stat.size if stat else 0

    def check_shards(self) -> Iterator[CheckedShard]:
        """Reads each shard whole, and compares it with its checksum.

        problems = [shard.problem for shard in contents.check_shards() if shard.problem]
        """
        first = 0
        for shard in self._shards:
            file, episodes = self._directory / shard.name, range(first, first + shard.episodes)
            first = episodes.stop
            if not file.exists():
                problem = f"{file} is missing, and with it episode {some(episodes, 50)}."
                yield CheckedShard(episodes, shard.size, False, problem)
                continue
            with file.open() as stream:
                intact = file_checksum(stream) == shard.checksum
            yield CheckedShard(
                episodes, shard.size, True, None if intact else f"{file} has changed since it was written."
            )


def datasets_in(directory: Location) -> list[Location]:
    """The dataset in `directory` or, if it holds one per split, each of those.

    datasets_in(locate("data/bridge"))  # data/bridge/train and data/bridge/val
    """
    splits = [] if (directory / names.MANIFEST).exists() else history.splits_in(directory)
    return [directory / split for split in splits] or [directory]


def is_dataset(children: Collection[str]) -> bool:
    """Whether a directory with these `children` is a dataset, finished or not: `is_dataset(directory.children())`."""
    is_just_begun = names.WORK in children and all(name.startswith(".") for name in children)
    is_finished = names.MANIFEST in children and any(map(names.INDEX.fullmatch, children))
    return is_just_begun or is_finished or any(map(names.SHARD.fullmatch, children))
