"""Servers on loopback whose answers the tests can delay, refuse, cut short and drop."""

import contextlib
import logging
import socket
import threading
import time
from pathlib import Path

from werkzeug.serving import make_server
from werkzeug.utils import send_from_directory
from werkzeug.wrappers import Request, Response


class Server:
    """Serves a WSGI application. `hook(request)` may block, and returns None or a fault:

    a status such as "503 SlowDown", a `Response`, "drop" (no answer), "cut" (half of the body, then the connection
    ends), "short" (half of the body, with a length to match), "whole" (Range is ignored) or "unsized" (that, and no
    length either).
    """

    def __init__(self, application):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self._application, self._one_at_a_time = application, threading.Lock()
        self._http = make_server("127.0.0.1", 0, self, threaded=True)
        self._http.socket.listen(1024)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.options = {"endpoint_url": self.url, "key": "test-key", "secret": "test-secret"}
        self.reset()

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def reset(self):
        self.hook, self.requests = lambda request: None, []

    def on_shards(self, hook):
        self.hook = lambda request: hook() if is_for_a_shard(request) else None

    @property
    def ranges(self):
        """The (path, start, stop) of each request for a part of a shard."""
        return [(request.path, *request.range.ranges[0]) for request in self.requests.copy() if is_for_a_shard(request)]

    def __call__(self, environment, respond):
        request = Request(environment, populate_request=False)
        self.requests.append(request)
        return self.answer(self.hook(request), environment)(environment, respond)

    def answer(self, fault, environment):
        if isinstance(fault, Response):
            return fault
        if fault == "drop":
            with contextlib.suppress(OSError):
                environment["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return Response()
        if fault and fault[0].isdigit():
            return Response(f"<Error><Code>{fault[4:]}</Code><Message>no</Message></Error>", fault)
        if fault in ("whole", "unsized"):
            environment = {name: value for name, value in environment.items() if name != "HTTP_RANGE"}
        with self._one_at_a_time:  # moto is not thread-safe
            answer = Response.from_app(self._application, environment, buffered=True)
        body = answer.get_data()
        if fault in ("cut", "short"):
            answer.set_data(body[: len(body) // 2])
            answer.content_length = len(body) if fault == "cut" else len(body) // 2
        if fault == "unsized":
            answer.response = iter([body])
            del answer.headers["Content-Length"]
        return answer


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_for_a_shard(request):
    return request.path.endswith(".array_record") and request.range is not None


def s3():
    from moto.server import create_backend_app

    return Server(create_backend_app("s3"))


def files(folder):
    """A web server. To an S3 client that only reads, each subfolder is a bucket."""

    @Request.application
    def application(request):
        path = Path(folder, request.path.lstrip("/"))
        if path.is_dir():
            return Response("".join(f'<a href="{child.name}">' for child in path.iterdir()), mimetype="text/html")
        return send_from_directory(folder, request.path.lstrip("/"), request.environ)

    return Server(application)
