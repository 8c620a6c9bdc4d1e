"""Hosts settle a file's content through plain writes and listings, in whatever order they come."""

import functools
import os

from pipeline.files.local import Local
from pipeline.store.write import exclusive
from tests.interleaving import Hosts, Shuffle


def test_one_host_creates_the_file_and_it_never_changes(tmp_path, monkeypatch):
    def check(changed):
        contents.update([file.read()] if file.exists() else [])

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    hosts, winners, values = Hosts(monkeypatch, Local, tmp_path), set(), (b"c", b"a", b"b")
    hosts.check = check
    for seed in range(90):
        file, contents = Local(str(tmp_path / str(seed) / "file")), set()
        calls = [functools.partial(exclusive.create_by_vote, file, value, file.parent / "votes") for value in values]
        results = hosts.run(calls, Shuffle(seed))
        (winner,) = contents
        assert results == [value == winner for value in values]
        winners.add(winner)
    assert winners == set(values)
