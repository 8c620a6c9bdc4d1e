"""An iterator's state: the next sample number, and what decides the order."""

import copy
import itertools
import json
from collections.abc import Mapping
from typing import Any

from pipeline.base import arguments, hashing, jsonfile
from pipeline.base.errors import UsageError, some
from pipeline.chain.plan import MAX_SAMPLE
from pipeline.sources.source import EpisodeSource

VERSION = 1
_MOST_HASHED = 1 << 28  # episodes, in the search for a source's earlier size: about a second
# Settings at these values are left out, so that a later option with a default keeps old states valid.
_DEFAULTS = {"weights": None, "seed": 0, "sampling": "episode", "shuffle": True}
_MEANINGS = {
    "fingerprint": "the dataset (its fingerprint: episodes, their order or their selection)",
    "starts": "the valid starts (the window's length, stride, offsets, pad or starts)",
    "weights": "the mixture's weights",
}


def make(sample: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    stated = {name: value for name, value in settings.items() if name not in _DEFAULTS or value != _DEFAULTS[name]}
    return {"version": VERSION, "sample": sample, **copy.deepcopy(stated)}


def sample_of(
    state: Mapping[str, Any] | str | bytes, settings: Mapping[str, Any], sources: Mapping[str, EpisodeSource]
) -> int:
    """Returns the state's position, if it continues the stream that these settings give.

    `sources` are by their names in a mixture; a source on its own has the name "".
    """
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
    if missing := {"version", "sample", "fingerprint", "starts"} - state.keys():
        raise UsageError(f"The iterator state lacks {some(sorted(missing))}. Pass what get_state() returned, whole.")
    if extra := state.keys() - settings.keys() - {"version", "sample"}:
        raise UsageError(f"The state has the unknown setting {some(map(repr, extra))}. Upgrade episode-pipeline.")
    sample = arguments.integer("The state's sample", state["sample"], 0)
    if sample > MAX_SAMPLE:
        raise UsageError(f"The state's sample, {sample:,}, is past the last that can be numbered. It is damaged.")
    saved = json.loads(json.dumps({**_DEFAULTS, **state}, default=_plain, skipkeys=True))
    differing = [name for name in settings if saved[name] != settings[name]]
    if {"fingerprint", "sampling"} & set(differing) and "starts" in differing:
        differing.remove("starts")  # they follow from those two
    if differing:
        causes = "; ".join(_difference(name, saved[name], settings[name]) for name in differing)
        advice = _growth_advice(saved["fingerprint"], sources) or "Build the loader as it was"
        raise UsageError(
            f"The state continues another stream. It differs in {causes}. {advice}, or go on in the new order on "
            f"purpose with Loader(..., start_sample={sample})."
        )
    return sample


def _growth_advice(saved: Any, sources: Mapping[str, EpisodeSource]) -> str | None:
    fingerprints = saved if isinstance(saved, dict) else {"": saved}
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
    if isinstance(saved, dict) and isinstance(current, dict):
        sources = sorted(key for key in saved.keys() | current.keys() if saved.get(key) != current.get(key))
        what, saved, current = f"{what} for {some(map(repr, sources))}", saved.get(sources[0]), current.get(sources[0])
    return f"{what}: {saved!r} in the state, {current!r} here"
