"""Words the schedule with which a changed mixture continues a state."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from pipeline.base import jsonfile
from pipeline.base.errors import some
from pipeline.chain.settings import OrderSettings
from pipeline.sampling.schedule import Phases, Shares, phases_of

SETTINGS = frozenset(("weights", "schedule"))
_LEAD = "To go on with the new weights, each source from where it was"


def advice(saved: Mapping[str, Any], order: OrderSettings) -> str | None:
    """Skipping to the sample would not do: the new weights would put each source at another position of its own."""
    sample = saved["sample"]
    if not sample:
        return "The state is from before the first batch, so start without it."
    if not order.is_mixture:
        return None
    in_force = max(first for first in order.phases if first <= sample)
    coming = {max(first, sample): shares for first, shares in order.phases.items() if first >= in_force}
    past = _past_phases(saved)
    if past is None:
        added = {first: _whole(shares, order.names) for first, shares in coming.items()}
        return f"{_LEAD}, keep the weights and schedule that gave the state, and add to the schedule: {added}."
    phases = phases_of({**past, **coming})
    dropped = sorted({name for shares in past.values() for name in shares} - set(order.names))
    weights = {first: _whole(shares, sorted([*order.names, *dropped])) for first, shares in phases.items()}
    call = f"Mixture(sources, weights={weights.pop(0)}, schedule={weights})"
    return f"{_LEAD}, use {call}.{_about_dropped_sources(dropped)}"


def _past_phases(saved: Mapping[str, Any]) -> Phases | None:
    """None if the state has only a digest of them, or is damaged."""
    try:
        listed = {0: saved["weights"] or {"": 1}, **(saved["schedule"] or {})}
        return {int(at): {name: Fraction(share) for name, share in own.items()} for at, own in listed.items()}
    except (*jsonfile.MALFORMED, ArithmeticError):
        return None


def _whole(shares: Shares, names: Sequence[str]) -> dict[str, int]:
    """Weights that give exactly these shares."""
    scale = math.lcm(*(share.denominator for share in shares.values()))
    return {name: int(shares.get(name, 0) * scale) for name in names}


def _about_dropped_sources(names: Sequence[str]) -> str:
    if "" in names:
        return " The state is of a source on its own, which must have the name '' in `sources`."
    return f" Keep {some(map(repr, names))} in `sources`." if names else ""
