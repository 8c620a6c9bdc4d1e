"""Makes a goal go through the built-in transforms of its field, so that the two stay comparable."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.ops.batch import Batch
from pipeline.ops.scaling import Scaling
from pipeline.ops.spec import DISTANCE, GoalLink
from pipeline.ops.transform import BatchTransform

Links = Mapping[str, GoalLink]  # by the goal's key


class FieldTransform(BatchTransform):
    """Changes the fields that it names and, with the same draw, their goals."""

    family = ""  # of transforms that stand in for each other; by default its class alone
    followers: Links | None = None  # the goals that have joined its `fields`; None until that is decided

    @property
    def named(self) -> tuple[str, ...]:
        return tuple(name for name in self.fields if name not in self.followers) if self.followers else self.fields

    @property
    def purpose(self) -> tuple[str, ...]:
        # Without the followers, so that adding a goal changes no draw of the window.
        return type(self).__name__, *sorted(self.named)

    def scalings_of(self, name: str) -> tuple[Scaling, ...]:
        return ()

    def followed_by(self, followers: Links) -> Self:
        result = copy.copy(self)
        result.fields, result.followers = (*self.named, *followers), followers
        return result

    def _check_fields(self, element: Mapping[str, Any], names: Sequence[str]) -> None:
        super()._check_fields(element, [name for name in names if name not in (self.followers or ())])

    def _for(self, element: Mapping[str, Any]) -> tuple[Self, Links]:
        """Itself, with the followers that this batch has, and the batch's links afterwards."""
        links = element.spec.goals if isinstance(element, Batch) else _links_by_name(element)
        own: Any = self
        if self.followers is None and links:
            (own,), links = with_goals([self], links)
        if own.followers and not own.followers.keys() <= element.keys():  # a user's transform has dropped one
            own = own.followed_by(
                {key: link for key, link in own.followers.items() if key in element and key in own.fields}
            )
        return own, links

    def map(self, element: Mapping[str, Any]) -> Any:
        own, links = self._for(element)
        batch = super(FieldTransform, own).map(element)
        if links and isinstance(batch, Batch):
            batch.spec = batch.spec._replace(goals=links)
        return batch


def with_goals(transforms: Sequence[BatchTransform], links: Links) -> tuple[list[BatchTransform], Links]:
    """The transforms with their followers, and the links after them.

    A goal that the list gives a transform of its own does not also follow its field's of that family.
    """
    if not links:
        return list(transforms), links
    states, result = list(links.values()), list[BatchTransform]()
    for transform, keys in _with_keys(transforms, links):
        for place, (key, field) in enumerate(keys):
            if isinstance(transform, FieldTransform) and key in transform.named and field not in transform.named:
                states[place] = _with_own(states[place], transform, key, field)
    for transform, keys in _with_keys(transforms, links):
        if isinstance(transform, FieldTransform) and transform.followers is None:
            family, followers = _family(transform), {}
            for place, (key, field) in enumerate(keys):
                if field in transform.fields and key not in transform.fields and family not in states[place].own:
                    link = states[place]._replace(followed=states[place].followed | {family})
                    link = states[place] = link._replace(scalings=link.scalings + transform.scalings_of(field))
                    followers[key] = link._replace(field=field)
            transform = transform.followed_by(followers)
        result.append(transform)
    links = dict(zip(links, states, strict=True))
    for transform in transforms:
        links = renamed(links, transform.new_names)
    return result, links


def check_scaled_once(batch: Batch) -> None:
    """Takes a row whose goals are its window's start: each is a step of its field, unless a user has changed it."""
    for key, link in batch.spec.goals.items():
        if link.scalings and all(isinstance(batch.get(name), np.ndarray) for name in (key, link.field)):
            goal, steps = batch[key], batch.rows_first(link.field)
            if goal.shape[1:] not in (steps.shape[1:], steps.shape[2:]) or object in (goal.dtype, steps.dtype):
                continue
            goal, steps = goal.astype(np.float64), steps.reshape(-1, *goal.shape[1:]).astype(np.float64)
            fitting = [own for own in link.scalings if own.centre.shape == steps.shape[steps.ndim - own.centre.ndim :]]
            if not _is_among(goal, steps) and any(_is_among(goal, own.forward(steps)) for own in fitting):
                raise UsageError(
                    f"{key!r} is scaled twice: by a function of yours, and by the Normalize of {link.field!r}, which "
                    "takes the field's goals along. Remove your own scaling of it."
                )


def _is_among(row: Array, rows: Array) -> bool:
    return bool(np.isclose(row, rows, rtol=0.01, atol=1e-6).reshape(len(rows), -1).all(axis=1).any())


def renamed(links: Links, names: Mapping[str, str]) -> Links:
    return {names.get(key, key): link._replace(field=names.get(link.field, link.field)) for key, link in links.items()}


def _with_keys(
    transforms: Sequence[BatchTransform], links: Links
) -> Iterator[tuple[BatchTransform, list[tuple[str, str]]]]:
    """Each transform, and the names under which it meets each goal and its field."""
    for transform in transforms:
        yield transform, [(key, link.field) for key, link in links.items()]
        links = renamed(links, transform.new_names)


def _with_own(link: GoalLink, transform: FieldTransform, key: str, field: str) -> GoalLink:
    if _family(transform) in link.followed:
        raise UsageError(
            f"{key!r} has been through such a transform already, along with {field!r}, so {transform!r} would change "
            "it twice. Leave that out, or put both in one list of `transforms`."
        )
    return link._replace(own=link.own | {_family(transform)})


def _family(transform: FieldTransform) -> str:
    return transform.family or type(transform).__name__


def _links_by_name(batch: Mapping[str, Any]) -> Links:
    """For a plain dict, as inside `jax.jit`."""
    goals = [key.removeprefix(DISTANCE) for key in batch if str(key).startswith(DISTANCE)]
    return {key: GoalLink(goal, key[len(goal) + 1 :]) for goal in goals for key in batch if key.startswith(f"{goal}/")}
