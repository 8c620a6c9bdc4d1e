"""Compressed video: its packets kept, or encoded in short groups, beside seeking in the files."""

import importlib.util
import itertools
import resource
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import av
import numpy as np
import psutil

from benchmarks import data, loaders
from benchmarks.harness import CORES, WINDOW, Result, apart, race

BATCH, RATE = 8, 30
_HOUR = 3600 * RATE


def _frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def encode(path, frames, options=None):
    """With x264's defaults, unless there are options."""
    path.parent.mkdir(exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, options)
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path


def _inputs(folder, settings):
    made_up = enumerate(data.episodes([], 192, 320, 0 if settings.videos else 2))
    return [Path(path) for path in settings.videos] or [encode(folder / f"in/{n}.mp4", v) for n, v in made_up]


def _windows(files, open_file, fill):
    """Calls fill(file, out, start) for random windows. Each thread keeps every file open."""
    shapes = [_frames(file).shape for file in files]
    outputs, local = np.zeros((2 * CORES + 1, BATCH, WINDOW, *shapes[0][1:]), np.uint8), threading.local()

    def batch(step):
        opened = vars(local).get("files") or vars(local).setdefault("files", list(map(open_file, files)))
        out, rng = outputs[step % len(outputs)], np.random.default_rng(step)
        for row in range(BATCH):
            number = (step * BATCH + row) % len(files)
            fill(opened[number], out[row], int(rng.integers(shapes[number][0] - WINDOW + 1)))
        return out

    return loaders.in_threads(batch)


class _File:
    def __init__(self, path):
        self.container = av.open(str(path))
        self.stream = self.container.streams.video[0]
        self.stream.thread_count = 1
        self.packets = [packet for packet in self.container.demux(self.stream) if packet.size]
        self.times = sorted(packet.pts for packet in self.packets)
        self.reformatter = av.video.reformatter.VideoReformatter()

    def put(self, frame, out, start):
        """Returns whether the frame is the window's last."""
        wanted = self.times[start : start + WINDOW]
        if frame.pts in wanted:
            out[wanted.index(frame.pts)] = self.reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return frame.pts == wanted[-1]


def seeking(files):
    def fill(file, out, start):
        file.container.seek(file.times[start], stream=file.stream)
        any(file.put(frame, out, start) for frame in file.container.decode(file.stream))

    return _windows(files, _File, fill)


def bare_decoding(files):
    """Packets in memory, from the keyframe on, without those that are neither wanted nor referred to."""
    from pipeline.store.codecs.video import bitstream

    def open_file(path):
        file = _File(path)
        decoder = file.stream.codec_context
        file.skippable = bitstream.skippable(
            decoder.codec.canonical_name, decoder.extradata, list(map(bytes, file.packets))
        )
        return file

    def fill(file, out, start):
        decoder, wanted = file.stream.codec_context, set(file.times[start : start + WINDOW])
        first = max(n for n, packet in enumerate(file.packets) if packet.is_keyframe and packet.pts <= min(wanted))
        last = max(n for n, packet in enumerate(file.packets) if packet.pts in wanted)
        fed = [
            file.packets[n] for n in range(first, last + 1) if file.packets[n].pts in wanted or not file.skippable[n]
        ]
        for packet in [*fed, None]:
            for frame in decoder.decode(packet):
                file.put(frame, out, start)
        decoder.flush_buffers()

    return _windows(files, open_file, fill)


def with_decord(files):
    import decord

    def fill(reader, out, start):
        out[...] = reader.get_batch(range(start, start + WINDOW)).asnumpy()

    return _windows(files, lambda path: decord.VideoReader(str(path), num_threads=1), fill)


def _convert(files, out, **options):
    """The bytes of the records and the index, without the shard's fixed cost, and the PSNR."""
    from array_record.python.array_record_module import ArrayRecordReader

    import converters
    from pipeline.store.format import container

    (report,) = converters.convert(files, out, workers=1, **options)
    records = [record for shard in out.glob("*.array_record") for record in ArrayRecordReader(str(shard)).read_all()]
    sizes = np.array([len(record) - 2 * container.CHECK for record in records])
    return int(container.chunk_size(sizes).sum()) + next(out.glob("index-*")).stat().st_size, report.psnr.get("video")


def _size(files):
    return sum(file.stat().st_size for file in files)


def kept(settings):
    with data.scratch(settings.warm) as folder:
        files = _inputs(folder, settings)
        size, _ = apart(_convert, files, folder / "kept")
        contenders = {
            "ours": partial(loaders.ours, folder / "kept", batch=BATCH),
            "bare decoding": partial(bare_decoding, files),
            "PyAV, seeking": partial(seeking, files),
        }
        if importlib.util.find_spec("decord"):
            contenders["decord"] = partial(with_decord, files)
        result = race(
            "Video files with their packets kept, batch 8 x 16", "frames", BATCH * WINDOW, contenders, settings
        )
        result.check("size / that of the files", size / _size(files), at_most=1.1)
    result.compare("ours", "bare decoding", 0.9)
    for peer in list(contenders)[2:]:
        result.compare("ours", peer, 1)
    yield result


def _as_we_encode(path, frames):
    from pipeline.store.codecs.registry import H264
    from pipeline.store.codecs.video import encoding

    return encode(path, frames, encoding.x264(encoding.Settings(quality=H264.default_quality))[1])


def encoded(settings):
    with data.scratch(settings.warm) as folder:
        files = _inputs(folder, settings)
        usual = [encode(folder / f"usual/{n}.mp4", _frames(file)) for n, file in enumerate(files)]
        made = {codec: apart(partial(_convert, codecs=codec), files, folder / codec) for codec in ("h264", "av1")}
        contenders = {f"ours, {codec}": partial(loaders.ours, folder / codec, batch=BATCH) for codec in made}
        short = [_as_we_encode(folder / f"short/{n}.mp4", _frames(file)) for n, file in enumerate(files)]
        contenders["bare h264 decoding"] = partial(bare_decoding, short)
        contenders["PyAV, seeking in x264's defaults"] = partial(seeking, usual)
        result = race("Video encoded in groups of 8, batch 8 x 16", "frames", BATCH * WINDOW, contenders, settings)
        for codec, (size, psnr) in made.items():
            result.check(f"{codec}: size / that of x264's defaults", size / _size(usual), at_most=2.5)
            result.check(f"{codec}: PSNR, dB", psnr, at_least=35)
    result.compare("ours, h264", "PyAV, seeking in x264's defaults", 4)
    result.compare("ours, h264", "bare h264 decoding", 0.9)
    yield result


def _repeat(clip, path, count):
    """The clip's packets again and again. Returns the clip's length."""
    with av.open(str(clip)) as given, av.open(str(path), "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe, p.duration) for p in given.demux(video=0) if p.size]
        for turn, (payload, pts, dts, is_keyframe, duration) in itertools.product(
            range(-(-count // len(packets))), packets
        ):
            packet, shift = av.Packet(payload), turn * len(packets) * duration
            packet.pts, packet.dts, packet.duration, packet.is_keyframe = (
                pts + shift,
                dts + shift,
                duration,
                is_keyframe,
            )
            packet.stream, packet.time_base = stream, given.streams.video[0].time_base
            container.mux(packet)
    return len(packets)


def _converted_in(file, out):
    began = time.perf_counter()
    command = [sys.executable, "-m", "converters", "convert", file, "--out", out, "--workers", "1"]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000


def _window_times(path, period):
    """Of the same window in the clip's first, middle and last turn."""
    import pipeline

    source = pipeline.EpisodeSource(path)
    turns = int(source.lengths[0]) // period
    seconds = {turn * period + period // 2: [] for turn in (0, turns // 2, turns - 1)}
    for _, start in itertools.product(range(30), seconds):
        began = time.process_time()
        source.read(0, start, start + WINDOW, "video")
        seconds[start].append(time.process_time() - began)
    return [np.median(times) for times in seconds.values()]


def _growth(path, batches):
    loader, process, marks = loaders.ours(path, window=1, batch=2), psutil.Process(), []
    for step, _ in enumerate(itertools.islice(loader, batches)):
        if step % (batches // 20) == 0:
            marks.append((process.memory_info().rss - process.memory_info().shared, process.num_threads()))
    early, late = np.max(marks[:10], axis=0), np.max(marks[10:], axis=0)
    return max(late[0] - early[0], 0) / 1e6, late[1] - early[1]


def long_video(settings):
    count, batches = max(1000, round(_HOUR * settings.scale)), max(100, round(20_000 * settings.scale))
    result = Result(f"A video of {count:,} frames, and a long run")
    with data.scratch(settings.warm) as folder:
        files = _inputs(folder, settings)
        period = _repeat(files[-1], folder / "long.mp4", count)
        seconds, megabytes = apart(_converted_in, folder / "long.mp4", folder / "long")
        result.check(f"converting its {_size([folder / 'long.mp4']) / 1e6:,.0f} MB: frames a second", count / seconds)
        result.check("converting it: peak MB", megabytes, at_most=500)
        times = apart(_window_times, folder / "long", period)
        result.check("a window at its start, middle or end: slowest / fastest", max(times) / min(times), at_most=1.15)
        apart(partial(_convert, codecs="h264"), files, folder / "short")
        memory, threads = apart(_growth, folder / "short", batches)
        result.check(f"memory growth in the second half of {batches:,} batches, MB", memory, at_most=10)
        result.check("threads gained meanwhile", threads)
    yield result
