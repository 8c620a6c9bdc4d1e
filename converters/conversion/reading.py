"""The loop over the input that planning, trials, tasks and `verify` share, and what it makes of bad episodes."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

from converters.conversion import stages
from converters.conversion.stages import Output, Recipe, Tell
from converters.model.findings import Finding
from converters.model.format import Entry, Unit, failed
from converters.model.refusals import SKIP, BadInput, Fix, Question, bad_input
from pipeline.base.errors import DataError
from pipeline.store.toolkit import Field, MismatchError

T = TypeVar("T")


@contextlib.contextmanager
def entries(recipe: Recipe, units: Sequence[Unit], tell: Tell = lambda finding: None) -> Iterator[Iterator[Entry]]:
    """Closes the files that a format has open. Left to the end of the process, a remote HDF5 file would crash it."""
    with contextlib.closing(_entries(recipe, units, tell)) as found:
        yield found


def _entries(recipe: Recipe, units: Sequence[Unit], tell: Tell) -> Generator[Entry, None, None]:
    for unit in units:
        file = str(recipe.description.inputs[unit.input])
        own = recipe.format.read(recipe.description, unit)
        try:
            for item in own:
                if isinstance(item, Finding):
                    tell(item._replace(where=item.where or file))
                else:
                    yield item._replace(file=item.file or file)
        except DataError as error:
            yield failed(file, error)._replace(file=file)
        except Question as question:
            raise question.at("" if file in question.problem else file, file) from question.__cause__
        finally:
            if isinstance(own, Generator):
                own.close()


def results(
    recipe: Recipe, entry: Entry, take: Callable[[Output], T], tell: Tell, peeks: bool = False
) -> Iterator[T | BadInput]:
    """What `take` makes of each episode that an entry becomes, or else what is wrong with it."""
    try:
        for number, output in enumerate(stages.outputs(recipe, entry, tell, peeks)):
            try:
                with contextlib.closing(output.pieces):
                    result: T | BadInput = take(output)
            except DataError as error:
                result = explained(
                    recipe, entry._replace(where=entry.where + f", result {number}" * bool(number)), error
                )
            yield result
    except DataError as error:
        yield explained(recipe, entry, error)
    except Question as question:
        raise question.at(entry.where, entry.file) from question.__cause__


def explained(recipe: Recipe, entry: Entry, error: DataError) -> BadInput:
    """In the terms of the options."""
    if isinstance(error, MismatchError):
        remedy = ""
        if recipe.transform and error.wider:  # which only a call can have
            remedy = f"In the call, that is fields={{{error.name!r}: {error.wider.type_name!r}}}."
        problem = BadInput(error.problem, entry.where, _fixes(recipe, error), remedy, entry.file)
    else:
        problem = bad_input(error, entry.where, entry.file)
    problem.__cause__ = error.__cause__ if isinstance(error, BadInput) else error
    return problem


def _fixes(recipe: Recipe, error: MismatchError) -> Iterator[Fix]:
    olds = [name for name in recipe.options.old_names(error.name) if name in recipe.description.names] or [error.name]
    if error.wider:
        yield Fix("to allow that", fields={olds[0]: error.wider.type_name})
    if error.wider and error.wider.is_image and None in error.wider.shape[:2]:
        size = recipe.fields[error.name].shape[:2] if error.name in recipe.fields else (None,)
        yield Fix(
            "to make them agree", None in size, resize={olds[0]: "HxW" if None in size else f"{size[0]}x{size[1]}"}
        )
    elif not error.wider and (field := recipe.fields.get(error.name)) and field.dtype_name in ("text", "bytes"):
        yield Fix("if that is not all text", fields={olds[0]: Field(bytes, field.shape).type_name})
    yield Fix("to leave that out", drop=olds)


def raise_unless_skipped(recipe: Recipe, problem: BadInput) -> None:
    if not recipe.options.skips_errors:
        fixes = [*problem.fixes, SKIP]
        raise BadInput(problem.problem, problem.where, fixes, problem.remedy, problem.file) from problem.__cause__
