"""Tells whether folders of images hold photos, or each the frames of an episode."""

import contextlib
import glob
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image
from PIL.ExifTags import Base

from converters.discovery import unclaimed
from converters.discovery.search import Claim, Found
from converters.model.inputs import Input, natural_key
from converters.model.options import Options
from converters.model.refusals import PER_IMAGE, Fix, Pattern, Question
from converters.readers.images.format import IMAGES
from converters.readers.images.photos import PHOTOS
from converters.readers.media import cameras, stills
from converters.readers.videos.format import VIDEOS
from pipeline.base.errors import UsageError
from pipeline.base.types import Array
from pipeline.store.toolkit import AS_STORED, TURNS

_NAMES, _FOLDERS, _OPENED = 256, 3, 6  # that are looked at
_CAPTIONS = (".txt", ".cls")
_FROM_A_CAMERA = re.compile(r"(?i)_?(DSC[FN_]?|PXL_|GOPR|DJI_|photo|(?-i:IMG[-_]))")
_PER_FOLDER = Fix("if each folder is an episode", episode_per_file=True)
_THUMBNAIL = 8
_LEAST_CONTRAST, _LEAST_CHANGE, _MOST_CORRELATION = 20, 16, 0.4


def decided(found: Found, options: Options) -> Found:
    """With only the claims that stand: those of photos, or else all but images that are no frames."""
    folders = [claim.input for claim in found.claims if claim.format is IMAGES]
    rest = [claim for claim in found.claims if claim.format is not IMAGES]
    if folders and options.episode_per_image:
        if video := next((own for own, format in rest if format is VIDEOS), None):
            raise UsageError(
                f"The inputs hold videos, such as {video}, and photos, in {folders[0]}. These are stored differently. "
                "Convert each kind by a glob, and read both through pipeline.concat. In tars, choose with --drop."
            )
    elif not folders or _are_beside_other_data(found, folders, rest) or not _are_photos(folders, options):
        stand = (c for c in found.claims if c.format is not IMAGES or any(map(stills.is_numbered, c.input.companions)))
        return found._replace(claims=list(stand))
    return found._replace(claims=[Claim(own, PHOTOS) for own in folders])


def _are_beside_other_data(found: Found, folders: Sequence[Input], rest: Sequence[Claim]) -> bool:
    """Then they may be previews. A few stray files among many images are no such data."""
    if any(not claim.input.is_weak or claim.format.is_self_contained for claim in rest):
        return True
    others = len(rest) + sum(other.kind != unclaimed.SIDE for other in found.others)
    return 4 * others > sum(len(own.companions) for own in folders)


def _are_photos(folders: Sequence[Input], options: Options) -> bool:
    # A stray logo, or an overview beside the episodes' folders, must not outvote the frames.
    votes = Counter[bool]()
    for own in {*cameras.spread(folders), max(folders, key=lambda own: len(own.companions))}:
        votes[_is_a_series(own)] += len(own.companions)
    if votes[False] > votes[True]:
        return True
    if options.episode_per_file or options.group_cameras:
        return False
    asks_for_frames = options.gaps or options.align or options.fps
    sample = [own for own in cameras.spread(folders) if len(own.companions) > 1 or own.sidecars][:_FOLDERS]
    if sample and all(own.is_in_tar and _has_sidecars(own, (*_CAPTIONS, ".json")) for own in sample):  # WebDataset
        if further := _further_images(sample[0]):
            fixes = [Fix("to keep one photo of each", drop=further), PER_IMAGE, _PER_FOLDER]
            raise Question("its samples have several images, and a photo's episode holds one.", sample[0], fixes)
        if asks_for_frames:
            raise _question(sample[0], "each has a sidecar")
        return True
    signs = [(own, sign) for own in sample if not asks_for_frames and (sign := _sign_of_photos(own))]
    if 2 * len(signs) > len(sample):
        raise _question(*signs[0])
    return False


def _question(folder: Input, sign: str) -> Question:
    problem = f"its images are numbered like an episode's frames, but {sign}, like separate photos."
    return Question(problem, folder, [PER_IMAGE, _PER_FOLDER])


def _key(name: str) -> str:
    """What 7.jpg and 7.depth.png share, but not frame.7.png and frame.8.png."""
    return re.sub(r"(\.[a-zA-Z][^.]*)+$", "", name)


def _further_images(folder: Input) -> list[Pattern]:
    """Those beside the plainest of the first sample that has several."""
    for key, names in itertools.groupby(itertools.islice(folder.companions, _NAMES), _key):
        if further := sorted(names, key=len)[1:]:
            return [Pattern("*" + glob.escape(name.removeprefix(key))) for name in further]
    return []


def _pattern(name: str) -> str:
    return re.sub("[0-9]+", "0", name.rpartition(".")[0])


def _is_a_series(folder: Input) -> bool:
    """Whether most names differ from others only in their numbers, as cat.jpg and hashes do not."""
    names = list(itertools.islice(folder.companions, _NAMES))
    patterns = Counter(map(_pattern, filter(stills.is_numbered, names)))
    alike = sum(count for own, count in patterns.items() if count > 1 or len(names) == 1 or cameras.is_camera(own))
    return 2 * alike >= len(names)


def _has_sidecars(folder: Input, suffixes: tuple[str, ...]) -> bool:
    described = {_key(own.media) for own in folder.sidecars if own.name.lower().endswith(suffixes)}
    return bool(described) and 2 * len(described) > len(set(map(_key, folder.companions)))


def _sign_of_photos(folder: Input) -> str:
    numbered = list(filter(stills.is_numbered, itertools.islice(folder.companions, _NAMES)))
    usual = max(patterns := Counter(map(_pattern, numbered)), key=patterns.__getitem__, default="")
    names = sorted((name for name in numbered if _pattern(name) == usual), key=natural_key)
    if len(names) < 2:
        return ""
    if _has_sidecars(folder, _CAPTIONS):
        return "each has a text beside it"
    if _FROM_A_CAMERA.match(usual):
        return "they are named by a camera"
    # Neighbours show whether the scene goes on, and the others whether the size stays.
    opened = {name: _glance(folder, name) for name in {*names[:_OPENED], *names[:: -(-len(names) // _OPENED)]}}
    sizes = [own[0] for own in opened.values() if own]
    if sizes and 4 * max(Counter(sizes).values()) <= 3 * len(sizes):
        return "they differ in size"
    thumbnails = [own[1] for name in names[:_OPENED] if (own := opened[name]) and min(own[0]) >= 4 * _THUMBNAIL]
    unrelated = sum(itertools.starmap(_are_unrelated, itertools.pairwise(thumbnails)))
    return "each shows something else" if unrelated >= max(3, len(thumbnails) - 2) else ""


def _glance(folder: Input, name: str) -> tuple[tuple[int, int], Array] | None:
    """The size, and a grey thumbnail. A damaged file is refused when it is loaded."""
    file = io.BytesIO((folder.root / name).read())
    with contextlib.suppress(*stills.FAILURES), warnings.catch_warnings(action="ignore"), Image.open(file) as image:
        size = TURNS.get(image.getexif().get(Base.Orientation, AS_STORED), TURNS[AS_STORED]).size(*image.size)
        image.draft("L", (_THUMBNAIL, _THUMBNAIL))
        return size, np.array(image.convert("L").resize((_THUMBNAIL,) * 2, Image.Resampling.BOX), float).ravel()
    return None


def _are_unrelated(one: Array, other: Array) -> bool:
    if min(one.std(), other.std()) < _LEAST_CONTRAST or np.median(abs(one - other)) < _LEAST_CHANGE:
        return False
    return bool(np.corrcoef(one, other)[0, 1] < _MOST_CORRELATION)
