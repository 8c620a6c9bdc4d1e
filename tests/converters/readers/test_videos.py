"""Videos keep their packets, and any window of them has the pixels of decoding the whole file from its start."""

import collections
import dataclasses
import io
import itertools
import json
import os
import struct
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
from PIL import Image

import converters
import pipeline
from converters.readers.media import keeping, video_file
from pipeline import EpisodeSource, Loader, Window
from pipeline.store.codecs.video import bitstream, decoding
from tests.helpers import assert_same, episodes, files_of, put
from tests.videos import copy_packets, moving, played, write_video

FRAMES = moving(60)
OPEN = {"x264-params": "open-gop=1:keyint=12:bframes=3:b-adapt=0:scenecut=0"}
CLOSED = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}


def from_second_keyframe(packets):
    return packets[[number for number, packet in enumerate(packets) if packet.is_keyframe][1] :]


def bt709_full_range(container, stream):
    stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2


def with_other_parameters(folder):
    """Two bare streams end to end, so that the second's parameter sets are in its packets alone."""
    halves = [
        write_video(
            folder / f"{i}.h264", FRAMES[30 * i :][:30], options={"x264-params": f"keyint=10:cabac={i}:crf={i + 20}"}
        )
        for i in (0, 1)
    ]
    return put(folder / "joined.h264", b"".join(half.read_bytes() for half in halves))


KINDS = {
    "b-frames": lambda d: write_video(d / "v.mp4", FRAMES, options=CLOSED),
    "open groups": lambda d: write_video(d / "v.mp4", FRAMES, options=OPEN),
    "cut open group": lambda d: copy_packets(
        write_video(d / "w.mp4", FRAMES, options=OPEN), d / "v.mp4", from_second_keyframe
    ),
    "edit list": lambda d: copy_packets(write_video(d / "w.mp4", FRAMES, options=CLOSED), d / "v.mp4", shift=5),
    "intra refresh": lambda d: write_video(d / "v.mkv", FRAMES, options={"x264-params": "intra-refresh=1:keyint=12"}),
    "variable rate": lambda d: write_video(d / "v.mp4", FRAMES, options=CLOSED, times=[*range(30), *range(99, 159, 2)]),
    "transport stream": lambda d: write_video(d / "v.ts", FRAMES, options=OPEN),
    "bare": with_other_parameters,
    "hevc": lambda d: write_video(d / "v.mp4", FRAMES, "libx265", {"x265-params": "keyint=12:log-level=none"}),
    "hevc layers": lambda d: write_video(
        d / "v.mkv", FRAMES, "libx265", {"x265-params": "keyint=20:temporal-layers=3:log-level=none"}, "yuv420p10le"
    ),
    "vp9": lambda d: write_video(
        d / "v.webm", FRAMES, "libvpx-vp9", {"g": "20", "cpu-used": "8"}, prepare=bt709_full_range
    ),
    "av1": lambda d: write_video(d / "v.mp4", FRAMES, "libsvtav1", {"g": "17", "preset": "12"}),
}


def convert(path, out, **options):
    (report,) = converters.convert(path, out, workers=1, **options)
    return report, EpisodeSource(out)


@pytest.fixture
def packets_decoded(monkeypatch):
    counts, real = [], decoding.decode

    def counted(stream, packets, wanted):
        counts.append(len(packets))
        return real(stream, packets, wanted)

    monkeypatch.setattr(decoding, "decode", counted)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_every_window_has_the_pixels_of_the_whole_file(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(keeping, "_PIECE_STEPS", 25)
    file = KINDS[kind](tmp_path)
    expected, (report, source) = played(file), convert(file, tmp_path / "out")
    assert report.fields["video"].codec == "video"
    assert not any("cannot be kept" in note for note in report.notes)
    assert json.loads(episodes("info", source.path, "--json").out)["fields"]["video"]["stored_bytes"] < (
        1.1 * file.stat().st_size + 3000
    )
    count, rng = len(expected), np.random.default_rng(0)
    choices = [np.arange(count)[:, None], rng.integers(count, size=(20, 5))]
    choices += [np.arange(count - 5 * stride)[:, None] + np.arange(6) * stride for stride in (1, 3)]
    for steps in choices:
        assert_same(source.gather(np.zeros(len(steps), int), {"video": steps})[0]["video"], expected[steps])
    assert converters.verify(source.path, file).ok


def test_a_window_decodes_from_its_keyframe_and_passes_over_what_nothing_needs(tmp_path, packets_decoded):
    _, source = convert(KINDS["b-frames"](tmp_path), tmp_path / "out")
    for steps, most in (([24], 1), ([36, 37, 38, 39, 40], 5), ([0, 48], 2), (range(12, 24, 4), 5), (range(12, 36), 24)):
        packets_decoded.clear()
        _, bytes_read = source.gather([0], {"video": [list(steps)]})
        assert len(steps) <= sum(packets_decoded) <= most
    assert source.gather([0], {"video": [[24]]})[1] < bytes_read / 2


def test_a_false_keyframe_is_no_entry_point(tmp_path):
    def all_flagged(packets):
        for packet in packets:
            packet.is_keyframe = True
        return packets

    file = copy_packets(
        write_video(tmp_path / "w.mp4", FRAMES, "libvpx-vp9", {"g": "20"}), tmp_path / "v.mp4", all_flagged
    )
    report, source = convert(file, tmp_path / "out")
    assert "video has a keyframe every 20 steps." in report.notes
    assert_same(source.gather([0] * 60, {"video": np.arange(60)[:, None]})[0]["video"][:, 0], played(file))


def test_what_cannot_be_kept_is_stored_without_loss_and_noted(tmp_path, monkeypatch):
    old = write_video(tmp_path / "in/a.avi", FRAMES, "mpeg4")
    report, source = convert(old, tmp_path / "alone")
    assert report.fields["video"].codec == "zstd"
    new = write_video(tmp_path / "in/b.mp4", FRAMES, options=CLOSED)
    report, source = convert(tmp_path / "in", tmp_path / "both")
    assert next(note for note in report.notes if "cannot be kept" in note).startswith(f"{old}: mpeg4")
    assert_same([episode["video"] for episode in source], [played(old), played(new)])

    add_packet, numbers = keeping.Keeper.add_packet, collections.defaultdict(itertools.count)

    def add_late_packets_cut_short(keeper, packet):
        add_packet(keeper, packet if next(numbers[keeper]) < 36 else packet[: len(packet) // 2])

    monkeypatch.setattr(keeping, "_PIECE_STEPS", 10)
    monkeypatch.setattr(keeping.Keeper, "add_packet", add_late_packets_cut_short)
    report, halfway = convert(new, tmp_path / "halfway")
    assert any("do not give the same frames" in note for note in report.notes)
    assert_same(halfway[0], source[1])
    assert halfway.ids[0] == source.ids[1]


def test_an_id_comes_from_the_packets_and_the_edit_list(tmp_path):
    file = KINDS["b-frames"](tmp_path)
    others = [copy_packets(file, tmp_path / "cut.mp4", shift=5), write_video(tmp_path / "other.mp4", FRAMES[::-1])]
    ids = convert([file, *others], tmp_path / "all")[1].ids.tolist()
    remuxed = convert(copy_packets(file, tmp_path / "renamed.mkv"), tmp_path / "out", fps=5, resize="8x8")[1]
    assert (len(set(ids)), remuxed.ids.tolist()) == (3, ids[-1:])


def test_codecs_resizing_and_resampling_keep_ids_and_rates(tmp_path):
    file = KINDS["open groups"](tmp_path)
    sources = {codec: convert(file, tmp_path / str(codec), codecs=codec)[1] for codec in (None, "zstd", "png", "h264")}
    assert {(int(source.ids[0]), float(source.fps[0])) for source in sources.values()} == {
        (int(sources[None].ids[0]), 25)
    }
    assert convert(file, tmp_path / "small", resize=(8, 8))[0].fields["video"] == pipeline.Field(
        "uint8", (8, 8, 3), codec="zstd"
    )
    for fps, steps in ((5, np.arange(0, 60, 5)), (50, np.arange(120) // 2), (1, np.array([0, 25, 50]))):
        report, source = convert(file, tmp_path / f"{fps} fps", fps=fps)
        assert (report.fields["video"].codec, source.fps.tolist()) == ("video", [fps])
        assert_same(source[0]["video"], played(file)[steps])
        assert_same(convert(source.path, tmp_path / f"copy at {fps}")[1][0], source[0])


def brighten(episode):
    episode.steps["video"][..., 0] //= 2
    return episode


def thin_out(episode):
    episode.steps["video"] = episode.steps["video"][::5]
    return episode


@pytest.mark.parametrize("from_dataset", [False, True])
@pytest.mark.parametrize(
    ("transform", "codec", "fps"),
    [
        (lambda e: converters.Episode({**e.steps, "mean": e.steps["video"].mean(axis=(1, 2, 3))}), "video", 25),
        (lambda e: [e[15:29], e[40:]], "video", 25),
        (thin_out, "video", 5),
        (lambda e: [thin_out(e)], "video", 5),
        (lambda e: thin_out(e[2:]), "video", 5),
        (lambda e: thin_out(e)[::2], "video", 2.5),
        (lambda e: dataclasses.replace(e, steps={"video": e.steps["video"][::5]}), "video", 5),
        (lambda e: dataclasses.replace(thin_out(e), fps=7), "video", 7),
        (brighten, "zstd", 25),
    ],
)
def test_a_transform_gets_arrays_and_unchanged_frames_keep_their_packets(tmp_path, transform, codec, fps, from_dataset):
    file = KINDS["open groups"](tmp_path)
    given = convert(file, tmp_path / "first")[1].path if from_dataset else file
    report, source = convert(given, tmp_path / "out", transform=transform)
    expected = transform(converters.Episode({"video": played(file)}))
    assert_same(
        [episode["video"] for episode in source],
        [clip.steps["video"] for clip in (expected if isinstance(expected, list) else [expected])],
    )
    assert (report.fields["video"].codec, set(source.fps)) == (codec, {fps})


def test_encoding_reports_its_cost_and_does_not_depend_on_the_workers(tmp_path):
    for number in range(3):
        write_video(tmp_path / f"in/{number}.mp4", moving(70)[number:], options={"x264-params": "scenecut=0"})
    kept = episodes("convert", tmp_path / "in", "--out", tmp_path / "kept")
    for text in (kept.out, episodes("info", tmp_path / "kept").out):
        assert "a keyframe every 69 steps" in text
        assert "--codec h264 --keyframes" in text
    flags = ["--codec", "h264", "--keyframes", 5, "--video-quality", 18, "--shard-size", "1kB"]
    runs = [episodes("convert", tmp_path / "in", "--out", tmp_path / str(n), "--workers", n, *flags) for n in (1, 2)]
    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")
    assert "a keyframe every 4.9 steps" in runs[0].out
    assert "--keyframes" not in runs[0].out
    given, stored = (np.concatenate([e["video"] for e in EpisodeSource(tmp_path / name)]) for name in ("kept", "1"))
    assert f"PSNR {10 * np.log10(255**2 / np.mean((given - stored.astype(float)) ** 2)):.1f} dB" in runs[0].out
    assert converters.verify(tmp_path / "1", tmp_path / "in").ok
    report, copy = convert(tmp_path / "1", tmp_path / "copy")
    assert (report.fields["video"].codec, report.psnr) == ("h264", {})
    assert_same(np.concatenate([episode["video"] for episode in copy]), stored)
    assert "Add --codec h264" in episodes("convert", tmp_path / "in", "--out", tmp_path / "no", "--keyframes", 4).err


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_frames_are_turned_as_a_player_turns_them(tmp_path, matrix, shown):
    file = write_video(tmp_path / "v.mp4", FRAMES[:5])
    data, (a, b, c, d) = bytearray(file.read_bytes()), (value << 16 for value in matrix)
    struct.pack_into(">5i", data, data.rfind(b"tkhd") + 44, a, b, 0, c, d)
    file.write_bytes(data)
    for codec in (None, "zstd"):
        assert_same(convert(file, tmp_path / str(codec), codecs=codec)[1][0]["video"], shown(played(file)))


@pytest.mark.parametrize(("codec", "bits"), [("ffv1", 10), ("ffv1", 12), ("ffv1", 16), ("libx265", 12)])
def test_deep_grey_keeps_its_values(tmp_path, codec, bits):
    depth = (np.arange(3 * 64 * 64).reshape(3, 64, 64) * 37 % 2**bits).astype(np.uint16)
    options = {"x265-params": "lossless=1:log-level=none"} if codec == "libx265" else None
    report, source = convert(write_video(tmp_path / "v.mkv", depth, codec, options, f"gray{bits}le"), tmp_path / "out")
    assert_same(source[0]["video"], depth[..., None])
    assert report.fields["video"].codec == ("video" if codec == "libx265" else "zstd")


def test_losses_are_reported_whichever_file_has_them(tmp_path):
    def with_sound(container, stream):
        sound, silence = (
            container.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((1, 1024), "f4"), "fltp", "mono"),
        )
        silence.sample_rate = 8000
        container.mux([*sound.encode(silence), *sound.encode()])

    for number in range(12):
        write_video(
            tmp_path / f"in/{number}.mp4", FRAMES[number : number + 4], prepare=with_sound if number > 9 else None
        )
    write_video(tmp_path / "in/20.mp4", FRAMES[:4], pixels="yuv420p10le")
    write_video(tmp_path / "in/21.mp4", FRAMES[:4], times=[0, 1, 2, 30])
    report, _ = convert(tmp_path / "in", tmp_path / "out", shard_size=1000)
    verdict = converters.verify(tmp_path / "out", tmp_path / "in")
    assert "the sound" in str(verdict.problems)
    for said in (report.notes, verdict.problems + verdict.cautions):
        text = "\n".join(said)
        assert "10.mp4 and 1 more: the sound" in text
        assert "20.mp4: the yuv420p10le pixels are cut" in text
        assert "21.mp4: the frame rate varies" in text
    convert(tmp_path / "in", tmp_path / "silent", drop="audio")
    assert converters.verify(tmp_path / "silent", tmp_path / "in").ok


def with_alpha(path, codec, pixels, alpha):
    frames = np.concatenate([FRAMES[:3], np.full_like(FRAMES[:3, ..., :1], 255)], axis=3)
    frames[2, :16, :16, 3] = alpha
    if not codec:
        first, *rest = map(Image.fromarray, frames)
        return first.save(path, save_all=True, append_images=rest)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 10, width=64, height=48, pix_fmt=pixels)
        for frame in (*(av.VideoFrame.from_ndarray(frame, "rgba") for frame in frames), None):
            file.mux(stream.encode(frame))


@pytest.mark.parametrize(
    ("name", "codec", "pixels", "alpha"),
    [
        *[("v.mov", "png", "rgba", alpha) for alpha in (0, 255)],
        *[("v.mkv", "ffv1", "yuva420p", alpha) for alpha in (0, 255)],
        *[("v.png", None, None, alpha) for alpha in (0, 255)],
        ("v.webm", "libvpx-vp9", "yuva420p", 0),
    ],
)
def test_transparency_is_lost_only_by_choice(tmp_path, name, codec, pixels, alpha):
    with_alpha(file := tmp_path / name, codec, pixels, alpha)
    assert ("'alpha'" in str(convert(file, tmp_path / "out")[0].notes)) == (alpha < 255)
    assert converters.verify(tmp_path / "out", file).ok == (alpha == 255)
    assert converters.verify(convert(file, tmp_path / "dropped", drop="alpha")[0].path, file).ok


def test_wide_pixels_are_named_and_tags_need_not_be_utf8(tmp_path):
    def prepare(container, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        container.metadata["title"] = stream.metadata["handler_name"] = "cafe-clip"

    file = write_video(tmp_path / "v.mp4", FRAMES[:3], prepare=prepare)
    expected = played(file)
    file.write_bytes(file.read_bytes().replace(b"cafe-clip", "café-clip".encode("latin-1")))
    report, source = convert(file, tmp_path / "out")
    assert_same(source[0]["video"], expected)
    assert "4/3 times as wide as high" in str(report.notes)


@pytest.mark.parametrize("name", ["v.mp4", "fast.mp4", "v.mkv", "v.avi"])
def test_a_truncated_video_is_an_error(tmp_path, name):
    with av.open(str(file := tmp_path / name), "w", options={"movflags": "faststart"} if "fast" in name else {}) as own:
        stream = own.add_stream("mpeg4", 30, width=32, height=32)
        for frame in (*map(av.VideoFrame.from_ndarray, moving(600, (32, 32))), None):
            own.mux(stream.encode(frame))
    os.truncate(file, file.stat().st_size * 6 // 10)
    result = episodes("convert", file, "--out", tmp_path / "out")
    assert (result.status, name in result.err) == (1, True)


def test_no_video_stream_is_dropped(tmp_path):
    with av.open(str(tmp_path / "v.mkv"), "w") as container:
        for stream in [container.add_stream("ffv1", 10, width=64, height=48) for _ in range(2)]:
            for frame in (*map(av.VideoFrame.from_ndarray, FRAMES[:3]), None):
                container.mux(stream.encode(frame))
    with pytest.raises(pipeline.DataError, match="several video streams"):
        convert(tmp_path / "v.mkv", tmp_path / "out")


@pytest.mark.parametrize("suffix", ["gif", "png", "webp"])
def test_animations_are_videos(tmp_path, suffix):
    frames = np.arange(6, dtype=np.uint8)[:, None, None, None] * np.full((8, 10, 3), [40, 20, 10], np.uint8)
    file = io.BytesIO()
    first, *rest = map(Image.fromarray, frames)
    first.save(file, suffix, save_all=True, append_images=rest, duration=50, lossless=True)
    for name in ("clip1", "clip2", "other"):
        put(tmp_path / f"in/{name}.{suffix}", file.getvalue())
    _, source = convert(tmp_path / "in", tmp_path / "out")
    assert_same([episode["video"] for episode in source], [frames] * 3)
    assert source.fps.tolist() == [20] * 3
    assert_same(convert(tmp_path / f"in/other.{suffix}", tmp_path / "slow", fps=10)[1][0]["video"], frames[::2])
    assert (
        convert([tmp_path / f"in/other.{suffix}", write_video(tmp_path / "v.mp4", frames)], tmp_path / "both")[0].steps
        == 12
    )
    for number in range(3):
        first.save(tmp_path / f"in/a{number}.{suffix}")
    (tmp_path / f"in/clip1.{suffix}").rename(tmp_path / f"in/a3.{suffix}")
    (tmp_path / f"in/clip2.{suffix}").unlink()
    with pytest.raises(pipeline.DataError, match=rf"a3\.{suffix}.*animation"):
        convert(tmp_path / "in", tmp_path / "among frames")


@pytest.mark.parametrize("kind", ["b-frames", "cut open group", "hevc", "av1"])
def test_real_damage_is_refused_by_file_and_frame(tmp_path, kind):
    file = KINDS[kind](tmp_path)
    with av.open(str(file)) as container:
        packet = [packet for packet in container.demux(video=0) if packet.is_keyframe][2]
    data = bytearray(file.read_bytes())
    data[packet.pos + 6 : packet.pos + packet.size] = b"\xff" * (packet.size - 6)
    file.write_bytes(data)
    with pytest.raises(pipeline.DataError, match=r"v\.mp4: .*frame [1-4]\d"):
        convert(file, tmp_path / "out")


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le", "gray12le"])
@pytest.mark.parametrize("spoilt", [0, 30])
def test_hevc_that_leaves_part_of_a_frame_undecoded_is_refused(tmp_path, pixels, spoilt):
    """A slice is lost, which FFmpeg does not report. All frames are alike, so even stale pixels would look right."""
    options = {"x265-params": "keyint=10:bframes=0:ctu=16:slices=3:log-level=none"}
    whole = write_video(tmp_path / "whole.mp4", [moving(1, (96, 64))[0]] * 32, "libx265", options, pixels)

    def without_a_last_slice(packets):
        given, extradata = packets[spoilt], packets[0].stream.codec_context.extradata
        *kept, _ = bitstream.units("hevc", extradata, bytes(given))
        packets[spoilt] = short = av.Packet(b"".join(struct.pack(">I", len(unit)) + unit for unit in kept))
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(short, name, getattr(given, name))
        return packets

    assert convert(whole, tmp_path / "whole")[1].lengths.tolist() == [32]
    with pytest.raises(pipeline.DataError, match=rf"v\.mp4: frame {spoilt} is damaged"):
        convert(copy_packets(whole, tmp_path / "v.mp4", without_a_last_slice), tmp_path / "out")


@pytest.mark.parametrize("pixels", ["yuv420p", "gray12le"])
def test_looking_for_gaps_changes_no_frame_however_long_it_is_kept(tmp_path, pixels):
    given = FRAMES if pixels == "yuv420p" else FRAMES[..., 0].astype(np.uint16) * (FRAMES[..., 0] > 128)
    file = write_video(tmp_path / "v.mp4", given, "libx265", pixels=pixels)
    with av.open(str(file)) as container:
        form = "rgb24" if pixels == "yuv420p" else pixels
        expected = np.stack([frame.to_ndarray(format=form) for frame in container.decode(video=0)])
    with video_file.opened(file.read_bytes()) as opened:
        kept_arrays = [frame.pixels() for frame in opened.frames()]
    with video_file.opened(file.read_bytes()) as opened:
        kept_frames = list(opened.frames())
    for arrays in (kept_arrays, [frame.pixels() for frame in kept_frames]):
        assert_same(np.stack(arrays).reshape(expected.shape), expected)


def test_the_real_clips_stay_small_and_exact(tmp_path, samples):
    files = sorted((samples / "clips").glob("*.mp4"))
    report, source = convert(files, tmp_path / "out")
    assert report.size < 1.1 * sum(file.stat().st_size for file in files) + (128 << 10)
    batch = Loader(source, Window(4, 3), 8, provenance=True).batch_at(0)
    whole = np.stack(list(map(played, files)))
    assert_same(batch["video"], whole[batch["_episode"][:, None], batch["_start"][:, None] + np.arange(0, 12, 3)])


@pytest.mark.parametrize(
    ("name", "times", "fps"), [("v.h264", None, 60), ("v.mkv", None, 60), ("v.mkv", [0, 3, 6, 9, 12], 20)]
)
def test_the_frame_rate_is_the_true_one(tmp_path, name, times, fps):
    file = write_video(tmp_path / name, FRAMES[:5], rate=60, times=times)
    assert convert(file, tmp_path / "out")[1].fps.tolist() == [fps]


def test_a_packet_missing_from_a_cut_clip_is_damage(tmp_path):
    def with_a_hole(packets):
        kept = from_second_keyframe(packets)
        third = [number for number, packet in enumerate(kept) if packet.is_keyframe][2]
        return kept[:third] + kept[third + 1 :]

    file = copy_packets(write_video(tmp_path / "w.mp4", FRAMES, options=OPEN), tmp_path / "v.mp4", with_a_hole)
    with pytest.raises(pipeline.DataError, match="damaged"):
        convert(file, tmp_path / "out")


def test_animated_depth_keeps_its_bits_and_a_bad_first_file_does_not_decide(tmp_path):
    depth = (np.arange(3 * 20).reshape(3, 4, 5) * 1000).astype(np.uint16)
    (tmp_path / "in").mkdir()
    for number in range(3):
        put(tmp_path / f"in/{number}.png", imagecodecs.apng_encode(depth, photometric="gray"))
    put(tmp_path / "in/0.png", (tmp_path / "in/0.png").read_bytes()[:30])
    report, source = convert(tmp_path / "in", tmp_path / "out", on_error="skip")
    assert_same([episode["video"] for episode in source], [depth[..., None]] * 2)
    assert report.skipped == 1


def test_a_still_video_that_is_thinned_out_by_hand_has_its_new_rate(tmp_path):
    with pipeline.EpisodeWriter(tmp_path / "still", codecs={"video": "video"}) as writer:
        writer.write({"video": FRAMES[:1].repeat(20, axis=0)}, fps=25)
    assert convert(tmp_path / "still", tmp_path / "out", transform=thin_out)[1].fps.tolist() == [5]


@pytest.mark.parametrize("lossy", ["h264", "jpeg"])
def test_merging_with_a_lossy_dataset_spoils_no_frame(tmp_path, lossy):
    for name, codec in (("a", lossy), ("b", "raw")):
        with pipeline.EpisodeWriter(tmp_path / name, codecs={"video": codec}) as writer:
            writer.write({"video": FRAMES[:10]})
    merged = convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out")[1]
    assert_same(list(merged), [pipeline.EpisodeSource(tmp_path / name)[0] for name in "ab"])


def test_planning_decodes_only_the_first_frames(tmp_path, monkeypatch):
    file, decoded, add_step = write_video(tmp_path / "v.mp4", moving(400, (16, 16))), [], keeping.Keeper.add_step
    monkeypatch.setattr(keeping.Keeper, "add_step", lambda *args: (decoded.append(1), add_step(*args))[1])
    assert episodes("convert", file, "--out", tmp_path / "out", "--dry-run").status == 0
    assert 0 < len(decoded) <= 64


def test_animations_give_way_to_videos_and_frames_but_not_to_a_stray_image(tmp_path):
    first, *rest = map(Image.fromarray, FRAMES[:4])
    for name in ("a.gif", "b.gif"):
        first.save(put(tmp_path / "in" / name, b""), save_all=True, append_images=rest)
    first.save(tmp_path / "in/plot1.png")
    assert convert(tmp_path / "in", tmp_path / "animations")[1].lengths.tolist() == [4, 4]
    video = write_video(tmp_path / "in/c.mp4", FRAMES[:7])
    assert convert(tmp_path / "in", tmp_path / "videos")[1].lengths.tolist() == [7]
    video.unlink()
    for number in (2, 3):
        first.save(tmp_path / f"in/plot{number}.png")
    assert convert(tmp_path / "in", tmp_path / "frames")[1].lengths.tolist() == [3]
