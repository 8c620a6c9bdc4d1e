"""Looks through the sidecars for their fields. Every JSON file has a say, so no rare key or null is a surprise."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from converters.model import parsing
from converters.model.findings import Finding
from converters.model.format import Description, Format
from converters.model.inputs import Input
from converters.model.options import Options
from converters.model.sidecars import LOGS, Key, Sidecar, SidecarKind, SidecarPlan
from converters.model.tar import is_on_a_disk
from converters.readers.media.cameras import Grouped
from converters.readers.sidecars import files, values
from converters.readers.sidecars.files import Content
from converters.readers.sidecars.values import Seen
from pipeline.base.dtypes import TEXT
from pipeline.base.errors import DataError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import Field

_SAMPLED_LOGS, _SAMPLED_BYTES = 256, 8 << 20
_THREADS, _RUN = 16, 64
_UNNAMED = {".txt": "caption", ".cls": "cls"}

Files = Sequence[tuple[Location, Sidecar]]  # each with its folder


class _Unbound(Options):
    """A format would refuse an option that names a sidecar's field."""

    def bound(self, names: object) -> Options:
        return self


class _Surveyed(NamedTuple):
    key: Key
    field: Field
    has_holes: bool


@dataclass(frozen=True)
class _Known:
    """The types that are not up to the files."""

    options: Options
    stored: Mapping[str, Field]

    def type_of(self, name: str, found: Field) -> Field:
        old, declared = self.stored.get(self.options.new_name(name)), self.options.declared(name)
        if declared:
            return Field(declared.dtype, declared.shape or found.shape, found.per_step)
        return Field(old.dtype, old.shape, old.per_step) if old and old.per_step == found.per_step else found


def describe(
    format: Format[Any], inputs: Sequence[Input], options: Options, stored: Mapping[str, Field]
) -> Description:
    """The format's description, with the sidecars' fields. `stored` are the dataset's, if there is one already."""
    found: Description = format.probe(inputs, _Unbound(**vars(options)))
    episodes = found.episodes if isinstance(found, Grouped) else ()
    cameras = {inputs[number]: camera for _, own in episodes for camera, number in own.items() if camera}
    by_kind = _by_kind(inputs, cameras)
    media = len(episodes) if cameras else sum(len(own.companions) if own.is_folder else 1 for own in inputs)
    known, fields, kinds, holed = _Known(options, stored), dict[str, Field](), [], []
    for kind, own in by_kind.items():
        sample, named = _sample(own) if kind.suffix in LOGS else own, {}
        for key, field, has_holes in _survey(kind, sample, len(own) < media, options):
            if (kind.suffix, key) == (".json", ("caption",)) and _repeats_captions(kind, by_kind):
                continue
            name = name_of(kind, key, {*found.names, *fields})
            fields[name] = known.type_of(name, field)
            named[key] = name, fields[name]
            holed += [name] * has_holes
        namings = sorted({sidecar.naming for _, sidecar in own})
        kinds.append(replace(kind, namings=namings, fields=named, is_sampled=len(sample) < len(own)))
    given = set(map(options.new_name, [*found.names, *fields]))
    blanks = {n: own for n, own in stored.items() if n not in given and not own.per_step and values.has_blank(own)}
    fields |= {name: Field(own.dtype, own.shape, False) for name, own in blanks.items()}
    unseen = {n: Field(own.dtype, own.shape) for n, own in stored.items() if n not in given and _may_be_log(own)}
    if any(kind.is_sampled for kind in kinds):  # --field may name a column that only later logs have
        later = [n for n in options.fields if n not in {*found.names, *fields} and not options.may_describe_result(n)]
        unseen |= {name: parsing.field_type(options.fields[name]) for name in later}
    fields |= unseen
    findings = (
        []
        if by_kind or not options.sidecars
        else [Finding("--sidecars finds no file like NAME.txt beside NAME.mp4 or a photo")]
    )
    if holed := [name for name in [*holed, *blanks] if options.keeps(name)]:
        text = f"Some values of {some(map(repr, holed), 10)} are missing, and are stored as NaN or as empty"
        findings.append(Finding(text, is_harmless=True))
    names = [*found.names, *fields]
    return replace(
        found,
        options=Options(**vars(found.options)).bound(names),
        names=names,
        fields={**found.fields, **fields},
        findings=[*found.findings, *findings],
        rounds_floats=True,  # text does not say how wide its floats are
        sidecars=SidecarPlan(kinds, blanks, list(unseen)),
    )


def _may_be_log(field: Field) -> bool:
    return field.per_step and not field.is_image


def type_in(content: Content, key: Key) -> Field:
    """Of one log's column."""
    seen = Seen()
    for value in content.arrays[key[0]][:1] if content.arrays else values.picked(content.records, key):
        seen.add(value)
    return seen.field(bool(seen.nulls), per_step=True)


def _by_kind(inputs: Sequence[Input], cameras: Mapping[Input, str]) -> dict[SidecarKind, Files]:
    found: dict[tuple[str, str, str], list[tuple[Location, Sidecar]]] = {}
    shared: set[tuple[Location, str]] = set()
    for given in inputs:
        root, camera = given.root, cameras.get(given, "")
        for own in given.sidecars:
            if camera and own.naming.is_shared:
                if (root, own.name) in shared:
                    continue
                shared.add((root, own.name))
            kind = "" if own.naming.is_shared else camera, own.naming.tag, own.naming.suffix.lower()
            found.setdefault(kind, []).append((root, own))
    in_order = sorted(
        found, key=lambda kind: (kind[2] != ".txt", kind[2] not in LOGS, kind)
    )  # of their claims to a name
    return {SidecarKind(*kind): found[kind] for kind in in_order}


def _sample(logs: Files) -> Files:
    by_size = _SAMPLED_BYTES * len(logs) // max(sum(own.stat.size for _, own in logs), 1)
    return logs[:: -(-len(logs) // max(2, min(_SAMPLED_LOGS, by_size)))]


def _contents(own: Files, suffix: str, texts: Sequence[Key] = ()) -> Iterator[Content | None]:
    def run(part: Files) -> list[Content | None]:
        found: list[Content | None] = [None] * len(part)
        for at, (root, sidecar) in enumerate(part):
            with contextlib.suppress(DataError):  # it is refused with its episode
                found[at] = files.parse(files.fetch(root / sidecar.name, suffix), suffix, texts)
        return found

    size = 1 if suffix in LOGS else _RUN
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(own), size * _THREADS):
            parts = [own[at : at + size] for at in range(start, min(start + size * _THREADS, len(own)), size)]
            yield from itertools.chain.from_iterable((map if is_on_a_disk(own[0][0]) else pool.map)(run, parts))


def _survey(kind: SidecarKind, own: Files, lacks_files: bool, options: Options) -> Iterator[_Surveyed]:
    if kind.suffix == ".txt":
        yield _Surveyed(("",), Field(str, (), False), lacks_files)
        return
    is_log, records, arrays = kind.suffix in LOGS, Seen(), dict[str, list[Any]]()
    read = 0
    for content in _contents(own, kind.suffix, declared_texts(kind, options)):
        read += content is not None
        for record in content.records if content else ():
            records.add(record)
        for name, array in content.arrays.items() if content else ():
            arrays.setdefault(name, []).append(values.type_of(array))
    for key, seen in records.leaves():
        # A column that a whole table lacks is a question, not a hole.
        is_sparse = not is_log or kind.suffix in files.JSON_LINES
        has_holes = bool(seen.nulls) or (is_sparse and seen.count < records.count) or (lacks_files and not is_log)
        field = seen.field(has_holes, is_log)
        if is_log and options.is_per_episode(name_of(kind, key)):
            field = Field(field.dtype, (None, *field.shape), False)
        yield _Surveyed(key, field, has_holes)
    for name, types in arrays.items():
        per_step = all(own.shape for own in types) and not options.is_per_episode(name_of(kind, (name,)))
        seen, has_holes = Seen(), not per_step and (lacks_files or len(types) < read)
        seen.types = {own._replace(shape=own.shape[per_step:]) for own in types}
        yield _Surveyed((name,), seen.field(has_holes, per_step), has_holes)


def declared_texts(kind: SidecarKind, options: Options) -> list[Key]:
    prefix = name_of(kind, ("-",)).removesuffix("-")
    return [(n.removeprefix(prefix),) for n, own in options.fields.items() if parsing.field_type(own).dtype == TEXT]


def _repeats_captions(kind: SidecarKind, by_kind: Mapping[SidecarKind, Files]) -> bool:
    """Whether each "caption" in the JSON is that of NAME.txt, as img2dataset writes them."""
    texts = {
        (root, own.media): (root, own) for root, own in by_kind.get(SidecarKind(kind.camera, kind.tag, ".txt"), ())
    }
    beside = [texts.get((root, own.media)) for root, own in by_kind[kind]]
    if None in beside:
        return False
    pairs = zip(_contents(by_kind[kind], ".json"), _contents(list(filter(None, beside)), ".txt"), strict=True)
    return all(str(a.records[0].get("caption") or "").strip() in ("", b.records[0][""]) for a, b in pairs if a and b)


def name_of(kind: SidecarKind, key: Key, taken: Collection[str] = ()) -> str:
    """One that another field has, or that the loader keeps for itself, gets the suffix in front, as in json/video."""
    own = "/".join(key) or ("" if kind.tag else _UNNAMED.get(kind.suffix, "data"))
    name = "/".join(filter(None, [kind.camera, kind.tag, own]))
    while name in taken or name.startswith("_"):
        name = f"{kind.suffix[1:]}/{name}"
    return name
