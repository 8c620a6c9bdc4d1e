"""Digests of all that decides a conversion's output, so that a run never carries on from another's work.

Manifests store them, so their values are frozen. A transform counts by its `transform_version` alone: nothing in its
code can show that what it reads, such as a model or a dict of settings, is still the same.
"""

import json
from collections.abc import Sequence
from typing import Any

import xxhash

from converters.conversion.job import Job
from converters.discovery.datasets import Members
from converters.model.options import Options
from converters.model.request import ConvertCall
from pipeline.files.location import Location

Signature = dict[str, str]


def signature_of(
    datasets: dict[str, Members], options: Options, request: ConvertCall, rewritten: Sequence[Location]
) -> Signature:
    """`rewritten` are the inputs that the output replaces. What they hold plays no part, since it will change."""
    inputs = []
    for split, members in datasets.items():
        files = [(str(f),) if f.location in rewritten else (str(f), f.size, f.stamp) for f in members.inputs]
        beside = [sorted(own.items()) for f in members.inputs if (own := f.beside)]
        inputs.append((split, beside or None, files))
    settings = {**options.to_json(), "on_error": None}  # a part without errors is the same either way
    version = (
        None if request.transform is None and request.transform_version is None else repr(request.transform_version)
    )
    return {"inputs": digest(inputs), "options": digest(settings), "transform": digest(version)}


def with_plan(signature: Signature, jobs: Sequence[Job]) -> Signature:
    versions = [job.recipe.description.version for job in jobs]
    return {
        **signature,
        **({"reader": digest(versions)} if any(versions) else {}),
        "plan": digest([_plan_of(job) for job in jobs]),
    }


def _plan_of(job: Job) -> tuple[Any, ...]:
    fields = {name: str(field) for name, field in job.recipe.fields.items()}
    return [task[0][:5] for task in job.tasks], fields, job.compress_together


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def differences(earlier: Signature, current: Signature) -> list[str]:
    changed = [name for name, value in current.items() if earlier.get(name) != value]
    return [name for name in changed if name != "plan"] or changed  # the plan follows from the others
