"""How a record becomes an episode: a column for each field, fitted to a sample of the records."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix, Question, bad_input
from converters.readers.media.embedded import Embedded
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field

H = TypeVar("H", bound=Hashable)
T = TypeVar("T")

Features = dict[str, Any]  # what a record holds, by field name and in the fields' order


class FeatureReader(NamedTuple):
    """`read` takes the field's name, its feature, its type, and the number of steps if that is known by then."""

    field: Field
    read: Callable[[str, Any, Field, Any], Any]
    is_typed: bool = True  # if not, `field` only tells whether it is per step


@dataclass(frozen=True)
class RecordLayout:
    """`split` gives a parsed record's features and its number of steps. With None, the first column tells that."""

    columns: Mapping[str, FeatureReader]
    options: Options
    split: Callable[[Any, Options], tuple[Features, int | None]]
    others_lack: str = "other records lack"

    def decode(self, parsed: Any) -> tuple[Episode, list[Finding]]:
        features, steps = self.split(parsed, self.options)
        if features.keys() != self.columns.keys():
            self._check_names(features)
        episode, errors = Episode({}), {}
        videos: dict[str, Embedded] = {}
        for name, (field, read, _) in self.columns.items():
            if name not in features:
                continue
            try:
                value = read(name, features[name], field, steps)
            except DataError as error:
                errors[name] = error
                continue
            if isinstance(value, Embedded):
                videos[name], value = value, value.frames if field.per_step else np.asarray(value.frames)
            (episode.steps if field.per_step else episode.metadata)[name] = value
            if steps is None and field.per_step:
                steps = len(value)
        refuse(errors, self.options)
        return _with_rate(episode, videos, self.options) if videos else (episode, [])

    def _check_names(self, found: Features) -> None:
        if missing := [name for name in self.columns if name not in found and self.options.needs(name)]:
            raise BadInput(f"it lacks {some(map(repr, missing))}, which other records have.", fixes=[_drop(missing)])
        if extra := [name for name in found if name not in self.columns and self.options.needs(name)]:
            raise BadInput(f"it has {some(map(repr, extra))}, which {self.others_lack}.", fixes=[_drop(extra)])


def _drop(names: list[str]) -> Fix:
    return Fix("to do without", drop=names)


def refuse(errors: Mapping[str, DataError], options: Options) -> None:
    """Raises the first of these fields' errors, unless the conversion can do without them all."""
    if bad := list(filter(options.needs, errors)):
        first = bad_input(errors[bad[0]], "")
        raise BadInput(first.problem, fixes=[*first.fixes, _drop(bad)]) from errors[bad[0]]


def _with_rate(episode: Episode, videos: Mapping[str, Embedded], options: Options) -> tuple[Episode, list[Finding]]:
    rates = {video.fps for name, video in videos.items() if name in episode.steps}
    kept = filter(options.keeps, videos)
    losses = [own._replace(text=f"in {name!r}, {own.text}") for name in kept for own in videos[name].findings]
    return replace(episode, fps=rates.pop() if len(rates) == 1 else None), losses


def commonest(values: Iterable[H]) -> H:
    """A majority decides, so that one bad sample is reported as bad and does not set the rule."""
    return Counter(values).most_common(1)[0][0]


def mostly(votes: Iterable[object]) -> bool:
    return sum(1 if vote else -1 for vote in votes) > 0


def by_name(samples: Sequence[Features]) -> dict[str, list[Any]]:
    """The features that most samples have, each with its values."""
    found: dict[str, list[Any]] = {}
    for sample in samples:
        for name, feature in sample.items():
            found.setdefault(name, []).append(feature)
    return {name: own for name, own in found.items() if 2 * len(own) >= len(samples)}


def readable(read: Callable[[Any], T], samples: Sequence[Any]) -> list[T]:
    """Passes over bad samples, which are reported with their records when those are read. It raises if all are."""
    found, errors = [], []
    for sample in samples:
        try:
            found.append(read(sample))
        except DataError as error:
            errors.append(error)
    if errors and not found:
        raise errors[0]
    return found


def fitted(names: Iterable[str], fit: Callable[[str], T], options: Options) -> dict[str, T]:
    """What `fit` makes of each name. A dropped field that it cannot make out is left out."""
    found, questions = {}, []
    for name in names:
        try:
            found[name] = fit(name)
        except Question as question:
            questions += [question] * options.needs(name)
        except DataError as error:
            refuse({name: error}, options)
    _ask(questions)
    return found


def _ask(questions: Sequence[Question]) -> None:
    """Raises the first question, together with those that have the same answers, so that one fix serves them all."""
    kinds = [[(fix.purpose, fix.has_placeholder) for fix in question.fixes] for question in questions]
    if alike := [question for question, kind in zip(questions, kinds, strict=True) if kind == kinds[0]]:
        each = zip(*(question.fixes for question in alike), strict=True)
        fixes = [Fix(*kind, **reduce(Fix.then, own).options) for kind, own in zip(kinds[0], each, strict=True)]
        raise Question(" ".join(question.problem for question in alike[:8]), fixes=fixes)
