"""The hot path: payloads go from the shards straight to their place in an array, and are checked there.

A record carries the running CRC32C of its group before and after its payload. Any run of consecutive records is
therefore checked by one call, however many it holds, and nothing beyond the run is read.
"""

import threading
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from pipeline.errors import DataError
from pipeline.hashing import Array
from pipeline.store import container
from pipeline.store.container import BLOCK_DATA, BLOCK_HEADER, CHECK
from pipeline.store.ranges import ShardFiles

_RESTORE = "Restore the file from a copy, or convert again; `episodes verify` lists all damage."


class Rows(NamedTuple):
    """For each window being read: its episode, and what the index says of that."""

    episode: Array
    shard: Array
    length: Array
    seal: Array
    offset: Array

    def part(self, rows: slice) -> "Rows":
        return Rows(*(column[rows] for column in self))


class Records(NamedTuple):
    """For each record: its window, its payload's logical offset and size, and whether it follows the one before."""

    row: Array
    start: Array
    size: Array
    follows: Array


class _Scratch(threading.local):
    """Where the bytes around payloads go, by their number. A checksum word can have a block header inside."""

    def __init__(self) -> None:
        def views(sizes: range) -> list[memoryview]:
            memory = memoryview(bytearray(sizes.stop))
            return [memory[:size] for size in sizes]

        self.gaps = np.fromiter(views(range(container.LARGEST_GAP + 1)), object)
        self.heads, self.tails = (views(range(CHECK + BLOCK_HEADER + 1)) for _ in range(2))


_scratch = _Scratch()


def read(files: ShardFiles, rows: Rows, records: Records, slots: Array, out: Array) -> int:
    """Reads each payload to the byte offset `slots[i]` of `out`, a flat uint8 array. Returns the bytes read."""
    row, starts, sizes, follows = records
    if not len(row):
        return 0
    ends = starts + sizes
    opens = ~follows
    opens[1:] |= slots[1:] != (slots + sizes)[:-1]
    first = opens.nonzero()[0]
    last = np.append(first[1:], len(row)) - 1
    view = out.data
    buffers, piece_of = _buffers(view, starts, ends, slots)

    window = row[first]
    head, tail = starts[first] - CHECK, ends[last]
    places = container.position(np.array([head, head + CHECK, tail - 1, tail + CHECK - 1]))
    totals = (places[3] + 1 - places[0]).tolist()
    runs = zip(
        totals,
        *np.array([piece_of[first], piece_of[last + 1], places[1] - places[0], places[3] - places[2]]).tolist(),
        *container.masks(rows.seal[window], np.array([head, tail])).tolist(),
        slots[first].tolist(),
        (slots[last] + sizes[last]).tolist(),
        strict=True,
    )
    heads, tails, word = _scratch.heads, _scratch.tails, int.from_bytes
    with files.fetch(rows.shard[window].tolist(), places[0].tolist(), totals, window.tolist()) as (fill, cost):
        for i, (total, low, high, head_size, tail_size, head_mask, tail_mask, begin, end) in enumerate(runs):
            run = buffers[low:high]
            before, after = heads[head_size], tails[tail_size]
            run[0] = before
            run.append(after)
            try:
                complete = fill(i, run) == total
            except OSError as error:
                raise _failure(files, rows, window[i], places[0, i], error) from error
            if head_size + tail_size != 2 * CHECK:
                before, after = _without_header(before, head[i]), _without_header(after, tail[i])
            found = crc32c(view[begin:end], word(before, "little") ^ head_mask, end - begin > 16384)
            if not complete or found != word(after, "little") ^ tail_mask:
                raise _failure(
                    files, rows, window[i], places[0, i], "fails its checksum" if complete else "is cut short"
                )
    return cost


def _buffers(view: memoryview, starts: Array, ends: Array, slots: Array) -> tuple[list[memoryview], Array]:
    """Cuts the payloads at block headers. Returns gaps and pieces in turn, and where each record's begin."""
    first_block = starts // BLOCK_DATA
    counts = (ends - 1) // BLOCK_DATA - first_block + 1
    piece_of = np.zeros(len(starts) + 1, np.int64)
    counts.cumsum(out=piece_of[1:])
    starts, ends, shifts, blocks = np.array([starts, ends, slots - starts, first_block - piece_of[:-1]]).repeat(
        counts, 1
    )
    blocks += np.arange(len(blocks))
    edges = blocks * BLOCK_DATA
    low, high = np.maximum(starts, edges), np.minimum(ends, edges + BLOCK_DATA)
    gaps = low + blocks * BLOCK_HEADER
    gaps[1:] -= (high + blocks * BLOCK_HEADER)[:-1]
    buffers = [view] * (2 * len(blocks))
    buffers[0::2] = _scratch.gaps.take(gaps, mode="clip").tolist()  # the gap before a run is replaced later
    buffers[1::2] = [view[a:b] for a, b in zip((low + shifts).tolist(), (high + shifts).tolist(), strict=True)]
    return buffers, 2 * piece_of


def _without_header(word: memoryview, logical: int) -> memoryview:
    if len(word) == CHECK:
        return word
    cut = -int(logical) % BLOCK_DATA
    return memoryview(bytes(word[:cut]) + word[cut + BLOCK_HEADER :])


def _failure(files: ShardFiles, rows: Rows, row: int, byte: int, problem: str | OSError) -> Exception:
    # The file may be put right before the next attempt, which must then see the new one.
    files.release()
    where = f"{files.location(rows.shard[row])}, episode {rows.episode[row]}"
    if isinstance(problem, FileNotFoundError):
        return DataError(f"{where}: the shard is missing. {_RESTORE}")
    if isinstance(problem, OSError):
        return type(problem)(f"{where}: cannot read the shard: {problem}")
    return DataError(f"{where} (byte {byte:,}): a record {problem}; the shard is damaged or another's. {_RESTORE}")
