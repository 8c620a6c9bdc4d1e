"""The base class of transforms that work on a whole batch."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grain

from pipeline.base import arguments
from pipeline.base.errors import UsageError, unknown
from pipeline.base.types import Array
from pipeline.ops.batch import Batch


class BatchTransform(grain.transforms.Map, abc.ABC):
    """The base of transforms that work on all of a host's rows at once. A subclass implements `apply`.

        class Negate(pipeline.BatchTransform):
            def apply(self, batch):
                for name in self.fields:
                    batch[name] = -batch[name]
        loader = pipeline.Loader(source, 16, 32, transforms=[Negate("action")])

    A loader tries it on a batch of no rows, and perhaps on a row or two, when it is built, so that bad settings are
    refused there. In place of filler rows it gets copies of a real one.

    Args:
        fields: The name of a field to change, or several. A batch that lacks one is refused.
    """

    needs_rows_first = True
    new_names: Mapping[str, str] = {}  # by the old ones, if it is known to rename keys

    def __init__(self, fields: str | Iterable[str]) -> None:
        self.fields = arguments.names(fields)
        if not self.fields:
            raise UsageError(f"{type(self).__name__} needs at least one field.")

    @abc.abstractmethod
    def apply(self, batch: dict[str, Any]) -> None:
        """Does the work, by replacing entries of the dict. It must not write to the arrays that it finds there.

            pipeline.Cast("action", "float32").apply(batch)

        Args:
            batch: The arrays by key, with the rows first.
        """

    def _check_fields(self, element: Mapping[str, Any], names: Sequence[str]) -> None:
        """Refuses a batch that lacks one of these fields, or has its axes the wrong way round."""
        for name in names:
            if name not in element:
                advice = element.spec.advice_for(name) if isinstance(element, Batch) else None
                raise (
                    UsageError(f"{self!r}: {advice}")
                    if advice
                    else unknown(f"field for {type(self).__name__}", name, element)
                )
        if isinstance(element, Batch) and self.needs_rows_first and element.spec.has_time_major:
            raise UsageError(f"{type(self).__name__} needs the rows on the first axis. Put TimeMajor after it.")

    def map(self, element: Mapping[str, Any]) -> Any:
        """Returns a transformed batch, and leaves the given one as it is.

            smaller = pipeline.CenterCrop("video", 32).map(batch)

        Args:
            element: A dict of arrays. A transform that draws at random needs a `Batch`.
        """
        self._check_fields(element, self.fields)
        batch = element.with_values(element) if isinstance(element, Batch) else dict(element)
        self.apply(batch)
        return batch

    def planned(self, batch: dict[str, Any]) -> Batch:
        if not isinstance(batch, Batch):
            raise UsageError(
                f"{type(self).__name__} needs to know its rows' sample numbers, which a plain dict does not. Put it "
                "in a Loader's `transforms`, straight after `loader` or `loader.dataset`, or after ReadWindows."
            )
        return batch

    def keys(self, batch: dict[str, Any]) -> Array:
        """A uint64 random key for each row, shared by all steps and all of this transform's fields.

            generators = [np.random.default_rng(key) for key in self.keys(batch).tolist()]

        The keys follow from the seed, the sample's number, the class's name and `fields`. A second call gives new ones.

        Args:
            batch: What `apply` was given.
        """
        return self.planned(batch).random_keys(*self.purpose)

    @property
    def purpose(self) -> tuple[str, ...]:
        """What keys its draws."""
        return type(self).__name__, *sorted(self.fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.fields))})"
