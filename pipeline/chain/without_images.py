"""A chain that leaves images unread, for callers who want only some keys of its batches."""

import copy
import dataclasses
import warnings
from collections.abc import Collection, Mapping

from pipeline.base.errors import DataWarning
from pipeline.chain.combinations import goal_key
from pipeline.chain.steps import Chain
from pipeline.ops.goals import with_goals
from pipeline.ops.spec import GoalLink
from pipeline.ops.stand_ins import PutStandIns, around_stand_ins
from pipeline.ops.transform import BatchTransform
from pipeline.ops.user.wrapping import as_batch_transforms
from pipeline.sources.mixture import Component, Mixture, components_of
from pipeline.statistics.compute import is_vector


def large_fields(chain: Chain) -> set[str]:
    """The images, and other arrays of their size, by their names in batches."""
    fields = [item for part in components_of(chain.source) for item in part.schema.items()]
    return {name for name, field in fields if field.is_image or (field.is_fixed and not is_vector(field))}


def without_reading(chain: Chain, unread: Collection[str]) -> Chain:
    """Gives the chain's batches with stand-ins for these fields, and for all that is computed from them."""
    if not unread:
        return chain
    keys = {key: name for name in unread for key in (name, *(goal_key(goal, name) for goal in chain.read.goals))}
    parts = [_without_values(own.component, own.goals, unread, PutStandIns(keys)) for own in chain.read.sources]
    listed, _ = with_goals(chain.transforms, chain.read.outliner.goals)
    source, transforms = copy.copy(chain.source), around_stand_ins(listed)
    if isinstance(source, Mixture):
        source.components = tuple(parts)
    else:
        source, transforms = parts[0].source, [*parts[0].transforms, *transforms]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)  # they were given when the loader was built
        return Chain(source, chain.shard, chain.slice, chain.read.over(source), transforms)


def _without_values(
    part: Component, goals: Mapping[str, GoalLink], unread: Collection[str], first: BatchTransform
) -> Component:
    source = copy.copy(part.source)
    source.table = source.table.without_values([stored for name, stored in part.stored_names.items() if name in unread])
    transforms, _ = with_goals(as_batch_transforms(part.transforms), goals)
    return dataclasses.replace(part, source=source, transforms=[first, *around_stand_ins(transforms)])
