"""The one pass over a source, which keeps a few numbers of each episode and field."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from converters.inspection import drawing
from converters.inspection.audit import cameras, vectors
from converters.model.episode import PIECE_BYTES, stretches
from pipeline.base import kinds
from pipeline.base.cores import available_cores
from pipeline.base.dtypes import is_float
from pipeline.base.errors import DataError
from pipeline.base.types import Array
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Field

_WIDEST = 256  # dimensions; more are an embedding
_AT_ONCE = 256  # episodes of one length
_NUMBERING = re.compile(
    r"(?i)(?<![a-z])(index|idx|id|time|(time)?stamps?|t|steps?|frame_number|count|counter|clock|seq)(_[mun]?s)?$"
)
_POSITION = re.compile(r"(?i)(?<![a-z])(state|joints?|q?pos|positions?)(?![a-z])")
_NOT_MOTION = re.compile(
    r"(?i)(?<![a-z])(rewards?|returns?|discounts?|dones?|success|progress|is_\w+|embedding)s?(?![a-z])"
)


class Standstill(NamedTuple):
    steps: range
    motion: dict[str, float]  # by field, the median change in those steps


@dataclass
class Survey:
    """By the episodes' numbers in the source."""

    digests: dict[int, int] = field(default_factory=dict)
    damage: dict[int, str] = field(default_factory=dict)
    not_finite: list[tuple[int, str, list[int]]] = field(default_factory=list)
    blank: list[tuple[int, str, list[int]]] = field(default_factory=list)
    still: list[tuple[int, str, Standstill]] = field(default_factory=list)
    run_lengths: list[tuple[str, float]] = field(default_factory=list)  # of each episode's cameras, on average
    summaries: list[tuple[str, Array, vectors.Summary, list[vectors.Leap]]] = field(default_factory=list)

    def add(self, other: "Survey") -> None:
        for name, own in vars(self).items():
            own.update(vars(other)[name]) if isinstance(own, dict) else own.extend(vars(other)[name])


def is_camera(own: Field) -> bool:
    is_pixels = own.dtype.name in ("uint8", "uint16") and drawing.could_be_picture(own.shape)
    is_colour = is_float(own.dtype) and len(own.shape) == 3 and 3 in own.shape and drawing.could_be_picture(own.shape)
    return own.per_step and (own.is_image or is_pixels or is_colour)


def _is_motion(name: str, own: Field) -> bool:
    """Counters and flags are whole numbers, or are named so. So are the joints of a robot that reports ticks."""
    size = math.prod(own.known_shape) if own.per_step and own.is_fixed else 0
    is_ticks = own.dtype.kind in "iu" and own.dtype.itemsize > 1 and size > 2 and bool(_POSITION.search(name))
    is_vector = (is_float(own.dtype) or is_ticks) and 0 < size <= _WIDEST
    return is_vector and not (_NUMBERING.search(name) or _NOT_MOTION.search(name))


def of(source: EpisodeSource, advance: Callable[[int], None]) -> Survey:
    """`advance` hears of steps as they are done."""
    survey, padded = Survey(), {name: source.table.padded(name) for name in source.fields}
    with ThreadPoolExecutor(available_cores()) as pool:
        groups = list(_groups(source))
        for group, part in zip(groups, pool.map(lambda own: _of_group(source, own, padded), groups), strict=True):
            survey.add(part)
            advance(int(source.lengths[group].sum()))
    return survey


def _groups(source: EpisodeSource) -> Iterator[Array]:
    """Episodes of one length are looked at together, so that short ones cost little each."""
    step_bytes = sum(own.nbytes or 1 << 18 for own in source.fields.values() if own.per_step and own.is_numeric)
    order = source.lengths.argsort(kind="stable")
    for alike in filter(len, np.split(order, np.diff(source.lengths[order]).nonzero()[0] + 1)):
        at_once = min(_AT_ONCE, max(1, PIECE_BYTES // 4 // max(step_bytes * int(source.lengths[alike[0]]), 1)))
        yield from np.split(alike, range(at_once, len(alike), at_once))


def _of_group(source: EpisodeSource, episodes: Array, padded: dict[str, Array]) -> Survey:
    try:
        return _surveyed(source, episodes, padded)
    except DataError as error:
        survey = Survey(damage={int(episodes[0]): str(error)} if len(episodes) == 1 else {})
    for episode in episodes[:, None] if len(episodes) > 1 else ():
        survey.add(_of_group(source, episode, padded))
    return survey


def _surveyed(source: EpisodeSource, episodes: Array, padded: dict[str, Array]) -> Survey:
    survey, fields, numbers = Survey(), source.fields, episodes.tolist()
    length, hashers = int(source.lengths[episodes[0]]), [xxhash.xxh3_128() for _ in numbers]
    spoilt: dict[tuple[int, str], list[int]] = defaultdict(list)

    def pieces(name: str) -> Iterator[Array]:
        """A field's values, a stretch of steps at a time. They are hashed and checked on the way."""
        own = fields[name]
        for start, stop in stretches(length, {name: own}) if own.per_step else [(0, 0)]:
            steps = np.tile(np.arange(start, stop), (len(episodes), 1)) if own.per_step else None
            values = source.gather(episodes, {name: steps})[0][name]
            for hasher, row in (
                zip(hashers, values, strict=True) if own.per_step and not _NUMBERING.search(name) else ()
            ):
                _feed(hasher, row)
            if is_float(own.dtype) and values.size:
                for row, step in _not_finite(values if own.per_step else values[:, None]):
                    spoilt[numbers[row], name] += [start + step] * own.per_step
            yield values

    moves: dict[str, Array] = {}
    for name, own in sorted(fields.items(), key=lambda item: is_camera(item[1])):  # these ask how the robot moves
        if is_camera(own) and kinds.kind_of(name, own, own.kind) != kinds.LABELS:
            for row, frames in enumerate(_by_row(pieces(name), len(numbers))):
                recorded = (frame for step, frame in enumerate(frames) if step < length - padded[name][numbers[row]])
                watched = cameras.watch(recorded, own.coder.holds_video)
                survey.blank += [(numbers[row], name, watched.blank)] * bool(watched.blank)
                survey.run_lengths += [(name, length / watched.runs)] if watched.runs else []
                survey.still += [(numbers[row], name, _still(run, moves, row)) for run in watched.still if len(run) > 3]
        elif _is_motion(name, own) and length > 1:
            values = np.concatenate(list(pieces(name)), axis=1).reshape(len(numbers), length, -1)
            values = values.astype(np.promote_types(values.dtype if values.dtype.kind == "f" else "f4", "f4"))
            values[
                ~np.isfinite(values) | (np.arange(length) >= length - padded[name][episodes][:, None])[..., None]
            ] = np.nan
            survey.summaries.append((name, episodes, *vectors.summarise(values)))
            moves[name] = values
        else:
            for _ in pieces(name):
                pass
    survey.not_finite = [(episode, name, steps) for (episode, name), steps in spoilt.items()]
    if length and any(own.per_step and not _NUMBERING.search(name) for name, own in fields.items()):
        survey.digests = {episode: hasher.intdigest() for episode, hasher in zip(numbers, hashers, strict=True)}
    return survey


def _by_row(pieces: Iterator[Array], rows: int) -> list[Iterable[Array]]:
    """Several episodes fit in one piece, and a long one comes alone."""
    return list(np.concatenate(list(pieces), axis=1)) if rows > 1 else [(f for piece in pieces for f in piece[0])]


def _still(steps: range, moves: dict[str, Array], row: int) -> Standstill:
    own = {name: vectors.changes(values[row : row + 1, steps.start : steps.stop]) for name, values in moves.items()}
    return Standstill(steps, {name: float(np.median(changes.sum(axis=2))) for name, changes in own.items()})


def _not_finite(values: Array) -> list[tuple[int, int]]:
    """The rows and steps."""
    if values.dtype == object:
        is_finite = np.vectorize(lambda value: np.isfinite(value).all(), [bool])(values)
    elif (is_finite := np.isfinite(values)).all():
        return []
    return [(row, step) for row, step in np.argwhere(~is_finite.reshape(*values.shape[:2], -1).all(axis=2)).tolist()]


def _feed(hasher: xxhash.xxh3_128, values: Any) -> None:
    if isinstance(values, np.ndarray) and values.dtype != object:
        hasher.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    elif isinstance(values, np.ndarray) and values.size and isinstance(values.flat[0], np.ndarray):
        for value in values.flat:
            _feed(hasher, value)
    else:
        hasher.update(ascii(values.tolist()).encode())
