"""--link: the dataset is that of a copy, though its video stays in the inputs."""

import json
import os
import pickle
import shutil
import struct

import av
import numpy as np
import pytest
import s3fs

import converters
import pipeline
from pipeline import DataError, EpisodeSource, UsageError, kernel
from pipeline.files import disks
from pipeline.files.paths import locate
from pipeline.files.storage import packed
from pipeline.store.codecs.video import bitstream, decoding
from pipeline.store.codecs.video.stream import Stream
from pipeline.store.toolkit import StoredEpisodes
from tests.converters.readers.test_videos import CLOSED, FRAMES, KINDS, bt709_full_range, with_other_parameters
from tests.files import servers
from tests.helpers import assert_same, episodes, files_of, take
from tests.robots import CAMERA, write_lerobot
from tests.videos import copy_packets, moving, played, write_video


def x264(parameters, pixels="yuv420p", frames=FRAMES):
    return lambda d: write_video(d / "v.mp4", frames, options={"x264-params": parameters}, pixels=pixels)


def with_times_in_the_wrong_order(folder):
    def swapped(packets):
        packets[2].pts, packets[3].pts = packets[3].pts, packets[2].pts
        for packet in packets:
            packet.dts -= 4 * packet.duration
        return packets

    return copy_packets(write_video(folder / "w.mp4", FRAMES, options=CLOSED), folder / "v.mp4", swapped)


def with_sound(folder):
    def add_sound(container, stream):
        sound = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        container.mux([*sound.encode(frame), *sound.encode()])

    return write_video(folder / "v.mp4", FRAMES, options=CLOSED, prepare=add_sound)


def turned(container, stream):
    stream.set_display_rotation(90)


TRUSTED = {name: KINDS[name] for name in ("b-frames", "edit list", "av1")} | {
    "long groups": x264("keyint=100:scenecut=0:b-pyramid=normal:bframes=5:slices=2", frames=moving(230)),
    "short groups": x264("keyint=2", frames=moving(150)),
    "no b-frames": x264("bframes=0:keyint=7:cqm=jvt"),
    "vp9": lambda d: write_video(d / "v.mp4", FRAMES, "libvpx-vp9", {"g": "20"}, prepare=bt709_full_range),
    "sound": with_sound,
    "fragments": lambda d: joined(d / "w.mp4", [KINDS["b-frames"](d)] * 2, movflags="frag_keyframe+empty_moov"),
    "turned": lambda d: write_video(d / "v.mov", FRAMES, options=CLOSED, prepare=turned),
}
DECODED = {name: KINDS[name] for name in ("open groups", "cut open group", "hevc")} | {
    "interlaced": x264("interlaced=1:keyint=12"),
    "4:4:4": x264("keyint=12", "yuv444p"),
    "wrong times": with_times_in_the_wrong_order,
    "other parameters": lambda d: remuxed(with_other_parameters(d), d / "v.mp4"),
}


def remuxed(bare, target):
    def timed(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    return copy_packets(bare, target, timed)


def joined(target, files, **options):
    """The packets of files of 60 frames, end to end."""
    with av.open(str(target), "w", options=options) as container:
        for number, file in enumerate(files):
            with av.open(str(file)) as given:
                if not number:
                    stream = container.add_stream_from_template(given.streams.video[0], opaque=True)
                for packet in filter(lambda packet: packet.size, given.demux()):
                    shift = number * len(FRAMES) * packet.duration
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    container.mux(packet)
    return target


def convert(given, out, link=True, **options):
    (report,) = converters.convert(given, out, link=link, **{"workers": 1, **options})
    return report, EpisodeSource(out, storage_options=options.get("storage_options"))


def write_clips(folder, lengths=(20, 31, 9), first=0):
    frames = moving(70)
    files = [
        write_video(folder / f"{n}.mp4", frames[n:][:size], options=CLOSED) for n, size in enumerate(lengths, first)
    ]
    return list(map(played, files))


def videos(source):
    return [episode["video"] for episode in source]


def batches(source, window=None, **settings):
    with iter(pipeline.Loader(source, window or pipeline.Window(4, pad="edge"), 6, seed=1, **settings)) as running:
        return take(running, 6)


def flip_a_bit(file, packet=0):
    with av.open(str(file)) as container:
        own = [packet for packet in container.demux(video=0) if packet.size][packet]
        position = own.pos + own.size // 2
    with open(file, "r+b") as stream:
        os.pwrite(stream.fileno(), bytes([os.pread(stream.fileno(), 1, position)[0] ^ 1]), position)


@pytest.fixture
def frames(tmp_path):
    """Of the videos in `in`, which `out` links to."""
    shown = write_clips(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out")
    return shown


@pytest.fixture
def bucket():
    with servers.s3() as server:
        server.name = f"links-{os.urandom(4).hex()}"
        server.files = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
        server.files.mkdir(server.name)
        yield server


def video_requests(server):
    return [request for request in server.requests if request.path.endswith(".mp4")]


@pytest.mark.parametrize("kind", [*TRUSTED, *DECODED])
def test_every_window_is_that_of_a_copy_and_only_doubtful_video_is_decoded(tmp_path, monkeypatch, kind):
    file = (TRUSTED | DECODED)[kind](tmp_path)
    _, copy = convert(file, tmp_path / "copy", link=False)
    converted, array_of = [], Stream.array_of
    monkeypatch.setattr(Stream, "array_of", lambda *given: converted.append(1) or array_of(*given))
    report, linked = convert(file, tmp_path / "linked")
    assert bool(converted) == (kind in DECODED)
    assert (linked.fields, linked.ids, linked.fingerprint) == (copy.fields, copy.ids, copy.fingerprint)
    assert_same(linked.fps, copy.fps)
    assert not any("Copied" in note for note in report.notes)
    whole = copy[0]["video"]
    assert_same(linked[0]["video"], whole)
    for step in np.random.default_rng(0).permutation(len(whole))[:40]:
        steps = np.arange(step, len(whole), 3)[:5]
        assert_same(linked.gather([0], {"video": [steps]})[0]["video"][0], whole[steps])
    file.unlink()
    with pytest.raises(DataError, match="linked video is missing"):
        linked.read(0)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("codec", ["libx264", "libsvtav1", "libx265"])
def test_a_lerobot_set_gives_the_batches_of_a_copy_and_is_left_alone(tmp_path, version, codec):
    options = {"g": "4", "x265-params": "log-level=none"} if codec == "libx265" else None
    shown = write_lerobot(tmp_path / "in", version, spare_frames=version == "v3.0", codec=codec, options=options)
    before = files_of(tmp_path / "in")
    (_, copy), (report, linked) = (convert(tmp_path / "in", tmp_path / str(link), link) for link in (False, True))
    assert_same([episode[CAMERA] for episode in linked], shown)
    assert_same(batches(linked), batches(copy))
    assert (linked.ids.tolist(), files_of(tmp_path / "in")) == (copy.ids.tolist(), before)
    assert f"stays in {'1 file' if version == 'v3.0' else '4 files'} in {tmp_path / 'in'}." in report.notes[-1]
    assert converters.verify(linked.path, tmp_path / "in", drop="spare_frames").ok


@pytest.mark.parametrize("name", ["lerobot_v21_video", "lerobot_v30_video", "lerobot_v30_depth"])
def test_what_lerobot_wrote_is_linked(tmp_path, samples, name):
    given = samples / "robot_formats" / name / "dataset"
    (_, copy), (report, linked) = (convert(given, tmp_path / str(link), link) for link in (False, True))
    assert_same(list(linked), list(copy))
    assert report.notes[-1].startswith("It is linked")


@pytest.mark.parametrize(
    "options",
    [
        {"gaps": "cut"},
        {"gaps": "join"},
        {"fps": 10},
        {"fps": 40, "gaps": "cut"},
        {"gaps": "join", "transform": lambda episode: [episode[3:20], episode[::-2]]},
        {
            "gaps": "join",
            "transform": lambda e: converters.Episode({**e.steps, "m": np.mean(e.steps["video"], (1, 2))}),
        },
    ],
)
def test_options_that_keep_packets_keep_links(tmp_path, options):
    file = KINDS["variable rate"](tmp_path)
    (_, copy), (report, linked) = (convert(file, tmp_path / str(link), link, **options) for link in (False, True))
    assert_same([list(linked), linked.ids, linked.fps], [list(copy), copy.ids, copy.fps])
    assert report.notes[-1].startswith("It is linked")


def test_other_video_is_copied_and_the_summary_says_so(tmp_path):
    shown = [*write_clips(tmp_path / "in", [20]), played(write_video(tmp_path / "in" / "1.mkv", FRAMES))]
    report, source = convert(tmp_path / "in", tmp_path / "out")
    assert report.notes[-1].startswith("Copied, not linked: video (60 steps).")
    resized, _ = convert(tmp_path / "in", tmp_path / "small", resize=(8, 8))
    assert resized.notes[-1].startswith("Copied, not linked: video.")
    assert not any("It is linked" in note for note in resized.notes)
    (tmp_path / "in" / "1.mkv").unlink()
    assert_same(videos(source), shown)
    assert_same(source.gather([1, 0], {"video": [[3], [4]]})[0]["video"][:, 0], np.array([shown[1][3], shown[0][4]]))


def test_little_is_written_and_the_estimate_knows_it(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 96, 128, 3), np.uint8)
    file = write_video(tmp_path / "v.mp4", noise, options={"g": "2", "preset": "ultrafast"})
    (planned,) = converters.convert(file, tmp_path / "out", link=True, dry_run=True)
    report, _ = convert(file, tmp_path / "out")
    padding = 128 << 10  # the least that any shard takes
    assert max(planned.size, report.size) - padding < 0.03 * file.stat().st_size


def test_workers_and_places_change_no_shard(tmp_path):
    write_clips(tmp_path / "a" / "in")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    found = []
    for folder, workers in (("a", 1), ("b", 2)):
        convert(tmp_path / folder / "in", tmp_path / folder / "out", workers=workers, shard_size=1)
        found.append({name for name in files_of(tmp_path / folder / "out") if name.startswith("shard")})
    assert (found[0], len(found[0])) == (found[1], 3)


def test_both_move_together_also_behind_symbolic_links(tmp_path):
    shown = write_clips(tmp_path / "disk" / "project" / "raw" / "in")
    (tmp_path / "project").symlink_to(tmp_path / "disk" / "project")
    convert(tmp_path / "project" / "raw" / "in", tmp_path / "project" / "data" / "out")
    moved = shutil.move(tmp_path / "disk" / "project", tmp_path / "moved")
    (tmp_path / "shortcut").symlink_to(moved / "data" / "out")
    assert_same([videos(EpisodeSource(path)) for path in (moved / "data" / "out", tmp_path / "shortcut")], [shown] * 2)


def test_linked_root_says_where_the_inputs_have_gone(tmp_path, frames):
    out, moved = tmp_path / "out", shutil.move(tmp_path / "in", tmp_path / "moved")
    with pytest.raises(DataError, match=r"in/1\.mp4, episode 1 \(from .*\): this linked video is missing.*linked_root"):
        EpisodeSource(out).read(1)
    assert_same(videos(pickle.loads(pickle.dumps(EpisodeSource(out, linked_root=moved)))), frames)
    for command in (
        ["verify"],
        ["preview", "--out", tmp_path / "a.gif"],
        ["stats", "--field", "video"],
        ["convert", "--out", tmp_path / "copy"],
    ):
        failed = episodes(command[0], out, *command[1:])
        assert (failed.status, "--linked-root" in failed.out + failed.err) == (1, True)
        assert episodes(command[0], out, "--linked-root", moved, *command[1:]).status == 0
    assert converters.verify(out, moved, linked_root=moved).ok
    assert f"3 files in {moved}" in episodes("info", out, "--linked-root", moved).out
    assert len(converters.verify(out).problems) == 1
    with pytest.raises(UsageError, match="pass --link"):
        converters.convert(moved, tmp_path / "other", linked_root=moved)


def test_linked_root_finds_the_inputs_of_several_appends(tmp_path):
    shown = write_clips(tmp_path / "raw" / "mon", [9]) + write_clips(tmp_path / "raw" / "tue", [12])
    for day in ("mon", "tue"):
        convert(tmp_path / "raw" / day, tmp_path / "out", append=True)

    def check(linked_root):
        assert_same(videos(EpisodeSource(tmp_path / "out", linked_root=linked_root)), shown)

    check(shutil.move(tmp_path / "raw", tmp_path / "both"))
    shutil.move(tmp_path / "both", tmp_path / "raw")
    check(shutil.move(tmp_path / "raw" / "tue", tmp_path / "second"))
    check([shutil.move(tmp_path / "raw" / "mon", tmp_path / "first"), tmp_path / "second"])


CHANGES = {
    "a bit": (flip_a_bit, "has changed"),
    "another video": (lambda file: write_video(file, FRAMES[::-1], options=CLOSED), "has changed"),
    "emptied": (lambda file: os.truncate(file, 0), "cut short"),
    "gone": (os.remove, "is missing"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_video_is_an_error_that_names_it_until_it_is_restored(tmp_path, frames, change):
    (spoil, problem), file = CHANGES[change], tmp_path / "in" / "1.mp4"
    source, before = EpisodeSource(tmp_path / "out"), file.read_bytes()
    expected = batches(source)
    spoil(file)
    for read in (
        lambda: source.read(1),
        lambda: batches(source),
        lambda: converters.convert(tmp_path / "out", tmp_path / "copy"),
        lambda: converters.convert(tmp_path / "out", tmp_path / "small", resize=(8, 8)),
    ):
        with pytest.raises(DataError, match=rf"in/1\.mp4.*{problem}"):
            read()
    assert_same(source[0]["video"], frames[0])
    problems = converters.verify(tmp_path / "out").problems
    assert problems
    assert all(line.startswith(str(file)) for line in problems)
    file.write_bytes(before)
    assert_same(batches(source), expected)


def without_a_last_slice(codec, spoilt):
    def shorten(packets):
        given, extradata = packets[spoilt], packets[0].stream.codec_context.extradata
        *kept, _ = bitstream.units(codec, extradata, bytes(given))
        packets[spoilt] = short = av.Packet(b"".join(struct.pack(">I", len(unit)) + unit for unit in kept))
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(short, name, getattr(given, name))
        return packets

    return shorten


def test_hevc_that_leaves_part_of_a_frame_undecoded_is_not_linked(tmp_path):
    options = {"x265-params": "keyint=10:bframes=0:open-gop=0:ctu=16:slices=3:log-level=none"}
    whole = write_video(tmp_path / "whole.mp4", moving(32, (96, 64)), "libx265", options)
    with pytest.raises(DataError, match=r"v\.mp4: frame 23 is damaged"):
        convert(copy_packets(whole, tmp_path / "v.mp4", without_a_last_slice("hevc", 23)), tmp_path / "out")


def test_damage_that_was_linked_unseen_is_an_error_in_every_frame_that_refers_to_it(tmp_path):
    options = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:slices=3"}
    whole = write_video(tmp_path / "whole.mp4", moving(36, (96, 64)), options=options)
    file = copy_packets(whole, tmp_path / "v.mp4", without_a_last_slice("h264", 13))  # that of step 16
    _, linked = convert(file, tmp_path / "out")
    _, copy = convert(tmp_path / "out", tmp_path / "copy", link=False)
    for step in range(13, 24):
        with pytest.raises(DataError, match=r"v\.mp4, episode 0 \(from .*\): field 'video'"):
            linked.read(0, step, step + 1)
        with pytest.raises(DataError, match=r"episode 0 \(from .*\): field 'video'"):
            copy.read(0, step, step + 1)
    assert_same(linked.read(0, 24)["video"], played(whole)[24:])
    assert not converters.verify(tmp_path / "out").ok
    (clip,) = StoredEpisodes(locate(copy.path)).read(0, ["video"], range(12, 24))["video"].clips
    decoded = decoding.decode(clip.stream, clip.packets, range(12))
    assert next(decoded)[0] == 0
    with pytest.raises(DataError):  # before any frame that a cache could keep
        next(decoded)


@pytest.mark.parametrize("codec", ["libsvtav1", "libvpx-vp9"])
def test_frames_that_change_their_size_are_not_cut_to_the_first(tmp_path, codec):
    halves = [write_video(tmp_path / f"{side}.mp4", moving(60, (side, 64)), codec) for side in (64, 96)]
    with pytest.raises(DataError, match="96"):
        convert(joined(tmp_path / "v.mp4", halves), tmp_path / "out")


def test_a_truncated_video_is_refused(tmp_path):
    joined(tmp_path / "v.mp4", [write_video(tmp_path / "w.mp4", FRAMES, options=CLOSED)], movflags="faststart")
    for lost in (3, 500):
        os.truncate(tmp_path / "v.mp4", (tmp_path / "v.mp4").stat().st_size - lost)
        with pytest.raises(DataError, match=r"v\.mp4.*truncated"):
            convert(tmp_path / "v.mp4", tmp_path / f"out{lost}")


@pytest.mark.parametrize("out", ["data", "data/in/out", "data/out"])
def test_no_change_of_the_dataset_deletes_a_linked_file(tmp_path, out):
    given, out = tmp_path / "data" / "in", tmp_path / out
    shown, before = write_clips(given), files_of(given)
    write_clips(tmp_path / "splits" / "train", [5])
    write_clips(tmp_path / "splits" / "val", [6])
    convert(given, out)
    convert(given, out, overwrite=True)
    _, rewritten = convert(out, out, overwrite=True, drop="file_name")
    assert (len(rewritten.table.linked_files()), list(rewritten.fields)) == (3, ["video"])
    assert_same(videos(rewritten), shown)
    assert not convert(out, out, link=False, overwrite=True)[1].table.linked_files()
    convert(given, out, overwrite=True)
    converters.convert(tmp_path / "splits", out, overwrite=True)
    with pipeline.EpisodeWriter(out, overwrite=True) as writer:
        writer.write({"reward": [1.0]})
    assert {name: data for name, data in files_of(given).items() if not name.startswith("out/")} == before


def test_files_that_a_sweep_could_take_and_folders_of_inputs_are_refused(tmp_path):
    for folder in ("out/.unfinished/old", "data/train", "data/val"):
        write_clips(tmp_path / folder, [5])
    (tmp_path / "alias").symlink_to(tmp_path / "out/.unfinished/old")
    before = files_of(tmp_path / "data")
    with pytest.raises(UsageError, match="could be swept"):
        convert(tmp_path / "alias", tmp_path / "out", overwrite=True)
    assert (tmp_path / "alias" / "0.mp4").exists()
    with pytest.raises(UsageError, match="train is an input"):
        converters.convert([tmp_path / "data/train", tmp_path / "data/val"], tmp_path / "data", link=True)
    assert files_of(tmp_path / "data") == before


def test_info_and_verify_say_that_the_inputs_are_needed(tmp_path, frames):
    (tmp_path / "in" / "README.md").write_text("A side file")
    about = json.loads(episodes("info", tmp_path / "out", "--json").out)["linked"]
    assert (about["roots"], about["steps"]) == ({str(tmp_path / "in"): 3}, {"video": 60})
    for command in (["info"], ["verify"], ["verify", "--against", tmp_path / "in"]):
        result = episodes(command[0], tmp_path / "out", *command[1:])
        assert ("Keep those files" in result.out, "delet" in result.out) == (True, False)
        assert result.status == ("--against" in command)  # or `verify --against in && rm -r in` would lose the video
    assert "3 episodes are intact and equal to the inputs" in result.out
    with open(tmp_path / "in" / "2.mp4", "ab") as file:
        file.write(b"more")
    assert "2.mp4: this linked video has changed" in converters.verify(tmp_path / "out").problems[0]


@pytest.mark.parametrize("links", [(True, False, True), (False, True, False)])
def test_linked_and_copied_episodes_are_appended_to_each_other(tmp_path, links):
    shown, opened = [], []
    for number, link in enumerate(links):
        shown += write_clips(tmp_path / f"in{number}", [9, 14], 2 * number)
        opened.append(pickle.dumps(convert(tmp_path / f"in{number}", tmp_path / "out", link, append=True)[1]))
        if not link:
            shutil.rmtree(tmp_path / f"in{number}")
    for number, source in enumerate(map(pickle.loads, opened)):
        assert_same(videos(source), shown[: 2 * number + 2])
    assert converters.verify(tmp_path / "out").ok
    assert_same(batches(source), batches(convert(tmp_path / "out", tmp_path / "copy", link=False)[1]))


def test_converting_it_gives_a_copy_that_stands_alone(tmp_path, frames):
    linked = EpisodeSource(tmp_path / "out", linked_root=shutil.move(tmp_path / "in", tmp_path / "moved"))
    _, view = convert(linked.select([2, 0]), tmp_path / "view", link=False)
    _, copy = convert(tmp_path / "out", tmp_path / "copy", link=False, linked_root=tmp_path / "moved")
    _, relinked = convert(tmp_path / "out", tmp_path / "out", overwrite=True, linked_root=tmp_path / "moved")
    assert_same(videos(relinked), frames)
    shutil.rmtree(tmp_path / "moved")
    assert_same([videos(copy), videos(view), copy.ids], [frames, [frames[2], frames[0]], linked.ids])
    assert (copy.fields["video"].codec, converters.verify(copy.path).linked) == ("video", [])


@pytest.mark.parametrize("executor", dict.fromkeys([kernel.variants()[0], kernel.REFERENCE]))
@pytest.mark.parametrize("is_a_disk", [True, False])
@pytest.mark.stress
def test_views_and_mixtures_give_the_batches_of_copies(tmp_path, monkeypatch, frames, executor, is_a_disk):
    monkeypatch.setattr(disks, "is_a_disk", lambda directory: is_a_disk)
    monkeypatch.setenv(kernel.SWITCH, executor)
    write_clips(tmp_path / "more", [17, 40], 3)
    copies = [convert(tmp_path / name, tmp_path / f"{name}-copy", link=False)[1] for name in ("in", "more")]
    linked = [EpisodeSource(tmp_path / "out"), convert(tmp_path / "more", tmp_path / "more-linked")[1]]

    def of(first, second):
        both = pipeline.concat([second.select([1]), copies[0], first, second])
        resized = {"transforms": [pipeline.Resize("video", 16)], "window": pipeline.Window(3, stride=5, pad="zero")}
        mixture = pickle.loads(pickle.dumps(pipeline.Mixture({"a": first, "b": both})))
        return [batches(both), batches(both, **resized), batches(mixture), batches(copies[1].join(second))]

    assert_same(of(*linked), of(*copies))


@pytest.mark.parametrize("where", ["both", "inputs", "dataset"])
@pytest.mark.stress
def test_the_inputs_and_the_dataset_may_each_lie_in_a_bucket(tmp_path, bucket, where):
    write_lerobot(tmp_path / "in")
    bucket.files.put(str(tmp_path / "in"), f"{bucket.name}/in", recursive=True)
    given = tmp_path / "in" if where == "dataset" else f"s3://{bucket.name}/in"
    out = tmp_path / "out" if where == "inputs" else f"s3://{bucket.name}/out"
    expected = batches(convert(tmp_path / "in", tmp_path / "copy", link=False)[1])
    _, source = convert(given, out, storage_options=bucket.options)
    assert_same(batches(pickle.loads(pickle.dumps(source))), expected)
    assert converters.verify(out, given, storage_options=bucket.options).ok
    assert_same(batches(convert(out, tmp_path / "alone", link=False, storage_options=bucket.options)[1]), expected)
    if where == "both":
        bucket.files.get(bucket.name, str(tmp_path / "downloaded"), recursive=True)
        bucket.reset()
        assert_same(batches(EpisodeSource(tmp_path / "downloaded" / "out")), expected)
        assert not bucket.requests


@pytest.fixture
def remote(tmp_path, bucket, frames):
    for name in ("in", "out"):
        bucket.files.put(str(tmp_path / name), f"{bucket.name}/{name}", recursive=True)
    return lambda **settings: EpisodeSource(f"s3://{bucket.name}/out", storage_options=bucket.options, **settings)


def test_a_window_takes_as_many_requests_as_that_of_a_copy(bucket, frames, remote):
    source = remote()
    bucket.reset()
    assert_same(source.gather([1], {"video": [[2, 14, 26]]})[0]["video"][0], frames[1][[2, 14, 26]])
    assert (len(bucket.requests), len(video_requests(bucket))) == (3, 1)


@pytest.mark.parametrize(("pack", "count"), [(1 << 20, 1), (32 << 10, 2)])
def test_the_byte_cache_keeps_linked_video_and_mends_it(tmp_path, monkeypatch, bucket, frames, remote, pack, count):
    monkeypatch.setattr(packed, "_PACK_BYTES", pack)
    assert_same(videos(remote(cache=tmp_path / "cache")), frames)
    expected, source = batches(EpisodeSource(tmp_path / "out")), remote(cache=tmp_path / "cache")
    bucket.reset()
    assert_same(batches(source), expected)
    assert not bucket.requests
    entries = list((tmp_path / "cache").rglob("*.shard"))
    assert len(entries) == 1 + count  # with the shard's
    for entry in entries:
        with open(entry, "r+b") as file:
            file.write(bytes(4096))
    assert_same(videos(remote(cache=tmp_path / "cache")), frames)
    assert video_requests(bucket)


def test_the_frame_cache_takes_whole_groups_of_linked_video_and_then_needs_no_request(tmp_path, bucket, frames, remote):
    resize, cached = pipeline.Resize("video", 16), pipeline.CacheFrames(tmp_path / "frames")
    expected = batches(EpisodeSource(tmp_path / "out"), transforms=[resize])
    assert_same(batches(remote(), transforms=[resize, cached]), expected)
    shutil.rmtree(tmp_path / "frames")
    source = remote().select([1])

    def requests_for(step):
        loader = pipeline.Loader(source.select_starts([[(step, step + 1)]]), 1, 1, transforms=[cached])
        bucket.reset()
        assert_same(loader.batch_at(0)["video"][0, 0], frames[1][step])
        return len(video_requests(bucket))

    assert list(map(requests_for, [14, 12, 23, 11, 24])) == [1, 0, 0, 1, 1]


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.stress
def test_a_video_in_a_bucket_that_changes_goes_or_is_forbidden_is_named(tmp_path, bucket, remote, is_cached):
    source, file = remote(cache=tmp_path / "cache" if is_cached else None).select([1]), f"{bucket.name}/in/1.mp4"
    for change, kind, problem in (
        (lambda: bucket.files.pipe(file, bucket.files.cat(file)[::-1]), DataError, "has changed"),
        (lambda: bucket.files.pipe(file, b"short"), DataError, "has changed"),
        (lambda: bucket.files.rm(file), DataError, "is missing"),
        (lambda: setattr(bucket, "hook", lambda r: "403 Denied" if "mp4" in r.path else None), OSError, "cannot read"),
    ):
        change()
        for read in (lambda: source.read(0), lambda: batches(source)):
            with pytest.raises(kind, match=rf"{file}, episode .*{problem}"):
                read()


def test_a_servers_token_goes_to_no_other_server(tmp_path, frames):
    options = {"headers": {"Authorization": "Bearer secret-token"}}
    with servers.files(tmp_path) as own, servers.files(tmp_path) as other:
        convert(f"{other.url}/in/1.mp4", tmp_path / "far")
        other.reset()
        assert_same(EpisodeSource(f"{own.url}/far", storage_options=options)[0]["video"], frames[1])
        assert_same(videos(EpisodeSource(f"{own.url}/out", storage_options=options)), frames)
    assert {request.headers.get("Authorization") for request in own.requests} == {"Bearer secret-token"}
    assert {request.headers.get("Authorization") for request in other.requests} == {None}
