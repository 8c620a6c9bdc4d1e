"""Every episode knows the file that it came from, and a view converts like the dataset that it shows."""

import numpy as np
import pytest

import converters
import pipeline
from pipeline.store.format import index
from tests.converters.inputs import hdf5, movie, npz
from tests.helpers import assert_same, coded, everything, put, write_coded


def origins(path):
    return pipeline.EpisodeSource(path).origins.tolist()


def test_origins_last_through_views_appends_and_derived_datasets(tmp_path):
    data, first, second = tmp_path / "data", tmp_path / "é\n.h5", tmp_path / "b.h5"
    with pipeline.EpisodeWriter(data) as writer:
        writer.write(coded(9, 4))
    before = pipeline.EpisodeSource(data)
    hdf5(first, {f"demo_{n}/{name}": own for n in (0, 1) for name, own in coded(n, 4).items()})
    hdf5(second, coded(2, 4))
    for file in (first, second):
        converters.convert(file, data, append=True, workers=1)
    expected = ["", f"{first}, group /demo_0", f"{first}, group /demo_1", str(second)]
    source = pipeline.EpisodeSource(data)
    assert (source.origins.tolist(), before.origins.tolist()) == (expected, [""])
    assert pipeline.concat([source.select([3]), source.select([1, 0])]).origins.tolist() == [
        expected[n] for n in (3, 1, 0)
    ]
    converters.convert(data, tmp_path / "small", resize=(4, 4), workers=1)
    assert origins(tmp_path / "small") == [f"{data}, episode 0", *expected[1:]]
    converters.convert(source.select([3]), tmp_path / "clips", transform=lambda e: [e[:2], e[1::2]], workers=1)
    assert origins(tmp_path / "clips") == [f"{second}, steps 0 to 2", f"{second}, steps 1 to 4 by 2"]


def test_the_parts_of_a_file_have_their_steps(tmp_path):
    npz(tmp_path / "a.npz", frame_index=[0, 1, 2, 3, 50, 51])
    converters.convert(tmp_path / "a.npz", tmp_path / "out", gaps="cut", workers=1)
    assert origins(tmp_path / "out") == [f"{tmp_path}/a.npz, steps {span}" for span in ("0 to 4", "4 to 6")]


def test_they_are_small_hold_no_secret_and_are_read_only_when_used(tmp_path, monkeypatch):
    with pipeline.EpisodeWriter(tmp_path) as writer:
        for number in range(200):
            writer.write({"x": [number]}, origin=f"https://me:hunter22@lab/{'x' * 200}.h5?sig=abcdefg, group {number}")
    assert not any(b"hunter22" in (data := f.read_bytes()) or b"abcdefg" in data for f in tmp_path.glob("*.*"))
    assert next(tmp_path.glob("index*")).stat().st_size < 200 * 48
    with monkeypatch.context() as patch:
        patch.setattr(index, "read_origins", lambda *arguments: pytest.fail("They were read."))
        pipeline.Loader(pipeline.EpisodeSource(tmp_path).split({"a": 0.5, "b": 0.5})["a"], 1, 4).batch_at(0)
    assert origins(tmp_path)[199].startswith("https://lab/xx") and origins(tmp_path)[199].endswith("group 199")


def test_a_view_keeps_its_packets_ids_and_order(tmp_path):
    for length in (3, 5, 7):
        put(tmp_path / "in" / f"{length}.mp4", movie(length)[0])
    converters.convert(tmp_path / "in", tmp_path / "all", workers=1)
    converters.convert(tmp_path / "all", tmp_path / "n", transform=lambda e: converters.Episode({"n": range(len(e))}))
    whole = pipeline.EpisodeSource(tmp_path / "all").join(pipeline.EpisodeSource(tmp_path / "n"))
    view = pipeline.concat([whole.select([2]), whole.select([0])])
    (report,) = converters.convert(view, tmp_path / "out", workers=2, shard_size=100)
    copy = pipeline.EpisodeSource(report.path)
    assert_same(everything(report.path), [view[0], view[1]])
    assert (copy.fields["video"].codec, copy.fingerprint, copy.fps.tolist()) == ("video", view.fingerprint, [10, 10])
    assert converters.verify(report.path, view).ok and not converters.verify(report.path, whole).ok


def test_a_view_loses_neither_its_dataset_nor_its_weights(tmp_path):
    source = write_coded(tmp_path / "data" / "train", [3, 4])
    with pytest.raises(pipeline.UsageError, match="would be lost"):
        converters.convert(source.select([0]), tmp_path / "data" / "train", overwrite=True)
    with pytest.raises(pipeline.UsageError, match="weights"):
        converters.convert(source.weighted(np.arange(2)), tmp_path / "out")
    assert len(pipeline.EpisodeSource(tmp_path / "data" / "train")) == 2
