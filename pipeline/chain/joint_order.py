"""Refuses a mixture whose sources would put other joints into one column."""

from collections.abc import Sequence

import numpy as np

from pipeline.base import joints
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.chain.batch_reader import BatchReader
from pipeline.chain.windows import WindowOutliner
from pipeline.ops.nesting import flattened
from pipeline.ops.user.base import UserTransform
from pipeline.ops.user.wrapping import as_batch_transforms


def check_joint_order(sources: Sequence[WindowOutliner]) -> None:
    for key in dict.fromkeys(key for source in sources for key in source.origins):
        stored = {source: _stored_names(source, key) for source in sources if key in source.origins}
        if not joints.disagreement(key, (("", names) for names in stored.values())):
            continue
        named = ((repr(own.component.name), _after_transforms(own, key, names)) for own, names in stored.items())
        if problem := joints.disagreement(key, named):
            raise UsageError(
                f"{problem} Give one of them a function in Mixture(transforms=...) that lines them up, as in "
                f"lambda sample: {{**sample, {key!r}: sample[{key!r}][..., order]}}. If only the names are wrong, "
                "correct them with source.with_attributes({'names': ...})."
            )


def _stored_names(source: WindowOutliner, key: str) -> tuple[str, ...]:
    origin = source.origins[key]
    return joints.names_of(source.component.source.table.attributes, origin.stored, origin.field)


def _after_transforms(source: WindowOutliner, key: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """Changes one joint at a time in a real sample, to see which column the user's functions put it into.

    A joint that goes into several columns, as for another way to state a rotation, is no longer compared.
    """
    transforms = as_batch_transforms(source.component.transforms)
    if not names or not any(isinstance(transform, UserTransform) for transform in transforms):
        return names
    reader = BatchReader(source, transforms)
    sample = reader.trial(1)

    def result(changed: list[int]) -> Array:
        values = {name: np.array(value) for name, value in sample.items()}  # a function may work in place
        own = values[key][..., changed]
        # By unlike amounts, so that differences between steps change too.
        values[key][..., changed] = ~own if own.dtype == bool else own + 1 + np.arange(own.size).reshape(own.shape) % 2
        return np.atleast_2d(flattened(reader.transformed(sample.with_values(values))).get(key, ()))

    plain, by_column = result([]), {}
    for number, name in enumerate(names):
        found = result([number])
        differs = (found != plain) & ((found == found) | (plain == plain))
        if len(columns := np.unique(differs.nonzero()[-1])) == 1:
            by_column[int(columns[0])] = name
    return tuple(by_column[column] for column in sorted(by_column))
