"""Finds the sidecars of videos and photos by their names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from converters.model.inputs import Input
from converters.model.sidecars import SUFFIXES, Naming, Sidecar, Sidecars, bases
from pipeline.files.location import Location, Stat


def attached(inputs: Sequence[Input], files: Mapping[Location, Mapping[str, Stat | None]]) -> list[Input]:
    """The inputs with their sidecars, out of these `files` by folder."""
    media: dict[Location, list[str]] = {}
    for own in inputs:
        media.setdefault(own.root, []).extend(_media_of(own))
    found: dict[tuple[Location, str], list[Sidecar]] = {}
    for folder, names in media.items():
        for sidecar in _matched(names, files.get(folder, {})):
            found.setdefault((folder, sidecar.media), []).append(sidecar)

    def of(own: Input) -> Sidecars:
        root = own.root
        return Sidecars(sidecar for name in _media_of(own) for sidecar in found.get((root, name), ()))

    return [replace(own, sidecars=of(own)) for own in inputs] if found else list(inputs)


def with_neighbours(inputs: Sequence[Input]) -> list[Input]:
    """A glob such as *.mp4 names no sidecar, so the folders of named files are listed."""
    named = [own for own in inputs if own.named]
    found = dict(
        zip(named, attached(named, {root: root.children() for root in {own.root for own in named}}), strict=True)
    )
    return [found.get(own, own) for own in inputs]


def files_of(given: Input) -> list[Input]:
    root = given.root
    return [Input(root / own.name, own.stat.size, own.stat.stamp, named=False) for own in given.sidecars]


def _media_of(given: Input) -> Iterable[str]:
    return given.companions if given.is_folder else [given.location.name]


def _matched(media: Iterable[str], files: Mapping[str, Stat | None]) -> Iterator[Sidecar]:
    """A sidecar belongs to the longest name that it begins with."""
    wanted = {name: stat for name, stat in sorted(files.items()) if name.lower().endswith(SUFFIXES)}
    owners: dict[str, dict[int, list[str]]] = {}
    for name in media if wanted else ():
        whole, stem, key = bases(name)
        owners.setdefault(whole, {}).setdefault(0, []).append(name)
        owners.setdefault(stem, {}).setdefault(1, []).append(name)
        if stem[len(key) + 1 :][:1].isalpha():  # data.csv is not the log of data.0001.mp4
            owners.setdefault(key, {}).setdefault(2, []).append(name)
    namings: dict[Naming, Naming] = {}  # a million photos share a few
    for name, stat in wanted.items():
        stem, dot, suffix = name.rpartition(".")
        start = stem
        while start and start not in owners:
            start = start.rpartition(".")[0]
        tag = stem[len(start) + 1 :]
        if start and stat and not stat.is_dir and (not tag or tag[0].isalpha()):
            naming = Naming(min(owners[start]), tag, dot + suffix)
            naming = namings.setdefault(naming, naming)
            yield from (Sidecar(name, stat, own, naming) for own in owners[start][naming.base])
