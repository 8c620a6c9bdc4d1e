"""Which of an image's three axes holds its channels."""

from pipeline.base.dtypes import Shape

_FEW_CHANNELS = 4
_THIN = 4  # times as many pixels on each side as channels


def looks_channels_first(shape: Shape) -> bool:
    """Whether the last two axes make a far likelier picture than the first two. Stacks of frames pass either way."""
    first, middle, last = shape
    if last is None or first is None or middle is None:
        return last is None and first is not None
    if last <= _FEW_CHANNELS or 0 in shape:
        return False
    return _aspect(first, middle) >= 2 and _aspect(middle, last) < _aspect(first, middle)


def is_plainly_channels_first(shape: Shape) -> bool:
    """Sure enough to overrule a user who says otherwise. A feature map such as (16, 32, 32) may be either."""
    first, middle, last = shape
    is_thin = not (first and middle and last) or first <= max(_FEW_CHANNELS, min(middle, last) / _THIN)
    return is_thin and looks_channels_first(shape)


def is_plainly_channels_last(shape: Shape) -> bool:
    return is_plainly_channels_first(shape[::-1])


def _aspect(one: int, other: int) -> float:
    return max(one, other) / min(one, other)
