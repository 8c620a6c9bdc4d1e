"""What a format is: `recognise` claims inputs, `probe` describes them, and `read` yields their episodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from converters.model.episode import Episode
from converters.model.findings import Finding
from converters.model.inputs import Folder, Input
from converters.model.options import Options
from converters.model.refusals import BadInput
from converters.model.sidecars import SidecarPlan
from pipeline.files.location import Location
from pipeline.store.toolkit import Field


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `probe` found in the first few episodes. A format adds what its `read` needs. It is pickled for workers.

    Args:
        inputs: In the order of their episodes.
        options: From `options.bound(names)`.
        layout: What the summary calls the inputs.
        names: Of the input's fields, dropped ones too, in the order in which they are to be stored.
        fields: The types that the episodes alone would not tell. The others are inferred, and --field applied.
        kinds: For images that the input declares as depth or labels, where `fields` cannot know their shape.
        codecs: For fields whose first episodes may not show which codec suits them.
        attributes: For the dataset.
        findings: Those that concern no one episode.
        problems: What is missing or unreadable, and has no entry. The first is raised, unless all are to be skipped.
        has_ids: Whether each episode comes with its id, in `Facts`. If not, the id is a digest of all the fields, so
            `read` gives the dropped ones too, unless they are unreadable or do not have the episode's length.
        lacks_parents: Whether episodes may be clips that do not say of what.
        outside_id: Fields that are no part of that digest.
        compressed: Whether large fields are worth compressing, since the input's were.
        rounds_floats: Whether --field may round floats, since the input had no choice of their width.
        expansion: Roughly how much larger the output is than the input.
        encoding: If the input is a dataset, whose `fields` have codecs to keep: its lossy codecs' settings.
        version: What else decides the episodes, beside the inputs and the options.
        sidecars: What those give, if they are converted. Their fields are among `names`, and no concern of `read`.
    """

    inputs: Sequence[Input]
    options: Options
    layout: str
    names: Sequence[str]
    fields: Mapping[str, Field] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    codecs: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    problems: Sequence[BadInput] = ()
    has_ids: bool = False
    lacks_parents: bool = False
    outside_id: frozenset[str] = frozenset()
    compressed: bool = False
    rounds_floats: bool = False
    expansion: int = 1
    encoding: Mapping[str, int] | None = None
    version: str = ""
    sidecars: SidecarPlan | None = None

    @property
    def dropped(self) -> list[str]:
        return [name for name in self.names if not self.options.keeps(name)]


class Unit(NamedTuple):
    """The least that a worker takes on. It begins in that input; the rest is up to the format.

    `files` are for an input with so many that a worker is told only of its own.
    """

    input: int
    size: int
    start: int = 0
    stop: int | None = None
    first: int = 0
    files: Sequence[str] = ()


class Facts(NamedTuple):
    """What else is known of the episode that is being loaded. Each may come before, between or after its pieces.

    Args:
        id: See `Description.has_ids`. It must come before any `Gap`.
        parent: The id of the episode that it was cut from.
        padded: By field, how many of the last steps nobody recorded.
        origin: Where it came from, if that is not `Entry.where`.
        size: Bytes of input that were read for it, and that `Entry.size` could not know of.
        unrecorded: Fields whose steps are all padding, also in each episode that is cut from this one.
    """

    id: int | None = None
    parent: int | None = None
    padded: Mapping[str, int] = {}
    size: int = 0
    origin: str = ""
    unrecorded: frozenset[str] = frozenset()


class Gap(NamedTuple):
    """Steps are missing between the pieces around it, as `problem` says in a sentence. --gaps decides what follows."""

    problem: str


@dataclass
class Resampled:
    """Which of a camera's frames the steps show under --fps. It comes first, and is filled in ahead of each piece."""

    camera: str = ""
    frames: list[int] = field(default_factory=list)
    count: int = 0  # of the file's frames so far


Item = Episode | Finding | Facts | Gap | Resampled


class Entry(NamedTuple):
    """An episode that is not loaded yet. It is loaded at most once, and only before the next entry is asked for.

    Args:
        where: The file, and the place in it.
        load: Gives at least one piece, all consecutive, with any other items among them. It may raise DataError.
        size: The bytes of input that it stands for.
        steps: Roughly, if it comes in several pieces.
        file: The file or folder where it begins, if that is not its unit's input.
        peek: Stands in for `load` in planning, where a few first steps cost far less than a first piece.
        media: Its videos or its photo, by camera or under "", beside which its sidecars lie.
    """

    where: str
    load: Callable[[], Iterable[Item]]
    size: int = 0
    steps: int | None = None
    file: str = ""
    peek: Callable[[], Iterable[Item]] | None = None
    media: Mapping[str, Location] = {}


def failed(where: object, error: Exception, size: int = 0) -> Entry:
    def load() -> Iterable[Item]:
        raise error

    return Entry(str(where), load, size)


def unit_per_input(description: Description, size: int) -> list[Unit]:
    return [Unit(number, own.size) for number, own in enumerate(description.inputs)]


D = TypeVar("D", bound=Description)


@dataclass(frozen=True)
class Format(Generic[D]):
    """A kind of input. All but its three functions are optional.

    Args:
        name: What messages call its inputs, as in "HDF5 files".
        recognise: The inputs that are its own. They and their companions are shown to no later format.
        probe: Looks at the first few episodes. It raises what concerns all of them.
        read: The episodes that begin in a unit, and findings of no one episode. A DataError costs the unit's rest.
        accepts: Of the options that only some formats take, by keyword.
        units: Cuts the inputs into units, of about so many bytes where it can.
        splits: The inputs by split, if they say so themselves; else nothing, and their paths decide.
        name_hint: A pattern for lower-case names. Such a file that nobody recognises is a damaged one of these.
        owns: Whether a folder is one of its datasets, and the child of that name only a part, and so no input.
        is_self_contained: Whether it can hold all of a recording, so that images and texts beside it are not data.
        may_be_previews: Whether its inputs give way to those of a self-contained format.
        holds_only_frames: Whether a table of steps beside its inputs is likely the rest of their episodes.
        sizes_may_differ: Whether it is usual for episodes to differ in the size of their frames.
        has_duplicates: Whether it is usual for some of its files to be copies of others.
        frame_sizes: Those of a field in all the inputs, for a codec that must know beforehand whether they differ.
    """

    name: str
    recognise: Callable[[Folder], Iterable[Input]]
    probe: Callable[[Sequence[Input], Options], D]
    read: Callable[[D, Unit], Iterator[Entry | Finding]]
    accepts: tuple[str, ...] = ()
    units: Callable[[D, int], list[Unit]] = unit_per_input
    splits: Callable[[Sequence[Input], Options], Mapping[str, Sequence[Input]]] | None = None
    name_hint: str = ""
    owns: Callable[[Location, str], bool] | None = None
    is_self_contained: bool = False
    may_be_previews: bool = False
    holds_only_frames: bool = False
    sizes_may_differ: bool = False
    has_duplicates: bool = False
    frame_sizes: Callable[[D, str], Iterable[tuple[int, ...]]] | None = None
