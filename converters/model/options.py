"""The options that decide what a conversion writes, as plain JSON values."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from pipeline.base import arguments
from pipeline.base.errors import UsageError, unknown
from pipeline.store.codecs.registry import CODECS
from pipeline.store.format.fields import Field
from pipeline.store.write.writer import SHARD_SIZE

ALL_IMAGES = ""  # in `codecs` and `resize`
CUTS = ("episode_start", "episode_end", "episode_id", "episode_counter")


@dataclass(frozen=True)
class Options:
    fields: dict[str, str] = field(default_factory=dict)
    codecs: dict[str, str] = field(default_factory=dict)
    resize: dict[str, list[int]] = field(default_factory=dict)
    keep: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    per_episode: list[str] = field(default_factory=list)
    steps_from: str | None = None
    episode_start: str | None = None
    episode_end: str | None = None
    episode_id: str | None = None
    episode_counter: str | None = None
    episode_per_file: bool = False
    group: str | None = None
    schema: dict[str, Any] | None = None
    fps: float | None = None
    merge_splits: bool = False
    jpeg_quality: int = 95
    shard_size: int = SHARD_SIZE
    on_error: str = "fail"

    def __post_init__(self) -> None:
        arguments.choice("--on-error", self.on_error, ("fail", "skip"))
        arguments.real("--jpeg-quality", self.jpeg_quality, 1, 100)
        for codec in self.codecs.values():
            arguments.choice("codec", codec, CODECS)
        for spec in self.fields.values():
            parse_field(spec)
        if len(given := [flag(name) for name in (*CUTS, "episode_per_file") if getattr(self, name)]) > 1:
            raise UsageError(f"{' and '.join(given)} each say where episodes end. Pass only one.")

    def to_json(self) -> dict[str, Any]:
        """Leaves out defaults, so that an option added later changes nothing that is stored."""
        defaults = asdict(Options())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    @property
    def cut(self) -> str | None:
        """Which option names the key that cuts episodes."""
        return next((name for name in CUTS if getattr(self, name)), None)

    @property
    def cut_keys(self) -> list[str]:
        return str(getattr(self, self.cut)).partition("=")[0].split(",") if self.cut else []

    def declared(self, name: str) -> Field | None:
        return parse_field(self.fields[name]) if name in self.fields else None

    def keeps(self, name: str) -> bool:
        return (not self.keep or _matches(name, self.keep)) and not _matches(name, self.drop)

    def unmatched(self, names: Collection[str]) -> list[str]:
        return [pattern for pattern in self.drop if not any(_matches(name, [pattern]) for name in names)]

    def reads(self, name: str) -> bool:
        return self.keeps(name) or name in self.cut_keys or name == self.steps_from

    def is_per_episode(self, name: str) -> bool:
        return _matches(name, self.per_episode)

    def bound(self, names: Collection[str]) -> "Options":
        """Checks the field names in the options against the input's, and accepts its raw keys for them."""

        def bind(given: str, option: str) -> str:
            for name in (given, given.removeprefix("steps/"), "video" if given == "raw_video" else given):
                if name in names or (
                    option in ("keep", "drop", "per_episode") and any(_matches(n, [name]) for n in names)
                ):
                    return name
            if option == "drop" and not difflib.get_close_matches(given, list(names), cutoff=0.8):
                return given  # it may be a key that only later records have
            raise unknown(f"field in {flag(option)}", given, names)

        for key in self.cut_keys:
            arguments.choice(f"key in {flag(str(self.cut))}", key, names)
        return replace(
            self,
            fields={bind(name, "field"): spec for name, spec in self.fields.items()},
            rename={bind(old, "rename"): new for old, new in self.rename.items()},
            keep=[bind(name, "keep") for name in self.keep],
            drop=[bind(name, "drop") for name in self.drop],
            per_episode=[bind(name, "per_episode") for name in self.per_episode],
            steps_from=self.steps_from and bind(self.steps_from, "steps_from"),
        )

    def refuse(self, kind: str, *options: str) -> None:
        """An option that would do nothing is a misunderstanding, so it is not ignored."""
        for option in options:
            if getattr(self, option):
                raise UsageError(f"{flag(option)} does not apply to {kind}. Leave it out.")


def flag(option: str) -> str:
    return "--field" if option == "fields" else "--" + option.replace("_", "-")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def parse_field(spec: str) -> Field:
    dtype, _, shape = spec.partition(":")
    sides = shape.lower().replace(",", "x").split("x") if shape else []
    if not all(side == "?" or side.isdecimal() for side in sides):
        raise UsageError(f"{spec!r} is no field type. Write DTYPE or DTYPE:SHAPE, as in uint8:64x64x3; ? may vary.")
    return Field(dtype, [None if side == "?" else int(side) for side in sides])


def parse_size(size: Any) -> list[int]:
    if isinstance(size, str):
        sides = size.lower().split("x")
        if len(sides) != 2 or not all(side.isdecimal() for side in sides):
            raise UsageError(f"{size!r} is no frame size. Write HEIGHTxWIDTH, as in 64x64.")
        size = [int(side) for side in sides]
    height, width = arguments.frame_size("--resize", size)
    Field("uint8", (height, width, 1), codec="png")  # holds it to the pixel limit
    return [height, width]


def by_name(setting: Any) -> Mapping[str, Any]:
    """A setting is a dict by field name, or one value for all images."""
    return {} if setting is None else setting if isinstance(setting, Mapping) else {ALL_IMAGES: setting}
