"""Finds the input files in files, globs and directories, and sets side files apart."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from converters.discovery.kinds import kind_of
from converters.model.inputs import InputFile, natural_key
from converters.readers.tables import dataset
from pipeline.base.errors import NotFoundError, UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location, Stat
from pipeline.store.toolkit import is_dataset


class Found(NamedTuple):
    files: list[InputFile]
    side_files: list[str]
    root: str  # the deepest directory that holds all inputs


class _Candidate(NamedTuple):
    location: Location
    stat: Stat
    named: bool


def find(inputs: Sequence[Location], out: Location | None) -> Found:
    if not inputs:
        raise UsageError("There are no inputs. Pass files, globs or directories.")
    candidates: dict[str, _Candidate] = {}
    side: list[str] = []
    roots = []
    for location, stat in itertools.chain.from_iterable(map(_matches, inputs)):
        roots.append(location.path if stat.is_dir else location.parent.path)
        for file, file_stat in _walk(location, out, side, ()) if stat.is_dir else [(location, stat)]:
            candidate = _Candidate(file, file_stat, named=file == location)
            candidates.setdefault(_identity(file / "" if file_stat.is_dir else file), candidate)
    plain = [candidate for candidate in candidates.values() if not candidate.stat.is_dir]
    files = _with_kinds(plain, side, threads=1 if isinstance(inputs[0], Local) else 32)
    files = _with_datasets(files, [candidate for candidate in candidates.values() if candidate.stat.is_dir], side)
    return Found(files, sorted(set(side), key=natural_key), _common_root(roots))


def _matches(given: Location) -> list[tuple[Location, Stat]]:
    if matches := list(_glob(given)):
        return matches
    raise NotFoundError(f"{given} does not exist, and matches no file. Check the path.")


def _with_kinds(candidates: list[_Candidate], side: list[str], threads: int) -> list[InputFile]:
    """The input files in natural order. Side files are added to `side`."""
    with ThreadPoolExecutor(threads) as pool:
        kinds = list(pool.map(lambda candidate: kind_of(candidate.location, candidate.stat.size), candidates))
    files = []
    for (location, stat, named), kind in zip(candidates, kinds, strict=True):
        if kind == "side":
            side.append(location.path)
        else:
            files.append(InputFile(location, stat.size, stat.stamp, kind, named))
    return sorted(files, key=lambda file: natural_key(file.location.path))


def _with_datasets(files: list[InputFile], datasets: list[_Candidate], side: list[str]) -> list[InputFile]:
    """A dataset that lies among other inputs is likely their earlier output, so it counts only if it is named."""
    has_data = any(file.kind and (file.is_frame or not file.may_be_frame) for file in files)
    side += [location.path for location, _, named in datasets if has_data and not named]
    chosen = [dataset.as_input(location, named) for location, _, named in datasets if named or not has_data]
    if chosen and not has_data:
        side += map(str, files)
        files = []
    return sorted(files + chosen, key=lambda file: natural_key(file.location.path))


def _common_root(paths: list[str]) -> str:
    levels = zip(*(path.split("/") for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "/".join(names[0] for names in shared)


def _identity(file: Location) -> str:
    # A linked directory gives the same files twice. Links to one file under two names are two inputs.
    return f"{os.path.realpath(file.parent.path)}/{file.name}" if isinstance(file, Local) else file.path


def _walk(
    directory: Location, out: Location | None, side: list[str], above: tuple[str, ...]
) -> Iterator[tuple[Location, Stat]]:
    """The files in a directory. A dataset comes as a whole."""
    own = _identity(directory / "")
    if own in above or (out is not None and own == _identity(out / "") and above):
        return
    children = directory.children()
    if is_dataset(children):
        yield directory, Stat(True, 0, "")
        return
    for name, stat in sorted(children.items()):
        if name.startswith(".") or name in ("__MACOSX", "__pycache__"):
            side.append((directory / name).path)
        elif stat is None:
            raise NotFoundError(f"{directory / name} is a link to nothing. Restore its target, or remove it.")
        elif stat.is_dir:
            yield from _walk(directory / name, out, side, (*above, own))
        else:
            yield directory / name, stat


def _glob(pattern: Location) -> Iterator[tuple[Location, Stat]]:
    """Matches one part of the path at a time, taking a part literally where it exists as it is."""
    if stat := pattern.stat():
        yield pattern, stat
        return
    if not re.search(r"[*?\[]", pattern.path):
        return
    for parent, _ in _glob(pattern.parent):
        if pattern.name == "**":
            yield from _folders(parent, 64)
            continue
        children = {name: stat for name, stat in parent.children().items() if stat}
        names = [pattern.name] if pattern.name in children else fnmatch.filter(children, pattern.name)
        yield from ((parent / name, children[name]) for name in names if name[0] != "." or pattern.name[0] == ".")


def _folders(directory: Location, depth: int) -> Iterator[tuple[Location, Stat]]:
    yield directory, Stat(True, 0, "")
    for name, stat in directory.children().items():
        if depth and stat and stat.is_dir and not name.startswith("."):
            yield from _folders(directory / name, depth - 1)
