"""What a reader of one kind of input provides."""

import abc
import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from converters.model.episode import SKIP_ADVICE, Entry, failed
from converters.model.findings import Findings
from converters.model.inputs import Catalogue, FileKind, InputFile, Members
from converters.model.options import Options
from pipeline.base.errors import DataError, some
from pipeline.store.toolkit import Field


class Unit(NamedTuple):
    """The least that a worker takes on: a file, or a stretch of one. `start` and `stop` are the reader's own."""

    file: int
    size: int
    start: int = 0
    stop: int | None = None
    record: int = 0


@contextlib.contextmanager
def closing(entries: Iterator[Entry]) -> Iterator[Iterator[Entry]]:
    """Closes the files that a reader has open. Left to the end of the process, a remote HDF5 file would crash it."""
    try:
        yield entries
    finally:
        if isinstance(entries, Generator):
            entries.close()


class Reader(abc.ABC):
    """It looks at the first few episodes when it is made, and is then pickled for the workers."""

    kinds: ClassVar[tuple[FileKind, ...]]
    subject: ClassVar[str]  # what messages call its inputs
    accepts: ClassVar[tuple[str, ...]] = ()  # an option that any reader lists is refused by those that do not

    layout: str
    compressed = False
    has_codecs = False  # whether the codecs in `fields` were chosen, and so are to be kept
    cuts_across_files = False  # whether an episode may run on into the next file
    expansion = 1  # roughly how much larger the output is than the input

    def __init__(self, members: Members, options: Options) -> None:
        self.files, self.options = members.files, options
        self.fields: dict[str, Field] = {}  # those that the first episode alone would not tell
        self.notes: list[str] = list(members.doubts)  # what the user should check
        self.losses: list[str] = []  # what the input holds and the episodes do not
        self.encoding: dict[str, int] = {}  # the lossy codecs' settings, if the input is a dataset
        self.attributes: dict[str, Any] = {}  # for the dataset
        self.findings = Findings()  # notes and losses of single files, from the entries so far
        self.codecs: dict[str, str] = {}  # for fields whose first episode may not show which codec suits them
        self.names: list[str] = []
        # Fields from around an episode. Ids leave them out, and so stay those of releases that did not read them.
        self.context_names: list[str] = []
        self.consumed = 0  # bytes of input that the entries so far stand for
        self.glimpse: int | None = None  # set while only so many steps of each episode's video will be looked at

    @classmethod
    def claims(cls, members: Members) -> bool:
        return members.kind in cls.kinds

    @classmethod
    def reclaim(cls, files: Sequence[InputFile]) -> list[InputFile]:
        """The files, with another kind for those that only a closer look, or their company, shows to be its own."""
        return list(files)

    @classmethod
    def catalogue(cls, files: Sequence[InputFile]) -> Catalogue | None:
        """The description that lies beside the files, if the format has one."""
        return None

    @classmethod
    def subsets(cls, members: Members, options: Options) -> dict[str, Members]:
        """The splits into which the files themselves sort their episodes, if they do."""
        return {}

    def bind(self, names: Sequence[str]) -> None:
        """Must be called with the input's field names before the options are consulted."""
        self.names, self.options = list(names), self.options.bound(names)

    def adopt_attributes(self, each: Sequence[Mapping[str, Any]]) -> None:
        """Takes the inputs' attributes for the dataset's, but for those on which they differ."""
        pairs = [pair for own in each for pair in own.items()]
        last = dict(pairs)
        disputed = sorted({key for key, value in pairs if value is not last[key] and value != last[key]})
        self.attributes = {key: value for key, value in last.items() if key not in disputed}
        if disputed:
            self.losses.append(f"The inputs disagree on the attribute {some(map(repr, disputed))}, so it is left out.")

    @property
    def dropped_names(self) -> list[str]:
        return [name for name in self.names if not self.options.keeps(name)]

    def has_changed(self, file: InputFile) -> bool:
        """Whether the file is no longer as it was found."""
        stat = file.location.stat()
        return stat is None or stat.size != file.size or (stat.stamp != file.stamp and "://" not in str(file))

    def units(self, size: int) -> list[Unit]:
        """Cuts the input into units, of about `size` bytes where the format allows."""
        return [Unit(number, file.size) for number, file in enumerate(self.files)]

    @abc.abstractmethod
    def read(self, unit: Unit) -> Iterator[Entry]: ...

    def entries(self, units: Sequence[Unit], first: int, stop: int) -> Iterator[Entry]:
        """The episodes that begin in units[first:stop]."""
        for unit in units[first:stop]:
            file = str(self.files[unit.file])
            try:
                with closing(self.read(unit)) as entries:
                    yield from (entry._replace(file=entry.file or file) for entry in entries)
            except DataError as error:
                yield failed(file, error)

    def bind_from_first(self, names_in: Callable[[int], Sequence[str]]) -> None:
        """Binds the names in the first file, or in the first good one if bad input is being skipped."""
        for number, file in enumerate(self.files):
            try:
                return self.bind(names_in(number))
            except DataError as error:
                if not self.options.skips_errors or number == len(self.files) - 1:
                    raise DataError(f"{file}: {error} {SKIP_ADVICE}") from error
