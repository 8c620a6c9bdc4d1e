"""Object stores, against moto's S3 server on loopback."""

import json
import math
import os
import pickle
import traceback
from unittest import mock

import fsspec
import numpy as np
import pytest
import s3fs
from werkzeug.wrappers import Response

import converters
import pipeline
from pipeline import Loader, Window
from pipeline.files import retry
from pipeline.files.clients import gcs, objects, s3
from pipeline.files.paths import locate
from tests.files import servers
from tests.helpers import LENGTHS, assert_same, coded, everything, listing, run_python, write_videos

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

URL = "s3://bucket/é [1]"
WINDOW = Window(4, stride=40, offsets={"action": [-1, 30]}, pad="edge")
ONLY_FSSPEC_HAS = {"s3_additional_kwargs": {"ACL": "private"}}
both_clients = pytest.mark.parametrize("more", [{}, ONLY_FSSPEC_HAS], ids=["obstore", "fsspec"])


@pytest.fixture(scope="module")
def running():
    with servers.s3() as server:
        server.files = s3fs.S3FileSystem(**server.options, use_listings_cache=False)
        server.files.mkdir("bucket", acl="public-read-write")
        settings = {"codecs": {"video": "zstd"}, "shard_size": 20_000, "storage_options": server.options}
        with pipeline.EpisodeWriter(URL, **settings) as writer:
            for episode, length in enumerate(LENGTHS):
                writer.write(coded(episode, length), {"level": episode, "title": f"film {episode // 2}"})
        server.files.pipe("bucket/digits", b"0123456789")
        yield server


@pytest.fixture
def server(running):
    running.reset()
    running.open = lambda **more: pipeline.EpisodeSource(URL, storage_options={**running.options, **more})
    return running


def agents(server):
    return {"obstore" if "object_store" in str(request.user_agent) else "fsspec" for request in server.requests}


@both_clients
def test_batches_equal_local_ones_at_a_request_per_group_and_one_for_offsets(server, source, more):
    stored = server.open(**more)
    assert_same(Loader(stored, WINDOW, 13).batch_at(1), Loader(source, WINDOW, 13).batch_at(1))
    assert len(server.ranges) == 13 * 3
    assert_same(pickle.loads(pickle.dumps(stored))[5], source[5])
    assert agents(server) == {"fsspec" if more else "obstore"}


def test_all_shards_and_sources_share_one_client(server):
    with mock.patch.object(s3, "connect", wraps=s3.connect) as connect:
        for _ in range(2):
            list(server.open(key="newcomer"))
    assert connect.call_count == 1


@both_clients
def test_passing_faults_change_nothing(server, source, more):
    faults = iter(["503 SlowDown", "500 InternalError", None, "drop", "cut", None, "short", "429 TooMany", "502 Bad"])
    server.on_shards(lambda: next(faults, None))
    with iter(Loader(server.open(**more), WINDOW, 4, num_epochs=1)) as iterator:
        assert_same(list(iterator), list(Loader(source, WINDOW, 4, num_epochs=1)))
    assert next(faults, "used up") == "used up"


@both_clients
@pytest.mark.parametrize(
    ("status", "kind", "words"),
    [
        ("403 AccessDenied", PermissionError, "access is refused"),
        ("404 NoSuchKey", pipeline.DataError, "is missing"),
        ("400 InvalidArgument", OSError, "cannot read"),
    ],
)
def test_lasting_errors_are_not_retried_name_the_object_and_keep_the_state(server, source, status, kind, words, more):
    iterator = iter(Loader(server.open(**more), WINDOW, 1, fields="code", num_threads=0))
    server.on_shards(lambda: status)
    with pytest.raises(kind, match=rf"s3://bucket/é \[1\]/shard-.*episode.*{words}"):
        next(iterator)
    assert len(server.ranges) == 1
    server.reset()
    assert_same(next(iterator), Loader(source, WINDOW, 1, fields="code").batch_at(0))


@both_clients
def test_an_outage_is_announced_and_given_up_after_the_attempts_that_it_reports(server, monkeypatch, more):
    file = locate("s3://bucket/digits", {**server.options, **more})
    monkeypatch.setenv(retry.SWITCH, "0.5")
    monkeypatch.setattr(retry, "WARN_AFTER", 0)
    monkeypatch.setattr(retry, "_last_warning", -math.inf)
    server.hook = lambda request: "503 SlowDown"
    with pytest.warns(RuntimeWarning, match="Trying again") as seen, pytest.raises(OSError, match="Gave up") as caught:
        file.read(0, 4)
    assert f"after {len(server.requests)} attempts" in str(caught.value)
    assert len([warning for warning in seen if "Trying again" in str(warning.message)]) == 1


def test_by_default_a_minutes_outage_is_ridden_out(server, monkeypatch):
    monkeypatch.delenv(retry.SWITCH)
    monkeypatch.setattr(retry.Attempts, "seconds", property(lambda attempts: 15.0 * attempts.count))
    faults = iter(["503 SlowDown"] * 5)
    server.hook = lambda request: next(faults, None)
    assert locate("s3://bucket/digits", server.options).read(2, 3) == b"234"


@both_clients
def test_a_stalled_request_is_made_again(server, monkeypatch, gate, more):
    monkeypatch.setattr(retry, "LONGEST_STALL", 0.5)
    monkeypatch.setenv(retry.SWITCH, "59")  # a policy of its own gets a client of its own
    stalls = iter([gate.wait])
    server.hook = lambda request: next(stalls, bool)() and None
    assert locate("s3://bucket/digits", {**server.options, **more}).read(2, 3) == b"234"
    assert len(server.requests) >= 2


def test_a_bad_patience_is_refused(server, monkeypatch):
    monkeypatch.setenv(retry.SWITCH, "long")
    with pytest.raises(pipeline.UsageError, match=f"{retry.SWITCH} must be a number"):
        server.open()


@both_clients
def test_files_and_folders_behave_as_local_ones(server, more):
    top = locate("s3://bucket/tree", {**server.options, **more})
    for name, content in {"a": b"abc", "empty": b"", "sub/b%20 #?": b"b"}.items():
        (top / name).write(content)
    server.files.call_s3("put_object", Bucket="bucket", Key="tree/sub/", Body=b"")  # as a web console leaves
    assert {name: stat[:2] for name, stat in top.children().items()} == {"a": (0, 3), "empty": (0, 0), "sub": (1, 0)}
    assert list((top / "sub").children()) == ["b%20 #?"]
    assert [(top / "a").read(*part) for part in [(), (1,), (1, 9), (3, 2), (7, 2)]] == [b"abc", b"bc", b"bc", b"", b""]
    assert ((top / "empty").read(0, 5), (top / "su").stat(), (top / "a").children()) == (b"", None, {})
    top.remove()
    assert (top.stat(), server.files.find("bucket/tree")) == (None, [])


def test_a_large_upload_outlasts_a_failed_part(server, tmp_path, monkeypatch):
    monkeypatch.setattr(objects, "_PART_BYTES", 5 << 20)
    content, faults = os.urandom(6 << 20), iter(["503 SlowDown"])
    (tmp_path / "large").write_bytes(content)
    server.hook = lambda request: next(faults, None) if request.args.get("partNumber") == "2" else None
    locate("s3://bucket/large", server.options).take(str(tmp_path / "large"))
    assert sorted(request.args["partNumber"] for request in server.requests if request.method == "PUT") == list("122")
    assert server.files.cat("bucket/large") == content


@pytest.mark.parametrize("way", ["options", "client_kwargs", "environment", "profile", "process", "fsspec's config"])
def test_each_way_of_giving_credentials_reaches_the_server(server, tmp_path, monkeypatch, way):
    keys = {"Version": 1, "AccessKeyId": "WHO", "SecretAccessKey": "x"}
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    (tmp_path / "config").write_text(
        f"[profile profile]\naws_access_key_id=WHO\naws_secret_access_key=x\n"
        f"[profile process]\ncredential_process=cat {tmp_path / 'keys.json'}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    options = {
        "options": {"key": "WHO", "secret": "x"},
        "client_kwargs": {"client_kwargs": {"aws_access_key_id": "WHO", "aws_secret_access_key": "x"}},
        "process": {"profile": "process"},
    }
    if way == "environment":
        for name, value in {"ACCESS_KEY_ID": "WHO", "SECRET_ACCESS_KEY": "x"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
    elif way == "profile":
        monkeypatch.setenv("AWS_PROFILE", "profile")
    elif way == "fsspec's config":
        monkeypatch.setitem(fsspec.config.conf, "s3", options["options"])
    assert locate("s3://bucket/digits", {"endpoint_url": server.url, **options.get(way, {})}).read(0, 2) == b"01"
    assert "Credential=WHO/" in server.requests[0].headers["Authorization"]
    assert agents(server) == {"obstore"}


def test_a_bucket_is_followed_to_its_region(server):
    def redirect(request):
        if "/eu-west-3/" not in request.headers.get("Authorization", ""):
            return Response(status=301, headers={"x-amz-bucket-region": "eu-west-3"})

    server.hook = redirect
    assert locate("s3://bucket/digits", {**server.options, "key": "traveller"}).read(0, 2) == b"01"


def test_a_refusal_does_not_echo_credentials(server):
    echo = "<Error><Code>InvalidToken</Code><Message>bad test-secret</Message><Token-0>hush</Token-0></Error>"
    server.hook = lambda request: Response(echo, 403)
    with pytest.raises(PermissionError, match="InvalidToken") as caught:
        server.open()
    shown = "".join(traceback.format_exception(caught.value))
    assert "test-secret" not in shown and "hush" not in shown


def test_a_forked_child_reads_and_the_parent_exits_quietly_in_mid_flight(server):
    code = f"""
        import atexit, contextlib, os, signal, warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12 on

        @atexit.register  # first, so that it runs last
        def look_ahead_once_more():
            with contextlib.suppress(InterruptedError):
                print(background.run(lambda: file.fetch(0, 8, 1)))
            print(len(file.read(0, 8)))

        import pipeline
        from pipeline.files import background
        source = pipeline.EpisodeSource({URL!r}, storage_options={server.options!r})
        source.read(0)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(int(source.read(4)["code"][0] != 5000))
        print(os.waitpid(child, 0)[1])
        file = source.table.segments[0].datasets.stores[0].directory / "manifest.json"
        jobs = [background.BackgroundJob(lambda: file.fetch(0, 8, 1)) for _ in range(8)]
    """
    assert vars(run_python(code)) == {"out": "0\n8\n", "err": ""}


def test_gcs_is_spoken_to_in_its_xml_protocol(server, source, monkeypatch):
    """That protocol is S3's, with other signatures."""
    monkeypatch.setattr(gcs, "has_gcsfs", lambda: False)
    signature = "AWS4-HMAC-SHA256 Credential=x/20200101/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=x"
    server.hook = lambda request: request.environ.update(HTTP_AUTHORIZATION=signature)  # or moto would refuse it
    options = {"storage_options": {"endpoint_url": server.url, "token": "anon"}}
    with pipeline.EpisodeWriter("gs://bucket/google", **options) as writer:
        writer.write(coded(0, 3))
    assert_same(list(pipeline.EpisodeSource("gs://bucket/google", **options)), [coded(0, 3)])
    assert agents(server) == {"obstore"}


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


def test_a_dataset_in_the_store_grows_and_is_rewritten_in_place(tmp_path, server):
    url, options = "s3://bucket/grown", {"storage_options": server.options}
    with pipeline.EpisodeWriter(url, append=True, **options) as writer:
        writer.write(coded(0, 3), {"level": 0})
    before = pipeline.EpisodeSource(url, **options)
    np.savez(tmp_path / "a.npz", **coded(1, 4), level=1)
    with pipeline.EpisodeWriter(url, append=True, **options) as writer:
        writer.write(coded(2, 2), {"level": 2})
    converters.convert(tmp_path / "a.npz", url, append=True, workers=1, **options)
    assert before.column("level").tolist() == [0]
    converters.convert(url, url, overwrite=True, keep=["code", "level"], workers=1, **options)
    expected = [{"code": coded(level, length)["code"], "level": level} for level, length in ((0, 3), (2, 2), (1, 4))]
    assert_same(list(pipeline.EpisodeSource(url, **options)), expected)
    s3fs.S3FileSystem(**server.options).get("bucket/grown", str(tmp_path / "copy"), recursive=True)
    own = ["index-00003.bin", "manifest.json", "shard-00003-00000-00000.array_record"]
    assert listing(tmp_path / "copy") == [*(f"commits/{generation}.json" for generation in range(4)), *own]
