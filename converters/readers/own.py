"""`reader=`: the user's function from a path to episodes, as a format like any other."""

import contextlib
import functools
import os
import shutil
import tempfile
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from converters.model.episode import Episode, Reader
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Format, Item, Unit
from converters.model.inputs import Folder, Input, is_paperwork
from converters.model.options import Options
from converters.readers import alignment, fingerprint
from converters.readers.media import embedded
from pipeline.base.errors import DataError, OutageError, UsageError
from pipeline.files.local import Local
from pipeline.store.toolkit import EncodedImages, as_steps
from pipeline.store.toolkit.video import EncodedVideo

_MOST_BAD_FILES = 64


@dataclass(frozen=True, kw_only=True)
class _Files(Description):
    reader: Reader


def format_of(reader: Reader) -> Format[_Files]:
    return Format("a reader's files", _recognise, functools.partial(_probe, reader), _read, accepts=("align",))


def _recognise(folder: Folder) -> Iterator[Input]:
    for name, stat in folder.files.items():
        if folder.has_named_files or (stat.size and not is_paperwork(name)):
            yield folder.file(name)


def _probe(reader: Reader, inputs: Sequence[Input], options: Options) -> _Files:
    first = _first_piece(reader, inputs, options)
    names = [*first.steps, *first.metadata]
    return _Files(
        inputs=inputs,
        options=options.bound(names) if names else options,
        layout=f"the reader {fingerprint.name_of(reader)}",
        names=names,
        outside_id=frozenset(first.metadata),  # it often holds the file's name
        version=fingerprint.of(reader, first),
        reader=reader,
    )


def _first_piece(reader: Reader, inputs: Sequence[Input], options: Options) -> Episode:
    bad = 0
    for given in inputs:
        try:
            with _local(given) as path:
                for episode in _episodes(reader, path):
                    return next(item for item in _items(episode, options) if isinstance(item, Episode))
        except DataError:  # reported when its turn comes
            if (bad := bad + 1) == _MOST_BAD_FILES:
                break
    return Episode({})


def _read(description: _Files, unit: Unit) -> Iterator[Entry | Finding]:
    given, size = description.inputs[unit.input], unit.size
    with _local(given) as path:
        for number, episode in enumerate(_episodes(description.reader, path)):
            yield Entry(f"{given}, episode {number}", functools.partial(_items, episode, description.options), size)
            size = 0
    if size:
        yield Finding("the reader gave no episode for it", str(given))


@contextlib.contextmanager
def _local(given: Input) -> Iterator[Path]:
    """Most libraries open only files on a disk, so one in a bucket is copied there, under its name."""
    if isinstance(given.location, Local):
        yield Path(given.location.path)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, given.location.name)
        with given.open() as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        yield path


def _episodes(reader: Reader, path: Path) -> Iterator[Any]:
    with _blamed(", so the rest of the file is not read"):
        result = reader(path)
        if result is not None:
            yield from [result] if isinstance(result, Episode) else _several(result)


def _pieces(episode: Any) -> Iterator[Episode]:
    if isinstance(episode, Episode):
        yield episode
        return
    piece = None
    with _blamed(""):
        for piece in _several(episode):
            if not isinstance(piece, Episode):
                raise _misuse(piece)
            # The reader may fill the same arrays again for its next piece.
            yield replace(
                piece, steps={n: v.copy() if isinstance(v, np.ndarray) else v for n, v in piece.steps.items()}
            )
    if piece is None:
        raise DataError("the reader gave an episode without any piece.")


def _several(result: Any) -> Iterable[Any]:
    if not isinstance(result, Iterable) or isinstance(result, Mapping | str | bytes):
        raise _misuse(result)
    return result


def _misuse(found: object) -> UsageError:
    return UsageError(
        "A reader must yield each episode as converters.Episode(steps, metadata), or as an iterable of such pieces, "
        f"but gave a {type(found).__name__}."
    )


@contextlib.contextmanager
def _blamed(consequence: str) -> Iterator[None]:
    """An exception in the reader is taken for a bad file, unless it shows that the machine or the call is at fault."""
    try:
        yield
    except (UsageError, OutageError, MemoryError, ImportError, NameError, ConnectionError, TimeoutError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        place = f" in {os.path.basename(frames[0].filename)}, line {frames[0].lineno}" if frames else ""
        raise DataError(f"the reader raised {type(error).__name__}{place} ({error}){consequence}.") from error


def _items(episode: Any, options: Options) -> Iterator[Item]:
    told: list[Item] = []
    for piece in _pieces(episode):
        if told:  # --align would add or cut a step in the middle of the episode
            raise DataError("its fields differ in length in a piece that is not the last.")
        if not piece.steps or not all(isinstance(own, Mapping) for own in (piece.steps, piece.metadata)):
            raise UsageError(
                "An Episode takes a dict of per-step values, at least one, and a dict of per-episode ones."
            )
        steps, fps = {}, piece.fps
        for name, value in piece.steps.items():
            with _blamed(""):
                steps[name] = value = _from_files(value)
            if isinstance(value, bytes):
                video = embedded.load(value)
                steps[name], fps = video.frames, fps or video.fps
                yield from (own for own in video.findings if options.keeps(name) and not (own.is_uneven and piece.fps))
            as_steps(name, steps[name])
        *told, aligned = alignment.aligned(Episode(steps, dict(piece.metadata), fps=fps), options)
        yield from (*told, aligned)


def _from_files(value: Any) -> Any:
    """One path is a video, and a list of them is an image for each step."""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isfile(value)):
        return Path(value).read_bytes()
    if isinstance(value, list | tuple) and value and all(isinstance(item, os.PathLike) for item in value):
        return EncodedImages(Path(item).read_bytes() for item in value)
    # Columns of pandas and PyArrow, and tensors, are not sliced as arrays are.
    is_foreign = hasattr(value, "__array__") and not isinstance(value, np.ndarray | EncodedImages | EncodedVideo)
    return np.asarray(value) if is_foreign else value
