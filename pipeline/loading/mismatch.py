"""Says how a state's order of samples differs from a loader's, and what to do about it."""

import itertools
from collections.abc import Mapping, Set
from typing import Any

from pipeline.base import hashing
from pipeline.base.errors import some
from pipeline.chain.settings import PER_SOURCE, OrderSettings
from pipeline.loading import reweighting
from pipeline.sources.source import EpisodeSource

_MOST_HASHED = 1 << 28  # episodes, in the search for a source's earlier size: about a second
_MEANINGS = {
    "fingerprint": "the dataset (its fingerprint: episodes, their order or their selection)",
    "starts": "the valid starts (the window's length, stride, fps, offsets, pad or starts, or select_starts)",
    "episode_weights": "the episodes' weights (source.weighted)",
    "strides": "the strides to draw from",
    "weights": "the mixture's weights",
    "schedule": "the mixture's schedule",
    "global_batch_size": "a stream's global_batch_size",
    "window": "a stream's window length",
    "num_epochs": "the num_epochs of a stream that has ended",
}
# Settings that differ whenever one of these does, and are then not worth naming.
_CONSEQUENCES = {"fingerprint": ("starts",), "sampling": ("starts", "global_batch_size", "window", "num_epochs")}


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """Words each setting that differs. Of the sources' own settings, it takes those that both have used."""
    differing = {name: (saved[name], value) for name, value in current.items() if saved[name] != value}
    if differing.keys() & reweighting.SETTINGS:
        shared = _by_source(saved["fingerprint"]).keys() & _by_source(current["fingerprint"]).keys()
        for name in differing.keys() & PER_SOURCE:
            then, now = ({source: _by_source(side).get(source) for source in shared} for side in differing.pop(name))
            if then != now:
                differing[name] = then, now
    implied = {name for cause in differing for name in _CONSEQUENCES.get(cause, ())}
    return {name: _difference(name, *differing[name]) for name in current if name in differing.keys() - implied}


def _difference(name: str, saved: Any, current: Any) -> str:
    what = _MEANINGS.get(name, name)
    if name != "schedule" and isinstance(saved, dict) and isinstance(current, dict):
        sources = sorted(key for key in saved.keys() | current.keys() if saved.get(key) != current.get(key))
        what, saved, current = f"{what} for {some(map(repr, sources))}", saved.get(sources[0]), current.get(sources[0])
    return f"{what}: {saved!r} in the state, {current!r} here"


def _by_source(setting: Any) -> dict[str, Any]:
    return setting if isinstance(setting, dict) else {"": setting}


def advice(
    saved: dict[str, Any], order: OrderSettings, sources: Mapping[str, EpisodeSource], differing: Set[str]
) -> str:
    schedule = reweighting.advice(saved, order) if differing & reweighting.SETTINGS else None
    if schedule and differing <= reweighting.SETTINGS:
        return schedule
    rebuild = _growth_advice(saved["fingerprint"], sources)
    changed = _changed(saved["fingerprint"], sources) if not rebuild and "fingerprint" in differing else []
    if any(source.split_history.is_of_unlike_parts for source in changed):
        return (
            "If an earlier release saved it: that one split a concat as a whole, and not each part as it splits alone. "
            "Save the split's `ids` with that release, and build the loader on "
            "concatenated.select(np.isin(concatenated.ids, saved)). Otherwise, build the loader as it was."
        )
    if any(source.split_history.differs_from_sorted for source in changed):
        return (
            "If an earlier release saved it, pass order='sorted' to every `split`: that was the default, and continues "
            "the run. Today's default holds out episodes that the run has trained on. Otherwise, build the loader as "
            "it was."
        )
    rebuild = rebuild or "Build the loader as it was"
    lanes = order.shared.get("global_batch_size", 1)  # a stream can only start at a whole batch
    start = saved["sample"] + -saved["sample"] % lanes
    skip = f"or go on in the new order on purpose with Loader(..., start_sample={start})."
    return f"{rebuild}, {skip}" + (f" {schedule}" if schedule else "")


def _changed(saved: Any, sources: Mapping[str, EpisodeSource]) -> list[EpisodeSource]:
    return [own for name, own in sources.items() if _by_source(saved).get(name, own.fingerprint) != own.fingerprint]


def _growth_advice(saved: Any, sources: Mapping[str, EpisodeSource]) -> str | None:
    fingerprints = _by_source(saved)
    fixes = [
        f"source.select(range({size}))" + (f" for {name!r}" if name else "")
        for name, source in sources.items()
        if name in fingerprints and (size := _earlier_size(source, fingerprints[name]))
    ]
    return f"Episodes were appended since. Build the loader on {' and '.join(fixes)}" if fixes else None


def _earlier_size(source: EpisodeSource, fingerprint: Any) -> int | None:
    """The number of first episodes that have this fingerprint, if it is not the whole source's."""
    if fingerprint == source.fingerprint:
        return None
    # A dataset that was written anew, with more episodes, has no record of its sizes.
    recent = range(len(source) - 1, 0, -1)[: _MOST_HASHED // max(len(source), 1)]
    for size in itertools.chain(reversed(source.table.earlier_sizes), recent):
        if hashing.digest(source.ids[:size], source.lengths[:size]) == fingerprint:
            return size
    return None
