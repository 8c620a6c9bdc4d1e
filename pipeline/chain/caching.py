"""Moves the transforms whose result a `CacheFrames` keeps into the read.

Each source's image keys are followed through its own transforms, and then through the loader's. The reads then give
those keys as the cache holds them, and the transforms that have been moved pass them on unchanged.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from pipeline.base.errors import UsageError
from pipeline.chain.batch_reader import BatchReader
from pipeline.chain.mixtures import MixtureOutliner
from pipeline.chain.outline import Outliner
from pipeline.chain.streams import StreamOutliner
from pipeline.chain.windows import WindowOutliner
from pipeline.files.cache import Cache
from pipeline.ops.alternatives import PickOne
from pipeline.ops.batch import Batch
from pipeline.ops.caching import CacheFrames, FrameRecipe, RecipeStep
from pipeline.ops.frames.field import Frames
from pipeline.ops.frames.transform import FrameTransform, checked_frames
from pipeline.ops.goals import with_goals
from pipeline.ops.pixels import Dequantize
from pipeline.ops.spec import GoalLink
from pipeline.ops.structure import Rename, TimeMajor
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.wrapping import as_batch_transforms
from pipeline.store.read.frame_cache import CachedField, FrameCache, Use
from pipeline.store.read.store import Store

Source = WindowOutliner | StreamOutliner
_Moved = tuple[int, str]  # a transform's place in its list, and the name under which it meets a key


class _Trail(NamedTuple):
    """One key of one source, after some transforms."""

    key: str  # as it is read
    stored: Frames
    is_compressed: bool
    frames: Frames  # after the `steps`, and under its latest name
    steps: tuple[RecipeStep, ...] = ()
    own_moved: tuple[_Moved, ...] = ()  # those steps, among the source's transforms
    moved: tuple[_Moved, ...] = ()  # and in the list that is being followed
    is_open: bool = True  # whether further transforms can join the steps
    obstacle: str | None = None  # what has come before, and must not
    cache: Cache | None = None


def reader_for(
    outliner: Outliner, sources: Sequence[Source], transforms: Sequence[BatchTransform]
) -> tuple[BatchReader, list[FrameCache]]:
    """`sources` has an outliner of each source alone. The caches are for the caller to release."""
    own_lists = [as_batch_transforms(source.component.transforms) for source in sources]
    if not any(isinstance(each, CacheFrames) for listed in (transforms, *own_lists) for each in listed):
        return BatchReader(outliner, transforms), []
    trails = _trails(outliner, sources, own_lists, transforms)
    recipes = [{trail.key: (trail.cache, _recipe(trail)) for trail in own if trail.cache} for own in trails]
    uses: dict[Cache, list[Use]] = {}
    for source, own_recipes in zip(sources, recipes, strict=True):
        for key, (cache, recipe) in own_recipes.items():
            uses.setdefault(cache, []).extend(_uses(source, key, recipe))
    caches = {cache: FrameCache(cache, own) for cache, own in uses.items()}
    changed = []
    for source, listed, own, own_recipes in zip(sources, own_lists, trails, recipes, strict=True):
        left = _marked(listed, [moved for trail in own if trail.cache for moved in trail.own_moved])
        cached = {key: CachedField(caches[cache], recipe) for key, (cache, recipe) in own_recipes.items()}
        changed.append(source.through_cache(dataclasses.replace(source.component, transforms=left), cached))
    windows = [source for source in changed if isinstance(source, WindowOutliner)]
    outliner = MixtureOutliner(windows) if isinstance(outliner, MixtureOutliner) else changed[0]
    left = _marked(transforms, [moved for own in trails for trail in own if trail.cache for moved in trail.moved])
    for frame_cache in caches.values():  # a mixture has tried its sources' transforms
        frame_cache.release()
    return BatchReader(outliner, left), list(caches.values())


def _trails(
    outliner: Outliner,
    sources: Sequence[Source],
    own_lists: Sequence[Sequence[BatchTransform]],
    transforms: Sequence[BatchTransform],
) -> list[list[_Trail]]:
    """By source. Those that have a `cache` are to be read through it."""
    trails = [_followed(_begun(source), own, source.goals) for source, own in zip(sources, own_lists, strict=True)]
    trails = [[trail._replace(own_moved=trail.moved, moved=()) for trail in own] for own in trails]
    if isinstance(outliner, MixtureOutliner):
        trails = _joined(outliner, trails)
    trails = [_followed(own, transforms, outliner.goals) for own in trails]
    # A key that one source has no cache for must still reach the loader's transforms as the others' do.
    shared = {t.moved[0] for own in trails for t in own if t.moved and t.cache and t.is_compressed}
    return [
        [t if t.is_compressed or shared.intersection(t.moved) else t._replace(cache=None) for t in own]
        for own in trails
    ]


def _begun(source: Source) -> list[_Trail]:
    empty = source.outline(source.sample_plan(0, finite=False), {}).batch
    batch, trails = empty.with_values({**empty, **{name: key.like for name, key in source.keys.items()}}), []
    for name, key in source.keys.items():
        if key.field and key.field.is_image and 0 not in key.field.shape:
            frames = _frames(batch, name)
            trails.append(_Trail(name, frames, bool(_compressed_in(source, name)), frames))
    return trails


def _frames(batch: Batch, name: str) -> Frames:
    return Frames.of_values(batch, name, CacheFrames.__name__, channels_last=False)


def _joined(mixture: MixtureOutliner, trails: Sequence[Sequence[_Trail]]) -> list[list[_Trail]]:
    """The loader's transforms can join a key's steps only if they can for all sources that give it."""
    open_names = [{trail.frames.name for trail in own if trail.is_open} for own in trails]

    def joined(trail: _Trail) -> _Trail:
        name = trail.frames.name
        if trail.is_open and all(name in names or not mixture.gives(n, name) for n, names in enumerate(open_names)):
            return trail._replace(frames=_frames(mixture.template, name))
        return trail._replace(is_open=False)

    return [list(map(joined, own)) for own in trails]


def _followed(
    trails: Sequence[_Trail], transforms: Sequence[BatchTransform], goals: Mapping[str, GoalLink]
) -> list[_Trail]:
    """Through a list, up to its `CacheFrames` if it has one."""
    places = [place for place, transform in enumerate(transforms) if isinstance(transform, CacheFrames)]
    if len(places) > 1:
        raise UsageError("CacheFrames is listed twice. Keep one: it serves all fields of video or compressed images.")
    result = list(trails)
    for place, transform in enumerate(with_goals(transforms, goals)[0]):
        result = [trail if trail.cache else _after(trail, place, transform) for trail in result]
    return result


def _after(trail: _Trail, place: int, transform: BatchTransform) -> _Trail:
    name = trail.frames.name
    if isinstance(transform, CacheFrames):
        if trail.is_compressed and trail.obstacle:
            raise UsageError(
                f"CacheFrames cannot keep {name!r}, which first goes through {trail.obstacle}. Put CacheFrames before "
                "that, in the same list, and after only Resize and other built-in transforms that draw nothing."
            )
        return trail._replace(cache=transform.cache, is_open=False)
    if isinstance(transform, Rename):
        return trail._replace(frames=trail.frames._replace(name=transform.new_names.get(name, name)))
    if isinstance(transform, UserTransform):  # it is given all keys, whichever it names
        own = getattr(transform.transform, "__name__", type(transform.transform).__name__)
        return trail._replace(is_open=False, obstacle=trail.obstacle or f"your own {own}")
    if name not in transform.fields and not isinstance(transform, TimeMajor):
        return trail
    if _is_random(transform):
        return trail._replace(is_open=False, obstacle=trail.obstacle or f"the random {type(transform).__name__}")
    if not (trail.is_open and isinstance(transform, FrameTransform) and transform.is_cacheable):
        return trail._replace(is_open=False)
    step = RecipeStep(transform, checked_frames(transform, trail.frames))
    return trail._replace(frames=step.stage().result, steps=(*trail.steps, step), moved=(*trail.moved, (place, name)))


def _is_random(transform: BatchTransform) -> bool:
    if isinstance(transform, PickOne):
        return not transform.first
    if isinstance(transform, Dequantize):
        return transform.noise
    return isinstance(transform, FrameTransform) and transform.is_random


def _recipe(trail: _Trail) -> FrameRecipe:
    recipe = FrameRecipe(trail.stored, trail.steps)
    if not recipe.result.is_fixed:
        raise UsageError(
            f"CacheFrames needs frames of one size, but those of {trail.key!r} vary. Put a Resize or a CenterCrop "
            "before it."
        )
    return recipe


def _uses(source: Source, key: str, recipe: FrameRecipe) -> Iterator[Use]:
    return (Use(store, source.stored_name(key), recipe) for store in _compressed_in(source, key) if len(store.table))


def _compressed_in(source: Source, key: str) -> list[Store]:
    return source.component.source.table.compressed_in(source.stored_name(key))


def _marked(transforms: Sequence[BatchTransform], moved: Sequence[_Moved]) -> list[BatchTransform]:
    """The transforms, told what the read does for them."""
    result = list(transforms)
    for place, name in moved:
        result[place] = transform = copy.copy(result[place])
        assert isinstance(transform, FrameTransform)
        transform.done_in_read |= {name}
    return result
