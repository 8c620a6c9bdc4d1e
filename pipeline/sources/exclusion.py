"""Finds the episodes that a loader's `exclude` names."""

import copy
import dataclasses
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.base import arguments
from pipeline.base.errors import UsageError, some
from pipeline.base.types import Array
from pipeline.sources.mixture import Mixture, components_of
from pipeline.sources.source import EpisodeSource
from pipeline.store.format.manifest import PARENTS
from pipeline.store.read.store import Store

Ids = int | str | Iterable[int | str]


def excluding(source: EpisodeSource | Mixture, exclude: Ids | None) -> EpisodeSource | Mixture:
    """A copy whose sources have `excluded`. It has the same episodes, so the order and the state are the same."""
    components = components_of(source)
    if exclude is None or not len(ids := _checked(exclude)):
        return source
    sources = [part.source for part in components]
    # An episode's own id names it alone, even beside clips of it, so that one which is damaged costs no other.
    others = ids[~np.isin(ids, np.concatenate([own.ids for own in sources]))]
    _check_known(others, sources)
    marked = [_marked(own, ids, others) for own in sources]
    if not isinstance(source, Mixture):
        return marked[0]
    mixture = copy.copy(source)
    mixture.components = tuple(dataclasses.replace(p, source=own) for p, own in zip(components, marked, strict=True))
    return mixture


def _marked(source: EpisodeSource, ids: Array, parents: Array) -> EpisodeSource:
    excluded = np.isin(source.ids, ids)
    if len(parents):
        excluded |= np.isin(source.parents, parents)
    if not excluded.any():
        return source
    result = copy.copy(source)
    result.excluded = excluded
    return result


def _checked(given: Any) -> Array:
    if isinstance(given, Mapping | bytes | EpisodeSource):
        raise UsageError(f"exclude takes a list of ids, as in exclude=[source.ids[7]], not a {type(given).__name__}.")
    given = given.tolist() if hasattr(given, "tolist") else given
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else given
    return np.array(list(dict.fromkeys(map(_id, listed))), np.uint64)


def _id(given: Any) -> int:
    """A negative one is what int64, in which pandas or PyTorch may have kept it, makes of a large one."""
    if isinstance(given, str) and re.fullmatch(r"\s*-?[0-9]{1,20}\s*", given):
        given = int(given)
    if isinstance(given, bool | np.bool_):
        raise UsageError("exclude takes ids, not a mask. Pass source.ids[mask].")
    if isinstance(given, numbers.Real) and not isinstance(given, numbers.Integral):
        raise UsageError(
            f"exclude has the float {given}, and a float cannot hold all of an id's 64 bits. Keep ids as integers, or "
            "as text."
        )
    if hasattr(given, "id"):
        raise UsageError(f"exclude takes ids, not a {type(given).__name__}. Pass its `id`.")
    number = arguments.integer("An id in exclude", given)
    if not -(1 << 63) <= number < 1 << 64:
        raise UsageError(f"exclude has {number}, which is no id: those have 64 bits.")
    return number % (1 << 64)


def _check_known(ids: Array, sources: Sequence[EpisodeSource]) -> None:
    """An id may be of an episode outside the view, so that one list serves all splits of a dataset."""
    groups = [segment.datasets for source in sources for segment in source.table.segments]
    stores = list(dict.fromkeys(store for group in groups for store in group.stores))
    for store in stores:
        if len(ids):
            ids = ids[~np.isin(ids, store.table["id"]) & ~np.isin(ids, store.fact(PARENTS))]
    if len(ids):
        raise UsageError(
            f"exclude has {some(ids.tolist())}, but no episode of {some(store.directory for store in stores)} has such "
            f"an id. {_advice(int(ids[0]), stores)}"
        )


def _advice(unknown: int, stores: Sequence[Store]) -> str:
    for store in stores:
        if unknown < len(store.table):
            return (
                f"It takes ids, not episodes' numbers: {store.directory}, {store.name_of(unknown)}, has the id "
                f"{store.table['id'][unknown]}."
            )
    return "Take ids from source.ids or loader.explain, and keep all 64 bits: a float or a JAX array drops some."
