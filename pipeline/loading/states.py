"""An iterator's state: the next sample number, and what decides the order."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from pipeline.base import arguments, jsonfile, limits
from pipeline.base.errors import UsageError, some
from pipeline.chain.settings import OrderSettings
from pipeline.loading import mismatch
from pipeline.sources.source import EpisodeSource

VERSION = 1
_REQUIRED = {"version", "sample", "fingerprint", "starts"}
# Settings at these values are left out, so that a later option with a default keeps old states valid.
_DEFAULTS = {
    **dict.fromkeys(("weights", "schedule", "episode_weights", "strides", "global_batch_size", "window", "num_epochs")),
    "seed": 0,
    "sampling": "episode",
    "shuffle": True,
}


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
    if differences := mismatch.differences(saved, _DEFAULTS | order.before(sample)):
        causes = "; ".join(differences.values())
        advice = mismatch.advice(saved, order, sources, differences.keys())
        raise UsageError(f"The state continues another stream. It differs in {causes}. {advice}")
    return sample


def as_mapping(state: Mapping[str, Any] | str | bytes) -> Mapping[str, Any]:
    """Of a loader or of an `Alternate`."""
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
    return state


def _parsed(given: Mapping[str, Any] | str | bytes) -> dict[str, Any]:
    """As plain JSON, with every setting."""
    if "loaders" in (state := as_mapping(given)):
        raise UsageError("This is the state of an Alternate. Restore it there, or pass state['loaders'][name].")
    if missing := _REQUIRED - state.keys():
        raise UsageError(f"The iterator state lacks {some(sorted(missing))}. Pass what get_state() returned, whole.")
    if extra := state.keys() - _REQUIRED - _DEFAULTS.keys():
        raise UsageError(f"The state has the unknown setting {some(map(repr, extra))}. Upgrade episode-pipeline.")
    sample = arguments.integer("The state's sample", state["sample"], 0)
    if sample > limits.SAMPLES:
        raise UsageError(f"The state's sample, {sample:,}, is past the last that can be numbered. It is damaged.")
    return {**json.loads(json.dumps({**_DEFAULTS, **state}, default=_plain, skipkeys=True)), "sample": sample}


def _plain(value: Any) -> Any:
    """For what JSON lacks: a checkpoint library may give back arrays, and mappings of its own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else repr(value)
