"""What `meta/info.json` says."""

import math
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from converters.model.inputs import Input, inside
from converters.model.refusals import unknown_layout
from converters.readers.metadata import count
from pipeline.base import limits
from pipeline.base.errors import DataError
from pipeline.store.toolkit import video

PATH = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_USUAL_CHUNK = 1000
_FASTEST = 1e6


class Feature(NamedTuple):
    dtype: str = ""  # nothing for a column that is not declared
    size: int = 1  # the values in a step
    names: Any = None
    is_depth: bool = False
    depth_unit: str = ""  # of images
    depth_scale: str = ""  # what the codes of a video stand for

    @property
    def is_visual(self) -> bool:
        return self.dtype in ("image", "video")


@dataclass(frozen=True)
class Info:
    version: str
    fps: float
    features: Mapping[str, Feature]
    data_path: str
    video_path: str
    chunk_size: int
    splits: Mapping[str, range]
    total_episodes: Any
    robot_type: Any

    @property
    def has_shared_files(self) -> bool:
        return self.version == "v3.0"

    @property
    def cameras(self) -> list[str]:
        return [name for name, feature in self.features.items() if feature.dtype == "video"]

    def feature(self, name: str) -> Feature:
        return self.features.get(name, Feature())


def read_info(given: Input) -> Info:
    said = given.companion(PATH).location.read_json()
    if (version := said["codebase_version"]) not in _VERSIONS:
        raise unknown_layout(f"it has LeRobot's version {version!r}, and only {', '.join(_VERSIONS)} are known.", given)
    if (storage := str(said.get("storage_format") or "parquet").title()) != "Parquet":
        raise unknown_layout(f"this LeRobot dataset is stored in {storage}, and only Parquet is known.", given)
    if not 0 < (fps := float(said["fps"])) < _FASTEST:
        raise DataError(f"{PATH} gives {fps} as the frame rate.")
    limits.check("The number of fields", len(said["features"]), limits.FIELDS)
    features = {name: _feature(about) for name, about in said["features"].items()}
    video_path = said["video_path"] if any(feature.dtype == "video" for feature in features.values()) else ""
    chunk_size = count("chunks_size", said.get("chunks_size") or _USUAL_CHUNK)
    splits = {name: _range(name, span) for name, span in (said.get("splits") or {}).items()}
    for template in filter(None, (said["data_path"], video_path)):
        filled(template, 0, 0, 0, "camera")
    total, robot = said.get("total_episodes"), said.get("robot_type")
    return Info(version, fps, features, said["data_path"], video_path, chunk_size, splits, total, robot)


def _feature(about: dict[str, Any]) -> Feature:
    size = abs(math.prod(side for side in about.get("shape") or () if isinstance(side, int)))
    limits.check("The number of values in one step of a feature", size, limits.VALUE_BYTES)
    details, scale = {**(about.get("video_info") or {}), **(about.get("info") or {})}, ""
    is_depth = bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
    if is_depth and about["dtype"] == "video":
        near, far = float(details.get("video.depth_min", 0.01)), float(details.get("video.depth_max", 10))
        shift, is_log = float(details.get("video.shift", 3.5)), bool(details.get("video.use_log", True))
        video.millimetres(scale := video.depth_scale(near, far, shift, is_log))  # refuses one that cannot be
    return Feature(str(about["dtype"]), size, about.get("names"), is_depth, details.get("depth_unit") or "", scale)


def _range(name: str, span: Any) -> range:
    bounds = re.fullmatch(r"\s*([0-9]*)\s*:\s*([0-9]*)\s*", str(span))
    if not bounds or not re.fullmatch(r"\w[\w.+ -]{0,99}", name):  # the name becomes a directory's
        raise DataError(f'{PATH} has the split {name!r}: {span!r}, but one must look like "train": "0:50".')
    return range(int(bounds[1] or 0), int(bounds[2] or limits.STEPS))


def top_folder(template: str) -> str:
    folder, slash, _ = inside(template).partition("/")
    if "{" in folder or not slash:
        raise DataError(f"{PATH} has the path {template!r}, but one must begin with a folder such as data/.")
    return folder


def filled(template: str, episode: int, chunk: int, file: int, camera: str) -> str:
    """Not `str.format`, which would follow attributes and pad to any width."""
    values = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_file": file}
    path, known = "", {**values, "episode_index": episode, "video_key": camera}
    for text, name, spec, conversion in string.Formatter().parse(template):
        if name is not None and (name not in known or conversion or not re.fullmatch(r"[0-9]{0,3}[ds]?", spec or "")):
            raise DataError(f"{PATH} has the path {template!r}, in which {name!r} cannot be filled in.")
        path += text if name is None else text + format(known[name], spec or "")
    return inside(path)
