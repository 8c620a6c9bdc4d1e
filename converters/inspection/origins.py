"""Tells which of the given inputs each append was made from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from converters.model.inputs import Input


def files_of(recorded: Mapping[str, Sequence[Any]], files: Sequence[Input]) -> list[Input]:
    """`recorded` has each path's size and stamp. A file that has moved is known by its size and the end of its path."""
    by_path = {str(file): file for file in files}
    # Earlier releases listed each frame of a folder, and a part of a LeRobot set as "PATH (SPLIT)".
    for path in recorded.keys() - by_path.keys():
        if (whole := by_path.get(path.rpartition(" (")[0]) or by_path.get(path.rpartition("/")[0])) and whole.is_folder:
            by_path[path] = whole
    alike = defaultdict(list)
    for file in files:
        if str(file) not in recorded:
            alike[file.location.name, file.size].append(file)
    found = set()
    for path, (size, _) in recorded.items():
        if path in by_path:
            found.add(by_path[path])
        elif candidates := alike[path.rpartition("/")[2], size]:
            found.add(_nearest(path, candidates))
    return [file for file in files if file in found]


def _nearest(path: str, candidates: list[Input]) -> Input:
    def agreement(file: Input) -> list[bool]:
        folders = zip(reversed(path.split("/")), reversed(str(file).split("/")), strict=False)
        return [recorded == found for recorded, found in folders]

    return max(candidates, key=agreement)
