"""Reading through the S3 client from a loopback server that answers every request 30 ms late."""

import os
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks import data
from benchmarks.harness import BATCH, WINDOW, race
from benchmarks.scale import write
from benchmarks.video import SHAPES

LATENCY = 0.030


class SlowStore(ThreadingHTTPServer):
    """Serves ranges of a folder's files. A full S3 server would take the cores that are being measured."""

    request_queue_size = 1024

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.lock, self.in_flight, self.seen = folder, threading.Lock(), 0, []

    def handle_error(self, request, client_address):
        pass  # a contender that ends drops its connections


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer(200, (self.server.folder / self.path.lstrip("/")).stat().st_size)

    def do_GET(self):
        with self.server.lock:
            self.server.in_flight += 1
            self.server.seen.append(self.server.in_flight)
        time.sleep(LATENCY)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with open(self.server.folder / self.path.lstrip("/"), "rb") as file:
            size = min(last + 1, os.fstat(file.fileno()).st_size) - first
            self._answer(206, size)
            self.connection.sendfile(file, first, size)
        with self.server.lock:
            self.server.in_flight -= 1

    def _answer(self, status, size):
        self.send_response(status)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def log_message(self, *arguments):
        pass


def ours(port):
    import pipeline

    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "bench", "secret": "bench"}
    return pipeline.Loader(pipeline.EpisodeSource("s3://bucket/raw", storage_options=options), WINDOW, BATCH)


def latency(settings):
    for shape in SHAPES:
        with data.scratch(settings.warm) as folder, SlowStore(folder) as server:
            write(folder / "bucket" / "raw", shape, settings)
            threading.Thread(target=server.serve_forever, daemon=True).start()
            title = f"S3 on loopback with 30 ms of latency, {'x'.join(map(str, shape))}"
            result = race(title, "frames", BATCH * WINDOW, {"ours": partial(ours, server.server_port)}, settings)
            server.shutdown()
        result.check("speed / that of one request at a time", result.median("ours") / (WINDOW / LATENCY))
        result.check("requests in flight, most", max(server.seen), at_least=32)
        result.check("requests in flight, median", sorted(server.seen)[len(server.seen) // 2], at_least=32)
        yield result
