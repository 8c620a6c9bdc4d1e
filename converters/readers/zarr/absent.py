"""Zarr writes no chunk that holds only the fill value. So an absent chunk is either that, or lost."""

import contextlib
import math
import re
from collections.abc import Sequence

import numpy as np

from converters.model.options import Options
from converters.model.refusals import BadInput, Fix, Question
from converters.readers.zarr.array import ChunkReader, ZarrArray
from converters.readers.zarr.store import ZarrStore
from pipeline.base.errors import DataError

_SPARSE = re.compile(r"(?<![a-z])(rew(ard)?|done|termina[a-z]+|truncat[a-z]+|timeout|success|is_first|is_last)s?$")
_AT_EVERY_END = re.compile(r"(dones?|is_last)$")
_SAMPLE, _MOST_CHUNKS = 32, 1 << 22


def refusal(name: str, array: ZarrArray, key: str, options: Options) -> Question | BadInput:
    """A camera is seldom black, so its chunk is taken to be lost."""
    fill = Fix(f"if those values really are {np.asarray(array.fill).item()!r}", absent_chunks="fill")
    if options.absent_chunks or array.holds_images:
        return BadInput(f"the chunk {key} is absent, as after an unfinished copy.", fixes=[fill])
    skip = Fix("to leave out the episodes that lack a chunk", absent_chunks="fail", on_error="skip")
    problem = f"the chunk {key} is absent. Zarr omits one that holds only the fill value, but it may also be lost."
    return Question(problem, fixes=[skip, fill, Fix("to leave that array out", drop=[name])])


def may_fill(name: str, store: ZarrStore, array: ZarrArray, ends: Sequence[int], options: Options) -> bool:
    """Whether its absent chunks hold the fill value. An absent file is asked about now, and not hours later."""
    numbers = range(0, -(-min(ends[-1], array.shape[0]) // array.chunks[0]), array.per_shard[0])
    keys = (
        array.key((number, *column)) for number in (numbers if all(array.shape) else ()) for column in array.columns()
    )
    key = next((key for key in keys if key not in store.sizes), None)
    if options.absent_chunks == "fill" or not (key or array.sharding):
        return options.absent_chunks == "fill"
    if key and array.holds_images and not any(map(re.compile(f"{re.escape(array.path)}/[c0-9]").match, store.sizes)):
        raise DataError("all of its chunks are absent, as after an unfinished copy.")
    is_strict = options.absent_chunks == "fail" and not options.skips_errors
    if not options.keeps(name) or (not is_strict and _is_sparse(store, array, ends)):
        return True
    if key and isinstance(question := refusal(name, array, key, options), Question):
        raise question
    return False


def _is_sparse(store: ZarrStore, array: ZarrArray, ends: Sequence[int]) -> bool:
    """Whether it is a reward or a flag, and its stored chunks show that the others were left out on purpose."""
    tall, end, name = array.chunks[0], min(ends[-1], array.shape[0]), array.path.lower()
    if not _SPARSE.search(name) or math.prod(array.shape[1:]) != 1 or end // tall > _MOST_CHUNKS:
        return False
    rows, column = ChunkReader(store, array, 0, lambda key: None), next(array.columns())
    with contextlib.suppress(DataError):  # damage is raised in its episode's turn
        stored = [number for number in range(-(-end // tall)) if rows.place((number, *column))]
        if not stored or (_AT_EVERY_END.search(name) and {(stop - 1) // tall for stop in ends if stop} - set(stored)):
            return False
        sample = [rows.read(n * tall, min((n + 1) * tall, end)) for n in stored[:: -(-len(stored) // _SAMPLE)]]
        others = [values[values != array.fill] for values in sample]
        share = sum(map(len, others)) / sum(map(len, sample))
        is_rare = share <= 0.5 or (share * len(stored) * tall <= end / 2 and len(set(np.concatenate(others))) == 1)
        return is_rare and all(map(len, others))  # a writer that keeps one blank chunk keeps all
    return False
