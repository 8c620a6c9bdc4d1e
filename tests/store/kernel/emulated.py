"""The variants of a kernel that runs in another process, such as driver.c under qemu, as executors."""

import atexit
import functools
import shlex
import struct
import subprocess

import numpy as np

from pipeline.store.read.plan import RecordRead


def executors(command):
    return variants(command, execute)


def converters_to_rgb(command):
    return variants(f"{command} pictures", to_rgb)


def variants(command, call):
    process = subprocess.Popen(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    names = process.stdout.readline().decode().split()
    assert names, f"{command} did not start"
    return {name: functools.partial(call, process, number) for number, name in enumerate(names)}


def execute(process, variant, plan, extents, out):
    parts, keys = [variant, len(plan.shards), plan.groups, plan.entries, plan.shards, len(extents.ordered)], []
    for extent in extents.ordered:  # the other process has none of our descriptors
        memory = extent.memory
        if memory is None:
            memory = np.fromfile(f"/proc/self/fd/{extent.descriptor}", np.uint8)
        parts += [extent.file, extent.start, extent.start + len(memory), -1, memory]
    parts.append(len(plan.reads))
    for read in plan.reads:
        if isinstance(read, RecordRead):
            parts += [read.records, len(read.records), out[read.key].nbytes, out[read.key]]
            keys.append(read.key)
            continue
        parts += [None, read.group, read.steps.shape[1], read.zero_pad, read.steps, len(read.targets)]
        for target in read.targets:
            parts += [target.offset, target.size, target.scaling, out[target.key]]
            keys.append(target.key)
    process.stdin.write(b"".join(map(encoded, parts)))
    process.stdin.flush()
    answer = np.frombuffer(process.stdout.read(8 + 16 * len(plan.shards)), np.int64)
    for key in keys:
        out[key].reshape(-1).view(np.uint8)[:] = np.frombuffer(process.stdout.read(out[key].nbytes), np.uint8)
    statuses = answer[1:].reshape(-1, 2).tolist()
    return int(answer[0]), [(row, code, position) for row, (code, position) in enumerate(statuses) if code]


def to_rgb(process, variant, by, y, u, v, out):
    parts = [variant, np.array(by, np.int16), y.shape[1]]
    for plane in (y, u, v, out):
        parts += [plane, len(plane), plane[0].size]
    process.stdin.write(b"".join(map(encoded, parts)))
    process.stdin.flush()
    out[...] = np.frombuffer(process.stdout.read(out.size), np.uint8).reshape(out.shape)


def encoded(part):
    if isinstance(part, np.ndarray):
        return struct.pack("q", part.nbytes) + part.tobytes()
    return struct.pack("q", -1 if part is None else part)
