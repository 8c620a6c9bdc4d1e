"""The episodes of one source, with the fields of another too."""

from dataclasses import replace

import numpy as np

from pipeline.base import joints
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.sources.table import EpisodeTable


def joined(left: EpisodeTable, right: EpisodeTable) -> EpisodeTable:
    """`right` has the same episodes in the same order, as `matches` selects them."""
    if any(field.per_step for field in right.fields.values()):
        _check_lengths(left, right)
    sides = 1 + max(segment.side for segment in left.segments)
    ours = left.only(left.fields.keys() - right.fields.keys())
    theirs = [replace(segment, side=sides + segment.side) for segment in right.segments]
    attributes = {**left.attributes, **right.attributes}
    if joints.by_field(left.attributes) and joints.by_field(right.attributes):
        attributes[joints.NAMES] = {**joints.by_field(left.attributes), **joints.by_field(right.attributes)}
    return replace(
        left,
        segments=(*ours.segments, *theirs),
        added=(*ours.added, *right.added),
        path=f"{left.path} joined with {right.path}",
        fields={**left.fields, **right.fields},
        attributes=attributes,
    )


def matches(left: EpisodeTable, right: EpisodeTable) -> Array:
    """The number in `right` of each episode of `left`."""
    wanted, ids = left.ids(), right.ids()
    known = ids[order := ids.argsort(kind="stable")]
    first, stop = known.searchsorted(wanted, side="left"), known.searchsorted(wanted, side="right")
    if (missing := first == stop).any():
        raise UsageError(
            f"{right.path} lacks the id of {_listed(left, missing)}. Write it with the same ids, as "
            "converting a dataset does, or join only what it has: source.select(np.isin(source.ids, other.ids))."
        )
    if (repeated := stop - first > 1).any():
        raise UsageError(
            f"{right.path} repeats the id of {_listed(left, repeated)}, so there is no telling which "
            "is meant. Keep one of each: other.select(np.unique(other.ids, return_index=True)[1])."
        )
    return np.asarray(order[first])


def _check_lengths(left: EpisodeTable, right: EpisodeTable) -> None:
    ours, theirs = left.lengths(), right.lengths()
    if (unequal := ours != theirs).any():
        episode = unequal.argmax()
        raise UsageError(
            f"{_listed(left, unequal)} has another length in {right.path}: the first has "
            f"{ours[episode]:,} steps here and {theirs[episode]:,} there. Joined fields need a value "
            "for every step; pad the shorter ones when you write them."
        )


def _listed(table: EpisodeTable, chosen: Array) -> str:
    episodes, ids = chosen.nonzero()[0].tolist(), table.ids()
    more = f" and {len(episodes) - 3:,} more" if len(episodes) > 3 else ""
    return "; ".join(f"{table.name_of(episode)}, id {ids[episode]}" for episode in episodes[:3]) + more
