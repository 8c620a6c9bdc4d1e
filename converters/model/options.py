"""The options that decide what a conversion writes, as plain JSON values."""

import difflib
import glob
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from converters.model import parsing
from converters.model.declaration import Flag, Option, declared_in, switch
from pipeline.base import arguments, kinds
from pipeline.base.errors import UsageError, unknown
from pipeline.base.resizing import FITS
from pipeline.files.paths import PathLike
from pipeline.store.toolkit import CODECS, SHARD_SIZE, VIDEO, Field, Lossy

CUTS = ("episode_start", "episode_end", "episode_id", "episode_counter")
BOUNDARIES = (*CUTS, "episode_per_file")  # the ways to say where episodes end that need no array of offsets
BORDER_ARRAYS = ("episode_ends", "episode_lengths")
PATTERNS = ("keep", "drop", "per_episode", "labels", "by_position")  # the options that take wildcards
AXES = ("episode,step", "step,episode", "step", "none", "reversed")

T = TypeVar("T")
Names = str | Iterable[str]
Key = Option[str | None, str | None]
Switch = Option[bool, bool]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field declares a keyword of `convert` and a flag of `episodes convert`. Manifests store the values."""

    fields: Option[Mapping[str, str | Field] | None, dict[str, str]] = Option(
        None,
        Flag(
            "NAME=DTYPE:SHAPE", "One step's type, as in image=uint8:64x64x3.", list, parsing.pairs("--field"), "--field"
        ),
        parsing.field_types,
    )
    codecs: Option[Mapping[str, str] | str | None, dict[str, str]] = Option(
        None,
        Flag(
            "[NAME=]CODEC",
            "raw, lz4, zstd, png, jpeg, h264 or av1; without NAME, for all images.",
            list,
            parsing.pairs("--codec", optional_name=True),
            "--codec",
        ),
        parsing.by_name,
    )
    resize: Option[Mapping[str, Any] | tuple[int, int] | str | None, dict[str, list[int]]] = Option(
        None,
        Flag("[NAME=]HxW", "Resize one field, or all images.", list, parsing.pairs("--resize", optional_name=True)),
        parsing.frame_sizes,
    )
    fit: Key = Option(
        None,
        Flag("crop|pad|stretch", "What --resize does to frames of another aspect ratio."),
        lambda how: parsing.one_of("--fit", how, FITS),
    )
    labels: Option[Names, list[str]] = Option(
        (),
        Flag("NAME", "Images of ids: resized by nearest, never lossily coded. Takes wildcards.", list),
        parsing.names,
    )
    keep: Option[Names, list[str]] = Option(
        (), Flag("NAME", "Convert only these fields. Takes wildcards.", list), parsing.names
    )
    drop: Option[Names, list[str]] = Option(
        (), Flag("NAME", "Leave these fields out. Takes wildcards.", list), parsing.names
    )
    rename: Option[Mapping[str, str] | None, dict[str, str]] = Option(
        None, Flag("OLD=NEW", "Rename a field.", list, parsing.pairs("--rename")), lambda names: dict(names or {})
    )
    per_episode: Option[Names, list[str]] = Option(
        (), Flag("NAME", "Keep this field whole, as one value per episode.", list), parsing.names
    )
    steps_from: Key = Option(None, Flag("KEY", "The key with one value per step, or with the count."))
    episode_start: Key = Option(None, Flag("KEY[=VALUE]", "An episode begins where this is set."))
    episode_end: Key = Option(None, Flag("KEY[=VALUE]", "An episode ends where this is set."))
    episode_id: Key = Option(None, Flag("KEY", "An episode begins where this changes."))
    episode_counter: Key = Option(None, Flag("KEY", "An episode begins where this restarts."))
    episode_per_file: Switch = Option(False, switch("Each file is one episode."), bool)
    episode_per_image: Switch = Option(False, switch("Each image is a photo: an episode of one step."), bool)
    group_cameras: Switch = Option(False, switch("Videos or image folders are cameras of shared episodes."), bool)
    episode_ends: Key = Option(None, Flag("KEY", "The array of the episodes' cumulative ends, or of their offsets."))
    episode_lengths: Key = Option(None, Flag("KEY", "The array of the episodes' lengths."))
    gaps: Key = Option(
        None,
        Flag("cut|join", "Where steps are missing or time starts anew: begin another episode, or go on."),
        lambda how: parsing.one_of("--gaps", how, ("cut", "join")),
    )
    axes: Key = Option(
        None,
        Flag("AXES", "Arrays' leading axes: episode,step, step,episode, step, none (a file per step), or reversed."),
        lambda axes: parsing.one_of("--axes", axes, AXES),
    )
    align: Key = Option(
        None,
        Flag("pad|trim", "Fill up or cut fields that are one step shorter or longer than the rest."),
        lambda how: parsing.one_of("--align", how, ("pad", "trim")),
    )
    group: Key = Option(None, Flag("PATTERN", "The HDF5 groups or the dicts that are episodes, as in 'data/*'."))
    absent_chunks: Key = Option(
        None,
        Flag("fill|fail|trim", "What Zarr or HDF5 chunks that were never written mean; trim ends HDF5 before them."),
        lambda how: parsing.one_of("--absent-chunks", how, ("fill", "fail", "trim")),
    )
    packed: Key = Option(
        None,
        Flag("unpack|keep", "Whether to apply the scale_factor and add_offset of Zarr or HDF5 arrays."),
        lambda how: parsing.one_of("--packed", how, ("unpack", "keep")),
    )
    # A call gives the file's path, and `Request.options` puts its content in that place.
    schema: Option[PathLike | None, Any] = Option(None, Flag("FILE", "The TFDS features.json for bare shards."))
    fps: Option[float | None, float | None] = Option(
        None,
        Flag("RATE", "Resample video files to this rate, or give it to inputs that have none.", float),
        lambda rate: None if rate is None else arguments.positive("--fps", rate),
    )
    by_position: Option[Names, list[str]] = Option(
        (), Flag("NAME", "Join this field's columns as they are, whatever the inputs call them.", list), parsing.names
    )
    merge_splits: Switch = Option(False, switch("Make one dataset of all splits."), bool)
    sidecars: Switch = Option(False, switch("Add NAME.txt, .json, .jsonl, .csv, .npy and .npz to NAME.mp4."), bool)
    link: Switch = Option(False, switch("Leave MP4 video in the input files, which the dataset then needs."), bool)
    jpeg_quality: Option[int | None, int | None] = Option(
        None,
        Flag("1-100", "For --codec jpeg; 95 by default.", int),
        lambda quality: None if quality is None else arguments.integer("--jpeg-quality", quality),
    )
    keyframes: Option[int | None, int | None] = Option(
        None,
        Flag("N", "For --codec h264 or av1: the steps from one keyframe to the next; 8 by default.", int),
        lambda distance: None if distance is None else arguments.integer("--keyframes", distance, 1),
    )
    video_quality: Option[int | None, int | None] = Option(
        None,
        Flag("CRF", "For --codec h264 (24 by default) or av1 (32): lower is better and larger.", int),
        lambda quality: None if quality is None else arguments.integer("--video-quality", quality, 0),
    )
    shard_size: Option[int, int] = Option(
        SHARD_SIZE,
        Flag(
            "SIZE",
            "The largest shard to aim at, as in 64MiB.",
            read=parsing.shard_size,
            default=f"{SHARD_SIZE >> 20}MiB",
        ),
        lambda size: arguments.integer("--shard-size", size, 1),
    )
    on_error: Option[str, str] = Option("fail", Flag("fail|skip", "With skip, bad episodes are left out and listed."))

    def __post_init__(self) -> None:
        for name, spec in self.fields.items():
            if isinstance(spec, parsing.Declared):
                self._adopt(name, spec.field)
        arguments.choice("--on-error", self.on_error, ("fail", "skip"))
        if self.jpeg_quality is not None:
            arguments.real("--jpeg-quality", self.jpeg_quality, 1, 100)
        for codec in self.codecs.values():
            arguments.choice("codec", codec, CODECS)
        for spec in self.fields.values():
            parsing.field_type(spec)
        reencodes = any(CODECS[codec].holds_video and CODECS[codec].is_lossy for codec in self.codecs.values())
        if (self.keyframes not in (None, Lossy().video.keyframes) or self.video_quality is not None) and not reencodes:
            raise UsageError("--keyframes and --video-quality apply only to video that is encoded. Add --codec h264.")
        if self.fit and not self.resize:
            raise UsageError("--fit applies only to frames that are resized. Add --resize HxW.")
        ways = (*BOUNDARIES, "episode_per_image", *BORDER_ARRAYS)
        if len(given := [flag(name) for name in ways if getattr(self, name)]) > 1:
            raise UsageError(f"{' and '.join(given)} each say where episodes end. Pass only one.")

    def _adopt(self, name: str, field: Field) -> None:
        """Takes over a Field's codec and `per_step`. Its defaults ask for nothing."""
        self.fields[name] = field.type_name
        if field.coder.compresses and self.codecs.setdefault(name, field.codec) != field.codec:
            raise UsageError(f"fields and codecs give {name!r} different codecs. Leave one out.")
        if not field.per_step and name not in self.per_episode:
            self.per_episode.append(name)

    def to_json(self) -> dict[str, Any]:
        """Leaves out defaults, so that an option added later changes nothing that is stored."""
        defaults = asdict(Options())
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def new_name(self, name: str) -> str:
        return self.rename.get(name, name)

    def old_names(self, new: str) -> list[str]:
        """What the inputs may call a field of the dataset. --rename can unite two inputs' names."""
        return [old for old, name in self.rename.items() if name == new] + [new] * (new not in self.rename)

    def aliases(self, new: str) -> list[str]:
        """Options may call a field by its new name, its old one, or its key in the input."""
        olds = self.old_names(new)
        return [new, *olds, *(f"steps/{old}" for old in olds), *["raw_video"] * ("video" in olds)]

    def named_in(self, settings: Mapping[str, T], new: str) -> T | None:
        return next((settings[alias] for alias in self.aliases(new) if alias in settings), None)

    def asked_for(self, settings: Mapping[str, T], name: str) -> T | None:
        """The entry of `codecs` or `resize` for one of the input's image fields."""
        return self.named_in(settings, self.new_name(name)) or settings.get(parsing.ALL_IMAGES)

    def recodes(self, name: str, is_depth: bool = False) -> bool:
        """Whether one of the input's videos cannot keep its packets because of what was asked for."""
        new, codec = self.new_name(name), CODECS[self.asked_for(self.codecs, name) or VIDEO.name]
        is_spared = codec.is_lossy and not self.named_in(self.codecs, new) and (is_depth or not self._is_picture(name))
        return not (codec is VIDEO or is_spared) or self.asked_for(self.resize, name) is not None

    def _is_picture(self, name: str) -> bool:
        new, frame = self.new_name(name), Field("uint8", (None, None, 3))
        return not self.is_labels(new) and all(kinds.may_be_blended(own, frame) for own in (name, new))

    def is_labels(self, new: str) -> bool:
        return any(matches(alias, self.labels) for alias in self.aliases(new))

    @property
    def skips_errors(self) -> bool:
        return self.on_error == "skip"

    @property
    def cut(self) -> str | None:
        """Which option names the key that cuts episodes."""
        return next((name for name in CUTS if getattr(self, name)), None)

    @property
    def has_boundary(self) -> bool:
        return bool(self.cut or self.episode_per_file or self.episode_ends or self.episode_lengths)

    @property
    def has_episode_axis(self) -> bool:
        return "episode" in (self.axes or "")

    @property
    def cut_keys(self) -> list[str]:
        return str(getattr(self, self.cut)).partition("=")[0].split(",") if self.cut else []

    def declared(self, name: str) -> Field | None:
        return parsing.field_type(self.fields[name]) if name in self.fields else None

    def for_transform(self) -> "Options":
        """In which `fields` may name what a transform makes."""
        return replace(self, fields={name: parsing.OfResult(spec) for name, spec in self.fields.items()})

    def may_describe_result(self, name: str) -> bool:
        return isinstance(self.fields.get(name), parsing.OfResult)

    def keeps(self, name: str) -> bool:
        return (not self.keep or matches(name, self.keep)) and not matches(name, self.drop)

    def unmatched(self, names: Collection[str]) -> list[str]:
        return [pattern for pattern in self.drop if not any(matches(name, [pattern]) for name in names)]

    def needs(self, name: str) -> bool:
        """Whether the conversion cannot do without a field. Any other is read only for the episode's id."""
        keys = (*self.cut_keys, self.steps_from, self.episode_ends, self.episode_lengths)
        return self.keeps(name) or name in keys

    def is_per_episode(self, name: str) -> bool:
        return matches(name, self.per_episode)

    def bound(self, names: Collection[str]) -> "Options":
        """Checks the field names in the options against the input's, and accepts its raw keys for them."""

        def bind(given: str, option: str) -> str:
            for name in (given, given.removeprefix("steps/"), "video" if given == "raw_video" else given):
                if name in names:  # so that 'q*' is that field alone, if there is one
                    return glob.escape(name) if option in PATTERNS else name
                if option in PATTERNS and any(matches(known, [name]) for known in names):
                    return name
            if option == "drop" and not difflib.get_close_matches(given, list(names), cutoff=0.8):
                return given  # it may be a key that only later records have
            if option in ("fields", "per_episode") and self.may_describe_result(given):
                return given
            raise unknown(f"field in {flag(option)}", given, names)

        for key in self.cut_keys:
            arguments.choice(f"key in {flag(str(self.cut))}", key, names)
        return replace(
            self,
            fields={bind(name, "fields"): spec for name, spec in self.fields.items()},
            rename={bind(old, "rename"): new for old, new in self.rename.items()},
            keep=[bind(name, "keep") for name in self.keep],
            drop=[bind(name, "drop") for name in self.drop],
            per_episode=[bind(name, "per_episode") for name in self.per_episode],
            steps_from=self.steps_from and bind(self.steps_from, "steps_from"),
            episode_ends=self.episode_ends and bind(self.episode_ends, "episode_ends"),
            episode_lengths=self.episode_lengths and bind(self.episode_lengths, "episode_lengths"),
        )

    def refuse(self, kind: str, *options: str) -> None:
        """An option that would do nothing is a misunderstanding, so it is not ignored."""
        for option in options:
            if getattr(self, option):
                raise UsageError(f"{flag(option)} does not apply to {kind}. Leave it out.")


def flag(keyword: str) -> str:
    return declared_in(Options)[keyword].flag_name


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
