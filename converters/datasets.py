"""Sorts input files into the datasets that they become: one for all, or one per split."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from converters.inputs import Found, InputFile
from converters.options import Options
from converters.readers import tfds_info
from pipeline.errors import DataError, UsageError, some

_SPLITS = ("train", "training", "val", "valid", "validation", "eval", "test", "testing")


@dataclass
class Members:
    """The files of one dataset, all of one kind, and what TFDS says about them."""

    files: list[InputFile]
    kind: str
    schema: dict[str, Any] | None = None
    schema_file: str = "--schema"
    record_counts: dict[str, int] = field(default_factory=dict)


def sort(found: Found, options: Options) -> tuple[dict[str, Members], list[str]]:
    """Returns the datasets by split ("" for the only one), and the files that were passed over."""
    kinds = Counter(file.kind for file in found.files if file.kind not in (None, "empty"))
    if len(kinds) > 1:
        del kinds["image"]  # previews beside the data
    if len(kinds) > 1:
        examples = some(next(str(file) for file in found.files if file.kind == kind) for kind in kinds)
        raise UsageError(f"The inputs are of several kinds ({examples}). Pass a glob that picks one kind.")
    kind = next(iter(kinds), None) or "tfrecord"
    tfds = tfds_info.find(found.files) if kind in ("tfrecord", "arrayrecord") else None
    counts = tfds.record_counts if tfds else {}

    def belongs(file: InputFile) -> bool:
        if kind == "image":
            return file.kind == "image" and bool(re.search(r"[0-9]", file.location.name.rpartition(".")[0]))
        return file.kind in (kind, None) or str(file) in counts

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


def _grouped(files: list[InputFile], splits: list[str]) -> dict[str, list[InputFile]]:
    groups: dict[str, list[InputFile]] = {}
    for file, split in zip(files, splits, strict=True):
        groups.setdefault(split, []).append(file)
    return dict(sorted(groups.items()))


def _by_names(files: list[InputFile], root: str) -> dict[str, list[InputFile]]:
    folders = [str(file)[len(root) :].split("/")[:-1] for file in files]
    groups = _grouped(files, [next((name for name in path if name.lower() in _SPLITS), "") for path in folders])
    if set(groups) == {""}:
        # Frames are named by their folder. A word in a longer name counts too, as in train_00.tfrecord.
        names = [str(file.location.parent if file.kind == "image" else file)[len(root) :].lower() for file in files]
        words = [re.findall(r"[a-z]+", name) for name in names]
        shared = set.intersection(*map(set, words))
        splits = [next((w for w in reversed(found) if w in _SPLITS and w not in shared), "") for found in words]
        groups = _grouped(files, splits)
    if "" in groups and len(groups) > 1:
        split = next(split for split in groups if split)
        raise UsageError(
            f"{groups[split][0]} is named as the split {split!r}, but {groups[''][0]} as none. Convert them "
            "separately, or pass --merge-splits to make one dataset of all."
        )
    return groups
