"""Patient effects and found history, against statsmodels and against the equations that made the tables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK

import nested_q as nq
from benchmarks import opioid
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main
from nested_q.envs import GeneratedProblem
from nested_q.model._estimator import fitted

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
ROLES = {"episode": "id", "time": "visit", "action": "a", "reward": "y", "terminal": "last"}
LEVEL, RESPONSE = "(own level of y)", "(own response of y to a 1)"


def clinic(n=250, visits=12, seed=0, spreads=(0.8, 1.0), follows=0.0):
    """y has a random intercept and slope. Clinicians may follow how the treatment has done so far."""
    rng = np.random.default_rng(seed)
    level, response = rng.multivariate_normal(
        [0, 0], np.outer(spreads, spreads) * [[1, -0.3], [-0.3, 1]], n
    ).T
    tables, impression = [], np.zeros(n)
    for visit in range(visits):
        x = rng.standard_normal(n)
        a = 1 * (rng.random(n) < 1 / (1 + np.exp(-follows * impression)))
        y = 3 + 0.5 * x + level + a * (0.2 + response) + rng.standard_normal(n)
        impression = 0.7 * impression + 0.3 * (y - 3 - 0.5 * x)
        tables.append(
            pd.DataFrame({"id": range(n), "visit": visit, "x": x, "a": a, "y": y, "own": 0.2 + response})
        )
    return (
        pd.concat(tables)
        .assign(last=lambda t: t["visit"] == visits - 1)
        .sort_values(["id", "visit"], ignore_index=True)
    )


def transitions(frame, **roles):
    return nq.Transitions.from_frame(frame, **ROLES | {"state": ["x"]} | roles)


def fit(frame, approximator=QUICK["linear"], **settings):
    return nq.NFQI(approximator, **{"gamma": 0, "find_history": True} | settings).fit(transitions(frame))


FRAME, NEW = clinic(), clinic(400, seed=1)


@pytest.fixture(scope="module")
def model():
    return fit(FRAME, draws=400)


@pytest.mark.parametrize("follows", [0, 1.5])
def test_components_and_filtered_effects_match_statsmodels(follows):
    frame = clinic(follows=follows)
    model = fit(frame)
    peer = smf.mixedlm("y ~ x + a", frame, groups="id", re_formula="~a").fit(reml=False)
    table, spreads = model.coefficients().query("group == 'patient'"), np.sqrt(np.diag(peer.cov_re))
    expected = [*spreads, peer.cov_re.iloc[0, 1] / spreads.prod(), np.sqrt(peer.scale)]
    assert table["parameter"].tolist() == ["sd", "sd", "correlation", "noise"]
    assert_allclose(table["mean"], expected, atol=0.003)
    # The standard error of a standard deviation, from that of the variance.
    assert_allclose(
        table["sd"].iloc[:2], peer.bse_re.iloc[[0, 2]] / np.sqrt(peer.scale) / (2 * spreads), rtol=0.2
    )
    one_more = pd.concat([frame, frame.query("last").assign(visit=12, a=np.nan, y=np.nan)], ignore_index=True)
    found = model.recall(one_more)[[LEVEL, RESPONSE]][len(frame) :]
    assert_allclose(found, pd.DataFrame(peer.random_effects).T, atol=0.01)


@given(row=st.integers(0, 47), shift=st.floats(0.5, 50))
def test_nothing_leaks_from_a_rows_own_action_or_reward_or_from_later_rows(found_of_every_kind, row, shift):
    model, frame = found_of_every_kind
    frame = frame[frame["episode"] < 8].reset_index(drop=True)
    row, changed = row % len(frame), frame.copy()
    is_own, time = frame["episode"] == frame["episode"][row], frame["time"][row]
    unknown = ~is_own | (frame["time"] >= time)
    changed.loc[unknown, "reward"] += shift
    changed.loc[unknown, "action"] = 1 - changed["action"]
    changed.loc[unknown & (frame.index != row), "x"] += shift
    before, after = model.recall(frame), model.recall(changed)
    assert_array_equal(before.loc[row], after.loc[row])
    assert not before.equals(after)


@pytest.fixture(scope="module")
def found_of_every_kind():
    """The state has a response of the patient's own, and the reward an echo of the past."""
    rng, n, tables = np.random.default_rng(0), 600, []
    x, response, mean, actions = rng.standard_normal(n), rng.standard_normal(n), 0, [0, 0]
    for time in range(6):
        actions.append(rng.integers(2, size=n))
        reward = x + 2 * mean + 1.5 * actions[-3] + rng.standard_normal(n)
        tables.append(
            pd.DataFrame({"episode": range(n), "time": time, "x": x, "action": actions[-1], "reward": reward})
        )
        x, mean = 0.5 * x + response * actions[-1] + 0.5 * rng.standard_normal(n), 0.7 * mean + 0.3 * x
    frame = pd.concat(tables, ignore_index=True).assign(terminal=lambda t: t["time"] == 5)
    roles = {name: name for name in ("episode", "time", "action", "reward", "terminal")}
    data = nq.Transitions.from_frame(frame, state=["x"], **roles)
    model = nq.NFQI(QUICK["linear"], find_history=True, draws=16).fit(data)
    names = " ".join(model.history_columns_)
    assert all(kind in names for kind in ("own response of next x", "mean", "2 visits earlier"))
    # What a fit learns from is what the bedside computes.
    seen = fitted(model).view(data)
    assert_allclose(
        seen.schema.decode(seen.states, data.index)[[*model.history_columns_]],
        model.recall(frame).loc[data.index],
    )
    assert_array_equal(seen.next_states[~data.terminals], seen.states[~data.starts])
    return model, frame


@pytest.mark.parametrize("approximator", [*QUICK.values(), nq.FactoredModel()], ids=[*QUICK, "factored"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_every_class_adapts_to_the_patient(approximator, device, tmp_path):
    model, late = fit(FRAME, approximator, gamma=0.5, draws=16, device=device), NEW["visit"] >= 8
    gain = (model.predict(NEW) * NEW["own"])[late].mean()
    # Treating all gains 0.2, and knowing each response 0.5.
    assert gain > NEW["own"].mean() + 0.5 * (NEW["own"].clip(0).mean() - NEW["own"].mean())
    assert "response of y" in " ".join(model.coefficients()["term"])
    model.save(tmp_path / "m.nq")
    loaded = nq.load(tmp_path / "m.nq")
    assert_allclose(loaded.posterior(NEW[:36]).draws, model.posterior(NEW[:36]).draws, atol=1e-5)
    pd.testing.assert_frame_equal(loaded.coefficients(), model.coefficients())


def test_a_patients_own_contrast_is_covered_and_narrows(model):
    lower, upper = model.posterior(NEW).contrast(1, 0).interval(0.9)
    by_visit = (
        NEW.assign(covers=NEW["own"].between(lower, upper), width=upper - lower).groupby("visit").mean()
    )
    assert by_visit["covers"][[0, 9]].between(0.85, 0.95).all()
    assert by_visit["width"][0] == pytest.approx(2 * 1.645, rel=0.12)
    assert by_visit["width"][9] < 0.6 * by_visit["width"][0]


def test_a_state_with_no_past_is_answered_for_a_typical_patient_and_marked(model):
    rows = NEW[:12]
    assert model.predict(rows, marks=True)["typical"].tolist() == [True] + [False] * 11
    for alone in (rows[["x", "visit"]], rows[5:6], pd.concat([rows[5:6]] * 2)):
        with pytest.warns(nq.DataWarning, match="typical patient"):
            assert model.predict(alone, marks=True)["typical"].all()
    with pytest.warns(nq.DataWarning, match="typical patient"):
        typical = model.posterior([0.0], stage=6).contrast(1, 0)
    assert typical.mean == pytest.approx(FRAME["own"].mean(), abs=0.1)
    assert typical.sd < 0.2


def test_rows_may_come_in_any_order_and_the_latest_without_its_action(model):
    rows, expected = NEW[:24], model.recall(NEW[:24])
    blank = rows.astype({"a": object, "y": object})
    blank.loc[rows["last"], ["a", "y"]] = "to come"
    pd.testing.assert_frame_equal(model.recall(blank.sample(frac=1, random_state=0)).sort_index(), expected)
    assert_array_equal(model.predict(rows.join(expected)[5:6]), model.predict(rows)[5:6])
    with pytest.warns(nq.DataWarning, match="1 earlier rows have no"):
        skipped = model.recall(rows.assign(y=rows["y"].mask(rows.index == 3)))
    assert_array_equal(skipped.loc[4], skipped.loc[3])
    with pytest.raises(nq.DataError, match="7 is unknown"):
        model.recall(rows.assign(a=7))


def test_a_harm_is_recalled_with_the_sign_of_the_reward(model):
    harm = nq.NFQI(QUICK["linear"], gamma=0, find_history=True).fit(
        transitions(FRAME.assign(y=-FRAME["y"]), minimize=True)
    )
    assert_allclose(harm.recall(NEW.assign(y=-NEW["y"])), model.recall(NEW))


def test_a_markov_log_gets_none_and_the_same_fit():
    frame = clinic(spreads=(0, 0))
    found = fit(frame)
    assert found.history_columns_ == ()
    assert_array_equal(found.posterior(frame).draws, fit(frame, find_history=False).posterior(frame).draws)


@pytest.mark.parametrize("form", GeneratedProblem.AXES["form"])
def test_a_curve_in_the_state_does_not_pass_for_history(form):
    problem = GeneratedProblem(7, form=form, patients="alike", steps="5 to 10", episodes=500, effect="large")
    data = nq.Transitions.from_frame(problem.log(), **problem.roles)
    assert nq.NFQI(QUICK["linear"], find_history=True, draws=4, max_iter=1).fit(data).history_columns_ == ()


@pytest.mark.parametrize("lags", [0, {"y": 1}])
def test_lags_decide(lags):
    assert (
        nq.NFQI(QUICK["linear"], gamma=0, find_history=True)
        .fit(transitions(FRAME, lags=lags))
        .history_columns_
        == ()
    )


def test_a_formula_cannot_take_columns_that_it_does_not_name():
    with pytest.raises(ValueError, match="with lags="):
        fit(FRAME, HierarchicalLinear(formula="x"))


def test_an_effect_that_shows_two_stages_later_is_found():
    rng, n = np.random.default_rng(0), 600
    a, x = rng.integers(2, size=(n, 3)), rng.standard_normal((n, 3))
    y = np.c_[np.zeros((n, 2)), 0.8 * a[:, 0] + x[:, 2] + rng.standard_normal(n)]
    frame = pd.DataFrame(
        {"id": np.arange(n).repeat(3), "visit": [0, 1, 2] * n, "x": x.ravel(), "a": a.ravel(), "y": y.ravel()}
    )
    frame["last"] = frame["visit"] == 2
    first = frame.query("visit == 0")
    without, found = (
        fit(frame, horizon=3, gamma=1, find_history=one).posterior(first).contrast(1, 0)
        for one in (False, True)
    )
    assert abs(without.mean.mean()) < 0.25
    assert found.mean.mean() == pytest.approx(0.8, abs=0.2)


def test_the_verdict_values_a_policy_that_recalls_where_the_habit_does_too(model):
    # Half of the patients are treated, more often those who have done well.
    log = clinic(1500, seed=2, follows=1.5)
    result = nq.ope.assess(transitions(log), model, gamma=1)
    rng, n = np.random.default_rng(3), 2000
    level, response = rng.multivariate_normal([0, 0], [[0.64, -0.24], [-0.24, 1]], n).T
    rows = pd.DataFrame()
    for visit in range(12):
        now = pd.DataFrame(
            {"id": range(n), "visit": visit, "x": rng.standard_normal(n), "own": 0.2 + response}
        )
        now["a"] = model.predict(pd.concat([rows, now], ignore_index=True))[-n:]
        now["y"] = 3 + 0.5 * now["x"] + level + now["a"] * now["own"] + rng.standard_normal(n)
        rows = pd.concat([rows, now], ignore_index=True)
    truth = 12 * ((rows["a"] * rows["own"]).mean() - (log["a"] * log["own"]).mean())
    line = result.verdict.iloc[0]
    assert line["lower"] < truth < line["upper"]
    assert not result.markov["confounds"].any()
    assert nq.ope.check_markov(transitions(log))["confounds"].any()


def test_other_tools_take_a_model_that_recalls(model):
    data = transitions(NEW)
    value = nq.ope.evaluate(data, model, estimators=["wdr"], horizon=2, gamma=1, draws=4)["value"].iloc[0]
    assert value == pytest.approx(2 * 3.2, abs=0.4)
    assert model.summary(data)["share 1"].iloc[0] == pytest.approx(model.predict(NEW).mean())
    with pytest.warns(nq.EvaluationWarning, match="fitted on at least 250"):
        nq.ope.evaluate(transitions(FRAME), model, estimators=["wis"], horizon=2)
    assert nq.plots.contrast(model, data, RESPONSE, 1, 0).get_xlabel() == RESPONSE


def test_each_fold_searches_its_own_rows(tmp_path):
    result = nq.analyze(
        transitions(FRAME), gamma=0.5, candidates={"linear": QUICK["linear"]}, draws=16, repeats=1
    )
    assert RESPONSE in result.model.history_columns_
    assert "the patient's own response of y to a 1" in str(result.rule)
    folds = nq.ope.assess(
        transitions(FRAME), nq.NFQI(QUICK["linear"], gamma=0.5, find_history=True, draws=8), repeats=1
    )
    assert len({one.recall(NEW[:2])[LEVEL].iloc[1] for one in (folds.model, *folds.models)}) == 4
    result.report(tmp_path / "page.html")
    assert "History: added." in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_rule_names_a_share_of_earlier_visits():
    rng, n, visits = np.random.default_rng(0), 400, 10
    clean = rng.random((n, visits)) < rng.random((n, 1))
    share, a = (clean.cumsum(1) - clean + 0.5) / np.arange(1, 1 + visits), rng.integers(2, size=(n, visits))
    y = 8 * (0.5 - share) * (a - 0.5) + 0.3 * rng.standard_normal((n, visits))
    frame = pd.DataFrame({"id": np.arange(n).repeat(visits), "visit": [*range(visits)] * n})
    frame = frame.assign(clean=1 * clean.ravel(), a=a.ravel(), y=y.ravel(), last=frame["visit"] == visits - 1)
    model = nq.NFQI(QUICK["linear"], gamma=0, find_history=True, rule_depth=1).fit(
        transitions(frame, state=["clean"])
    )
    assert model.leaves().set_index("action")["condition"].to_dict() == {
        1: "clean in at most 50% of earlier visits",
        0: "clean in over 50% of earlier visits",
    }


def test_the_plot_follows_one_patient(model):
    rows = NEW[:12].sample(frac=1, random_state=0)
    ax, expected = nq.plots.patient(model, rows, 1, 0), model.posterior(NEW[:12]).contrast(1, 0)
    assert_allclose(ax.lines[0].get_ydata(), expected.mean)
    assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 1].T, expected.interval(0.9))
    with pytest.raises(nq.DataError, match="rows are of 2"):
        nq.plots.patient(model, NEW[:24], 1, 0)


def test_the_command_line_fits_and_predicts_with_history(tmp_path):
    log, out, saved = (str(tmp_path / name) for name in ("log.csv", "q.csv", "m.nq"))
    (frame := FRAME.assign(a=FRAME["a"].map({0: "wait", 1: "treat"}))).to_csv(log, index=False)
    flags = [part for role, name in ROLES.items() for part in (f"--{role}", name)]
    fitting = ["fit", log, *flags, "--state", "x", "--approximator", "linear", "--history", "--out", saved]
    for command in (fitting, ["predict", saved, log, "--out", out]):
        assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    table, expected = pd.read_csv(out), nq.load(saved).posterior(frame)
    assert_allclose(table["mean"], expected.mean.ravel())
    assert table["typical"].sum() == 2 * 250


def test_the_opioid_table_needs_no_lags(opioid_csv):
    with pytest.warns(nq.DataWarning, match="barely overlap"):
        data = opioid.transitions(pd.read_csv(opioid_csv))
    markov = nq.ope.assess(data, lambda states, _: np.tile([1.0, 0, 0], (len(states), 1)), horizon=2).markov
    assert not markov["confounds"].any()
    assert markov["correlation"].abs().max() < 0.1


DESIGNS = {
    "two group columns": ({"group": ["g", "site"], "background": {"g": "typical"}}, {}),
    "carried blanks": ({"state": ["blanks", "ward"], "impute": "carry"}, {}),
    "two action columns": ({"action": ["a", "ward"]}, {}),
    "dates": ({"time": "date", "weight": {"frequency": "copies"}}, {}),
    "yes or no": ({"reward": "well", "terminal": None, "last_rows": "truncated"}, {}),
    "stages": ({"state": ["x", "late"]}, {"horizon": 8}),
}


@pytest.mark.parametrize(("roles", "settings"), DESIGNS.values(), ids=DESIGNS)
def test_the_bedside_computes_the_columns_of_the_fit_in_any_design(roles, settings):
    frame, rng = clinic(150, 8), np.random.default_rng(0)
    frame = frame.assign(
        g=np.where(frame["id"] % 5, "typical", "renal"),
        site=frame["id"] % 3,
        ward=rng.choice(["east", "west"], len(frame)),
        blanks=frame["x"].mask(rng.random(len(frame)) < 0.1),
        date=pd.Timestamp("2020-01-01") + pd.to_timedelta(3 * frame["id"] + 7 * frame["visit"], "D"),
        copies=1 + frame["id"] % 2,
        well=frame["y"] > 3,
        late=frame["x"].mask(frame["visit"] == 0) + 1,
    )
    data = transitions(frame, **roles)
    model = nq.NFQI(QUICK["linear"], gamma=0.5, find_history=True, draws=8, **settings).fit(data)
    seen = fitted(model).view(data)
    assert len(model.history_columns_) == 2
    assert_allclose(
        seen.schema.decode(seen.states)[[*model.history_columns_]], model.recall(frame).loc[seen.index]
    )


ODD_TABLES = {
    "no column changes": (FRAME.assign(x=FRAME["id"] % 7), [LEVEL, RESPONSE]),
    "a constant state": (FRAME.assign(x=1), [LEVEL, RESPONSE]),
    "two visits": (clinic(2000, 2, spreads=(1, 0)), [LEVEL]),
    "one action": (clinic(spreads=(1, 0)).assign(a=0), [LEVEL]),
    "a constant reward": (FRAME.assign(y=1), []),
    "a tiny unit": (FRAME.assign(y=1e-15 * FRAME["y"]), [LEVEL, RESPONSE]),
    "a huge unit": (FRAME.assign(y=1e15 * FRAME["y"]), [LEVEL, RESPONSE]),
    "few patients": (FRAME[:60], []),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("frame", "expected"), ODD_TABLES.values(), ids=ODD_TABLES)
def test_odd_tables_get_the_history_that_they_hold(frame, expected):
    assert list(fit(frame, draws=4).history_columns_) == expected


def test_another_tables_labels_are_matched_as_at_the_bedside(model):
    as_text = transitions(NEW.assign(a=NEW["a"].astype(str)))
    assert as_text.action_labels == ("0", "1")
    assert_array_equal(fitted(model).view(as_text).states, fitted(model).view(transitions(NEW)).states)
