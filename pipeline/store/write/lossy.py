"""Settings for the lossy codecs, and a tally of what they cost."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pipeline.base import arguments
from pipeline.base.types import Array
from pipeline.store.codecs.video.encoding import Settings

_MOST_KEYFRAMES = 1024


@dataclass
class Lossy:
    """What the encoder needs for the lossy codecs. `checked` makes one from a user's arguments.

    lossy = Lossy.checked(jpeg_quality=95, keyframes=8, video_quality=None, fields=frozenset({"video"}))
    """

    quality: int = 95  # of JPEG
    fields: frozenset[str] = frozenset()  # what comes encoded in another way is transcoded only in these
    video: Settings = field(default_factory=Settings)
    squared_error: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)

    @classmethod
    def checked(cls, jpeg_quality: int, keyframes: int, video_quality: int | None, fields: frozenset[str]) -> "Lossy":
        """Takes the arguments of `EpisodeWriter` of these names. `fields` are those whose codec the user chose."""
        arguments.real("jpeg_quality", jpeg_quality, 1, 100)
        arguments.real("keyframes", keyframes, 1, _MOST_KEYFRAMES)
        quality = None if video_quality is None else arguments.integer("video_quality", video_quality, 0)
        video = Settings(arguments.integer("keyframes", keyframes), quality)
        return cls(arguments.integer("jpeg_quality", jpeg_quality), fields, video)

    def encoding(self) -> dict[str, int]:
        """The settings for video that are not the default."""
        pairs = zip(self.video._fields, self.video, Settings(), strict=True)
        return {name: value for name, value, default in pairs if value != default and value is not None}

    def continue_with(self, encoding: Mapping[str, int]) -> None:
        """Takes a dataset's settings for video, where it has none of its own."""
        known = {name: value for name, value in encoding.items() if name in Settings._fields}
        self.video = Settings(**{**known, **self.encoding()})

    def count(self, name: str, given: Array, stored: Array) -> None:
        """Tallies the error between the pixels that were `given` and those that are `stored`, for the field `name`."""
        self.squared_error[name] += int(np.square(stored.astype(np.int32) - given).sum(dtype=np.int64))
        self.values[name] += given.size

    def psnr(self) -> dict[str, float]:
        """The peak signal-to-noise ratio in dB of all that was counted, by field, such as `{"video": 41.2}`."""
        errors = {name: self.squared_error[name] / count for name, count in self.values.items()}
        return {name: 10 * math.log10(255**2 / error) if error else math.inf for name, error in errors.items()}
