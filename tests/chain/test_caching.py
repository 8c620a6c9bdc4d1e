"""`CacheFrames` changes no batch and no state. tests/files/test_frame_cache.py has what happens on its disk."""

import functools
import pickle

import grain
import numpy as np
import pytest

import pipeline
from pipeline import (
    CacheFrames,
    Cast,
    CenterCrop,
    ChannelsFirst,
    ChannelsLast,
    ColorJitter,
    Dequantize,
    Field,
    Goal,
    Loader,
    Mixture,
    Normalize,
    PickOne,
    RandomCrop,
    RandomFlip,
    Rename,
    Resize,
    TimeMajor,
    Window,
)
from tests.helpers import assert_same, take, write
from tests.videos import moving, write_cameras

pytestmark = pytest.mark.filterwarnings("ignore:Leaving out.*shorter than")

BOTH = ["top", "wrist"]
SMALL = Resize(BOTH, (12, 16))
AUGMENT = [RandomCrop(BOTH, 10), ColorJitter("top", 0.2, 0.2), Normalize(BOTH)]


@pytest.fixture(scope="module")
def cameras(tmp_path_factory):
    return functools.cache(lambda codec, **more: write_cameras(tmp_path_factory.mktemp(codec), codec, **more))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "frames"


def run(loader, count=5):
    with iter(loader) as batches:
        return take(batches, count), batches.get_state(), batches.stats()


def check(make, folder, decodes_again=False):
    """`make` takes a list with a `CacheFrames`, or an empty one."""
    expected, state, plain = run(make([]))
    assert plain.frames_decoded > 0 == plain.frames_cached
    for is_warm in (False, True):
        found, own_state, stats = run(make([CacheFrames(folder)]))
        assert_same(found, expected)
        assert own_state == state
        assert stats.frames_decoded + stats.frames_cached == plain.frames_decoded
        if is_warm:
            assert stats.frames_cached > 0 and (stats.frames_decoded > 0) == decodes_again
    full = CacheFrames(folder.with_name("full"), 9000)
    for _ in range(2):
        assert_same(run(make([full]))[0], expected)


def held(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.shard"))


SAMPLING = {
    "episodes": {"window": 3},
    "windows": {"window": Window(3, stride=2), "sampling": "window"},
    "drawn strides": {"window": Window(3, stride=(1, 3)), "num_threads": 0},
    "tiles and filler": {"window": Window(4, pad="zero"), "sampling": "tile", "num_epochs": 1},
    "edge padding": {"window": Window(10, pad="edge"), "provenance": True},
    "offsets": {"window": Window(2, offsets={"top": [-9, -1, 0, 5], "action": range(6)}, pad="zero")},
    "single steps": {"window": Window(2, offsets={"top": -3, "wrist": 0}, pad="zero")},
    "padding by field": {"window": Window(10, pad={"top": "zero", "*": "edge"})},
    "goals": {"window": 2, "goals": {"goal": Goal(BOTH, future=1, anywhere=1)}},
    "streams": {"window": 6, "sampling": "stream"},
    "streams that end": {"window": 5, "sampling": "stream", "num_epochs": 1},
}


@pytest.mark.parametrize("how", SAMPLING)
@pytest.mark.parametrize("codec", ["h264", "jpeg", "png"])
@pytest.mark.parametrize("before, after", [([], []), ([SMALL], AUGMENT)], ids=["alone", "augmented"])
@pytest.mark.stress
def test_every_kind_of_sampling_gives_the_same_batches(cameras, folder, codec, how, before, after):
    settings = {"global_batch_size": 4, **SAMPLING[how]}
    check(lambda cache: Loader(cameras(codec), **settings, transforms=[*before, *cache, *after]), folder)


@pytest.mark.parametrize("codec", ["av1", "video", "zstd"])
def test_other_codecs(cameras, folder, codec):
    source = cameras(codec, size=(64, 64))
    check(lambda cache: Loader(source, 3, 4, transforms=[SMALL, *cache]), folder)


def copied(sample):
    return dict(sample)


@pytest.mark.parametrize(
    ("before", "after", "frame_bytes"),
    [
        ([Resize(BOTH, 16, fit="pad"), CenterCrop(BOTH, 8), ChannelsFirst(BOTH)], [Normalize(BOTH)], 192),
        ([Resize(BOTH, 8, reduce_jpeg=True)], [RandomFlip(BOTH), copied, TimeMajor()], 192),
        ([Rename({"top": "x"}), Cast("action", "float16"), Resize(["x", "wrist"], 8, "bicubic")], [], 192),
        ([Resize(BOTH, 8), Normalize(BOTH), Resize(BOTH, 4)], [RandomFlip(BOTH)], 192),
        ([Resize(BOTH, 8), Dequantize(BOTH, noise=False), PickOne(BOTH, first=True)], [], 192),
        ([ChannelsFirst(BOTH), ChannelsLast(BOTH), TimeMajor()], [], 24 * 32 * 3),
    ],
)
def test_it_keeps_frames_at_their_last_size_and_as_bytes(cameras, folder, before, after, frame_bytes):
    source = cameras("jpeg", shard_size=1 << 20)
    check(lambda cache: Loader(source, Window(3, pad="zero"), 4, transforms=[*before, *cache, *after]), folder)
    assert held(folder) == 2 * source.lengths.sum() * (frame_bytes + 9)


def test_a_goal_may_have_a_size_of_its_own(cameras, folder):
    before, goals = [Resize("goal/top", 6), SMALL], {"goal": Goal("top")}
    check(lambda cache: Loader(cameras("h264"), 2, 4, goals=goals, transforms=[*before, *cache, *AUGMENT]), folder)


def test_depth_labels_and_an_image_per_episode(tmp_path, folder):
    frames = moving(9, (24, 32))
    steps = {"depth": frames[..., :1].astype(np.uint16) * 200, "parts": frames // 64}
    fields = {"parts": Field("uint8", (24, 32, 3), codec="png", kind="labels")}
    episodes = [(steps, {"cover": frame}) for frame in frames[:3]]
    source = write(tmp_path / "data", episodes, fields=fields, codecs={"depth": "png", "cover": "jpeg"})
    resize = Resize(["depth", "parts", "cover"], 7)
    for sampling in ("window", "stream"):
        check(lambda cache, how=sampling: Loader(source, 2, 4, sampling=how, transforms=[resize, *cache]), folder)


@pytest.mark.parametrize("codec", ["png", "h264"])
def test_frames_of_varying_size_must_be_brought_to_one(tmp_path, folder, codec):
    episodes = [{"top": moving(5, size)} for size in [(24, 32), (16, 20), (30, 18)]]
    source = write(tmp_path / "data", episodes, fields={"top": Field("uint8", (None, None, 3), codec=codec)})
    make = functools.partial(Loader, source, Window(7, pad="zero"), 4, fields="top")
    for first in (Resize("top", 9, fit="pad"), CenterCrop("top", 9)):
        check(lambda cache, first=first: make(transforms=[ChannelsLast("top"), first, *cache]), folder)
    with pytest.raises(pipeline.UsageError, match="needs frames of one size.*'top' vary"):
        make(transforms=[CacheFrames(folder), Resize("top", 9)])


def test_views_concat_and_join(cameras, tmp_path, folder):
    video, files, raw = cameras("h264"), cameras("jpeg", seed=1), cameras("raw", seed=2)
    with pipeline.EpisodeWriter(tmp_path / "more", codecs={"side": "png"}) as writer:
        for length, own_id in zip(video.lengths, video.ids, strict=True):
            writer.write({"side": moving(length, (8, 8))}, id=own_id)
    joined = video.join(pipeline.EpisodeSource(tmp_path / "more"))
    several = pipeline.concat([video, files.select([4, 2]), raw, cameras("h264", seed=3)])
    for source in (video.select([4, 1, 3]), several, joined.select([3, 4])):
        check(lambda cache, source=source: Loader(source, 3, 4, transforms=[SMALL, *cache, *AUGMENT]), folder)


def test_all_views_and_samplings_share_the_frames(cameras, folder):
    source, transforms = cameras("h264"), [SMALL, CacheFrames(folder)]
    list(Loader(source, 1, 4, sampling="window", num_epochs=1, transforms=transforms))
    reopened, goals = pipeline.EpisodeSource(source.path), {"goal": Goal("top")}
    for loader in (
        Loader(reopened.select([4, 2]), 5, 2, seed=9, goals=goals, transforms=transforms),
        Loader(pipeline.concat([reopened.select([3]), source.select([2])]), 4, 2, transforms=transforms),
        Loader(reopened, 8, 2, sampling="stream", fields="top", transforms=[Resize("top", (12, 16)), transforms[1]]),
        Loader(Mixture({"a": reopened, "b": source}), 3, 2, transforms=transforms),
    ):
        stats = run(loader)[2]
        assert stats.frames_decoded == 0 < stats.frames_cached


def test_mixtures_of_codecs_with_absent_cameras_and_goals(cameras, folder):
    sources = {"a": cameras("h264"), "b": cameras("h264", seed=3), "c": cameras("jpeg", seed=1), "d": cameras("raw")}
    mixture, goals = Mixture(sources, absent={"c": ["wrist"]}), {"goal": Goal("top")}
    check(lambda cache: Loader(mixture, 3, 8, goals=goals, transforms=[SMALL, *cache, *AUGMENT]), folder)


def test_the_loaders_cache_keeps_the_work_of_the_sources_own_transforms_too(cameras, folder):
    sources = {"a": cameras("h264", shard_size=1 << 20), "b": cameras("jpeg", size=(40, 40), shard_size=1 << 20)}
    own = {"a": [Resize(BOTH, 20), Rename({"top": "x"})], "b": [Rename({"top": "x"}), CenterCrop(["x", "wrist"], 20)]}
    mixture, small = Mixture(sources, transforms=own), Resize(["x", "wrist"], 8)
    check(lambda cache: Loader(mixture, 3, 8, transforms=[small, *cache, RandomFlip("x")]), folder)
    assert held(folder) == 4 * sources["a"].lengths.sum() * (192 + 9)


def test_the_strictest_kind_of_a_mixture_decides_how_all_its_sources_are_resized(cameras, folder):
    pictures = cameras("png", seed=1)
    fields = {"top": Field("uint8", (24, 32, 3), codec="png", kind="labels")}
    stated = write(folder.with_name("labels"), [{"top": moving(6, (24, 32))}], fields=fields)
    mixture = Mixture({"a": pictures, "b": stated})
    check(lambda cache: Loader(mixture, 3, 8, fields="top", transforms=[Resize("top", 9), *cache]), folder)


@pytest.mark.parametrize("in_loader_too", [False, True])
def test_in_a_sources_own_transforms(cameras, folder, in_loader_too):
    sources = {"a": cameras("h264"), "b": cameras("jpeg", size=(40, 40)), "c": cameras("raw"), "d": cameras("png")}

    def make(cache):
        own = {
            "a": [SMALL, *cache, RandomFlip("top"), copied],
            "b": [Resize(BOTH, (12, 16), reduce_jpeg=True), *cache],
            "c": [SMALL, copied],
            "d": [SMALL],
        }
        transforms = [CenterCrop(BOTH, 11), *cache * in_loader_too, *AUGMENT]
        return Loader(Mixture(sources, transforms=own), 3, 8, transforms=transforms)

    check(make, folder, decodes_again=not in_loader_too)


def test_a_state_goes_from_a_loader_with_it_to_one_without_and_back(cameras, folder):
    plain = Loader(cameras("h264"), 3, 4, transforms=[SMALL])
    for first, second in [(plain, plain.map(CacheFrames(folder))), (plain.map(CacheFrames(folder)), plain)]:
        with iter(second) as batches:
            batches.set_state(run(first, 3)[1])
            assert_same(next(batches), plain.batch_at(3))


def test_it_works_in_copies_in_grain_chains_and_under_statistics(cameras, folder):
    source = cameras("h264")
    plain = Loader(source, 3, 4, transforms=[SMALL, *AUGMENT])
    cached = Loader(source, 3, 4, transforms=[SMALL, CacheFrames(folder), *AUGMENT])
    assert_same(cached.dataset[2], plain.batch_at(2))
    assert_same(pickle.loads(pickle.dumps(cached)).batch_at(2), plain.batch_at(2))
    for key in ("action", "top"):
        found, expected = (loader.stats(key, samples=8)[key] for loader in (cached, plain))
        assert_same([found.mean, found.std], [expected.mean, expected.std])
    mixture = Mixture({"a": source}, transforms={"a": [SMALL, CacheFrames(other := folder.with_name("other"))]})
    rows = grain.MapDataset.range(3).map(pipeline.ShardRows(4))
    batches = rows.map(pipeline.SliceWindows(mixture, 3)).map(pipeline.ReadWindows(mixture, 3))
    assert_same(dict(batches[1]), Loader(Mixture({"a": source}), 3, 4, transforms=[SMALL]).batch_at(1))
    assert held(other)


def test_without_compressed_frames_it_does_nothing(cameras, folder):
    for source, fields in [(cameras("raw"), None), (cameras("h264"), "action")]:
        found, _, stats = run(Loader(source, 3, 4, fields=fields, transforms=[copied, CacheFrames(folder)]))
        assert_same(found, run(Loader(source, 3, 4, fields=fields))[0])
        assert stats.frames_decoded == stats.frames_cached == 0 and not folder.exists()


class Negate(pipeline.BatchTransform):
    def apply(self, batch):
        batch["action"] = -batch["action"]


@pytest.mark.parametrize(
    ("before", "words"),
    [
        ([RandomCrop("wrist", 8)], "'wrist', which first goes through the random RandomCrop"),
        ([SMALL, Normalize(BOTH), RandomFlip("top", 0)], "'top'.*the random RandomFlip"),
        ([Rename({"top": "x"}), Dequantize("x")], "'x'.*the random Dequantize"),
        ([PickOne(BOTH)], "the random PickOne"),
        ([copied, SMALL], "your own copied"),
        ([Negate("action")], "your own Negate"),
    ],
)
def test_a_random_or_users_transform_before_it_is_refused(cameras, folder, before, words):
    source, cache = cameras("jpeg"), CacheFrames(folder)
    for build in (
        lambda: Loader(source, 2, 2, transforms=[*before, cache]),
        lambda: Loader(source, 2, 2, transforms=before).map(cache),
        lambda: Loader(Mixture({"a": source}, transforms={"a": [*before, cache]}), 2, 2),
        lambda: Loader(Mixture({"a": source}, transforms={"a": before}), 2, 2, transforms=[cache]),
    ):
        with pytest.raises(pipeline.UsageError, match=f"{words}.*Put CacheFrames before"):
            build()


def test_a_random_transform_of_other_fields_may_come_before_it(tmp_path, folder):
    source = write(tmp_path / "data", [dict.fromkeys(BOTH, moving(9))], codecs={"top": "png", "wrist": "raw"})
    check(lambda cache: Loader(source, 2, 4, transforms=[RandomFlip("wrist"), SMALL, *cache, *AUGMENT]), folder)


def test_other_misuse_is_refused(cameras, folder):
    source, cache = cameras("jpeg"), CacheFrames(folder)
    for words, misuse in {
        "listed twice": lambda: Loader(source, 2, 2, transforms=[cache, SMALL, cache]),
        "before CacheFrames": lambda: Loader(source, 2, 2, transforms=[cache, Resize("top", 8, reduce_jpeg=True)]),
        "decoded already": lambda: Loader(source, 2, 2).dataset.map(cache)[0],
        "Put TimeMajor after": lambda: Loader(source, 2, 2, transforms=[TimeMajor(), SMALL, cache]),
        "larger than the 24x32": lambda: Loader(source, 2, 2, transforms=[CenterCrop("top", 30), cache]),
        "path must be a directory on this machine": lambda: CacheFrames("memory://frames"),
        "path must be a directory": lambda: CacheFrames(__file__),
        "size must be.*200GiB": lambda: CacheFrames(folder, "large"),
        "size.*at least 1": lambda: CacheFrames(folder, 0),
    }.items():
        with pytest.raises(pipeline.UsageError, match=words):
            misuse()
