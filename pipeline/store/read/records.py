"""The hot path: payloads go from the shards straight to their place in an array, and are checked there.

A record carries the running CRC32C of its group before and after its payload. Any run of consecutive records is
therefore checked by one call, however many it holds, and nothing beyond the run is read.
"""

from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.store.format import container
from pipeline.store.format.container import BLOCK_DATA, BLOCK_HEADER, CHECK
from pipeline.store.read.ranges import Ranges, ShardFiles

_WORTH_RELEASING_THE_GIL = 32 << 10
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


def read(files: ShardFiles, rows: Rows, records: Records, slots: Array, out: Array) -> int:
    """Reads each payload to the byte offset `slots[i]` of `out`, a flat uint8 array. Returns the bytes read."""
    row, starts, sizes, follows = records
    if not len(row):
        return 0
    filled = slots + sizes
    if not (out.flags.carray and slots.min() >= 0 and sizes.min() > 0 and filled.max() <= out.nbytes):
        raise ValueError("The records do not fit the array.")  # the kernel would write wherever it is told to
    opens = ~follows
    opens[1:] |= slots[1:] != filled[:-1]
    first = opens.nonzero()[0]
    last = np.concatenate([first[1:], [len(row)]]) - 1
    count, window = len(first), row[first]

    # A run is its first checksum word, its payloads and its last word. The bytes between go to `spare`.
    spare = np.empty(2 * count + container.LARGEST_GAP, np.uint32)
    words, word_address = spare[: 2 * count].reshape(2, count), spare.ctypes.data
    word_starts = np.array([starts[first] - CHECK, starts[last] + sizes[last]])
    edges = np.array([first, last + 2]) + np.arange(0, 2 * count, 2)
    segments = np.empty((3, len(row) + 2 * count), np.int64)
    segments[:, np.arange(-1, len(row) - 1) + 2 * opens.cumsum()] = starts, sizes, slots + out.ctypes.data
    segments[0, edges], segments[1, edges] = word_starts, CHECK
    segments[2, edges] = np.arange(word_address, word_address + words.nbytes, CHECK).reshape(2, count)
    ranges = _ranges(segments, edges, word_address + words.nbytes, rows.shard[window], window)

    masks = container.masks(rows.seal[window], word_starts)
    view, heads, found = out.data, words[0].data, list[int]()
    runs = zip(slots[first].tolist(), filled[last].tolist(), masks[0].tolist(), strict=True)
    with files.fetch(ranges) as (fill, cost):
        for i, (begin, end, mask) in enumerate(runs):
            try:
                complete = fill(i)
            except OSError as error:
                raise _failure(files, rows, window[i], ranges.start[i], error) from error
            if not complete:
                raise _failure(files, rows, window[i], ranges.start[i], "is cut short")
            # Right after its read, while the bytes are still in the cache.
            found.append(crc32c(view[begin:end], heads[i] ^ mask, end - begin > _WORTH_RELEASING_THE_GIL))
    if len(wrong := (words[1] ^ masks[1] != found).nonzero()[0]):
        raise _failure(files, rows, window[wrong[0]], ranges.start[wrong[0]], "fails its checksum")
    return cost


def _ranges(segments: Array, edges: Array, spare: int, shards: Array, windows: Array) -> Ranges:
    """Cuts (logical start, size, address) segments at block headers, and puts a gap after each piece."""
    starts, sizes, addresses = segments
    ends, first_block = starts + sizes, starts // BLOCK_DATA
    counts = (ends - 1) // BLOCK_DATA - first_block + 1
    piece_ends = counts.cumsum()
    piece_starts = piece_ends - counts
    starts, ends, shifts, blocks = np.array([starts, ends, addresses - starts, first_block - piece_starts]).repeat(
        counts, 1
    )
    blocks += np.arange(len(blocks))
    block_starts = blocks * BLOCK_DATA
    low = np.maximum(starts, block_starts)
    size = np.minimum(ends, block_starts + BLOCK_DATA) - low
    place = low + (blocks + 1) * BLOCK_HEADER
    vectors = np.empty((len(blocks), 4), np.int64)
    vectors[:, 0], vectors[:, 1], vectors[:, 2] = low + shifts, size, spare
    # The gap after a run is never read. Any other that had to be clipped makes the run come up short.
    vectors[:-1, 3] = np.minimum(np.maximum(place[1:] - (place + size)[:-1], 0), container.LARGEST_GAP)
    first, last = piece_starts[edges[0]], piece_ends[edges[1]] - 1
    begin = place[first]
    columns = np.array([shards, begin, place[last] + size[last] - begin, windows, 2 * first, 2 * (last - first) + 1])
    return Ranges(vectors.reshape(-1, 2), *columns.tolist())


def _failure(files: ShardFiles, rows: Rows, row: int, byte: int, problem: str | OSError) -> Exception:
    # The file may be put right before the next attempt, which must then see the new one.
    files.release()
    where = f"{files.location(rows.shard[row])}, episode {rows.episode[row]}"
    if isinstance(problem, FileNotFoundError):
        return DataError(f"{where}: the shard is missing. {_RESTORE}")
    if isinstance(problem, OSError):
        return type(problem)(f"{where}: cannot read the shard: {problem}")
    return DataError(f"{where} (byte {byte:,}): a record {problem}; the shard is damaged or another's. {_RESTORE}")
