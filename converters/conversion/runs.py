"""The record that a conversion keeps in its output until it ends, and what earlier runs have published."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from converters.conversion.signature import Signature, digest
from converters.model.request import ConvertCall
from pipeline.base.errors import DataError, UsageError
from pipeline.files.location import Location
from pipeline.store.toolkit import APPEND, OVERWRITE, Change, additions_of, read_commit

FOLDER = ".converting"  # it outlives the splits' own folders of unfinished work


@dataclass(frozen=True)
class ConversionRun:
    """Its file is named by its content, so no run can write or remove another's by being late."""

    signature: Signature
    appends: bool
    is_in_place: bool
    is_array: bool
    job: str
    generations: dict[str, int]  # by split: the one that this run publishes

    def file(self, out: Location) -> Location:
        return out / FOLDER / f"run-{digest(asdict(self))}.json"

    def write(self, out: Location) -> None:
        self.file(out).write(json.dumps(asdict(self)).encode())

    def continues(self, earlier: Sequence["ConversionRun"]) -> bool:
        return any((run.job, run.generations) == (self.job, self.generations) for run in earlier)

    def published(self, out: Location) -> set[str]:
        return {split for split, number in self.generations.items() if self.is_commit(place_of(out, split), number)}

    def is_commit(self, directory: Location, generation: int) -> bool:
        """Whether that generation was made by a conversion with this run's signature."""
        with contextlib.suppress(DataError):
            if commit := read_commit(directory, generation):
                return bool(additions_of(commit)[-1].conversion.get("signature") == self.signature)
        return False


def place_of(out: Location, split: str) -> Location:
    return out / split if split else out


def read_all(out: Location) -> list[ConversionRun]:
    """The runs that have begun in `out`, and not ended."""
    folder, runs = out / FOLDER, []
    for name in sorted(folder.children()):
        if name == "signature.json":
            raise UsageError(
                f"{out} holds a conversion by an earlier release. Finish it with that, or remove {folder}."
            )
        if name.startswith("run-"):
            with contextlib.suppress(FileNotFoundError):  # it has just ended
                runs.append(ConversionRun(**(folder / name).read_json()))
    return runs


def end(out: Location, generations: Mapping[str, int]) -> None:
    """Removes the records of the runs that were to publish one of these `generations`, or an earlier one."""
    folder = out / FOLDER
    with contextlib.suppress(OSError):  # the conversion is done, and must not be repeated
        for name in folder.children():
            if name.startswith("."):  # half written
                (folder / name).remove()
        for run in read_all(out):
            if any(number <= generations.get(split, -1) for split, number in run.generations.items()):
                run.file(out).remove()
        folder.remove_if_empty()


def published_before(
    out: Location, changes: Mapping[str, Change], signature: Signature, request: ConvertCall, is_in_place: bool
) -> set[str]:
    """The splits that an unfinished run with this signature has published. A finished one counts only for a task."""
    holding = {split for split, change in changes.items() if _holds(change, signature, is_in_place)}
    if request.task or (request.mode == APPEND and request.is_resumable and holding != changes.keys()):
        return holding
    if runs := read_all(out):
        return holding & set().union(*(run.published(out) for run in runs if run.signature == signature))
    was_ending = (out / FOLDER).exists() and not any(change.work.exists() for change in changes.values())
    return holding if was_ending and holding == changes.keys() else set()


def _holds(change: Change, signature: Signature, is_in_place: bool) -> bool:
    made_by = [added.conversion.get("signature") for added in additions_of(change.parent)] if change.parent else []
    if change.mode == OVERWRITE and not is_in_place:  # what was appended since must be replaced too
        return made_by == [signature]
    return signature in made_by


def check_not_half_rewritten(out: Location, own: ConversionRun, earlier: Sequence[ConversionRun]) -> None:
    """Refuses a rewrite in place that would transform some splits twice."""
    for run in earlier if own.is_in_place else ():
        done = run.published(out) if run.is_in_place else set()
        left = {split: number for split, number in run.generations.items() if done and split not in done}
        waiting = {split for split, number in left.items() if own.generations.get(split) == number}
        if run.signature != own.signature and waiting:
            advice = "Run the original command to finish it, or convert the other splits one by one"
        elif run.signature == own.signature and waiting != left.keys():
            advice = (
                f"The other splits have changed since. Convert them one by one if need be, and remove {out / FOLDER}"
            )
        else:
            continue
        first = place_of(out, min(done))
        raise UsageError(f"An earlier conversion in place was interrupted after it had rewritten {first}. {advice}.")
