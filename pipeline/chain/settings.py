"""All that decides the order of the samples, as a state records it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.base import hashing
from pipeline.sampling.schedule import Phases

PER_SOURCE = ("fingerprint", "starts", "episode_weights", "strides")
_MOST_LISTED = 16  # changes of weights; more are recorded as a digest, so that a state stays small


@dataclass(frozen=True)
class OrderSettings:
    """`sources` has each one's settings by its name, and `shared` those of all.

    A finite stream's rows end in filler from the sample `filler_from` on. Past that, `num_epochs` is part of the order.
    """

    sources: Mapping[str, Mapping[str, Any]]
    phases: Phases
    shared: Mapping[str, Any]
    filler_from: int | None = None
    num_epochs: int | None = None

    @property
    def names(self) -> list[str]:
        return list(self.sources)

    @property
    def is_mixture(self) -> bool:
        return self.names != [""]

    def before(self, sample: int) -> dict[str, Any]:
        """As plain JSON, and without what has played no part up to this sample: later weights, and their sources."""
        past = {first: shares for first, shares in self.phases.items() if first < max(sample, 1)}
        used = sorted({name for shares in past.values() for name in shares})
        weights = {str(first): {name: str(share) for name, share in own.items()} for first, own in past.items()}
        initial, is_alone = weights.pop("0"), used == [""]
        settings: dict[str, Any] = {}
        for setting in PER_SOURCE:
            if values := {name: self.sources[name][setting] for name in used if setting in self.sources[name]}:
                settings[setting] = values[""] if is_alone else values
        if not is_alone:
            settings["weights"] = initial
        if weights:
            is_short = len(weights) <= _MOST_LISTED
            settings["schedule"] = weights if is_short else f"{hashing.make_key(json.dumps(weights)):016x}"
        if self.filler_from is not None and sample > self.filler_from:
            settings["num_epochs"] = self.num_epochs
        return {**settings, **self.shared}
