"""Digests of all that decides a conversion's output, so that a run never carries on from another's work."""

import functools
import json
import types
from typing import Any

import numpy as np
import xxhash

from converters.conversion.job import Job
from converters.model.episode import Transform
from converters.model.inputs import Members
from converters.model.options import Options


def signature(
    datasets: dict[str, Members], options: Options, transform: Transform | None, jobs: list[Job]
) -> dict[str, str]:
    settings = {**options.to_json(), "on_error": None}  # a part that finished without errors is the same either way
    parts = {
        "inputs": [(s, m.schema, [(str(f), f.size, f.stamp) for f in m.files]) for s, m in datasets.items()],
        "options": settings,
        "transform": transform and _describe(transform, 0),
        "plan": [
            (
                [job.units[task[0]] for task in job.tasks],
                {n: str(f) for n, f in job.fields.items()},
                job.compress_together,
            )
            for job in jobs
        ],
    }
    return {name: xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode()) for name, part in parts.items()}


def difference(earlier: dict[str, str] | None, current: dict[str, str]) -> str:
    """Names the parts in which two signatures differ."""
    changed = [name for name in current if earlier and earlier.get(name) != current[name]]
    causes = [name for name in changed if name != "plan"]  # the plan follows from the others
    return " and ".join(causes or changed) or "origin"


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
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    used = [function.__globals__.get(name) for name in function.__code__.co_names]
    # Lists and dicts are left out: a function often keeps its tallies in them.
    fixed = [item for item in (*cells, *used) if not isinstance(item, list | dict | set)]
    return function.__code__, function.__defaults__, function.__kwdefaults__, *fixed
