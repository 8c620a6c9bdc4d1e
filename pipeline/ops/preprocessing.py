"""`Preprocessing`."""

import copy
import difflib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pipeline.base import arguments, buffers, jsonfile
from pipeline.base.dtypes import ValueType
from pipeline.base.errors import DataError, NotFoundError, UsageError, some
from pipeline.base.types import Array
from pipeline.files import documents
from pipeline.files.paths import PathLike, locate
from pipeline.ops import evaluation
from pipeline.ops.alternatives import PickOne
from pipeline.ops.batch import Batch, leading_axes
from pipeline.ops.caching import CacheFrames
from pipeline.ops.goals import with_goals
from pipeline.ops.inputs import InputKey, Inputs, inputs_of
from pipeline.ops.nesting import flattened, nest
from pipeline.ops.normalize import Normalize
from pipeline.ops.resize import CenterResizedCrop, Resize
from pipeline.ops.spatial import CenterCrop
from pipeline.ops.spec import DISTANCE, MASK, BatchSpec, GoalLink, KeySpec, dimensions_of, kind_to_keep, mask_of
from pipeline.ops.structure import PadVector, Rename
from pipeline.ops.transform import BatchTransform

VERSION = 1
_ALIKE = 0.85  # as "action" and "actions" are
_MEMORY = buffers.Recycler(4)  # faulting in fresh memory would take a third of a call


class Preprocessing:
    """A loader's transforms, for one live observation at a time. Random ones take their evaluation form.

        preprocessing = pipeline.Preprocessing(transforms)
        actions = preprocessing.inverse(policy(preprocessing(observation)))

    Make it after the loader, of the same objects. It then also knows which fields are labels, depth or goals, and the
    shape of each one's step.

    Args:
        transforms: Built-in transforms, in their order. `CacheFrames` is passed over, and your own are refused.
    """

    def __init__(self, transforms: Sequence[Any]) -> None:
        given = transforms if isinstance(transforms, Sequence) else [transforms]
        listed = [each for each in given if not isinstance(each, CacheFrames)]
        self._restore(
            {
                "version": VERSION,
                "transforms": [evaluation.to_json(each) for each in listed],
                "inputs": {name: key._asdict() for name, key in inputs_of(listed).items()},
            }
        )

    def _restore(self, document: Mapping[str, Any]) -> None:
        """A new one comes this way too, so that it cannot differ from its file."""
        if not isinstance(document["transforms"], list):
            raise TypeError("'transforms' must be a list")
        forms = (evaluation.evaluation_form(evaluation.from_json(each)) for each in document["transforms"])
        self._document, self._transforms = document, [form for form in forms if form]
        self._inputs = {name: InputKey.from_json(key) for name, key in document["inputs"].items()}

    @_MEMORY.serving()
    def __call__(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Takes one sample, without an axis of rows. It may lack fields, as it does the actions."""
        given = flattened(arguments.mapping("The observation", observation))
        names = {key: self._names_of(key) for key in given}
        inputs = {key: next(filter(None, map(self._inputs.get, own)), None) for key, own in names.items()}
        values = {key: _as_row(key, value) for key, value in given.items()}
        specs = {key: self._spec(key, values, inputs[key]) for key in values}
        batch, missing = Batch(values, np.zeros(1, np.int64), 0, BatchSpec(specs)), list[str]()
        trained = {key: known.shape for key, known in inputs.items() if known and known.shape is not None}
        unlike = {
            key: shape
            for key, shape in trained.items()
            if not ValueType(values[key].dtype, shape).fits(values[key].shape[1 + bool(specs[key].per_step) :])
        }
        for transform in with_goals(self._transforms, _goal_links(inputs))[0]:
            for key in [key for key in unlike if not set(names[key]).isdisjoint(transform.fields)]:
                if isinstance(transform, CenterCrop | PadVector):  # the result would look right
                    raise UsageError(
                        f"{key!r} has the shape {values[key].shape[1:]}, but a step had {unlike[key]} in training, so "
                        f"{transform!r} would give the model other values. Give it the stored shape or, for a camera, "
                        "put a Resize to that size first in Preprocessing's transforms."
                    )
                if isinstance(transform, Resize | CenterResizedCrop | PickOne):
                    del unlike[key]
            missing += [name for name in transform.fields if name not in batch]
            if any(name in batch for name in transform.fields):
                batch = (
                    _picked(transform, batch) if isinstance(transform, PickOne) else _only(transform, batch).map(batch)
                )
        named = {name for transform in self._transforms for name in transform.fields}
        unused = [key for key in given if named.isdisjoint(names[key]) and not (inputs[key] or InputKey(())).goal_of]
        _check_names("observation", given, unused, missing, self._inputs)
        return _like(observation, {key: value[0] for key, value in batch.items()})

    def _names_of(self, key: str) -> list[str]:
        names = [key]
        for transform in self._transforms:
            names.append(transform.new_names.get(names[-1], names[-1]))
        return names

    def _spec(self, key: str, values: Mapping[str, Array], known: InputKey | None) -> KeySpec:
        value, picks = values[key], (each.fields for each in self._transforms if isinstance(each, PickOne))
        if known and known.shape is not None:
            per_step = value.ndim > 1 + len(known.shape)
        elif mask_of(key) in values:
            per_step = values[mask_of(key)].ndim > 1
        elif value.ndim > 2 and any(len(fields) == 1 and fields[0] in self._names_of(key) for fields in picks):
            raise UsageError(
                f"There is no telling whether the first axis of {key!r} is steps or PickOne's alternatives. Add "
                f"{mask_of(key)!r} to the observation: a bool for each step, or a single one."
            )
        else:
            per_step = value.ndim > 4 or (value.ndim > 1 and value.shape[:2] == np.shape(values.get(MASK, 0)))
        step = ValueType(value.dtype, value.shape[1 + per_step :])
        return KeySpec(per_step, kind=known.kind if known else kind_to_keep(key, step, None))

    def inverse(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `Normalize`, `PadVector` and `Rename`, with any leading axes, and also inside `jax.jit`.

            actions = preprocessing.inverse({"action": predictions})["action"]

        Args:
            outputs: Some of the keys of a training batch, as a policy predicts them.
        """
        given = flattened(arguments.mapping("The outputs, as in {'action': predictions},", outputs))
        values, origins, missing, unused = dict(given), {key: key for key in given}, list[str](), set(given)
        transforms, _ = with_goals(self._transforms, _goal_links({**dict.fromkeys(given), **self._inputs}))
        for transform, sizes in zip(transforms[::-1], _real_sizes(transforms, self._inputs)[::-1], strict=True):
            names = [transform.new_names.get(name, name) for name in transform.fields]
            missing += [name for name in names if name not in values]
            unused -= {origins[name] for name in names if name in values}
            if isinstance(transform, Rename):
                old = {new: name for name, new in transform.new_names.items()}
                if len({old.get(key, key) for key in values}) < len(values):
                    raise UsageError(
                        f"The outputs have a field of {transform!r} under both its names. Keep the new one."
                    )
                values, origins = ({old.get(key, key): own[key] for key in own} for own in (values, origins))
            elif isinstance(transform, Normalize) and any(name in values for name in names):
                values = _only(transform, values).inverse(values)
            elif isinstance(transform, PadVector):
                for name in filter(values.__contains__, sizes):
                    values[name] = _trimmed(name, values[name], sizes[name])
                    values.pop(dimensions_of(name), None)
        undone = any(isinstance(transform, Normalize | PadVector) for transform in self._transforms)
        _check_names("outputs", given, unused, missing if undone else [], self._inputs)
        return _like(outputs, values)

    def save(self, path: PathLike) -> None:
        """Writes the transforms, with their statistics, as JSON.

            preprocessing.save("checkpoints/preprocessing.json")

        Args:
            path: The file's path or URL.
        """
        documents.save(self._document, path)

    @classmethod
    def load(cls, path: PathLike) -> "Preprocessing":
        """Reads what `save` wrote. The file can only name built-in transforms, so it runs no code.

            preprocessing = pipeline.Preprocessing.load("checkpoints/preprocessing.json")

        Args:
            path: The file's path or URL.
        """
        file, result = locate(path), cls([])
        if not file.exists():
            raise NotFoundError(f"{file} does not exist. Write it with Preprocessing(transforms).save(path).")
        document = file.read_json()
        if isinstance(version := document.get("version"), int | float) and version > VERSION:
            raise DataError(
                f"{file} has version {version}, but this release reads {VERSION}. Upgrade episode-pipeline."
            )
        try:
            document = json.loads(json.dumps(document), parse_float=_number)
            arguments.integer("version", document["version"], VERSION)
            result._restore(document)
        except jsonfile.MALFORMED as error:
            problem = jsonfile.explain(error)
            raise DataError(f"{file} is no preprocessing file: {problem}. Write it with Preprocessing.save.") from error
        return result

    def __repr__(self) -> str:
        return f"Preprocessing({self._transforms})"


def _number(text: str) -> float:
    """Some tools write every number with a point, sizes included."""
    return int(text[:-2]) if text.endswith(".0") and text != "-0.0" else float(text)


def _as_row(key: str, value: Any) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OUS":  # a batch holds texts, and frames whose size varies, as objects
            array = np.array(array.tolist() if array.dtype == object else value, object)
            array = np.stack(value) if np.ndim(value) == 1 and isinstance(value[0], np.ndarray) else array
    except (ValueError, IndexError) as error:
        raise UsageError(f"{key!r} is no array of one shape: {error}. Give all its steps one size.") from error
    return array[None]


def _like(given: Mapping[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    return nest(result) if any(isinstance(value, Mapping) for value in given.values()) else result


def _only(transform: Any, present: Collection[str]) -> Any:
    part = copy.copy(transform)
    part.fields = tuple(name for name in transform.fields if name in present)
    return part


def _picked(transform: PickOne, batch: Batch) -> Any:
    """A robot may have just the one instruction or camera."""
    first, part = transform.fields[0], _only(transform, batch)
    if len(part.named) > 1 or (len(transform.named) == 1 and np.ndim(batch.get(first, 0)) > leading_axes(batch, first)):
        batch = part.map(batch)
    return Rename({part.named[0]: first}).map(batch) if part.named else batch


def _goal_links(inputs: Mapping[str, InputKey | None]) -> dict[str, GoalLink]:
    """Where no loader has said which keys are goals, their names must."""
    links = {}
    for key, known in inputs.items():
        goal, _, field = key.partition("/")
        if known and known.goal_of:
            links[key] = GoalLink(key.removesuffix(f"/{known.goal_of}"), known.goal_of)
        elif not known and field and (goal == "goal" or DISTANCE + goal in inputs):
            links[key] = GoalLink(goal, field)
    return links


def _real_sizes(transforms: Sequence[BatchTransform], inputs: Inputs) -> list[dict[str, int]]:
    """For each transform, the last axis of those of its fields for which that is known, as they come to it."""
    sizes = {name: key.shape[-1] for name, key in inputs.items() if key.shape and key.shape[-1]}
    result = []
    for transform in transforms:
        result.append(own := {name: sizes[name] for name in transform.fields if name in sizes})
        if isinstance(transform, Rename):
            sizes |= {transform.new_names[name]: size for name, size in own.items()}
        elif isinstance(transform, PadVector):
            sizes |= dict.fromkeys(transform.fields, transform.size)
        elif isinstance(transform, Normalize):
            sizes |= {name: shape[-1] for name in transform.fields if (shape := transform.shape_of(name))}
    return result


def _trimmed(name: str, value: Any, size: int) -> Any:
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if value.shape[-1:] < (size,):
        raise UsageError(f"{name!r} has the shape {value.shape}, but its last axis must hold at least {size} numbers.")
    return value[..., :size]


def _check_names(
    what: str, given: Collection[str], unused: Collection[str], missing: Sequence[str], known: Collection[str]
) -> None:
    """Fields may be missing, so a misnamed one would pass unchanged, and an action would reach the robot unscaled."""
    for key in unused:
        if key not in known and (near := difflib.get_close_matches(key, missing, 1, _ALIKE)):
            raise UsageError(f"No transform takes {key!r} of the {what}. Name it {near[0]!r}, or leave it out.")
    if missing and len(unused) == len(given):
        raise UsageError(
            f"No transform takes any key of the {what}: {some(map(repr, given)) or 'there is none'}. Name them as in "
            f"training: {some(map(repr, dict.fromkeys(missing)), 20)}."
        )
