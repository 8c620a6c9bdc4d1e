"""Job arrays and writers in a bucket, against an S3 server on loopback."""

import functools

import pytest
import s3fs

import converters
import pipeline
from pipeline.files.remote import Remote
from tests.converters.conversion.test_job_arrays import SETTINGS, arrays, firsts
from tests.files import servers
from tests.helpers import coded, files_of
from tests.interleaving import Hosts, Shuffle, Stall

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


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
