"""What `meta/info.json` says."""

import math
import re
import string
from typing import Any, NamedTuple

from converters.readers.whole.folder import Folder, inside
from converters.readers.whole.reader import count
from pipeline.base import limits
from pipeline.base.errors import DataError

PATH = "meta/info.json"
USUAL_FOLDERS = ("meta", "data", "videos", "images")
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_USUAL_CHUNK = 1000
_FASTEST = 1e6


class Feature(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    names: Any
    details: dict[str, Any]

    @property
    def is_depth(self) -> bool:
        return bool(self.details.get("is_depth_map") or self.details.get("video.is_depth_map"))


class Info:
    def __init__(self, folder: Folder) -> None:
        given = folder.file(PATH).read_json()
        self.version: str = given["codebase_version"]
        if self.version not in _VERSIONS:
            raise DataError(
                f"it has version {self.version!r}, and only {', '.join(_VERSIONS)} can be read. Bring it to one of "
                "these with LeRobot, or write its episodes with pipeline.EpisodeWriter."
            )
        self.has_shared_files = self.version == "v3.0"
        self.fps = float(given["fps"])
        if not 0 < self.fps < _FASTEST:
            raise DataError(f"{PATH} gives {self.fps} as the frame rate.")
        limits.check("The number of fields", len(given["features"]), limits.FIELDS)
        self.features = {name: _feature(about) for name, about in given["features"].items()}
        self.cameras = [name for name, feature in self.features.items() if feature.dtype == "video"]
        self.data_path: str = given["data_path"]
        self.video_path: str = given["video_path"] if self.cameras else "videos"
        self.chunk_size = count("chunks_size", given.get("chunks_size") or _USUAL_CHUNK)
        self.total_episodes = given.get("total_episodes")
        self.robot_type = given.get("robot_type")
        self.splits = {name: _range(name, span) for name, span in (given.get("splits") or {}).items()}
        self.data_folder = _top_folder(self.data_path)
        self.folders = list(dict.fromkeys([*USUAL_FOLDERS, self.data_folder, _top_folder(self.video_path)]))


def _feature(about: dict[str, Any]) -> Feature:
    shape = tuple(side for side in about.get("shape") or () if isinstance(side, int))
    limits.check("The number of values in one step of a feature", math.prod(shape), limits.VALUE_BYTES)
    details = {**(about.get("video_info") or {}), **(about.get("info") or {})}
    return Feature(str(about["dtype"]), shape, about.get("names"), details)


def _range(name: str, span: Any) -> range:
    bounds = re.fullmatch(r"\s*([0-9]*)\s*:\s*([0-9]*)\s*", str(span))
    if not bounds or not re.fullmatch(r"\w[\w.+ -]{0,99}", name):  # the name becomes a directory's
        raise DataError(f'{PATH} has the split {name!r}: {span!r}, but one must look like "train": "0:50".')
    return range(int(bounds[1] or 0), int(bounds[2] or limits.STEPS))


def _top_folder(template: str) -> str:
    folder, slash, _ = inside(template).partition("/")
    if "{" in folder or (not slash and folder != "videos"):
        raise DataError(f"{PATH} has the path {template!r}, but one must begin with a folder such as data/.")
    return folder


def filled(template: str, **values: int | str) -> str:
    """Not `str.format`, which would follow attributes and pad to any width."""
    path = ""
    for text, name, spec, conversion in string.Formatter().parse(template):
        if name is not None and (name not in values or conversion or not re.fullmatch(r"[0-9]{0,3}[ds]?", spec or "")):
            raise DataError(f"{PATH} has the path {template!r}, in which {name!r} cannot be filled in.")
        path += text if name is None else text + format(values[name], spec or "")
    return inside(path)
