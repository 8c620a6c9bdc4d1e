"""Object stores, against moto's S3 server on loopback."""

import logging
import pickle
import threading

import fsspec
import numpy as np
import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import converters
import pipeline
from pipeline import Loader, Window
from pipeline.files import remote
from tests.helpers import LENGTHS, assert_same, coded, everything, take, write_videos

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


class Server:
    """`hook` sees each request for a range of a shard, and may answer it with a status."""

    def __init__(self):
        self.application, self.hook, self.requests = DomainDispatcherApplication(create_backend_app), None, 0

    def __call__(self, environment, respond):
        if environment["PATH_INFO"].endswith(".array_record") and "HTTP_RANGE" in environment:
            self.requests += 1
            if self.hook and (status := self.hook()):
                respond(status, [])
                return [f"<Error><Code>{status.partition(' ')[2]}</Code><Message>no</Message></Error>".encode()]
        return self.application(environment, respond)


@pytest.fixture(scope="module")
def running():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    server.options = {"endpoint_url": f"http://127.0.0.1:{http.server_port}", "key": "test", "secret": "test"}
    server.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    s3fs.S3FileSystem(**server.options).mkdir("bucket")
    with pipeline.EpisodeWriter(
        "s3://bucket/é [1]", codecs={"video": "zstd"}, shard_size=20_000, storage_options=server.options
    ) as writer:
        for episode, length in enumerate(LENGTHS):
            writer.write(coded(episode, length), {"level": episode, "title": f"film {episode // 2}"})
    yield server
    http.shutdown()
    http.server_close()


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_DELAY", 0.001)
    running.hook, running.requests = None, 0
    running.source = pipeline.EpisodeSource("s3://bucket/é [1]", storage_options=running.options)
    return running


WINDOW = Window(4, stride=40, offsets={"action": [-1, 30]}, pad="edge")


def test_batches_equal_local_ones_at_a_request_per_group_and_one_for_offsets(server, source):
    assert_same(Loader(server.source, WINDOW, 13).batch_at(1), Loader(source, WINDOW, 13).batch_at(1))
    assert server.requests == 13 * 3
    assert_same(pickle.loads(pickle.dumps(server.source))[5], source[5])


def test_32_requests_are_in_flight(server):
    together = threading.Barrier(32, timeout=30)
    server.hook = lambda: together.wait() and None
    assert Loader(server.source, WINDOW, 32, fields="code").batch_at(0)["code"].shape == (32, 4)
    assert (server.requests, together.broken) == (32, False)


def test_transient_errors_change_nothing(server, source):
    answers = iter(["503 SlowDown", "500 InternalError", None, None, "502 BadGateway", None] * 4)
    server.hook = lambda: next(answers, None)
    with iter(Loader(server.source, WINDOW, 4, num_threads=2)) as iterator:
        assert_same(take(iterator, 4), take(Loader(source, WINDOW, 4), 4))
    assert next(answers, "used up") == "used up"


@pytest.mark.parametrize(
    ("status", "requests"), [("403 AccessDenied", 1), ("404 NoSuchKey", 1), ("502 BadGateway", remote.ATTEMPTS)]
)
def test_lasting_errors_name_the_object_and_keep_the_state(server, source, status, requests):
    iterator = iter(Loader(server.source, WINDOW, 1, fields="code", num_threads=0))
    server.hook = lambda: status
    with pytest.raises((OSError, pipeline.DataError), match=r"s3://bucket/é \[1\]/shard-.*episode"):
        next(iterator)
    assert server.requests == requests
    server.hook = None
    assert_same(next(iterator), Loader(source, WINDOW, 1, fields="code").batch_at(0))


def test_conversion_reads_from_and_writes_to_the_store(tmp_path, server):
    videos, files = write_videos(tmp_path / "in", 3, 4), s3fs.S3FileSystem(**server.options)
    files.put(str(tmp_path / "in"), "bucket/in", recursive=True)
    settings = {"shard_size": 5000, "storage_options": server.options}
    converters.convert("s3://bucket/in/*.tfrecord", "s3://bucket/out", task=(0, 2), workers=1, **settings)
    with pytest.raises(pipeline.DataError, match="unfinished"):
        pipeline.EpisodeSource("s3://bucket/out", storage_options=server.options)
    converters.convert("s3://bucket/in", "s3://bucket/out", workers=2, **settings)
    assert converters.verify("s3://bucket/out", tmp_path / "in", storage_options=server.options).ok
    files.get("bucket/out", str(tmp_path / "out"), recursive=True)
    assert_same(everything(tmp_path / "out"), [{"video": video} for video in videos])
    assert not list((tmp_path / "out").glob(".*"))


def test_any_fsspec_url_works(tmp_path):
    np.savez(tmp_path / "a.npz", **coded(0, 5))
    memory = fsspec.filesystem("memory")
    memory.put(str(tmp_path / "a.npz"), "/remote-test/in/a.npz")
    converters.convert("memory://remote-test/in", "memory://remote-test/out")
    assert_same(everything("memory://remote-test/out"), [coded(0, 5)])
    shard = "/remote-test/out/shard-00000-00000.array_record"
    memory.pipe(shard, memory.cat(shard)[:500])
    with pytest.raises(pipeline.DataError, match="cut short"):
        everything("memory://remote-test/out")
    memory.rm("/remote-test", recursive=True)


def test_a_dataset_in_the_store_grows_and_is_rewritten_in_place(tmp_path, server):
    url, options = "s3://bucket/grown", {"storage_options": server.options}
    with pipeline.EpisodeWriter(url, append=True, **options) as writer:
        writer.write(coded(0, 3), {"level": 0})
    before = pipeline.EpisodeSource(url, **options)
    np.savez(tmp_path / "a.npz", **coded(1, 4), level=1)
    with pipeline.EpisodeWriter(url, append=True, **options) as writer:
        with pytest.raises(pipeline.UsageError, match="Another writer"):
            converters.convert(tmp_path / "a.npz", url, append=True, **options)
        writer.write(coded(2, 2), {"level": 2})
    converters.convert(tmp_path / "a.npz", url, append=True, **options)
    assert before.column("level").tolist() == [0]
    converters.convert(url, url, overwrite=True, keep=["code", "level"], **options)
    expected = [{"code": coded(level, length)["code"], "level": level} for level, length in ((0, 3), (2, 2), (1, 4))]
    assert_same(list(pipeline.EpisodeSource(url, **options)), expected)
    names = [path.rpartition("/")[2] for path in s3fs.S3FileSystem(**server.options).find("bucket/grown")]
    assert names == ["index.bin", "manifest.json", "shard-00003-00000.array_record"]
