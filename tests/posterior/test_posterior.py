import arviz
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from support import posterior, trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(trial(trial_table(200)))


def test_normal_draws_give_the_closed_forms():
    q = posterior(np.random.default_rng(0).normal([0, 1], [1, 2], (100_000, 1, 2)))
    assert_allclose(
        np.ravel(q.interval(0.9)), norm.ppf([0.05, 0.05, 0.95, 0.95], [0, 1] * 2, [1, 2] * 2), atol=0.03
    )
    assert q.prob_best[0, 1] == pytest.approx(norm.cdf(1 / np.sqrt(5)), abs=0.005)
    assert q.contrast("b", "a").sd.item() == pytest.approx(np.sqrt(5), rel=0.01)


def test_intervals_hold_their_level_with_few_draws():
    rng = np.random.default_rng(0)
    lower, upper = posterior(rng.random((19, 20_000, 1))).interval(0.8)
    assert np.mean(upper - lower) == pytest.approx(0.8, abs=0.005)


def test_contrasts_keep_the_correlation():
    level = np.random.default_rng(0).normal(0, 100, (50, 1, 1))
    assert_allclose(posterior(level + np.array([0, 1])).contrast("b", "a").interval(0.9), 1)


def test_rules_ties_and_forbidden_actions():
    draws = [[[1, 9, 20]], [[1, -3, 20]], [[1, 1, 20]], [[1, 2, 20]]]
    q = posterior(draws, allowed=[True, True, False])
    assert_allclose(q.prob_best, [[0.375, 0.625, 0]])
    assert q.recommend("mean").item() == "b"


def test_thompson_follows_prob_best():
    q = posterior(np.tile([[[0, 1]], [[0, 1]], [[0, 1]], [[1, 0]]], (1, 4000, 1)))
    assert np.mean(q.recommend("thompson", seed=0) == "b") == pytest.approx(0.75, abs=0.03)


def test_frames_arrays_and_groups_agree(model):
    frame = trial_table(8).set_index(["patient", "week"])
    q = model.posterior(frame)
    assert q.actions.tolist() == ["high", "low", "none"]
    assert q.draws.shape == (128, len(frame), 3)
    assert_array_equal(model.posterior(frame[["site", "level"]], frame["kidney"]).draws, q.draws)
    assert_array_equal(
        model.posterior(frame[["level", "site"]].to_numpy(), list(frame["kidney"])).draws, q.draws
    )
    assert_allclose(model.posterior(frame.iloc[0], "renal").draws, q.draws[:, :1])
    assert_allclose(model.posterior(list(frame.iloc[0][["level", "site"]]), "renal").draws, q.draws[:, :1])
    assert q.summary()["row"].tolist()[::3] == frame.index.tolist()
    assert model.predict(frame[:0]).shape == (0,)


def test_many_states_go_in_chunks(model):
    frame = trial_table(8)
    many = pd.concat([frame] * 300)
    assert_array_equal(model.predict(many), np.tile(model.predict(frame), 300))
    assert_allclose(model.posterior(many).mean[-len(frame) :], model.posterior(frame).mean)


def test_the_policy_and_the_group_difference_are_the_true_ones(model):
    states = pd.DataFrame({"level": [-1.0, 0.5, 2.0], "site": "south"})
    assert (model.predict(states, "typical") == "high").tolist() == [True, False, False]
    assert (model.predict(states, "renal") == "high").tolist() == [True, True, False]
    difference = model.group_difference(states, "renal")
    effect = difference.contrast("high", "none")
    assert (np.abs(effect.mean - 1) < 3 * effect.sd).all()
    assert (effect.interval(0.9)[0] > 0.5).all()
    assert_array_equal(model.group_difference(states).draws, difference.draws)
    assert not model.group_difference(states, "typical").draws.any()


@pytest.mark.parametrize(
    "labels", [(0, 10), (-1, 1), (False, True), (0.5, 2.5), ("2", 1), tuple(pd.interval_range(0, 2))]
)
def test_only_the_users_labels_are_recommended(labels, tmp_path):
    frame = trial_table()
    frame["dose"] = pd.Series([labels[dose == "high"] for dose in frame["dose"]])
    nq.NFQI(HierarchicalLinear(), gamma=0).fit(trial(frame)).save(tmp_path / "m.nq")
    chosen = nq.load(tmp_path / "m.nq").predict([[3.0, "west"], [-3.0, "west"]], "typical").tolist()
    assert [(label, type(label)) for label in chosen] == [(label, type(label)) for label in labels]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, f: m.posterior(f.assign(site="moon")), "'site', row 0.*'moon' is unknown"),
        (lambda m, f: m.posterior(f.assign(kidney="odd")), "'kidney', row 0.*'odd' is unknown"),
        (lambda m, f: m.posterior(f.assign(level=np.nan)), "'level', row 0.*missing"),
        (lambda m, f: m.posterior(f.drop(columns="level")), "no column 'level'"),
        (lambda m, f: m.posterior(f.drop(columns="kidney")), "which group"),
        (lambda m, f: m.posterior(f, "odd"), "no group 'odd'"),
        (lambda m, f: m.posterior(f, ["renal"]), "but 1 group labels"),
        (lambda m, f: m.posterior(np.zeros((2, 3)), "renal"), r"shape \(rows, 2\)"),
        (lambda m, f: m.posterior(f).contrast("high", "huge"), "no action 'huge'"),
        (lambda m, f: m.posterior(f).interval(90), "level"),
        (lambda m, f: m.predict(f, rule="best"), "rule"),
    ],
)
def test_bad_queries_are_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model, trial_table(8))


def test_every_interval_says_what_it_is(model):
    q = model.posterior(trial_table(4))
    for text in (
        repr(q),
        repr(q.interval()),
        q.summary().attrs["interval"],
        model.summary(trial()).attrs["interval"],
    ):
        assert "90% pointwise intervals: hierarchical linear posterior" in text


def test_the_summary_is_the_value_of_first_states(model):
    frame = trial_table(200)
    first = frame[(frame["week"] == 0) & (frame["kidney"] == "renal")]
    line = model.summary(trial(frame)).loc["renal"]
    assert line["lower"] < line["value"] < line["upper"]
    assert line["value"] == pytest.approx(model.posterior(first).mean.max(1).mean(), abs=0.02)
    assert line["share high"] == np.mean(model.predict(frame[frame["kidney"] == "renal"]) == "high")


def test_arviz_export(model):
    q = model.posterior(trial_table(4))
    exported = q.to_arviz()
    assert_array_equal(exported.posterior["Q"].sel(chain=0, action="low"), q.draws[:, :, 1])
    assert len(arviz.summary(exported, kind="stats")) == q.mean.size


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_a_band_holds_a_new_draw_everywhere_at_its_level(correlation):
    rng, held = np.random.default_rng(0), []
    for _ in range(150):
        shared, own = rng.standard_normal((228, 1, 1)), rng.standard_normal((228, 10, 3))
        draws, fresh = np.split(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own, [128])
        lower, upper = band = posterior(draws).interval(0.9, simultaneous=True)
        held.append(((lower <= fresh) & (fresh <= upper)).all((1, 2)).mean())
    assert np.mean(held) == pytest.approx(0.9, abs=0.02)
    assert band.description.startswith("90% simultaneous")


def test_a_band_needs_enough_draws():
    with pytest.raises(ValueError, match="5 draws are too few"):
        posterior(np.arange(5).reshape(5, 1, 1)).interval(0.9, simultaneous=True)
