"""Walks the files, globs and folders that the user gave, and lets the formats claim what is theirs."""

import contextlib
import fnmatch
import itertools
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from converters.discovery import sidecars, tars, unclaimed
from converters.discovery.unclaimed import Other
from converters.model.episode import Reader
from converters.model.format import Format
from converters.model.inputs import Folder, Input, identity, natural_key
from converters.model.refusals import BadInput
from converters.model.sidecars import ARRAYS
from converters.readers import dataset, registry
from converters.readers.numpy.format import NUMPY
from pipeline.base.errors import NotFoundError, UsageError
from pipeline.files.location import Location, Stat
from pipeline.files.paths import Paths, locate_all
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import LinkSettings

_DEEPEST_PART = 5  # folders between a dataset and one of its files
_JUNK = ("__MACOSX", "__pycache__")

Formats = Sequence[Format[Any]]


class Claim(NamedTuple):
    input: Input
    format: Format[Any]


class Found(NamedTuple):
    claims: list[Claim]  # in natural order
    others: list[Other]
    root: str  # the deepest directory that holds all inputs
    given: list[Location]  # none for a view
    tars: Sequence[Input] = ()  # those that were searched as folders
    problems: Sequence[BadInput] = ()  # with their members


def find(inputs: Paths | EpisodeSource, out: Location, reader: Reader | None, links: LinkSettings) -> Found:
    if isinstance(inputs, EpisodeSource):
        format, datasets = dataset.of_view(inputs)
        return Found([Claim(own, format) for own in datasets], [], "", [])
    given, formats = locate_all(inputs, links.storage_options), registry.formats(reader)
    if not given:
        raise UsageError("There are no inputs. Pass files, globs or directories.")
    matches = [match for path in given for match in _matches(path)]
    named: dict[Location, dict[str, Stat]] = {}
    for location, stat in matches:
        if not stat.is_dir:
            named.setdefault(location.parent, {})[location.name] = stat
    groups = [(place / min(files), _named_files(place, files, formats)) for place, files in named.items()]
    groups += [(place, _walk(place, formats, identity(out), ())) for place, stat in matches if stat.is_dir]
    unique: dict[str, Claim | Other] = {}
    cleared: set[Location] = set()
    for place, group in groups:
        found = list(group)
        if not any(isinstance(each, Claim) and each.format.owns for each in found):
            _refuse_part(place, formats, cleared)
        for each in found:
            # A linked folder gives the same files twice. Links to one file under two names are two inputs.
            own = each.input
            kind = each.format.name if isinstance(each, Claim) else ""  # a folder may hold arrays and a preview
            unique.setdefault(identity(own.root) + (f"//{kind}" if own.is_folder else f"/{own.location.name}"), each)
    every, shards, problems = _with_members(list(unique.values()), formats)
    ordered = sorted(_with_sidecars(every), key=lambda each: natural_key(str(each.input)))
    root = _common_root([place.path if stat.is_dir else place.parent.path for place, stat in matches])
    claims = [Claim(replace(e.input, links=links), e.format) for e in ordered if isinstance(e, Claim)]
    return Found(claims, [e for e in ordered if isinstance(e, Other)], root, given, shards, problems)


def _with_members(
    found: list[Claim | Other], formats: Formats
) -> tuple[list[Claim | Other], list[Input], list[BadInput]]:
    """Searches tars as folders. An unnamed one beside other inputs is likely what those were unpacked from."""
    has_others = any(isinstance(each, Claim) and not each.input.is_weak for each in found)
    archives = [each for each in found if isinstance(each, Other) and (each.input.named or not has_others)]
    shards = sorted((own.input for own in archives if own.kind == unclaimed.TAR), key=lambda own: natural_key(str(own)))
    if not shards:
        return found, [], []
    plain = {str(own).rpartition(".tar")[0].removesuffix(".plain") for own in shards}
    packed = [own for own in archives if own.kind == unclaimed.PACKED_TAR]
    if packed := [own for own in packed if unclaimed.without_tar_suffix(str(own.input)) not in plain]:
        raise packed[0].refusal()
    opened, problems = set(shards), []
    found = [each for each in found if each.input not in opened]
    found = [Other(e.input, unclaimed.SIDE) if _stem(e.input) in plain and isinstance(e, Other) else e for e in found]
    for tar, own in tars.listed(shards):
        found += _walk(tar.root, formats, "", ())
        problems += own
    if stored := [e.input for e in found if isinstance(e, Claim) and dataset.is_stored(e.format) and e.input.is_in_tar]:
        raise UsageError(f"{stored[0]} is a converted dataset inside a tar. Unpack it with tar -xf.")
    return found, shards, problems


def _stem(file: Input) -> str:
    """Beside 00000.tar, 00000.parquet is its index and 00000.tar.gz what it came from."""
    return unclaimed.without_tar_suffix(str(file)).removesuffix(".parquet")


def _with_sidecars(found: list[Claim | Other]) -> list[Claim | Other]:
    """Gives videos and photos their sidecars, which are then nothing by themselves."""
    media = [each for each in found if isinstance(each, Claim) and "sidecars" in each.format.accepts]
    if not media:
        return found
    rest = [each for each in found if isinstance(each, Other) or "sidecars" not in each.format.accepts]
    files: dict[Location, dict[str, Stat]] = {}
    for own in (each.input for each in rest if not each.input.is_folder):
        files.setdefault(own.root, {}).update(own.companions, **{own.location.name: Stat(False, own.size, own.stamp)})
    inputs = sidecars.attached([each.input for each in media], files)
    taken = {f"{own.root}/{name}" for own in inputs for name in own.beside}
    # Images and animations may be the previews of arrays, which then stay inputs until the options say otherwise.
    videos = (own for own in inputs if own.is_in_tar or not (own.is_folder or own.is_weak))
    with_arrays = {own.root for own in videos if any(name.lower().endswith(ARRAYS) for name in own.beside)}
    kept: list[Claim | Other] = [Claim(own, each.format) for own, each in zip(inputs, media, strict=True)]
    for each in rest:
        if isinstance(each, Claim) and each.format is NUMPY and each.input.root in with_arrays:
            kept += [Other(file, unclaimed.SIDE) for file in each.input.files if str(file) not in taken]
        elif isinstance(each, Claim) or str(each.input) not in taken:
            kept.append(each)
    return kept


def _folder(place: Location, children: Mapping[str, Stat | None], **how: Any) -> Folder:
    files = {name: stat for name, stat in sorted(children.items()) if stat and not stat.is_dir}
    # A .spec is a valid TFRecord, but holds no episode.
    hidden = {name: files.pop(name) for name in list(files) if name.startswith(".") or name.lower().endswith(".spec")}
    folders = tuple(name for name, stat in sorted(children.items()) if stat and stat.is_dir)
    return Folder(place, files, folders, hidden, **how)


def _named_files(place: Location, files: Mapping[str, Stat], formats: Formats) -> Iterator[Claim | Other]:
    claims, rest = _claimed(_folder(place, files, has_named_files=True), formats)
    yield from claims
    yield from _sorted_out(rest, formats)


def _walk(place: Location, formats: Formats, out: str, above: tuple[str, ...]) -> Iterator[Claim | Other]:
    if (own := identity(place)) in above or (own == out and above):
        return
    children = place.children()
    claims, rest = _claimed(_folder(place, children, named=not above), formats)
    yield from claims
    if claims and _is_whole(claims[-1]):
        yield from unclaimed.inside(rest) if claims[-1].input.companions else ()
        return
    if broken := [name for name, stat in children.items() if stat is None and not name.startswith(".")]:
        raise NotFoundError(f"{place / broken[0]} is a link to nothing. Restore its target, or remove it.")
    yield from _sorted_out(rest, formats)
    for name in rest.folders:
        if name.startswith(".") or name in _JUNK:
            yield Other(Input(place / name, 0, "", named=False, is_folder=True), unclaimed.SIDE)
        else:
            yield from _walk(place / name, formats, out, (*above, own))


def _is_whole(claim: Claim) -> bool:
    """Whether nothing else in its folder can be an input."""
    return claim.input.is_folder and claim.format.is_self_contained


def _claimed(folder: Folder, formats: Formats) -> tuple[list[Claim], Folder]:
    """The claims, and the folder without what they hold."""
    claims: list[Claim] = []
    for format in formats:
        if not (inputs := list(format.recognise(folder))):
            continue
        claims += [Claim(own, format) for own in inputs]
        taken = {path.partition("/")[0] for own in inputs for path in own.companions}
        taken |= {own.location.name for own in inputs if not own.is_folder}
        files = {name: stat for name, stat in folder.files.items() if name not in taken}
        folder = replace(folder, files=files, folders=tuple(name for name in folder.folders if name not in taken))
        if _is_whole(claims[-1]):
            break
    return claims, folder


def _sorted_out(folder: Folder, formats: Formats) -> Iterator[Claim | Other]:
    """A file that is named like a format's goes to that, which then says what is wrong with it."""
    for other in unclaimed.of(folder):
        name = other.input.location.name.lower()
        hints = [(own, hint) for own in formats if own.name_hint and (hint := re.search(own.name_hint, name))]
        # A cut-off .npz looks like any zip, but tfrecords.tar is no TFRecord.
        is_damaged = hints and (
            other.kind == unclaimed.UNKNOWN or (other.is_foreign and hints[0][1].end() == len(name))
        )
        yield Claim(other.input, hints[0][0]) if is_damaged else other


def _refuse_part(given: Location, formats: Formats, cleared: set[Location]) -> None:
    """Another format would take a folder or file from inside a dataset for all there is."""
    part = given
    for _ in range(_DEEPEST_PART):
        if part in cleared or part.parent.path.endswith(("/", ":")):
            return
        cleared.add(part)
        for format in formats:
            with contextlib.suppress(OSError):  # the user may have no right to look above the input
                if format.owns and format.owns(part.parent, part.name):
                    raise UsageError(
                        f"{given} is only a part of {part.parent}, and {format.name} are read whole. Pass "
                        f"{shlex.quote(part.parent.path)} as the input in its place, with --keep to choose fields."
                    )
        part = part.parent


def _common_root(paths: list[str]) -> str:
    levels = zip(*(path.split("/") for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return "/".join(names[0] for names in shared)


def _matches(given: Location) -> list[tuple[Location, Stat]]:
    if matches := list(_glob(given)):
        return matches
    raise NotFoundError(f"{given} does not exist, and matches no file. Check the path.")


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
