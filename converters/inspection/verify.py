"""`verify`: checks every byte of a dataset and, on request, compares it with the inputs it was made from."""

import contextlib
import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from converters.conversion import linked, sampling
from converters.conversion.stages import Recipe
from converters.conversion.terminal import progress_bar
from converters.discovery import datasets, search
from converters.discovery.datasets import Members
from converters.inspection import comparison, origins
from converters.inspection.damage import damage
from converters.model import parsing
from converters.model.episode import Reader, Transform
from converters.model.findings import Finding, Tally
from converters.model.inputs import Input
from converters.model.options import Options, matches
from converters.model.refusals import Fix, Pattern, Question
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Addition, Contents, LinkSettings, datasets_in


@dataclass
class Verdict:
    """What `verify` found.

        verdict = converters.verify("data/videos")
        assert verdict.ok, verdict.problems

    Args:
        episodes: How many were checked.
        problems: Damage, differences from the inputs, and recorded data that is missing though nobody dropped it.
        cautions: What else the dataset leaves out.
        uncompared: The episodes of a grown dataset whose inputs were not given.
        linked: For each dataset that was made with `--link`, the input files that it needs.
    """

    episodes: int = 0
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)
    linked: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems


def verify(
    path: PathLike,
    against: Paths | EpisodeSource | None = None,
    *,
    reader: Reader | str | None = None,
    transform: Transform | None = None,
    drop: str | Iterable[str] = (),
    linked_root: Paths | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum of a dataset and, if the inputs are given, every value against them.

        assert converters.verify("data/videos", against="recordings").ok

    Args:
        path: A dataset, or a directory with one for each split.
        against: The inputs that it was converted from.
        reader: The one that the conversion had, if any.
        transform: The one that the conversion had, if any.
        drop: Side files, and data such as "audio", that may be missing. It adds to the conversion's own `drop`.
        linked_root: Where the inputs of a linked dataset are now, if they have moved. All their video is decoded.
        progress: Whether to show a progress bar. The default is to show one on a terminal.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    root, verdict = locate(path, storage_options), Verdict()
    inputs = None
    if against is not None:
        conversions = [conversion for _, conversion in _additions_under(root) if conversion]
        if not reader and conversions and all("reader" in own for own in conversions):
            raise UsageError(f"{root} was made with a reader. Pass the same one, as --reader or reader=.")
        found = search.find(against, root, parsing.reader(reader), LinkSettings.of(linked_root, storage_options))
        inputs = _Inputs(root, conversions, found, transform, parsing.names(drop))
    for directory in datasets_in(root):
        try:
            contents = Contents(directory)
            source = EpisodeSource(directory, storage_options=storage_options, linked_root=linked_root)
        except DataError as error:
            verdict.problems.append(str(error))
            continue
        verdict.episodes += len(source)
        verdict.linked += [f"{directory}: {line}" for line in linked.lines(linked.describe(contents, source))]
        with source, progress_bar("Verifying", contents.shard_bytes, progress) as advance:
            verdict.problems += damage(contents, source, advance)
            try:
                if inputs:
                    inputs.compare(directory, source, contents, verdict)
            except Question as question:  # an earlier release may have guessed, or these are other inputs
                verdict.problems.append(f"{directory} cannot be compared. Converting these inputs now asks: {question}")
    if inputs:
        inputs.report_the_rest(verdict)
    return verdict


def _additions_under(root: Location) -> list[Addition]:
    additions = []
    for directory in datasets_in(root):
        with contextlib.suppress(DataError):  # reported when its turn comes
            additions += Contents(directory).additions
    return additions


class _Inputs:
    """Matches the datasets under `root` with the inputs' splits, and keeps track of what none of them holds."""

    def __init__(
        self,
        root: Location,
        conversions: list[dict[str, Any]],
        found: search.Found,
        transform: Transform | None,
        drop: list[str],
    ) -> None:
        self._root, self._found, self._transform, self._drop = root, found, transform, drop
        self._options = [Options(**own["options"]) for own in conversions]
        self._has_transforms = any(own.get("transform") for own in conversions)
        claimed = [claim.input for claim in self._found.claims]
        self._appended = {own for each in conversions for own in origins.files_of(each.get("inputs", {}), claimed)}
        self._sorted: datasets.Sorted | None = None
        self._unmatched: dict[str, Members] | None = None

    def compare(self, directory: Location, source: EpisodeSource, contents: Contents, verdict: Verdict) -> None:
        if not any(addition.conversion for addition in contents.additions):
            raise UsageError(f"{directory} was not made by a conversion, so there are no inputs to compare it with.")
        compared, left_out = False, []
        for addition in contents.additions:
            if recipe := self._recipe(directory, addition.conversion, source):
                self._compare(source, replace(recipe, fields=source.fields), addition, verdict)
                compared = True
            elif addition.episodes:
                left_out.append(f"{addition.episodes.start:,} to {addition.episodes.stop - 1:,}")
        if left_out and (compared or self._appended):
            verdict.uncompared.append(f"{directory}: episodes {some(left_out)} are not from these inputs.")
        elif left_out:
            verdict.problems.append(f"{directory}: the inputs hold no such split, only {list(self._unmatched or ())}.")

    def _compare(self, source: EpisodeSource, recipe: Recipe, addition: Addition, verdict: Verdict) -> None:
        missing, others = Tally(), Tally()

        def tell(finding: Finding) -> None:
            if lost := [name for name in finding.lost if recipe.options.keeps(name) and not matches(name, self._drop)]:
                missing.add(finding._replace(text=f"{finding.text}. {_way_out(lost)}"))
            elif not finding.is_harmless:
                others.add(finding)

        for finding in recipe.description.findings:
            tell(finding)
        verdict.problems += comparison.differences(source, recipe, addition, tell)
        verdict.problems += missing.lines()
        losses = comparison.chosen_losses(source, recipe, addition.conversion)
        verdict.cautions += [f"{source.path}: {loss}" for loss in (*losses, *others.lines())]

    def _recipe(self, directory: Location, conversion: dict[str, Any], source: EpisodeSource) -> Recipe | None:
        """Makes a conversion's episodes again, if its inputs are among the given ones."""
        if not conversion:
            return None
        options = replace(Options(**conversion["options"]), link=False)  # so that the files are decoded as a whole
        if "ids" not in conversion:  # releases without --gaps and --fit joined the steps, and stretched the frames
            options = replace(options, gaps="join", fit="stretch" if options.resize else None)
        if "inputs" in conversion:
            members = self._members_of_append(conversion, options)
        else:
            members = self._first_members(directory, conversion, options)
        if members is None:
            return None
        if conversion["transform"] and self._transform is None:
            raise UsageError(
                f"{directory} was made with a transform. Pass the same one: converters.verify(transform=...)."
            )
        is_for_others = not conversion["transform"] and self._has_transforms
        return sampling.recipe_for(members, options, None if is_for_others else self._transform, source.fields)

    def _only(self, inputs: Iterable[Input]) -> search.Found:
        wanted = set(inputs)
        return self._found._replace(claims=[claim for claim in self._found.claims if claim.input in wanted])

    def _members_of_append(self, conversion: dict[str, Any], options: Options) -> Members | None:
        if not (files := origins.files_of(conversion["inputs"], [claim.input for claim in self._found.claims])):
            return None
        members = datasets.sort(self._only(files), replace(options, merge_splits=True)).splits[""]
        splits = (
            members.format.splits(members.inputs, options) if members.format.splits and not options.merge_splits else {}
        )
        return replace(members, inputs=splits.get(conversion["split"], members.inputs))

    def _first_members(self, directory: Location, conversion: dict[str, Any], options: Options) -> Members | None:
        found = self._only(claim.input for claim in self._found.claims if claim.input not in self._appended)
        if self._appended and all(claim.input.is_weak for claim in found.claims) and not self._is_first(found):
            return None
        self._sorted = datasets.sort(found, options)
        members = self._sorted.splits
        if self._unmatched is None:
            self._unmatched = dict(members)
        split = "" if set(members) == {""} and directory == self._root else conversion["split"]
        self._unmatched.pop(split, None)
        return members.get(split)

    def _is_first(self, rest: search.Found) -> bool:
        """Whether weak inputs are of the appended ones' format, and so no mere previews."""
        formats = {claim.format for claim in self._found.claims if claim.input in self._appended}
        return any(claim.format in formats for claim in rest.claims)

    def report_the_rest(self, verdict: Verdict) -> None:
        left_over = [own for own, _ in self._found.claims if not own.is_weak and own not in self._appended]
        if left_over and self._unmatched is None:
            verdict.problems.append(f"{self._root} does not hold {some(left_over)}.")
        for split, left in (self._unmatched or {}).items():
            verdict.problems.append(f"{self._root} does not hold the inputs' split {split!r} ({some(left.inputs, 2)}).")
        if not self._sorted and not self._appended:
            return
        _, side_files, unconverted, unused = self._sorted or datasets.sort(
            self._only(self._appended), replace(self._options[-1], merge_splits=True)
        )
        dropped = [*self._drop, *(pattern for options in self._options for pattern in options.drop)]
        if lost := [file for file in unconverted if not matches(file.location.name, dropped)]:
            parts = (os.path.splitext(file.location.name) for file in lost)
            names = sorted({Pattern(f"*{glob.escape(suffix)}") if suffix else stem for stem, suffix in parts})
            hint = " Converting with --sidecars adds those that are named like a video." * bool(unused & set(lost))
            verdict.problems.append(
                f"These may hold recorded data, and were not converted: {some(lost, 10)}.{hint} {_way_out(names)}."
            )
        told = set(lost)
        if rest := [file for file in side_files if file not in told and not file.location.name.startswith(".")]:
            verdict.cautions.append(f"Side files were not converted: {some(rest, 10)}")


def _way_out(names: list[str]) -> str:
    return f"If that may be lost, verify with {Fix(drop=names).flags}"
