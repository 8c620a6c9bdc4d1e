"""`convert`."""

import contextlib
import functools
from collections.abc import Sequence

from converters.conversion import advice, beam, report, runs, trial
from converters.conversion import workers as processes
from converters.conversion.checks import is_same_place
from converters.conversion.job import Job, plan
from converters.conversion.report import Converted
from converters.conversion.signature import signature_of, with_plan
from converters.conversion.task import run_task
from converters.conversion.terminal import progress_bar
from converters.conversion.workspace import Tasks, carry_out
from converters.discovery import datasets, search
from converters.discovery.datasets import Members
from converters.model.declaration import with_arguments_of
from converters.model.options import Options
from converters.model.request import ConvertCall
from converters.readers.dataset import is_stored
from pipeline.base.cores import available_cores
from pipeline.base.errors import UsageError
from pipeline.files import hub
from pipeline.files.location import Location
from pipeline.files.paths import locate
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Change, LinkSettings


@with_arguments_of(ConvertCall)
def convert(request: ConvertCall) -> list[Converted]:
    """Converts files, globs, directories or datasets, and returns a report for each dataset that they become.

        (report,) = converters.convert("recordings", "data/videos", resize=(64, 64), codecs="zstd")
        print(report.episodes, report.fields["video"])  # 8 uint8:64x64x3 per step (zstd)

    Inputs with splits give a dataset for each, in `out/train` and so on. After a crash, the same call carries on from
    the finished work. Most keywords are also flags of `episodes convert`.

    Args:
        inputs: A path, glob or URL, a list of them, or an `EpisodeSource` such as `source.select(...)`.
        out: The directory or URL to write to.
        reader: For any other layout: a function from a file's `Path` to its episodes, or its "module:name". It yields
            each as an `Episode`, or as an iterable of consecutive pieces.

    What is stored:
        keep: Converts only these fields. Takes wildcards.
        drop: Leaves these fields out. Takes wildcards.
        rename: New field names by old name.
        fields: Types that the input does not state, as in `{"image": "uint8:64x64x3"}`, or a `Field` by name.
            They may be of what `transform` makes, as in `{"latent": "float16:?x?x4"}`, whose size varies.
        sidecars: Adds the captions, JSON and logs that lie beside videos and photos under their names.
        per_episode: Fields to keep whole, as one value per episode.
        resize: `(height, width)` for all images, or such sizes by field.
        fit: "crop", "pad" or "stretch", for frames of another aspect ratio. Without it, they are stretched only if
            all have the same one.
        labels: Fields whose images hold ids. They are resized by nearest neighbour, and never coded lossily.
        fps: Resamples video files to this frame rate, and gives it to other inputs that have none.
        transform: Gets each `Episode`, and returns the one to write, a list of several, or None to drop it.
        transform_version: Names this version of `transform`. Only then can an interrupted conversion be carried on
            with, or a job array share the work. Change it whenever the transform's results would change.
        by_position: Fields whose columns are joined as they are, though LeRobot datasets name them differently.
        merge_splits: Makes one dataset of all splits.
        on_error: "fail", or "skip" to leave bad episodes out and list them in `skipped.jsonl`.

    How it is stored:
        codecs: A codec for all images, or codecs by field: "raw", "lz4", "zstd", "png", "jpeg", "h264" or "av1".
        jpeg_quality: From 1 to 100, for "jpeg". The default is 95 or, in an append, the dataset's.
        keyframes: For "h264" and "av1", the steps from one keyframe to the next. The default is 8 or, in an append, the
            dataset's.
        video_quality: Their CRF, where lower is better and larger. An append takes the dataset's by default.
        link: Leaves the video of MP4 files where it lies, without decoding it. The dataset then needs those files.
        shard_size: The largest shard to aim at, in bytes.

    Where steps and episodes are, if the input does not say (a refusal names the keyword to pass):
        steps_from: The key with one value per step, or with their count.
        episode_start: "KEY" or "KEY=VALUE". An episode begins where this is set.
        episode_end: "KEY" or "KEY=VALUE". An episode ends where this is set.
        episode_id: An episode begins where this key changes.
        episode_counter: An episode begins where this key restarts.
        episode_per_file: Each file is one episode.
        episode_ends: The array of the episodes' cumulative ends, or of their offsets.
        episode_lengths: The array of the episodes' lengths.
        gaps: "cut" or "join", for places inside an episode where steps are missing or time starts anew.
        episode_per_image: Each image is a photo: an episode of one step.
        group_cameras: Videos or folders of images that differ only in a word of their paths are one episode's fields.
        axes: What arrays' leading axes are: "episode,step", "step,episode", "step", "none" for a file per step,
            or "reversed" if time is the last axis.
        align: "pad" or "trim", for fields that are one step shorter or longer than the rest.
        group: The HDF5 groups or the dicts that are episodes, as in "data/*".
        absent_chunks: "fill" or "fail": whether Zarr or HDF5 chunks that were never written hold the fill value.
            "trim" ends an HDF5 episode before them.
        packed: "unpack" or "keep", for arrays that have a `scale_factor` or an `add_offset`.
        schema: The path of the TFDS `features.json`, for bare shards.

    How it runs:
        overwrite: Replaces the dataset in `out`, which may be the input.
        append: Adds to the dataset in `out`.
        dry_run: Reports the layout, fields and estimated size, and writes nothing.
        space_check: False starts even if the estimated size does not fit on the disk.
        workers: The number of processes; by default one per core. With 1, the caller's process does the work.
        task: `(i, n)` does share `i` of `n`, from 0, as one task of a job array. The last to finish joins them.
        runner: The name of an Apache Beam runner to do the work on.
        beam_options: Beam's own options, as in `["--direct_num_workers=4"]`.
        progress: Whether to show a progress bar. By default, only on a terminal.
        linked_root: If the input is a linked dataset whose own inputs have moved: where they are now.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    options, target = request.options(), locate(request.out, request.storage_options)
    links = LinkSettings.of(request.linked_root, request.storage_options)
    with hub.advising(request.inputs, str(target)):
        found = search.find(request.inputs, target, request.reader, links)
    run_trial = functools.partial(trial.run, found, request.transform, target if request.append else None)
    with advice.tried(options, run_trial):
        return _convert(request, options, found, target)


def _convert(request: ConvertCall, options: Options, found: search.Found, target: Location) -> list[Converted]:
    inputs = datasets.sort(found, options)
    members = inputs.splits
    reads_files = not all(is_stored(own.format) for own in members.values())
    if request.reader and not reads_files:
        raise UsageError("The input is a converted dataset, which needs no reader. Leave that out.")
    if request.linked_root and reads_files and not request.append:
        raise UsageError("--linked-root applies only to an input that is a linked dataset. To make one, pass --link.")
    for place in [target, *(runs.place_of(target, split) for split in members if options.link)] if reads_files else ():
        if any(is_same_place(source, place) for source in found.given):
            raise UsageError(f"{place} is an input. Pass another directory as --out.")
    if (stat := target.stat()) and not stat.is_dir:
        raise UsageError(f"{target} is a file. Pass a directory as --out.")
    # Before the inputs are opened, so that a rewrite in place cannot replace episodes that it has not read.
    changes = {split: Change.of(runs.place_of(target, split), request.mode) for split in members}
    rewritten = _rewritten(members, changes, request)
    signature, is_in_place = signature_of(members, options, request, rewritten), bool(rewritten)
    transformed = runs.published_before(target, changes, signature, request, True) if is_in_place else set()
    jobs = []
    for split, change in changes.items():
        if split in transformed:  # only the report needs a plan
            jobs.append(plan(split, members[split], change, Options(), None, found.root))
        else:
            jobs.append(plan(split, members[split], change, options, request.transform, found.root))
    if not is_in_place:  # there, the plan follows from the generation that is read
        signature = with_plan(signature, jobs)
    run_tasks = functools.partial(_run_tasks, request)
    course = carry_out(target, jobs, signature, request, options, is_in_place, run_tasks)
    with contextlib.nullcontext(False) if request.dry_run else course as finished:
        if not finished and not request.dry_run and request.task is None:
            raise OSError(f"Some tasks left no output in {target}. All workers must be able to write there.")
        return report.describe(jobs, signature, inputs, finished)


def _rewritten(members: dict[str, Members], changes: dict[str, Change], request: ConvertCall) -> list[Location]:
    """The input datasets that the output replaces."""
    read = [file.location for own in members.values() if is_stored(own.format) for file in own.inputs]
    both = [one for one in read if any(is_same_place(one, other.directory) for other in changes.values())]
    if both and isinstance(request.inputs, EpisodeSource):
        raise UsageError(f"The view reads {both[0]}, and what it leaves out would be lost. Write to another directory.")
    if both and not request.overwrite:
        raise UsageError(f"{both[0]} is an input. Pass another directory as --out, or --overwrite to rewrite it.")
    return both


def _run_tasks(request: ConvertCall, jobs: Sequence[Job], pending: Tasks) -> None:
    if request.runner and pending:
        beam.run(jobs, pending, request.runner, request.beam_options)
    else:
        _run_here(jobs, pending, request.workers, request.progress)


def _run_here(jobs: Sequence[Job], tasks: Tasks, workers: int | None, progress: bool | None) -> None:
    with progress_bar("Converting", sum(jobs[job].input_bytes(task) for job, task in tasks), progress) as advance:
        if (workers or min(available_cores(), len(tasks))) > 1:
            processes.run(jobs, tasks, workers or available_cores(), advance)
            return
        for job, task in tasks:
            run_task(jobs[job], task, advance)
