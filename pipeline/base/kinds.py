"""What an image's values are, and so whether they may be blended or coded with loss."""

import re

from pipeline.base.dtypes import ValueType

PICTURE, LABELS, DEPTH = KINDS = "picture", "labels", "depth"

_LABEL_WORDS = "mask|seg|segm|segmap|segmentation|semantic|panoptic|instance|label|annotation"


def kind_of(name: str, value: ValueType, stated: str | None = None) -> str:
    """The `stated` kind, or else the one that the name and type suggest. In doubt it is one that stays exact."""
    if stated:
        return stated
    is_plane = sum(side != 1 for side in value.shape) <= 2
    if is_named_as_depth(name) and (is_plane or not _has_word(name, "rgb|colou?r")):  # as in depth_camera/rgb
        return DEPTH
    if is_named_as_labels(name):
        return LABELS
    if value.dtype.name == "uint8":
        return PICTURE
    if value.dtype.kind in "biu":
        return LABELS
    return DEPTH if is_plane else PICTURE


def may_be_blended(name: str, value: ValueType, stated: str | None = None) -> bool:
    """Blending depths would invent surfaces between near and far, and blending ids would invent objects.

    A lossy codec blends too.
    """
    return kind_of(name, value, stated) == PICTURE


def strictest(*kinds: str | None) -> str | None:
    """The kind of a field that holds values of all these."""
    return next((kind for kind in (LABELS, DEPTH, PICTURE) if kind in kinds), None)


def is_named_as_depth(name: str) -> bool:
    return bool(re.search("(?i)depth|disparity", name))


def is_named_as_labels(name: str) -> bool:
    return _has_word(name, f"({_LABEL_WORDS})s?")


def _has_word(name: str, pattern: str) -> bool:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return any(re.fullmatch(pattern, word.lower()) for word in words)
