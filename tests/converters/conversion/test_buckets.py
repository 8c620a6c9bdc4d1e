"""Job arrays and writers in a bucket, against an S3 server on loopback."""

import contextlib
import functools
import shutil

import pytest
import s3fs

import converters
import pipeline
from pipeline.files.paths import locate
from pipeline.files.remote import Remote
from tests.converters.conversion.test_job_arrays import SETTINGS, arrays, firsts
from tests.files import servers
from tests.helpers import coded, files_of
from tests.interleaving import Hosts, Shuffle, Stall

pytestmark = [
    pytest.mark.stress,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(scope="module")
def server():
    with servers.s3() as running:
        running.files = s3fs.S3FileSystem(**running.options, use_listings_cache=False)
        running.files.mkdir("arrays")
        yield running


def objects(server, folder):
    return {key.removeprefix(f"{folder}/"): server.files.cat_file(key) for key in server.files.find(folder)}


@pytest.mark.parametrize(
    ("append", "policy"),
    [(False, lambda: Stall(0)), (True, lambda: Shuffle(0))],
    ids=["a task stalls before it begins", "tasks append in step"],
)
def test_tasks_write_what_one_run_does(server, tmp_path, monkeypatch, append, policy):
    folder, inputs = f"arrays/{tmp_path.name}", arrays(tmp_path / "in", [2, 3])
    if append:
        converters.convert(arrays(tmp_path / "old", [0, 1]), tmp_path / "out", **SETTINGS)
        server.files.pipe({f"{folder}/{name}": data for name, data in files_of(tmp_path / "out").items()})
    converters.convert(inputs, tmp_path / "out", append=append, **SETTINGS)

    convert = functools.partial(converters.convert, inputs, f"s3://{folder}", storage_options=server.options)
    tasks = [functools.partial(convert, task=(share, 2), append=append, **SETTINGS) for share in (0, 1)]
    results = Hosts(monkeypatch, Remote, f"s3://{folder}").run(tasks, policy())
    assert any(report.finished for (report,) in results)
    assert objects(server, folder) == files_of(tmp_path / "out")


def test_folders_placeholders_do_not_stop_a_writer(server):
    """Consoles, gateways and s3fs-fuse leave an empty object for each folder."""
    url, options = "s3://arrays/placed", {"storage_options": server.options}
    for number in range(2):
        for key in ("placed/", "placed/.unfinished/"):
            server.files.call_s3("put_object", Bucket="arrays", Key=key, Body=b"")
        with pipeline.EpisodeWriter(url, append=True, **options) as writer:
            writer.write(coded(number, 3))
    assert firsts(url, **options) == [0, 1]


@pytest.mark.parametrize("client", [{}, {"use_ssl": False}], ids=["obstore", "s3fs"])
def test_an_empty_object_does_not_hide_the_folder_of_its_name(server, tmp_path, client):
    def converted(path):
        converters.convert(f"s3://{top}{path}", tmp_path / "out", storage_options=options, overwrite=True, workers=1)
        return firsts(tmp_path / "out")

    top, options = f"arrays/{tmp_path.name}", {**server.options, **client}
    for number, folder in enumerate(["a", "b", "b/deep"]):
        server.files.pipe(
            {
                f"{top}/{folder}/{name}": data
                for name, data in files_of(arrays(tmp_path / str(number), [number])).items()
            }
        )
    for key in ("", "/a", "/a/", "/b", "/b/deep", "/nothing", "/hollow/", "/a_$folder$"):
        server.files.call_s3("put_object", Bucket="arrays", Key=tmp_path.name + key, Body=b"")
    assert [sorted(converted(path)) for path in ("", "/b", "/*", "/b/*/*")] == [[0, 1, 2], [1, 2], [0, 1, 2], [2]]
    root = locate(f"s3://{top}", options)
    assert (root / "nothing").stat()[:2] == (False, 0)
    (root / "b").remove()
    assert "b" not in root.children()
    server.files.pipe(f"{top}/a", b"data")
    with pytest.raises(OSError, match="'a' in it is both a file and a folder"):
        root.children()


def append_three_times(url, options):
    for number in range(3):
        with pipeline.EpisodeWriter(url, append=True, storage_options=options) as writer:
            writer.write(coded(number, 3))


@pytest.mark.parametrize("client", [{}, {"use_ssl": False}], ids=["obstore", "s3fs"])
@pytest.mark.parametrize("condition", ["obeyed", "ignored", "refused"])
def test_of_two_writers_who_publish_at_once_one_is_told(server, monkeypatch, client, condition):
    def hook(request):
        if "HTTP_IF_NONE_MATCH" in request.environ and condition == "refused":
            return "501 NotImplemented"
        if condition == "ignored":
            request.environ.pop("HTTP_IF_NONE_MATCH", None)
        if request.method == "PUT" and "/commits/1" in request.path and rivals:
            with contextlib.suppress(pipeline.UsageError), rivals.pop() as rival:
                rival.write(coded(2, 3))
                rival.close()
                succeeded.append(2)
        return None

    url, options = f"s3://arrays/{condition}{len(client)}", {"storage_options": {**server.options, **client}}
    monkeypatch.setattr(server, "hook", hook)
    with pipeline.EpisodeWriter(url, **options) as writer:
        writer.write(coded(0, 3))
    rivals, succeeded = [pipeline.EpisodeWriter(url, append=True, **options)], []
    with contextlib.suppress(pipeline.UsageError):
        with pipeline.EpisodeWriter(url, append=True, **options) as writer:
            writer.write(coded(1, 3))
        succeeded.append(1)
    assert (len(succeeded), rivals, firsts(url, **options)) == (1, [], [0, *succeeded])


def test_opening_asks_for_one_commit_and_an_append_moves_no_old_shard(server):
    append_three_times("s3://arrays/counted", server.options)
    old = {name for name in objects(server, "arrays/counted") if name.endswith(".array_record")}
    server.reset()
    pipeline.EpisodeSource("s3://arrays/counted", storage_options=server.options)
    assert [request.path.split("/")[3][:5] for request in server.requests] == ["manif", "manif", "commi", "index"]
    append_three_times("s3://arrays/counted", server.options)
    assert not old & {request.path.rpartition("/")[2] for request in server.requests}


@pytest.mark.parametrize("absent", [None, "403 Forbidden"])
def test_a_copy_with_an_old_manifest_opens_from_a_server_that_cannot_list(tmp_path, absent):
    append_three_times(tmp_path / "d", None)
    copy = shutil.copytree(tmp_path / "d", tmp_path / "served" / "d")
    shutil.copyfile(copy / "commits" / "0.json", copy / "manifest.json")
    with servers.files(copy.parent) as web:
        web.hook = lambda request: None if (copy.parent / request.path.lstrip("/")).is_file() else absent
        assert firsts(f"{web.url}/d") == [0, 1, 2]
        assert firsts("s3://d", storage_options=web.options) == [0, 1, 2]


def test_a_chain_is_read_and_not_written(server, tmp_path):
    append_three_times("s3://arrays/chained", server.options)
    url, options = (
        "simplecache::s3://arrays/chained",
        {"s3": server.options, "simplecache": {"cache_storage": str(tmp_path)}},
    )
    assert firsts(url, storage_options=options) == [0, 1, 2]
    with pytest.raises(pipeline.UsageError, match="the store's own URL"):
        pipeline.EpisodeWriter(url, append=True, storage_options=options)
