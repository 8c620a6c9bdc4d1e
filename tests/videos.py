"""Video files for tests, and what plain PyAV makes of them."""

from fractions import Fraction

import av
import numpy as np

from tests.helpers import write

QUIET = {"libx265": {"x265-params": "log-level=none"}}


def moving(count, size=(48, 64)):
    """Frames that all differ, and that an encoder predicts from one another."""
    y, x = np.mgrid[: size[0], : size[1]]
    waves = [[np.sin((x + 2 * t) / 7), np.sin((y - t) / 5), np.sin((x + y + 3 * t) / 11)] for t in range(count)]
    return (128 + 100 * np.moveaxis(np.array(waves), 1, 3)).astype(np.uint8)


def write_video(path, frames, codec="libx264", options=None, pixels="yuv420p", rate=25, times=None, prepare=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = options or QUIET.get(codec, {})
    if codec == "libx265" and len(frames) <= 2:  # with B-frames, it would leave their decoding times uninitialized
        options = {**options, "bf": "0"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pixels
        if prepare:
            prepare(container, stream)
        for number, pixels_of_frame in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels_of_frame, "rgb24" if pixels_of_frame.ndim == 3 else pixels)
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def copy_packets(source, target, choose=list, shift=0):
    """Cuts or remuxes without encoding. The first chosen packet is shown at `-shift` frames."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(source)) as given, av.open(str(target), "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        packets = choose([packet for packet in given.demux(video=0) if packet.size])
        zero = packets[0].pts + shift * packets[0].duration
        for packet in packets:
            packet.pts, packet.dts, packet.stream = packet.pts - zero, packet.dts - zero, stream
            container.mux(packet)
    return target


def played(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_cameras(path, codec, lengths=(1, 7, 12, 9, 20), size=(24, 32), seed=0, **settings):
    """A dataset of two cameras, in which no two frames are alike. It has a shard for each episode or two."""
    frames = np.roll(moving(2 * sum(lengths), size), 5 * seed, axis=2)
    pairs = np.split(frames.reshape(-1, 2, *size, 3), np.cumsum(lengths)[:-1])
    episodes = [{"top": own[:, 0], "wrist": own[:, 1], "action": own[:, 0, 0, 0] / np.float32(3)} for own in pairs]
    video = {"keyframes": 4} if codec in ("h264", "av1") else {}
    return write(path, episodes, codecs={"top": codec, "wrist": codec}, **{"shard_size": 4000, **video, **settings})
