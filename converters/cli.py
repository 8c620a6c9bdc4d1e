"""The `episodes` command. Exit status: 0, 1 for bad data or a failed run, 2 for a bad call."""

import errno
import json
import os
import re
import sys
import time
import warnings
from typing import Annotated, Any

import typer

from converters.conversion import convert as run
from converters.conversion.terminal import say, table
from converters.inspection import info as summary
from converters.inspection import preview as pictures
from converters.inspection import verify as verification
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.paths import locate
from pipeline.sampling.window import Window
from pipeline.sources.source import EpisodeSource

app = typer.Typer(
    help="Convert, inspect and check datasets of episodes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Dataset = Annotated[str, typer.Argument(metavar="DIR", help="A converted dataset: a path or a URL.")]
Many = list[str] | None


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@app.command(context_settings={"ignore_unknown_options": True})
def convert(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="Files, globs, directories or URLs.")],
    out: Annotated[str, _option("DIR", "Where the dataset goes; splits go to DIR/<split>.")],
    field: Annotated[Many, _option("NAME=DTYPE:SHAPE", "One step's type, as in image=uint8:64x64x3.")] = None,
    codec: Annotated[
        Many, _option("[NAME=]CODEC", "raw, lz4, zstd, png or jpeg; without NAME, for all images.")
    ] = None,
    resize: Annotated[Many, _option("[NAME=]HxW", "Resize one field, or all images.")] = None,
    keep: Annotated[Many, _option("NAME", "Convert only these fields. Takes wildcards.")] = None,
    drop: Annotated[Many, _option("NAME", "Leave these fields out. Takes wildcards.")] = None,
    rename: Annotated[Many, _option("OLD=NEW", "Rename a field.")] = None,
    per_episode: Annotated[Many, _option("NAME", "Keep this field whole, as one value per episode.")] = None,
    steps_from: Annotated[str | None, _option("KEY", "The key with one value per step, or with the count.")] = None,
    episode_start: Annotated[str | None, _option("KEY[=VALUE]", "An episode begins where this is set.")] = None,
    episode_end: Annotated[str | None, _option("KEY[=VALUE]", "An episode ends where this is set.")] = None,
    episode_id: Annotated[str | None, _option("KEY", "An episode begins where this changes.")] = None,
    episode_counter: Annotated[str | None, _option("KEY", "An episode begins where this restarts.")] = None,
    episode_per_file: Annotated[bool, _flag("--episode-per-file", "Each file is one episode.")] = False,
    group: Annotated[str | None, _option("PATTERN", "The HDF5 groups that are episodes, as in 'data/*'.")] = None,
    schema: Annotated[str | None, _option("FILE", "The TFDS features.json for bare shards.")] = None,
    fps: Annotated[float | None, _option("RATE", "Resample video files to this frame rate.")] = None,
    merge_splits: Annotated[bool, _flag("--merge-splits", "Make one dataset of all splits.")] = False,
    jpeg_quality: Annotated[int, _option("1-100", "For --codec jpeg.")] = 95,
    shard_size: Annotated[str, _option("SIZE", "The largest shard to aim at, as in 64MiB.")] = "512MiB",
    on_error: Annotated[str, _option("fail|skip", "With skip, bad episodes are left out and listed.")] = "fail",
    overwrite: Annotated[bool, _flag("--overwrite", "Replace the dataset in DIR.")] = False,
    no_space_check: Annotated[bool, _flag("--no-space-check", "Start even if the estimate does not fit.")] = False,
    dry_run: Annotated[bool, _flag("--dry-run", "Print the layout, fields and estimated size.")] = False,
    workers: Annotated[int | None, _option("N", "Processes; by default one per core.")] = None,
    task: Annotated[str | None, _option("I/N", "Do share I of N, from 0. The last to finish joins them.")] = None,
    runner: Annotated[str | None, _option("NAME", "Run on this Beam runner. Put Beam's options last.")] = None,
) -> None:
    """Convert episodes into a dataset. After a crash, the same command carries on."""
    began = time.monotonic()
    extra = next((place for place, word in enumerate(inputs) if word.startswith("--")), len(inputs))
    if task is not None and not re.fullmatch(r"[0-9]+/[0-9]+", task):
        raise UsageError(f"--task takes I/N, as in 0/8, but is {task!r}.")
    results = run.convert(
        inputs[:extra],
        out,
        fields=_pairs("--field", field),
        codecs=_pairs("--codec", codec, optional_name=True),
        resize=_pairs("--resize", resize, optional_name=True),
        keep=keep or (),
        drop=drop or (),
        rename=_pairs("--rename", rename),
        per_episode=per_episode or (),
        steps_from=steps_from,
        episode_start=episode_start,
        episode_end=episode_end,
        episode_id=episode_id,
        episode_counter=episode_counter,
        episode_per_file=episode_per_file,
        group=group,
        schema=schema,
        fps=fps,
        merge_splits=merge_splits,
        jpeg_quality=jpeg_quality,
        shard_size=_bytes(shard_size),
        on_error=on_error,
        overwrite=overwrite,
        space_check=not no_space_check,
        dry_run=dry_run,
        workers=workers,
        task=None if task is None else (int(task.partition("/")[0]), int(task.partition("/")[2])),
        runner=runner,
        beam_options=inputs[extra:],
    )
    for result in results:
        say(result.lines())
    if side_files := results[0].side_files:
        say([f"Skipped {len(side_files):,} empty or side files: {some(side_files, 50)}"])
    if dry_run:
        say(["Dry run: nothing was written."])
    else:
        waiting = "" if results[0].finished else " Other tasks are still to finish."
        say([f"Done in {time.monotonic() - began:.1f} s.{waiting}"])


def _pairs(flag: str, texts: Many, optional_name: bool = False) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not value or not (name or optional_name):
            raise UsageError(f"{flag} takes NAME=VALUE, but is {text!r}. See `episodes convert --help`.")
        if pairs.setdefault(name, value) != value:
            raise UsageError(f"{flag} is given twice for {name or 'all images'}, with different values.")
    return pairs


def _bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt]?)(i?)b?", text.lower())
    if not match:
        raise UsageError(f"--shard-size takes a size such as 64MiB, but is {text!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


@app.command()
def info(directory: Dataset, as_json: Annotated[bool, _flag("--json", "Print JSON.")] = False) -> None:
    """Show a dataset's fields, sizes and lengths."""
    root = locate(directory)
    found = {dataset: summary.describe(dataset) for dataset in summary.datasets_in(root)}
    if as_json:
        print(json.dumps(found.get(root) or {"splits": {d.name: about for d, about in found.items()}}, indent=1))
        return
    for about in found.values():
        say([*summary.lines(about), ""])


@app.command()
def verify(
    directory: Dataset,
    more: Annotated[Many, typer.Argument(hidden=True)] = None,
    against: Annotated[Many, _option("INPUT...", "Also compare with the inputs, value by value.")] = None,
) -> None:
    """Check every checksum and list all damage."""
    if more and not against:
        raise UsageError("verify takes one dataset. Put the inputs after --against.")
    verdict = verification.verify(directory, [*against, *(more or ())] if against else None)
    if not verdict.ok:
        say(verdict.problems)
        raise DataError(f"Found {len(verdict.problems):,} problems.{' Keep the inputs.' if against else ''}")
    say([f"OK: {verdict.episodes:,} episodes are intact{' and equal to the inputs' if against else ''}."])
    if verdict.cautions:
        say(["The inputs hold more than the dataset, so think before deleting them:", *verdict.cautions])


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
) -> None:
    """Draw an episode, or the batch at a seed and training step."""
    source, file = EpisodeSource(directory), locate(out)
    if step is None and seed is None:
        clips = pictures.episode_clip(source, episode or 0, file)
    elif episode is None:
        clips = pictures.batch_clips(source, step or 0, seed or 0, Window(window, stride), batch_size, sampling)
    else:
        raise UsageError("--episode shows an episode, and --step and --seed a batch. Pass one or the other.")
    pictures.write(source, clips, field or (), file, fps)
    say([f"Wrote {file}."])


@app.command()
def stats(
    directory: Dataset,
    out: Annotated[str, _option("FILE", "The JSON file to write.")],
    field: Annotated[Many, _option("NAME", "By default, all numeric fields but images.")] = None,
    frames: Annotated[int, _option("N", "How many frames to sample from an image field.")] = 1000,
    seed: Annotated[int, _option("N", "Seeds that sample.")] = 0,
) -> None:
    """Compute statistics for Normalize."""
    result = EpisodeSource(directory).stats(field, frames=frames, seed=seed)
    if not result:
        raise UsageError(f"{directory} has only images and strings. Name an image field with --field.")
    result.save(out)
    rows = [
        [name, str(s.mean.size), f"{s.count.max(initial=0):,}", f"{s.nan_count.sum():,}"] for name, s in result.items()
    ]
    say([*table([["field", "dimensions", "values", "NaNs"], *rows]), f"Wrote {locate(out)}."])


def _warn(message: Warning | str, *details: Any, **more: Any) -> None:
    say([f"Warning: {message}"], sys.stderr)


def main() -> None:
    warnings.showwarning = _warn
    try:
        app()
    except (UsageError, DataError, OSError, MemoryError) as error:
        message = str(error) or type(error).__name__
        if message.endswith(os.strerror(errno.ENOSPC)):
            message += ". Make room, then run the same command again."
        say(f"Error: {message}".split("\n"), sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
