"""What the codes of a depth video stand for."""

import numpy as np

from converters.readers.lerobot.info import Feature
from pipeline.base.errors import DataError
from pipeline.store.toolkit import video


def scale_of(name: str, feature: Feature) -> str:
    near = float(feature.details.get("video.depth_min", 0.01))
    far = float(feature.details.get("video.depth_max", 10))
    shift = float(feature.details.get("video.shift", 3.5))
    scale = video.depth_scale(near, far, shift, bool(feature.details.get("video.use_log", True)))
    try:
        video.millimetres(scale)
    except DataError as error:
        raise DataError(f"{name!r}: {error}") from error
    return scale


def fits_video(scale: str) -> bool:
    """A video field has 16 bits, which end at 65 metres."""
    return bool(video.millimetres(scale).dtype == np.uint16)
