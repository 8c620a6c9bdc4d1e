"""The names of a vector's dimensions, such as a robot's joints, which the attribute `names` has by field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.base.dtypes import ValueType
from pipeline.base.errors import some

NAMES = "names"


def by_field(attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    """A user's attribute of this name may be anything."""
    names = attributes.get(NAMES)
    return names if isinstance(names, Mapping) else {}


def names_of(attributes: Mapping[str, Any], name: str, field: ValueType) -> tuple[str, ...]:
    """Empty unless the field is a vector with a name for each dimension. An image's `names` are those of its axes."""
    names = _flat(by_field(attributes).get(name))
    return names if field.shape == (len(names),) and len(set(names)) == len(names) else ()


def agreed(attributes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """By field, the names on which all agree who have any. A combination keeps them, to be checked in the next."""
    stated: dict[str, dict[tuple[str, ...], Any]] = {}
    for own in attributes:
        for field, names in by_field(own).items():
            if _flat(names):
                stated.setdefault(field, {}).setdefault(_flat(names), names)
    return {field: names for field, ways in stated.items() if len(ways) == 1 for names in ways.values()}


def _flat(given: Any) -> tuple[str, ...]:
    """They come as a list, as lists by group such as {"motors": [...]}, or as each name's place."""
    if isinstance(given, Mapping):
        has_places = all(isinstance(place, int) for place in given.values())
        given = sorted(given, key=given.__getitem__) if has_places else list(given.values())
    if isinstance(given, list | tuple):
        return tuple(name for item in given for name in _flat(item))
    return (given,) if isinstance(given, str) else ()


def are_in_another_order(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Other robots may have other joints, or more of them. Only those that both name can disagree."""
    first, second = ([name.casefold() for name in names] for names in (ours, theirs))
    if len(first) == len(second):
        return any(name != other and name in second for name, other in zip(first, second, strict=True))
    return [name for name in first if name in second] != [name for name in second if name in first]


def disagreement(field: str, named: Iterable[tuple[str, Sequence[str]]]) -> str | None:
    """Words the first pair whose orders differ. `named` has each owner, and its names for the field's dimensions."""
    owners: dict[tuple[str, ...], str] = {}
    for owner, names in named:
        for earlier, first in () if tuple(names) in owners else owners.items():
            if are_in_another_order(earlier, names):
                return (
                    f"The dimensions of {field!r} are in another order in {owner} ({some(names, 16)}) than in {first} "
                    f"({some(earlier, 16)})."
                )
        owners.setdefault(tuple(names), owner)
    return None
