"""Backward induction, against least squares and exact answers."""

import numpy as np
import pandas as pd
import pytest
from pyro.distributions import LogNormal
from support import QUICK

import nested_q as nq
from benchmarks.trials import COLUMNS, EXAMPLES, GRID, Stages
from nested_q.approximators import HierarchicalLinear

OPPOSITE = Stages(((2, 0), (-2, 0)))
SMART_FORMULA = "age * action_lag1 + adherence"
AT_ZERO = {"x": [0.0], "u": [0.0], "v": [0.0]}


def transitions(log, **changes):
    return nq.Transitions.from_frame(log, **(COLUMNS | {"state": Stages.STATE} | changes))


def linear(formula=None, **settings):
    return nq.NFQI(
        HierarchicalLinear(formula=formula), **({"gamma": 1, "horizon": 2, "draws": 32} | settings)
    )


def smart(patients=200, seed=0):
    """Responders are not randomized again. The others get other treatments, and a covariate is measured."""
    rng = np.random.default_rng(seed)
    age, adherence, noise = rng.normal(size=(3, patients))
    first, second = rng.choice(["drug", "therapy"], patients), rng.choice(["add", "intensify"], patients)
    responds = rng.random(patients) < 0.3
    y = (first == "drug") * age + np.where(responds, 1, (second == "add") * 2 * adherence) + noise / 2
    wide = {
        "age": age,
        "a1": first,
        "o2": 50 + 10 * adherence,
        "a2": np.where(responds, None, second),
        "y": y,
    }
    wide["kidney"] = np.where(np.arange(patients) % 4, "typical", "renal")
    return nq.wide_to_long(
        pd.DataFrame(wide), action=["a1", "a2"], reward="y", state={"adherence": [None, "o2"]}
    )


def smart_transitions(long):
    return transitions(
        long, state=["age", "adherence"], lags={"action": 1}, group="kidney", background="typical"
    )


@pytest.fixture(scope="module")
def fitted_smart():
    data = smart_transitions(long := smart())
    return long, data, linear(formula=SMART_FORMULA).fit(data)


@pytest.mark.parametrize(
    ("lags", "cause"), [({"action": 1}, "before it that depends on 'age'"), (None, "contrasts of stage 1")]
)
def test_an_effect_that_the_later_stage_misses_is_named(lags, cause):
    data = transitions(smart(400), state=["age", "adherence"], lags=lags)
    with pytest.warns(nq.FitWarning, match=cause):
        assert linear().fit(data).posterior({"age": [2]}, stage=1).contrast("drug", "therapy").mean < 1


def test_with_that_product_the_first_contrast_is_right(fitted_smart):
    contrast = fitted_smart[2].posterior({"age": [2]}, "typical", stage=1).contrast("drug", "therapy")
    assert contrast.mean == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize("name", QUICK)
def test_each_stage_has_its_own_contrast_in_memory_and_in_the_file(name, tmp_path):
    model = linear().set_params(approximator=QUICK[name]).fit(transitions(OPPOSITE.log(400, 0)))
    model.save(tmp_path / "model.nq")
    for stage, exact in enumerate(OPPOSITE.solve()[0][:, len(GRID) // 2], 1):
        q = model.posterior(AT_ZERO, stage=stage)
        assert q.contrast(1, 0).mean == pytest.approx(exact[1] - exact[0], abs=0.6)
        assert q.mean[0] == pytest.approx(exact, abs=0.6)
        assert nq.load(tmp_path / "model.nq").posterior(AT_ZERO | {"stage": [stage]}).draws == pytest.approx(
            q.draws
        )


def least_squares(design, targets):
    inverse = np.linalg.inv(design.T @ design)
    slopes = inverse @ design.T @ targets
    return slopes, inverse * np.var(targets - design @ slopes)


def test_weak_priors_give_backward_least_squares():
    log = Stages(((0.3, -0.5), (3, 0.8))).log(300, 0)
    vague = HierarchicalLinear(priors={"shared_scale": LogNormal(4.0, 0.01)})
    model = linear(draws=4000).set_params(approximator=vague).fit(transitions(log))
    values, points = 0, np.c_[np.ones(3), [-1, 0, 1], np.zeros((3, 2))]
    for stage in (2, 1):
        rows = log[log["stage"] == stage]
        x = np.c_[np.ones(len(rows)), rows[list(Stages.STATE)]]
        slopes, covariance = least_squares(
            np.c_[x, x * rows[["action"]].to_numpy()], rows["reward"].to_numpy() + values
        )
        values = x @ slopes[:4] + (x @ slopes[4:]).clip(0)
        errors = np.sqrt(np.diag(points @ covariance[4:, 4:] @ points.T))
        contrast = model.posterior(points[:, 1:], stage=stage).contrast(1, 0)
        assert np.abs((contrast.mean - points @ slopes[4:]) / errors).max() < 0.1
        assert contrast.sd == pytest.approx(errors, rel=0.35)


def test_the_first_stage_carries_the_doubt_of_the_second():
    """The outcome comes at the end, so all noise in the first stage's targets is the second's."""
    example = EXAMPLES["5, non-regular"]
    model = linear(draws=256).set_params(approximator=HierarchicalLinear(formula=example.FORMULA))
    q = model.fit(example.transitions(600, 0)).posterior({"x1": [-1, 1]}, stage=1)
    assert q.mean[:, 1] == pytest.approx(example.first_q(np.array([-1, 1]), 1), abs=0.3)
    assert (q.sd > 1 / np.sqrt(150) * 0.8).all()


def test_a_stage_offers_its_own_actions_and_responders_pass_through(fitted_smart):
    long, _, model = fitted_smart
    chosen = pd.Series(model.predict(long)).groupby(long["stage"]).agg(set)
    assert chosen.tolist() == [{"drug", "therapy"}, {"add", "intensify"}]
    # 30% respond and gain 1; the others gain the positive part of twice a standard normal.
    q = model.posterior({"age": [0.0]}, "typical", stage=1)
    assert q.mean[0, q.actions == "therapy"] == pytest.approx(0.3 + 0.7 * 2 * 0.399, abs=0.25)
    table = model.coefficients().query("parameter == 'coefficient'")
    assert {"add", "intensify"}.isdisjoint(table.query("stage == 1")["action"])


def test_a_covariate_may_be_blank_before_it_is_measured(fitted_smart):
    long, _, model = fitted_smart
    blank = long.assign(adherence=long["adherence"].where(long["stage"] == 2))
    data = smart_transitions(blank)
    assert linear(SMART_FORMULA).fit(data).posterior(blank).draws == pytest.approx(
        model.posterior(long).draws, abs=1e-6
    )
    with pytest.raises(nq.DataError, match="'adherence' is missing in every row of some steps"):
        linear(horizon=None).fit(data)
    with pytest.raises(nq.DataError, match=r"'adherence', row 1\b.*missing"):
        model.predict(long.assign(adherence=np.nan))


def test_a_formula_may_name_what_a_stage_does_not_measure(fitted_smart):
    long, data, _ = fitted_smart
    model = linear().set_params(
        approximator=HierarchicalLinear(formula="age * action_lag1 + bs(adherence, df=4)")
    )
    second = long["stage"] == 2
    assert (
        np.mean((model.fit(data).predict(long) == "add")[second] == (long["adherence"] > 50)[second]) > 0.85
    )


def test_stages_come_from_the_order_of_uneven_dates():
    log = OPPOSITE.log(100, 0)
    log["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(log["episode"] + 30 * log["stage"], "D")
    model, shuffled = linear().fit(transitions(log, time="day")), log.sample(frac=1, random_state=0)
    assert (model.predict(shuffled.drop(columns="stage")) == 2 - shuffled["stage"]).mean() > 0.98


@pytest.mark.parametrize(
    ("states", "stage", "message"),
    [
        ({"age": [0.0]}, None, "Say which stage"),
        ({"age": [0.0]}, 0, "stages 1 to 2"),
        ({"age": [0.0], "stage": [3]}, None, "3 is the time of no stage"),
        ({"age": [0.0], "adherence": [50]}, 2, "recalls earlier rows"),
        (
            {"age": [0.0], "adherence": [50], "stage": [2], "episode": [7], "action": [None]},
            None,
            "earlier stages",
        ),
    ],
)
def test_a_row_whose_stage_or_past_is_unknown_is_refused(fitted_smart, states, stage, message):
    with pytest.raises(nq.DataError, match=message):
        fitted_smart[2].predict(states, "renal", stage=stage)


def test_what_a_horizon_leaves_out_is_told():
    log = OPPOSITE.log(60, 0)
    with pytest.warns(nq.FitWarning, match="60 of 120 rows come after stage 1"):
        linear(horizon=1).fit(transitions(log))
    with pytest.warns(nq.FitWarning, match="10 episodes end before stage 2"):
        linear().fit(transitions(log[:-10], terminal=None))
    with pytest.raises(nq.DataError, match="longest episode has 2"):
        linear(horizon=3).fit(transitions(log))


def test_a_thin_stage_borrows_only_from_stages_like_it(tmp_path):
    def contrast(last, shares):
        log = Stages(((0, 1), (0, 1), last)).log(400, 0).query("stage < 3 or episode < 30")
        model = linear(horizon=3, gamma=0, share_stages=shares, draws=128).fit(transitions(log))
        model.save(tmp_path / "model.nq")
        return nq.load(tmp_path / "model.nq").posterior(AT_ZERO | {"x": [1.0]}, stage=3).contrast(1, 0)

    assert contrast((0, 1), True).sd < 0.9 * contrast((0, 1), False).sd
    assert contrast((0, -3), True).mean < -1.5


def test_an_interrupted_fit_resumes_to_the_same_stages(fitted_smart, tmp_path, monkeypatch):
    long, data, model = fitted_smart
    monkeypatch.setattr("nested_q.model._checkpoint._INTERVAL", 0)
    monkeypatch.setattr("nested_q.model._checkpoint._WORK_PER_WRITE", 0)

    def interrupt(progress):
        if progress.phase == "stage 1" and progress.iteration == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        linear(SMART_FORMULA).fit(data, callbacks=[interrupt], checkpoint=tmp_path / "work")
    resumed = linear(SMART_FORMULA).fit(data, checkpoint=tmp_path / "work")
    assert resumed.posterior(long).draws == pytest.approx(model.posterior(long).draws)


def test_the_verdict_and_each_estimator_find_the_exact_gain():
    problem = Stages(((0.2, -0.8), (-0.2, 0.8)))
    model, data = linear().fit(transitions(problem.log(500, 0))), transitions(problem.log(2000, 1, habit=1))
    value = problem.solve(lambda x, stage: model.predict(AT_ZERO | {"x": x, "u": 0, "v": 0}, stage=stage))[1]
    table = nq.ope.evaluate(
        data, model, estimators=["fqe", "wdr", "drl"], approximator=QUICK["linear"], draws=16
    )
    assert table["value"].tolist() == pytest.approx([value] * 3, abs=0.17)
    line = nq.ope.assess(data, linear()).verdict.iloc[0]
    assert line["verdict"] == "better"
    assert (
        line["lower"]
        < problem.solve()[1] - problem.solve(lambda x, _: 1 / (1 + np.exp(-x)))[1]
        < line["upper"]
    )


@pytest.mark.parametrize("outcome_at_the_end", [False, True])
def test_the_planned_end_of_follow_up_is_not_taken_for_a_risk(outcome_at_the_end):
    problem = Stages(((0.1, 0.6),) * 6)
    log = problem.log(1500, 2)
    if outcome_at_the_end:
        totals = log.groupby("episode")["reward"].cumsum()
        log = log.assign(u=totals - log["reward"], reward=totals * log["terminal"])
    treats = lambda x, _=None: 0.15 + 0.7 * (x > 0)  # noqa: E731
    policy = lambda states, _: np.c_[1 - treats(states[:, 0]), treats(states[:, 0])]  # noqa: E731
    line = nq.ope.assess(transitions(log, state=["x", "u"]), policy, gamma=1).verdict.iloc[0]
    assert line["lower"] < problem.solve(treats)[1] - problem.solve(lambda *_: 0.5)[1] < line["upper"]


def test_the_tools_know_of_stages(fitted_smart):
    _, data, model = fitted_smart
    result = nq.compare({"linear": linear(SMART_FORMULA)}, data, folds=2)
    assert (result.values["value"] > result.values["logged"]).all()
    assert nq.different_rules(model, data).table["loss"].item() < 0.2
    assert model.summary(data).attrs["horizon"] == 2
    assert linear().prior_predictive(data).allowed.sum(1).max() == 2
    legend = nq.plots.q_bands(model, data, "adherence", "renal", stage=2).get_legend()
    assert [text.get_text().strip() for text in legend.get_texts()] == ["add", "intensify"]
    with pytest.raises(nq.DataError, match="one stage"):
        nq.plots.q_bands(model, data, "age", "renal")
