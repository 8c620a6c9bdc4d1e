"""Reads every byte of a dataset, and lists what is damaged."""

from collections.abc import Callable, Iterator

from converters.model.episode import stretches
from pipeline.base.errors import DataError
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Contents, video


def damage(contents: Contents, source: EpisodeSource, advance: Callable[[int], None]) -> Iterator[str]:
    for name in contents.columns:
        try:
            source.column(name)
        except DataError as error:
            yield f"Field {name!r}: {error}"
    problems, missing = video.check_files(source.table.linked_files())
    yield from problems
    in_shards = [name for name in source.fields if name not in contents.columns]
    for shard in contents.check_shards():
        if shard.problem:
            yield shard.problem
        if shard.exists:
            unreadable = _unreadable(source, shard.episodes, in_shards)
            yield from (problem for problem in unreadable if problem.partition(", episode ")[0] not in missing)
            advance(shard.size)


def _unreadable(source: EpisodeSource, episodes: range, names: list[str]) -> Iterator[str]:
    for episode in episodes:
        try:
            for start, stop in stretches(int(source.lengths[episode]), source.fields):
                source.read(episode, start, stop, names)
        except DataError as error:
            yield str(error)
