"""`get_dataloader`, the call of the tf.data loader that this package replaces."""

from pipeline.base import arguments
from pipeline.files.paths import Paths
from pipeline.loading.iterator import LoaderIterator
from pipeline.loading.loader import Loader
from pipeline.loading.sequence import LoaderSequence
from pipeline.loading.video_paths import open_videos
from pipeline.ops.normalize import Normalize


def get_dataloader(
    paths: Paths,
    seq_len: int,
    global_batch_size: int,
    image_h: int,
    image_w: int,
    image_c: int,
    shuffle_buffer_size: int = 10,
    num_parallel_calls: int = -1,
    seed: int = 42,
) -> LoaderIterator:
    """An endless iterator of float32 arrays (this host's rows, seq_len, H, W, C) in [0, 1].

        videos = next(pipeline.get_dataloader("data/videos", 16, 32, 90, 160, 3))

    Args:
        paths: A converted directory, or all of its shards in any order.
        seq_len: The steps in a window.
        global_batch_size: The rows of all hosts together.
        image_h: The stored frames' height. It is checked; nothing is resized.
        image_w: Their width.
        image_c: Their number of channels.
        shuffle_buffer_size: 0 keeps the episodes in order, and any other value shuffles them all.
        num_parallel_calls: Reading threads, or -1 to suit the machine.
        seed: Decides the order and the starts. All hosts pass the same.
    """
    threads = arguments.integer("num_parallel_calls", num_parallel_calls, -1)
    loader = Loader(
        open_videos(paths, (image_h, image_w, image_c)),
        arguments.integer("seq_len", seq_len, 1),
        global_batch_size,
        seed=seed,
        fields=["video"],
        shuffle=arguments.integer("shuffle_buffer_size", shuffle_buffer_size) != 0,
        transforms=[Normalize("video")],
        num_threads=None if threads == -1 else threads,
    )
    return LoaderIterator(LoaderSequence(loader, 0), "video")
