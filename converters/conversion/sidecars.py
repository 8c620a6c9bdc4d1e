"""Adds its sidecars to an episode. A log has a row for each frame of the file, and each step takes its frame's."""

import contextlib
import glob
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.conversion import gaps
from converters.conversion.terminal import counted
from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.format import Description, Facts, Gap, Item, Resampled
from converters.model.options import Options
from converters.model.refusals import ALIGN, BadInput, Fix, Pattern, bad_input, per_episode_or_drop
from converters.model.sidecars import LOGS, Key, SidecarKind
from converters.readers import alignment
from converters.readers.sidecars import files, survey, values
from pipeline.base.dtypes import TEXT
from pipeline.base.errors import DataError, some
from pipeline.base.types import Array
from pipeline.files.location import Location
from pipeline.store.toolkit import Field

_FILL = Fix("to fill that with zeros, which are marked as padding", align="pad")


class _Log(NamedTuple):
    file: Location
    camera: str
    rows: Any  # None if the episode lacks them


def added(
    items: Iterable[Item], media: Mapping[str, Location], description: Description, peeks: bool
) -> Iterator[Item]:
    """`media` are the entry's. If it `peeks`, the items end early, so that their length says nothing."""
    assert description.sidecars
    metadata = {name: values.stored(None, field) for name, field in description.sidecars.blanks.items()}
    logs: dict[str, _Log] = {}
    for kind in description.sidecars.kinds:
        kept = {key: own for key, own in kind.fields.items() if description.options.keeps(own[0])}
        if kind.fields and not kept:
            continue
        video = media.get(kind.camera) if kind.camera else next(iter(media.values()))
        file, found = _load(kind, video, description) if video else (None, {})
        for name, field in [
            *kept.values(),
            *((n, description.fields[n]) for n in found if n not in dict(kept.values())),
        ]:
            if field.per_step:
                where = file or kind.namings[0].beside(video or next(iter(media.values())))
                logs[name] = _Log(where, kind.camera, found[name] if len(found.get(name, ())) else None)
            else:
                metadata[name] = found[name] if name in found else values.stored(None, field)
    for name in description.sidecars.unseen:
        if name not in logs and description.options.keeps(name):
            logs[name] = _Log(next(iter(media.values())), "", None)
    if lacking := [name for name, log in logs.items() if log.rows is None]:
        if description.options.align != "pad":
            problem = f"there are no values of {some(map(repr, lacking))}, which other episodes have."
            raise BadInput(problem, logs[lacking[0]].file, [_FILL, Fix("to leave that out", drop=lacking)])
        yield Finding(f"--align pad: {some(map(repr, lacking))} are missing, and are filled with zeros")
        yield Facts(unrecorded=frozenset(lacking))
    for item in _with_logs(items, logs, description, peeks) if logs else items:
        yield replace(item, metadata=item.metadata | metadata) if isinstance(item, Episode) else item


def _load(kind: SidecarKind, video: Location, description: Description) -> tuple[Location | None, dict[str, Any]]:
    """The file, if there is one, and the values of its kept fields."""
    found: dict[bytes, Location] = {}
    file = video
    try:
        for file in (naming.beside(video) for naming in kind.namings):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                found.setdefault(files.fetch(file, kind.suffix), file)
        if len(found) > 1:
            raise DataError(f"{some(own.name for own in found.values())} differ, and would give the same fields.")
        for data, file in found.items():
            return file, dict(_values(kind, data, description))
    except DataError as error:
        own, pattern = (
            bad_input(error, file),
            f"*{kind.tag and '.'}{glob.escape(kind.tag)}.{file.name.rpartition('.')[2]}",
        )
        fixes = [*own.fixes, Fix("to leave such files out", drop=[Pattern(pattern)])]
        raise BadInput(own.problem, file, fixes, own.remedy) from error
    return None, {}


def _values(kind: SidecarKind, data: bytes, description: Description) -> Iterator[tuple[str, Any]]:
    assert description.sidecars
    options, fields = description.options, dict(kind.fields)
    texts = [key for key, (name, field) in fields.items() if field.dtype == TEXT or not options.keeps(name)]
    try:
        content = files.parse(data, kind.suffix, texts + survey.declared_texts(kind, options))
    except BadInput as error:  # its fixes name a column, and not that column's field
        named = [survey.name_of(kind, (column,)) for fix in error.fixes for column in fix.options["fields"]]
        fixes = [Fix("to keep that column as text", fields={name: "text"}) for name in named]
        raise BadInput(error.problem, "", fixes, error.remedy) from None
    for key in _new_keys(content, fields) if kind.is_sampled else ():
        if (name := survey.name_of(kind, key)) in description.sidecars.unseen:
            fields[key] = name, description.fields[name]
        elif options.keeps(name):
            keep = Fix("to keep it", fields={name: survey.type_in(content, key).type_name}, align="pad")
            raise BadInput(
                f"it has {name!r}, which other logs lack.", fixes=[keep, Fix("to leave it out", drop=[name])]
            )
    is_table = kind.suffix in LOGS and kind.suffix not in files.JSON_LINES
    for key, (name, field) in fields.items():
        if not options.keeps(name):
            continue
        try:
            if key[0] in content.arrays:
                if field.per_step and not content.arrays[key[0]].ndim:
                    raise DataError("one value is no row for each frame")
                yield name, values.stored(content.arrays[key[0]], field)
            elif kind.suffix not in LOGS:
                yield name, values.stored(values.picked(content.records, key)[0], field)
            elif not is_table or (content.records and key[0] in content.records[0]):
                step = field if field.per_step else Field(field.dtype, field.shape[1:])
                yield name, values.column(values.picked(content.records, key), step)
        except DataError as error:
            fixes = [Fix("to keep that as text", fields={name: "text"}), Fix("to leave that out", drop=[name])]
            raise BadInput(f"in {name!r}, {error}.", fixes=fixes) from None


def _new_keys(content: files.Content, known: Iterable[Key]) -> list[Key]:
    seen = values.Seen()
    for record in [*content.records, content.arrays]:
        seen.add(record)
    return [key for key, _ in seen.leaves() if not any(key[: len(own)] == own[: len(key)] for own in known)]


def _with_logs(
    items: Iterable[Item], logs: Mapping[str, _Log], description: Description, peeks: bool
) -> Iterator[Item]:
    options, given = description.options, {name: log for name, log in logs.items() if log.rows is not None}
    breaks: dict[str, dict[int, str]] = {}
    for name, log in given.items():
        breaks.setdefault(log.camera, {}).update(gaps.breaks_in(name, log.rows, options))
    resampled: Mapping[str, Resampled] = {}
    done, last, follows_gap, padded = 0, Episode({}), True, dict.fromkeys(given, 0)

    def frames_of(camera: str, start: int, stop: int) -> Array:
        if not resampled:
            return np.arange(start, stop)
        shown = (resampled.get(camera) or next(iter(resampled.values()))).frames
        return np.array(shown[start:stop] + shown[-1:] * min(stop - start, stop - len(shown)), np.int64)

    def joined(piece: Episode, start: int) -> Iterator[Item]:
        nonlocal follows_gap
        frames = {log.camera: frames_of(log.camera, start, start + len(piece)) for log in logs.values()}
        recorded = {name: int((frames[log.camera] < len(log.rows)).sum()) for name, log in given.items()}
        length = min([len(piece), *recorded.values()]) if options.align == "trim" else len(piece)
        steps = dict(piece.steps) if length == len(piece) else piece[:length].steps
        for name, log in logs.items():
            wanted = frames[log.camera][: min(length, recorded.get(name, 0))]
            steps[name] = _rows(log.rows, wanted, length, description.fields[name])
        padded.update({name: padded[name] + max(length - count, 0) for name, count in recorded.items()})
        cuts: dict[int, str] = {}
        for camera, own in breaks.items():
            before = int(frames_of(camera, start - 1, start)[0]) if start else 0
            cuts |= {int(np.searchsorted(frames[camera], row)): why for row, why in own.items() if row > before}
        whole, at = replace(piece, steps=steps), 0
        for cut in [*sorted(step for step in cuts if step < length), length]:
            if cut > at:
                yield whole if cut - at == length else whole[at:cut]
                at, follows_gap = cut, False
            if cut < length and not follows_gap:
                yield Gap(cuts[cut])

    pending: list[Gap] = []  # held back, since trimming may leave nothing after it
    for item in items:
        if isinstance(item, Episode):
            for own in joined(item, done):
                yield from [*pending, own]
                pending = []
            done, last = done + len(item), item
        elif isinstance(item, Gap):
            pending, follows_gap = [item], True
        elif isinstance(item, Resampled):
            resampled = {**resampled, item.camera: item}
        else:
            yield item
    if peeks:
        return
    counts = {camera: (resampled.get(camera) or next(iter(resampled.values()))).count for camera in breaks if resampled}
    extra = {name: len(log.rows) - counts.get(log.camera, done) for name, log in given.items()}
    _check_lengths(extra, given, options)
    if options.align == "pad" and 1 in extra.values() and not resampled:
        yield from joined(last[-1:], done)
        padded |= dict.fromkeys(last.steps, 1)
    if any(extra.values()):
        yield Finding(f"--align {options.align}: some logs have a row more or less than their videos have frames")
        yield Facts(padded={name: count for name, count in padded.items() if count})


def _rows(rows: Any, frames: Array, length: int, field: Field) -> Any:
    """These frames' rows, filled up to `length`."""
    missing = length - len(frames)
    if field.is_fixed and not isinstance(rows, list):
        return alignment.fitted(
            np.empty((0, *field.known_shape), field.dtype) if rows is None else rows[frames], length
        )
    blank = np.full(field.known_shape, "" if field.dtype == TEXT else 0, field.dtype)
    return [*(rows[at] for at in frames), *[blank] * missing]


def _check_lengths(extra: Mapping[str, int], logs: Mapping[str, _Log], options: Options) -> None:
    if odd := [name for name, count in extra.items() if abs(count) > bool(options.align)]:
        file, rows = logs[odd[0]].file, len(logs[odd[0]].rows)
        problem = (
            f"{odd[0]!r} has {counted(rows, 'row')}, but its episode has {counted(rows - extra[odd[0]], 'frame')}."
        )
        may_align = all(abs(extra[name]) == 1 for name in odd)
        raise BadInput(problem, file, [*ALIGN * may_align, *per_episode_or_drop(odd)])
