"""Looks at the first few episodes, for the dataset's fields and its size.

Encoding them also brings out most mistakes before anything is written.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from converters.conversion import appending, before_after, ids, reading, schema, stages
from converters.conversion.frame_sizes import FrameAxes
from converters.conversion.stages import Output, Recipe
from converters.discovery.datasets import Members
from converters.model.episode import PIECE_BYTES, Episode, Transform
from converters.model.findings import Finding
from converters.model.format import Entry, Unit
from converters.model.options import Options
from converters.model.parsing import ALL_IMAGES
from converters.model.refusals import BadInput
from pipeline.base import joints, kinds
from pipeline.base.errors import DataError, UsageError
from pipeline.store.toolkit import (
    CODECS,
    Change,
    Field,
    Lossy,
    MismatchError,
    SizeEstimator,
    can_vary_later,
    check_joint_order,
    conform_all,
    with_any_size,
)

_EPISODES = 8
_STEPS = 256  # of each
_ENOUGH_BYTES = PIECE_BYTES // 4  # decoded. Beyond this, two episodes that agree end the sample


class Sample(NamedTuple):
    recipe: Recipe  # with its fields
    attributes: dict[str, Any]
    estimator: SizeEstimator
    growth: float  # output bytes per input byte
    findings: list[Finding]


class _Seen(NamedTuple):
    entry: Entry
    fields: dict[str, Field]  # those that it alone would get, if it shows them
    head: Episode
    length: int  # roughly
    input_bytes: int  # beyond the entry's


def recipe_for(
    members: Members, options: Options, transform: Transform | None, stored: Mapping[str, Field] | None = None
) -> Recipe:
    """`stored` are the fields of the dataset that the episodes are to join, or are compared with."""
    options = options.for_transform() if transform else options
    recipe = Recipe(members.format, members.describe(options, None if transform else stored), transform)
    has_loss = ALL_IMAGES in options.resize or CODECS[options.codecs.get(ALL_IMAGES, "raw")].is_lossy
    if recipe.description.has_ids and not has_loss and not options.resize:
        return recipe
    first = _first_piece(recipe)
    types = {} if recipe.description.has_ids else _id_types(members, options) or ids.types_of(recipe.description, first)
    like_labels = frozenset(_like_labels(recipe, first) if has_loss else ())
    sizes = dict(_first_sizes(recipe, first) if options.resize else ())
    return replace(recipe, id_types=types, like_labels=like_labels, first_sizes=sizes)


def _first_sizes(recipe: Recipe, first: Episode) -> Iterator[tuple[str, tuple[int, ...]]]:
    for old, value in (first.steps | first.metadata).items():
        name = recipe.options.new_name(old)
        with contextlib.suppress(DataError, UsageError):
            if frames := FrameAxes.of(stages.field_of(recipe.known(name), name, value, old in first.steps)):
                yield from ((name, size) for size in frames.sizes_in(name, value)[:1])


def _first_piece(recipe: Recipe) -> Episode:
    with reading.entries(recipe, recipe.all_units()) as entries:
        for entry in itertools.islice(entries, 8 * _EPISODES):
            with contextlib.suppress(DataError, UsageError):  # reported when its turn comes
                for item in (entry.peek or entry.load)():
                    if isinstance(item, Episode) and len(item):
                        return item
    return Episode({})


def _id_types(members: Members, options: Options) -> dict[str, Field] | None:
    """As without --field and --per-episode, or without whichever of the two the input does not need."""
    for keywords in (("fields", "per_episode"), ("fields",), ("per_episode",)):
        if all(getattr(options, keyword) for keyword in keywords):
            with contextlib.suppress(DataError, UsageError):
                unset: dict[str, Any] = dict.fromkeys(keywords, ())
                bare = Recipe(members.format, members.describe(replace(options, **unset)), None)
                if len(first := _first_piece(bare)):
                    return ids.types_of(bare.description, first)
    return None


def _like_labels(recipe: Recipe, first: Episode) -> Iterator[str]:
    """The images that the options would change without naming them, and whose values look like ids."""
    options = recipe.options
    for old, value in (first.steps | first.metadata).items():
        name = options.new_name(old)
        if options.keeps(old) and not options.named_in({**options.resize, **options.codecs}, name):
            with contextlib.suppress(DataError):
                field = stages.field_of(recipe.known(name), name, value, old in first.steps)
                frames = FrameAxes.of(field)
                if frames and recipe.kind(name, field) == kinds.PICTURE and frames.have_few_values(name, value):
                    yield name


def sample(recipe: Recipe, units: Sequence[Unit], change: Change | None) -> Sample:
    for problem in recipe.description.problems:
        reading.raise_unless_skipped(recipe, problem)
    base, findings, attributes = change.base if change else None, list[Finding](), recipe.description.attributes
    vectors = joints.by_field(attributes)
    before, after = before_after.SeenValues(vectors), before_after.SeenValues(vectors)
    seen = _first_episodes(
        replace(recipe, transform=recipe.transform and before.feeding(recipe.transform)), units, findings
    )
    fields = _elected([own for own in seen if own.length and own.fields] or [own for own in seen if own.fields])
    if any(_has_more_alpha(own.fields, fields) for own in seen) and not recipe.transform:
        seen = _first_episodes(replace(recipe, fields=fields), units, findings)  # now without it
    if recipe.transform:
        for own in seen:
            after.add(own.head)
        for name in [name for name in fields if not base and not recipe.declared(name)]:
            fields[name] = before_after.narrowed(name, fields[name], before, after)
        if vectors:
            left = {name: own for name, own in vectors.items() if before_after.is_left_alone(name, before, after)}
            attributes = {**attributes, joints.NAMES: left}
    flexible = _flexible(recipe, fields)
    fields |= {name: with_any_size(fields[name]) for name in flexible if _varies(recipe, name, fields[name], seen)}
    recipe = replace(recipe, fields=fields)
    schema.check(recipe)
    if change and base:
        check_joint_order(base.layout, base.attributes, attributes)
        stored = base.layout.fields
        # If the dataset was resized, new frames of another size have more likely missed that.
        was_resized = any("resize" in conversion.get("options", ()) for _, conversion in base.additions)
        flexible = [name for name in flexible if name in stored and can_vary_later(stored[name]) and not was_resized]
        fields = appending.fitted(fields, schema.asked_codecs(recipe), stored, change.directory, flexible)
    may_vary = frozenset(name for name in flexible if can_vary_later(fields[name]) or not fields[name].is_fixed)
    recipe = replace(recipe, fields=fields, may_vary=may_vary)
    options, asked = recipe.options, frozenset(schema.asked_codecs(recipe))
    lossy = Lossy.checked(options.jpeg_quality, options.keyframes, options.video_quality, asked, base)
    estimator = SizeEstimator(recipe.accepted, lossy, options.link)
    return Sample(recipe, dict(attributes), estimator, _growth(recipe, estimator, seen), findings)


def _flexible(recipe: Recipe, fields: Mapping[str, Field]) -> list[str]:
    """The images whose size follows from the inputs alone."""
    if not recipe.format.sizes_may_differ:
        return []
    fixed = [name for name, own in fields.items() if own.per_step and own.is_image and own.is_fixed]
    return [name for name in fixed if not ((declared := recipe.declared(name)) and declared.shape)]


def _varies(recipe: Recipe, name: str, field: Field, seen: Sequence[_Seen]) -> bool:
    if any(own.length and own.fields.get(name, field).shape[:2] != field.shape[:2] for own in seen):
        return True
    is_as_read = not recipe.transform and not recipe.options.named_in(recipe.options.resize, name)
    if can_vary_later(field) or not is_as_read or ALL_IMAGES in recipe.options.resize or not recipe.format.frame_sizes:
        return False
    sizes = (
        size for old in recipe.options.old_names(name) for size in recipe.format.frame_sizes(recipe.description, old)
    )
    return any(size != field.shape[:2] for size in sizes)


def _first_episodes(recipe: Recipe, units: Sequence[Unit], findings: list[Finding]) -> list[_Seen]:
    seen: list[_Seen] = []
    untyped: list[MismatchError] = []
    first_problem, decoded_bytes = None, 0

    def look(output: Output) -> _Seen:
        piece = next(output.pieces)
        length = max(len(piece), 0 if recipe.transform else entry.steps or 0)
        try:
            fields = schema.infer_schema(recipe, piece)
        except MismatchError as error:  # as for an empty list, which may still fit the other episodes' type
            untyped.append(error.with_traceback(None))
            fields = {}
        return _Seen(entry, fields, _head(piece), length, output.facts.size)

    with reading.entries(recipe, units, findings.append) as entries:
        for entry in entries:
            for result in reading.results(recipe, entry, look, findings.append, peeks=True):
                if isinstance(result, BadInput):
                    reading.raise_unless_skipped(recipe, result)
                    first_problem = first_problem or result
                elif len(seen) < 8 * _EPISODES or result.length:
                    seen.append(result)
                    decoded_bytes += result.length * sum(field.nbytes for field in result.fields.values())
            schemas = [own.fields for own in seen if own.length]
            if len(schemas) >= _EPISODES or (decoded_bytes > _ENOUGH_BYTES and schemas[:1] * 2 == schemas[:2] != []):
                break
    if seen and not any(own.fields for own in seen):
        first_problem, seen = reading.explained(recipe, seen[0].entry, untyped[0]), []
        reading.raise_unless_skipped(recipe, first_problem)
    if not seen:
        problem = f"No episode is left to convert from {recipe.description.inputs[0]} and on."
        if first_problem is None:
            raise DataError(problem)
        own = first_problem
        raise BadInput(f"{problem} {own.where}: {own.problem}", "", own.fixes, own.remedy, own.file) from own.__cause__
    return seen


def _head(piece: Episode) -> Episode:
    """A copy of the first steps, so that a large record can be freed."""
    size = sum(own.nbytes for own in piece.steps.values() if isinstance(own, np.ndarray))
    count = max(1, min(_STEPS, PIECE_BYTES * len(piece) // max(size, 1)))
    if count >= len(piece):
        return piece
    head = piece[:count]
    return replace(
        head, steps={n: copy.copy(own) if isinstance(own, np.ndarray) else own for n, own in head.steps.items()}
    )


def _elected(seen: Sequence[_Seen]) -> dict[str, Field]:
    """Of the episodes' schemas under which the most can be stored, the first of the commonest."""
    candidates = [own.fields for number, own in enumerate(seen) if all(own.fields != o.fields for o in seen[:number])]
    others = [[own for own in seen if own.fields != fields] for fields in candidates]
    against = [
        (sum(not (_fits(own.head, fields) or _has_more_alpha(own.fields, fields)) for own in rest), len(rest))
        for fields, rest in zip(candidates, others, strict=True)
    ]
    return dict(candidates[against.index(min(against))])


def _has_more_alpha(own: Mapping[str, Field], fields: Mapping[str, Field]) -> bool:
    pairs = ((own[name].shape, field.shape) for name, field in fields.items() if name in own and field.is_image)
    return any((*a[2:], *b[2:]) in ((4, 3), (2, 3), (2, 1)) for a, b in pairs)


def _fits(episode: Episode, fields: Mapping[str, Field]) -> bool:
    try:
        conform_all(episode.steps, fields, per_step=True)
        conform_all(episode.metadata, fields, per_step=False)
    except DataError:
        return False
    return True


def _growth(recipe: Recipe, estimator: SizeEstimator, seen: Sequence[_Seen]) -> float:
    """Also chooses which fields are compressed in runs, by the first episode that fits."""
    stored, sizes = 0.0, dict[str, int]()
    for own in sorted(seen, key=lambda own: not own.length):
        try:
            if not sizes:
                estimator.choose_runs(own.head.steps, own.head.metadata)
            stored += estimator.stored_bytes(own.head.steps, own.head.metadata, own.length)
            sizes[own.entry.where] = own.entry.size + own.input_bytes
        except DataError as error:
            reading.raise_unless_skipped(recipe, reading.explained(recipe, own.entry, error))
    return stored / max(sum(sizes.values()), 1)
