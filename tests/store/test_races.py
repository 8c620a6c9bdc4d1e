"""Every request of every kind of change is delayed, repeated and made its writer's last, and nothing is lost.

The tests know no file name. They judge by what writers were told and by what readers see. With FUZZ_EXAMPLES=n, every
request meets n of the rivals, in turn. Otherwise a sample of the requests meets one.
"""

import contextlib
import itertools
import os
import re
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import converters
import pipeline
from pipeline.files import retry
from tests import stores
from tests.interleaving import Killed

pytestmark = [
    pytest.mark.stress,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]

IS_THOROUGH = "FUZZ_EXAMPLES" in os.environ
REFUSALS = (pipeline.UsageError, pipeline.DataError)
SHARD_BYTES = 128 << 10


@pytest.fixture(scope="module")
def bucket():
    with stores.Bucket() as running:
        yield running


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "splits" / "train").mkdir(parents=True)
    for name, value in {**{str(value): value for value in range(10)}, "splits/train/2": 2}.items():
        np.savez(folder / f"{name}.npz", x=np.full(3, value))
    return folder


@pytest.fixture(params=["directory", "directory without links", "bucket"])
def store(request, tmp_path, monkeypatch):
    def no_links(*paths):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(retry, "WARN_AFTER", float("inf"))
    if request.param == "bucket":
        return request.getfixturevalue("bucket")
    if request.param == "directory without links":
        monkeypatch.setattr(os, "link", no_links)
    return stores.Directory(tmp_path, monkeypatch)


class Dataset:
    """A place, and all that a user can do to it. Each episode is known by one number."""

    def __init__(self, store, inputs):
        self.store, self._inputs, self.place = store, inputs, store.new_place()
        self.named = set()  # by `join_parts`, as lost

    @property
    def _options(self):
        return {"storage_options": self.store.options}

    def read(self, split=""):
        """None if there is no dataset. One that is there must be whole."""
        try:
            source = pipeline.EpisodeSource(f"{self.place}/{split}", **self._options)
        except REFUSALS as error:
            assert re.search("unfinished|does not exist|no converted dataset|per split|was removed", str(error))
            return None
        with source:
            return tuple(int(source[episode]["x"][0]) for episode in range(len(source)))

    def write(self, value, **how):
        with pipeline.EpisodeWriter(self.place, **how, **self._options) as writer:
            writer.write({"x": np.full(3, value)}, id=value)

    def open_and_abort(self):
        pipeline.EpisodeWriter(self.place, append=True, **self._options).abort()

    def join(self):
        """Whether it passed without an error."""
        try:
            pipeline.join_parts(self.place, **self._options)
        except REFUSALS as error:
            self.named |= set(map(int, re.findall(r"ids (\d+)", str(error))))
            return False
        return True

    def write_part_and_join(self, value, part):
        self.write(value, part=part, append=True)
        self.join()

    def convert(self, *names, **how):
        paths = [self._inputs / (f"{name}.npz" if isinstance(name, int) else name) for name in names] or self.place
        converters.convert(paths, self.place, workers=1, shard_size=1, progress=False, **how, **self._options)

    def rewrite(self):
        self.convert(overwrite=True, transform=plus_100, transform_version=1)

    def check_that_all_is_cleared_away(self):
        if self.store.options and not IS_THOROUGH:  # it takes as many requests as all the rest
            return
        with contextlib.suppress(pipeline.UsageError):  # it may lose to the vote of a writer that was killed
            self.convert(9, overwrite=True)
        self.join()
        self.convert(8, overwrite=True)
        sizes = self.store.sizes(self.place)
        assert self.read() == (8,)
        assert [name for name in sizes if name.startswith(".") or "/." in name] == []
        assert sum(sizes.values()) < 2 * SHARD_BYTES


def plus_100(episode):
    return converters.Episode({"x": episode.steps["x"] + 100})


class Kind(NamedTuple):
    """`effect` gives the episodes after the change from those before it, where None stands for no dataset."""

    act: Callable
    effect: Callable
    prepare: Callable = lambda dataset: dataset.write(1)
    parts: tuple = ()  # the episodes that go through `join_parts`
    resumes: bool = False


IMPOSSIBLE = (-1,)


def creating(*values):
    return lambda old: values if old is None else IMPOSSIBLE


def adding(*values):
    return lambda old: (*(old or ()), *values)


def replacing(*values):
    return lambda old: values or None


def nothing(dataset):
    pass


def first_of_two_parts(dataset):
    dataset.write(1)
    dataset.write(2, part=(0, 2), append=True)


def first_of_two_tasks(dataset):
    dataset.write(1)
    dataset.convert(2, 3, append=True, task=(0, 2))


KINDS = {
    "create": Kind(lambda d: d.write(2), creating(2), nothing),
    "append": Kind(lambda d: d.write(2, append=True), adding(2)),
    "overwrite": Kind(lambda d: d.write(2, overwrite=True), replacing(2)),
    "open and abort": Kind(Dataset.open_and_abort, lambda old: old),
    "create in parts": Kind(lambda d: d.write_part_and_join(2, (0, 1)), adding(2), nothing, (2,)),
    "append in parts": Kind(lambda d: d.write_part_and_join(3, (1, 2)), adding(2, 3), first_of_two_parts, (2, 3)),
    "convert": Kind(lambda d: d.convert(2), creating(2), nothing, resumes=True),
    "convert to append": Kind(lambda d: d.convert(2, append=True), adding(2), resumes=True),
    "convert to overwrite": Kind(lambda d: d.convert(2, overwrite=True), replacing(2), resumes=True),
    "last task": Kind(
        lambda d: d.convert(2, 3, append=True, task=(1, 2)), adding(2, 3), first_of_two_tasks, resumes=True
    ),
    "rewrite in place": Kind(Dataset.rewrite, lambda old: old and tuple(value + 100 for value in old), resumes=True),
    "convert to other splits": Kind(lambda d: d.convert("splits", overwrite=True), replacing(), resumes=True),
}
RIVALS = {
    "append": Kind(lambda d: d.write(5, append=True), adding(5)),
    "overwrite": Kind(lambda d: d.write(5, overwrite=True), replacing(5)),
    "append in parts": Kind(lambda d: d.write_part_and_join(5, (0, 1)), adding(5), parts=(5,)),
    "a part alone": Kind(lambda d: d.write(5, part=(0, 1), append=True), adding(5), parts=(5,)),
    "convert to append": Kind(lambda d: d.convert(5, append=True), adding(5)),
    "open and abort": KINDS["open and abort"],
    "convert to other splits": KINDS["convert to other splits"]._replace(resumes=False),
}


def succeeds(kind, dataset):
    try:
        kind.act(dataset)
    except REFUSALS:
        return False
    return True


def prepared(kind, store, inputs):
    dataset = Dataset(store, inputs)
    kind.prepare(dataset)
    return dataset, dataset.read()


def check_outcome(dataset, old, succeeded, killed=()):
    """The dataset is as if those who were told of no failure, and perhaps the `killed`, had come one after another."""
    is_joined = dataset.join() or dataset.join()  # the first call may report what is lost, and join the rest
    kept = [kind for kind in succeeded if not dataset.named & set(kind.parts)]
    unsure = [*killed, *(kind for kind in kept if kind.parts and not is_joined)]
    allowed = set()
    for count in range(len(unsure) + 1):
        for chosen in itertools.combinations(unsure, count):
            for order in itertools.permutations({*kept} - {*unsure} | {*chosen}):
                state = old
                for kind in order:
                    state = state if state == IMPOSSIBLE else kind.effect(state)
                allowed.add(state)
    assert dataset.read() in allowed
    return kept


def cases(kind, store, inputs, rivals=tuple(RIVALS), only_writes=False):
    """The number of a request, and the name of a rival."""
    dataset, requests = prepared(kind, store, inputs)[0], []
    with store.watching(requests.append):
        kind.act(dataset)
    numbers = [number for number, request in enumerate(requests) if request.writes or not only_writes]
    if IS_THOROUGH:
        numbers = np.repeat(numbers, min(int(os.environ["FUZZ_EXAMPLES"]), len(rivals)))
    else:
        numbers = np.random.default_rng(len(requests)).permutation(numbers)[: 1 if store.options else 3]
    return list(zip(numbers.tolist(), itertools.cycle(np.roll(rivals, len(requests)).tolist()), strict=False))


@contextlib.contextmanager
def noting(failures, *case):
    """Goes on after a failure, so that all are counted."""
    try:
        yield
    except Exception as error:
        failures.append(f"{case}: {error!r:.400} in {[f.name for f in traceback.extract_tb(error.__traceback__)][-6:]}")


def race(kind, rival, store, inputs, moment, loses_answer):
    (dataset, old), seen, succeeded = prepared(kind, store, inputs), [], []

    def hook(request):
        seen.append(request.text)
        if len(seen) == moment + 1:
            if loses_answer:
                request.land()
            succeeded.extend([rival] * succeeds(rival, dataset))
            assert dataset.read() is not None or None in (old, kind.effect(old), rival.effect(old))
            return stores.LOSE_ANSWER if loses_answer else None

    with store.watching(hook):
        succeeded.extend([kind] * succeeds(kind, dataset))
    kept = check_outcome(dataset, old, succeeded)
    if len(seen) > moment:
        assert kept, "both were refused"
        assert len(kept) == 2 or KINDS["open and abort"] not in kept or dataset.read() != old or kind.effect(old) == old
    dataset.check_that_all_is_cleared_away()


@pytest.mark.parametrize("name", KINDS)
def test_any_request_may_be_delayed_while_a_rival_works(store, inputs, name):
    failures, tried = [], cases(KINDS[name], store, inputs)
    for moment, rival in tried:
        with noting(failures, moment, rival):
            race(KINDS[name], RIVALS[rival], store, inputs, moment, loses_answer=False)
    assert not failures, "\n".join([f"{len(failures)} of {len(tried)}", *failures[:5]])


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
@pytest.mark.parametrize("name", KINDS)
def test_any_answer_may_be_lost_while_a_rival_works(store, inputs, name):
    failures, tried = [], cases(KINDS[name], store, inputs, only_writes=True)
    for moment, rival in tried:
        with noting(failures, moment, rival):
            race(KINDS[name], RIVALS[rival], store, inputs, moment, loses_answer=True)
    assert not failures, "\n".join([f"{len(failures)} of {len(tried)}", *failures[:5]])


def kill(kind, rival, store, inputs, moment):
    """The request is on its way when its sender dies, and lands after all else."""
    (dataset, old), seen = prepared(kind, store, inputs), []

    def hook(request):
        seen.append(request)
        if len(seen) > moment:
            raise Killed

    with store.watching(hook), contextlib.suppress(Killed, OSError):
        kind.act(dataset)
    assert dataset.read() in (old, kind.effect(old))
    if rival:
        succeeded, killed = [rival] * succeeds(rival, dataset), [kind]
    else:
        has_ended = not any(part.startswith(".") for name in store.sizes(dataset.place) for part in name.split("/"))
        if dataset.read() == old or (kind.resumes and not has_ended):
            kind.act(dataset) if kind.resumes else succeeds(kind, dataset)
        succeeded, killed = [kind], []
    seen[moment].land()
    check_outcome(dataset, old, succeeded, killed)
    dataset.check_that_all_is_cleared_away()


@pytest.mark.parametrize("name", KINDS)
def test_any_request_may_be_its_writers_last(store, inputs, name):
    """Then the writer is run again, or another comes."""
    failures, tried = [], cases(KINDS[name], store, inputs, ("", "append", "overwrite"), only_writes=True)
    for moment, rival in tried:
        with noting(failures, moment, rival):
            kill(KINDS[name], RIVALS.get(rival), store, inputs, moment)
    assert not failures, "\n".join([f"{len(failures)} of {len(tried)}", *failures[:5]])


@pytest.mark.parametrize("name", KINDS)
def test_any_request_may_land_again_during_and_after_the_next_changes(store, inputs, name):
    def land_again():
        for request in requests:
            request.land()
            assert not IS_THOROUGH or dataset.read() in (expected, following), request.text

    kind, requests = KINDS[name], []
    dataset, old = prepared(kind, store, inputs)
    with store.watching(lambda request: requests.append(request) if request.writes else None):
        kind.act(dataset)
    expected = following = kind.effect(old)
    land_again()
    assert dataset.read() == expected
    later = [KINDS["convert to overwrite"], RIVALS["append in parts"], KINDS["overwrite"], RIVALS["append"]]
    # On a disk, nothing is in flight while a whole dataset is removed and written anew.
    later = later if IS_THOROUGH else later[2:]
    for rival in later if store.options or expected else ():
        following, numbers = rival.effect(expected), itertools.count()

        def hook(request, numbers=numbers):
            if store.options and request.writes and (IS_THOROUGH or next(numbers) % 8 == 4):
                land_again()

        with store.watching(hook):
            rival.act(dataset)
        expected = following
        land_again()
        assert (dataset.read(), dataset.named) == (expected, set())
    dataset.check_that_all_is_cleared_away()
