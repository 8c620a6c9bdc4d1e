import contextlib
import os
import pickle
import re

import pytest

import converters
import pipeline
from converters.conversion import advice, workers
from converters.conversion import convert as conversion
from converters.conversion.task import run_task
from converters.model.request import ConvertCall

_FIRST = re.compile(r"Pass --.*?, which gives ([\d,]+) episodes? of [\d, to]+ steps?( from a sample)?")
_UNASKED = 1000  # more workers than any test asks for


@pytest.fixture(autouse=True)
def _nothing_waits_for_the_disk(monkeypatch):
    """Only a loss of power would show the difference, and some tests convert hundreds of times."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def _only_workers_that_a_test_asks_for_are_processes(monkeypatch):
    """One takes a second to start. The others' tasks run here, on jobs that were pickled just the same."""

    def run(jobs, tasks, count, advance, real=workers.run):
        if count != _UNASKED:
            return real(jobs, tasks, count, advance)
        sent = pickle.loads(workers.pickled(jobs))
        for job, task in tasks:
            run_task(sent[job], task, advance)

    monkeypatch.setattr(conversion, "available_cores", lambda: _UNASKED)
    monkeypatch.setattr(workers, "run", run)


@pytest.fixture(autouse=True)
def _advice_is_followed(monkeypatch, tmp_path_factory):
    """Whenever a test meets a refusal with tried advice, a whole conversion must keep that advice's promise."""
    options_of, tried, requests = ConvertCall.options, advice.tried, []

    def follow(error, request, options):
        match = _FIRST.search(str(error))
        if not match or request.transform or request.append or match[2]:
            return
        keywords = vars(error.fixes[0].applied(options)) | {"schema": request.schema, "reader": request.reader}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(advice, "tried", tried)
            out = tmp_path_factory.mktemp("followed")
            reports = converters.convert(
                request.inputs, out, workers=1, storage_options=request.storage_options, **keywords
            )
        assert f"{sum(report.episodes for report in reports):,}" == match[1], str(error)

    @contextlib.contextmanager
    def followed(options, run):
        request = requests[-1]
        try:
            with tried(options, run):
                yield
        except (pipeline.UsageError, pipeline.DataError) as error:
            try:
                follow(error, request, options)
            except ValueError as second:
                pytest.fail(f"{error}\nFollowing that gave: {second}")
            raise

    monkeypatch.setattr(ConvertCall, "options", lambda request: requests.append(request) or options_of(request))
    monkeypatch.setattr(advice, "tried", followed)
