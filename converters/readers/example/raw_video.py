"""One Example per episode, with all frames in one `raw_video`."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from converters.readers.example import lists
from converters.readers.example.clock import Clock, integer
from converters.readers.example.flat import FlatLists
from converters.readers.example.inference import Inference, commonest
from converters.readers.example.layouts import without_lists
from converters.readers.example.protos import Example, Flat
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field

_SIZE_KEYS = ("height", "width", "channels")


class RawVideo(FlatLists):
    """`raw_video` with its `height`, `width`, `channels` and `sequence_length`, which become the shape of `video`."""

    description = "Example with raw_video"

    @staticmethod
    def matches(example: Example) -> bool:
        return {"raw_video", "sequence_length", *_SIZE_KEYS} <= example.features.keys()

    def features(self, example: Example) -> dict[str, Flat]:
        features = without_lists(example)
        if "video" in features:
            raise DataError("it has both 'raw_video' and 'video', which would get the same name.")
        shape = ("sequence_length", *_SIZE_KEYS)
        return {"video" if key == "raw_video" else key: flat for key, flat in features.items() if key not in shape}

    def fit(self, samples: Sequence[Example], inference: Inference) -> None:
        shapes = []
        for sample in samples:
            with contextlib.suppress(DataError):  # reported with its record when that is read
                shapes.append(Field("uint8", _frame_shape(sample)))
        self._video = self.options.declared("video") or commonest(shapes or [Field("uint8", (None,) * 3)])
        super().fit(samples, inference)
        if "video" in self.fields:
            self.fields["video"] = self._video

    def element(self, name: str, flats: list[Flat], inference: Inference) -> Field:
        return self._video if name == "video" else inference.element(name, flats)

    def find_clock(self, samples: Sequence[Example], elements: dict[str, Field], inference: Inference) -> Clock:
        return Clock("sequence_length")

    def values(self, name: str, flat: Flat, example: Example) -> Any:
        if name != "video":
            return super().values(name, flat, example)
        # In this record's own size, which is resized or refused later.
        field = replace(self._video, shape=_frame_shape(example))
        return lists.many("raw_video", flat, field, self._clock.steps(example))


def _frame_shape(example: Example) -> tuple[int, ...]:
    return tuple(integer(example, key) for key in _SIZE_KEYS)
