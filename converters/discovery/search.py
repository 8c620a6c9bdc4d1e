"""Finds the input files in files, globs and directories, and sets side files apart."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from converters.discovery import claims
from converters.discovery.kinds import kind_of
from converters.model.inputs import InputFile, natural_key
from converters.readers.tables import dataset
from converters.readers.whole.reader import Claim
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
    claim: Claim | None = None  # of a reader that takes it as a whole


def find(inputs: Sequence[Location], out: Location | None) -> Found:
    if not inputs:
        raise UsageError("There are no inputs. Pass files, globs or directories.")
    candidates: dict[str, _Candidate] = {}
    side: list[str] = []
    roots = []
    parts = claims.Parts()
    for location, stat in itertools.chain.from_iterable(map(_matches, inputs)):
        roots.append(location.path if stat.is_dir else location.parent.path)
        for candidate in _walk(location, out, side, ()) if stat.is_dir else [_file(location, stat, named=True)]:
            if not candidate.claim and not candidate.stat.is_dir:
                parts.refuse(location)
            place = candidate.claim.inputs[0].location if candidate.claim else candidate.location
            is_dir = candidate.stat.is_dir or place != candidate.location
            candidates.setdefault(_identity(place / "" if is_dir else place), candidate)
    unclaimed = [candidate for candidate in candidates.values() if not candidate.claim]
    plain = [candidate for candidate in unclaimed if not candidate.stat.is_dir]
    files = _with_kinds(plain, side, threads=1 if isinstance(inputs[0], Local) else 32)
    files = _with_claims(files, [candidate.claim for candidate in candidates.values() if candidate.claim], side)
    files = _with_datasets(files, [candidate for candidate in unclaimed if candidate.stat.is_dir], side)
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
    for (location, stat, named, _), kind in zip(candidates, kinds, strict=True):
        if kind == "side":
            side.append(location.path)
        else:
            files.append(InputFile(location, stat.size, stat.stamp, kind, named))
    return sorted(files, key=lambda file: natural_key(file.location.path))


def _with_claims(files: list[InputFile], found: list[Claim], side: list[str]) -> list[InputFile]:
    """Beside whole datasets, a file of no known kind cannot be a damaged one of them."""
    if not found:
        return files
    if named := [file for file in files if file.named and not file.kind]:
        raise UsageError(f"{named[0]} is not of the same kind as {found[0].inputs[0]}. Leave it out.")
    side += [str(file) for file in files if not file.kind]
    side += [path for claim in found for path in claim.side_files]
    return [file for file in files if file.kind] + [file for claim in found for file in claim.inputs]


def _with_datasets(files: list[InputFile], datasets: list[_Candidate], side: list[str]) -> list[InputFile]:
    """A dataset that lies among other inputs is likely their earlier output, so it counts only if it is named."""
    has_data = any(file.kind and (file.is_frame or not file.may_be_frame) for file in files)
    side += [location.path for location, _, named, _ in datasets if has_data and not named]
    chosen = [dataset.as_input(location, named) for location, _, named, _ in datasets if named or not has_data]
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


def _file(location: Location, stat: Stat, named: bool) -> _Candidate:
    return _Candidate(location, stat, named, claims.of_file(location, named))


def _walk(directory: Location, out: Location | None, side: list[str], above: tuple[str, ...]) -> Iterator[_Candidate]:
    """The files in a directory. A dataset comes as a whole."""
    own = _identity(directory / "")
    if own in above or (out is not None and own == _identity(out / "") and above):
        return
    children = directory.children()
    claim = None if is_dataset(children) else claims.of_directory(directory, children, named=not above)
    if claim or is_dataset(children):
        yield _Candidate(directory, Stat(True, 0, ""), not above, claim)
        return
    for name, stat in sorted(children.items()):
        if name.startswith(".") or name in ("__MACOSX", "__pycache__"):
            side.append((directory / name).path)
        elif stat is None:
            raise NotFoundError(f"{directory / name} is a link to nothing. Restore its target, or remove it.")
        elif stat.is_dir:
            yield from _walk(directory / name, out, side, (*above, own))
        else:
            yield _file(directory / name, stat, named=False)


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
