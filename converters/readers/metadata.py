"""For formats whose datasets describe themselves: checks on what a description says."""

import contextlib
from collections.abc import Iterator
from typing import Any

from converters.model.refusals import BadInput, bad_input
from pipeline.base import jsonfile, limits
from pipeline.base.errors import DataError, UsageError

EXTRA = "inputs"


@contextlib.contextmanager
def described(where: object) -> Iterator[None]:
    """For code that walks a dataset's own description. Its errors then name the dataset."""
    try:
        yield
    except UsageError:
        raise
    except DataError as error:
        raise bad_input(error, where) from error
    except jsonfile.MALFORMED as error:
        raise BadInput(f"its description is malformed: {jsonfile.explain(error)}.", where) from error


def count(what: str, value: Any, most: int = limits.STEPS) -> int:
    """A whole number that metadata gave. Tables with gaps hold such numbers as floats."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1 != 0:
        raise DataError(f"{what} is {value!r}, but must be a whole number from 0.")
    limits.check(what, int(value), most)
    return int(value)
