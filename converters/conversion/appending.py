"""What an append checks: that the new episodes fit the dataset, and that it does not hold them already."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from converters.model.inputs import Input
from converters.model.refusals import Fix, Question
from pipeline.base.errors import UsageError, some
from pipeline.files.location import Location
from pipeline.store.toolkit import Addition, Field, with_any_size


class RepeatError(UsageError):
    """An input was converted into the dataset before."""


def repeated(inputs: str, directory: Location) -> RepeatError:
    """The error for `inputs` whose episodes the dataset in `directory` has already."""
    return RepeatError(
        f"{directory} already holds the episodes of {inputs}. Append only the new files, or convert them all again "
        "with --overwrite. Other sidecars make no other episode."
    )


def fitted(
    found: Mapping[str, Field],
    asked: Mapping[str, str],
    stored: Mapping[str, Field],
    directory: Location,
    may_vary: Collection[str],
) -> dict[str, Field]:
    """The dataset's `stored` fields, if the input's fit them. `asked` has the codecs that the user chose."""
    if not stored:
        return dict(found)
    if missing := [name for name in stored if name not in found]:
        raise UsageError(
            f"The inputs lack {some(map(repr, missing))}, which {directory} has. Append with the options that it was "
            "converted with, or convert into another directory."
        )
    if extra := [name for name in found if name not in stored]:
        raise Question(
            f"{directory} has no field {some(map(repr, extra))}.", fixes=[Fix("to leave that out", drop=extra)]
        )
    for name, field in found.items():
        old = stored[name]
        room = with_any_size(old) if name in may_vary else old
        same_type = (field.dtype, field.per_step) == (old.dtype, old.per_step) and room.fits(field.shape)
        if not same_type or asked.get(name, old.codec) != old.codec:
            raise UsageError(
                f"{directory} holds {name!r} as {old}, but the inputs would give "
                f"{field if name in asked else replace(field, codec='raw')}. Make them agree with --field, --resize "
                "or --codec, or convert into another directory. pipeline.concat reads images of unlike sizes together."
            )
    return dict(stored)


def listing(files: Sequence[Input]) -> dict[str, list[Any]]:
    """What the manifest says of an append's inputs."""
    return {str(file): [file.size, _stamp(file)] for file in files}


def _stamp(file: Input) -> str:
    beside = ascii(sorted((name, *stat) for name, stat in file.beside.items()))
    return f"{file.stamp}+{xxhash.xxh3_64_hexdigest(beside.encode())}" if file.beside else file.stamp


def check_new(files: Sequence[Input], inputs_digest: str, directory: Location, additions: Sequence[Addition]) -> None:
    """Refuses files that the manifest knows. `Repeats` finds the others, by their episodes."""
    for addition in additions:
        recorded = addition.conversion.get("inputs", {})
        known = [path for path, about in listing(files).items() if recorded.get(path) == about]
        if known or addition.conversion.get("signature", {}).get("inputs") == inputs_digest:
            raise repeated(some(known or files), directory)
        for file in files:
            size, stamp = recorded.get(str(file), (None, ""))
            if file.sidecars and (size, stamp.partition("+")[0]) == (file.size, file.stamp):
                raise RepeatError(
                    f"The sidecars of {file} have changed since it was added to {directory}, and an append replaces "
                    "nothing. Convert all again with --overwrite, or add new captions with source.with_columns."
                )


class Repeats:
    """Refuses a file whose first episodes the dataset has. One episode alone may be equal to another by chance.

    Where duplicates are usual, as among photos, it takes two in a row that are neighbours in the dataset too.
    """

    _ENOUGH = 2

    def __init__(self, directory: Location, has_duplicates: bool) -> None:
        self._directory, self._has_duplicates, self._file = directory, has_duplicates, ""
        self._leading, self._has_new = 0, False
        self._last: int | None = None

    def count(self, file: str, held: int | None) -> None:
        """Notes the next episode of `file`, and the number of the dataset's episode with its id, if there is one."""
        if file != self._file and not self._has_duplicates:
            self.end_file()
        follows = self._last is not None and held == self._last + 1
        self._file, self._last = file, held
        self._has_new |= held is None
        self._leading += not self._has_new
        if follows if self._has_duplicates else self._leading >= self._ENOUGH:
            raise repeated(file, self._directory)

    def end_file(self) -> None:
        """Refuses the last file if all its episodes, however few, were repeats."""
        if self._leading and not self._has_new:
            raise repeated(self._file, self._directory)
        self._leading, self._has_new = 0, False
