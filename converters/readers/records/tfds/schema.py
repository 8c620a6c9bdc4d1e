"""Reads features.json, in any of its dialects, into a flat list of leaves. No class that it names is imported."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.base import jsonfile, limits
from pipeline.base.dtypes import Shape
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field, for_image_files

_KINDS = ("featuresDict", "sequence", "tensor", "image", "video", "text", "classLabel", "audio", "boundingBox")
_KIND_OF_CLASS = {
    "FeaturesDict": "featuresDict",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Text": "text",
    "ClassLabel": "classLabel",
    "Audio": "audio",
    "BBoxFeature": "boundingBox",
}


@dataclass(frozen=True)
class Leaf:
    key: str
    element: Field  # one tensor or image
    lengths: tuple[int | None, ...]  # of the sequences around it, outermost first
    encoding: str  # none, bytes, zlib or image
    optional: bool = False
    has_open_channels: bool = False  # whether the image files decide them


def leaves(schema: dict[str, Any], where: str) -> list[Leaf]:
    found: list[Leaf] = []
    try:
        for leaf in _walk(schema, (), (), 0):
            found.append(leaf)
            limits.check("The number of fields", len(found), limits.FIELDS)
        if len({leaf.key for leaf in found}) < len(found):
            raise ValueError("two features have the same key")
    except (*jsonfile.MALFORMED, RecursionError) as error:
        raise DataError(f"{where} is no TFDS schema that can be read: {jsonfile.explain(error)}.") from error
    return found


def _node(node: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """A node's kind and its content, whatever the dialect."""
    if "type" not in node:
        for kind in _KINDS:
            if kind in node:
                return kind, node[kind]
        if "translation" in node:
            return _translation(node["translation"])
        return "unknown", {"class": node.get("pythonClassName", list(node))}
    content = json.loads(node["content"]) if isinstance(node["content"], str) else node["content"]
    kind = _KIND_OF_CLASS.get(node["type"].rpartition(".")[2], "unknown")
    if kind == "featuresDict" and "proto_cls" not in node:
        content = {"features": content}
    return kind, content if kind != "unknown" else {"class": node["type"]}


def _translation(content: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if content.get("variableLanguagesPerExample"):
        texts: dict[str, Any] = {"sequence": {"feature": {"text": {}}}}
        return "featuresDict", {"features": {"language": texts, "translation": texts}}
    return "featuresDict", {"features": {name: {"text": {}} for name in content["languages"]}}


def _walk(node: dict[str, Any], path: tuple[str, ...], lengths: Shape, depth: int) -> Iterator[Leaf]:
    limits.check("The nesting of features", depth, limits.NESTING)
    kind, content = _node(node)
    if kind == "featuresDict":
        for name, child in sorted(content.get("features", {}).items()):
            yield from _walk(child, (*path, name), lengths, depth + 1)
    elif kind == "sequence":
        yield from _walk(content["feature"], path, (*lengths, _side(content.get("length")) or None), depth + 1)
    else:
        yield _leaf("/".join(path), kind, content, lengths)


def _leaf(key: str, kind: str, content: dict[str, Any], lengths: Shape) -> Leaf:
    if kind in ("image", "video"):
        return _image_leaf(key, content, lengths, is_video=kind == "video")
    if kind in ("tensor", "audio"):
        return _tensor_leaf(key, content, lengths, default_dtype="int64" if kind == "audio" else None)
    if kind == "text" and not content.get("use_encoder"):
        return Leaf(key, Field(str), lengths, "none")
    if kind == "classLabel":
        return Leaf(key, Field("int64"), lengths, "none")
    if kind == "boundingBox":
        return Leaf(key, Field("float32", (4,)), lengths, "none")
    raise ValueError(
        f"{key!r} is a custom feature ({content.get('class', kind)}). Describe it as a tensor in a copy of the "
        "file, and pass that with --schema"
    )


def _image_leaf(key: str, content: dict[str, Any], lengths: Shape, is_video: bool) -> Leaf:
    shape = _shape(content["shape"])
    if is_video:
        lengths, shape = (*lengths, *shape[:1]), shape[1:]
    codec = for_image_files(content.get("encodingFormat") or content.get("encoding_format"))
    element = Field(content.get("dtype", "uint8"), (*shape[:2], shape[2] or 3), codec=codec.name)
    return Leaf(key, element, lengths, "image", has_open_channels=not shape[2])


def _tensor_leaf(key: str, content: dict[str, Any], lengths: Shape, default_dtype: str | None) -> Leaf:
    dtype, encoding = content.get("dtype", default_dtype), content.get("encoding") or "none"
    if encoding.lower() not in ("none", "bytes", "zlib") or not isinstance(dtype, str):
        raise ValueError(f"{key!r} has the dtype {dtype!r} and the encoding {encoding!r}")
    element = Field(str if dtype in ("string", "str", "object") else dtype, _shape(content.get("shape", {})))
    return Leaf(key, element, lengths, encoding.lower(), bool(content.get("optional")))


def _side(side: Any) -> int | None:
    if isinstance(side, float | bool):
        raise ValueError(f"{side!r} is no size")
    return None if side is None or int(side) == -1 else int(side)


def _shape(shape: Any) -> Shape:
    return tuple(map(_side, shape.get("dimensions", []) if isinstance(shape, dict) else list(shape)))
