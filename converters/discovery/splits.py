"""Groups inputs into splits by the words in their paths."""

import re
from collections.abc import Iterator, Mapping, Sequence

from converters.model.findings import Finding
from converters.model.inputs import SPLITS, Input
from converters.model.refusals import Fix, Question
from pipeline.base.errors import some

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_QUALIFIERS = ("seen", "unseen", "novel", "iid", "ood", "heldout")  # each makes a split of its own


def by_names(files: list[Input], root: str) -> dict[str, list[Input]]:
    folders = [_folders(file, root) for file in files]
    groups = _grouped(files, [next((name for name in path if name.lower() in SPLITS), "") for path in folders])
    if set(groups) == {""}:
        groups = _grouped(files, _named_splits(files, root))
    for folder, members in groups.items():
        if len(inner := set(_named_splits(members, root)) - {""}) > 1:
            raise _mixed(f"The files of {folder!r} are named as several splits ({some(sorted(inner))}).")
    if "" in groups and len(groups) > 1:
        split = next(split for split in groups if split)
        raise _mixed(f"{groups[split][0]} is named as the split {split!r}, but {groups[''][0]} as none.")
    return {name: own for split, members in groups.items() for name, own in _qualified(split, members, root).items()}


def _mixed(problem: str) -> Question:
    return Question(problem, "", [Fix("to make one dataset of all", merge_splits=True)], "Or convert them separately.")


def _folders(file: Input, root: str) -> list[str]:
    return file.root.path[len(root) :].split("/")


def _qualified(split: str, files: list[Input], root: str) -> dict[str, list[Input]]:
    """Keeps test_seen and test_unseen apart."""
    words = [[word for _, word in _words(file, root)] for file in files]
    qualifiers = [[word for word in dict.fromkeys(own) if word in _QUALIFIERS] for own in words]
    shared = split or next((word for word in words[0] if word in SPLITS), "")
    if not shared or len(set(map(tuple, qualifiers))) < 2:
        return {split: files}
    return _grouped(files, ["_".join([shared, *own]) for own in qualifiers])


def merged_folders(groups: Mapping[str, Sequence[Input]], root: str) -> Iterator[Finding]:
    """Names folders such as test_easy and test_hard, which become one dataset."""
    for files in groups.values():
        folders = {part for file in files for part in _folders(file, root)}
        named = sorted(folder for folder in folders if {word.lower() for word in _WORD.findall(folder)} & set(SPLITS))
        if len({tuple(_WORD.findall(folder)) for folder in named}) > 1:
            yield Finding(f"The folders {some(named)} are taken for one split. If they are several, convert each alone")


def _words(file: Input, root: str) -> list[tuple[int, str]]:
    """Each with the depth of its part of the path."""
    parts = str(file)[len(root) :].split("/")
    return [(d, word.lower().removesuffix("set")) for d, part in enumerate(parts) for word in _WORD.findall(part)]


def _grouped(files: list[Input], splits: list[str]) -> dict[str, list[Input]]:
    groups: dict[str, list[Input]] = {}
    for file, split in zip(files, splits, strict=True):
        groups.setdefault(split, []).append(file)
    return dict(sorted(groups.items()))


def _named_splits(files: list[Input], root: str) -> list[str]:
    """The split that a word in each path names, as in train_00, pushTrain or trainset. A word in all names is none."""
    found = [[(depth, word) for depth, word in _words(file, root) if word in SPLITS] for file in files]
    shared = set(found[0]).intersection(*found)
    return [next((word for depth, word in reversed(own) if (depth, word) not in shared), "") for own in found]
