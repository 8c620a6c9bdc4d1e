"""--sidecars: captions, JSON and logs beside videos. A log's values encode their clip and their frame."""

import json
import os
from fractions import Fraction

import numpy as np
import pytest

import converters
from converters.readers.sidecars import survey
from pipeline import DataError, EpisodeSource, UsageError
from tests.converters.inputs import movie, npz
from tests.helpers import episodes, put
from tests.videos import copy_packets, moving, played, write_video

CLEAN = "x,n,key\n0.5,0,w\n1.5,1,a\n2.25,2,é\n"


def clips(folder, *lengths, **beside):
    """`beside` has each clip's file by suffix, or None."""
    for number, length in enumerate(lengths):
        put(folder / f"{number}.mp4", movie(length)[0])
        for suffix, files in beside.items():
            if (file := files[number]) is not None:
                file = json.dumps(file) if isinstance(file, dict) else file
                put(folder / f"{number}.{suffix.replace('_', '.')}", file.encode() if isinstance(file, str) else file)
    return folder


def log(rows, name="a"):
    return f"{name}\n" + "".join(f"{row}\n" for row in rows)


def convert(folder, out="out", **options):
    out = folder.parent / out
    converters.convert(folder, out, **{"sidecars": True, "workers": None, **options})
    return EpisodeSource(out)


def each(source, name):
    return [np.asarray(source[number][name]).tolist() for number in range(len(source))]


def test_each_kind_gives_its_fields_and_no_other_id(tmp_path):
    lines = "\n".join(json.dumps({"mouse": {"dx": n / 2}, "keys": ["w"] * n, "pos": [n, 1]}) for n in range(3))
    about = {"score": 0.5, "source": {"url": "u", "size": [3, 4]}, "video": "0.mp4", "_id": 7}
    folder = clips(tmp_path / "in", 3, txt=["a cat\n"], json=[about], jsonl=[lines], csv=[CLEAN], cls=["4"])
    np.save(folder / "0.npy", np.arange(6, dtype="f2").reshape(3, 2))
    np.save(folder / "0.joints.npy", np.arange(3, dtype=">i2"))
    npz(folder / "0.npz", action=np.eye(3, dtype="f4"), seed=5)
    source = convert(folder)
    found = {name: each(source, name)[0] for name in source.fields if name not in ("video", "keys")}
    assert found == {
        **{"file_name": "0.mp4", "caption": "a cat", "cls": 4, "seed": 5, "json/video": "0.mp4", "json/_id": 7},
        **{"score": 0.5, "source/url": "u", "source/size": [3, 4]},
        **{"x": [0.5, 1.5, 2.25], "n": [0, 1, 2], "key": ["w", "a", "é"]},
        **{"mouse/dx": [0, 0.5, 1], "pos": [[0, 1], [1, 1], [2, 1]]},
        **{"data": [[0, 1], [2, 3], [4, 5]], "joints": [0, 1, 2], "action": np.eye(3).tolist()},
    }
    assert [list(step) for step in source[0]["keys"]] == [[], ["w"], ["w", "w"]]
    assert [source.fields[name].dtype.name for name in ("data", "action", "n")] == ["float16", "float32", "int64"]
    assert converters.verify(tmp_path / "out", folder).ok

    (report,) = converters.convert(folder, tmp_path / "plain")
    assert list(report.fields) == ["video", "file_name"]
    assert any("0.csv" in note and "--sidecars adds them" in note for note in report.notes)
    assert EpisodeSource(tmp_path / "plain").ids.tolist() == source.ids.tolist()
    assert "--sidecars" in converters.verify(tmp_path / "plain", folder).problems[0]


def test_options_name_their_fields(tmp_path):
    folder = clips(tmp_path / "in", 3, txt=["a"], csv=[CLEAN.replace("0.5", "0.1")], json=["{broken"])
    options = {"rename": {"caption": "text"}, "fields": {"x": "float32"}, "per_episode": "n"}
    source = convert(folder, drop=["key", "*.json"], **options)
    assert list(source.fields) == ["video", "file_name", "text", "x", "n"]
    assert source[0]["x"].dtype == np.float32 and source[0]["x"][0] == np.float32(0.1)
    assert not source.fields["n"].per_step and each(source, "n") == [[0, 1, 2]]
    assert converters.verify(tmp_path / "out", folder).ok
    with pytest.raises(UsageError, match="captoin.*caption"):
        convert(folder, "other", keep=["video", "captoin"])


def test_a_glob_of_videos_finds_them(tmp_path):
    folder = clips(tmp_path / "in", 2, 3, txt=["a", "b"])
    assert episodes("convert", folder / "*.mp4", "--out", tmp_path / "out", "--sidecars").status == 0
    assert each(EpisodeSource(tmp_path / "out"), "caption") == ["a", "b"]
    assert converters.verify(tmp_path / "out", folder / "*.mp4").ok


def test_values_that_are_missing_or_of_mixed_type_are_all_kept(tmp_path):
    about = [{"n": 1, "score": 1, "tags": [], "odd": 1, "big": 2**60 + 1, "box": [1, 2]} for _ in range(20)]
    about[17] = {"n": 2, "score": None, "tags": ["a"], "odd": "x", "rare": "here", "ok": True, "list": [{"a": 1}]}
    about[18]["score"], about[19] = 0.25, about[19] | {"odd": {"a": 1}}
    folder = clips(tmp_path / "in", *[2] * 20, json=about, txt=["a"] * 19 + [None])
    source = convert(folder).select([16, 17, 18, 19])
    np.testing.assert_equal(each(source, "score"), [1, np.nan, 0.25, 1])
    np.testing.assert_equal(each(source, "ok"), [np.nan, 1, np.nan, np.nan])
    np.testing.assert_equal(each(source, "box")[:2], [[1, 2], [np.nan] * 2])
    assert source.fields["n"].dtype == np.int64 and each(source, "n") == [1, 2, 1, 1]
    assert each(source, "tags") == [[], ["a"], [], []]
    assert each(source, "odd") == ["1", "x", "1", '{"a": 1}']
    assert each(source, "big")[:2] == [str(2**60 + 1), ""]
    assert each(source, "rare") == ["", "here", "", ""] and each(source, "list")[1] == '[{"a": 1}]'
    assert each(source, "caption") == ["a", "a", "a", ""]
    assert converters.verify(tmp_path / "out", folder).ok


@pytest.mark.parametrize(("other", "names"), [("b", ["caption"]), ("c", ["caption", "json/caption"])])
def test_a_caption_in_the_json_is_a_field_only_if_it_differs(tmp_path, other, names):
    source = convert(clips(tmp_path / "in", 2, 3, txt=["a", "b"], json=[{"caption": "a"}, {"caption": other}]))
    assert list(source.fields)[2:] == names and each(source, names[-1]) == ["a", other]


def with_hole(folder, codec="libx264"):
    """60 frames at 30 a second, with two seconds missing before frame 30."""

    def delayed(packets):
        for packet in packets[30:]:
            packet.pts, packet.dts = (time + int(2 / Fraction(packet.time_base)) for time in (packet.pts, packet.dts))
        return packets

    options = {"g": "10", "bf": "0"}
    whole = write_video(folder.parent / "whole.mp4", moving(60), codec, options, rate=30)
    folder.mkdir()
    return copy_packets(whole, folder / "a.mp4", delayed)


@pytest.mark.parametrize("how", ["kept", "linked", "decoded"])
@pytest.mark.parametrize(
    "options", [{"fps": 12}, {"fps": 25}, {"fps": 45}, {"gaps": "cut"}, {"gaps": "cut", "fps": 12}], ids=str
)
@pytest.mark.stress
def test_each_step_has_the_row_of_the_frame_that_it_shows(tmp_path, how, options):
    frames = played(with_hole(tmp_path / "in", "mpeg4" if how == "decoded" else "libx264"))
    put(tmp_path / "in" / "a.csv", log(range(60), "frame").encode())
    source = convert(tmp_path / "in", link=how == "linked", **options)
    plain = convert(tmp_path / "in", "plain", sidecars=False, **options)
    assert source.ids.tolist() == plain.ids.tolist() and source.lengths.tolist() == plain.lengths.tolist()
    assert len(source) == 1 + ("gaps" in options)
    for episode in map(source.__getitem__, range(len(source))):
        errors = np.abs(episode["video"][:, None].astype(int) - frames[None]).sum(axis=(2, 3, 4))
        assert episode["frame"].tolist() == errors.argmin(axis=1).tolist()
    assert converters.verify(tmp_path / "out", tmp_path / "in").ok


def test_a_jump_in_a_logs_clock_is_a_gap(tmp_path):
    folder = clips(tmp_path / "in", 10, csv=[log([0, 1, 2, 3, 4, 50, 51, 52, 53, 54], "timestamp")])
    with pytest.raises(DataError, match="'timestamp' jumps from 4 to 50.*--gaps cut"):
        convert(folder)
    assert each(convert(folder, "cut", gaps="cut", fps=5), "timestamp") == [[0, 2, 4], [51, 53]]


def test_a_transform_slices_logs_with_the_video(tmp_path):
    folder = clips(tmp_path / "in", 6, csv=[log(range(6))], txt=["a"])
    source = convert(folder, transform=lambda episode: [episode[:2], episode[2::2]], workers=1)
    assert each(source, "a") == [[0, 1], [2, 4]] and each(source, "caption") == ["a", "a"]


@pytest.mark.parametrize(
    ("rows", "align", "expected", "frames"),
    [
        (3, "trim", [1, 2, 3], 3),
        (3, "pad", [1, 2, 3, 0], 4),
        (5, "trim", [1, 2, 3, 4], 4),
        (5, "pad", [1, 2, 3, 4, 5], 4),
    ],
)
def test_a_log_of_another_length_asks(tmp_path, rows, align, expected, frames):
    folder = clips(tmp_path / "in", 4, csv=[log(range(1, rows + 1))])
    with pytest.raises(DataError, match=f"0.csv: 'a' has {rows} rows, but its episode has 4 frames.*--align {align}"):
        convert(folder)
    episode = convert(folder, "aligned", align=align)[0]
    assert episode["a"].tolist() == expected
    np.testing.assert_array_equal(episode["video"][:frames], movie(4)[1][:frames])
    assert converters.verify(tmp_path / "aligned", folder).ok


@pytest.mark.parametrize("options", [{}, {"align": "pad"}, {"align": "trim"}, {"fps": 5}], ids=str)
def test_a_log_that_is_far_off_is_never_stretched(tmp_path, options):
    folder = clips(tmp_path / "in", 8, 4, csv=[log(range(4))] * 2)
    with pytest.raises(DataError, match="4 rows, but its episode has 8 frames.*--per-episode a"):
        convert(folder, **options)
    assert each(convert(folder, "rest", on_error="skip", **options), "file_name") == ["1.mp4"]


def test_a_missing_log_asks_and_is_then_padding(tmp_path):
    folder = clips(tmp_path / "in", 2, 3, csv=[log([4.0, 6.0]), None])
    with pytest.raises(DataError, match="1.csv: there are no values of 'a'.*Pass --align pad, which gives 2 episodes"):
        convert(folder)
    source = convert(folder, "padded", align="pad")
    assert each(source, "a") == [[4, 6], [0, 0, 0]]
    assert source.stats(["a"])["a"].mean == 5


def test_texts_and_lists_are_padded_with_empty_ones(tmp_path):
    source = convert(clips(tmp_path / "in", 2, 1, jsonl=['{"keys": ["w"], "mode": "run"}', None]), align="pad")
    assert each(source, "mode") == [["run", ""], [""]]
    assert [list(step) for number in (0, 1) for step in source[number]["keys"]] == [["w"], [], []]


def test_a_column_that_the_sample_lacks_has_a_way_in(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_SAMPLED_LOGS", 2)
    folder = clips(tmp_path / "in", 1, 2, 3, 1, csv=["a\n1", "a,b\n1,0.5\n2,1.5", log([1, 2, 3]), "a\n1"])
    with pytest.raises(DataError, match="it has 'b'.*Pass --field b=float64 --align pad"):
        convert(folder)
    assert each(convert(folder, "all", fields={"b": "float64"}, align="pad"), "b") == [[0], [0.5, 1.5], [0] * 3, [0]]


SAVED = {
    "bom": ("csv", CLEAN.encode("utf-8-sig")),
    "utf-16 and tabs": ("tsv", CLEAN.replace(",", "\t").encode("utf-16")),
    "crlf": ("csv", CLEAN.replace("\n", "\r\n")),
    "cr": ("csv", CLEAN.replace("\n", "\r")),
    "decimal commas": ("csv", CLEAN.replace(",", ";").replace(".", ",")),
    "stated separator": ("csv", "sep=;\n" + CLEAN.replace(",", ";")),
    "blank rows": ("csv", "\n" + CLEAN.replace("\n", "\n\n") + ",,\n"),
    "spaces and quotes": ("csv", CLEAN.replace(",", ", ").replace("w", '"w"')),
    "trailing separators": ("csv", CLEAN.replace("\n", ",\n")),
    "savetxt": ("csv", "# " + CLEAN.replace(",", " ")),
    "upper case": ("CSV", CLEAN),
    "whole name": ("mp4_csv", CLEAN),
    "json lines": (
        "jsonl",
        '\ufeff{"x":0.5,"n":0,"key":"w"}\r\n\r\n{"n":1,"x":1.5,"key":"a"}\r\n{"x":2.25,"n":2,"key":"é"}',
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_log_as_people_save_it_gives_the_same(tmp_path, how):
    suffix, data = SAVED[how]
    source = convert(clips(tmp_path / "in", 3, **{suffix: [data]}))
    found = {name: each(source, name)[0] for name in list(source.fields)[2:]}
    assert found == {"x": [0.5, 1.5, 2.25], "n": [0, 1, 2], "key": ["w", "a", "é"]}


def test_captions_as_people_save_them_give_the_same(tmp_path):
    saved = ["é\nb".encode("utf-8-sig"), "é\r\nb\r\n".encode("utf-16"), None, None]
    folder = clips(
        tmp_path / "in", 1, 2, 3, 4, txt=saved, TXT=[None, None, "é\nb", None], mp4_txt=[None] * 3 + ["é\nb"]
    )
    assert each(convert(folder), "caption") == ["é\nb"] * 4


def test_tables_without_names_or_with_holes(tmp_path):
    folder = clips(tmp_path / "in", 2, csv=["1.0e+00 2.0e+00\n3.0e+00 4.0e+00\n"], b_csv=[",v,id\n0,,007\n1,2,010\n"])
    source = convert(folder)
    assert each(source, "data") == [[[1, 2], [3, 4]]] and each(source, "b/id") == [["007", "010"]]
    np.testing.assert_equal(each(source, "b/v"), [[np.nan, 2]])


REFUSED = {
    "0.txt: it is not text in UTF-8": {"txt": ["é".encode("cp1252")]},
    "0.json: it is not valid JSON": {"json": ['{"a": 1,}']},
    "0.json: it holds a JSON list": {"json": ["[1]"]},
    "0.jsonl: line 2 is not valid JSON": {"jsonl": ['{"a": 1}\n{"a":']},
    "line 3 has 3 values, but line 1 has 2": {"csv": ["a,b\n1,2\n1,2,3"]},
    "line 2 has 2 values, but line 1 has 1": {"csv": ["My log\na,b\n1,2"]},
    "has no name for column 2": {"csv": ["My log,\na,b\n1,2"]},
    "two columns named 'a'": {"csv": ["a,a\n1,2\n1,2"]},
    "line 2 has '1,234' in the column 'a', whose comma may mark": {"csv": ['a,b\n"1,234",2\n5,2']},
    "line 2 has '1,234.5' in the column 'a', which is no plain number": {"csv": ['a,b\n"1,234.5",2\n5,2']},
    "0.npy: it is damaged": {"npy": [b"\x93NUMPY\x01"]},
    "differ, and would give the same fields": {"txt": ["a"], "mp4_txt": ["b"]},
}


@pytest.mark.parametrize("text", REFUSED)
def test_a_bad_sidecar_is_named_with_its_cause(tmp_path, text):
    with pytest.raises(DataError, match=f"{text}.*--drop '"):
        convert(clips(tmp_path / "in", 2, **REFUSED[text]))


def test_a_stray_word_does_not_turn_numbers_into_text_unasked(tmp_path):
    folder = clips(tmp_path / "in", 3, imu_csv=["a,b\n0.5,1\n#DIV/0!,2\n1.5,3"], csv=["c\n0,5\n1\n1,5"])
    with pytest.raises(DataError, match="line 3 has '#DIV/0!'.*Pass --field imu/a=text"):
        convert(folder)
    source = convert(folder, "texts", fields={"imu/a": "text"})
    assert each(source, "imu/a") == [["0.5", "#DIV/0!", "1.5"]] and each(source, "c") == [[0.5, 1, 1.5]]


def test_cameras_share_sidecars_or_have_their_own(tmp_path):
    for number, length in enumerate([2, 3]):
        for camera in ("left", "right"):
            put(tmp_path / "in" / f"{number}.{camera}.mp4", movie(length)[0])
            put(tmp_path / "in" / f"{number}.{camera}.txt", f"{camera} {number}".encode())
        put(tmp_path / "in" / f"{number}.csv", log(range(length)).encode())
    source = convert(tmp_path / "in")
    assert each(source, "right/caption") == ["right 0", "right 1"] and each(source, "a") == [[0, 1], [0, 1, 2]]


def test_an_append_takes_the_datasets_types_and_notices_a_changed_sidecar(tmp_path):
    old = clips(tmp_path / "old", 2, json=[{"score": 0.5, "note": "n"}], csv=[log([0.5, 1])])
    new = clips(tmp_path / "new", 3, json=[{"score": 1}], npy=[None], csv=[log([1, 2, 3])])
    convert(old)
    source = convert(new, append=True)
    assert each(source, "score") == [0.5, 1] and each(source, "note") == ["n", ""]
    assert converters.verify(tmp_path / "out", [old, new]).ok and converters.verify(tmp_path / "out", new).ok
    put(new / "0.json", b'{"score": 20}')
    with pytest.raises(UsageError, match="sidecars of .*0.mp4 have changed"):
        convert(new, append=True)
    assert "in 'score'" in converters.verify(tmp_path / "out", [old, new]).problems[0]


def test_an_unfinished_conversion_is_not_carried_on_after_a_sidecar_has_changed(tmp_path):
    folder = clips(tmp_path / "in", 2, 3, txt=["a", "b"])
    converters.convert(folder, tmp_path / "out", sidecars=True, shard_size=1, task=(0, 2))
    os.utime(put(folder / "0.txt", b"c"), (1, 1))
    with pytest.raises(UsageError, match="unfinished conversion whose inputs differed"):
        convert(folder, shard_size=1)
