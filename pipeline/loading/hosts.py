"""Notices that the hosts of a job have opened a dataset on either side of an append."""

import contextlib
import itertools
import json
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import jax
from jax._src import distributed  # it has the only way to tell other hosts something without waiting for them

from pipeline.base import hashing
from pipeline.base.errors import UsageError
from pipeline.sources.source import EpisodeSource

_APPENDS = 16  # the most that may land while the hosts start
_TIMEOUT_MS = 60_000
_built: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)  # counts this process's like loaders


def check_hosts_agree(sources: Mapping[str, EpisodeSource], *settings: object) -> None:
    client = distributed.global_state.client
    if client is None or jax.process_count() < 2 or multiprocessing.parent_process():  # a fork cannot use the client
        return

    def first(key: str, value: str) -> str:
        with contextlib.suppress(RuntimeError):  # another host was first
            client.key_value_set(key, value)
        return str(client.blocking_key_value_get(key, _TIMEOUT_MS))

    check_against_first(first, sources, *settings)


def check_against_first(
    first: Callable[[str, str], str | bytes], sources: Mapping[str, EpisodeSource], *settings: object
) -> None:
    """Compares with the first host to have built this loader. One host may build it alone, so none waits.

    `first` offers a value for a key, and gives that of the host which did so first.
    """
    like = int(hashing.make_key(repr(settings), *(source.path for source in sources.values())))
    key, ours = f"episode-pipeline/{like}/{next(_built[like])}", [_versions(own) for own in sources.values()]
    theirs = json.loads(first(key, json.dumps(ours)))
    for source, here, there in zip(sources.values(), ours, theirs, strict=True):
        if here[-1] != there[-1] and (here[-1] in there or there[-1] in here):
            raise UsageError(
                f"{source.path} was appended to while the hosts opened it. This one has {here[-1][0]:,} episodes and "
                f"another {there[-1][0]:,}, so their rows would not make one batch. Start the job again, or build the "
                f"loader on source.select(range({min(here[-1][0], there[-1][0])}))."
            )


def _versions(source: EpisodeSource) -> list[list[int | str]]:
    """Its size and fingerprint before each of the latest appends, and now."""
    sizes = (*source.table.earlier_sizes[-_APPENDS:], len(source))
    return [[size, hashing.digest(source.ids[:size], source.lengths[:size])] for size in sizes]
