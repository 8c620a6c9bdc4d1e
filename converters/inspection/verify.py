"""`verify`: checks every byte of a dataset and, on request, compares it with the inputs it was made from."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from converters.conversion.rewrite import Rewriter
from converters.conversion.terminal import progress_bar
from converters.discovery import datasets, search
from converters.inspection import comparison, origins
from converters.inspection.damage import damage
from converters.model.episode import Transform
from converters.model.inputs import InputFile, Members
from converters.model.options import Options
from converters.readers.registry import reader_for, subsets_of
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate, locate_all
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import Addition, Contents, datasets_in

_DESCRIPTIONS = re.compile(r"(/\.[^/]*|/features\.json|/dataset_info\.json|\.spec)$")


@dataclass
class Verdict:
    """What `verify` found.

        verdict = converters.verify("data/videos")
        assert verdict.ok, verdict.problems

    Args:
        episodes: How many were checked.
        problems: Damage, and differences from the inputs.
        cautions: What the dataset leaves out, and what is doubtful.
        uncompared: The episodes of a grown dataset whose inputs were not given.
    """

    episodes: int = 0
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    uncompared: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether there are no `problems`."""
        return not self.problems


def verify(
    path: PathLike,
    against: Paths | None = None,
    *,
    transform: Transform | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Checks every checksum of a dataset and, if the inputs are given, every value against them.

        assert converters.verify("data/videos", against="recordings").ok

    Args:
        path: A dataset, or a directory with one for each split.
        against: The inputs that it was converted from.
        transform: The function that the conversion had, if any.
        progress: Whether to show a progress bar. The default is to show one on a terminal.
        storage_options: The object store's settings, such as an endpoint or keys.
    """
    root, verdict = locate(path, storage_options), Verdict()
    inputs = None
    if against is not None:
        inputs = _Inputs(root, search.find(locate_all(against, storage_options), root), transform)
    for directory in datasets_in(root):
        try:
            contents, source = Contents(directory), EpisodeSource(directory)
        except DataError as error:
            verdict.problems.append(str(error))
            continue
        verdict.episodes += len(source)
        with source, progress_bar("Verifying", contents.shard_bytes, progress) as advance:
            verdict.problems += damage(contents, source, advance)
            if inputs:
                inputs.compare(directory, source, contents, verdict)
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

    def __init__(self, root: Location, found: search.Found, transform: Transform | None) -> None:
        self._root, self._found, self._transform = root, found, transform
        self._unmatched: dict[str, Members] | None = None
        self._side_files = found.side_files
        self._appended: set[InputFile] = set()
        additions = _additions_under(root)
        self._has_transforms = any(addition.conversion.get("transform") for addition in additions)
        for addition in additions:
            self._appended.update(origins.files_of(addition.conversion.get("inputs", {}), found.files))

    def compare(self, directory: Location, source: EpisodeSource, contents: Contents, verdict: Verdict) -> None:
        if not any(addition.conversion for addition in contents.additions):
            raise UsageError(f"{directory} was not made by a conversion, so there are no inputs to compare it with.")
        compared, left_out = False, []
        for addition in contents.additions:
            if rewriter := self._rewriter(directory, addition.conversion):
                verdict.problems += comparison.differences(source, rewriter, addition)
                losses = comparison.losses(source, rewriter, addition.conversion)
                verdict.cautions += [f"{source.path}: {loss}" for loss in losses]
                compared = True
            elif addition.episodes:
                left_out.append(f"{addition.episodes.start:,} to {addition.episodes.stop - 1:,}")
        if left_out and (compared or self._appended):
            verdict.uncompared.append(f"{directory}: episodes {some(left_out)} are not from these inputs.")
        elif left_out:
            verdict.problems.append(f"{directory}: the inputs hold no such split, only {list(self._unmatched or ())}.")

    def _rewriter(self, directory: Location, conversion: dict[str, Any]) -> Rewriter | None:
        """Makes a conversion's episodes again, if its inputs are among the given ones."""
        if not conversion:
            return None
        options = Options(**conversion["options"])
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
        return Rewriter(reader_for(members, options), None if is_for_others else self._transform)

    def _members_of_append(self, conversion: dict[str, Any], options: Options) -> Members | None:
        if not (files := origins.files_of(conversion["inputs"], self._found.files)):
            return None
        members = datasets.sort(self._found._replace(files=files), replace(options, merge_splits=True))[0][""]
        return members if options.merge_splits else subsets_of(members, options).get(conversion["split"], members)

    def _first_members(self, directory: Location, conversion: dict[str, Any], options: Options) -> Members | None:
        files = [file for file in self._found.files if file not in self._appended]
        if self._appended and not any(file.kind for file in files):
            return None
        members, self._side_files = datasets.sort(self._found._replace(files=files), options)
        if self._unmatched is None:
            self._unmatched = dict(members)
        split = "" if set(members) == {""} and directory == self._root else conversion["split"]
        self._unmatched.pop(split, None)
        return members.get(split)

    def report_the_rest(self, verdict: Verdict) -> None:
        if unread := [file for file in self._side_files if not _DESCRIPTIONS.search(file)]:
            verdict.cautions.append(f"Side files were not converted: {some(unread, 10)}")
        left_over = [file for file in self._found.files if file.kind and file not in self._appended]
        if left_over and self._unmatched is None:
            verdict.problems.append(f"{self._root} does not hold {some(left_over)}.")
        for split, left in (self._unmatched or {}).items():
            verdict.problems.append(f"{self._root} does not hold the inputs' split {split!r} ({some(left.files, 2)}).")
