"""`select_starts` with masks and with a negated field."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from tests.helpers import write

LENGTHS = [0, 1, 3, 0, 2, 2, 5, 0]
STEPS = [(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)]


@pytest.fixture(scope="module")
def flagged(tmp_path_factory):
    def steps(step):
        odd = step % 2 == 1
        return {"odd": odd, "column": odd[:, None].astype(np.float32), "step": step, "~named": odd}

    return write(tmp_path_factory.mktemp("flagged"), [steps(np.arange(length)) for length in LENGTHS])


def selected(source):
    listed = zip(*source.constraints.starts, strict=True)
    return [(episode, step) for episode, first, stop in listed for step in range(first, stop)]


@given(st.lists(st.booleans(), min_size=len(STEPS), max_size=len(STEPS)))
def test_masks_select_their_true_steps_in_every_form(flagged, flat):
    masks = np.split(np.array(flat), np.cumsum(LENGTHS)[:-1])
    for form in (flat, np.array(flat), masks, iter(masks), [m.tolist() for m in masks], [m[:, None] for m in masks]):
        assert selected(flagged.select_starts(form)) == [step for step, on in zip(STEPS, flat, strict=True) if on]


def test_rows_of_two_bools_are_masks_and_not_ranges(flagged):
    assert selected(flagged.select([4, 5]).select_starts(np.array([[False, True], [True, True]]))) == [
        (0, 1),
        (1, 0),
        (1, 1),
    ]


@pytest.mark.parametrize(("name", "rest"), [("~odd", 0), ("column", 1), ("~column", 0), ("~named", 1), ("~~named", 0)])
def test_a_field_or_its_negation(flagged, name, rest):
    assert selected(flagged.select_starts(name)) == [(episode, step) for episode, step in STEPS if step % 2 == rest]


def test_a_field_and_its_mask_give_the_same_order(flagged):
    views = flagged.select_starts("~odd"), flagged.select_starts([np.arange(length) % 2 == 0 for length in LENGTHS])
    one, other = (iter(pipeline.Loader(view, 1, 4, sampling="window")).get_state() for view in views)
    assert one == other


@pytest.mark.parametrize(
    ("starts", "problem"),
    [
        ("~step", "one bool per step"),
        ("~od", "Did you mean 'odd'"),
        (np.ones(len(LENGTHS), bool), "8 entries, but the source has 13 steps.*source.select"),
        ([[True]], "masks of 1 episodes"),
        (np.ones((8, 5), bool), "Episode 0 needs a mask of 0 bools"),
        ([[], [True], [(0, 2)], *[[]] * 5], "Episode 2 needs a mask of 3 bools"),
        ([[], [True], [0, 1, 1], *[[]] * 5], "has int64 values"),
        ([np.ones(length, int) for length in LENGTHS], "a mask of bools"),
        ([True, *[2] * 12], "a mask of bools"),
    ],
)
def test_what_is_no_mask_of_the_steps_is_refused(flagged, starts, problem):
    with pytest.raises(pipeline.UsageError, match=problem):
        flagged.select_starts(starts)
