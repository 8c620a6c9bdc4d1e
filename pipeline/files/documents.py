"""Saves JSON under a name that the user chose."""

import codecs
import json
from collections.abc import Mapping
from typing import Any

from pipeline.base.errors import UsageError
from pipeline.files.paths import PathLike, locate

_HEAD = 256  # bytes


def save(document: Mapping[str, Any], path: PathLike) -> None:
    """It replaces other JSON, but a slip must not cost a dataset, or a video that one links to."""
    file = locate(path)
    if (stat := file.stat()) and not stat.is_dir and stat.size:
        head = file.read(0, min(stat.size, _HEAD)).removeprefix(codecs.BOM_UTF8).lstrip()
        is_manifest = file.name == "manifest.json" or (file.parent.name == "commits" and file.name[:1].isdigit())
        if is_manifest or not (file.name.endswith(".json") or head.startswith(b"{")):
            raise UsageError(f"{file} holds other data, which would be lost. Choose another name, as in NAME.json.")
    file.write(json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")
