"""Sorts input files into the datasets that they become: one for all, or one per split."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

from converters.discovery import doubts, foreign, grouping
from converters.discovery.search import Found
from converters.model.inputs import Catalogue, FileKind, InputFile, Members
from converters.model.options import Options
from converters.readers import registry
from pipeline.base.errors import DataError, UsageError, some

_FEWEST_FRAMES = 3  # in one folder, for images beside other data to be more than previews


def sort(found: Found, options: Options) -> tuple[dict[str, Members], list[str]]:
    """Returns the datasets by split ("" for the only one), and the files that were passed over."""
    found = found._replace(files=registry.reclaimed(found.files))
    kind = _only_kind(found.files)
    catalogue = registry.catalogue_of(kind, found.files)
    counts = catalogue.record_counts if catalogue else {}
    foreign.refuse_unknown(found.files, is_described=bool(catalogue or options.schema))
    foreigners, remarks = foreign.beside([file for file in found.files if str(file) not in counts], kind)
    files, others = _partition(found.files, kind, counts, foreigners)
    side = found.side_files + [str(file) for file in others]
    if not files:
        foreign.refuse_archives(found.side_files)
        problem = DataError if found.files else UsageError
        raise problem(
            f"There are no episodes in {found.root}: it has only empty or side files ({some(side) or 'none'})."
        )
    if catalogue:
        side = [path for path in side if path not in catalogue.own_files]  # they were read, not passed over
    whole = Members(files, kind, options.schema, record_counts=counts)
    if catalogue and catalogue.schema_file and options.schema is None:
        whole = replace(whole, schema=catalogue.schema, schema_file=catalogue.schema_file)
    return _by_split(whole, catalogue, found.root, remarks, options), side


def _by_split(
    whole: Members, catalogue: Catalogue | None, root: str, remarks: list[str], options: Options
) -> dict[str, Members]:
    files = list(whole.files)
    groups = {"": files} if options.merge_splits else _splits(files, catalogue, root)
    if not options.merge_splits and not catalogue:
        remarks = remarks + grouping.merged_folders(groups, root)
    about = doubts.about(files)
    splits = {
        split: replace(whole, files=own, doubts=remarks + [text for file in own for text in about.get(file, ())])
        for split, own in groups.items()
    }
    if set(splits) == {""} and not options.merge_splits:
        return registry.subsets_of(splits[""], options) or splits
    return splits


def _splits(files: list[InputFile], catalogue: Catalogue | None, root: str) -> dict[str, list[InputFile]]:
    if catalogue and catalogue.split_of:
        return grouping.by_catalogue(files, catalogue)
    return grouping.by_names(files, root)


def _only_kind(files: list[InputFile]) -> FileKind:
    first_of: dict[FileKind, InputFile] = {}
    for file in files:
        if file.kind:
            first_of.setdefault(file.kind, file)
    if len(first_of) > 1 and _images_are_previews(files, first_of):
        first_of = {kind: file for kind, file in first_of.items() if not file.may_be_frame}
    if len(first_of) > 1:
        raise UsageError(
            f"The inputs are of several kinds ({some(first_of.values())}). Pass a glob that picks one kind."
        )
    return next(iter(first_of), registry.FALLBACK_KIND)


def _images_are_previews(files: list[InputFile], kinds: Iterable[FileKind]) -> bool:
    frames_by_folder = Counter(file.location.parent for file in files if file.is_frame)
    return max(frames_by_folder.values(), default=0) < _FEWEST_FRAMES or any(kind.holds_records for kind in kinds)


def _partition(
    files: list[InputFile], kind: FileKind, listed: Container[str], foreigners: Container[InputFile]
) -> tuple[list[InputFile], list[InputFile]]:
    """The files that belong to a dataset of this kind, and the others."""
    suffixes = {foreign.suffix_of(file) for file in files if file.kind == kind}

    def is_damaged(file: InputFile) -> bool:
        # A file of no known kind is a damaged input, unless its extension shows that it is something else.
        is_unknown = file.kind is None and file.size > 0 and file not in foreigners
        return is_unknown and (file.named or not suffixes or foreign.suffix_of(file) in {"", *suffixes})

    members: list[InputFile] = []
    others: list[InputFile] = []
    for file in files:
        belongs = file.is_frame if kind.is_frame else file.kind == kind or is_damaged(file) or str(file) in listed
        (members if belongs else others).append(file)
    return members, others
