"""What happens to every episode between reader and writer: drop, rename, resize, and the user's function."""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from converters.conversion import frame_sizes, ids, transforming, watch
from converters.conversion.frame_sizes import Frames
from converters.conversion.trimming import Trimming, add_shapes
from converters.conversion.unchanged import Originals
from converters.model.episode import PIECE_BYTES, SKIP_ADVICE, Entry, Episode, Lineage, LocatedError, Transform, joined
from converters.model.parsing import ALL_IMAGES
from converters.readers.base import Reader
from converters.readers.example.inference import field_flag
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import EncodedImages, Field, MismatchError, as_steps, infer

T = TypeVar("T")


class Output(NamedTuple):
    """An episode to write. Without an `id`, it gets the digest of its content."""

    pieces: Iterator[Episode]
    id: int | None


class Rewriter:
    def __init__(self, reader: Reader, transform: Transform | None) -> None:
        self.reader, self._options, self.transform = reader, reader.options, transform
        self.settled: dict[str, Field] = {}  # the dataset's fields, once they are known
        self.resized: set[str] = set()  # the fields that have been so far
        self.trimming: Trimming | None = None  # while episodes are sampled
        self.steps_at_hand = 0  # in the reader's latest piece
        # Each field's name in the input, by its name in the dataset.
        self.original = {
            self._options.rename.get(name, name): name for name in reader.names if self._options.keeps(name)
        }
        if len(self.original) < sum(map(self._options.keeps, reader.names)):
            raise UsageError(f"--rename would give two fields one name: {self._options.rename}.")

    @property
    def outside_id(self) -> frozenset[str]:
        return frozenset(new for new, old in self.original.items() if old in self.reader.context_names)

    def outputs(self, entry: Entry) -> list[Output]:
        """What an input episode becomes: one episode, or as many as the user's function makes of it."""
        file = entry.file or entry.where
        given = watch.watched(entry.load(), self.reader, file)
        pieces: Iterator[Episode] = (self._rewritten(part, file) for piece in given for part in self._parts(piece))
        if self.transform is None:
            return [Output(pieces, entry.id)]
        whole = joined(pieces)
        whole.steps, whole.metadata = transforming.writable(whole.steps), transforming.writable(whole.metadata)
        whole.file_name, whole.lineage = entry.file, Lineage(range(len(whole)), whole.fps)
        originals = Originals(whole)
        if self.trimming:
            add_shapes(self.trimming.before, whole)
        parent = ids.content_id(whole) if entry.id is None else entry.id  # now, since a transform may edit in place
        result = transforming.call(self.transform, whole, entry.where)
        if isinstance(result, Episode):
            return [Output(iter([originals.restore(result)]), entry.id)]
        clips = enumerate(result)
        return [Output(iter([originals.restore(clip)]), ids.clip_id(parent, number, clip)) for number, clip in clips]

    def _parts(self, piece: Episode) -> Iterable[Episode]:
        """Readers size their pieces by what is stored, but resizing decodes them."""
        self.steps_at_hand, sizes = len(piece), self._options.resize.values()
        images = sum(len(getattr(values, "shape", ())) > 2 for values in piece.steps.values())
        step_bytes = 4 * images * max((height * width for height, width in sizes), default=0)
        is_even = len(set(map(len, piece.steps.values()))) == 1  # or else it is refused later
        if step_bytes * len(piece) <= 2 * PIECE_BYTES or not is_even:
            return [piece]
        at_once = max(1, 2 * PIECE_BYTES // step_bytes)
        return (piece[at : at + at_once] for at in range(0, len(piece), at_once))

    def _without_alpha(self, name: str, value: Any, file: str) -> Any:
        """RGBA files among RGB ones keep their bytes, and are decoded as RGB."""
        if not isinstance(value, EncodedImages) or value.channels != 4 or value.dtype == np.float32:
            return value
        old = self.original.get(name, name)
        field = self._options.declared(old) or self.reader.fields.get(old)
        field = field or (None if self.transform else self.settled.get(name))
        if not field or field.shape[2:] != (3,):
            return value
        self.reader.findings.add(f"{name!r} is RGB, so the alpha channel of its RGBA images is dropped", file, True)
        return EncodedImages(value.files, value.dtype, channels=3)

    def _rewritten(self, piece: Episode, file: str) -> Episode:
        result, options = Episode({}, fps=piece.fps), self._options
        for given, target in ((piece.steps, result.steps), (piece.metadata, result.metadata)):
            for name in filter(options.keeps, given):
                new = options.rename.get(name, name)
                if new in target:  # in a later episode: the first ones' names were checked at the start
                    raise DataError(f"--rename would give two fields the name {new!r}. Choose another name.")
                target[new] = self._without_alpha(new, given[name], file)
        if not result.steps:
            raise UsageError(f"No per-step field is left to convert. The input has {self.reader.names}.")
        if options.resize:
            self._resize(result, file)
        return result

    def aliases(self, name: str) -> tuple[str, ...]:
        """Options may call a field by its new name, its old one, or its key in the input."""
        old = self.original.get(name, name)
        return name, old, f"steps/{old}", "raw_video" if old == "video" else old

    def setting(self, settings: dict[str, T], name: str) -> T | None:
        return next((settings[alias] for alias in self.aliases(name) if alias in settings), None)

    def is_labels(self, name: str) -> bool:
        return any(map(self._options.is_labels, self.aliases(name)))

    def _resize(self, piece: Episode, file: str) -> None:
        fields = {name: self._field_of(name, value, True) for name, value in piece.steps.items()}
        fields |= {name: self._field_of(name, value, False) for name, value in piece.metadata.items()}
        image_sizes = {(field.shape[0], field.shape[1]) for field in fields.values() if field.is_image}
        for name, field in fields.items():
            if size := self._new_size(name, field, image_sizes, file):
                values = piece.steps if field.per_step else piece.metadata
                values[name] = self._resized(name, values[name], field, (size[0], size[1]), file)

    def _field_of(self, name: str, value: Any, per_step: bool) -> Field:
        if known := self.reader.fields.get(self.original.get(name, name)):
            return replace(known, per_step=per_step)
        steps = as_steps(name, value, per_step)
        return infer(name, value, per_step) if len(steps) or hasattr(steps, "dtype") else Field(bytes)

    def _new_size(self, name: str, field: Field, image_sizes: set[frame_sizes.Size], file: str) -> list[int] | None:
        own, general = self.setting(self._options.resize, name), self._options.resize.get(ALL_IMAGES)
        if own or not general:
            return own
        frames = Frames.of(field)
        if frames and (self.is_labels(name) or frames.are_surely_frames(name, image_sizes)):
            return general
        if frame_sizes.may_be_frames(field):
            way = f"{frame_sizes.resize_flag(name, general)} resizes it" if frames else "A transform can resize it"
            self.reader.findings.add(f"{name!r} stays {field.type_name}, since it may be no image. {way}", file, False)
        return None

    def _resized(self, name: str, value: Any, field: Field, size: tuple[int, int], file: str) -> Any:
        if not (frames := Frames.of(field)):
            raise frame_sizes.no_frames(name, field)
        self.resized.add(name)
        blends = not self.is_labels(name) and frames.may_be_blended(name)
        if field.dtype == np.uint8 and not self.is_labels(name) and frames.look_like_labels(name, value):
            fate = "resizing blends its values" if blends else "is resized by nearest"
            text = f"{name!r} looks like a mask, and {fate}. If it holds ids, pass --labels {shlex.quote(name)}"
            self.reader.findings.add(text, file, is_loss=blends)
        return frames.resized(name, value, size, "bilinear" if blends else "nearest")

    def explain(self, entry: Entry, error: DataError) -> tuple[str, str]:
        """Where a bad episode is, and what is wrong with it in the words of the command line."""
        if isinstance(error, LocatedError) and isinstance(error.__cause__, DataError):
            return error.where, f"{self.explain(entry, error.__cause__)[1]} {error.remark}".strip()
        if not isinstance(error, MismatchError):
            return entry.where, str(error)
        old = self.original.get(error.name, error.name)
        flags = [f"--drop {shlex.quote(old)}"]
        if error.wider:
            flags.insert(0, f"{field_flag(old, error.wider.type_name)} to allow that")
            shape = self.settled[error.name].shape if error.name in self.settled else ()
            if error.wider.is_image and None in error.wider.shape[:2]:
                size = "x".join(map(str, shape[:2])) if shape and None not in shape else "HxW"
                flags.insert(0, f"--resize {shlex.quote(f'{old}={size}')} to make them agree")
        return entry.where, f"{error.problem} Pass {', or '.join(flags)}."

    def refusal(self, entry: Entry, error: DataError) -> DataError:
        where, problem = self.explain(entry, error)
        return DataError(f"{where}: {problem} {SKIP_ADVICE}")
