"""`Mixture`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from pipeline.base import arguments
from pipeline.base.errors import UsageError, some
from pipeline.sources.source import EpisodeSource
from pipeline.store.format.fields import Field, check_names


@dataclass(frozen=True)
class Component:
    """One source of a mixture, with its settings. A source on its own is a component without any."""

    name: str
    source: EpisodeSource
    share: Fraction = Fraction(1)
    rename: Mapping[str, str] = field(default_factory=dict)
    fields: tuple[str, ...] | None = None
    transforms: Sequence[Any] = ()
    absent: tuple[str, ...] = ()

    @property
    def stored_names(self) -> dict[str, str]:
        """The stored name of each field, by its name in batches."""
        names = {self.rename.get(name, name): name for name in self.source.fields}
        return {name: stored for name, stored in names.items() if name not in self.absent}

    @property
    def schema(self) -> dict[str, Field]:
        stored = self.source.fields
        return {name: stored[original] for name, original in self.stored_names.items()}


class Mixture:
    """Several sources as one endless stream, each in proportion to its weight (equal by default).

    The other arguments are dicts by source name. `rename` maps stored names to the names that everything else uses.
    `fields` is read in place of the loader's list. `transforms` run before the sources are joined. A field in `absent`
    comes out as zeros with a false mask. `_source` in a batch indexes `names`, which is sorted.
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
    ) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError(f"A mixture needs a dict of at least one source by name, but found {sources!r}.")
        for name, source in sources.items():
            if not isinstance(name, str) or not isinstance(source, EpisodeSource):
                raise UsageError(f"A mixture maps names to EpisodeSources, but found {name!r}: {source!r}.")
        self.names = tuple(sorted(sources))
        settings = {"weights": weights, "rename": rename, "fields": fields, "transforms": transforms, "absent": absent}
        for setting, by_source in settings.items():
            for name in () if by_source is None else arguments.mapping(setting, by_source):
                arguments.choice(f"source in {setting}", name, self.names)
        shares = _shares(dict.fromkeys(sources, 1) if weights is None else weights, self.names)
        self.components = tuple(
            Component(
                name,
                sources[name],
                shares[name],
                _renames(name, sources[name], (rename or {}).get(name, {})),
                arguments.names(fields[name]) if fields and name in fields else None,
                (transforms or {}).get(name, ()),
                arguments.names((absent or {}).get(name, ())),
            )
            for name in self.names
        )

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the samples."""
        return {component.name: float(component.share) for component in self.components}

    def __repr__(self) -> str:
        return f"Mixture({self.weights})"


def components_of(source: EpisodeSource | Mixture) -> tuple[Component, ...]:
    if isinstance(source, Mixture):
        return source.components
    if not isinstance(source, EpisodeSource):
        raise UsageError(f"Expected an EpisodeSource or a Mixture, but found {source!r}. Use EpisodeSource(path).")
    return (Component("", source),)


def _shares(weights: Mapping[str, float], names: Sequence[str]) -> dict[str, Fraction]:
    if missing := [name for name in names if name not in weights]:
        raise UsageError(f"weights lacks {some(map(repr, missing))}. Give every source a positive weight.")
    # As decimals, so that 0.1 : 0.3 is exactly 1 : 3.
    exact = {name: Fraction(repr(arguments.positive(f"The weight of {name!r}", weights[name]))) for name in names}
    return {name: weight / sum(exact.values()) for name, weight in exact.items()}


def _renames(name: str, source: EpisodeSource, rename: Mapping[str, str]) -> dict[str, str]:
    for old in arguments.mapping(f"rename[{name!r}]", rename):
        arguments.choice(f"field of {name!r}", old, source.fields)
    renamed = [rename.get(old, old) for old in source.fields]
    if twice := [new for new in renamed if renamed.count(new) > 1]:
        raise UsageError(f"After renaming, {name!r} has two fields called {twice[0]!r}. Rename the other one too.")
    check_names(dict(zip(renamed, source.fields.values(), strict=True)))
    return dict(rename)
