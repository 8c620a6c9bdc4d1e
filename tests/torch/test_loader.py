"""`pipeline.torch.Loader` in one process."""

import contextlib
import io
import pickle
import threading
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import pipeline
from pipeline.chain.launchers import SWITCH
from tests.helpers import assert_same, take, write

torch = pytest.importorskip("torch")
Loader = pipeline.torch.Loader


def arrays(batch):
    assert all(isinstance(value, torch.Tensor) or value.dtype == object for value in batch.values())
    return {name: np.asarray(value) for name, value in batch.items()}


def codes(batches):
    return [batch["code"].tolist() for batch in batches]


@pytest.mark.parametrize(
    "options",
    [
        {"num_threads": 0, "seed": 3, "provenance": True, "fields": ["video", "title", "level"]},
        {"sampling": "window", "num_epochs": 1, "shard_index": 1, "shard_count": 2, "start_sample": 8},
        {"sampling": "stream", "transforms": [pipeline.ChannelsFirst("video"), pipeline.TimeMajor()]},
        {"goals": {"goal": pipeline.Goal("code", future=1)}, "transforms": [pipeline.RandomFlip("video")]},
    ],
)
def test_the_batches_are_the_numpy_loaders(long_enough, options):
    options = {**options, "exclude": None if "sampling" in options else long_enough.ids[:1]}
    ours, plain = Loader(long_enough, 3, 4, **options), pipeline.Loader(long_enough, 3, 4, **options)
    for found, expected in zip(take(ours, 9), take(plain, 9), strict=True):
        assert_same(arrays(found), expected)
    for found in (ours.batch_at(5), ours.dataset[5], next(ours.iter_from(5))):
        assert_same(arrays(found), plain.batch_at(5))
    assert ours.explain(5) == plain.explain(5) and ours.rows == plain.rows


def test_it_has_the_rest_of_a_loader(long_enough):
    ours, plain = (
        kind(long_enough, 3, 4, num_epochs=3).map(pipeline.Normalize("video")) for kind in (Loader, pipeline.Loader)
    )
    assert len(ours) == len(plain) == len(list(ours))
    assert_same(arrays(next(iter(pickle.loads(pickle.dumps(ours))))), plain.batch_at(0))
    assert_same(ours.stats("action")["action"].mean, plain.stats("action")["action"].mean)


@pytest.mark.parametrize("threads", [0, 2])
def test_an_alternate_of_them_gives_tensors(long_enough, threads):
    ours, plain = (
        pipeline.Alternate({str(length): kind(long_enough, length, 4, num_threads=threads) for length in (2, 3)})
        for kind in (Loader, pipeline.Loader)
    )
    assert_same(list(map(arrays, take(ours, 6))), take(plain, 6))


def test_tensors_share_the_arrays_memory_wherever_pytorch_can(long_enough, monkeypatch):
    loader = Loader(long_enough, 3, 4, fields=["code", "video"], num_threads=0)
    made = loader.chain.batch(0)
    code = made["code"] % 100
    made.update({name: code.astype(name) for name in ("bool", "uint16", "uint64", "float16", "complex64")})
    made.update(bfloat16=code.astype(ml_dtypes.bfloat16), transposed=made["video"].transpose(0, 1, 4, 2, 3))
    copied = {"reversed": code[:, ::-1], "read-only": np.broadcast_to(1, code.shape), "swapped": code.astype(">i4")}
    others = {"nested": {"code": code}, "text": code.astype(str)}
    monkeypatch.setattr(loader.chain, "batch", lambda sample: made.with_values(made | copied | others))
    batch = next(iter(loader))
    for name, array in (made | copied).items():
        assert batch[name].tolist() == array.tolist() and str(batch[name].dtype) == f"torch.{array.dtype.name}"
        assert (batch[name].data_ptr() == array.ctypes.data) == (name not in copied)
    assert batch["nested"]["code"].dtype == torch.int64 and batch["text"] is others["text"]


def test_a_kept_tensor_is_not_overwritten_and_a_changed_one_changes_no_other(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (9, 4, 128, 128, 3), np.uint8)
    source = write(tmp_path / "data", [{"video": video} for video in frames], codecs={"video": "raw"})
    window = pipeline.Window(2, pad="edge")
    plain, kept = pipeline.Loader(source, window, 4), []
    for step, batch in zip(range(60), Loader(source, window, 4, num_threads=2), strict=False):
        assert_same(arrays(batch), plain.batch_at(step))
        if step % 20 == 0:
            kept.append(batch["video"][1:])
        else:
            for tensor in batch.values():
                tensor.zero_()
    assert_same([tensor.numpy() for tensor in kept], [plain.batch_at(step)["video"][1:] for step in (0, 20, 40)])


def test_a_state_goes_through_torch_save_and_counts_only_what_was_handed_over(long_enough):
    loader = Loader(long_enough, 3, 4)
    expected, batches = codes(take(loader, 8)), iter(loader)
    for step in range(6):
        torch.save(loader.state_dict(), file := io.BytesIO())
        resumed = Loader(long_enough, 3, 4)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert resumed.state_dict() == loader.state_dict()
        next(iter(resumed))  # a look at the shapes must not use the position up
        assert codes(take(resumed, 2)) == expected[step : step + 2]
        next(batches)


def test_loading_moves_a_loop_that_has_begun_and_takes_a_numpy_iterators_state(long_enough):
    plain, loader = pipeline.Loader(long_enough, 3, 4), Loader(long_enough, 3, 4)
    batches = iter(loader)
    for _ in range(2):
        next(batches)
        loader.load_state_dict(plain.iter_from(7).get_state())
        assert codes(take(batches, 2)) == codes(take(plain.iter_from(7), 2))
    assert [row.sample for row in batches.explain()] == [32, 33, 34, 35]


def test_a_finite_loader_starts_over_once_a_resumed_loop_has_ended(long_enough):
    first, second = (Loader(long_enough, 3, 2, num_epochs=2) for _ in range(2))
    expected = codes(first)
    take(first, 2)
    second.load_state_dict(first.state_dict())
    assert codes(second) == expected[2:]
    first.load_state_dict(second.state_dict())
    assert codes(second) == expected and codes(first) == []


@pytest.mark.filterwarnings("ignore:torch.distributed is .*unavailable")
@pytest.mark.parametrize(("saved", "loaded"), [({"seed": 1}, {}), ({}, {"seed": 1})])
def test_a_distributed_checkpoint_of_another_order_is_refused(long_enough, tmp_path, saved, loaded):
    import torch.distributed.checkpoint as dcp

    dcp.save({"data": Loader(long_enough, 3, 4, **saved)}, checkpoint_id=tmp_path)
    with pytest.raises(pipeline.UsageError, match="seed"):
        dcp.load({"data": Loader(long_enough, 3, 4, **loaded)}, checkpoint_id=tmp_path)


def test_leaving_a_loop_ends_its_threads(long_enough):
    before, loader = set(threading.enumerate()), Loader(long_enough, 3, 4, num_threads=2)
    for _ in loader:
        assert set(threading.enumerate()) - before
        break
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("threads", [0, 2])
def test_batches_come_on_the_device(long_enough, threads):
    loader = Loader(long_enough, 3, 4, device="meta", fields=["video", "title"], num_threads=threads)
    for batch in (*take(loader, 3), loader.batch_at(0)):
        assert batch["video"].is_meta and batch["video"].shape == (4, 3, 8, 6, 3) and batch["title"].dtype == object


def test_a_gpus_copies_are_pinned_made_ahead_and_waited_for(long_enough, monkeypatch):
    """With stand-ins for CUDA's calls, so it shows only their order, their streams and their threads."""
    calls, gpu = [], torch.device("cuda:1")

    def noting(name, result=None):
        def note(*arguments, **keywords):
            calls.append((threading.current_thread() is threading.main_thread(), name, *arguments[1:], *keywords))
            return result or arguments[0]

        return note

    loader = Loader(long_enough, 3, 4, fields="code", num_threads=1, prefetch=2)
    loader.device, stream = gpu, mock.Mock(synchronize=noting("synchronize", True))
    monkeypatch.setattr(pipeline.torch.tensors, "_copy_stream", {gpu: stream}.get)
    monkeypatch.setattr(torch.cuda, "stream", {stream: contextlib.nullcontext()}.get)
    monkeypatch.setattr(torch.cuda, "current_stream", {gpu: "the model's stream"}.get)
    for name in ("pin_memory", "to", "record_stream"):
        monkeypatch.setattr(torch.Tensor, name, noting(name))
    with iter(loader) as batches:
        assert list(next(batches)) == ["code"]
    assert calls[:3] == [(False, "pin_memory"), (False, "to", gpu, "non_blocking"), (False, "synchronize")]
    assert [call[1:] for call in calls if call[0]] == [("record_stream", "the model's stream")]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"device": "gpu"}, "device='gpu'"),
        ({"device": "cuda:99"}, "device='cuda:99'"),
        ({"device": 1.5}, "device=1.5"),
        ({"sharding": object()}, "makes JAX arrays"),
        ({"shard_index": 1}, "both shard_index and shard_count"),
    ],
)
def test_what_cannot_work_is_refused_at_once(long_enough, options, problem):
    with pytest.raises(pipeline.UsageError, match=problem):
        Loader(long_enough, 3, 4, **options)


def test_a_launchers_rank_must_join_its_group_first(long_enough, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(pipeline.UsageError, match="one of 2 ranks.*init_process_group"):
        Loader(long_enough, 3, 4)
    assert Loader(long_enough, 3, 4, shard_index=1, shard_count=2).rows == range(2, 4)
    monkeypatch.setenv(SWITCH, "1")
    assert Loader(long_enough, 3, 4).rows == range(4)
