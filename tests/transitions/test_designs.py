"""History, carried values, uneven visits, weights, harms and available actions."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import QUICK, trial, trial_table

import nested_q as nq
from benchmarks.trials import SemiMarkov
from nested_q.approximators import HierarchicalLinear

TABLE = pd.DataFrame(
    {
        "id": [1, 1, 1, 2, 2],
        "day": [0, 1, 2, 0, 1],
        "k": [3.0, 4.0, 5.0, 6.0, 2.0],
        "dose": ["low", "high", "low", "high", "low"],
        "y": [1.0, 0.0, 4.0, 2.0, 3.0],
    }
)
ROLES = {"episode": "id", "time": "day", "state": "k", "action": "dose", "reward": "y"}
LAGS = {"level": [2, "max"], "dose": 1, "outcome": [1, "mean", "sum"]}
VISITS = {"episode": "episode", "time": "day", "state": "s", "action": "action", "reward": "reward"}


def read(frame=TABLE, **changes):
    return nq.Transitions.from_frame(frame, **(ROLES | changes))


def states(data):
    return data.schema.decode(data.states).to_dict("list")


def linear(**settings):
    return nq.NFQI(HierarchicalLinear(), **({"draws": 16} | settings))


def test_history_is_that_of_the_earlier_rows():
    assert states(read(TABLE[::-1], lags={"k": [2, "min"], "dose": 1, "y": ["mean", "sum"]})) == {
        "k": [3, 4, 5, 6, 2],
        "k_lag1": [3, 3, 4, 6, 6],
        "k_lag2": [3, 3, 3, 6, 6],
        "k_min": [3, 3, 3, 6, 6],
        "dose_lag1": ["(none)", "low", "high", "(none)", "high"],
        "y_mean": [0, 1, 0.5, 0, 2],
        "y_sum": [0, 1, 1, 0, 2],
        "steps_before": [0, 1, 2, 0, 1],
    }
    assert trial(lags=1).schema.names == ["level", "site", "level_lag1", "dose_lag1", "steps_before"]


@given(st.integers(0, 99))
def test_no_state_depends_on_its_own_or_a_later_outcome_or_action(row):
    table = trial_table(30)
    changed = table.copy()
    changed.loc[row:, ["outcome", "dose"]] = table.loc[row:, ["outcome", "dose"]].to_numpy()[::-1]
    before, after = (trial(one, lags=LAGS) for one in (table, changed))
    assert np.array_equal(*(data.states[data.positions <= row] for data in (before, after)))


def test_an_explicit_next_state_gets_the_history_of_a_next_row():
    table = trial_table().assign(level=lambda t: t["level"].where(t.index % 5 > 0))
    options = {"state": "level", "lags": LAGS, "impute": "carry", "terminal": None}
    whole, ahead = trial(table, **options), table.assign(later=table.groupby("patient")["level"].shift(-1))
    cut = trial(ahead[table.duplicated("patient", keep="last")], next_state="later", **options)
    expected = pd.DataFrame(whole.next_states, whole.index).loc[cut.index]
    # Where no value came before, the stand-in is each table's own median.
    comparable = (
        cut.usable & table.groupby("patient")["level"].transform(lambda k: k.notna().iloc[0])[cut.index]
    )
    assert (comparable & np.roll(cut.starts, -1)).sum() > 10
    assert cut.next_states[comparable] == pytest.approx(expected[comparable].to_numpy())


def test_a_saved_model_rebuilds_the_history_from_a_patients_rows(tmp_path):
    table = trial_table().assign(level=lambda t: t["level"].where(t.index % 5 > 0))
    data = trial(table, lags=LAGS, impute="carry")
    linear().fit(data).save(tmp_path / "model.nq")
    model, rows = nq.load(tmp_path / "model.nq"), table.query("patient == 'p4'")[::-1].copy()
    rows.loc[rows.index[0], ["dose", "outcome"]] = None  # The decision that is yet to be made.
    exact = data.schema.decode(data.states, data.index).loc[rows.index]
    assert model.posterior(rows).draws == pytest.approx(model.posterior(exact, "renal").draws)
    with pytest.raises(nq.DataError, match="each patient's rows so far, with the columns 'patient', 'week'"):
        model.predict(rows.drop(columns="patient"))


def test_a_lab_is_carried_within_its_episode_only():
    data = read(TABLE.assign(k=[3, None, 5, None, 10]), impute="carry")
    assert states(data) == {"k": [3, 3, 5, 5, 10], "k_missing": [False, True, False, True, False]}
    assert data.summary()["imputed"].item() == 2


@pytest.mark.parametrize("name", QUICK)
def test_a_discount_by_elapsed_time_solves_the_semi_markov_problem(name):
    problem = SemiMarkov()
    data = nq.Transitions.from_frame(problem.log(300, 10, 0), time_unit=1, **VISITS)
    model = nq.NFQI(QUICK[name], gamma=0.8, draws=16).fit(data)
    assert model.posterior([0, 1]).mean == pytest.approx(problem.q(0.8), abs=0.15)
    assert model.predict([0, 1]).tolist() == [0, 1]  # By steps, action 1 would be best in both.


@pytest.mark.parametrize("steps", [3, 8])
def test_evaluation_discounts_by_elapsed_time(steps):
    problem, policy = SemiMarkov(), np.array([[0.8, 0.2], [0.3, 0.7]])
    data = nq.Transitions.from_frame(problem.log(1500, steps, 0), time_unit=1, **VISITS)
    names, settings = ["pdwis", "wdr", "drl"], {"gamma": 0.8, "approximator": QUICK["linear"], "draws": 8}
    table = nq.ope.evaluate(data, lambda s, _: policy[s[:, 0].astype(int)], estimators=names, **settings)
    exact, logged = (
        (problem.q(0.8, steps, one) * one).sum(1).mean() for one in (policy, np.full((2, 2), 0.5))
    )
    assert table["value"].tolist() == pytest.approx([exact] * 3, abs=0.08)
    assert table["logged"].tolist() == pytest.approx([logged] * 3, abs=0.08)


def test_uneven_gaps_warn_unless_their_unit_is_stated():
    log = SemiMarkov().log(20, 5, 0)
    with pytest.warns(nq.DataWarning, match="time_unit"):
        nq.Transitions.from_frame(log, **VISITS)
    dated = log.assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(log["day"], "D"))
    with warnings.catch_warnings(action="error"):
        assert nq.Transitions.from_frame(log, time_unit="step", **VISITS).elapsed is None
        by_dates = nq.Transitions.from_frame(dated, time_unit="7 days", **VISITS)
    assert by_dates.elapsed == pytest.approx(nq.Transitions.from_frame(log, time_unit=7, **VISITS).elapsed)
    for frame, unit in ((dated, 7), (log, "7 days"), (log, 0), (dated, "fortnight")):
        with pytest.raises(nq.DataError, match="time_unit must be"):
            nq.Transitions.from_frame(frame, time_unit=unit, **VISITS)


def test_a_frequency_weight_of_two_is_a_repeated_episode():
    table = trial_table().assign(n=lambda t: 1 + (t["site"] == "north"))
    repeated = pd.concat([table, table.query("n == 2").assign(patient=lambda t: t["patient"] + "-again")])
    both = trial(table, weight={"frequency": "n"}), trial(repeated)
    assert np.array_equal(*(linear().fit(data).posterior(table).draws for data in both))
    even = lambda states, _: np.full((len(states), 3), 1 / 3)  # noqa: E731
    behaviors = np.full(len(table), 1 / 3), np.full(len(repeated), 1 / 3)
    tables = (
        nq.ope.evaluate(d, even, b, horizon=1, estimators="wis") for d, b in zip(both, behaviors, strict=True)
    )
    pd.testing.assert_frame_equal(*tables)


def oversampled(steps, patients=3000):
    """A hidden fifth of the population is harmed by action 1, and makes up half of the sample."""
    rng, is_harmed = np.random.default_rng(0), np.arange(patients).repeat(steps) % 2 == 0
    action, noise = rng.integers(2, size=len(is_harmed)), rng.normal(0, 0.5, len(is_harmed))
    episode, day = np.divmod(np.arange(len(action)), steps)
    table = {"episode": episode, "day": day, "s": rng.integers(2, size=len(action)), "action": action}
    table |= {"reward": action * np.where(is_harmed, -2, 1) + noise, "w": np.where(is_harmed, 0.2, 0.8)}
    return pd.DataFrame(table).assign(end=day == steps - 1)


@pytest.mark.parametrize("name", QUICK)
def test_survey_weights_give_the_populations_contrast_and_the_sandwich_interval(name):
    table = oversampled(1)
    data = nq.Transitions.from_frame(table.assign(s=0), weight="w", terminal="end", **VISITS)
    contrast = nq.NFQI(QUICK[name], draws=128).fit(data).posterior([0]).contrast(1, 0)
    variance = sum(
        np.sum((arm["w"] * (arm["reward"] - np.average(arm["reward"], weights=arm["w"]))) ** 2)
        / arm["w"].sum() ** 2
        for _, arm in table.groupby("action")
    )
    assert contrast.mean == pytest.approx(0.4, abs=0.1)
    # A forest of few trees adds noise of its own.
    assert 0.8 < contrast.sd / variance**0.5 < (2 if name == "forest" else 1.25)


@pytest.mark.parametrize("steps", [2, 6])
def test_evaluation_is_of_the_weighted_population(steps):
    data = nq.Transitions.from_frame(oversampled(steps), weight="w", terminal="end", **VISITS)
    mostly = lambda states, _: np.tile([0.3, 0.7], (len(states), 1))  # noqa: E731
    table = nq.ope.evaluate(data, mostly, gamma=1, estimators=["pdwis", "drl"])
    assert table["value"].tolist() == pytest.approx([0.28 * steps] * 2, abs=0.04 * steps)
    assert table["difference"].tolist() == pytest.approx([0.08 * steps] * 2, abs=0.025 * steps)


def test_censoring_weights_undo_dropout_that_follows_what_the_state_lacks():
    table = oversampled(2, 6000)
    stays = np.where(table["w"] < 0.5, 0.25, 1.0) ** table["day"]
    kept = table.assign(ipcw=1 / stays)[np.random.default_rng(1).random(len(table)) < stays]
    data = nq.Transitions.from_frame(kept, weight={"censoring": "ipcw"}, terminal="end", **VISITS)
    contrast = linear(gamma=1, horizon=2).fit(data).posterior([0, 1], stage=2).contrast(1, 0)
    assert contrast.mean == pytest.approx(-0.5, abs=0.2)  # Unweighted, it is +0.4.


def test_a_harm_is_minimized_and_says_so():
    table = trial_table()
    harm = trial(table.assign(outcome=-table["outcome"]), minimize=True)
    assert np.array_equal(harm.rewards, trial(table).rewards)
    assert "−outcome" in repr(harm)


@pytest.mark.parametrize("form", ["text", "lists", "flags"])
def test_an_action_that_is_not_available_is_neither_recommended_nor_counted_on(form):
    """Action 1 pays 1, and is on offer in half of the rows."""
    rng = np.random.default_rng(0)
    (episode, day), offered = np.divmod(np.arange(1000), 10), rng.random(1000) < 0.5
    action = offered * rng.integers(2, size=1000)
    cells = {
        "text": np.where(offered, "0|1", "0"),
        "lists": [[0, 1][: 1 + one] for one in offered],
        "flags": offered,
    }
    table = pd.DataFrame(
        {"episode": episode, "day": day, "s": 0, "action": action, "reward": action, "on": cells[form]}
    )
    data = nq.Transitions.from_frame(table, available={1: "on"} if form == "flags" else "on", **VISITS)
    model = linear(gamma=0.5).fit(data)
    assert np.array_equal(model.predict(table), offered)
    assert model.posterior(table[offered][:1]).mean[0] == pytest.approx([0.5, 1.5], abs=0.08)


def test_a_declared_action_that_nobody_took_keeps_its_label():
    data = trial(actions=["none", "low", "high", "double"])
    with pytest.warns(nq.FitWarning, match="'double' is never seen") as caught:
        model = linear(support=False).fit(data)
    assert sum("double" in str(one.message) for one in caught) == 1
    assert model.actions_ == ("double", "high", "low", "none")
    assert "double" not in model.predict(trial_table())


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"actions": ["low"]}, "row 1.*'high' is not among the declared"),
        ({"on": "low"}, {"available": "on"}, "row 1.*'high' was taken, but is not available"),
        ({"on": "low|high|hgih"}, {"available": "on"}, "names an unknown action"),
        ({"w": [1, 1, 2, 1, 1]}, {"weight": {"survey": "w"}}, "row 2.*changes to 2"),
        ({"w": 1.5}, {"weight": {"frequency": "w"}}, "no whole number"),
        ({"w": 0.0}, {"weight": "w"}, "the weight is 0"),
        ({"w": 10**7}, {"weight": {"frequency": "w"}}, "they are survey weights"),
        ({"w": 1}, {"weight": {"sampling": "w"}}, "kind of weight"),
        ({}, {"lags": {"k": "median"}}, "lags must be"),
        ({}, {"lags": -1}, "lags must be"),
        ({}, {"lags": {"z": 1}}, "no column 'z'"),
        ({"k_lag1": 0}, {"lags": 1}, "'k_lag1', which the table has"),
        ({"z": [1, None, 2, 3, 4]}, {"lags": {"z": "mean"}}, "row 1.*Later rows recall it"),
    ],
)
def test_bad_input_names_its_cause(columns, options, message):
    with pytest.raises(ValueError, match=message):
        read(TABLE.assign(**columns), **options)


def test_whole_weights_of_no_stated_kind_are_refused():
    with pytest.raises(nq.DataError, match="counts or survey weights"):
        read(TABLE.assign(w=TABLE["id"]), weight="w")
