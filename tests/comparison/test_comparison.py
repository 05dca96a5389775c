import os
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.preprocessing import SplineTransformer
from support import trial, trial_table

import nested_q as nq
from benchmarks.problems import GAMMA, Dosing, Linear
from nested_q.approximators import HierarchicalLinear, RandomForest
from nested_q.comparison._common_targets import at_own_level, common_targets
from nested_q.comparison._scores import standard_error

MODELS = {
    "full": nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=32),
    "additive": nq.NFQI(HierarchicalLinear(interactions=False), gamma=0.5, draws=32),
}
BROKEN = nq.NFQI(RandomForest(trees_per_draw=0), gamma=0.5)


compare = partial(nq.compare, policy_value=False)


@pytest.fixture(scope="module")
def data():
    return trial(trial_table(160))


@pytest.fixture(scope="module")
def result(data):
    return compare(MODELS, data, folds=3, policy_value=HierarchicalLinear())


def figures(result):
    return result.table.drop(columns=["seconds", "value"], errors="ignore").dropna().reset_index(drop=True)


def test_the_true_class_wins_clearly_and_predicts_with_calibration(result):
    table = result.table.set_index(["model", "group"])
    assert result.best == {"typical": "full", "renal": "full"}
    assert (table.loc["additive", "excess"] > 2 * table.loc["additive", "excess_se"]).all()
    assert_allclose(
        table.loc["additive", "excess"], table.loc["additive", "error"] - table.loc["full", "error"]
    )
    assert_allclose(table.loc["full", "coverage"], 0.9, atol=0.08)  # The small group has 40 episodes.
    assert_allclose(result.calibration.loc["typical", "full"], result.calibration.columns, atol=0.06)
    assert not any(hasattr(model, "history_") for model in MODELS.values())


def test_the_figures_are_those_of_a_cross_validation_by_hand(result, data):
    frame, lines = trial_table(160), []
    for train, test in data.folds(3):
        rows = frame.loc[test.index[test.usable]].query("kidney == 'renal'")
        full, additive = (clone(model).fit(train) for model in MODELS.values())
        lower, upper = full.posterior(rows).interval(0.9)
        by_hand = {
            "matching": full.predict(rows) == rows["dose"],
            "agreement": full.predict(rows) == additive.predict(rows),
            "majority": rows["dose"] == train.action_counts().loc["renal"].idxmax(),
            "width": (upper - lower)[rows["dose"].to_numpy()[:, None] == full.actions_],
        }
        lines.append(pd.DataFrame(by_hand))
    expected = pd.concat(lines).mean()
    assert_allclose(
        result.table.set_index(["group", "model"]).loc[("renal", "full"), expected.index], expected
    )
    assert result.agreement.loc[("renal", "additive"), "full"] == pytest.approx(expected["agreement"])


def test_standard_errors_match_statsmodels():
    rng = np.random.default_rng(0)
    subjects = rng.integers(20, size=200)
    values = rng.normal(size=200) + rng.normal(size=20)[subjects]
    fit = sm.OLS(values, np.ones(200)).fit(cov_type="cluster", cov_kwds={"groups": subjects})
    assert_allclose(standard_error(values[None], subjects), fit.bse)


def test_common_targets_favour_q_star_where_a_models_own_targets_favour_a_flat_q():
    problem = Linear((2000,))
    data = problem.sample(0)
    now, later = (problem.optimal_q(states, 0) for states in (data.states, data.next_states))
    now, level = now[np.arange(len(data)), data.actions], now.mean()
    # Q*, a flattened Q*, and a Q* at the wrong level.
    q, next_q = (np.stack([values, level + 0.8 * (values - level), values + 1]) for values in (now, later))
    assert ((data.rewards + GAMMA * next_q.max(2) - q) ** 2).mean(1).argmin() == 1
    targets, _ = common_targets(
        data.rewards, np.full(len(data), GAMMA), q, next_q, np.full(later.shape, True)
    )
    assert ((targets - q) ** 2).mean(1).argmin() == 0
    assert np.sqrt(np.mean((targets - data.rewards - GAMMA * later.max(1)) ** 2)) < 0.15


def test_with_one_step_episodes_the_error_is_the_plain_held_out_error():
    frame = trial_table(80).query("week == 0").assign(left=True)
    data, model = trial(frame, group=None, background=None), MODELS["full"]
    errors = [
        clone(model).fit(train).posterior(frame.loc[test.index]).mean[range(len(test)), test.actions]
        - test.rewards
        for train, test in data.folds(2)
    ]
    found = compare({"full": model}, data, folds=2)
    assert found.table["error"].item() == pytest.approx(np.mean(np.concatenate(errors) ** 2))


def test_a_model_is_charged_for_its_level_as_its_own_bellman_equation_would_charge_it():
    """Q = 5 where Q* = 0 and γ = 0.8: common targets of 0 leave −5, its own targets −1."""
    shifted = at_own_level(
        np.full((1, 4), -5.0), np.full((1, 4), -1.0), np.full(4, 0.8), np.array([0, 0, 1, 1])
    )
    assert_allclose(shifted, -1)


def test_a_basis_that_holds_the_truth_beats_a_straight_line():
    models = {"line": HierarchicalLinear(), "splines": HierarchicalLinear(SplineTransformer(n_knots=8))}
    found = compare({name: nq.NFQI(a, draws=32) for name, a in models.items()}, Dosing().sample(0), folds=2)
    assert found.best == {0: "splines", 1: "splines"}


def test_a_failing_model_loses_nothing_of_the_others(result, data):
    with pytest.warns(nq.FitWarning, match="'broken' failed.*trees_per_draw"):
        found = compare({"broken": BROKEN, **MODELS}, data, folds=3)
    pd.testing.assert_frame_equal(figures(found), figures(result))
    assert found.table.query("model == 'broken'")["error"].isna().tolist() == [True, True]
    assert "trees_per_draw" in repr(found)
    assert "trees_per_draw" in found._repr_html_()


def test_workers_give_the_serial_result_even_when_one_dies(result, data):
    # Local, so that it is sent by value: a worker may find another package named `tests`.
    class Crashing(HierarchicalLinear):
        def prepare(self, design, rng):
            os._exit(1)

    with pytest.warns(nq.FitWarning, match="'crash' failed: TerminatedWorkerError"):
        found = compare({"crash": nq.NFQI(Crashing(), gamma=0.5), **MODELS}, data, folds=3, n_jobs=2)
    pd.testing.assert_frame_equal(figures(found), figures(result), atol=1e-4)


def test_a_folds_warnings_are_kept_and_said_once(data):
    with pytest.warns(nq.FitWarning, match="'short', fold 1: The joint fit has not converged") as caught:
        found = compare({"short": clone(MODELS["full"]).set_params(max_iter=2)}, data, folds=2)
    assert len(caught) == 1
    assert found.notes.query("kind == 'FitWarning'")["fold"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ({}, {}, "must map names"),
        ([MODELS["full"]], {}, "must map names"),
        ({"bare": HierarchicalLinear()}, {}, "must map names"),
        (MODELS | {"other": nq.NFQI(HierarchicalLinear(), gamma=0.9)}, {}, "differ in gamma"),
        (MODELS | {"other": nq.NFQI(HierarchicalLinear(), gamma=0.5, forbid=[("low",)])}, {}, "in forbid"),
        (MODELS, {"folds": 1}, "at least 2"),
        (MODELS, {"folds": 50}, "'renal' has 40 independent"),
        (MODELS, {"level": 90}, "level must lie"),
        ({"broken": BROKEN}, {}, "Every model failed.*trees_per_draw"),
    ],
)
def test_mistakes(data, models, options, message):
    with pytest.raises(ValueError, match=message):
        compare(models, data, **options)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_reports_are_self_contained_and_labels_stay_text(tmp_path):
    group, name = '<b>"$\\rénal$', "<script>_$x^$"
    frame = trial_table().replace({"renal": group, "high": "<b>"}).rename(columns={"level": "<b>"})
    data = trial(frame, state=["<b>"])
    with pytest.warns(nq.FitWarning, match="failed"):
        found = compare({name: MODELS["full"], "<b>": BROKEN}, data, folds=3)
    found.report(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert [link[:22] for link in page.links] == ["data:image/png;base64,"] * 4
    for text in (group, f"Lowest error: {name}", f"{found.table['error'][0]:.3g}"):
        assert text in page.text
    q = clone(MODELS["full"]).fit(data).posterior(frame)
    for shown in (page, *(Page(item._repr_html_()) for item in (found, data, q))):
        assert "<b>" in shown.text
        assert "table" in shown.tags
        assert not shown.tags & {"b", "script"}


def test_a_policys_value_is_what_it_earns(result):
    """Over one step, "high" pays 1[renal] − level and the others 0; an additive model cannot see that."""
    values = result.values.loc["typical"]
    assert set(values["horizon"]) == {1}
    assert_allclose(values["value"], [1 / np.sqrt(2 * np.pi), 0], atol=0.17)
    assert result.table.set_index(["group", "model"])["value"].to_dict() == result.values["value"].to_dict()


def test_the_default_value_is_that_of_assess():
    data = trial(trial_table(200))
    values = compare(MODELS, data, folds=3, policy_value=True, horizon=4).values.xs("full", level="model")
    expected = nq.ope.assess(data, MODELS["full"], horizon=4, repeats=1).verdict
    found = values[["value", "logged", "difference_lower", "difference_upper"]]
    assert_allclose(found, expected[["value", "baseline", "lower", "upper"]], atol=0.02)


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning", "error::RuntimeWarning")
def test_many_small_sites_are_scored_and_valued():
    frame = trial_table(80)
    data = trial(frame.assign(ward=pd.factorize(frame["patient"])[0] % 30), group="ward", background=None)
    found = compare({"full": MODELS["full"]}, data, folds=3, policy_value=True, horizon=3)
    assert found.table[["error", "value"]].notna().all(axis=None)
    assert not found.values["supported"].any()


def test_a_policy_that_has_learned_noise_gets_no_credit_for_it():
    rng = np.random.default_rng(0)
    states, rewards = rng.integers(40, size=400), rng.normal(size=400)
    data = nq.Transitions.from_arrays(
        states=states,
        actions=rng.integers(4, size=400),
        rewards=rewards,
        next_states=states,
        terminals=[True] * 400,
    )
    greedy = nq.NFQI(RandomForest(3, min_samples_leaf=1), draws=16)
    (line,) = compare(
        {"forest": greedy}, data, folds=2, policy_value=HierarchicalLinear()
    ).values.itertuples()
    assert line.lower < 0 < line.upper
    assert line.logged == pytest.approx(rewards.mean())
