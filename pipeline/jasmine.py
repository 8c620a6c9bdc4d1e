"""The data loader of Jasmine's trainers (github.com/p-doom/jasmine), over a converted dataset."""

from pipeline.base import arguments
from pipeline.base.cores import available_cores
from pipeline.files.paths import Paths
from pipeline.loading.loader import Loader
from pipeline.loading.video_paths import open_videos
from pipeline.ops.structure import Rename


def get_dataloader(
    array_record_paths: Paths,
    seq_len: int,
    global_batch_size: int,
    image_h: int,
    image_w: int,
    image_c: int,
    num_workers: int = 1,
    prefetch_buffer_size: int = 1,
    seed: int = 42,
) -> Loader:
    """An endless loader of this host's uint8 `videos`, and `actions` where stored.

        batches = iter(get_dataloader("data/coinrun/train", 16, 48, 64, 64, 3, num_workers=8))

    Args:
        array_record_paths: A converted directory, or all of its shards in any order.
        seq_len: The steps in a window.
        global_batch_size: The rows of all hosts together.
        image_h: The stored frames' height. It is checked; nothing is resized.
        image_w: Their width.
        image_c: Their number of channels.
        num_workers: Reading threads. It was sized for processes, so it can only raise the default.
        prefetch_buffer_size: Batches to make ahead for each worker. It too can only raise the default.
        seed: Decides the order and the starts. All hosts pass the same.
    """
    source = open_videos(array_record_paths, (image_h, image_w, image_c))
    workers = arguments.integer("num_workers", num_workers, 0)
    ahead = workers * arguments.integer("prefetch_buffer_size", prefetch_buffer_size, 0)
    loader = Loader(
        source,
        arguments.integer("seq_len", seq_len, 1),
        global_batch_size,
        seed=seed,
        fields=[name for name in ("video", "actions") if name in source.fields],
        transforms=[Rename({"video": "videos"})],
    )
    loader.num_threads = max(loader.num_threads, min(workers, available_cores()))
    loader.prefetch = max(loader.prefetch, loader.num_threads, ahead)
    return loader
