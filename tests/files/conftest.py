import functools
import math
import threading

import botocore.loaders
import pytest

from pipeline.files import hedging, retry
from tests.files import servers

_create_loader = functools.cache(botocore.loaders.create_loader)


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    """Also keeps a busy machine from causing warnings and second requests, which the tests count."""
    monkeypatch.setenv(retry.SWITCH, "10")
    monkeypatch.setattr(retry, "SHORTEST_STALL", 20)
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(retry, "WARN_AFTER", math.inf)
    monkeypatch.setattr(hedging, "SOONEST", math.inf)


@pytest.fixture(autouse=True)
def _shared_models(monkeypatch):
    """Each test's server gets a client of its own, for which botocore would parse megabytes of JSON again."""
    monkeypatch.setattr("botocore.session.create_loader", _create_loader)


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path`."""
    with servers.files(tmp_path) as server:
        yield server


@pytest.fixture
def gate():
    """For a hook to wait at. It opens when the test ends."""
    event = threading.Event()
    yield event
    event.set()
