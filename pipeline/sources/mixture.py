"""`Mixture`."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from pipeline.base import arguments, limits
from pipeline.base.errors import UsageError, some
from pipeline.base.types import Array
from pipeline.sampling.schedule import Phases, Shares, phases_of
from pipeline.sampling.window import Window, as_window
from pipeline.sources.source import EpisodeSource
from pipeline.store.format.fields import Field, check_names


@dataclass(frozen=True)
class Component:
    """One source of a mixture, with its settings. A source on its own is a component without any."""

    name: str
    source: EpisodeSource
    rename: Mapping[str, str] = field(default_factory=dict)
    fields: tuple[str, ...] | None = None
    transforms: Sequence[Any] = ()
    absent: tuple[str, ...] = ()
    window: Window | None = None  # in place of the loader's

    @property
    def stored_names(self) -> dict[str, str]:
        """The stored name of each field, by its name in batches."""
        names = {self.rename.get(name, name): name for name in self.source.fields}
        return {name: stored for name, stored in names.items() if name not in self.absent}

    @property
    def schema(self) -> dict[str, Field]:
        stored = self.source.fields
        return {name: stored[original] for name, original in self.stored_names.items()}

    def rates_for(self, window: Window) -> Array | None:
        """The episodes' steps per second, if the window needs them."""
        if window.fps is None:
            return None
        rates = self.source.fps
        if (unknown := np.isnan(rates) & (self.source.lengths > 0)).any():
            raise UsageError(
                f"Window(fps=...) needs every episode's rate, but {unknown.sum():,} of the {len(rates):,} in "
                f"{self.source.path} have none. Give them one with `episodes convert DATASET --out NEW --fps RATE` "
                "or the writer's fps=, keep the others with source.select(np.isfinite(source.fps)), or use a stride. "
                f"The first is {self.source.table.name_of(int(unknown.argmax()))}."
            )
        return np.nan_to_num(rates)


class Mixture:
    """Several sources as one endless stream, each in proportion to its weight.

        pipeline.Mixture({"web": web, "robot": robot}, {"web": 1, "robot": 0}, schedule={10**6: {"web": 1, "robot": 3}})

    A batch's `_source` has each row's index in `mixture.names`, which is sorted.

    Args:
        sources: An `EpisodeSource` by name.
        weights: By source, its relative share of the samples. The default is equal shares.
        rename: By source, the names that everything else is to use, by stored name.
        fields: By source, what to read in place of the loader's `fields`.
        transforms: By source, transforms that run before the sources' rows are joined.
        absent: By source, fields that it lacks. They come out as zeros, with a false mask.
        schedule: By sample number, the weights from that sample on. Every source goes on from where it was.
        windows: By source, a window in place of the loader's.
    """

    def __init__(
        self,
        sources: Mapping[str, EpisodeSource],
        weights: Mapping[str, float] | None = None,
        *,
        rename: Mapping[str, Mapping[str, str]] | None = None,
        fields: Mapping[str, Iterable[str]] | None = None,
        transforms: Mapping[str, Sequence[Any]] | None = None,
        absent: Mapping[str, Iterable[str]] | None = None,
        schedule: Mapping[int, Mapping[str, float]] | None = None,
        windows: Mapping[str, int | Window] | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError(f"A mixture needs a dict of at least one source by name, but found {sources!r}.")
        for name, source in sources.items():
            if not isinstance(name, str) or not isinstance(source, EpisodeSource):
                raise UsageError(f"A mixture maps names to EpisodeSources, but found {name!r}: {source!r}.")
        self.names = tuple(sorted(sources))
        settings = {"rename": rename, "fields": fields, "transforms": transforms, "absent": absent, "windows": windows}
        for setting, by_source in settings.items():
            for name in () if by_source is None else arguments.mapping(setting, by_source):
                arguments.choice(f"source in {setting}", name, self.names)
        initial = shares_of("weights", dict.fromkeys(sources, 1) if weights is None else weights, self.names)
        self.phases = phases_of({0: initial, **_changes({} if schedule is None else schedule, self.names)})
        self.components = tuple(
            Component(
                name,
                sources[name],
                _renames(name, sources[name], (rename or {}).get(name, {})),
                arguments.names(fields[name]) if fields and name in fields else None,
                (transforms or {}).get(name, ()),
                arguments.names((absent or {}).get(name, ())),
                as_window(windows[name]) if windows and name in windows else None,
            )
            for name in self.names
        )

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the samples, before the schedule changes it."""
        return {name: float(self.phases[0].get(name, 0)) for name in self.names}

    def __repr__(self) -> str:
        return f"Mixture({self.weights})"


def components_of(source: EpisodeSource | Mixture) -> tuple[Component, ...]:
    if isinstance(source, Mixture):
        return source.components
    if not isinstance(source, EpisodeSource):
        raise UsageError(f"Expected an EpisodeSource or a Mixture, but found {source!r}. Use EpisodeSource(path).")
    return (Component("", source),)


def phases_in(source: EpisodeSource | Mixture) -> Phases:
    return source.phases if isinstance(source, Mixture) else {0: {"": Fraction(1)}}


def _changes(schedule: Any, names: Sequence[str]) -> Phases:
    changes = {}
    for given, weights in arguments.mapping("schedule", schedule).items():
        sample = arguments.integer("A sample in schedule", given, 0)
        if sample > limits.SAMPLES:
            raise UsageError(f"The schedule's sample {sample:,} is past the last that can be numbered.")
        changes[sample] = shares_of(f"schedule[{sample}]", weights, names)
    return changes


def shares_of(setting: str, weights: Mapping[str, float], names: Sequence[str]) -> Shares:
    for name in arguments.mapping(setting, weights):
        arguments.choice(f"source in {setting}", name, names)
    if missing := [name for name in names if name not in weights]:
        raise UsageError(f"{setting} lacks {some(map(repr, missing))}. Give every source a weight, which may be 0.")
    exact = {name: _weight(name, weights[name]) for name in names}
    if not (total := sum(exact.values())):
        raise UsageError(f"All of {setting} are 0. Give at least one source a positive weight.")
    return {name: weight / total for name, weight in exact.items() if weight}


def _weight(name: str, given: Any) -> Fraction:
    what = f"The weight of {name!r}"
    # As a decimal, so that 0.1 : 0.3 is exactly 1 : 3.
    check = arguments.integer if isinstance(given, numbers.Integral) else arguments.real
    if (weight := Fraction(repr(check(what, given)))) < 0:
        raise UsageError(f"{what} must be positive or 0, but is {given!r}.")
    return weight


def _renames(name: str, source: EpisodeSource, rename: Mapping[str, str]) -> dict[str, str]:
    for old in arguments.mapping(f"rename[{name!r}]", rename):
        arguments.choice(f"field of {name!r}", old, source.fields)
    renamed = [rename.get(old, old) for old in source.fields]
    if twice := [new for new in renamed if renamed.count(new) > 1]:
        raise UsageError(f"After renaming, {name!r} has two fields called {twice[0]!r}. Rename the other one too.")
    check_names(dict(zip(renamed, source.fields.values(), strict=True)))
    return dict(rename)
