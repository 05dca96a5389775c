"""Imputation and scaling within groups, and patients who drop out."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main

pytestmark = pytest.mark.filterwarnings("error::nested_q.DataWarning")
ROLES = {"episode": "id", "time": "t", "state": "mg", "action": "a", "reward": "r", "group": "drug"}


def doses(unit=1.0):
    """Raising pays below each drug's usual dose, which is 20 mg of one and 75 of the other."""
    rng, ids = np.random.default_rng(0), np.arange(360) // 3
    z, raised, is_weak = rng.normal(size=360), rng.integers(2, size=360), ids % 3 == 0
    return pd.DataFrame(
        {
            "id": ids,
            "t": np.arange(360) % 3,
            "drug": np.where(is_weak, "weak", "strong"),
            "mg": np.where(is_weak, unit * (75 + 15 * z), 20 + 4 * z),
            "a": raised,
            "r": -raised * z + rng.normal(0, 0.3, 360),
        }
    )


def read(frame, **options):
    return nq.Transitions.from_frame(frame, **ROLES, background="strong", **options)


def test_groups_that_barely_overlap_are_named():
    with pytest.warns(nq.DataWarning, match=r"barely overlap: 'mg'.*'weak'.*scale_within_groups=\['mg'\]"):
        read(doses())
    assert len(read(doses(0.3))) == 360


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
@pytest.mark.parametrize("dynamics", [None, HierarchicalLinear()])
def test_scaling_within_groups_makes_a_groups_unit_irrelevant(dynamics):
    def fit(unit):
        rule = [(1, ("mg", ">=", 90 * unit), ("drug", "==", "weak"))]
        model = nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=8, forbid=rule, dynamics=dynamics, max_iter=8)
        return model.fit(read(doses(unit), scale_within_groups="mg"))

    states, one, other = np.array([[60.0], [89], [90]]), fit(1), fit(4)
    q = one.posterior(states, "weak")
    assert_allclose(other.posterior(4 * states, "weak").draws, q.draws, atol=1e-6)
    assert q.allowed[:, 1].tolist() == [True, True, False]
    assert q.contrast(1, 0).mean == pytest.approx([1, -1, -1], abs=0.3)
    assert np.abs(one.group_difference(states).contrast(1, 0).mean).max() < 0.2
    if dynamics:
        assert_allclose(
            other.dynamics_error_["rmse"] / one.dynamics_error_["rmse"].clip(1e-9), [1, 1, 0, 4, 1, 0]
        )


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_each_group_is_imputed_and_scaled_by_its_own_values_after_loading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = doses().assign(site="a")
    frame.loc[[0, 3], "mg"] = -999
    medians = frame.drop([0, 3]).groupby("drug")["mg"].median()[["weak", "strong"]].to_numpy()
    data = read(frame, missing={"mg": -999}, impute="median", scale_within_groups="mg")
    assert_array_equal(data.states[[0, 3], 0], medians)
    frame.to_csv("t.csv", index=False)
    roles = " ".join(f"--{role} {name}" for role, name in (ROLES | {"episode": "site,id"}).items())
    result = CliRunner().invoke(
        main,
        f"fit t.csv {roles} --background strong --missing mg=-999 --impute median --scale-within-groups mg "
        "--approximator linear --gamma 0 --draws 8 --out m.nq",
    )
    assert result.exit_code == 0, result.output
    expected = (
        nq.NFQI(HierarchicalLinear(), gamma=0, draws=8).fit(data).posterior(medians, ["weak", "strong"])
    )
    for blank in (np.nan, -999.0):
        found = nq.load("m.nq").posterior([blank, blank], ["weak", "strong"])
        assert_allclose(found.draws, expected.draws, atol=1e-6)


def test_a_group_with_no_values_is_filled_from_the_others_with_a_notice():
    frame = doses().assign(mg=lambda rows: rows["mg"].mask(rows["drug"] == "weak"))
    with pytest.warns(nq.DataWarning, match="empty in every row of group 'weak'"):
        assert read(frame, impute="median").states[0, 0] == frame["mg"].median()


WIDE = pd.DataFrame(
    {"a1": [0, 1, 1], "y1": [1.0, 2, 3], "o": [4, 5, 6], "a2": [1, None, 0], "y2": [10, None, None]}
)


def lengthened(**options):
    return nq.wide_to_long(
        WIDE, action=["a1", "a2"], reward=["y1", "y2"], state={"x": [None, "o"]}, **options
    )


def test_a_blank_that_may_be_a_responders_is_refused_until_its_meaning_is_given():
    with pytest.raises(nq.DataError, match=r"'y2' is blank.*row 1\..*blank='dropout'"):
        lengthened()
    ended = lengthened(blank="end")
    assert ended["terminal"].tolist() == [False, True, True, False, False]
    assert_array_equal(ended["reward"], [1, 10, 2, 3, np.nan])


def test_a_dropout_is_truncated_and_keeps_the_last_state_seen():
    roles = {"episode": "episode", "time": "stage"} | {
        role: role for role in ("action", "reward", "terminal")
    }
    with pytest.warns(nq.DataWarning, match="last row of 1 truncated"):
        data = nq.Transitions.from_frame(lengthened(blank="dropout"), state="x", **roles)
    assert (data.rewards.tolist(), data.terminals.tolist()) == ([1, 10, 2, 3], [False, True, False, False])
    assert_array_equal(data.next_states[:, 0], [4, np.nan, np.nan, 6])
