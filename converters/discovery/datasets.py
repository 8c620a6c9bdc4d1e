"""Sorts input files into the datasets that they become: one for all, or one per split."""

import re
from collections import Counter

from converters.discovery.search import Found
from converters.model.inputs import SPLITS, InputFile, Members
from converters.model.options import Options
from converters.readers.tfds import directory as tfds_info
from pipeline.base.errors import DataError, UsageError, some

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def sort(found: Found, options: Options) -> tuple[dict[str, Members], list[str]]:
    """Returns the datasets by split ("" for the only one), and the files that were passed over."""
    kinds = Counter(file.kind for file in found.files if file.kind not in (None, "empty"))
    frames = Counter(file.location.parent for file in found.files if _is_frame(file))
    if len(kinds) > 1 and (max(frames.values(), default=0) < 3 or kinds.keys() & {"tfrecord", "arrayrecord"}):
        del kinds["image"]  # previews beside the data
    if len(kinds) > 1:
        examples = some(next(str(file) for file in found.files if file.kind == kind) for kind in kinds)
        raise UsageError(f"The inputs are of several kinds ({examples}). Pass a glob that picks one kind.")
    kind = next(iter(kinds), None) or "tfrecord"
    tfds = tfds_info.find(found.files) if kind in ("tfrecord", "arrayrecord") else None
    counts = tfds.record_counts if tfds else {}

    suffixes = {_suffix(file) for file in found.files if file.kind == kind}

    def belongs(file: InputFile) -> bool:
        if kind == "image":
            return _is_frame(file)
        # A file of no known kind is a damaged input, unless its extension shows that it is something else.
        damaged = file.kind is None and (file.named or not suffixes or _suffix(file) in {"", *suffixes})
        return file.kind == kind or damaged or str(file) in counts

    files = [file for file in found.files if belongs(file)]
    side = found.side_files + [str(file) for file in found.files if not belongs(file)]
    if not files:
        problem = DataError if found.files else UsageError
        raise problem(
            f"There are no episodes in {found.root}: it has only empty or side files ({some(side) or 'none'})."
        )
    if options.merge_splits:
        groups = {"": files}
    elif tfds and tfds.split_of:
        groups = _grouped(files, [tfds.split(file) for file in files])
        if len(groups) == 1 and all(file.named for file in files):
            groups = {"": files}
    else:
        groups = _by_names(files, found.root)
    if options.schema is not None or tfds is None:
        return {
            split: Members(files, kind, options.schema, record_counts=counts) for split, files in groups.items()
        }, side
    return {split: Members(files, kind, tfds.schema, tfds.schema_file, counts) for split, files in groups.items()}, side


def _is_frame(file: InputFile) -> bool:
    return file.kind == "image" and bool(re.search(r"[0-9]", file.location.name.rpartition(".")[0]))


def _suffix(file: InputFile) -> str:
    match = re.search(r"\.[a-z]+[0-9]?$", file.location.name.lower())
    return match[0] if match else ""


def _grouped(files: list[InputFile], splits: list[str]) -> dict[str, list[InputFile]]:
    groups: dict[str, list[InputFile]] = {}
    for file, split in zip(files, splits, strict=True):
        groups.setdefault(split, []).append(file)
    return dict(sorted(groups.items()))


def _by_names(files: list[InputFile], root: str) -> dict[str, list[InputFile]]:
    folders = [str(file)[len(root) :].split("/")[:-1] for file in files]
    groups = _grouped(files, [next((name for name in path if name.lower() in SPLITS), "") for path in folders])
    if set(groups) == {""}:
        groups = _grouped(files, _named_splits(files, root))
    for folder, members in groups.items():
        if len(inner := set(_named_splits(members, root)) - {""}) > 1:
            raise UsageError(
                f"The files of {folder!r} are named as several splits ({some(sorted(inner))}). Convert them "
                "separately, or pass --merge-splits to make one dataset of all."
            )
    if "" in groups and len(groups) > 1:
        split = next(split for split in groups if split)
        raise UsageError(
            f"{groups[split][0]} is named as the split {split!r}, but {groups[''][0]} as none. Convert them "
            "separately, or pass --merge-splits to make one dataset of all."
        )
    return groups


def _named_splits(files: list[InputFile], root: str) -> list[str]:
    """The split that a word in each path names, as in train_00, pushTrain or trainset. A word in all names is none."""
    found = []
    for file in files:
        parts = str(file.location.parent if file.kind == "image" else file)[len(root) :].split("/")
        words = [(d, w.lower().removesuffix("set")) for d, part in enumerate(parts) for w in _WORD.findall(part)]
        found.append([(depth, word) for depth, word in words if word in SPLITS])
    shared = set(found[0]).intersection(*found)
    return [next((word for depth, word in reversed(own) if (depth, word) not in shared), "") for own in found]
