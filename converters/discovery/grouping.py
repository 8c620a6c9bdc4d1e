"""Groups files into splits, by a catalogue or by the words in their paths."""

import re

from converters.model.inputs import SPLITS, Catalogue, InputFile
from pipeline.base.errors import UsageError, some

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def by_catalogue(files: list[InputFile], catalogue: Catalogue) -> dict[str, list[InputFile]]:
    groups = _grouped(files, [catalogue.split(file) for file in files])
    is_picked_split = len(groups) == 1 and all(file.named for file in files)
    return {"": files} if is_picked_split else groups


def by_names(files: list[InputFile], root: str) -> dict[str, list[InputFile]]:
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


def _grouped(files: list[InputFile], splits: list[str]) -> dict[str, list[InputFile]]:
    groups: dict[str, list[InputFile]] = {}
    for file, split in zip(files, splits, strict=True):
        groups.setdefault(split, []).append(file)
    return dict(sorted(groups.items()))


def _named_splits(files: list[InputFile], root: str) -> list[str]:
    """The split that a word in each path names, as in train_00, pushTrain or trainset. A word in all names is none."""
    found = []
    for file in files:
        parts = str(file.location.parent if file.may_be_frame else file)[len(root) :].split("/")
        words = [(d, w.lower().removesuffix("set")) for d, part in enumerate(parts) for w in _WORD.findall(part)]
        found.append([(depth, word) for depth, word in words if word in SPLITS])
    shared = set(found[0]).intersection(*found)
    return [next((word for depth, word in reversed(own) if (depth, word) not in shared), "") for own in found]
