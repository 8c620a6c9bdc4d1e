"""What several inputs that describe themselves must agree on to become one dataset."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from converters.model.findings import Finding
from converters.model.inputs import Input
from converters.model.options import Options
from converters.model.refusals import Fix, Question
from pipeline.base import limits
from pipeline.base.errors import some


def shared_names(
    inputs: Sequence[Input], each: Sequence[Collection[str]], options: Options
) -> tuple[list[str], Options]:
    """All the inputs' field names, and the options bound to them. Those that are kept must be in all, once renamed."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(each)))
    limits.check("The number of fields", len(names), limits.FIELDS)
    options = options.bound(names)
    stored = [{options.new_name(name) for name in own if options.keeps(name)} for own in each]
    odd = [name for name in filter(options.keeps, names) if any(options.new_name(name) not in own for own in stored)]
    if not odd:
        return names, options
    number = next(number for number, own in enumerate(stored) if options.new_name(odd[0]) not in own)
    spare = [name for name in odd if name in each[number]]
    unite = [Fix("if they are the same", rename={spare[0]: odd[0]})] if len(spare) == 1 == len(odd) - 1 else []
    raise Question(
        f"{inputs[number]} lacks {odd[0]!r}, which other inputs have{f', but has {spare[0]!r}' if spare else ''}.",
        fixes=[*unite, Fix("to convert the fields that all have", drop=odd)],
        remedy="Or convert the datasets separately.",
    )


def shared_attributes(each: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[Finding]]:
    """Those on which all agree. One that lacks an attribute disagrees: one robot's type must not be claimed for all."""
    keys = dict.fromkeys(itertools.chain.from_iterable(each))
    disputed = [key for key in keys if any(own.get(key) != each[0].get(key) for own in each[1:])]
    findings = [Finding(f"The inputs disagree on the attribute {some(map(repr, disputed))}, so it is left out")]
    return {key: value for key, value in each[0].items() if key not in disputed}, findings if disputed else []
