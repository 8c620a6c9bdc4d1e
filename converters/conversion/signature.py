"""Digests of all that decides a conversion's output, so that a run never carries on from another's work."""

import contextlib
import functools
import json
import types
from typing import Any

import numpy as np
import xxhash

from converters.conversion import code
from converters.conversion.job import Job
from converters.model.inputs import Members
from converters.model.options import Options
from converters.model.request import Request
from pipeline.files.location import Location


class Signature:
    """`stored` goes into manifests, so its values are frozen. `code` sees more of the transform than that does."""

    def __init__(
        self, datasets: dict[str, Members], options: Options, request: Request, rewritten: list[Location]
    ) -> None:
        """`rewritten` are the inputs that the output replaces. What they hold plays no part, since it will change."""
        self._transform, self._version = request.transform, request.transform_version
        self.is_in_place = bool(rewritten)
        self.code = self._code()
        inputs = []
        for split, members in datasets.items():
            files = [(str(f),) if f.location in rewritten else (str(f), f.size, f.stamp) for f in members.files]
            inputs.append((split, members.schema, files))
        settings = {**options.to_json(), "on_error": None}  # a part without errors is the same either way
        self.stored = {"inputs": _digest(inputs), "options": _digest(settings), "transform": self.code}

    def _code(self) -> str:
        return _digest([self._transform and code.digest(self._transform), repr(self._version)])

    def add_plan(self, jobs: list[Job]) -> None:
        if self.is_in_place:  # the plan follows from the dataset, which its own manifest vouches for
            return
        self.code = self._code()  # planning has called the transform, so what it loads when first called is there
        described = self._transform and _describe(self._transform, 0)
        self.stored["transform"] = _digest(described if self._version is None else [described, repr(self._version)])
        self.stored["plan"] = _digest([_plan_of(job) for job in jobs])


def _plan_of(job: Job) -> tuple[Any, ...]:
    fields = {name: str(field) for name, field in job.fields.items()}
    return [job.units[task[0]] for task in job.tasks], fields, job.compress_together


def _digest(part: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())


def difference(earlier: dict[str, Any], current: Signature) -> list[str]:
    """Names the parts in which an earlier signature differs. One from release 0.1 has no `code`."""
    changed = [name for name, value in current.stored.items() if earlier.get(name) != value]
    if earlier.get("code", current.code) != current.code and "transform" not in changed:
        changed.append("transform")
    return [name for name in changed if name != "plan"] or changed  # the plan follows from the others


def _describe(value: Any, depth: int) -> Any:
    """A function's code and the constants it uses. Pickles will not do: they differ from run to run."""
    if isinstance(value, int | float | str | bytes | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    if depth > 6:
        return type(value).__name__
    if isinstance(value, types.CodeType):
        return _describe((value.co_code, value.co_names, value.co_consts), depth + 1)
    if isinstance(value, types.FunctionType):
        return _describe(_parts_of(value), depth + 1)
    if isinstance(value, functools.partial):
        return _describe((value.func, value.args, value.keywords), depth + 1)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, tuple | list):
        return [_describe(item, depth + 1) for item in value]
    if depth == 0:  # a bound method or a callable object
        owner = getattr(value, "__self__", value)
        return _describe((getattr(value, "__func__", type(value).__call__), getattr(owner, "__dict__", None)), 1)
    return type(value).__name__


def _parts_of(function: types.FunctionType) -> tuple[Any, ...]:
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            cells.append(cell.cell_contents)
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    # Lists and dicts are left out: a function often keeps its tallies in them.
    fixed = [item for item in (*cells, *used) if not isinstance(item, list | dict | set)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, *fixed
