"""The flags and the advice that the messages of several readers share."""

import shlex
from collections.abc import Collection

from pipeline.base.errors import some

ALIGN_ADVICE = "Pass --align trim to cut the longer fields' last step, or --align pad to fill up the shorter fields."


def flags_for(flag: str, chosen: Collection[str], others: Collection[str] = ()) -> str:
    """The flag for each chosen name. With the `others` given, a group that is chosen whole gets a wildcard."""
    patterns = []
    for name in chosen:
        group = name.partition("/")[0] + "/"
        is_whole = sum(own.startswith(group) for own in chosen) > 1 and not any(n.startswith(group) for n in others)
        patterns.append(f"{group}*" if others and is_whole else name)
    return " ".join(f"{flag} {shlex.quote(pattern)}" for pattern in dict.fromkeys(patterns))


def drop_flags(names: Collection[str]) -> str:
    return " ".join(f"--drop {shlex.quote(name)}" for name in names)


def advice_for_odd(name: str, is_one_step_off: bool) -> str:
    """What to do about one field that does not have the episode's length."""
    quoted = shlex.quote(name)
    whole = f"Pass --per-episode {quoted} to keep it whole as one value, or --drop {quoted}."
    return f"{ALIGN_ADVICE} {whole}" if is_one_step_off else whole


def chance_note(names: Collection[str], steps: int | None) -> str:
    return (
        f"All sampled episodes have {steps} steps, so {some(map(repr, names), 20)} are taken to be per step only "
        f"because their sizes divide by that. Correct that as with {flags_for('--per-episode', [*names][:1])}."
    )
