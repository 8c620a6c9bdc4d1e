"""An iterator's state: the next sample number, and what decides the order."""

import copy
import itertools
import json
from collections.abc import Mapping, Set
from typing import Any

from pipeline.base import arguments, hashing, jsonfile, limits
from pipeline.base.errors import UsageError, some
from pipeline.chain.settings import PER_SOURCE, OrderSettings
from pipeline.loading import reweighting
from pipeline.sources.source import EpisodeSource

VERSION = 1
_REQUIRED = {"version", "sample", "fingerprint", "starts"}
_MOST_HASHED = 1 << 28  # episodes, in the search for a source's earlier size: about a second
# Settings at these values are left out, so that a later option with a default keeps old states valid.
_DEFAULTS = {
    **dict.fromkeys(("weights", "schedule", "episode_weights", "strides", "global_batch_size", "window", "num_epochs")),
    "seed": 0,
    "sampling": "episode",
    "shuffle": True,
}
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


def make(sample: int, order: OrderSettings) -> dict[str, Any]:
    settings = order.before(sample)
    stated = {name: value for name, value in settings.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
    return {"version": VERSION, "sample": sample, **copy.deepcopy(stated)}


def sample_of(
    state: Mapping[str, Any] | str | bytes, order: OrderSettings, sources: Mapping[str, EpisodeSource]
) -> int:
    """Returns the state's position, if the samples before it are those that these settings give.

    `sources` are by their names in a mixture; a source on its own has the name "".
    """
    saved = _parsed(state)
    sample: int = saved["sample"]
    if differences := _differences(saved, _DEFAULTS | order.before(sample)):
        causes = "; ".join(differences.values())
        advice = _advice(saved, order, sources, differences.keys())
        raise UsageError(f"The state continues another stream. It differs in {causes}. {advice}")
    return sample


def _parsed(state: Mapping[str, Any] | str | bytes) -> dict[str, Any]:
    """As plain JSON, with every setting."""
    if isinstance(state, str | bytes):
        state = jsonfile.parse_object(state, "The iterator state")
    if not isinstance(state, Mapping):
        raise UsageError(f"An iterator state is the dict that get_state() returns, not a {type(state).__name__}.")
    if state.keys() & {"last_seen_indices", "next_index"}:
        raise UsageError(
            "This is the state of a Grain DataLoader or dataset, whose order cannot be continued. Restore the model "
            "without it, and start the data at the same training step with loader.iter_from(step)."
        )
    if "version" in state and arguments.integer("The state's version", state["version"], 1) > VERSION:
        raise UsageError(
            f"The state has version {state['version']}, but this release reads up to {VERSION}. "
            "Upgrade episode-pipeline."
        )
    if missing := _REQUIRED - state.keys():
        raise UsageError(f"The iterator state lacks {some(sorted(missing))}. Pass what get_state() returned, whole.")
    if extra := state.keys() - _REQUIRED - _DEFAULTS.keys():
        raise UsageError(f"The state has the unknown setting {some(map(repr, extra))}. Upgrade episode-pipeline.")
    sample = arguments.integer("The state's sample", state["sample"], 0)
    if sample > limits.SAMPLES:
        raise UsageError(f"The state's sample, {sample:,}, is past the last that can be numbered. It is damaged.")
    return {**json.loads(json.dumps({**_DEFAULTS, **state}, default=_plain, skipkeys=True)), "sample": sample}


def _differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, str]:
    """Words each setting that differs. Of the sources' own settings, it takes those that both have used."""
    differing = {name: (saved[name], value) for name, value in current.items() if saved[name] != value}
    if differing.keys() & reweighting.SETTINGS:
        shared = _by_source(saved["fingerprint"]).keys() & _by_source(current["fingerprint"]).keys()
        for name in differing.keys() & PER_SOURCE:
            ours, theirs = ({source: _by_source(side).get(source) for source in shared} for side in differing.pop(name))
            if ours != theirs:
                differing[name] = ours, theirs
    implied = {name for cause in differing for name in _CONSEQUENCES.get(cause, ())}
    return {name: _difference(name, *differing[name]) for name in current if name in differing.keys() - implied}


def _by_source(setting: Any) -> dict[str, Any]:
    return setting if isinstance(setting, dict) else {"": setting}


def _advice(
    saved: dict[str, Any], order: OrderSettings, sources: Mapping[str, EpisodeSource], differing: Set[str]
) -> str:
    sample, lanes = saved["sample"], order.shared.get("global_batch_size", 1)
    schedule = reweighting.advice(saved, order) if differing & reweighting.SETTINGS else None
    if schedule and differing <= reweighting.SETTINGS:
        return schedule
    rebuild = _growth_advice(saved["fingerprint"], sources) or "Build the loader as it was"
    skip = f"or go on in the new order on purpose with Loader(..., start_sample={sample + -sample % lanes})."
    return f"{rebuild}, {skip}" + (f" {schedule}" if schedule else "")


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
    for size in itertools.chain(reversed(source.backing.earlier_sizes), recent):
        if hashing.digest(source.ids[:size], source.lengths[:size]) == fingerprint:
            return size
    return None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else repr(value)


def _difference(name: str, saved: Any, current: Any) -> str:
    what = _MEANINGS.get(name, name)
    if name != "schedule" and isinstance(saved, dict) and isinstance(current, dict):
        sources = sorted(key for key in saved.keys() | current.keys() if saved.get(key) != current.get(key))
        what, saved, current = f"{what} for {some(map(repr, sources))}", saved.get(sources[0]), current.get(sources[0])
    return f"{what}: {saved!r} in the state, {current!r} here"
