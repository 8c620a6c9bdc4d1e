"""Says what a video field's keyframes cost a window."""

from collections.abc import Iterator, Mapping

_TOLERABLE = 2  # frames decoded for each one delivered


def describe(tallies: Mapping[str, int]) -> dict[str, float]:
    """The cost is that of drawing windows evenly or of drawing episodes evenly, whichever is higher."""
    by_episode = tallies.get("decoded_in_one", 0) / max(tallies.get("delivered_in_one", 0), 1)
    return {
        "keyframe_distance": tallies["steps"] / max(tallies["keyframes"], 1),
        "decoded_per_step": max(tallies["decoded"] / max(tallies["delivered"], 1), by_episode),
    }


def lines(name: str, about: Mapping[str, float]) -> Iterator[str]:
    yield f"{name} has a keyframe every {round(about['keyframe_distance'], 1):,g} steps."
    if about["decoded_per_step"] > _TOLERABLE:
        yield (
            f"A 16-step window of {name} decodes up to {about['decoded_per_step']:.1f} times what it delivers. To read "
            "it faster, convert with --codec h264 --keyframes 8."
        )
