"""Lines up the columns of a vector, such as a robot's joints, that several datasets name in different orders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from converters.model.inputs import Input
from converters.model.options import Options, matches
from converters.model.refusals import Fix, Question
from converters.readers.lerobot.info import Info
from converters.readers.lerobot.texts import modality
from pipeline.base.errors import some

_SECTIONS = {"state": "observation.state", "action": "action"}  # of GR00T's description, and their usual columns


class Joints(NamedTuple):
    given: Input
    field: str
    labels: list[str]
    names: Any  # as info.json has them


def joints_of(given: Input, info: Info) -> list[Joints]:
    """For each feature that is no image. Without names in info.json, GR00T's slices stand in."""
    slices: dict[str, dict[int, str]] = defaultdict(dict)
    for section, usual in _SECTIONS.items():
        for part, about in modality(given, section).items():
            column = about.get("original_key") or usual
            places = range(info.feature(column).size)[about.get("start") : about.get("end")]
            slices[column] |= {place: f"{part}.{number}" for number, place in enumerate(places)}
    found = []
    for name, own in info.features.items():
        sliced = [slices[name].get(place, str(place)) for place in range(own.size)] if name in slices else []
        found += [] if own.is_visual else [Joints(given, name, _labels(own.names) or sliced, own.names)]
    return found


def _labels(names: Any) -> list[str]:
    """Names come as a list, in nested lists, in groups such as "motors", or each with its place."""
    if isinstance(names, dict):
        has_places = all(isinstance(place, int) for place in names.values())
        groups = {key: _labels(own) for key, own in names.items()}
        flat = [f"{key}.{label}" if len(groups) > 1 else label for key, own in groups.items() for label in own]
        return _labels(sorted(names, key=names.__getitem__)) if has_places else flat
    if isinstance(names, list):
        return [label for own in names for label in _labels(own)]
    return [] if names is None else [str(names).casefold()]


def by_field(joints: Sequence[Joints], options: Options) -> dict[str, list[Joints]]:
    """Those that are kept, by their names in the dataset."""
    fields = defaultdict(list)
    for own in joints:
        if options.keeps(own.field):
            fields[options.new_name(own.field)].append(own)
    return fields


def lined_up(joints: Sequence[Joints], options: Options) -> tuple[dict[str, Any], dict[str, dict[str, list[int]]]]:
    """The names that are true of the result, and by input and field the order that gives the first input's."""
    names: dict[str, Any] = {}
    orders: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for field, each in by_field(joints, options).items():
        first = next((own for own in each if own.labels), each[0])
        if others := [own for own in each if own.labels != first.labels]:
            if not any(own.labels for own in others) or _goes_by_position(field, each, options):
                continue
            for own in others:
                if sorted(own.labels) != sorted(first.labels) or len(set(own.labels)) < len(own.labels):
                    raise _question(first, own, Fix("to leave it out", drop=sorted({joints.field for joints in each})))
                orders[str(own.given)][own.field] = [own.labels.index(label) for label in first.labels]
        if first.names:
            names[field] = first.names
    return names, orders


def _goes_by_position(field: str, each: Sequence[Joints], options: Options) -> bool:
    is_single = all(len(own.labels) <= 1 for own in each)
    return is_single or any(matches(name, options.by_position) for name in options.aliases(field))


def check_splits(splits: Mapping[str, Sequence[Joints]], options: Options) -> None:
    """Each split takes the order of its own first input, and a model is tested on another than it is trained on."""
    firsts: dict[str, Joints] = {}
    for joints in splits.values():
        for field, each in by_field(joints, options).items():
            for own in [own for own in each if own.labels][:1]:
                first = firsts.setdefault(field, own)
                is_turned = own.labels != first.labels and sorted(own.labels) == sorted(first.labels)
                if is_turned and not _goes_by_position(field, each, options):
                    raise _question(first, own, Fix("to line them up in one dataset", merge_splits=True))


def _question(first: Joints, other: Joints, *fixes: Fix) -> Question:
    return Question(
        f"{first.given} names the columns of {first.field!r} {some(first.labels, 16)}, but {other.given} "
        f"{f'names them {some(other.labels, 16)}' if other.labels else 'does not name them'}.",
        fixes=[Fix("if they mean the same, in the same order", by_position=[first.field]), *fixes],
        remedy="Or give them the same names in meta/info.json, each in its own order, and they are lined up.",
    )
