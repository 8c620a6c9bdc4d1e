"""One process of a jax.distributed job on loopback."""

import contextlib
import faulthandler
import functools
import itertools
import json
import os
import runpy
import socket
import sys
import time
import traceback

import jax

from tests.helpers import ROOT, digest, write


def main(address, count, index, devices, task, *arguments):
    # Without waiting for the other processes, as an ordinary exit would.
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(1))
    faulthandler.dump_traceback_later(150, exit=True)
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiling would take most of a job's time
    jax.config.update("jax_num_cpu_devices", int(devices) // int(count))
    if int(index):
        wait_for(address)
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=int(count),
        process_id=int(index),
        cluster_detection_method="deactivate",
    )
    if task == "train":
        runpy.run_path(str(ROOT / "examples" / "next_frame.py"))["main"](*arguments)
    elif task == "append":
        print("RESULT", json.dumps(around_an_append(*arguments)))
    else:
        print("RESULT", json.dumps(stream(task, *arguments)))


def wait_for(address):
    """JAX pauses for seconds if the coordinator is not there at its first attempt."""
    host, port = address.split(":")
    while True:
        with contextlib.suppress(ConnectionError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.02)


def make_loader(path, **settings):
    import pipeline

    transforms = [pipeline.RandomCrop("video", 4), pipeline.Cast(["code", "level"], "int32")]
    return pipeline.Loader(
        pipeline.EpisodeSource(path), pipeline.Window(4, pad="edge"), 8, transforms=transforms, **settings
    )


def stream(task, path, checkpoints):
    import grain
    import numpy as np
    import orbax.checkpoint as ocp
    import orbax.checkpoint.experimental.v1 as v1
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    import pipeline

    devices = np.array(jax.devices())
    layouts = {
        "data": (Mesh(devices, ("data",)), PartitionSpec("data")),
        "permuted": (Mesh(devices[[2, 0, 3, 1]], ("data",)), PartitionSpec("data")),
        "model": (Mesh(devices.reshape(2, 2), ("model", "data")), PartitionSpec("data")),
        "time": (Mesh(devices.reshape(2, 2), ("data", "time")), PartitionSpec("data", "time")),
    }

    gathers = {mesh: jax.jit(dict, out_shardings=NamedSharding(mesh, PartitionSpec())) for mesh, _ in layouts.values()}

    def whole(batch, mesh):
        return digest(jax.device_get(gathers[mesh](batch)))

    result = {}
    for name, (mesh, spec) in layouts.items():
        loader = make_loader(path, sharding=NamedSharding(mesh, spec))
        iterator = iter(loader)
        if jax.process_index() == 0:  # alone, which would hang if `next` held a collective
            next(iter(loader))
        result[name] = {"rows": list(loader.rows), "batches": [whole(next(iterator), mesh) for _ in range(2)]}

    model = jax.jit(lambda: jax.numpy.arange(4), out_shardings=NamedSharding(mesh, PartitionSpec()))()
    iterators = {name: iter(loader) for name in ("ours", "v1", "ours from grain's")}
    with ocp.CheckpointManager(f"{checkpoints}/v0") as manager:
        if task == "save":
            saving = {"data": pipeline.IteratorSave(iterator), "grain": grain.checkpoint.CheckpointSave(iterator)}
            manager.save(2, args=ocp.args.Composite(model=ocp.args.StandardSave({"w": model}), **saving))
            v1.save_checkpointables(f"{checkpoints}/v1", {"data": iterator})
            next(iterator)
            manager.wait_until_finished()
            iterators["grain"] = iter(loader)
            manager.restore(2, args=ocp.args.Composite(grain=grain.checkpoint.CheckpointRestore(iterators["grain"])))
    with ocp.CheckpointManager(f"{checkpoints}/v0") as manager:
        restoring = {
            "data": pipeline.IteratorRestore(iterators["ours"]),
            "grain": pipeline.IteratorRestore(iterators["ours from grain's"]),
        }
        restored = manager.restore(
            2, args=ocp.args.Composite(model=ocp.args.StandardRestore({"w": model}), **restoring)
        )
    v1.load_checkpointables(f"{checkpoints}/v1", {"data": iterators["v1"]})
    if task == "save":
        result["elsewhere"] = saved_without_process_0(loader, checkpoints)
    result["weights"] = jax.device_get(restored.model["w"]).tolist()
    result["resumed"] = {name: [whole(next(it), mesh) for _ in range(2)] for name, it in iterators.items()}
    return result


def around_an_append(path):
    """Each process in turn builds its loader first, and in turn has the older episodes."""
    from jax._src.distributed import global_state

    import pipeline

    index, barriers, results = jax.process_index(), itertools.count(), []

    def in_turn(first, action):
        for turn in (first, 1 - first):
            if turn == index:
                action()
            global_state.client.wait_at_barrier(f"turn {next(barriers)}", 100_000)

    def build(source):
        try:
            results.append(len(pipeline.Loader(source, 1, 2).rows))
        except pipeline.UsageError as error:
            results.append(str(error))

    old = pipeline.EpisodeSource(path)
    in_turn(0, lambda: None)
    in_turn(0, lambda: index or write(path, [{"x": [9]}], append=True))
    new = pipeline.EpisodeSource(path)
    for first, sources in ((0, (old, new)), (1, (old, new)), (0, (old, new.select(range(3)))), (0, (new, new))):
        in_turn(first, functools.partial(build, sources[index]))
    return results


def saved_without_process_0(loader, checkpoints):
    """The sample that comes back from a disk per host, and from a save in which process 1 alone takes part."""
    import orbax.checkpoint as ocp

    import pipeline

    index, samples = jax.process_index(), []
    ways = {f"disk of {index}": {"primary_host": None}}
    if index == 1:
        ways["alone"] = {"primary_host": 1, "active_processes": {1}, "barrier_sync_key_prefix": "alone"}
    for folder, settings in ways.items():
        os.makedirs(f"{checkpoints}/{folder}")
        processes = ocp.options.MultiprocessingOptions(**settings)
        options = ocp.CheckpointManagerOptions(multiprocessing_options=processes, create=False)
        with ocp.CheckpointManager(f"{checkpoints}/{folder}", options=options) as manager:
            manager.save(3, args=ocp.args.Composite(data=pipeline.IteratorSave(loader.iter_from(3))))
            manager.wait_until_finished()
            samples.append(manager.restore(3, args=ocp.args.Composite(data=pipeline.IteratorRestore())).data["sample"])
    return samples
