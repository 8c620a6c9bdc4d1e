"""Infers a dataset's fields and codecs, from a piece that is to be written and what the format and options say."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from converters.conversion import frame_sizes
from converters.conversion.frame_sizes import FrameAxes
from converters.conversion.stages import Recipe
from converters.model.episode import Episode
from converters.model.options import matches
from converters.model.parsing import ALL_IMAGES
from converters.model.refusals import Fix, Question
from pipeline.base import arguments, kinds
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import CODECS, RAW, VIDEO, ZSTD, EncodedImages, Field, as_steps, check_names, conform, infer
from pipeline.store.toolkit.video import EncodedVideo

_BULK_BYTES = 1024  # a field above this is worth compressing if its input was compressed


def infer_schema(recipe: Recipe, piece: Episode) -> dict[str, Field]:
    fields = {name: _field(recipe, name, value, per_step=True) for name, value in piece.steps.items()}
    fields |= {name: _field(recipe, name, value, per_step=False) for name, value in piece.metadata.items()}
    if recipe.transform:
        return fields
    in_order = map(recipe.options.new_name, recipe.description.names)  # not in that of decoding
    return {name: fields[name] for name in in_order if name in fields} | fields


def asked_codecs(recipe: Recipe) -> dict[str, str]:
    """The codecs that the user chose, into which even image files are transcoded."""
    return {name: codec for name, field in recipe.fields.items() if (codec := _asked(recipe, name, field))}


def _field(recipe: Recipe, name: str, value: Any, per_step: bool) -> Field:
    was_moved = per_step and _was_per_episode(recipe, name)
    found = infer(name, value, per_step) if was_moved else _type(recipe, name, value, per_step)
    field = replace(found, per_step=per_step, codec=ZSTD.name if found.coder.holds_video else found.codec)
    if FrameAxes.of(field) and (kind := recipe.kind(name, field)) and _is_worth_storing(recipe, name, field, kind):
        field = replace(field, kind=kind)
    try:
        return replace(field, codec=_asked(recipe, name, field) or _codec(recipe, name, value, field))
    except UsageError as error:
        raise UsageError(f"--codec for {name!r}: {error}") from error


def _is_worth_storing(recipe: Recipe, name: str, field: Field, kind: str) -> bool:
    """Whether someone has stated the kind, or the field's new name would hide it. A mere guess is not stored."""
    return bool(recipe.stated_kind(name)) or kind != kinds.kind_of(name, field)


def _was_per_episode(recipe: Recipe, name: str) -> bool:
    """Whether a transform got the field as one value, whose type then says nothing of its steps."""
    known = recipe.known(name)
    return bool(recipe.transform) and (not known.per_step if known else _is_kept_whole(recipe, name))


def _is_kept_whole(recipe: Recipe, name: str) -> bool:
    return any(map(recipe.options.is_per_episode, recipe.options.old_names(name)))


def _type(recipe: Recipe, name: str, value: Any, per_step: bool) -> Field:
    known, declared = recipe.known(name), recipe.declared(name)
    stated = known or (declared if declared and declared.shape else None)
    is_dataset = recipe.description.encoding is not None
    if recipe.transform and declared and (is_dataset or not _is_in_input(recipe, name)):  # it can only mean the result
        shape = declared.shape or infer(name, value, per_step).shape
        return replace(
            declared, shape=shape, codec=infer(name, value, per_step).codec if _is_encoded(value) else RAW.name
        )
    if known and is_dataset and not known.is_numeric and _fits(name, value, known, per_step):
        return known  # bytes that look like image files stay bytes
    is_empty = not len(as_steps(name, value, per_step))
    if stated and (not (recipe.transform or recipe.options.resize) or (is_empty and not hasattr(value, "dtype"))):
        return stated
    found = infer(name, value, per_step)
    if stated and not _is_resized(recipe, name, found):
        # A transform may have changed the field. If not, the format knows more than one episode shows.
        is_changed = (
            recipe.transform and not is_empty and not (found.dtype == stated.dtype and stated.fits(found.shape))
        )
        return found if is_changed else stated
    if declared and not stated and not recipe.transform:  # --field gave the dtype alone
        found = replace(found, dtype=declared.dtype, codec=ZSTD.name if found.coder.holds_video else found.codec)
    if _is_kept_whole(recipe, name) and found.shape and not found.is_image:
        found = replace(found, shape=(None, *found.shape[1:]))
    return found


def _is_in_input(recipe: Recipe, name: str) -> bool:
    return any(old in recipe.description.names for old in recipe.options.old_names(name))


def _is_encoded(value: Any) -> bool:
    return isinstance(value, EncodedImages | EncodedVideo)


def _is_resized(recipe: Recipe, name: str, field: Field) -> bool:
    size = recipe.options.named_in(recipe.options.resize, name) or recipe.options.resize.get(ALL_IMAGES)
    return bool(size and (frames := FrameAxes.of(field)) and list(frames.size) == size)


def _fits(name: str, value: Any, field: Field, per_step: bool) -> bool:
    try:
        conform(name, value, replace(field, per_step=per_step))
    except DataError:
        return False
    return True


def _codec(recipe: Recipe, name: str, value: Any, field: Field) -> str:
    """The lossless codec that keeps the output about the size of the input."""
    frames, known, description = as_steps(name, value, field.per_step), recipe.known(name), recipe.description
    if isinstance(value, EncodedVideo):
        if value.dtype != field.dtype:
            return ZSTD.name
        return VIDEO.name if known and known.codec != value.codec else value.codec  # other inputs may be lossless
    suggested = recipe.options.named_in(description.codecs, name)
    if suggested and not recipe.transform and _suits(suggested, field):
        return suggested
    if description.encoding is not None and known and _has_form_of(value, known):
        return known.codec
    if isinstance(value, EncodedImages):
        return value.codec if len(value) else field.codec
    if field.coder.holds_images and len(frames) and isinstance(frames[0], bytes):
        return field.codec
    was_compressed = description.compressed or (known or field).coder.compresses
    return ZSTD.name if was_compressed and (_is_bulk(field) or field.coder.compresses_arrays) else RAW.name


def _has_form_of(value: Any, field: Field) -> bool:
    """Whether a value is still as its field stores it. Frames that were decoded are not encoded again unasked."""
    if field.coder.holds_video:
        return not len(value)
    return field.coder.holds_images == isinstance(value, EncodedImages)


def _is_bulk(field: Field) -> bool:
    return field.is_image or field.nbytes > _BULK_BYTES


def _asked(recipe: Recipe, name: str, field: Field) -> str | None:
    codecs = recipe.options.codecs
    if own := recipe.options.named_in(codecs, name):
        return own
    general = codecs.get(ALL_IMAGES)
    if not general or (CODECS[general].is_lossy and recipe.stays_exact(name, field)):
        return None
    return general if _suits(general, field) else None


def _suits(codec: str, field: Field) -> bool:
    """Whether a codec that was given without a field's name is meant for this field."""
    coder = CODECS[codec]
    if coder.holds_video:
        return field.per_step and coder.suits(field)
    if not coder.holds_images:
        return _is_bulk(field)
    return field.is_image and (field.dtype.name == "uint8" or not coder.is_lossy)


def check(recipe: Recipe) -> None:
    """Refuses fields that cannot be stored, and options that would do nothing or do harm."""
    options, fields = recipe.options, recipe.fields
    _check_names(recipe)
    names = (*fields, *map(options.new_name, filter(options.keeps, recipe.description.names)))
    aliases = {alias for name in names for alias in options.aliases(name)}
    for flag, settings in (("--codec", options.codecs), ("--resize", options.resize)):
        for given in settings.keys() - {ALL_IMAGES, *aliases}:
            arguments.choice(f"field in {flag}", given, fields)
    for given in options.fields.keys() - {*fields, *recipe.description.names} if recipe.transform else ():
        arguments.choice("field in --field", given, [*fields, *recipe.description.names])
    for pattern in options.labels:
        if not any(matches(alias, [pattern]) for alias in aliases):
            arguments.choice("field in --labels", pattern, fields)
    for name, field in fields.items():
        if field.per_step and recipe.declared(name) and _is_kept_whole(recipe, name) and not recipe.transform:
            raise UsageError(f"{name!r} is declared per episode, but has a value per step. Move it with a transform.")
        if options.is_labels(name) and not FrameAxes.of(field):
            raise UsageError(f"--labels names images of ids, but {name!r} is {field.type_name}. Leave it out.")
        if options.is_labels(name) and _asked(recipe, name, field) and field.coder.is_lossy:
            raise UsageError(f"{name!r} holds --labels, which {field.codec} would change. Give it png or zstd.")
    _check_general(recipe, fields)


def _check_names(recipe: Recipe) -> None:
    try:
        check_names(recipe.fields)
    except DataError as error:
        taken = [name for name in recipe.description.names if name in recipe.fields and name.startswith("_")]
        free = {n: f"input{n}" if n.lstrip("_") in ("", *recipe.fields) else n.lstrip("_") for n in taken}
        raise Question(
            str(error), fixes=[Fix(rename=free) if free else Fix("", True, rename={"OLD": "NEW"})]
        ) from error


def _check_general(recipe: Recipe, fields: Mapping[str, Field]) -> None:
    """A codec or a size that was given for all images must find one."""
    codec, size = recipe.options.codecs.get(ALL_IMAGES), recipe.options.resize.get(ALL_IMAGES)
    if codec and not asked_codecs(recipe):
        spared = [name for name, field in fields.items() if _suits(codec, field) and not recipe.options.is_labels(name)]
        fixes = [Fix("if that holds no depth or ids", codecs=dict.fromkeys(spared, codec))] if spared else []
        raise Question(
            "--codec finds no picture that it fits.", "", fixes, f"Leave it out, or name a field: NAME={codec}."
        )
    if size and not recipe.transform and not any(_is_resized(recipe, *item) for item in fields.items()):
        likely = [name for name, field in fields.items() if frame_sizes.may_be_frames(field) and FrameAxes.of(field)]
        fixes = [Fix("if that holds frames", resize=dict.fromkeys(likely, "x".join(map(str, size))))] if likely else []
        raise Question("No field is surely an image, so none would be resized.", fixes=fixes)
