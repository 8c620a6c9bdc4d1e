"""What happens to every episode between reader and writer: drop, rename, resize, and the user's function."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from converters.episode import SKIP_ADVICE, Entry, Episode, LocatedError, joined
from converters.options import ALL_IMAGES
from converters.readers.base import Reader
from converters.readers.inference import field_flag
from pipeline import arguments
from pipeline.errors import DataError, UsageError
from pipeline.store import images, values
from pipeline.store.fields import IMAGE_CODECS, Field, check_names
from pipeline.store.images import EncodedImages
from pipeline.store.values import MismatchError

Transform = Callable[[Episode], Episode | None]

_FRAME_BYTES = 1024  # a raw field above this is bulk, worth compressing if its input was


class Rewriter:
    def __init__(self, reader: Reader, transform: Transform | None) -> None:
        self._reader, self._options, self._transform = reader, reader.options, transform
        self.changes_length = transform is not None
        self._original = {
            self._options.rename.get(name, name): name for name in reader.names if self._options.keeps(name)
        }
        if len(self._original) < sum(map(self._options.keeps, reader.names)):
            raise UsageError(f"--rename would give two fields one name: {self._options.rename}.")

    def pieces(self, entry: Entry) -> Iterator[Episode]:
        """The episode as it is to be written; nothing if the user's function drops it."""
        pieces = map(self._rewritten, entry.load())
        if self._transform is None:
            yield from pieces
            return
        whole = joined(pieces)
        whole.steps = {name: _writable(value) for name, value in whole.steps.items()}
        try:
            result = self._transform(whole)
        except StopIteration as error:
            raise RuntimeError(f"`transform` raised StopIteration for {entry.where}.") from error
        except Exception as error:
            error.add_note(f"Raised by `transform` for {entry.where}.")
            raise
        if result is not None and not isinstance(result, Episode):
            raise UsageError(f"`transform` must return an Episode or None, but returned a {type(result).__name__}.")
        if result is not None:
            yield result

    def _rewritten(self, piece: Episode) -> Episode:
        result, options = Episode({}), self._options
        for given, target, per_step in ((piece.steps, result.steps, True), (piece.metadata, result.metadata, False)):
            for name in filter(options.keeps, given):
                new = options.rename.get(name, name)
                target[new] = self._resized(new, given[name], per_step)
        if not result.steps:
            raise UsageError(f"No per-step field is left to convert. The input has {self._reader.names}.")
        return result

    def _setting(self, settings: dict[str, Any], name: str) -> Any:
        """Options may call a field by its new name, its old one, or its key in the input."""
        old = self._original.get(name, name)
        aliases = (name, old, f"steps/{old}", "raw_video" if old == "video" else old)
        return next((settings[alias] for alias in aliases if alias in settings), None)

    def _resized(self, name: str, value: Any, per_step: bool) -> Any:
        if not self._options.resize:
            return value
        frames = values.as_steps(name, value, per_step)
        size = self._setting(self._options.resize, name)
        field = self._reader.fields.get(self._original.get(name, name))
        field = field or (
            values.infer(name, value, per_step) if len(frames) or hasattr(frames, "dtype") else Field(bytes)
        )
        if size is None and not (field.is_image and (size := self._options.resize.get(ALL_IMAGES))):
            return value
        if not field.is_numeric or len(field.shape) != 3 or not 0 < (field.shape[2] or 0) <= 4:
            raise UsageError(f"--resize needs height x width x channels, but {name!r} is {field.type_name}.")
        checked = values.conform(name, value, replace(field, shape=(None, None, field.shape[2]), per_step=per_step))
        # Blending depths would invent surfaces between near and far.
        method = "bilinear" if field.dtype == np.uint8 or field.shape[2] != 1 else "nearest"
        resized = np.empty((len(checked), *size, field.known_shape[2]), field.dtype)
        for place, frame in enumerate(values.decoded(checked, field)):
            resized[place] = images.resize(frame, (size[0], size[1]), method)
        return resized if per_step else resized[0]

    def fields(self, first: Episode) -> dict[str, Field]:
        """The dataset's fields, from the first piece to be written and what the reader knows."""
        fields = {}
        for given, per_step in ((first.steps, True), (first.metadata, False)):
            for name, value in given.items():
                fields[name] = self._field(name, value, per_step)
        if not self._transform:  # in the reader's order, not in that of decoding
            fields = {**{name: fields[name] for name in self._original if name in fields}, **fields}
        try:
            check_names(fields)
        except DataError as error:
            raise UsageError(f"{error} Pass --rename OLD=NEW.") from error
        self._check_settings(fields)
        return fields

    def _field(self, name: str, value: Any, per_step: bool) -> Field:
        old = self._original.get(name, name)
        field = self._reader.fields.get(old) or self._options.declared(old)
        was_encoded = bool(field and field.codec in IMAGE_CODECS)
        frames = values.as_steps(name, value, per_step)
        resized = bool(
            self._setting(self._options.resize, name)
            or (ALL_IMAGES in self._options.resize and field and field.is_image)
        )
        if (
            field is None
            or resized
            or (old not in self._reader.fields and not field.shape)
            or (self._transform and len(frames))
        ):
            found = values.infer(name, value, per_step)
            if field and not self._transform and not resized:  # --field gave the dtype alone
                field = replace(found, dtype=field.dtype)
            elif not field or resized or found.dtype != field.dtype or not field.fits(found.shape):
                field = found
            if old not in self._reader.fields and self._options.is_per_episode(old) and old not in self._options.fields:
                field = replace(field, shape=(None, *field.shape[1:])) if field.shape and not field.is_image else field
        codec = field.codec
        if isinstance(value, EncodedImages):
            codec = value.codec if len(value) else codec
        elif codec in IMAGE_CODECS and not (len(frames) and isinstance(frames[0], bytes)):
            codec = "zstd"  # pixels that were decoded are not made lossy again unasked
        elif codec == "raw" and field.is_numeric and (self._reader.compressed or was_encoded):
            codec = "zstd" if field.is_image or field.nbytes > _FRAME_BYTES else "raw"
        asked = self._setting(self._options.codecs, name)
        if asked is None and ALL_IMAGES in self._options.codecs:
            general = self._options.codecs[ALL_IMAGES]
            fits = {"jpeg": field.is_image and field.dtype == np.uint8, "png": field.is_image}
            asked = general if fits.get(general, field.is_image or field.nbytes > _FRAME_BYTES) else None
        try:
            return replace(field, per_step=per_step, codec=asked or codec)
        except UsageError as error:
            raise UsageError(f"--codec for {name!r}: {error}") from error

    def asked_codecs(self, fields: dict[str, Field]) -> dict[str, str]:
        """The codecs that the user chose, into which even image files are transcoded."""
        general = self._options.codecs.get(ALL_IMAGES)
        return {n: f.codec for n, f in fields.items() if self._setting(self._options.codecs, n) or f.codec == general}

    def _check_settings(self, fields: dict[str, Field]) -> None:
        for flag, settings in (("--codec", self._options.codecs), ("--resize", self._options.resize)):
            for given in settings.keys() - {ALL_IMAGES}:
                if not any(self._setting({given: True}, name) for name in (*fields, *self._original)):
                    arguments.choice(f"field in {flag}", given, fields)
        if ALL_IMAGES in self._options.resize and not self._transform and not any(f.is_image for f in fields.values()):
            raise UsageError("--resize finds no field of height x width x channels to resize.")
        if ALL_IMAGES in self._options.codecs and not self.asked_codecs(fields):
            raise UsageError("--codec finds no image field that it fits. Name the field: --codec NAME=CODEC.")

    def explain(self, entry: Entry, error: DataError) -> tuple[str, str]:
        """Where a bad episode is, and what is wrong with it in the words of the command line."""
        if isinstance(error, LocatedError) and isinstance(error.__cause__, DataError):
            return error.where, f"{self.explain(entry, error.__cause__)[1]} {error.remark}".strip()
        if not isinstance(error, MismatchError):
            return entry.where, str(error)
        old = self._original.get(error.name, error.name)
        flags = [f"--drop {shlex.quote(old)}"]
        if error.wider:
            flags.insert(0, f"{field_flag(old, error.wider.type_name)} to allow that")
            if error.wider.is_image:
                flags.insert(0, "--resize HxW to make them agree")
        return entry.where, f"{error.problem} Pass {', or '.join(flags)}."

    def refusal(self, entry: Entry, error: DataError) -> DataError:
        where, problem = self.explain(entry, error)
        return DataError(f"{where}: {problem} {SKIP_ADVICE}")


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
