"""Lists the files that a writer links to."""

import os

from pipeline.base.errors import UsageError
from pipeline.files.local import Local
from pipeline.files.location import Location
from pipeline.store.codecs.video.linked import LinkedFile
from pipeline.store.format import links, names

_WORK_FOLDERS = {names.WORK, ".converting"}


class Linker:
    """Files that lie in `root` are listed by their paths from there, and others from their own roots."""

    def __init__(self, dataset: Location, root: str) -> None:
        self._dataset, self._root = dataset, root
        self._stored_roots: dict[Location, str] = {}
        self._met: dict[int, tuple[str, LinkedFile]] = {}
        self.listed: links.Listed = {}

    def key(self, file: LinkedFile) -> int:
        location = file.location
        if location.path.startswith(f"{self._root}/") and self._root.rpartition(":/")[2]:
            name = location.path.removeprefix(f"{self._root}/")
            for _ in name.split("/"):
                location = location.parent
            file = file._replace(root=location, name=name)
        if file.root not in self._stored_roots:
            self._stored_roots[file.root] = links.stored_root(file.root, self._dataset)
        root = self._stored_roots[file.root]
        if (key := links.key_of(root, file)) not in self._met:
            _check_is_safe(file.location)
            self._met[key] = root, file
        return key

    def keep(self, keys: list[int]) -> None:
        """Lists files, once an episode that refers to them has been stored."""
        for key in keys:
            root, file = self._met[key]
            self.listed.setdefault(root, {})[key] = file.name, file.size


def _check_is_safe(file: Location) -> None:
    """Changes of datasets delete and replace files by their names, and nothing else."""
    for path in {file.path, os.path.realpath(file.path) if isinstance(file, Local) else file.path}:
        *folders, name = path.split("/")
        is_ours = name in (names.MANIFEST, names.SKIPPED) or names.generation_of(name) is not None
        if is_ours or _WORK_FOLDERS.intersection(folders):
            raise UsageError(f"{path} is named like a dataset's own files, and could be swept away with them. Move it.")
