"""`verify`: checks every byte of a dataset and, on request, compares it with the inputs it was made from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from converters.conversion.rewrite import Rewriter
from converters.conversion.terminal import progress_bar
from converters.discovery import datasets, search
from converters.inspection import comparison
from converters.inspection.damage import damage
from converters.model.episode import Transform
from converters.model.inputs import Members
from converters.model.options import Options
from converters.readers.registry import reader_for
from pipeline.base.errors import DataError, UsageError, some
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate, locate_all
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import (
    Contents,
    datasets_in,
)

_DESCRIPTIONS = re.compile(r"(/\.[^/]*|/features\.json|/dataset_info\.json|\.spec)$")


@dataclass
class Verdict:
    """`problems` is empty if all is well. `cautions` say what the dataset leaves out of its inputs on request."""

    episodes: int = 0
    problems: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def verify(
    path: PathLike,
    against: Paths | None = None,
    *,
    transform: Transform | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Verdict:
    """Checks a dataset, or each split in a directory. `transform` is the function that the conversion had, if any."""
    root, verdict = locate(path, storage_options), Verdict()
    inputs = (
        None if against is None else _Inputs(root, search.find(locate_all(against, storage_options), root), transform)
    )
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
                inputs.compare(directory, source, contents.conversion, verdict)
    if inputs:
        inputs.report_the_rest(verdict)
    return verdict


class _Inputs:
    """Matches the datasets under `root` with the inputs' splits, and keeps track of what none of them holds."""

    def __init__(self, root: Location, found: search.Found, transform: Transform | None) -> None:
        self._root, self._found, self._transform = root, found, transform
        self._unmatched: dict[str, Members] | None = None
        self._side_files: list[str] = []

    def compare(self, directory: Location, source: EpisodeSource, conversion: dict[str, Any], verdict: Verdict) -> None:
        options = self._options(directory, conversion)
        members, self._side_files = datasets.sort(self._found, options)
        if self._unmatched is None:
            self._unmatched = dict(members)
        split = "" if set(members) == {""} and directory == self._root else conversion["split"]
        if split not in members:
            verdict.problems.append(f"{directory}: the inputs hold no such split, only {list(members)}.")
            return
        self._unmatched.pop(split, None)
        rewriter = Rewriter(reader_for(members[split], options), self._transform)
        verdict.problems += comparison.differences(source, rewriter, conversion)
        verdict.cautions += [f"{source.path}: {loss}" for loss in comparison.losses(rewriter, conversion)]

    def _options(self, directory: Location, conversion: dict[str, Any]) -> Options:
        if not conversion:
            raise UsageError(f"{directory} was not made by a conversion, so there are no inputs to compare it with.")
        if conversion["transform"] and self._transform is None:
            raise UsageError(
                f"{directory} was made with a transform. Pass the same one: converters.verify(transform=...)."
            )
        return Options(**conversion["options"])

    def report_the_rest(self, verdict: Verdict) -> None:
        if unread := [file for file in self._side_files if not _DESCRIPTIONS.search(file)]:
            verdict.cautions.append(f"Side files were not converted: {some(unread, 10)}")
        for split, left in (self._unmatched or {}).items():
            verdict.problems.append(f"{self._root} does not hold the inputs' split {split!r} ({some(left.files, 2)}).")
