"""Settles a dataset's fields and codecs, from the first piece to be written and what the reader and options say."""

import shlex
from dataclasses import replace
from typing import Any

from converters.conversion import frame_sizes
from converters.conversion.frame_sizes import Frames
from converters.conversion.rewrite import Rewriter
from converters.model.episode import Episode
from converters.model.options import matches
from converters.model.parsing import ALL_IMAGES
from pipeline.base import arguments
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import (
    CODECS,
    RAW,
    VIDEO,
    ZSTD,
    EncodedImages,
    Field,
    as_steps,
    check_names,
    conform,
    infer,
    video,
)

_BULK_BYTES = 1024  # a field above this is worth compressing if its input was compressed


def settle(rewriter: Rewriter, first: Episode) -> dict[str, Field]:
    fields = {name: _field(rewriter, name, value, per_step=True) for name, value in first.steps.items()}
    fields |= {name: _field(rewriter, name, value, per_step=False) for name, value in first.metadata.items()}
    if not rewriter.transform:  # in the reader's order, not in that of decoding
        fields = {name: fields[name] for name in rewriter.original if name in fields} | fields
    try:
        check_names(fields)
    except DataError as error:
        raise UsageError(f"{error} {_rename_advice(rewriter, fields)}".strip()) from error
    _check_options(rewriter, fields)
    _check_resize(rewriter, fields)
    _check_labels(rewriter, fields, first)
    return fields


def _rename_advice(rewriter: Rewriter, fields: dict[str, Field]) -> str:
    """For the input's names that begin like the loader's own keys."""
    flags = []
    for name in (name for name in rewriter.original if name in fields and name.startswith("_")):
        free = f"input{name}" if name.lstrip("_") in ("", *fields) else name.lstrip("_")
        flags.append(f"--rename {shlex.quote(f'{rewriter.original[name]}={free}')}")
    return f"Pass {' '.join(flags)}." if flags else ""


def _field(rewriter: Rewriter, name: str, value: Any, per_step: bool) -> Field:
    was_moved = per_step and _was_per_episode(rewriter, name)
    kind = infer(name, value, per_step) if was_moved else _type(rewriter, name, value, per_step)
    field = replace(kind, per_step=per_step, codec=ZSTD.name if kind.coder.holds_video else kind.codec)
    try:
        return replace(field, codec=_asked(rewriter, name, field) or _codec(rewriter, name, value, field))
    except UsageError as error:
        raise UsageError(f"--codec for {name!r}: {error}") from error


def _was_per_episode(rewriter: Rewriter, name: str) -> bool:
    """Whether a transform got the field as one value, whose type then says nothing of its steps."""
    old, reader = rewriter.original.get(name, name), rewriter.reader
    known = reader.fields.get(old)
    return bool(rewriter.transform) and (not known.per_step if known else reader.options.is_per_episode(old))


def asked_codecs(rewriter: Rewriter, fields: dict[str, Field]) -> dict[str, str]:
    """The codecs that the user chose, into which even image files are transcoded."""
    return {name: codec for name, field in fields.items() if (codec := _asked(rewriter, name, field))}


def _type(rewriter: Rewriter, name: str, value: Any, per_step: bool) -> Field:
    options, old = rewriter.reader.options, rewriter.original.get(name, name)
    known, declared = rewriter.reader.fields.get(old), options.declared(old)
    stated = known or (declared if declared and declared.shape else None)
    if known and rewriter.reader.has_codecs and not known.is_numeric and _fits(name, value, known, per_step):
        return known  # bytes that look like image files stay bytes
    if stated and name not in rewriter.resized:
        return _after_transform(stated, name, value, per_step) if rewriter.transform else stated
    found = infer(name, value, per_step)
    if declared and not stated and not rewriter.transform:  # --field gave the dtype alone
        found = replace(found, dtype=declared.dtype, codec=ZSTD.name if found.coder.holds_video else found.codec)
    if options.is_per_episode(old) and found.shape and not found.is_image:
        found = replace(found, shape=(None, *found.shape[1:]))
    return found


def _fits(name: str, value: Any, field: Field, per_step: bool) -> bool:
    try:
        conform(name, value, replace(field, per_step=per_step))
    except DataError:
        return False
    return True


def _after_transform(stated: Field, name: str, value: Any, per_step: bool) -> Field:
    """A transform may have changed the field. If not, the reader knows more than one episode shows."""
    if not len(as_steps(name, value, per_step)):
        return stated
    found = infer(name, value, per_step)
    return stated if found.dtype == stated.dtype and stated.fits(found.shape) else found


def _codec(rewriter: Rewriter, name: str, value: Any, field: Field) -> str:
    """The lossless codec that keeps the output about the size of the input."""
    frames, reader = as_steps(name, value, field.per_step), rewriter.reader
    known = reader.fields.get(old := rewriter.original.get(name, name))
    if isinstance(value, video.EncodedVideo):
        return _codec_for_packets(value, field, known)
    if (suggested := reader.codecs.get(old)) and not rewriter.transform and _suits(suggested, field):
        return suggested
    if reader.has_codecs and known and _has_form_of(value, known):
        return known.codec
    if isinstance(value, EncodedImages):
        return value.codec if len(value) else field.codec
    if field.coder.holds_images and len(frames) and isinstance(frames[0], bytes):
        return field.codec
    was_compressed = reader.compressed or (known or field).coder.compresses
    is_worth_it = _is_bulk(field) or field.coder.compresses_arrays
    return ZSTD.name if was_compressed and is_worth_it else RAW.name


def _codec_for_packets(value: video.EncodedVideo, field: Field, known: Field | None) -> str:
    if value.dtype != field.dtype:
        return ZSTD.name
    return VIDEO.name if known and known.codec != value.codec else value.codec  # other inputs may be lossless


def _has_form_of(value: Any, field: Field) -> bool:
    """Whether a value is still as its field stores it. Frames that were decoded are not encoded again unasked."""
    if field.coder.holds_video:
        return not len(value)
    return field.coder.holds_images == isinstance(value, EncodedImages)


def _is_bulk(field: Field) -> bool:
    return field.is_image or field.nbytes > _BULK_BYTES


def _asked(rewriter: Rewriter, name: str, field: Field) -> str | None:
    codecs = rewriter.reader.options.codecs
    if own := rewriter.setting(codecs, name):
        return own
    general = codecs.get(ALL_IMAGES)
    if not general or (CODECS[general].is_lossy and rewriter.is_labels(name)):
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


def _check_options(rewriter: Rewriter, fields: dict[str, Field]) -> None:
    options = rewriter.reader.options
    for flag, settings in (("--codec", options.codecs), ("--resize", options.resize)):
        for given in settings.keys() - {ALL_IMAGES}:
            if not any(rewriter.setting({given: True}, name) for name in (*fields, *rewriter.original)):
                arguments.choice(f"field in {flag}", given, fields)
    for name, old in rewriter.original.items():
        is_declared = old in options.fields and old in options.per_episode
        if is_declared and name in fields and fields[name].per_step and not rewriter.transform:
            raise UsageError(f"{old!r} is declared per episode, but has a value per step. Move it with a transform.")
    if ALL_IMAGES in options.codecs and not asked_codecs(rewriter, fields):
        codec = options.codecs[ALL_IMAGES]
        raise UsageError(f"--codec finds no image field that it fits. Leave it out, or name one: --codec NAME={codec}.")


def _check_resize(rewriter: Rewriter, fields: dict[str, Field]) -> None:
    size = rewriter.reader.options.resize.get(ALL_IMAGES)
    if not size or rewriter.transform or rewriter.resized:
        return
    likely = [name for name, field in fields.items() if frame_sizes.may_be_frames(field) and Frames.of(field)]
    flags = " ".join(frame_sizes.resize_flag(name, size) for name in likely)
    advice = f" Pass {flags} if that holds frames." if likely else ""
    raise UsageError(f"No field is surely an image, so none would be resized.{advice}")


def _check_labels(rewriter: Rewriter, fields: dict[str, Field], first: Episode) -> None:
    for pattern in rewriter.reader.options.labels:
        aliases = (alias for name in (*fields, *rewriter.original) for alias in rewriter.aliases(name))
        if not any(matches(alias, [pattern]) for alias in aliases):
            arguments.choice("field in --labels", pattern, fields)
    asked, values = asked_codecs(rewriter, fields), first.steps | first.metadata
    for name, field in fields.items():
        frames, is_lossy = Frames.of(field), name in asked and field.coder.is_lossy
        if rewriter.is_labels(name) and not frames:
            raise UsageError(f"--labels names images of ids, but {name!r} is {field.type_name}. Leave it out.")
        if rewriter.is_labels(name) and is_lossy:
            raise UsageError(f"{name!r} holds --labels, which {field.codec} would change. Give it png or zstd.")
        if is_lossy and frames and frames.look_like_labels(name, values[name]):
            rewriter.reader.notes.append(
                f"{name!r} looks like a mask, and {field.codec} changes its values. If it holds ids, pass --labels "
                f"{shlex.quote(name)}."
            )
