"""The one model of usual care, against habits whose probabilities are known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.neighbors import KNeighborsClassifier

import nested_q as nq
from nested_q._usual_care.habit import _exponents, held_out_propensities
from nested_q._usual_care.sample import Sample
from nested_q.approximators import HierarchicalLinear

HABITS = {
    "even": lambda x: np.full(len(x), 0.5),
    "linear": lambda x: expit(2 * x[:, 0] - x[:, 1]),
    "product": lambda x: expit(2 * x[:, 0] * x[:, 1]),
    "cut": lambda x: np.where(x[:, 2] > 0.3, 0.9, 0.2),
}


def sample_of(features, actions, subjects=None):
    n = len(actions)
    return Sample.of(
        features, actions, np.ones((n, 2), bool), np.arange(n) if subjects is None else subjects, np.ones(n)
    )


def estimated(sample, classifiers=()):
    groups = np.zeros(len(sample.actions), int)
    return held_out_propensities(sample, groups, classifiers, np.random.default_rng(0))[:, 1]


@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
def test_the_stack_finds_a_habit_among_idle_columns(habit):
    rng = np.random.default_rng(0)
    truth = habit(features := rng.normal(size=(3000, 8)))
    assert np.abs(estimated(sample_of(features, 1 * (rng.random(3000) < truth))) - truth).mean() < 0.04


@pytest.mark.parametrize("classifiers", [(), [KNeighborsClassifier(1)]], ids=["default", "own"])
def test_no_subject_vouches_for_its_own_actions(classifiers):
    """Each has one state and one action, by the toss of a coin, in all of 30 rows."""
    rng, subjects = np.random.default_rng(0), np.arange(100).repeat(30)
    sample = sample_of(rng.normal(size=(100, 2))[subjects], rng.integers(2, size=100)[subjects], subjects)
    assert np.abs(estimated(sample, classifiers) - sample.actions).mean() > 0.45


def test_a_model_that_ignores_the_state_gets_no_share():
    actions = np.tile(np.repeat([1, 0, 1, 0], [50, 50, 70, 30]), 1000)
    right, blind = np.tile(np.repeat([0.5, 0.7], 100), 1000), np.full(len(actions), 0.6)
    order = np.random.default_rng(0).permutation(len(actions))[:19_000]
    logs = np.log([np.c_[1 - own, own][order] for own in (blind, right)])
    assert_allclose(_exponents(logs, sample_of(right[order, None], actions[order])), [0, 1], atol=0.1)


def test_a_fit_honours_survey_weights():
    rng = np.random.default_rng(0)
    treated = rng.integers(2, size=2000)
    table = {"id": range(2000), "t": 0, "end": True, "a": treated, "w": 1 + 3.0 * treated}
    table |= {"x": rng.normal(size=2000), "y": rng.normal(size=2000)}
    data = nq.Transitions.from_frame(
        pd.DataFrame(table),
        episode="id",
        time="t",
        state="x",
        action="a",
        reward="y",
        terminal="end",
        weight={"survey": "w"},
    )
    model = nq.NFQI(HierarchicalLinear(), draws=8, support=0.01).fit(data)
    care = model._fit.q.usual_care(data.states, data.groups)
    assert care.propensities[:, 1].mean() == pytest.approx(0.8, abs=0.02)
