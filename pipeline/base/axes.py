"""Which of an image's three axes holds its channels."""

from pipeline.base.dtypes import Shape

_FEW_CHANNELS = 4


def looks_channels_first(shape: Shape) -> bool:
    """Whether the last two axes make a far likelier picture than the first two. Stacks of frames pass either way."""
    first, middle, last = shape
    if last is None or first is None or middle is None:
        return last is None and first is not None
    if last <= _FEW_CHANNELS or 0 in shape:
        return False
    return _aspect(first, middle) >= 2 and _aspect(middle, last) < _aspect(first, middle)


def looks_channels_last(shape: Shape) -> bool:
    return looks_channels_first(shape[::-1])


def _aspect(one: int, other: int) -> float:
    return max(one, other) / min(one, other)
