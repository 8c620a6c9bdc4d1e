"""Each message that docs/troubleshooting.md quotes is the one that its cause gives."""

import json
import pickle
import re
from pathlib import Path
from unittest import mock

import grain
import jax
import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from etils import epath

import pipeline
from pipeline import EpisodeSource, EpisodeWriter, Loader, Window, kernel
from tests import manual
from tests.helpers import coded, episodes, put, write, write_coded, write_videos

CAUSES = {}


def cause(heading):
    return lambda function: CAUSES.setdefault(heading, function)


def robot(lengths=(20, 30, 40), **settings):
    return write_coded("data/robot", lengths, size=(32, 32), **settings)


def convert(*arguments):
    raise SystemExit(episodes("convert", *arguments, "--workers", "1").err)


@cause("The files are not converted")
def unconverted():
    write_videos(Path("recordings"), 1, 1)
    EpisodeSource("recordings")


@cause("The dataset is on the Hugging Face Hub")
def hub_name():
    EpisodeSource("lerobot/pusht")


@cause("The dataset is unfinished")
def unfinished():
    writer = EpisodeWriter("data/robot")
    writer.write(coded(0, 5))
    writer.abort()
    EpisodeSource("data/robot")


@cause("The directory holds splits")
def splits():
    for split in ("train", "val"):
        write_coded(f"data/robot/{split}", [3])
    EpisodeSource("data/robot")


@cause("A shard is damaged")
def damaged():
    source = robot()
    (shard,) = Path("data/robot").glob("*.array_record")
    data = bytearray(shard.read_bytes())
    data[100_000] ^= 1
    shard.write_bytes(data)
    source[1]


@cause("An excluded id is unknown")
def unknown_id():
    Loader(robot(), 4, 8, exclude=[1])


@cause("A transform fails on one episode")
def failing_transform():
    def check(sample):
        if sample["level"] == 2:
            raise ValueError("bad action")
        return sample

    Loader(robot(), 4, 8, transforms=[check]).batch_at(0)


@cause("The dataset already exists")
def exists():
    robot()
    robot()


@cause("An episode does not match the first")
def other_shape():
    write("data/robot", [{"action": np.zeros((5, size), np.float32)} for size in (7, 6)])


@cause("The frames' shape is not stored")
def jasmine():
    Path("recordings").mkdir()
    writer = ArrayRecordWriter("recordings/0.array_record", "group_size:1")
    writer.write(pickle.dumps({"raw_video": bytes(16 * 64 * 64 * 3), "sequence_length": 16}))
    writer.close()
    convert("recordings", "--out", "data/videos")


@cause("Fields differ by one step")
def unaligned():
    np.savez("episode.npz", observation=np.zeros((101, 4)), action=np.zeros((100, 2)), reward=np.zeros(100))
    convert("episode.npz", "--out", "data/robot")


@cause("An input is damaged")
def truncated():
    write_videos(Path("recordings"), 1, 3)
    file = Path("recordings/part0.tfrecord")
    put(file, file.read_bytes()[:-100])
    convert("recordings", "--out", "data/videos")


@cause("Short episodes are left out")
def short():
    Loader(robot(), 25, 8)


@cause("No episode is long enough")
def all_short():
    Loader(robot(), 50, 8)


@cause("A field is unknown")
def unknown_field():
    Loader(robot(), 4, 8, fields=["actions"])


@cause("A text field is missing from the batch")
def text():
    Loader(robot(), 4, 8).batch_at(0)["title"]


@cause("`jax.jit` refuses the batch")
def text_in_jit():
    jax.jit(lambda batch: batch["action"])(Loader(robot(), 4, 8, fields=["action", "title"]).batch_at(0))


@cause("The hosts cannot share the batch")
def indivisible():
    Loader(robot(), 4, 8, shard_index=0, shard_count=3)


@cause("JAX does not know of the other ranks")
def ranks():
    with mock.patch.dict("os.environ", RANK="0", WORLD_SIZE="2"):
        Loader(robot(), 4, 8)


@cause("The state is of an earlier release's split")
def sorted_split():
    source = robot([5] * 12)
    then, now = (source.split({"train": 0.6, "test": 0.4}, order=order)["train"] for order in ("sorted", None))
    iter(Loader(now, 4, 8)).set_state(iter(Loader(then, 4, 8)).get_state())


@cause("Every step is a start, but nothing pads")
def no_pad():
    Window(1, offsets={"action": range(8)}, starts="all")


@cause("The channels come first")
def channels_first():
    source = write("data/robot", [{"image": np.zeros((5, 3, 64, 64), np.uint8)}])
    Loader(source, 4, 8, transforms=[pipeline.RandomCrop("image", 56)])


@cause("A mixture's sources disagree")
def mixture():
    sources = {name: write(name, [{"action": np.zeros((5, n), np.float32)}]) for name, n in (("arm", 7), ("aloha", 14))}
    Loader(pipeline.Mixture(sources), 4, 8)


@cause("Frames cannot be cached")
def cache_after_a_crop():
    transforms = [pipeline.RandomCrop("video", 24), pipeline.CacheFrames("frames")]
    Loader(robot(codecs={"video": "png"}), 4, 8, transforms=transforms)


@cause("A mask no longer fits")
def moved_steps():
    Loader(robot(), Window(4, pad="zero"), 8, transforms=[lambda s: {**s, "action": s["action"][::2] * 2}])


@cause("Timestamps do not fit the device")
def timestamps():
    source = write("data/robot", [{"time": 1.7e9 + np.arange(9) / 10}])
    Loader(source, 4, 8, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))


@cause("A state is refused")
def other_seed():
    source = robot()
    iter(Loader(source, 4, 8, seed=1)).set_state(Loader(source, 4, 8).iter_from(100).get_state())


@cause("The dataset has grown since the checkpoint")
def grown():
    state = Loader(robot(), 4, 8).iter_from(100).get_state()
    iter(Loader(robot([25], append=True), 4, 8)).set_state(state)


@cause("The loader was saved, not its iterator")
def loader_saved():
    pipeline.IteratorSave(Loader(robot(), 4, 8))


@cause("Grain's handler meets another host count")
def grain_handler():
    batches = iter(Loader(robot(), 4, 8))
    for host in range(2):
        put(Path(f"checkpoint/process_{host}-of-2.json"), json.dumps(batches.get_state()).encode())
    args = grain.checkpoint.CheckpointRestore(batches)
    grain.checkpoint.CheckpointHandler().restore(epath.Path("checkpoint"), args=args)


@cause("The checkpoint is another loader's")
def grain_state():
    theirs = grain.DataLoader(data_source=range(9), sampler=grain.samplers.IndexSampler(9, grain.sharding.NoSharding()))
    iter(Loader(robot(), 4, 8)).set_state(iter(theirs).get_state())


@cause("The native kernel is missing")
def no_kernel():
    kernel.warn_once_if_missing.cache_clear()
    with (
        mock.patch.object(kernel, "variants", lambda: [kernel.REFERENCE]),
        mock.patch.dict("os.environ", {kernel.SWITCH: ""}),
    ):
        Loader(robot(), 4, 8).batch_at(0)


PAGE = (manual.DOCS / "troubleshooting.md").read_text()
QUOTES = dict(re.findall(r"^### (.*)\n\n```text\n([^`]*(?:`[^`\n]+`[^`]*)*)```", PAGE, re.MULTILINE))


def test_every_quoted_message_has_a_cause():
    assert QUOTES.keys() == CAUSES.keys()
    assert len(QUOTES) == PAGE.count("```text")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("heading", CAUSES)
def test_the_cause_gives_the_quoted_message(heading, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((Exception, SystemExit)) as raised:
        CAUSES[heading]()
    message = str(raised.value) if raised.type is SystemExit else f"{raised.typename}: {raised.value}"
    if "It was raised on" in QUOTES[heading]:
        message = " ".join([message, *raised.value.__notes__])
    manual.assert_shows(" ".join(QUOTES[heading].split()), " ".join(message.split()) + "\n")
