"""Settings for the lossy codecs, and a tally of what they cost."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from pipeline.base import arguments
from pipeline.base.types import Array
from pipeline.store.codecs.video.encoding import Settings
from pipeline.store.format.manifest import Manifest

_MOST_KEYFRAMES = 1024
_DEFAULTS = {"jpeg_quality": 95, **Settings()._asdict()}  # by their names in a manifest


@dataclass
class Lossy:
    """What the encoder needs for the lossy codecs. `checked` makes one from a user's arguments.

    lossy = Lossy.checked(jpeg_quality=80, keyframes=None, video_quality=None, fields=frozenset({"video"}))
    """

    quality: int = _DEFAULTS["jpeg_quality"]
    fields: frozenset[str] = frozenset()  # what comes encoded in another way is transcoded only in these
    video: Settings = field(default_factory=Settings)
    squared_error: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)

    @classmethod
    def checked(
        cls,
        jpeg_quality: int | None,
        keyframes: int | None,
        video_quality: int | None,
        fields: frozenset[str],
        base: Manifest | None = None,
    ) -> "Lossy":
        """Takes the arguments of `EpisodeWriter` of these names. `fields` are those whose codec the user chose.

        A setting that is None is that of `base`, the dataset that is appended to, or else the default.
        """
        settings = {**_DEFAULTS, **(base.encoding if base else {})}
        if jpeg_quality is not None:
            arguments.real("jpeg_quality", jpeg_quality, 1, 100)
            settings["jpeg_quality"] = arguments.integer("jpeg_quality", jpeg_quality)
        if keyframes is not None:
            arguments.real("keyframes", keyframes, 1, _MOST_KEYFRAMES)
            settings["keyframes"] = arguments.integer("keyframes", keyframes)
        if video_quality is not None:
            settings["quality"] = arguments.integer("video_quality", video_quality, 0)
        return cls(settings["jpeg_quality"], fields, Settings(settings["keyframes"], settings["quality"]))

    def encoding(self) -> dict[str, int]:
        """The settings that are not the default."""
        settings = {"jpeg_quality": self.quality, **self.video._asdict()}
        return {name: value for name, value in settings.items() if value != _DEFAULTS[name]}

    def count(self, name: str, given: Array, stored: Array) -> None:
        """Tallies the error between the pixels that were `given` and those that are `stored`, for the field `name`."""
        self.squared_error[name] += int(np.square(stored.astype(np.int32) - given).sum(dtype=np.int64))
        self.values[name] += given.size

    def psnr(self) -> dict[str, float]:
        """The peak signal-to-noise ratio in dB of all that was counted, by field, such as `{"video": 41.2}`."""
        errors = {name: self.squared_error[name] / count for name, count in self.values.items()}
        return {name: 10 * math.log10(255**2 / error) if error else math.inf for name, error in errors.items()}
