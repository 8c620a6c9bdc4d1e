"""Sorts what was found into the datasets that it becomes: one for all, or one per split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from converters.discovery import photos, series, sidecars, splits, unclaimed
from converters.discovery.search import Claim, Found
from converters.discovery.unclaimed import Other
from converters.model.declaration import declared_in
from converters.model.findings import Finding
from converters.model.format import Description, Format
from converters.model.inputs import Input, natural_key
from converters.model.options import Options, matches
from converters.model.refusals import BadInput, Fix, Pattern, unknown_layout
from converters.model.sidecars import Sidecars
from converters.readers import registry
from converters.readers.images.format import IMAGES
from converters.readers.images.photos import PHOTOS
from converters.readers.media import stills
from converters.readers.records import tfrecord
from converters.readers.records.format import RECORDS
from converters.readers.sidecars import survey
from converters.readers.videos.format import ANIMATIONS, VIDEOS
from pipeline.base.errors import UsageError, some
from pipeline.base.jsonfile import LFS_ADVICE
from pipeline.store.toolkit import Field

_FEWEST_PICTURES = 3  # to be more than a logo and a figure
_FOR_SOME_FORMATS = [n for n in declared_in(Options) if any(n in own.accepts for own in (*registry.FORMATS, PHOTOS))]


@dataclass(frozen=True)
class Members:
    """The inputs of one dataset, and what the set of them lacks or repeats."""

    format: Format[Any]
    inputs: Sequence[Input]
    findings: Sequence[Finding] = ()
    problems: Sequence[BadInput] = ()
    lost_members: Sequence[BadInput] = ()  # of tars

    def describe(self, options: Options, stored: Mapping[str, Field] | None = None) -> Description:
        is_tar = "sidecars" in self.format.accepts and all(own.is_in_tar for own in self.inputs)
        has_sidecars = options.sidecars or any(own.sidecars for own in self.inputs) or (is_tar and stored)
        # A Field may say of any input that it is per episode. Whether it is shows with the schema.
        asked = replace(options, per_episode=[name for name in options.per_episode if name not in options.fields])
        asked = replace(asked, per_episode=()) if has_sidecars else asked
        asked.refuse(self.format.name, *(name for name in _FOR_SOME_FORMATS if name not in self.format.accepts))
        if has_sidecars:
            found = survey.describe(self.format, self.inputs, options, stored or {})
        else:
            found = self.format.probe(self.inputs, options)
        problems = [
            *self.lost_members,
            *(found.problems or self.problems),
        ]  # a format that lists its shards knows better
        return replace(found, findings=[*self.findings, *found.findings], problems=problems)


class Sorted(NamedTuple):
    splits: dict[str, Members]  # "" for the only one
    side_files: list[Input]
    unconverted: list[Input]  # those of them that may hold recorded data
    unused_sidecars: frozenset[Input] = frozenset()  # those of them that --sidecars would add


def sort(found: Found, options: Options) -> Sorted:
    if not found.given:  # a view, whose order stays
        return Sorted({"": Members(found.claims[0].format, [claim.input for claim in found.claims])}, [], [])
    if found.problems and not found.claims:
        raise found.problems[0]
    found = _without_dropped_images(found, options)
    format, claims = _chosen(photos.decided(_without_excluded(found, options), options), options)
    others = _checked(found.others, format)
    damaged = _damaged(others, [claim.input for claim in claims])
    inputs = sorted([claim.input for claim in claims] + damaged, key=lambda own: natural_key(str(own)))
    taken = set(inputs)
    seen = [*(claim.input for claim in found.claims), *(other.input for other in others)]
    inputs, unused = _with_chosen_sidecars(inputs, format, options)
    used = {f"{own.root}/{sidecar.name}" for own in inputs for sidecar in own.sidecars}
    side = [file for own in seen if own not in taken for file in _files_of(own)] + unused
    if format is IMAGES:
        side += [own.companion_at(name) for own in inputs for name in own.companions if not stills.is_numbered(name)]
    side = list({str(file): file for file in side if str(file) not in used}.values())
    side.sort(key=lambda file: natural_key(str(file)))
    groups = _by_split(format, inputs, found.root, options)
    findings = [*series.copies(inputs), *([] if options.merge_splits else splits.merged_folders(groups, found.root))]
    findings += [Finding(f"not converted, since it is {own.kind}", str(own.input)) for own in others if own.is_foreign]
    findings += _pictures_beside(side, options) if format in (VIDEOS, ANIMATIONS, PHOTOS) else []
    pointers = [BadInput(f"it {LFS_ADVICE}", own.input) for own in others if own.kind == unclaimed.POINTER]
    lost = [*found.problems, *series.missing_shards(found.tars)]
    members = {
        split: Members(format, own, findings, [*pointers, *series.missing_shards(own)], lost)
        for split, own in groups.items()
    }
    wanted = frozenset(file for file in unused if file.size)
    unconverted = wanted.union(unclaimed.with_data(side, inputs, format.is_self_contained))
    return Sorted(
        members, side, [file for file in side if file in unconverted], frozenset() if format is IMAGES else wanted
    )


def _pictures_beside(side: Sequence[Input], options: Options) -> list[Finding]:
    """Photos beside videos, or animations among photos."""
    names = [own for own in side if stills.is_named_so(own.location.name) and not own.location.name.startswith(".")]
    names = [own for own in names if not matches(own.location.name, options.drop)]
    text = "not converted, since photos and videos are stored apart. Convert them by a glob, and use pipeline.concat"
    return [Finding(text, str(own), is_harmless=True) for own in names if len(names) >= _FEWEST_PICTURES]


def _without_dropped_images(found: Found, options: Options) -> Found:
    """A tar's images are one input, from which --drop '*.depth.png' takes some."""
    if not (patterns := list(filter(stills.is_named_so, options.drop))):
        return found
    claims, others = [], list(found.others)
    for own, format in found.claims:
        dropped = {n for n in own.companions if matches(n, patterns)} if format is IMAGES and own.is_in_tar else ()
        if 0 < len(dropped) < len(own.companions):
            others += [Other(own.companion_at(name), unclaimed.SIDE) for name in dropped]
            kept = {name: stat for name, stat in own.companions.items() if name not in dropped}
            others += [Other(file, unclaimed.SIDE) for file in sidecars.files_of(own)]  # unless they are used
            beside = Sidecars(sidecar for sidecar in own.sidecars if sidecar.media in kept)
            own = replace(own, size=sum(stat.size for stat in kept.values()), companions=kept, sidecars=beside)
        claims.append(Claim(own, format))
    return found._replace(claims=claims, others=others)


def _without_excluded(found: Found, options: Options) -> Found:
    """Without arrays that are sidecars, and the members of tars that --drop names, which no glob can leave out."""
    used = {f"{c.input.root}/{own.name}" for c in found.claims if options.sidecars for own in c.input.sidecars}

    def is_excluded(file: Input) -> bool:
        return str(file) in used or (file.is_in_tar and matches(file.location.name, options.drop))

    if not used and not (found.tars and options.drop):
        return found
    claims = [claim for claim in found.claims if not all(map(is_excluded, claim.input.files or [claim.input]))]
    return found._replace(claims=claims or found.claims)


def _with_chosen_sidecars(
    inputs: list[Input], format: Format[Any], options: Options
) -> tuple[list[Input], list[Input]]:
    """The inputs with only the sidecars that are converted, and the other sidecars."""
    if options.sidecars and "sidecars" in format.accepts:
        inputs = sidecars.with_neighbours(inputs)
    chosen, unused = [], []
    for given in inputs:
        is_asked = (options.sidecars or given.is_in_tar) and (format is PHOTOS or not given.is_folder)
        kept = Sidecars(own for own in given.sidecars if is_asked and not matches(own.name, options.drop))
        if len(kept) < len(given.sidecars):
            names = {own.name for own in kept}
            unused += [file for file in sidecars.files_of(given) if file.location.name not in names]
            given = replace(given, sidecars=kept)
        chosen.append(given)
    return chosen, unused


def _chosen(found: Found, options: Options) -> tuple[Format[Any], list[Claim]]:
    """The one format that the inputs have, and its claims."""
    strong = [claim for claim in found.claims if not claim.input.is_weak]
    if any(claim.format.is_self_contained for claim in strong):
        strong = [claim for claim in strong if not claim.format.may_be_previews]
    first_of = {claim.format: claim.input for claim in reversed(strong)}
    if len(first_of) > 1:
        listed = some(f"{format.name}, such as {own}" for format, own in reversed(first_of.items()))
        if found.tars:
            suffixes = [
                {unclaimed.suffix_of(f.location.name) for f in own.files} for own in reversed(first_of.values())
            ]
            fixes = [
                Fix("to leave those out", drop=[Pattern(f"*{s}") for s in sorted(own)]) for own in suffixes if all(own)
            ]
            raise unknown_layout(f"The tars hold inputs of several kinds ({listed}).", fixes=fixes)
        both = " Read videos and photos together through pipeline.concat." * (IMAGES in first_of and VIDEOS in first_of)
        raise unknown_layout(
            f"The inputs are of several kinds ({listed}). If one is all you need, name it by a glob.{both}"
        )
    if not found.claims:
        return _fallback(found, options), []
    files = Counter[Format[Any]]()
    for claim in strong or found.claims:
        files[claim.format] += len(claim.input.companions) or 1
    format = max(files, key=lambda own: (own.is_self_contained, not own.may_be_previews, files[own]))
    own = [claim for claim in found.claims if claim.format is format]
    return format, [claim for claim in own if not (strong and claim.input.is_weak and not claim.input.is_folder)]


def _fallback(found: Found, options: Options) -> Format[Any]:
    """Of files that no format knows, only those that show signs of TFRecords go on to be called damaged."""
    unknown = [other.input for other in found.others if other.kind == unclaimed.UNKNOWN]
    if pointers := [other.input for other in found.others if other.kind == unclaimed.POINTER]:
        raise BadInput(f"it {LFS_ADVICE}", pointers[0])
    if foreign := [other for other in found.others if other.is_foreign]:
        raise foreign[0].refusal()
    if not unknown:
        listed = some(other.input for other in found.others) or "none"
        problem = f"There are no episodes in {found.root}: it has only empty or side files ({listed})."
        raise unknown_layout(problem) if any(other.input.size for other in found.others) else UsageError(problem)
    if options.schema or any(tfrecord.has_traces(file.location.read(0, 1 << 20), file.size) for file in unknown[:4]):
        return RECORDS
    raise Other(unknown[0], unclaimed.UNKNOWN).refusal()


def _checked(others: list[Other], format: Format[Any]) -> list[Other]:
    for other in others:
        if other.is_foreign and other.input.named and other.kind != unclaimed.PICKLE:
            raise other.refusal()
        if other.holds_steps and format.holds_only_frames:
            raise other.refusal(
                f" The {format.name} beside it are likely only a part of its episodes. To convert them alone, name "
                "them by a glob."
            )
    return others


def _damaged(others: list[Other], inputs: list[Input]) -> list[Input]:
    """A file of no known kind is a damaged input, unless its extension shows that it is something else."""
    unknown = [other.input for other in others if other.kind == unclaimed.UNKNOWN]
    if inputs and all(own.is_folder for own in inputs):
        if named := [file for file in unknown if file.named]:
            raise UsageError(f"{named[0]} is not of the same kind as {inputs[0]}. Leave it out.")
        return []
    suffixes = {"", *(unclaimed.suffix_of(own.location.name) for own in inputs)}
    return [file for file in unknown if file.named or not inputs or unclaimed.suffix_of(file.location.name) in suffixes]


def _files_of(given: Input) -> list[Input]:
    if given.is_folder and not given.companions:  # a converted dataset, which is likely an earlier output
        return [replace(given, size=0)]
    return [*given.files, *sidecars.files_of(given)]


def _by_split(format: Format[Any], inputs: list[Input], root: str, options: Options) -> Mapping[str, Sequence[Input]]:
    if options.merge_splits:
        return {"": inputs}
    return (format.splits and format.splits(inputs, options)) or splits.by_names(inputs, root)
