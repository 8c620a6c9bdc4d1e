"""Trains a small next-frame predictor on every device of every host. Kill it and run it again: it carries on.

python examples/next_frame.py DATASET CHECKPOINTS [STEPS]

It needs the `examples` extra. The frames are the field `video`: convert with `--rename FIELD=video` if yours have
another name. For a dataset with splits, pass one of them, such as DATASET/train.
On several hosts, call jax.distributed.initialize() before main().
"""

import os
import signal
import sys
import threading

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pipeline

normalize = pipeline.Normalize("video", range=(-1, 1))
optimizer = optax.adam(1e-2)


def errors(params, video):
    """Each clip's squared error, when two convolutions predict every frame from the one before."""
    video = normalize(video)  # on the device, so only uint8 travels
    frames = hidden = video[:, :-1].reshape(-1, *video.shape[2:])
    for kernel, activation in zip(params, (jax.nn.relu, jnp.tanh), strict=True):
        hidden = activation(
            jax.lax.conv_general_dilated(hidden, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        )
    return jnp.mean(((frames + hidden).reshape(video[:, 1:].shape) - video[:, 1:]) ** 2, axis=(1, 2, 3, 4))


@jax.jit
def train_step(state, batch):
    loss, gradients = jax.value_and_grad(lambda params: errors(params, batch["video"]).mean())(state["params"])
    updates, moments = optimizer.update(gradients, state["moments"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, loss


@jax.jit
def evaluate(params, batch):
    return jnp.array([errors(params, batch["video"]).sum(where=batch["_valid"]), batch["_valid"].sum()])


def main(dataset, checkpoints, steps=200):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    splits = pipeline.EpisodeSource(dataset).split({"train": 0.8, "val": 0.2})
    common = {
        "window": 4,
        "global_batch_size": 8,
        "fields": ["video"],
        "sharding": NamedSharding(mesh, PartitionSpec("data")),
    }
    batches = iter(pipeline.Loader(splits["train"], transforms=[pipeline.RandomFlip("video")], **common))
    validation = pipeline.Loader(splits["val"], sampling="tile", shuffle=False, num_epochs=1, **common)

    def initial_state():
        channels = splits["train"].fields["video"].shape[-1]
        shapes = [(3, 3, channels, 16), (3, 3, 16, channels)]
        params = [0.1 * jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(shapes)]
        return {"params": params, "moments": optimizer.init(params)}

    state = jax.jit(initial_state, out_shardings=NamedSharding(mesh, PartitionSpec()))()
    preempted = threading.Event()
    if jax.process_count() == 1:  # otherwise JAX catches the signal, and has all hosts stop at the same step
        signal.signal(signal.SIGTERM, lambda *_: preempted.set())
    options = ocp.CheckpointManagerOptions(save_interval_steps=10, max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(os.path.abspath(checkpoints), options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            args = ocp.args.Composite(model=ocp.args.StandardRestore(state), data=pipeline.IteratorRestore(batches))
            state = manager.restore(done, args=args).model
        for step in range(done + 1, int(steps) + 1):
            state, loss = train_step(state, next(batches))
            print(f"step {step} loss {float(loss)!r}", flush=True)
            stopping = preempted.is_set() or manager.reached_preemption(step)
            args = ocp.args.Composite(model=ocp.args.StandardSave(state), data=pipeline.IteratorSave(batches))
            manager.save(step, args=args, force=stopping)
            if stopping:
                return

    error, windows = sum(jax.device_get(evaluate(state["params"], batch)) for batch in validation)
    print(f"validation loss {error / windows:.6f} over {windows:.0f} windows; {batches.stats()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
