"""Mean effects and contrasts of coefficients, against ordinary regressions of the same tables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")


def table(n=3000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"id": range(n), "t": 0, "x": rng.standard_normal(n), "a": rng.choice(["drug", "none"], n)}
    )
    frame = frame.assign(
        kidney=rng.choice(["typical", "renal"], n, p=[0.6, 0.4]), site=rng.choice(["N", "S"], n)
    )
    treated, renal = frame["a"] == "drug", frame["kidney"] == "renal"
    return frame.assign(
        y=frame["x"] + treated * (1 + 0.5 * frame["x"] - 2 * renal) + rng.standard_normal(n),
        died=1 * (rng.random(n) < 0.4 - 0.2 * treated),
        w=np.where(frame["x"] > 0, 2.5, 0.5),
    ).sample(frac=1, random_state=0)


def fit(frame, **roles):
    given = {"episode": "id", "time": "t", "state": ["x"], "action": "a", "reward": "y"}
    data = nq.Transitions.from_frame(frame, **given | {"group": "kidney", "background": "typical"} | roles)
    return nq.NFQI(HierarchicalLinear(), draws=1000).fit(data), data


FRAME = table()


@pytest.fixture(scope="module")
def fitted():
    return fit(FRAME)


def test_effects_by_group_and_their_difference_match_least_squares(fitted):
    model, data = fitted
    found = model.effects(data, "drug", "none", by="group")
    centred = FRAME.assign(x=FRAME["x"] - FRAME.groupby("kidney")["x"].transform("mean"))
    peer = smf.ols(
        "y ~ x * drug * renal",
        centred.assign(drug=1 * (FRAME["a"] == "drug"), renal=1 * (FRAME["kidney"] == "renal")),
    ).fit()
    expected = peer.t_test("drug, drug + drug:renal, drug:renal")
    assert found["group"].tolist() == ["typical", "renal", "renal − typical"]
    assert_allclose(found["mean"], expected.effect, atol=0.02)
    assert_allclose(found["sd"], expected.sd, rtol=0.12)
    assert found["prob_benefit"].tolist() == [1, 0, 0]
    assert found["rows"].tolist() == [*FRAME["kidney"].value_counts(), len(FRAME)]


def test_effects_by_any_column_are_the_means_of_the_rows_contrasts(fitted):
    model, data = fitted
    rows = FRAME.assign(contrast=model.posterior(FRAME).contrast("drug", "none").mean)
    assert_allclose(model.effects(data, "drug", "none")["mean"], rows["contrast"].mean())
    quartiles = rows.groupby(pd.qcut(rows["x"], 4), observed=True)["contrast"].mean()
    assert_allclose(model.effects(data, "drug", "none", by="x")["mean"], quartiles)
    found = model.effects(data, "drug", "none", by=[FRAME["site"], "kidney", "stage"]).set_index(
        ["site", "kidney"]
    )
    expected = rows.groupby(["site", "kidney"])["contrast"].mean()
    assert_allclose(found["mean"][expected.index], expected)
    assert found["mean"]["S", "renal − typical"] == pytest.approx(
        expected["S", "renal"] - expected["S", "typical"]
    )


def test_weights_and_availability_choose_the_rows():
    frame = FRAME.assign(may=(FRAME["a"] == "drug") | (FRAME["site"] == "N"))
    model, data = fit(frame, weight={"survey": "w"}, available={"drug": "may"}, group=None, background=None)
    found, own = model.effects(data, "drug", "none"), frame[frame["may"]]
    assert found["rows"].item() == len(own)
    contrasts = model.posterior(own).contrast("drug", "none").mean
    assert found["mean"].item() == pytest.approx(np.average(contrasts, weights=own["w"]))


def test_a_harm_gets_its_risk_difference_and_ratio_in_its_own_sign():
    model, data = fit(FRAME, reward="died", minimize=True)
    found, risks = (
        model.effects(data, "drug", "none"),
        FRAME.groupby("a")["died"].agg(["mean", "sum", "size"]),
    )
    assert found["effect"].tolist() == ["risk difference", "risk ratio"]
    treated, untreated = risks["mean"]
    assert_allclose(found["mean"], [treated - untreated, treated / untreated], atol=0.015)
    # Katz's standard error of a ratio's logarithm.
    error = np.sqrt((1 / risks["sum"] - 1 / risks["size"]).sum())
    assert found["sd"][1] / found["mean"][1] == pytest.approx(error, rel=0.15)
    assert found["prob_benefit"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("by", "message"),
    [
        ("site", "as a series"),
        (np.zeros(3000), "as a series"),
        (FRAME["x"].mask(FRAME["id"] < 2), "blank in 2 rows"),
    ],
)
def test_a_wrong_key_is_explained(fitted, by, message):
    with pytest.raises(nq.DataError, match=message):
        fitted[0].effects(fitted[1], "drug", "none", by=by)


def test_coefficients_with_a_baseline_have_treatment_coding():
    frame = FRAME.query("kidney == 'typical'")
    found = (
        fit(frame, group=None, background=None)[0]
        .coefficients(baseline="none")
        .query("parameter == 'coefficient'")
    )
    peer = smf.ols("y ~ x * drug", frame.assign(drug=1 * (frame["a"] == "drug"))).fit()
    terms = ["drug", "x:drug", "Intercept", "x"]
    assert_allclose(found["mean"], peer.params[terms], atol=0.015)
    assert_allclose(found["sd"], peer.bse[terms], rtol=0.12)
