"""Reading from a loopback server that answers S3's range requests 30 ms late, with and without a cache."""

import asyncio
import contextlib
import dataclasses
import itertools
import mmap
import random
import re
from functools import cache, partial

from benchmarks import data, loaders
from benchmarks.harness import BATCH, SPAWN, WINDOW, apart, race
from benchmarks.scale import write
from benchmarks.video import SHAPES, size_name

LATENCY, LATE, LATE_SHARE = 0.030, 2.0, 0.01
_IN_FLIGHT = 256
_REQUEST = re.compile(rb"(\w+) /(\w+)/(\S+) .*?(?:range: bytes=(\d+)-(\d+).*?)?\r\n\r\n", re.DOTALL | re.IGNORECASE)


class _Connection(asyncio.Protocol):
    """Serves ranges of a folder's files. A full S3 server would take the cores that are being measured.

    Every bucket has the same files. In the one named "uneven", some answers are very late.
    """

    def __init__(self, content, counts):
        self._content, self._counts, self._received = content, counts, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, received):
        self._received += received
        if self._received.endswith(b"\r\n\r\n"):
            method, bucket, name, first, last = _REQUEST.match(self._received).groups()
            self._received = b""
            self._counts.value += bucket == b"cached" and name.endswith(b".array_record")
            delay = LATE if bucket == b"uneven" and random.random() < LATE_SHARE else LATENCY
            asyncio.get_running_loop().call_later(delay, self._answer, method, self._content(name), first, last)

    def _answer(self, method, whole, first, last):
        part = whole[int(first) : int(last) + 1] if first else whole
        status = "200 OK" if whole else "404 Not Found"
        if first and whole:
            status = (
                f"206 Partial Content\r\nContent-Range: bytes {int(first)}-{int(first) + len(part) - 1}/{len(whole)}"
            )
        if not self._transport.is_closing():
            self._transport.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(part)}\r\n\r\n".encode())
            self._transport.write(b"" if method == b"HEAD" else part)


def _serve(folder, pipe, counts):
    @cache
    def content(name):
        if not (folder / name.decode()).exists():  # opening a dataset asks whether it has a later commit
            return b""
        with open(folder / name.decode(), "rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    async def serve():
        connect = partial(_Connection, content, counts)
        server = await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0, backlog=4096)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def slow_store(folder):
    """Gives the port, and the number of requests for shards in the bucket named "cached"."""
    (ours, theirs), counts = SPAWN.Pipe(), SPAWN.RawValue("q")
    process = SPAWN.Process(target=_serve, args=(folder, theirs, counts))
    process.start()
    try:
        yield ours.recv(), counts
    finally:
        process.kill()
        process.join()


def ours(port, url="s3://even/raw", cache=None, **settings):
    import pipeline

    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "bench", "secret": "bench"}
    source = pipeline.EpisodeSource(url, storage_options=options, cache=cache, cache_size=cache and "4GiB")
    return pipeline.Loader(source, WINDOW, BATCH, **settings)


def bare_obstore(port, ranges):
    """The same requests in any order, with nothing checked or kept. It yields once per batch's worth."""
    import obstore

    keys = {"access_key_id": "bench", "secret_access_key": "bench", "region": "us-east-1"}
    store = obstore.store.S3Store(
        "even", endpoint=f"http://127.0.0.1:{port}", client_options={"allow_http": True}, **keys
    )
    loop, answers, coming = asyncio.new_event_loop(), asyncio.Semaphore(0), itertools.cycle(ranges)

    async def request():
        for name, start, stop in coming:
            await obstore.get_range_async(store, f"raw/{name}", start=start, end=stop)
            answers.release()

    async def one_batch():
        for _ in range(BATCH):
            await answers.acquire()

    requests = [loop.create_task(request()) for _ in range(_IN_FLIGHT)]
    try:
        while True:
            yield loop.run_until_complete(one_batch())
    finally:
        for task in requests:
            task.cancel()
        loop.run_until_complete(asyncio.wait(requests))


def latency(settings):
    # Rounds are long enough to drain what was fetched ahead while the others ran.
    settings = dataclasses.replace(settings, seconds=4 * settings.seconds)
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder, slow_store(folder) as (port, _):
            write(folder / "raw", shape, settings)
            contenders = {
                "ours": partial(ours, port),
                "ours, 1% of answers after 2 s": partial(ours, port, "s3://uneven/raw"),
                "bare obstore": partial(bare_obstore, port, apart(loaders.byte_ranges, folder / "raw", 100)),
            }
            title = f"S3 on loopback with 30 ms of latency, {size_name(shape)}"
            result = race(title, "frames", BATCH * WINDOW, contenders, settings)
        has_targets = shape == SHAPES[1] or None
        result.check(
            "speed / that of one request at a time", result.median("ours") / (WINDOW / LATENCY), has_targets and 60
        )
        result.compare("ours", "bare obstore", has_targets and 0.6)
        result.check("CPU per request, ms", result.rows["ours"]["cpu_ms"] / BATCH, at_most=has_targets and 0.5)
        result.compare("ours, 1% of answers after 2 s", "ours", has_targets and 0.75)
        yield result
    yield cached(settings)


def _first_epoch(port, cache):
    for _ in ours(port, "s3://cached/raw", cache, num_epochs=1):
        pass


def cached(settings):
    with data.scratch(settings.warm) as folder, slow_store(folder) as (port, requests):
        write(folder / "raw", SHAPES[1], settings)
        apart(_first_epoch, port, folder / "cache")
        requests.value = 0
        contenders = {
            "ours, through the cache": partial(ours, port, "s3://cached/raw", folder / "cache"),
            "ours, local": partial(loaders.ours, folder / "raw"),
        }
        result = race("Later epochs through a cache, 64x64x3", "frames", BATCH * WINDOW, contenders, settings)
    result.compare("ours, through the cache", "ours, local", 0.8)
    result.check("requests for shards", requests.value, at_most=0.5)
    return result
