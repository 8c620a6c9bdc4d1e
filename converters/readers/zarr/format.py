"""Zarr replay buffers, as folders or zips: arrays under `data/` with a row per step, and `meta/episode_ends`."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from converters.model.episode import PIECE_BYTES, Episode
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Format, Item, Unit
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput, Fix, Question, unknown_layout
from converters.readers import packing
from converters.readers.metadata import described
from converters.readers.several import shared_attributes, shared_names
from converters.readers.tables.table import plain
from converters.readers.units import shares, units_of
from converters.readers.zarr import absent
from converters.readers.zarr.array import ChunkReader, ZarrArray, describe
from converters.readers.zarr.store import GROUP_FILES, ZarrStore, opened
from pipeline.base import limits
from pipeline.base.errors import DataError, some
from pipeline.files.location import Location

ENDS = "meta/episode_ends"
SPARE_ROWS = "rows_after_last_episode"  # what --drop calls them
_PARTS, _ARRAY_FILES = ("data", "meta"), (".zarray", "zarr.json")
_DOCUMENTS = (*GROUP_FILES, ".zarray", ".zattrs")
_CHUNK = re.compile(r"(c\.)?[0-9.]+")
_MOST_EPISODES = 1 << 22


class BufferField(NamedTuple):
    array: ZarrArray
    per_step: bool
    is_kept: bool  # else it is read only for the episodes' ids
    fills: bool  # whether its absent chunks hold the fill value
    packing: Mapping[str, Any]  # its attributes as fields, if it is to be unpacked


class ReplayBuffer(NamedTuple):
    bounds: list[int]  # the row at which each episode begins, and the end of the last
    sizes: list[int]
    fields: Mapping[str, BufferField]


@dataclass(frozen=True, kw_only=True)
class ZarrDescription(Description):
    buffers: Sequence[ReplayBuffer]


class _Contents(NamedTuple):
    ends: list[int]
    documents: dict[str, dict[str, Any]]  # by the array's path; empty if it has only chunks
    paths: dict[str, str]  # of the arrays that are fields, by name
    unread: tuple[str, ...]  # the other arrays
    attributes: dict[str, Any]


def _has_ends(folder: Location) -> bool:
    return any((folder / ENDS / name).exists() for name in _ARRAY_FILES)


def _owns(folder: Location, name: str) -> bool:
    return name in _PARTS and _has_ends(folder)


def _recognise(folder: Folder) -> list[Input]:
    own = {name: stat for name, stat in {**folder.hidden, **folder.files}.items() if name in _DOCUMENTS}
    root, has_meta = folder.location, "meta" in folder.folders
    is_store = not folder.has_named_files and (own.keys() - {".zattrs"} or (has_meta and _has_ends(root)))
    if not is_store or (not has_meta and any(_has_ends(root / name) for name in folder.folders)):  # or of buffers
        return [folder.file(name) for name in folder.files if _is_zipped_store(folder, name)]
    if any(_owns(part.parent, part.name) for part in (root, root.parent)):
        return []
    whole = folder.whole(folder.listing(name for name in _PARTS if name in folder.folders))
    others = folder.listing(name for name in folder.folders if name not in _PARTS)
    arrays = {path: stat for path, stat in others.items() if path.rpartition("/")[2] in _ARRAY_FILES}
    return [replace(whole, companions={**whole.companions, **own, **arrays})]


def _is_zipped_store(folder: Folder, name: str) -> bool:
    if name.lower().endswith((".zip", ".zarr")) and not name.lower().endswith(".zarr.zip"):
        with contextlib.suppress(DataError), opened(folder.file(name)) as store:
            return any(file in store.sizes for file in GROUP_FILES)
    return name.lower().endswith(".zarr.zip")


def _probe(inputs: Sequence[Input], options: Options) -> ZarrDescription:
    each, buffers, findings = [], [], list[Finding]()
    for given in inputs:
        with described(given), opened(given) as store:
            each.append(_contents(store, given))
    dropped = [[path for path in own.unread if not options.keeps(path)] for own in each]
    names, options = shared_names(inputs, [[*a.paths, *b] for a, b in zip(each, dropped, strict=True)], options)
    for given, contents in zip(inputs, each, strict=True):
        with described(given), opened(given) as store:
            fields = _fields(store, contents, options, given)
        bounds = [0, *contents.ends]
        buffers.append(ReplayBuffer(bounds, shares(given.size, np.diff(bounds).tolist()), fields))
        findings += (finding._replace(where=str(given)) for finding in _findings(contents, fields))
    attributes, disputed = shared_attributes([own.attributes for own in each])
    return ZarrDescription(
        inputs=inputs,
        options=options,
        layout="a Zarr replay buffer",
        names=names,
        attributes=attributes,
        findings=findings + disputed,
        outside_id=frozenset(name for buffer in buffers for own in buffer.fields.values() for name in own.packing),
        compressed=True,
        buffers=buffers,
    )


def _contents(store: ZarrStore, given: Input) -> _Contents:
    documents, folders = {}, set()
    for key in sorted(store.sizes):
        path, _, name = key.rpartition("/")
        if name in _ARRAY_FILES and (document := store.document(key)).get("node_type") != "group":
            documents[path] = document
            limits.check("The number of fields", len(documents), limits.FIELDS)
        elif _CHUNK.fullmatch(name):
            folders.add(path)
    inside = tuple(f"{path}/" for path in documents)  # copying with `*` leaves `.zarray` behind
    documents |= {"/".join(f.split("/")[:2]): {} for f in sorted(folders) if not f"{f}/".startswith(inside)}
    if ENDS not in documents:
        problem = f"it has no {ENDS}, so it is incomplete or no replay buffer. Its arrays: {some(documents) or 'none'}."
        raise unknown_layout(problem, given)
    array = describe(ENDS, documents[ENDS])
    if len(array.shape) != 1 or array.dtype.kind not in "iu" or not 0 < array.shape[0] <= _MOST_EPISODES:
        raise DataError(f"{ENDS} must list whole numbers, at least one, but is {array.dtype}{list(array.shape)}.")
    ends = ChunkReader(store, array, 0, _lack_ends).read(0, array.shape[0]).astype(np.int64)
    ends = np.trim_zeros(ends, "b") if ends.any() else ends  # a recording that was cut off leaves room for more
    if (falls := np.diff(ends, prepend=0) < 0).any():
        raise DataError(f"{ENDS} must rise, but falls to {ends[falls.argmax()]:,} at episode {falls.argmax()}.")
    limits.check("The number of steps", int(ends[-1]), limits.STEPS)
    paths = {path.removeprefix("data/"): path for path in documents if path.startswith("data/")}
    for path, document in documents.items():
        if path.startswith("meta/") and path != ENDS and document.get("shape", [])[:1] in ([len(ends)], [*array.shape]):
            paths[path] = path
    unread = tuple(path for path in documents if path not in (ENDS, *paths.values()))
    attributes = store.document("zarr.json").get("attributes") or store.document(".zattrs")
    return _Contents(ends.tolist(), documents, paths, unread, dict(attributes))


def _lack_ends(key: str) -> None:
    raise DataError(f"the chunk {key} is absent, as after an unfinished copy. Copy it again.")


def _fields(store: ZarrStore, contents: _Contents, options: Options, given: Input) -> dict[str, BufferField]:
    fields, problems, steps = {}, dict[str, BadInput](), contents.ends[-1]
    for name, path in contents.paths.items():
        try:
            with described(f"{given}, {path}"):
                fields[name] = _field(store, name, contents, options)
        except BadInput as error:
            problems |= {name: error} if options.keeps(name) else {}
        except Question as question:
            raise question.at(given) from None
    if first := next(iter(problems.values()), None):
        raise BadInput(first.problem, first.where, [Fix("to convert the other arrays", drop=problems), *first.fixes])
    rows = {name: field.array.shape[0] for name, field in fields.items() if field.per_step and field.is_kept}
    odd = [name for name in rows if rows[name] != steps] if len(set(rows.values())) > 1 else []
    # With a row more or less in each episode, to cut at the end would shift the steps.
    is_shifted = any(1 < len(contents.ends) == abs(rows[name] - steps) for name in odd)
    if is_shifted or (odd and options.align != "trim"):
        problem = f"{contents.paths[odd[0]]} has {rows[odd[0]]:,} rows, but the episodes have {steps:,} steps."
        skip = {"on_error": "skip"} if min(rows.values()) < steps else {}
        trim = Fix("if the recording was cut off, and all arrays have one rate", False, align="trim", **skip)
        drop = Fix("to convert the other arrays", drop=odd)
        raise unknown_layout(problem, given, [drop]) if is_shifted else Question(problem, given, [trim, drop])
    fits = {steps, *rows.values()}
    return {name: f for name, f in fields.items() if options.align or not f.per_step or f.array.shape[0] in fits}


def _field(store: ZarrStore, name: str, contents: _Contents, options: Options) -> BufferField:
    path, ends = contents.paths[name], contents.ends
    array = describe(path, contents.documents[path])
    per_step = path.startswith("data/") and not array.shape[0] == len(ends) != ends[-1]
    fills = absent.may_fill(name, store, array, ends if per_step else range(1, len(ends) + 1), options)
    attributes = contents.documents[path].get("attributes") or store.document(f"{path}/.zattrs")
    packed = packing.as_fields(name, array, attributes, options) if options.keeps(name) else {}
    return BufferField(array, per_step, options.keeps(name), fills, packed)


def _findings(contents: _Contents, fields: Mapping[str, BufferField]) -> Iterator[Finding]:
    kept = {name: field for name, field in fields.items() if field.is_kept}
    if unread := contents.unread:
        yield Finding(f"not converted, being neither per step nor per episode: {some(unread, 20)}", lost=unread)
    spare = max((field.array.shape[0] for field in kept.values() if field.per_step), default=0) - contents.ends[-1]
    if spare > 0:
        yield Finding(f"the last {spare:,} rows belong to no episode ({SPARE_ROWS!r})", lost=(SPARE_ROWS,))
    if empty := np.flatnonzero(np.diff(contents.ends, prepend=0) == 0).tolist():
        yield Finding(f"episode {some(empty)} has no steps", is_harmless=True)


def _read(description: ZarrDescription, unit: Unit) -> Iterator[Entry]:
    given, (bounds, sizes, fields) = description.inputs[unit.input], description.buffers[unit.input]
    episodes, filled = range(len(sizes))[unit.start : unit.stop], dict[str, Finding]()
    at_once = max(1, PIECE_BYTES // max(sum(own.array.row_bytes for own in fields.values() if own.per_step), 1))

    def on_absent(name: str, key: str) -> None:
        array = fields[name].array
        if not fields[name].fills:
            raise absent.refusal(name, array, key, description.options)
        if fields[name].is_kept:
            filled[name] = Finding(f"chunks of {array.path} are absent, and are read as the fill value {array.fill}")

    def values(per_step: bool, start: int, stop: int) -> Iterator[tuple[str, Any]]:
        for name, field in fields.items():
            try:
                if field.per_step == per_step:
                    yield name, plain(rows[name].read(start, stop))
            except DataError:
                if field.is_kept:
                    raise

    def pieces(episode: int, steps: range) -> Iterator[Item]:
        metadata = {name: own[0] for name, own in values(False, episode, episode + 1)}
        metadata |= {name: own for field in fields.values() for name, own in field.packing.items()}
        for start in steps[::at_once] or [steps.start]:
            yield Episode(dict(values(True, start, min(start + at_once, steps.stop))), metadata)
        yield from filled.values()

    with opened(given) as store:
        ends = {name: bounds[episodes.stop] if own.per_step else episodes.stop for name, own in fields.items()}
        rows = {
            name: ChunkReader(store, fields[name].array, ends[name], functools.partial(on_absent, name))
            for name in ends
        }
        for episode in episodes:
            steps = range(bounds[episode], bounds[episode + 1])
            yield Entry(
                f"{given}, episode {episode}", functools.partial(pieces, episode, steps), sizes[episode], len(steps)
            )


ZARR = Format(
    "Zarr replay buffers",
    _recognise,
    _probe,
    _read,
    accepts=("absent_chunks", "packed", "align"),
    units=lambda description, size: units_of((buffer.sizes for buffer in description.buffers), size),
    owns=_owns,
    is_self_contained=True,
)
