"""Stated regimes, against simulation of the true process."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import nested_q as nq
from nested_q.ope._regimes import embedded

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning")
ROLES = {"episode": "id", "time": "month", "state": "cd4", "action": "art", "reward": "y", "terminal": "end"}


def cohort(starts=None, n=3000):
    """Treatment is started once, and sooner in the sick. It lifts the count, and has a cost."""
    rng, tables = np.random.default_rng(0), []
    cd4, on = rng.normal(450, 100, n), np.zeros(n, bool)
    for visit in range(4):
        chance = rng.random(n)
        offers, on = (
            np.where(on, "treat", "treat|wait"),
            on | (starts(cd4) if starts else chance < expit((380 - cd4) / 150)),
        )
        following = cd4 + np.where(on, 30, -40) + rng.normal(0, 30, n)
        y = np.minimum(following, 450) / 100 - 0.2 * on + rng.normal(0, 0.2, n)
        columns = {
            "id": range(n),
            "month": 6 * visit,
            "cd4": cd4,
            "art": np.where(on, "treat", "wait"),
            "y": y,
        }
        tables.append(pd.DataFrame(columns | {"end": visit == 3, "offers": offers}))
        cd4 = following
    return pd.concat(tables, ignore_index=True)


def value(starts):
    return 4 * cohort(starts, 100_000)["y"].mean()


@pytest.fixture(scope="module")
def data():
    return nq.Transitions.from_frame(cohort(), available="offers", **ROLES)


@pytest.mark.parametrize(
    ("rule", "starts"),
    [
        ("treat", lambda cd4: cd4 > -np.inf),
        ("wait", lambda cd4: cd4 < -np.inf),
        ([("treat", ("cd4", "<", 400)), ("wait",)], lambda cd4: cd4 < 400),
        (
            lambda rows: np.where(rows.groupby("id")["cd4"].cummin() < 400, "treat", "wait"),
            lambda cd4: cd4 < 400,
        ),
    ],
    ids=["at once", "never", "rules", "function"],
)
def test_when_to_start(data, rule, starts):
    line = nq.ope.assess(data, nq.Regime(rule), level=0.99).verdict.iloc[0]
    assert line["value_lower"] < value(starts) < line["value_upper"]


def test_a_regime_serves_as_the_comparator_and_in_evaluate(data):
    late = nq.Regime([("treat", ("cd4", "<", 350)), ("wait",)])
    line = nq.ope.assess(data, nq.Regime("treat"), against=late, level=0.99).verdict.iloc[0]
    assert line["lower"] < value(lambda cd4: cd4 > 0) - value(lambda cd4: cd4 < 350) < line["upper"]
    lines = nq.ope.evaluate(data, late, estimators=["pdwis", "drl"])
    assert_allclose(lines["value"], value(lambda cd4: cd4 < 350), atol=0.25)


def test_a_function_sees_the_tables_names_its_time_and_the_last_action():
    seen, table = [], cohort(n=20).assign(sex=lambda rows: np.where(rows["id"] % 2, "f", "m"))
    data = nq.Transitions.from_frame(table, group="sex", lags={"cd4": 1}, **ROLES)
    nq.Regime(lambda rows: seen.append(rows) or "treat").probabilities(data)
    table = table.sort_values(["id", "month"], ignore_index=True)
    pd.testing.assert_frame_equal(
        seen[0][["month", "sex", "cd4"]], table[["month", "sex", "cd4"]], check_dtype=False
    )
    assert seen[0]["art_lag1"].fillna("").tolist() == table.groupby("id")["art"].shift().fillna("").tolist()
    assert "cd4_lag1" in seen[0]


def test_next_states_beyond_the_last_row_get_their_own_action():
    table = (
        cohort(n=50).sort_values(["id", "month"]).assign(then=lambda rows: rows["cd4"].shift(-1), end=False)
    )
    table = table[table["month"] < 12].assign(
        art=lambda rows: np.resize(["treat", "wait", "wait"], len(rows))
    )
    data = nq.Transitions.from_frame(table, next_state="then", last_rows="truncated", **ROLES)
    regime = nq.Regime(lambda rows: np.where(rows["cd4"] + rows["month"] > 450, "wait", "treat"))
    assert (
        regime.recalling(data).next_states[:, 0].tolist()
        == (table["then"] + table["month"] + 6 > 450).tolist()
    )


def test_a_treatment_that_nobody_stops_is_kept_with_a_warning(data):
    regime = nq.Regime([("treat", ("cd4", "<", 400)), ("wait",)])
    unsaid = nq.Transitions.from_frame(cohort(), **ROLES)
    assert_allclose(regime.probabilities(unsaid), regime.probabilities(data))
    with pytest.warns(nq.EvaluationWarning, match="Nobody in the log stops 'treat'"):
        nq.ope.assess(unsaid, regime)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("cure", "the regime names 'cure'"),
        (lambda rows: "cure", "'cure' is unknown"),
        (lambda rows: rows["viral load"], "Its frame has 'id', 'month'"),
        (
            lambda rows: np.where(rows.groupby("id")["cd4"].transform("min") < 350, "treat", "wait"),
            "reads the future",
        ),
        ([("treat", ("cd4", "<", 350))], "None of the regime's rules holds"),
    ],
)
def test_mistakes(data, rule, message):
    with pytest.raises(ValueError, match=message):
        nq.ope.assess(data, nq.Regime(rule))


def test_a_trial_embeds_a_regime_for_each_course():
    """Responders go on as they were. The others are randomized again, among options that follow their arm."""
    rng, n = np.random.default_rng(0), 200
    first, responds = rng.choice(["drug", "talk"], n), rng.random(n) < 0.4
    second = np.where(rng.random(n) < 0.5, "add", np.where(first == "drug", "raise", "intensify"))
    offers = np.where(responds, "stay", np.where(first == "drug", "add|raise", "add|intensify"))
    stages = [
        {"a": first, "offers": "drug|talk"},
        {"a": np.where(responds, "stay", second), "offers": offers},
    ]
    table = pd.concat(
        pd.DataFrame(one | {"id": range(n), "t": t, "end": t == 1}) for t, one in enumerate(stages)
    )
    table = table.assign(x=rng.normal(size=2 * n), y=rng.normal(size=2 * n))
    roles = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "y", "terminal": "end"}
    data = nq.Transitions.from_frame(table, available="offers", **roles)
    regimes = embedded(data)
    assert set(regimes) == {"drug, then add", "drug, then raise", "talk, then add", "talk, then intensify"}
    chosen = np.array(data.action_labels)[regimes["drug, then raise"].probabilities(data).argmax(1)]
    assert set(chosen[::2]) == {"drug"}
    assert (
        chosen[1::2][first == "drug"].tolist()
        == np.where(responds, "stay", "raise")[first == "drug"].tolist()
    )
