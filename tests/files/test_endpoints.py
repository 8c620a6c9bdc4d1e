"""Outages, credentials and connections, against servers on loopback."""

import asyncio
import contextlib
import http.server
import importlib.util
import threading
import time
from unittest import mock

import pytest
from werkzeug.wrappers import Response

import pipeline
from pipeline.base.errors import OutageError
from pipeline.files import background, retry
from pipeline.files.clients import pools, s3
from pipeline.files.paths import locate
from pipeline.files.remote import RangeFailure, read_ranges
from tests.files.servers import until

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

ONLY_FSSPEC_HAS = {"s3_additional_kwargs": {"ACL": "private"}}


class KeepAlive(http.server.BaseHTTPRequestHandler):
    """Every range of every file is "0123"."""

    protocol_version, wbufsize = "HTTP/1.1", -1

    def handle(self):
        self.server.open.add(self)
        self.server.connections.append(self)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.open.remove(self)

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.hook(self.path)
        self.send_response(206)
        self.send_header("Content-Range", "bytes 0-3/4")
        self.send_header("Content-Length", "4")
        self.end_headers()
        self.wfile.write(b"0123")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    """Unlike `web`, it keeps connections open."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        server.socket.listen(1024)
        server.open, server.connections, server.paths, server.hook = set(), [], [], bool
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.options = {"endpoint_url": server.url, "anon": True}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def digits(tmp_path):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket" / "digits").write_bytes(b"0123456789")
    return "s3://bucket/digits"


@pytest.fixture
def no_botocore(monkeypatch):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "botocore" else real(name))


def reads(file, count):
    return background.BackgroundJob(lambda: read_ranges([(file, 0, 4)] * count, background.next_turn()))


def test_idle_connections_are_bounded_for_all_buckets_together(server, monkeypatch, no_botocore):
    monkeypatch.setattr(pools, "MOST_IDLE", 32)
    together = threading.Barrier(32, timeout=30)
    server.hook = lambda path: together.wait()
    for number in range(4):
        answers = reads(locate(f"s3://bucket{number}/a", server.options), 32).result()
        assert list(map(bytes, answers)) == [b"0123"] * 32
    until(lambda: len(server.open) <= 32)


def test_clients_are_bounded_and_one_that_was_dropped_is_built_again(server, monkeypatch):
    monkeypatch.setattr(pools, "MOST_POOLS", 2)
    monkeypatch.setattr(pools, "_by_process", type(pools._by_process)(pools._Pools))
    files = [locate(f"{server.url}/a?sig={number}") for number in range(6)]
    assert [file.read(0, 4) for file in files * 2] == [b"0123"] * 12
    until(lambda: len(server.open) <= 2)


@pytest.mark.parametrize("folder", ["/a/{}?sig=a%2Fb", "/a%20b%2B/{}", "/a%2Fb/{}?sig=1", "/get?sig=1&path=a/{}"])
def test_the_files_of_a_folder_share_connections_and_keep_their_urls(server, folder):
    top = locate(server.url + folder.replace("/{}", ""))
    assert [(top / str(number)).read(0, 4) for number in range(40)] == [b"0123"] * 40
    assert server.paths == [folder.format(number) for number in range(40)]
    assert len(server.connections) < 20


def test_a_request_that_is_no_longer_wanted_keeps_its_connection(server, gate, monkeypatch):
    monkeypatch.setattr("pipeline.files.remote._GRACE", 60)
    file = locate(f"{server.url}/a")
    file.read(0, 4)
    server.hook = lambda path: gate.wait()
    job = reads(file, 1)
    until(lambda: len(server.paths) == 2)
    job.cancel()
    with pytest.raises(InterruptedError):
        job.result()
    gate.set()
    background.run(lambda: asyncio.sleep(0.1))
    assert server.connections[-1] in server.open


def test_a_silent_store_holds_up_no_other(server, gate, no_botocore):
    server.hook = lambda path: "silent" in path and gate.wait()
    job = reads(locate("s3://silent/a", server.options), 600)
    until(lambda: len(server.paths) >= 200)
    assert len(reads(locate("s3://sound/a", server.options), 100).result()) == 100
    assert not job.has_ended and sum("silent" in path for path in server.paths) <= background.MOST_REQUESTS
    job.cancel()


def test_a_read_of_many_ranges_ends_with_the_first_that_gives_up(web, digits, monkeypatch):
    monkeypatch.setenv(retry.SWITCH, "0")
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.1)
    file = locate(digits, web.options)
    file.read(0, 4)
    web.hook = lambda request: "503 SlowDown"
    with pytest.raises(RangeFailure) as caught:
        reads(file, 5000).result()
    assert isinstance(caught.value.__cause__, OutageError)
    assert len(web.requests) <= 3 * background.MOST_REQUESTS


@pytest.mark.parametrize(("asked_ago", "failing_for", "goes_on"), [(99, 99, False), (99, 1, True), (1, 99, True)])
def test_waiting_for_a_failing_store_counts_as_trying(asked_ago, failing_for, goes_on):
    attempts = retry.Attempts(time.monotonic() - asked_ago)
    attempts.note_outage(time.monotonic() - failing_for)
    assert asyncio.run(attempts.pause("down")) == goes_on


@pytest.mark.parametrize("header", [{"Last-Modified": "2020-01-01T00:00:00Z"}, {"Content-Disposition": "a; b=café"}])
def test_a_file_with_headers_that_obstore_rejects_goes_to_fsspec_once(web, header):
    web.hook = lambda request: Response(b"01", 206, {"Content-Range": "bytes 0-1/2", **header})
    file = locate(f"{web.url}/a")
    assert [file.read(0, 2) for _ in range(3)] == [b"01"] * 3
    assert len(web.requests) == 1 + 3


@pytest.mark.parametrize("more", [{}, {"allow_redirects": True}], ids=["obstore", "fsspec"])
def test_a_header_that_cannot_be_sent_is_refused_at_once_and_not_shown(web, more):
    with pytest.raises((OSError, pipeline.UsageError)) as caught:
        locate(f"{web.url}/a", {"headers": {"Authorization": "Bearer hunter22\n"}, **more}).read(0, 2)
    assert not isinstance(caught.value, OutageError) and "hunter22" not in str(caught.value)


def test_a_circle_of_redirects_is_no_outage(web):
    web.hook = lambda request: Response(status=302, headers={"Location": "/a"})
    with pytest.raises(OSError, match="redirect") as caught:
        locate(f"{web.url}/a").read(0, 2)
    assert not isinstance(caught.value, OutageError)


def test_a_failed_look_up_of_the_region_is_made_again(web, digits):
    look_ups = iter(["503 SlowDown", "drop", Response(status=403, headers={"x-amz-bucket-region": "eu-west-3"})])

    def hook(request):
        if request.path == "/bucket":
            return next(look_ups)
        return None if "/eu-west-3/" in request.headers["Authorization"] else "400 AuthorizationHeaderMalformed"

    web.hook = hook
    assert locate(digits, web.options).read(0, 2) == b"01"


@pytest.fixture
def log_in(tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    return lambda key: (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=x\n")


@pytest.mark.parametrize("more", [{}, ONLY_FSSPEC_HAS], ids=["obstore", "fsspec"])
@pytest.mark.parametrize("refusal", ["400 ExpiredToken", "403 AccessDenied"])
def test_renewed_keys_are_read_after_a_refusal(web, digits, log_in, refusal, more):
    file = locate(digits, {"endpoint_url": web.url, **more})
    log_in("OLD")
    file.read(0, 4)
    web.hook = lambda request: refusal if "=OLD/" in request.headers.get("Authorization", "") else None
    with pytest.raises(PermissionError):
        file.read(0, 4)
    log_in("NEWER")
    assert list(map(bytes, reads(file, 8).result())) == [b"0123"] * 8


def test_a_routine_refusal_costs_one_request_and_no_look_up(web, digits, log_in):
    log_in("OLD")
    web.hook = lambda request: "403 AccessDenied"
    with mock.patch.object(s3, "connect", wraps=s3.connect) as connect:
        for _ in range(3):
            with pytest.raises(PermissionError):
                locate(digits, {"endpoint_url": web.url}).read()
    assert (len(web.requests), connect.call_count) == (3, 1)


@pytest.mark.parametrize("has_botocore", [True, False])
@pytest.mark.parametrize("token", [None, "own"])
def test_given_keys_go_with_their_own_token_only(web, digits, monkeypatch, request, has_botocore, token):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "other")
    if not has_botocore:
        request.getfixturevalue("no_botocore")
    locate(digits, {**web.options, "token": token}).read(0, 2)
    assert web.requests[0].headers.get("x-amz-security-token") == token
    assert "Credential=test-key/" in web.requests[0].headers["Authorization"]


def test_s3fs_makes_one_request_for_a_range(web, digits):
    assert locate(digits, {**web.options, **ONLY_FSSPEC_HAS}).read(2, 3) == b"234"
    assert [request.method for request in web.requests] == ["GET"]
