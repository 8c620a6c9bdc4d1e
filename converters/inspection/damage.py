"""Reads every byte of a dataset, and lists what is damaged."""

from collections.abc import Callable, Iterator, Mapping

from converters.model.episode import PIECE_BYTES
from pipeline.base.errors import DataError
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Contents, Field

_VARIABLE_STEP = 1 << 18  # a guess at a step whose size varies, to size the reads


def damage(contents: Contents, source: EpisodeSource, advance: Callable[[int], None]) -> Iterator[str]:
    for name in contents.columns:
        try:
            source.column(name)
        except DataError as error:
            yield f"Field {name!r}: {error}"
    in_shards = [name for name in source.fields if name not in contents.columns]
    for shard in contents.check_shards():
        if shard.problem:
            yield shard.problem
        if shard.exists:
            yield from _unreadable(source, shard.episodes, in_shards)
            advance(shard.size)


def _unreadable(source: EpisodeSource, episodes: range, names: list[str]) -> Iterator[str]:
    for episode in episodes:
        try:
            for start, stop in stretches(int(source.lengths[episode]), source.fields):
                source.read(episode, start, stop, names)
        except DataError as error:
            yield str(error)


def stretches(length: int, fields: Mapping[str, Field]) -> Iterator[tuple[int, int]]:
    step_bytes = sum(field.nbytes if field.is_fixed else _VARIABLE_STEP for field in fields.values() if field.per_step)
    at_once = max(1, PIECE_BYTES // max(step_bytes, 1))
    return ((start, min(start + at_once, length)) for start in range(0, max(length, 1), at_once))
