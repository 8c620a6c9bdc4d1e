"""What formats 1 and 2 did not store, as far as the record of their conversions proves it."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pipeline.base.kinds import LABELS
from pipeline.store.format.fields import Field

Additions = Sequence[tuple[range, Mapping[str, Any]]]  # the episodes of each conversion, and its record

_MINARI_TRANSITIONS = {"actions", "rewards", "terminations", "truncations"}


def kinds(fields: Mapping[str, Field], additions: Additions) -> dict[str, str]:
    """The fields that `--labels` named."""
    found = {}
    for _, conversion in additions:
        patterns = conversion.get("options", {}).get("labels", ())
        for name, original in _originals(fields, conversion):
            aliases = name, original, f"steps/{original}", "raw_video" if original == "video" else original
            is_named = any(alias == own or fnmatchcase(alias, own) for alias in aliases for own in patterns)
            if is_named and fields[name].is_numeric and len(fields[name].shape) > 1:
                found[name] = LABELS
    return found


def padded(fields: Mapping[str, Field], additions: Additions) -> dict[str, tuple[range, ...]]:
    """By field, the episodes whose last step the reader of Minari added. No other reader gave these fields together."""
    found: dict[str, tuple[range, ...]] = {}
    for episodes, conversion in additions:
        roots = {name: old.partition("/")[0] for name, old in _originals(fields, conversion) if fields[name].per_step}
        has_minaris = {"is_last", *_MINARI_TRANSITIONS} <= set(roots.values()) and "is_first" not in roots.values()
        if has_minaris and conversion.get("transform") is False:  # which may have cut the last step off
            found |= {n: (*found.get(n, ()), episodes) for n, root in roots.items() if root in _MINARI_TRANSITIONS}
    return found


def may_be_clips(additions: Additions) -> list[range]:
    """The episodes that a transform made before parents were stored. Their records say nothing of `ids`."""
    return [
        episodes
        for episodes, conversion in additions
        if conversion.get("lacks_parents") or (conversion.get("transform") and "ids" not in conversion)
    ]


def _originals(fields: Mapping[str, Field], conversion: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each field's name, and that in the input."""
    renamed = {new: old for old, new in conversion.get("options", {}).get("rename", {}).items()}
    return ((name, renamed.get(name, name)) for name in fields)
