"""The arguments of `convert`: the options, and how to carry the conversion out."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from converters.model import parsing
from converters.model.declaration import Flag, Option, declared_in, switch
from converters.model.episode import Reader, Transform
from converters.model.options import Options, Switch
from pipeline.base import arguments, limits
from pipeline.base.errors import NotFoundError, UsageError
from pipeline.files.location import Location
from pipeline.files.paths import PathLike, Paths, locate
from pipeline.sources.source import EpisodeSource
from pipeline.store.toolkit import APPEND, CREATE, OVERWRITE


@dataclass(frozen=True)
class ConvertCall(Options):
    """What is declared here, and not in `Options`, is not stored in manifests."""

    inputs: Paths | EpisodeSource
    out: PathLike
    _: KW_ONLY
    reader: Option[Reader | str | None, Reader | None] = Option(None, parsing.READER, parsing.reader)
    transform: Transform | None = None
    transform_version: str | int | None = None
    overwrite: Switch = Option(False, switch("Replace the dataset in DIR."))
    append: Switch = Option(False, switch("Add to the dataset in DIR."))
    space_check: Switch = Option(
        True, switch("Start even if the estimate does not fit.", operator.not_, "--no-space-check")
    )
    dry_run: Switch = Option(False, switch("Print the layout, fields and estimated size."))
    workers: Option[int | None, int | None] = Option(
        None,
        Flag("N", "Processes; by default one per core.", int),
        lambda count: None if count is None else arguments.integer("--workers", count, 1),
    )
    task: Option[tuple[int, int] | None, tuple[int, int] | None] = Option(
        None, Flag("I/N", "Do share I of N, from 0. The last to finish joins them.", read=parsing.task)
    )
    runner: Option[str | None, str | None] = Option(
        None, Flag("NAME", "Run on this Beam runner. Put Beam's options last.")
    )
    beam_options: Sequence[str] = ()
    progress: bool | None = None
    linked_root: Option[Paths | None, Paths | None] = Option(None, parsing.LINKED_ROOT)
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beam_options and not self.runner:
            raise UsageError(
                f"No such option: {self.beam_options[0]}. See `episodes convert --help`; Beam's options need --runner."
            )
        if self.append and self.overwrite:
            raise UsageError("--overwrite replaces the dataset, and --append adds to it. Pass only one.")
        if self.transform_version is not None and self.transform is None and self.reader is None:
            raise UsageError(
                "transform_version names a version of `transform` or `reader`, but there is none. Leave it out."
            )
        if self.task is None:
            return
        share, shares = self.task[0], self.task[1]
        if not 0 <= arguments.integer("--task", share) < arguments.integer("--task", shares):
            raise UsageError(f"--task I/N needs 0 <= I < N, but is {share}/{shares}.")
        arguments.at_most("The N of --task I/N", int(shares), limits.PARTS, "Use fewer tasks.")
        if not self.is_resumable:
            raise UsageError(
                "The tasks of a job array must all apply the same transform, and nothing shows that they do. Pass "
                'transform_version, as in transform_version="1", and change it whenever the transform changes.'
            )
        if self.runner or self.overwrite:
            raise UsageError(
                "--task goes with neither --runner nor --overwrite, which would undo the other tasks' work."
            )

    @property
    def mode(self) -> str:
        return OVERWRITE if self.overwrite else APPEND if self.append else CREATE

    @property
    def is_resumable(self) -> bool:
        """Whether another run's parts can be known to be this one's."""
        return self.transform is None or self.transform_version is not None

    def options(self) -> Options:
        values = {keyword: getattr(self, keyword) for keyword in declared_in(Options)}
        if self.schema is not None:
            values["schema"] = _read_schema(locate(self.schema, self.storage_options))
        return Options(**values)


def _read_schema(file: Location) -> dict[str, Any]:
    stat = file.stat()
    if stat is None:
        raise NotFoundError(f"--schema {file} does not exist. Pass the dataset's features.json.")
    return _read_schema(file / "features.json") if stat.is_dir else file.read_json()
