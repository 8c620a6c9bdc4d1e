"""The `episodes` command. Exit status: 0, 1 for bad data or a failed run, 2 for a bad call."""

import dataclasses
import errno
import inspect
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TextIO

import typer

from converters.conversion import convert as conversion
from converters.conversion.terminal import counted, from_here, say
from converters.inspection import drawing
from converters.inspection import info as summary
from converters.inspection import preview as pictures
from converters.inspection import verify as verification
from converters.inspection.audit import anomalies, showing
from converters.model.declaration import Flag, Option, declared_in
from converters.model.parsing import LINKED_ROOT
from converters.model.request import ConvertCall
from pipeline.base.errors import DataError, UsageError, some
from pipeline.base.version import __version__
from pipeline.files.paths import locate
from pipeline.sampling.window import Window
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import datasets_in

app = typer.Typer(
    help="Convert, inspect and check datasets of episodes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Dataset = Annotated[str, typer.Argument(metavar="DIR", help="A converted dataset: a path or a URL.")]
Many = list[str] | None


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"episode-pipeline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    pass


def _tell(lines: Iterable[str], file: TextIO | None = None) -> None:
    """The library makes paths absolute, but a user who gave relative ones expects to see those."""
    say((from_here(line, sys.argv[1:]) for line in lines), file)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


LinkedRoot = Annotated[Many, _option(LINKED_ROOT.metavar, LINKED_ROOT.help)]
_FLAGGED = [(option, option.flag) for option in declared_in(ConvertCall).values() if option.flag]


def _parameter(option: Option[Any, Any], flag: Flag) -> inspect.Parameter:
    """An option as Typer wants it."""
    annotation: Any
    default: Any
    if flag.type is bool:
        annotation, default = Annotated[bool, _flag(option.flag_name, flag.help)], False
    elif flag.type is list:
        annotation, default = Annotated[Many, _option(flag.metavar, flag.help, option.flag_name)], None
    else:
        annotation = Annotated[flag.type | None, _option(flag.metavar, flag.help, option.flag_name)]
        default = flag.default or option.default
    return inspect.Parameter(option.keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_declared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the options' flags in the place of the command's last parameter, `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *itertools.starmap(_parameter, _FLAGGED)])
    return command


@app.command(context_settings={"ignore_unknown_options": True})
@_with_declared_flags
def convert(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Files, globs, directories, datasets or URLs.")
    ],
    out: Annotated[str, _option("DIR", "Where the dataset goes; splits go to DIR/<split>.")],
    **flags: Any,
) -> None:
    """Convert episodes into a dataset. After a crash, the same command carries on."""
    began = time.monotonic()
    keywords = {
        option.keyword: flag.read(flags[option.keyword])
        for option, flag in _FLAGGED
        if flags[option.keyword] is not None
    }
    paths = list(itertools.takewhile(lambda word: not word.startswith("--"), inputs))
    results = conversion.convert(paths, out, beam_options=inputs[len(paths) :], **keywords)
    for result in results:
        _tell(result.lines())
    if side_files := results[0].side_files:
        _tell([f"Skipped {len(side_files):,} empty or side files: {some(side_files, 50)}"])
    if keywords["dry_run"]:
        _tell(["Dry run: nothing was written."])
    else:
        waiting = "" if results[0].finished else " Other tasks are still to finish."
        _tell([f"Done in {time.monotonic() - began:.1f} s.{waiting}"])


@app.command()
def info(
    directory: Dataset, as_json: Annotated[bool, _flag("--json", "Print JSON.")] = False, linked_root: LinkedRoot = None
) -> None:
    """Show a dataset's fields, sizes and lengths."""
    root = locate(directory)
    found = {dataset: summary.describe(dataset, linked_root) for dataset in datasets_in(root)}
    if as_json:
        print(json.dumps(found.get(root) or {"splits": {d.name: about for d, about in found.items()}}, indent=1))
        return
    for about in found.values():
        path, *details = summary.lines(about)
        _tell([path])
        say([*details, ""])  # a path among the attributes stays as it is stored


@app.command()
def verify(
    directory: Dataset,
    more: Annotated[Many, typer.Argument(hidden=True)] = None,
    against: Annotated[Many, _option("INPUT...", "Also compare with the inputs, value by value.")] = None,
    reader: Annotated[str | None, _option("MODULE:FUNCTION", "The reader that the conversion had.")] = None,
    drop: Annotated[Many, _option("NAME", "Side files or other data that may be missing. Takes wildcards.")] = None,
    linked_root: LinkedRoot = None,
) -> None:
    """Check every checksum and list all damage."""
    if more and not against:
        raise UsageError("verify takes one dataset. Put the inputs after --against.")
    inputs = [*against, *(more or ())] if against else None
    verdict = verification.verify(directory, inputs, reader=reader, drop=drop or (), linked_root=linked_root)
    if not verdict.ok:
        _tell(verdict.problems)
        raise DataError(f"Found {counted(len(verdict.problems), 'problem')}.{' Keep the inputs.' if against else ''}")
    equal = ", and those from these inputs equal to them" if verdict.uncompared else " and equal to the inputs"
    _tell([f"OK: {verdict.episodes:,} episodes are intact{equal if against else ''}.", *verdict.uncompared])
    _tell(verdict.linked)
    if verdict.cautions:
        _tell([f"The inputs hold more than the dataset{'' if verdict.linked else ', so think before deleting them'}:"])
        _tell(verdict.cautions)
    if against and verdict.linked:  # scripts delete the inputs if this succeeds
        raise DataError("The dataset does not stand alone, so keep the inputs. Converting it gives a copy that does.")


@app.command()
def audit(
    directory: Dataset,
    as_json: Annotated[bool, _flag("--json", "Print all findings as JSON.")] = False,
    out: Annotated[str | None, _option("FILE", "A .png for a contact sheet of the worst.")] = None,
    linked_root: LinkedRoot = None,
) -> None:
    """Find NaNs, blank or frozen cameras, jumps, odd scales and lengths, and copies."""
    if out:
        drawing.file_format(locate(out))
    found = anomalies.find(directory, None, linked_root, None)
    if as_json:
        print(json.dumps([dataclasses.asdict(own.anomaly()) for own in found]))
    else:
        _tell(showing.lines(found) if found else ["Found nothing."])
    if out:
        showing.draw(found, locate(out))
    raise typer.Exit(1 if found else 0)


@app.command()
def preview(
    directory: Dataset,
    out: Annotated[str, _option("FILE", "A .gif, or a .png for a contact sheet.")],
    episode: Annotated[int | None, _option("N", "The episode to show; 0 by default.")] = None,
    field: Annotated[Many, _option("NAME", "The fields to show; all images by default.")] = None,
    step: Annotated[int | None, _option("N", "Show the batch at this training step.")] = None,
    seed: Annotated[int | None, _option("N", "The loader's seed; 0 by default.")] = None,
    window: Annotated[int, _option("N", "The loader's window.")] = 8,
    stride: Annotated[int, _option("N", "The window's stride.")] = 1,
    batch_size: Annotated[int, _option("N", "The loader's global batch size.")] = 8,
    sampling: Annotated[str, _option("MODE", "episode, window or tile.")] = "episode",
    fps: Annotated[float, _option("RATE", "The GIF's speed.")] = 10,
    linked_root: LinkedRoot = None,
) -> None:
    """Draw an episode, or the batch at a seed and training step."""
    source, file = EpisodeSource(directory, linked_root=linked_root), locate(out)
    if step is None and seed is None:
        clips = pictures.episode_clip(source, episode or 0, file)
    elif episode is None:
        clips = pictures.batch_clips(source, step or 0, seed or 0, Window(window, stride), batch_size, sampling)
    else:
        raise UsageError("--episode shows an episode, and --step and --seed a batch. Pass one or the other.")
    pictures.write(source, clips, field or (), file, fps)
    _tell([f"Wrote {file}."])


@app.command()
def stats(
    directory: Dataset,
    out: Annotated[str | None, _option("FILE", "A JSON file to write, for Normalize.")] = None,
    field: Annotated[Many, _option("NAME", "By default, all numeric fields but images.")] = None,
    frames: Annotated[int, _option("N", "How many frames to sample from an image field.")] = 1000,
    seed: Annotated[int, _option("N", "Seeds that sample.")] = 0,
    linked_root: LinkedRoot = None,
) -> None:
    """Show each dimension's statistics."""
    result = EpisodeSource(directory, linked_root=linked_root).stats(field, frames=frames, seed=seed)
    if not result:
        raise UsageError(f"{directory} has only images and strings. Name an image field with --field.")
    say(summary.statistics_lines(result, in_full=bool(field)))
    if out:
        result.save(out)
        _tell([f"Wrote {locate(out)}."])


def _warn(message: Warning | str, *details: Any, **more: Any) -> None:
    _tell([f"Warning: {message}"], sys.stderr)


def main() -> None:
    warnings.showwarning = _warn
    try:
        app()
    except (UsageError, DataError, OSError, MemoryError) as error:
        message = str(error) or type(error).__name__
        if message.endswith(os.strerror(errno.ENOSPC)):
            message += ". Make room, then run the same command again."
        _tell(f"Error: {message}".split("\n"), sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
