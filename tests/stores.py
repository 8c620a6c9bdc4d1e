"""A directory and a bucket that show each request to a test before it lands. They know nothing of datasets."""

import builtins
import contextlib
import fcntl
import functools
import http.client
import io
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import s3fs
from werkzeug.wrappers import Request as WebRequest
from werkzeug.wrappers import Response

from tests.files import servers
from tests.helpers import files_of
from tests.interleaving import Killed

LOSE_ANSWER = "drop"


class Request(NamedTuple):
    text: str
    writes: bool
    land: Callable[[], None]  # carries it out now, whatever became of its sender


class Store:
    """While `watching(hook)`, each request waits for `hook(request)`, whose own requests pass unseen.

    A hook may raise `Killed`, or return `LOSE_ANSWER` so that the request does not land and its sender hears nothing.
    """

    _hook = None

    @contextlib.contextmanager
    def watching(self, hook):
        self._hook, self._failures = hook, []
        try:
            yield
        finally:
            self._hook = None
            if self._failures:
                raise self._failures[0]

    def _show(self, request):
        hook, self._hook = self._hook, None
        try:
            return hook(request) if hook else None
        except Exception as failure:  # the code under test must not get to handle it
            self._failures.append(failure)
        finally:
            self._hook = hook


class Directory(Store):
    """As on a mount whose locks bind one host only, which is worse than one that says that it has none."""

    options = None

    def __init__(self, root, monkeypatch):
        self._root, self._numbers = str(root), itertools.count()
        monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        for name in ("replace", "link", "remove", "unlink", "rmdir", "mkdir"):
            monkeypatch.setattr(os, name, self._shown(getattr(os, name), True))
        for name in ("stat", "listdir"):
            monkeypatch.setattr(os, name, self._shown(getattr(os, name), False))
        monkeypatch.setattr(builtins, "open", self._shown(open, False))
        monkeypatch.setattr(shutil, "rmtree", self._shown(shutil.rmtree, True))

    def _shown(self, operation, writes):
        def land(arguments, keywords):
            with contextlib.suppress(OSError):
                operation(*arguments, **keywords)

        @functools.wraps(operation)
        def shown(*arguments, **keywords):
            if self._hook and arguments and str(arguments[0]).startswith(self._root):
                text = f"{operation.__name__}{arguments}"
                self._show(Request(text, writes, functools.partial(land, arguments, keywords)))
            return operation(*arguments, **keywords)

        return shown

    def new_place(self):
        return f"{self._root}/{next(self._numbers)}"

    def sizes(self, place):
        return {name: len(data) for name, data in files_of(Path(place)).items()}


class Bucket(Store):
    """moto's S3 server, or the one at TEST_S3 (as in "127.0.0.1:9000"), with the keys of `servers.Server`."""

    def __init__(self):
        self._address = os.environ.get("TEST_S3")
        self.server = servers.Server(_forwarding_to(self._address)) if self._address else servers.s3()
        self._name, self._numbers = f"races-{os.urandom(4).hex()}", itertools.count()

    @property
    def options(self):
        """Requests that nobody watches go straight to the server, which is faster."""
        direct = {"endpoint_url": f"http://{self._address}"} if self._address and not self._hook else {}
        return {**self.server.options, **direct}

    def __enter__(self):
        self.server.__enter__()
        self._files = s3fs.S3FileSystem(**self.options, use_listings_cache=False)
        self._files.mkdir(self._name)
        self.server.hook = self._on_request
        return self

    def __exit__(self, *error):
        self.server.__exit__()

    def _on_request(self, request):
        self.server.requests.clear()
        body, environment = request.get_data(), request.environ
        environment["wsgi.input"] = io.BytesIO(body)

        def land():
            self.server.answer(None, {**environment, "wsgi.input": io.BytesIO(body)})

        try:
            return self._show(Request(f"{request.method} {request.url}", request.method not in ("GET", "HEAD"), land))
        except Killed:  # nothing that the sender does now has any effect
            return "400 Killed"

    def new_place(self):
        return f"s3://{self._name}/{next(self._numbers)}"

    def sizes(self, place):
        found = self._files.find(place, detail=True)
        return {key.removeprefix(f"{place.removeprefix('s3://')}/"): about["size"] for key, about in found.items()}


def _forwarding_to(address):
    @WebRequest.application
    def application(request):
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            connection.request(request.method, request.environ["RAW_URI"], request.get_data(), dict(request.headers))
            answer = connection.getresponse()
            response = Response(answer.read(), answer.status)
        response.headers.update([pair for pair in answer.getheaders() if pair[0].lower() != "transfer-encoding"])
        return response

    return application
