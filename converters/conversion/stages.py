"""What happens to an episode between its format and the writer. Each stage maps items to items."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from converters.conversion import frame_sizes, gaps, ids, sidecars, transforming
from converters.conversion.frame_sizes import FrameAxes
from converters.model.episode import PIECE_BYTES, Episode, Transform, joined
from converters.model.findings import Finding
from converters.model.format import Description, Entry, Facts, Format, Gap, Item, Unit
from converters.model.options import Options
from converters.model.parsing import ALL_IMAGES
from converters.model.refusals import BadInput, Fix, Question
from converters.readers import packing
from converters.readers.media.stills import ALPHA
from pipeline.base import kinds
from pipeline.base.dtypes import exact_cast, is_float
from pipeline.base.errors import UsageError
from pipeline.store.toolkit import (
    EncodedImages,
    Field,
    MismatchError,
    as_steps,
    conform,
    infer,
    shapes_of,
    with_any_size,
)

Tell = Callable[[Finding], object]


@dataclass(frozen=True)
class Recipe:
    """All that decides what an entry becomes."""

    format: Format[Any]
    description: Description
    transform: Transform | None
    id_types: Mapping[str, Field] = field(default_factory=dict)
    like_labels: frozenset[str] = frozenset()  # fields that only their values show to be ids
    fields: Mapping[str, Field] = field(default_factory=dict)  # the dataset's, once they are known
    may_vary: frozenset[str] = frozenset()  # those of them whose frames may have another size in each episode
    first_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the frames that are resized

    @property
    def options(self) -> Options:
        return self.description.options

    @property
    def accepted(self) -> dict[str, Field]:
        """What the episodes must fit."""
        return {name: with_any_size(own) if name in self.may_vary else own for name, own in self.fields.items()}

    def all_units(self) -> list[Unit]:
        return self.format.units(self.description, 1 << 62)

    def known(self, name: str) -> Field | None:
        """What the format says of a field, by its name in the dataset."""
        return next(filter(None, map(self.description.fields.get, self.options.old_names(name))), None)

    def declared(self, name: str) -> Field | None:
        return next(filter(None, map(self.options.declared, self.options.old_names(name))), None)

    def stated_kind(self, name: str) -> str | None:
        if self.options.is_labels(name):
            return kinds.LABELS
        known, stated = self.known(name), map(self.description.kinds.get, self.options.old_names(name))
        return kinds.strictest(known.kind if known else None, *stated)

    def kind(self, name: str, field: Field) -> str:
        """A field that is renamed or cast stays what it was."""
        if stated := self.stated_kind(name):
            return stated
        return str(kinds.strictest(*(kinds.kind_of(own, field) for own in (name, *self.options.old_names(name)))))

    def stays_exact(self, name: str, field: Field) -> bool:
        return name in self.like_labels or self.kind(name, field) != kinds.PICTURE


class Output:
    """An episode to write. Its `facts` are complete once its `pieces` have run out."""

    def __init__(self, items: Iterable[Item], tell: Tell) -> None:
        self.facts = Facts()
        self.pieces = self._pieces(items, tell)

    def identify(self) -> tuple[int, int | None, Mapping[str, int], str]:
        assert self.facts.id is not None
        return self.facts.id, self.facts.parent, self.facts.padded, self.facts.origin

    def _pieces(self, items: Iterable[Item], tell: Tell) -> Generator[Episode, None, None]:
        for item in items:
            if isinstance(item, Episode):
                yield item
            elif isinstance(item, Facts):
                self.facts = ids.merged(self.facts, item)
            elif isinstance(item, Finding):
                tell(item)


def outputs(recipe: Recipe, entry: Entry, tell: Tell, peeks: bool = False) -> Iterator[Output]:
    """What an entry becomes: one episode, or as many as --gaps and the transform make of it. Take them in turn."""

    def tell_here(finding: Finding) -> None:
        tell(finding._replace(where=finding.where or entry.file))

    peek = entry.peek if peeks and not recipe.transform else None
    items = (peek or entry.load)()
    if has_sidecars := bool(recipe.description.sidecars and entry.media):  # their gaps are found before resampling
        items = sidecars.added(items, entry.media, recipe.description, bool(peek))
    if recipe.description.encoding is None:  # a dataset's gaps were settled when it was made
        items = gaps.handled(items, recipe.options, watches=not has_sidecars)
    items = ids.identified(items, recipe.description, recipe.id_types, entry.where)
    items = _rewritten(packing.unpacked(items, recipe.options) if "packed" in recipe.format.accepts else items, recipe)
    runs = (own for is_gap, own in itertools.groupby(items, lambda item: isinstance(item, Gap)) if not is_gap)
    for own in runs if recipe.options.gaps == "cut" else [items]:  # going on to the next run reads all of this one
        output = Output(own if recipe.transform else _of_one_size(own, recipe), tell_here)
        if recipe.transform is None:
            yield output
            continue
        whole = _with_dense_frames(joined(output.pieces), recipe)
        for result in transforming.results(recipe.transform, whole, output.facts, entry.file, entry.where):
            yield Output(_of_one_size(result, recipe), tell_here)


def _with_dense_frames(whole: Episode, recipe: Recipe) -> Episode:
    """Frames whose size varies only between episodes come to a transform as one array, whatever their codec."""
    steps = dict(whole.steps)
    for name, values in whole.steps.items():
        is_of_arrays = isinstance(values, np.ndarray) and values.dtype == object
        if is_of_arrays and (known := recipe.known(name)) and known.is_numeric and known.shape.count(None) == 2:
            steps[name] = np.stack(list(values)) if len(shapes_of(values)) == 1 else values
    return replace(whole, steps=steps)


def _of_one_size(items: Iterable[Item], recipe: Recipe) -> Iterator[Item]:
    """Episodes may differ in size. Frames that differ within one are more likely a mistake."""
    first: dict[str, tuple[int, ...]] = {}
    for item in items:
        for name in recipe.may_vary & item.steps.keys() if isinstance(item, Episode) else ():
            assert isinstance(item, Episode)
            for shape in shapes_of(conform(name, item.steps[name], field := with_any_size(recipe.fields[name]))):
                if (own := first.setdefault(name, shape))[:2] != shape[:2]:
                    problem = f"the frames of {name!r} change from {own[0]}x{own[1]} to {shape[0]}x{shape[1]}."
                    raise MismatchError(problem, name, field)
        yield item


def _rewritten(items: Iterable[Item], recipe: Recipe) -> Iterator[Item]:
    options = recipe.options
    for item in items:
        if isinstance(item, Episode):
            for part in _parts(_chosen(item, recipe.description), options):
                yield from _with_images_changed(part, recipe)
        elif isinstance(item, Facts):
            yield item._replace(padded={options.new_name(n): k for n, k in item.padded.items() if options.keeps(n)})
        elif isinstance(item, Finding) and item.is_uneven and options.fps:
            raise BadInput(
                "its video's rate varies, and --fps resamples only video files.", remedy="Or leave --fps out."
            )
        else:
            yield item


def _chosen(piece: Episode, description: Description) -> Episode:
    """After --keep, --drop, --rename and --fps."""
    options = description.options
    if options.fps and piece.fps and abs(piece.fps / options.fps - 1) > 1e-3:
        raise UsageError(
            f"--fps resamples only video files, but the inputs have {piece.fps:g} steps a second. Leave it out, and "
            f"read them with Window(fps={options.fps:g})."
        )
    result = Episode({}, fps=piece.fps or options.fps)
    for given, target in ((piece.steps, result.steps), (piece.metadata, result.metadata)):
        for name in filter(options.keeps, given):
            if (new := options.new_name(name)) in result.steps or new in result.metadata:
                raise Question(f"--rename would give two fields one name, {new!r}. Choose another.")
            own = description.fields.get(name) if description.rounds_floats else None
            target[new] = _rounded(given[name], own) if own and is_float(own.dtype) else given[name]
    if not result.steps:
        raise UsageError(f"No field with a time axis is left to convert. The input has {description.names}.")
    return result


def _rounded(value: Any, field: Field) -> Any:
    """Values that are too large stay as they are, for the writer to refuse."""
    if isinstance(value, list):
        return [_rounded(own, field) for own in value]
    if not isinstance(value, np.ndarray | np.generic) or value.dtype == field.dtype or not is_float(value.dtype):
        return value
    return value if (cast := exact_cast(np.asarray(value), field.dtype, rounds=True)) is None else cast[()]


def _parts(piece: Episode, options: Options) -> Iterable[Episode]:
    """Formats size their pieces by what is stored, but resizing decodes them."""
    if not options.resize or len(set(map(len, piece.steps.values()))) > 1:  # that is refused later
        return [piece]
    images = sum(len(getattr(values, "shape", ())) > 2 for values in piece.steps.values())
    step_bytes = 4 * images * max(height * width for height, width in options.resize.values())
    at_once = max(1, 2 * PIECE_BYTES // max(step_bytes, 1))
    return [piece] if len(piece) <= at_once else (piece[at : at + at_once] for at in range(0, len(piece), at_once))


def _with_images_changed(piece: Episode, recipe: Recipe) -> Iterator[Item]:
    for values in (piece.steps, piece.metadata):
        for name, value in values.items():
            if isinstance(value, EncodedImages) and (channels := _without_alpha(recipe, name, value)):
                yield ALPHA
                values[name] = EncodedImages(value.files, value.dtype, channels, value.orientations)
    if recipe.options.resize:
        yield from _resize(piece, recipe)
    yield piece


def _without_alpha(recipe: Recipe, name: str, images: EncodedImages) -> int | None:
    """The channels of a field that has no alpha, if these images have one more."""
    if images.channels == 3 and any(header.channels == 2 for header in images.headers):  # grey ones among RGB
        return 3
    if images.channels not in (2, 4) or images.dtype.kind == "f":
        return None
    field = recipe.declared(name) or recipe.known(name) or (None if recipe.transform else recipe.fields.get(name))
    return field.shape[2] if field and field.shape[2:] in ((images.channels - 1,), (3,)) else None


def field_of(known: Field | None, name: str, value: Any, per_step: bool) -> Field:
    if known:
        return replace(known, per_step=per_step)
    steps = as_steps(name, value, per_step)
    return infer(name, value, per_step) if len(steps) or hasattr(steps, "dtype") else Field(bytes)


def _resize(piece: Episode, recipe: Recipe) -> Iterator[Finding]:
    """Changes the piece, which is this stage's own."""
    options, general = recipe.options, recipe.options.resize.get(ALL_IMAGES)
    fields = {name: field_of(recipe.known(name), name, own, True) for name, own in piece.steps.items()}
    fields |= {name: field_of(recipe.known(name), name, own, False) for name, own in piece.metadata.items()}
    image_sizes = {(field.shape[0], field.shape[1]) for field in fields.values() if field.is_image}
    for name, own in fields.items():
        frames, named = FrameAxes.of(own), options.named_in(options.resize, name)
        is_meant = frames and (options.is_labels(name) or frames.are_surely_frames(name, image_sizes))
        if size := named or (general if is_meant else None):
            if not frames:
                raise frame_sizes.no_frames(name, own)
            values = piece.steps if own.per_step else piece.metadata
            method = "nearest" if recipe.stays_exact(name, own) else "bilinear"
            if not options.fit and (first := recipe.first_sizes.get(name)):
                for found in frames.sizes_in(name, values[name]):
                    frame_sizes.check_aspect(name, found, first)
            values[name] = frames.resized(name, values[name], (size[0], size[1]), method, options.fit or "stretch")
        elif general and frame_sizes.may_be_frames(own):
            way = Fix(resize={name: "x".join(map(str, general))}).flags if frames else "A transform"
            yield Finding(f"{name!r} stays {own.type_name}, since it may be no image. {way} resizes it", "", True)
