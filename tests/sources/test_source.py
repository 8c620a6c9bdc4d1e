import pickle
import shutil

import grain
import numpy as np
import pytest

import pipeline
from tests.helpers import LENGTHS, assert_same, coded, run_python, take, write, write_coded


def test_lengths_and_columns_need_no_shard(tmp_path, source):
    shutil.copytree(source.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*.array_record"))
    bare = pipeline.EpisodeSource(tmp_path / "copy")
    assert bare.lengths.tolist() == LENGTHS
    assert bare.lengths.dtype == np.int64
    assert bare.select([7, 2, 5]).column("title").tolist() == ["film 3", "film 1", "film 2"]
    assert repr(bare) == repr(source)


def test_views_index_their_parent(source):
    view = source.select([7, 2, 5, -1]).select([True, False, True, True])
    assert [episode["level"] for episode in view] == [7, 5, 12]
    assert_same(view.read(1, 40, 56, fields=["video"]), {"video": coded(5, 300)["video"][40:56]})
    assert_same(pickle.loads(pickle.dumps(view))[np.int32(-1)], source[12])
    assert view.fingerprint != source.select([5, 7, 12]).fingerprint
    assert len(source.select([])) == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s[13], "no episode 13"),
        (lambda s: s.read(2, 1, 5), "steps 1 to 5 of .*, episode 2, which has 4"),
        (lambda s: s.read(2, -1, 2), "steps -1 to 2"),
        (lambda s: s.read(2, fields=["vidoe"]), "Did you mean 'video'"),
        (lambda s: s.gather(np.array([2]), {"code": np.array([[4]])}), "inside their episodes"),
        (lambda s: s.gather([2, 3], {"code": [[0]]}), "1 rows, for 2 episodes"),
        (lambda s: s.gather([2], {"code": [0]}), "one for each episode"),
        (lambda s: s.gather([2, 3], {"code": [[0], [0, 1]]}), "equally long"),
        (lambda s: s.gather([2], {"code": [[0.5]]}), "integers"),
        (lambda s: s.gather([True], {"code": [[0]]}), "integers"),
        (lambda s: s.gather([-1], {"code": [[0]]}), "must lie in range"),
        (lambda s: s.gather([2], {"code": None}), "per step"),
        (lambda s: s.gather([2], {"level": [[0]]}), "per episode"),
        (lambda s: s.gather([2], {"cod": [[0]]}), "Did you mean 'code'"),
        (lambda s: s.select([True]), "mask has 1 entries"),
        (lambda s: s.select([0.5]), "episode numbers or a mask"),
        (lambda s: s.select([13]), "no episode 13"),
        (lambda s: s.column("code"), "per step"),
        (lambda s: s.split({"a": 0.5, "b": 0.2}), "add up to 1"),
        (lambda s: pipeline.EpisodeSource(s.path + "/nothing"), "does not exist"),
    ],
)
def test_bad_calls_are_explained(source, call, message):
    with pytest.raises(pipeline.UsageError, match=message):
        call(source)


def test_splits_follow_ids_whatever_else_is_in_the_dataset(tmp_path):
    def members(name, numbers, fractions, **settings):
        source = write(tmp_path / name, [({"n": [n]}, {"number": n, "film": f"f{n // 10}"}) for n in numbers])
        return {
            split: set(view.column("number"))
            for split, view in source.split(fractions, order="sorted", **settings).items()
        }

    whole = members("a", range(1000), {"train": 0.8, "val": 0.2})
    assert whole["train"] | whole["val"] == set(range(1000))
    assert not whole["train"] & whole["val"]
    assert 160 < len(whole["val"]) < 240
    other = members("b", range(1200, 100, -2), {"val": 0.2, "train": 0.8})
    assert other["val"] & set(range(1000)) == whole["val"] & set(range(102, 1000, 2))
    assert members("c", range(1000), {"train": 0.8, "val": 0.2}, seed=1) != whole
    grouped = members("d", range(1000), {"train": 0.8, "val": 0.2}, by="film")
    assert not {n // 10 for n in grouped["train"]} & {n // 10 for n in grouped["val"]}
    assert 80 < len(grouped["val"]) < 350


def test_it_is_a_grain_source(source):
    dataset = grain.MapDataset.source(source).map(pipeline.Normalize("video"))
    assert [episode["level"] for episode in dataset] == list(range(len(source)))
    assert_same(dataset[4]["video"], coded(4, 9)["video"] / np.float32(255))


@pytest.mark.stress
def test_it_works_in_data_loader_workers(python, source):
    code = """
        import sys, grain, pipeline
        from absl import flags
        flags.FLAGS.mark_as_parsed()
        source = pipeline.EpisodeSource(sys.argv[1])
        sampler = grain.samplers.IndexSampler(len(source), num_epochs=1)
        print(*(episode["level"] for episode in grain.DataLoader(data_source=source, sampler=sampler, worker_count=1)))
    """
    assert python.run(code, source.path).out.split() == list(map(str, range(13)))


def test_a_data_loader_restores_after_a_move(tmp_path, source):
    def iterator(path):
        sampler = grain.samplers.IndexSampler(len(source), num_epochs=1)
        return iter(grain.DataLoader(data_source=pipeline.EpisodeSource(path), sampler=sampler))

    first, second = iterator(source.path), iterator(shutil.copytree(source.path, tmp_path / "moved"))
    before = take(first, 5)
    second.set_state(first.get_state())
    assert [episode["level"] for episode in (*before, *second)] == list(range(13))


def test_a_pickle_notices_a_replaced_dataset(tmp_path):
    pickled = pickle.dumps(write_coded(tmp_path, [3]))
    write_coded(tmp_path, [4], overwrite=True)
    with pytest.raises(pipeline.DataError, match="replaced"):
        pickle.loads(pickled)


def test_relative_linked_and_read_only_paths(tmp_path, monkeypatch):
    folder = tmp_path / "é [1] *?"
    write_coded(folder, [5, 6])
    (tmp_path / "link").symlink_to(folder)
    for path in (*folder.iterdir(), folder):
        path.chmod(0o555)
    before = folder.stat().st_mtime_ns
    monkeypatch.chdir(tmp_path)
    sources = [pipeline.EpisodeSource(name) for name in (folder.name, "link", f"file://{folder}")]
    monkeypatch.chdir("/")
    for source in sources:
        assert take(pipeline.Loader(source, 5, 2, shuffle=False), 1)[0]["code"][0, 0] == 1000
    assert folder.stat().st_mtime_ns == before
    folder.chmod(0o755)


def test_writing_and_converting_import_no_framework():
    code = """
        import sys, converters.cli, pipeline
        pipeline.EpisodeWriter, pipeline.EpisodeSource, pipeline.Window
        print(sorted({"jax", "grain", "tensorflow", "orbax"} & set(sys.modules)))
    """
    assert run_python(code).out.strip() == "[]"


def test_a_split_can_be_split_again(tmp_path):
    rest = write(tmp_path, [{"n": [n]} for n in range(1000)]).split({"rest": 0.2, "train": 0.8})["rest"]
    halves = [
        view.split({"val": 0.5, "test": 0.5}, order="sorted") for view in (rest, pickle.loads(pickle.dumps(rest)))
    ]
    assert 0.35 < len(halves[0]["val"]) / len(rest) < 0.65
    assert halves[0]["val"].fingerprint == halves[1]["val"].fingerprint


def test_gather_takes_lists_and_any_integers_in_any_order(source):
    steps = {"code": [[3, 0, 3], [299, 1, 0]], "action": np.array([[1], [2]], np.uint8), "level": None}
    values, _ = source.gather((2, 5), steps)
    assert values["code"].tolist() == [[3003, 3000, 3003], [6299, 6001, 6000]]
    assert (values["action"][:, 0, 0].tolist(), values["level"].tolist()) == ([3001, 6002], [2, 5])


def test_gather_takes_a_mapping_that_makes_its_values_when_asked(tmp_path):
    source = write(tmp_path / "data", [dict.fromkeys("abcdef", np.arange(6))])
    np.savez(tmp_path / "steps.npz", **{name: np.array([[step]], np.int32) for step, name in enumerate("abcdef")})
    with np.load(tmp_path / "steps.npz") as steps:
        assert [value.tolist() for value in source.gather([0], steps)[0].values()] == [[[step]] for step in range(6)]
