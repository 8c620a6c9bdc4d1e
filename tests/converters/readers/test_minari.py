"""Minari datasets."""

import io
import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import converters
from converters.readers import arrow
from converters.readers.minari import format as minari
from pipeline import DataError
from pipeline.files.local import Local
from pipeline.files.paths import locate
from pipeline.store.toolkit import StoredEpisodes
from tests.converters.readers.robot_helpers import advised, convert
from tests.helpers import assert_same
from tests.robots import LENGTHS, minari_episode, put_table, write_minari

FORMATS = ["hdf5", "arrow", "parquet"]


@pytest.fixture
def root(tmp_path):
    return tmp_path / "in"


def edited(root):
    write_minari(root, "hdf5")
    return h5py.File(root / "data/main_data.hdf5", "a")


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
def test_there_is_a_step_per_observation(root, monkeypatch, data_format, piece_bytes):
    monkeypatch.setattr(minari, "PIECE_BYTES", piece_bytes)
    lengths = (*LENGTHS, *[2] * 7)
    write_minari(root, data_format, lengths)
    _, source = convert(root)
    assert source.column("seed").tolist() == [1] + [2**63 + 5] * 10
    for number, length in enumerate(lengths):
        given, episode = minari_episode(number, length), source[number]
        seen = given.pop("observations")
        for name, values in given.items():
            assert_same(episode[name], np.concatenate([values, np.zeros_like(values[:1])]))
        assert_same(episode["observations/state"], seen["state"])
        assert episode["observations/mission"].tolist() == seen["mission"]
        assert episode["is_last"].tolist() == [False] * length + [True]
        pixels = np.array([Image.open(io.BytesIO(file)) for file in seen["pixels"]], int)
        assert abs(episode["observations/pixels"] - pixels).mean() < 1


def test_parquet_streams_through_several_files(root, monkeypatch):
    write_minari(root, "parquet", [40])
    expected = convert(root)[1].ids.tolist()
    table = pq.read_table(root / "data/0/part-0.parquet")
    for number, part in enumerate((table[:17], table[17:])):
        put_table(root / f"data/0/part-{number}.parquet", part)
    asked, read = [], arrow.Parquet.read
    monkeypatch.setattr(minari, "PIECE_BYTES", 1)
    monkeypatch.setattr(arrow.Parquet, "read", lambda *given: asked.append(given[3] - given[2]) or read(*given))
    assert convert(root)[1].ids.tolist() == expected
    assert max(asked) == 2


def test_a_missing_episode_or_seed(root, tmp_path):
    write_minari(root, "hdf5")
    with h5py.File(root / "data/main_data.hdf5", "a") as file:
        del file["episode_1"], file["episode_2"].attrs["seed"]
    assert advised(root, tmp_path / "rest", "episode 1 is missing").column("id").tolist() == [0, 2, 3]
    assert "'seed' is not converted" in convert(root / "data/main_data.hdf5", tmp_path / "out", on_error="skip")[0]


def test_invented_values_are_stored_as_padding(root):
    with edited(root) as file:
        for group, length in zip(file.values(), LENGTHS, strict=True):
            group.update({"infos/by_action": np.ones(length), "infos/by_observation": np.ones(length + 1)})
    padded = StoredEpisodes(locate(convert(root)[1].path)).padded
    names = ("actions", "rewards", "terminations", "truncations", "infos/by_action")
    assert {name: counts.tolist() for name, counts in padded.items()} == dict.fromkeys(names, [1] * 4)


def test_a_missing_final_observation_is_named(root):
    with edited(root) as file:
        file["episode_2/observations/state"] = file["episode_2"].pop("observations/state")[:-1]
    with pytest.raises(DataError, match="episode 2: 'observations/state' has 13 values, but 13 actions need 14.*final"):
        convert(root)
    write_minari(root.parent / "table", "parquet")
    file = root.parent / "table/data/2/part-0.parquet"
    put_table(file, pq.read_table(file)[:-1])
    with pytest.raises(DataError, match="episode 2: 'observations/.* has 13 values, but 13 actions need 14"):
        convert(root.parent / "table")


@pytest.mark.parametrize("number", [0, 3])
@pytest.mark.parametrize("lacking", ["everything", "observations/state", "rewards"])
def test_one_bad_episode_costs_one_episode(root, number, lacking):
    write_minari(root.parent / "whole", "hdf5")
    ids = convert(root.parent / "whole")[1].ids.tolist()
    with edited(root) as file:
        del file[f"episode_{number}" + f"/{lacking}" * (lacking != "everything")]
        file.require_group(f"episode_{number}")
    with pytest.raises(DataError, match=f"episode {number}: "):
        convert(root)
    assert convert(root, on_error="skip")[1].ids.tolist() == ids[:number] + ids[number + 1 :]


@pytest.mark.parametrize("data_format", FORMATS[1:])
def test_a_bad_or_missing_file_costs_one_episode(root, data_format):
    write_minari(root, data_format, [2] * 5)
    (root / f"data/0/part-0.{data_format}").write_bytes(b"junk")
    (root / "data/1/metadata.json").unlink()
    shutil.rmtree(root / "data/3")
    assert convert(root, on_error="skip")[1].column("id").tolist() == [2, 4]


def test_values_that_are_not_converted_must_be_dropped_by_name(root):
    with edited(root) as file:
        file["episode_1"].attrs["goal"] = [1, 2]
        file["episode_1/infos/rare"] = np.ones(2)
    for drop in (["goal"], ["infos/rare"], ["goal", "infos/rare"]):
        assert converters.verify(convert(root, drop=drop)[1].path, root).ok == (len(drop) == 2)


def test_each_file_is_looked_up_once(root, monkeypatch):
    asked = []
    for name in ("stat", "children"):
        real = getattr(Local, name)
        monkeypatch.setattr(Local, name, lambda file, real=real: asked.append((real, file.path)) or real(file))
    monkeypatch.setattr("converters.model.inputs.Input.has_changed", lambda given: False)  # as in a bucket
    write_minari(root, "parquet")
    convert(root)
    asked = [call for call in asked if "/data/2" in call[1]]
    assert 0 < len(asked) == len(set(asked))


@pytest.mark.parametrize("data_format", FORMATS)
def test_ids_are_the_same_under_any_options(root, data_format):
    write_minari(root, data_format)
    ids = convert(root)[1].ids.tolist()
    for options in ({"drop": ["observations/*", "seed"]}, {"keep": "observations/pixels", "resize": "8x8"}):
        assert convert(root, **options)[1].ids.tolist() == ids
