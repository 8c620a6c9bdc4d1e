"""Web servers, FTP and fsspec's other file systems."""

import logging
import pickle
import threading
import traceback

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from werkzeug.wrappers import Response

import converters
import pipeline
from pipeline.files import redaction
from pipeline.files.clients import failures, filesystems, objects
from pipeline.files.paths import locate
from tests.helpers import assert_same, coded, everything, write_coded

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

both_clients = pytest.mark.parametrize("options", [{}, {"allow_redirects": True}], ids=["obstore", "fsspec"])
STEPS = np.tile(np.arange(2, 6), (8, 1))


@pytest.fixture
def local(tmp_path):
    return write_coded(tmp_path / "data", [9] * 8)


def windows(source):
    return source.gather(np.arange(8), {"video": STEPS, "action": STEPS})


@both_clients
@pytest.mark.parametrize("manner", [None, "whole", "unsized"])
def test_small_files_are_right_from_any_web_server(web, local, options, manner):
    web.hook = lambda request: manner
    assert_same(windows(pipeline.EpisodeSource(f"{web.url}/data", storage_options=options))[0], windows(local)[0])


@both_clients
def test_a_server_that_ignores_range_is_named_as_the_cause(web, local, monkeypatch, options):
    for module in (objects, filesystems):
        monkeypatch.setattr(module, "LARGEST_WITHOUT_RANGES", 10_000)
    web.hook = lambda request: "whole"
    with pytest.raises(OSError, match="ignores Range"):
        pipeline.EpisodeSource(f"{web.url}/data", storage_options=options).read(3)


@both_clients
def test_a_file_without_a_size_does_not_seem_empty(web, tmp_path, options):
    np.save(tmp_path / "a.npy", coded(0, 5)["video"])
    web.hook = lambda request: "unsized"
    with pytest.raises(OSError, match="gives no size"):
        locate(f"{web.url}/a.npy", options).stat()


@both_clients
def test_a_refusal_or_an_outage_is_not_called_absence(web, local, options):
    file, faults = locate(f"{web.url}/data/manifest.json", options), iter(["503 Down", "drop", "503 Down", "drop"])
    web.hook = lambda request: next(faults, None)
    assert file.stat().size == locate(f"{local.path}/manifest.json").stat().size
    assert (file.parent / "absent").stat() is None
    web.hook = lambda request: "403 Forbidden"
    with pytest.raises(PermissionError, match="refused"):
        file.stat()


def test_a_page_of_links_has_its_files_sizes(web, local):
    def sizes(folder):
        return {name: stat.size for name, stat in locate(folder).children().items()}

    assert sizes(f"{web.url}/data") == sizes(local.path)


@both_clients
def test_secrets_in_a_url_reach_the_server_and_nothing_else(web, tmp_path, options):
    def guard(request):
        is_known = request.authorization and request.authorization.password == "hunter@2x"
        return None if is_known and request.args.get("sig") == "s1gnature" else "403 Forbidden"

    np.save(tmp_path / "a.npy", coded(0, 5)["video"])
    web.hook, url = guard, f"{web.url.replace('//', '//me:hunter%402x@')}/a.npy?sig=s1gnature"
    assert pickle.loads(pickle.dumps(locate(url, options))).read(1, 5) == b"NUMPY"
    report = converters.convert(url, tmp_path / "out", workers=1, storage_options=options)
    shown = [repr(report), (tmp_path / "out" / "manifest.json").read_text()]
    for status in ("403 Forbidden", "400 Bad"):
        web.hook = lambda request, status=status: status
        with pytest.raises(OSError, match="a.npy") as caught:
            locate(url, options).read()
        shown += traceback.format_exception(caught.value)
    assert [text for text in shown if "hunter" in text or "s1gnature" in text] == []


@both_clients
@pytest.mark.parametrize("folder", ["data", "data/"])
def test_a_signed_folder_gives_its_signature_to_its_files(web, local, options, folder):
    web.hook = lambda request: None if request.args.get("sig") == "s1gnature" else "403 Forbidden"
    source = pipeline.EpisodeSource(f"{web.url}/{folder}?v=1&sig=s1gnature", storage_options=options)
    assert_same(source.read(3), local.read(3))
    assert "s1gnature" not in f"{source.path} {source!r} {iter(pipeline.Loader(source, 1, 1)).get_state()}"


def test_a_query_that_ends_with_a_path_takes_a_files_name():
    file = locate("http://127.0.0.1/get?token=1&path=robot") / "x"
    assert redaction.restore(file.path, file.hidden) == "http://127.0.0.1/get?token=1&path=robot/x"


@pytest.mark.parametrize("etag", [None, '"1"'])
def test_both_clients_give_a_file_the_same_stamp(web, etag):
    headers = {"Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"} | ({"ETag": etag} if etag else {})
    web.hook = lambda request: Response(b"abc", headers=headers)
    assert locate(f"{web.url}/a").stat() == locate(f"{web.url}/a", {"allow_redirects": True}).stat()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://me:p@ss@host:21/a@b", "ftp://me@host:21/a@b"),
        ("simplecache::https://token@host/a", "simplecache::https://host/a"),
        ("abfs://container@account.dfs.core.windows.net/a",) * 2,
        ("s3://bucket/a?b=*.tfrecord",) * 2,
        ("hf://datasets/a/b@main/c",) * 2,
    ],
)
def test_only_secrets_are_hidden(url, shown):
    file = locate(url) / "x"
    assert (str(file), redaction.restore(file.path, file.hidden)) == (f"{shown}/x", f"{url}/x")


def test_links_that_differ_only_in_their_queries_stay_apart():
    assert locate("http://127.0.0.1/get?id=1") != locate("http://127.0.0.1/get?id=2")


def test_gcsfs_refusals_are_recognised():
    from gcsfs.retry import validate_response

    for status, verdict in {403: (PermissionError, False), 503: (OSError, True)}.items():
        with pytest.raises(Exception, match="no") as caught:
            validate_response(status, b'{"error": {"message": "no"}}', "bucket/key")
        assert failures.judge(caught.value)[:2] == verdict


class _BufferedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        assert self.fs.in_use.acquire(blocking=False), "two threads share a client"
        data = locate(self.path).read(start, end - start)
        _Buffered.moved.append(len(data))
        threading.Event().wait(0.005)
        self.fs.in_use.release()
        return data


class _Buffered(AbstractFileSystem):
    """Built as Hugging Face's is."""

    protocol, root_marker, moved = "buffered", "/", []

    def __init__(self, **options):
        super().__init__(**options)
        self.in_use = threading.Lock()

    def info(self, path, **options):
        return fsspec.filesystem("file").info(path)

    def _open(self, path, mode="rb", **options):
        return _BufferedFile(self, path, mode)


def test_a_buffered_file_system_fetches_what_is_counted_and_is_not_shared(local):
    fsspec.register_implementation("buffered", _Buffered, clobber=True)
    source = pipeline.EpisodeSource(f"buffered://{local.path}")
    _Buffered.moved.clear()
    values, counted = windows(source)
    assert_same(values, windows(local)[0])
    assert sum(_Buffered.moved) == counted


@pytest.mark.filterwarnings("ignore")
def test_ftp_serves_many_windows_at_once_and_refuses_a_wrong_password(tmp_path, local):
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer, auth_failed_timeout = authorizers.DummyAuthorizer(), 0

    def serve():
        while not done.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    Handler.authorizer.add_user("me", "hunter22", str(tmp_path))
    server, done = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()
    threading.Thread(target=serve, daemon=True).start()
    try:
        source = pipeline.EpisodeSource(f"ftp://me:hunter22@127.0.0.1:{server.address[1]}/data")
        assert_same(windows(source)[0], windows(local)[0])
        with pytest.raises(PermissionError, match=r"^ftp://me@127"):
            pipeline.EpisodeSource(f"ftp://me:wrong@127.0.0.1:{server.address[1]}/data")
    finally:
        done.set()


def test_chained_urls_work(web, local):
    assert_same(pipeline.EpisodeSource(f"simplecache::{web.url}/data").read(3), local.read(3))


def test_any_fsspec_url_works(tmp_path):
    np.savez(tmp_path / "a.npz", **coded(0, 5))
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "a.npz"), "/remote-test/in/a.npz")
    converters.convert("memory://remote-test/in", "memory://remote-test/out")
    assert_same(everything("memory://remote-test/out"), [coded(0, 5)])
    (shard,) = memory.glob("/remote-test/out/shard-*")
    memory.pipe(shard, memory.cat(shard)[:500])
    with pytest.raises(pipeline.DataError, match="cut short"):
        everything("memory://remote-test/out")
    memory.rm("/remote-test", recursive=True)
