"""Every variant of the kernel does what the reference executor does, and that gives the values that were stored.

The shards are made here from the format's description, so any layout can be tried. With KERNEL_UNDER_TEST set to a
command that runs driver.c, the variants are those of that program.
"""

import contextlib
import errno
import itertools
import os
import struct
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st

from pipeline import kernel
from pipeline.files.storage.base import Range
from pipeline.files.storage.extents import Extent, Extents
from pipeline.store.codecs.video import colour
from pipeline.store.format.index import ROW
from pipeline.store.read import executors, reference
from pipeline.store.read.plan import CUT_SHORT, FAILS_CHECKSUM, ReadPlan, RecordRead, StepRead, Target, scaling_table
from pipeline.store.read.ranges import ranges_of
from tests.helpers import assert_same
from tests.store.kernel import emulated

pytestmark = pytest.mark.stress

NATIVE = {name: executors.of_variant(name).execute for name in kernel.variants() if name != kernel.REFERENCE}
VARIANTS = emulated.executors(os.environ["KERNEL_UNDER_TEST"]) if "KERNEL_UNDER_TEST" in os.environ else NATIVE
BLOCK, UNTOUCHED = 65512, 0xA5
EXTREMES = st.sampled_from([-(2**63), -1, 0, 3, 2**31, 2**40, 2**56, 2**61 - 1, 2**61, 2**63 - 1])


def mask(seal, logical):
    x = (logical * 0x9E3779B97F4A7C15 + seal) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % 2**32


def make_shard(rng, groups, lengths, first_offset):
    """The file, the index entries, each episode's steps by group, and each (episode, logical offset, payload)."""
    logical, entries, values, records = bytearray(first_offset), [], [], []
    for episode, length in enumerate(lengths):
        seal = int(rng.integers(2**64, dtype=np.uint64))
        entries.append((length, 0, seal, len(logical)))
        values.append(
            [rng.integers(0, 256, (length if per_step else 1, size), np.uint8) for size, _, per_step in groups]
        )
        for (_, per_record, _), steps in zip(groups, values[-1], strict=True):
            crc = 0
            for at in range(0, len(steps), per_record):
                payload = steps[at : at + per_record].tobytes()
                logical += bytes(42 + next(n for n in range(1, 6) if len(payload) + 8 < 128**n))
                logical += struct.pack("<I", crc ^ mask(seal, len(logical)))
                records.append((episode, len(logical), payload))
                logical += payload
                logical += struct.pack("<I", (crc := crc32c(payload, crc)) ^ mask(seal, len(logical)))
    file = b"".join(b"\xee" * 24 + logical[at : at + BLOCK] for at in range(0, len(logical), BLOCK))
    return file, np.array(entries, ROW), values, records


def step_read(draw, case, number):
    group = draw(st.integers(0, len(case.groups) - 1))
    size, width = case.groups[group][0], draw(st.integers(0, 9))
    offsets = draw(st.lists(st.integers(-4, 14), min_size=width, max_size=width) | st.just(list(range(width))))
    steps = case.rng.integers(-2, 8, (len(case.episodes), 1)) + np.array(offsets, np.int64) * draw(st.integers(1, 3))
    zero_pad, whole = draw(st.booleans()), np.zeros((*steps.shape, size), np.uint8)
    for row, episode in enumerate(case.episodes):
        stored = case.values[episode][group]
        inside = (steps[row] >= 0) & (steps[row] < len(stored))
        if len(stored):
            whole[row] = stored[steps[row].clip(0, len(stored) - 1)] * (inside | (not zero_pad))[:, None]
    cuts, targets = sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=3))}), []
    for low, high in itertools.pairwise(cuts):
        key, scaling, case.expected[number, low] = (number, low), None, whole[..., low:high].copy()
        if channels := draw(st.sampled_from([0, 0, 0, 1, 3, 4, 24])):
            terms = (case.rng.normal(size=(6, channels)) * [[99], [1e-6], [50], [1], [1], [1]]).astype(np.float32)
            terms[4:] = (terms[4] - 3, terms[4] + 3) if draw(st.booleans()) else ([-np.inf], [np.inf])
            coarse, fine, scale, shift, least, most = terms[:, np.arange(high - low) % channels]
            case.expected[key] = ((whole[..., low:high] - coarse - fine) / scale + shift).clip(least, most).copy("C")
            scaling = scaling_table(terms)
        targets.append(Target(key, low, high - low, scaling))
    return StepRead(group, steps, zero_pad, tuple(targets))


def record_read(case, number):
    chosen = [
        (row, start, payload)
        for row, episode in enumerate(case.episodes)
        for owner, start, payload in case.records
        if owner == episode and case.rng.random() < 0.7
    ]
    sizes = np.array([len(payload) for *_, payload in chosen], np.int64)
    case.expected[number] = np.frombuffer(b"".join(payload for *_, payload in chosen), np.uint8)
    case.row_of_byte[number] = np.array([row for row, *_ in chosen], np.int64).repeat(sizes)
    places = np.array([(row, start) for row, start, _ in chosen], np.int64).reshape(-1, 2)
    return RecordRead(number, np.column_stack([places, sizes, sizes.cumsum() - sizes]))


@st.composite
def cases(draw):
    case = SimpleNamespace(rng=np.random.default_rng(draw(st.integers(0, 2**32))), expected={}, row_of_byte={})
    sizes = st.integers(1, 130) | st.integers(250, 700) | st.integers(16_370, 16_380) | st.integers(30_000, 140_000)
    group = st.tuples(sizes, st.sampled_from([1, 1, 2, 5]), st.sampled_from([True, True, False]))
    case.groups = draw(st.lists(group, min_size=1, max_size=3))
    lengths = draw(st.lists(st.integers(0, 12), min_size=1, max_size=3))
    first_offset = draw(st.just(40) | st.integers(BLOCK - 400, BLOCK))
    case.file, entries, case.values, case.records = make_shard(case.rng, case.groups, lengths, first_offset)
    case.episodes = draw(st.lists(st.integers(0, len(lengths) - 1), max_size=5))
    shards = np.array([draw(st.sampled_from([1, 1, 1, -1])) for _ in case.episodes], np.int64)
    kinds = draw(st.lists(st.sampled_from(["steps", "steps", "records"]), min_size=1, max_size=3))
    reads = [step_read(draw, case, n) if kind == "steps" else record_read(case, n) for n, kind in enumerate(kinds)]
    case.plan = ReadPlan(np.array(case.groups, np.int64), entries[case.episodes], shards, tuple(reads))
    case.way = draw(st.sampled_from(["memory", "descriptor", "ranges"]))
    return case


@contextlib.contextmanager
def extents_of(case):
    """Shard 1, beside others that must not be taken for it. Copies let ASan see a read past an extent's end."""
    data, others = np.frombuffer(case.file, np.uint8), [Extent(n, 0, np.zeros(70_000, np.uint8)) for n in (0, 2)]
    with tempfile.TemporaryFile() as file:
        if case.way == "descriptor":
            file.write(case.file)
            file.flush()
            yield Extents([*others, Extent(1, 0, None, file.fileno())])
        else:
            whole = [Range(1, 0, len(data))]
            ranges = ranges_of(case.plan, np.full(3, len(data)), 1 << 20) if case.way == "ranges" else whole
            yield Extents([*others, *(Extent(1, start, data[start:stop].copy()) for _, start, stop, _ in ranges)])


def run(execute, case, extents):
    """Returns the failures, and checks that every other row is right and that rows without a shard are left alone."""
    out = {key: np.full(like.nbytes, UNTOUCHED, np.uint8).view(like.dtype) for key, like in case.expected.items()}
    _, failures = execute(case.plan, extents, out)
    idle = case.plan.shards < 0
    good = ~idle & ~np.isin(np.arange(len(idle)), [row for row, *_ in failures] + getattr(case, "forged", []))
    for key, expected in case.expected.items():
        rows = case.row_of_byte.get(key, np.arange(len(idle)).repeat(expected.nbytes // max(len(idle), 1)))
        found, expected = out[key].view(np.uint8), expected.reshape(-1).view(np.uint8)
        assert np.array_equal(found[good[rows]], expected[good[rows]])
        assert (found[idle[rows]] == UNTOUCHED).all()
    return failures


def failures_that_all_agree_on(case):
    with extents_of(case) as extents:
        expected = run(reference.execute, case, extents)
        for name, execute in VARIANTS.items():
            assert run(execute, case, extents) == expected, name
    return expected


def test_the_kernel_is_built_and_offers_what_the_cpu_has():
    assert "portable" in VARIANTS, "install again where there is a C compiler"
    assert set(os.environ.get("KERNEL_MUST_HAVE", "").split()) <= set(VARIANTS)


@given(cases())
def test_intact_shards_give_their_values(case):
    assert failures_that_all_agree_on(case) == []


@given(cases(), st.data())
def test_damage_fails_the_same_rows_and_changes_no_other(case, data):
    file = bytearray(case.file)
    near_words = [start + 24 * (start // BLOCK + 1) + shift for _, start, _ in case.records for shift in (-4, -1, 0)]
    for place in data.draw(st.lists(st.integers(0, len(file)) | st.sampled_from(near_words or [0]), max_size=6)):
        file[place % len(file)] ^= 1 << place % 8
    case.file = bytes(file[: data.draw(st.just(len(file)) | st.integers(0, len(file)))])
    assert {code for _, code, _ in failures_that_all_agree_on(case)} <= {CUT_SHORT, FAILS_CHECKSUM}


@given(cases(), st.data())
def test_no_offset_or_size_from_a_file_is_trusted(case, data):
    case.way, case.forged = case.way.replace("ranges", "memory"), []
    for row in range(len(case.episodes)):
        if column := data.draw(st.sampled_from([None, "length", "offset"])):
            case.plan.entries[column][row] = data.draw(EXTREMES | st.integers(0, len(case.file)))
            case.forged.append(row)  # a shorter length pads where the true one does not
    for read in case.plan.reads:
        for record in read.records[:2] if isinstance(read, RecordRead) else ():
            record[data.draw(st.integers(1, 2))] = data.draw(EXTREMES.filter(lambda size: size not in (0, 3)))
            case.forged.append(record[0])
    failures_that_all_agree_on(case)


@pytest.mark.parametrize("execute", VARIANTS.values(), ids=VARIANTS)
def test_every_size_and_alignment_is_summed_and_every_bit_counts(execute):
    rng = np.random.default_rng(0)
    for size in [*range(1, 70), *range(250, 470, 3)]:
        file, entries, values, records = make_shard(rng, [(size, 1, True)], [3], 40)
        read = StepRead(0, np.arange(3)[None], False, (Target("x", 0, size),))
        plan = ReadPlan(np.array([[size, 1, 1]]), entries, np.array([0]), (read,))
        memory, out = np.frombuffer(file, np.uint8).copy(), {"x": np.zeros((3, size), np.uint8)}
        assert execute(plan, Extents([Extent(0, 0, memory)]), out) == (3 * (size + 8), [])
        assert np.array_equal(out["x"], values[0][0])
        position = 24 + records[1][1] - 4
        memory[position + rng.integers(size + 8)] ^= 1 << size % 8
        assert execute(plan, Extents([Extent(0, 0, memory)]), out)[1] == [(0, FAILS_CHECKSUM, position)]


@pytest.mark.parametrize("execute", [*NATIVE.values(), reference.execute], ids=[*NATIVE, "reference"])
def test_a_failing_read_gives_its_errno(execute, tmp_path):
    plan, descriptor = small_plan(), os.open(tmp_path, os.O_RDONLY)
    _, failures = execute(plan, Extents([Extent(0, 0, None, descriptor)]), {"x": np.zeros(16, np.uint8)})
    os.close(descriptor)
    assert [code for _, code, _ in failures] == [-errno.EISDIR]


def test_the_reference_continues_short_reads(monkeypatch):
    file, entries, values, _ = make_shard(np.random.default_rng(0), [(8, 1, True)], [2], 40)
    monkeypatch.setattr(os, "pread", lambda descriptor, size, at: file[at : at + min(size, 3)])
    out = {"x": np.zeros((2, 8), np.uint8)}
    assert reference.execute(small_plan(entries=entries), Extents([Extent(0, 0, None, 99)]), out)[1] == []
    assert np.array_equal(out["x"], values[0][0])


def small_plan(group=0, steps=None, target=None, **changes):
    read = StepRead(group, np.array([[0, 1]]) if steps is None else steps, False, (target or Target("x", 0, 8),))
    return ReadPlan(np.array([[8, 1, 1]]), np.array([(2, 0, 0, 40)], ROW), np.array([0]), (read,))._replace(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"group": 1},
        {"group": -1},
        {"steps": np.array([[0, 1, 2]])},
        {"steps": np.array([[0, 1, 2, 3]])[:, ::2]},
        {"target": Target("y", 0, 8)},
        {"target": Target("x", 1, 8)},
        {"target": Target("x", -1, 8)},
        {"target": Target("x", 0, 8, scaling_table(np.ones((6, 1))))},
        {"target": Target("x", 0, 2, np.ones(6, np.float32))},
        {"groups": np.array([[8, 0, 1]])},
        {"groups": np.array([[8, 2**60, 1]])},
        {"shards": np.array([0, 0])},
        {"reads": (RecordRead("x", np.array([[1, 90, 8, 0]])),)},
    ],
    ids=str,
)
def test_a_plan_that_does_not_fit_its_arrays_is_refused(changes):
    with pytest.raises(ValueError, match="inconsistent|contiguous"):
        NATIVE["portable"](small_plan(**changes), Extents([]), {"x": np.zeros(16, np.uint8)})


def test_every_variant_converts_to_rgb_as_the_reference_does():
    command, rng = os.environ.get("KERNEL_UNDER_TEST"), np.random.default_rng(0)
    variants = emulated.converters_to_rgb(command) if command else {name: colour.of_variant(name) for name in NATIVE}
    assert variants.keys() == VARIANTS.keys()
    matrices = itertools.cycle(sorted({matrix for pair in colour._MATRICES.values() for matrix in pair}))
    for width, by in zip([*range(1, 100), 255, 256, 257, 641], matrices, strict=False):
        levels = np.array([0, 1, 16, 128, 235, 255] if width % 3 == 0 else range(256), np.uint8)
        gap, chroma_lines = rng.integers(1, 3), rng.choice([2, 4])
        y = rng.choice(levels, (4 * gap, width))[::gap]
        u, v = rng.choice(levels, (2, chroma_lines * gap, (width + 1) // 2))[:, ::gap]
        expected = np.full((4, width + gap - 1, 3), UNTOUCHED, np.uint8)
        colour.to_rgb(by, y, u, v, expected[:, :width])
        for convert in variants.values():
            found = np.full_like(expected, UNTOUCHED)
            convert(by, y, u, v, found[:, :width])
            assert_same(found, expected)


@pytest.mark.parametrize("variant", NATIVE)
def test_planes_that_do_not_fit_are_refused(variant):
    y, half, out = np.zeros((4, 6), np.uint8), np.zeros((2, 3), np.uint8), np.zeros((4, 6, 3), np.uint8)
    for planes in (
        (y, half[:1], half[:1], out),
        (y, half, half[:1], out),
        (y, half[:, :2], half, out),
        (y, half, half[:, :2], out),
        (y, half, half, out[:3]),
        (y, half, half, out[:, :5]),
        (y, half, half, out[..., :2]),
        (y, half, half, out[..., ::-1]),
        (y[:, ::-1], half, half, out),
        (y.astype(np.uint16), half, half, out),
        (y[0], half, half, out),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            colour.of_variant(variant)((0,) * 6, *planes)
