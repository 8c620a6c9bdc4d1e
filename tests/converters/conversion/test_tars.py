"""Tar shards give what the same files in a folder give."""

import bz2
import gzip
import io
import json
import lzma
import re
import subprocess
import tarfile
import tracemalloc

import numpy as np
import pytest
import s3fs

import converters
from pipeline import DataError, EpisodeSource, UsageError
from pipeline.files.remote import Remote
from tests.converters.conversion.test_sidecars import each, log
from tests.converters.inputs import hdf5, image, movie, npz
from tests.files import servers
from tests.helpers import assert_same, coded, files_of, framed, put, video_example
from tests.robots import write_lerobot


def samples(*numbers):
    files = {}
    for n in numbers:
        files[f"{n:03}.mp4"] = movie(n + 2)[0]
        files[f"{n:03}.txt"] = f"clip {n}".encode()
        files[f"{n:03}.json"] = json.dumps({"n": n}).encode()
        files[f"{n:03}.csv"] = log(range(n + 2)).encode()
    return files


def packed(*members, format=tarfile.PAX_FORMAT):
    """Of dicts of files, and of headers."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for member in members:
            for name, data in member.items() if isinstance(member, dict) else ():
                archive.addfile(header(name, size=len(data)), io.BytesIO(data))
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
    return file.getvalue()


def header(name, **attributes):
    info = tarfile.TarInfo(name)
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def convert(inputs, out, **options):
    converters.convert(inputs, out, **options)
    return EpisodeSource(out, storage_options=options.get("storage_options"))


def assert_equal(source, expected):
    assert source.ids.tolist() == expected.ids.tolist() and source.fields == expected.fields
    for number in range(len(expected)):
        assert_same(source[number], expected[number])


@pytest.fixture
def shards(tmp_path):
    """Two tars in `in`, and the dataset that their files give in a folder."""
    put(tmp_path / "in" / "shard-0.tar", packed(samples(0, 1)))
    put(tmp_path / "in" / "shard-1.tar", packed(samples(2, 3), format=tarfile.GNU_FORMAT))
    for name, data in samples(0, 1, 2, 3).items():
        put(tmp_path / "loose" / name, data)
    return convert(tmp_path / "loose", tmp_path / "expected", sidecars=True)


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("given", ["in", "in/*.tar"])
def test_tars_give_what_their_files_give(tmp_path, shards, given, link):
    put(tmp_path / "in" / "shard-0.parquet", b"PAR1" + bytes(99))  # img2dataset's index
    source = convert(tmp_path / given, tmp_path / "out", link=link)
    assert_equal(source, shards)
    assert source.fields["video"].codec == "video" and source.origins[3].endswith("shard-1.tar/003.mp4")
    assert [file.name for file in source.table.linked_files()] == ["shard-0.tar", "shard-1.tar"] * link
    verdict = converters.verify(tmp_path / "out", tmp_path / given, drop="*.parquet")
    assert verdict.ok, verdict.problems


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_linked_tar_may_move_and_be_cached_but_not_change(tmp_path, codec):
    data, frames = movie(9, codec)
    tar = put(tmp_path / "in" / "a.tar", packed(samples(0), {"clips/b.mp4": data}))
    converters.convert(tar, tmp_path / "out", link=True, drop="*.csv")
    (tmp_path / "in").rename(tmp_path / "moved")
    source = EpisodeSource(tmp_path / "out", linked_root=tmp_path / "moved", cache=tmp_path / "cache")
    np.testing.assert_array_equal(source[1]["video"], frames)
    put(tmp_path / "moved" / "a.tar", packed({"clips/b.mp4": data}, samples(0)))
    with pytest.raises(DataError, match="a.tar.*has changed"):
        EpisodeSource(tmp_path / "out", linked_root=tmp_path / "moved")[1]


def test_workers_and_job_arrays_write_the_same(tmp_path, shards):
    converters.convert(tmp_path / "in", tmp_path / "one", shard_size=1, workers=1)
    converters.convert(tmp_path / "in", tmp_path / "two", shard_size=1, workers=2)
    converters.convert(tmp_path / "in", tmp_path / "resumed", shard_size=1, task=(1, 2))
    converters.convert(tmp_path / "in", tmp_path / "resumed", shard_size=1)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "two") == files_of(tmp_path / "resumed")


def test_shards_are_appended_once(tmp_path, shards):
    convert(tmp_path / "in" / "shard-0.tar", tmp_path / "out")
    assert_equal(convert(tmp_path / "in" / "shard-1.tar", tmp_path / "out", append=True), shards)
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok
    with pytest.raises(UsageError, match="already holds"):
        convert(tmp_path / "in" / "shard-1.tar", tmp_path / "out", append=True)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("link", [False, True])
def test_tars_in_a_bucket_are_read_in_few_requests(tmp_path, shards, monkeypatch, link):
    reads, real = [], Remote.read
    monkeypatch.setattr(Remote, "read", lambda *given: reads.append(given) or real(*given))
    with servers.s3() as server:
        files = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
        files.mkdir(bucket := f"tars-{link}".lower())
        files.pipe({f"{bucket}/{name}": data for name, data in files_of(tmp_path / "in").items()})
        assert_equal(convert(f"s3://{bucket}", tmp_path / "out", storage_options=server.options, link=link), shards)
    assert len(reads) < 60


def test_a_tar_is_never_held_in_memory(tmp_path):
    tar = put(tmp_path / "a.tar", packed(samples(0), {"padding.bin": bytes(96 << 20)}, samples(1)))
    tracemalloc.start()
    (report,) = converters.convert(tar, tmp_path / "out", workers=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert report.episodes == 2 and peak < 48 << 20 and "padding.bin" in "".join(report.notes)


OTHER_KINDS = {
    "lerobot": write_lerobot,
    "arrays": lambda folder: [npz(folder / f"{n}.npz", action=np.full((3, 2), n)) for n in range(2)],
    "hdf5": lambda folder: hdf5(folder / "a.h5", {"demo_0/action": np.ones((3, 2)), "demo_1/action": np.ones((4, 2))}),
    "records": lambda folder: put(folder / "a.tfrecord", framed(video_example(coded(0, 3)["video"]))),
    "frames": lambda folder: [put(folder / "ep" / f"{n}.png", image(np.full((4, 4, 3), n, "u1"))) for n in range(3)],
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_input_are_read_inside_tars(tmp_path, kind):
    OTHER_KINDS[kind](tmp_path / "loose")
    tar = put(tmp_path / "a.tar", packed(files_of(tmp_path / "loose")))
    assert convert(tar, tmp_path / "out").ids.tolist() == convert(tmp_path / "loose", tmp_path / "b").ids.tolist()
    assert converters.verify(tmp_path / "out", tar).ok


def test_names_lead_nowhere(tmp_path):
    one, two, three = (movie(length)[0] for length in (2, 3, 4))
    names = {"../../up.mp4": one, f"{tmp_path}/abs.mp4": two, "./" + "long" * 40 + "é.mp4": three}
    junk = {"._up.mp4": b"\0\5\x16\7" + bytes(99), "__MACOSX/a.mp4": b"x"}
    others = (
        header("dev", type=tarfile.CHRTYPE),
        header("pipe", type=tarfile.FIFOTYPE),
        header(".", type=tarfile.DIRTYPE),
    )
    tar = put(tmp_path / "a" / "b" / "c.tar", packed(names, junk, *others))
    assert sorted(convert(tar, tmp_path / "out", merge_splits=True).lengths.tolist()) == [2, 3, 4]
    assert [name for name in files_of(tmp_path) if not name.startswith("out/")] == ["a/b/c.tar"]


def test_links_within_the_tar_are_followed(tmp_path):
    hard = header("d/001.txt", type=tarfile.LNKTYPE, linkname="./000.txt")
    soft = header("d/002.txt", type=tarfile.SYMTYPE, linkname="../000.txt")
    files = {"000.mp4": movie(2)[0], "000.txt": b"a", "d/001.mp4": movie(3)[0], "d/002.mp4": movie(4)[0]}
    source = convert(put(tmp_path / "a.tar", packed(files, hard, soft)), tmp_path / "out")
    assert each(source, "caption") == ["a"] * 3


WHOLE = packed(samples(0, 1, 2))


def at(name):
    with tarfile.open(fileobj=io.BytesIO(WHOLE)) as archive:
        return archive.getmember(name).offset


DAMAGED = {
    "002.mp4: the tar is truncated inside": (WHOLE[: at("002.mp4") + 700], [0, 1]),
    "002.json: the tar is truncated inside": (WHOLE[: at("002.json") + 515], [0, 1]),
    f"truncated or damaged at byte {at('002.txt'):,}": (WHOLE[: at("002.txt") + 100], [0, 1]),
    f"truncated or damaged at byte {at('002.mp4'):,}": (WHOLE[: at("002.mp4")], [0, 1]),
    f"the header at byte {at('001.txt'):,} is damaged": (WHOLE.replace(b"001.txt", b"001.txT"), [0, 2]),
    "001.mp4: it is damaged": (packed(samples(0, 1, 2) | {"001.mp4": movie(3)[0][:300]}), [0, 2]),
    "001.json: it is not valid JSON": (packed(samples(0, 1, 2) | {"001.json": b"{"}), [0, 2]),
    "001.txt: the tar has several members": (packed(samples(0, 1), {"001.txt": b"clip 1"}), [0, 1]),
    "x.mp4: it is a link to no file in this tar": (
        packed(samples(0), header("x.mp4", type=tarfile.SYMTYPE, linkname="../loose.mp4")),
        [0],
    ),
    "x.mp4: it is stored as a sparse file": (
        packed(header("x.mp4", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": "99"}), samples(0)),
        [0],
    ),
    "a.tar: it is truncated or damaged at byte 0": (b"", []),
}


@pytest.mark.parametrize("text", DAMAGED)
def test_damage_costs_only_its_episodes(tmp_path, text):
    data, left = DAMAGED[text]
    put(tmp_path / "loose.mp4", movie(9)[0])
    put(tmp_path / "in" / "a.tar", data)
    put(tmp_path / "in" / "b.tar", packed(samples(5)))
    with pytest.raises(DataError, match=f"{text}.*--on-error skip"):
        converters.convert(tmp_path / "in", tmp_path / "refused")
    (report,) = converters.convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert each(EpisodeSource(tmp_path / "out"), "caption") == [f"clip {n}" for n in [*left, 5]]
    assert report.skipped == 1


def test_tars_that_were_joined_are_read_to_the_end(tmp_path):
    tar = put(tmp_path / "a.tar", packed(samples(0)) + packed(samples(1)))
    assert each(convert(tar, tmp_path / "out"), "n") == [0, 1]


def test_shards_that_number_their_members_alike_are_no_cameras(tmp_path):
    for shard in range(2):
        put(tmp_path / "in" / f"train-{shard}.tar", packed(samples(0, 1)))
    assert len(convert(tmp_path / "in", tmp_path / "out")) == 4


def test_a_missing_shard_is_noticed(tmp_path):
    put(tmp_path / "in" / "s-0-of-3.tar", packed(samples(0)))
    put(tmp_path / "in" / "s-2-of-3.tar", packed(samples(1)))
    with pytest.raises(DataError, match="s-1-of-3.tar"):
        converters.convert(tmp_path / "in", tmp_path / "out")


def test_a_tar_beside_its_unpacked_files_is_not_converted_twice(tmp_path, shards):
    put(tmp_path / "loose" / "all.tar", packed(samples(0, 1, 2, 3)))
    (report,) = converters.convert(tmp_path / "loose", tmp_path / "out", sidecars=True)
    assert report.episodes == 4 and "all.tar" in "".join(report.notes)


def test_members_of_another_kind_can_be_dropped(tmp_path):
    thumbnails = {f"{n:03}.jpg": image(np.zeros((8, 8, 3), "u1"), "JPEG") for n in range(3)}
    tar = put(tmp_path / "a.tar", packed(samples(0, 1, 2), thumbnails))
    with pytest.raises(UsageError, match=re.escape("--drop '*.jpg', which gives 3 episodes of 2 to 4 steps")):
        converters.convert(tar, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "module"), [("a b.tar.gz", gzip), ("a.tar", gzip), ("a.txz", lzma), ("a.tar.bz2", bz2)]
)
def test_a_compressed_tar_is_refused_with_the_command_that_helps(tmp_path, name, module):
    put(tmp_path / "in" / name, module.compress(WHOLE))
    with pytest.raises(UsageError, match="compressed tar") as refusal:
        converters.convert(tmp_path / "in", tmp_path / "out")
    if subprocess.run(re.search("`(.*)`", str(refusal.value))[1], shell=True, check=False).returncode == 127:
        pytest.skip("its tool is not installed")
    assert len(convert(tmp_path / "in", tmp_path / "out")) == 3
