"""Groups files into splits, by a catalogue or by the words in their paths."""

import re

from converters.model.inputs import SPLITS, Catalogue, InputFile
from pipeline.base.errors import UsageError, some

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_QUALIFIERS = ("seen", "unseen", "novel", "iid", "ood", "heldout")  # each makes a split of its own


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
                f"The files of {folder!r} are named as several splits ({some(sorted(inner))}), so convert them "
                "separately. Pass --merge-splits to make one dataset of all."
            )
    if "" in groups and len(groups) > 1:
        split = next(split for split in groups if split)
        raise UsageError(
            f"{groups[split][0]} is named as the split {split!r}, but {groups[''][0]} as none, so convert them "
            "separately. Pass --merge-splits to make one dataset of all."
        )
    return {name: own for split, members in groups.items() for name, own in _qualified(split, members, root).items()}


def _qualified(split: str, files: list[InputFile], root: str) -> dict[str, list[InputFile]]:
    """Keeps test_seen and test_unseen apart."""
    words = [[word for _, word in _words(file, root)] for file in files]
    qualifiers = [[word for word in dict.fromkeys(own) if word in _QUALIFIERS] for own in words]
    shared = split or next((word for word in words[0] if word in SPLITS), "")
    if not shared or len(set(map(tuple, qualifiers))) < 2:
        return {split: files}
    return _grouped(files, ["_".join([shared, *own]) for own in qualifiers])


def merged_folders(groups: dict[str, list[InputFile]], root: str) -> list[str]:
    """Notes on folders such as test_easy and test_hard, which become one dataset."""
    notes = []
    for files in groups.values():
        folders = {part for file in files for part in str(file)[len(root) :].split("/")[:-1]}
        named = sorted(folder for folder in folders if {word.lower() for word in _WORD.findall(folder)} & set(SPLITS))
        if len({tuple(_WORD.findall(folder)) for folder in named}) > 1:
            notes.append(f"The folders {some(named)} are taken for one split. If they are several, convert each alone.")
    return notes


def _words(file: InputFile, root: str) -> list[tuple[int, str]]:
    """Each with the depth of its part of the path."""
    parts = str(file.location.parent if file.may_be_frame else file)[len(root) :].split("/")
    return [(d, word.lower().removesuffix("set")) for d, part in enumerate(parts) for word in _WORD.findall(part)]


def _grouped(files: list[InputFile], splits: list[str]) -> dict[str, list[InputFile]]:
    groups: dict[str, list[InputFile]] = {}
    for file, split in zip(files, splits, strict=True):
        groups.setdefault(split, []).append(file)
    return dict(sorted(groups.items()))


def _named_splits(files: list[InputFile], root: str) -> list[str]:
    """The split that a word in each path names, as in train_00, pushTrain or trainset. A word in all names is none."""
    found = [[(depth, word) for depth, word in _words(file, root) if word in SPLITS] for file in files]
    shared = set(found[0]).intersection(*found)
    return [next((word for depth, word in reversed(own) if (depth, word) not in shared), "") for own in found]
