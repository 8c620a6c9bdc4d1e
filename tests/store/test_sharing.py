"""Hosts settle a question through files alone, in whatever order they come."""

import functools
import os

from pipeline.files.local import Local
from pipeline.store.write import sharing
from tests.interleaving import Hosts, Shuffle


def outcomes(tmp_path, monkeypatch, ask):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    hosts = Hosts(monkeypatch, Local, tmp_path)
    for seed in range(90):
        folder = Local(str(tmp_path / str(seed)))
        yield hosts.run([functools.partial(ask, folder, "colour", value) for value in "cab"], Shuffle(seed))


def test_all_hosts_agree_on_a_value_that_one_proposed(tmp_path, monkeypatch):
    assert {"".join(values) for values in outcomes(tmp_path, monkeypatch, sharing.agree)} == {"aaa", "bbb", "ccc"}


def test_at_most_one_value_is_unopposed(tmp_path, monkeypatch):
    assert set(map(sum, outcomes(tmp_path, monkeypatch, sharing.is_unopposed))) == {0, 1}
