"""Frames are matched by name and by index."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from support import trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

FRAME = trial_table()
SHUFFLED = FRAME.sample(frac=1, random_state=0)
KINDS = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.table,
    "batch": pa.record_batch,
    "records": lambda frame: frame.to_records(index=False),
}


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(HierarchicalLinear(), gamma=0, draws=8).fit(trial(state=["level", "week"]))


@pytest.mark.parametrize("kind", KINDS)
def test_other_libraries_frames_are_matched_by_name(model, kind):
    other = KINDS[kind](FRAME.iloc[:, ::-1])
    assert trial(other).schema == trial().schema
    assert_array_equal(trial(other).next_states, trial().next_states)
    swapped = KINDS[kind](FRAME[["week", "level"]])
    assert_array_equal(model.posterior(swapped, "renal").draws, model.posterior(FRAME, "renal").draws)
    wide = KINDS[kind](FRAME[["dose", "outcome"]])
    assert (
        nq.wide_to_long(wide, action=["dose"], reward="outcome")["action"].tolist() == FRAME["dose"].tolist()
    )


def test_named_values_are_never_taken_by_position(model):
    row = {"week": 3, "level": -1.0}
    expected = model.posterior([-1.0, 3], "renal").draws
    for states in (row, [row], pd.Series(row), {name: [value] for name, value in row.items()}):
        assert_array_equal(model.posterior(states, "renal").draws, expected)
    with pytest.raises(nq.DataError, match="no column 'level'"):
        model.posterior(pd.Series({"week": 3, "levle": -1.0}), "renal")


def test_series_are_matched_by_index_where_both_sides_have_one(model):
    states, expected = SHUFFLED[["level", "week"]], model.posterior(SHUFFLED)
    for one, group in (
        (states, FRAME["kidney"]),
        (states, pl.from_pandas(SHUFFLED["kidney"])),
        (states, pa.array(SHUFFLED["kidney"].tolist())),
        (states.to_numpy(), SHUFFLED["kidney"]),
        (pl.from_pandas(states), SHUFFLED["kidney"]),
    ):
        assert_array_equal(model.posterior(one, group).draws, expected.draws)
    kept = expected.recommend("keep", usual=SHUFFLED["dose"].tolist())
    assert_array_equal(model.predict(SHUFFLED, rule="keep", usual=FRAME["dose"]), kept)
    assert_array_equal(expected.recommend("keep", usual=FRAME["dose"]), kept)
    with pytest.raises(nq.DataError, match="index of group lacks"):
        model.predict(states, FRAME["kidney"].rename(str))


def test_a_restriction_is_matched_by_index_and_label(model):
    q, logged = model.posterior(SHUFFLED), pd.get_dummies(FRAME["dose"]).iloc[:, ::-1]
    assert q.restrict(logged).recommend().tolist() == SHUFFLED["dose"].tolist()
    assert q.restrict(pl.from_pandas(logged)).recommend().tolist() == FRAME["dose"].tolist()
    assert set(q.restrict(pd.Series({"none": True, "low": False, "high": False})).recommend()) == {"none"}


def test_arrays_that_have_an_index_are_matched_by_it():
    states = SHUFFLED[["level", "week"]]
    given = {"actions": FRAME["dose"], "rewards": FRAME["outcome"], "next_states": FRAME[["week", "level"]]}
    data = nq.Transitions.from_arrays(states=states, **given)
    assert_array_equal(np.c_[data.next_states, data.rewards], SHUFFLED[["level", "week", "outcome"]])
    assert data.index.equals(SHUFFLED.index)
    with pytest.raises(nq.DataError, match="in other places"):
        nq.Transitions.from_arrays(states=states, **given | {"next_states": FRAME[["week", "outcome"]]})


def test_a_list_is_a_compound_episode_and_is_refused_elsewhere():
    numbered = FRAME.assign(bed=FRAME["patient"].str[1:].astype(int) // 3)
    data = trial(numbered, episode=["site", "bed"])
    assert_array_equal(
        data.next_states[data.positions.argsort()], trial().next_states[trial().positions.argsort()]
    )
    for role in ("time", "reward", "terminal", "subject"):
        with pytest.raises(nq.DataError, match="combine the columns"):
            trial(**{role: ["left", "week"]})
