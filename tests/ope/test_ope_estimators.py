"""The formulas, against exact enumeration and values that COBS and scope-rl also give."""

import numpy as np
import ope_examples as ex
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from nested_q.ope import _bootstrap, _controls, _magic
from nested_q.ope import _estimators as formulas

ALL, CHANCES = ex.every_episode()


def moments(statistic):
    """Of a one-episode estimate."""
    values = statistic(np.eye(len(CHANCES)))
    return CHANCES @ values, CHANCES @ (values - CHANCES @ values) ** 2


def potential(values):
    return np.c_[values, values]


def test_the_enumeration_is_complete():
    assert (len(ALL), CHANCES.sum()) == (212, pytest.approx(1))
    assert ex.START @ (ex.POLICY * ex.true_q()[0]).sum(1) == pytest.approx(ex.VALUE)


def test_means_and_variances_over_every_episode():
    log, episodes, states = ex.weighted(ALL)
    true_q = ex.true_q()[log.cells[1], states]
    assert_allclose(moments(formulas.importance(episodes)), [ex.VALUE, 10.232947], rtol=1e-6)
    assert_allclose(moments(formulas.per_decision(episodes)), [ex.VALUE, 6.566066], rtol=1e-6)
    for q, variance in (
        (ex.ROUGH_Q[states], 2.420370),
        (true_q, 0.391453),
        (potential(ex.ROUGH_POTENTIAL[states]), 4.677877),
        (potential((true_q * log.policy).sum(1)), 3.378231),
    ):
        assert_allclose(
            moments(formulas.doubly_robust(episodes, ex.control(log, q))), [ex.VALUE, variance], 2e-6
        )


@given(st.integers(0, 2**32))
def test_any_model_of_q_leaves_the_estimates_unbiased_or_consistent(seed):
    log, episodes, states = ex.weighted(ALL)
    control = ex.control(log, np.random.default_rng(seed).normal(0, 5, (3, 2, 2))[log.cells[1], states])
    for statistic in (
        formulas.doubly_robust(episodes, control),
        formulas.weighted_doubly_robust(episodes, control),
        formulas.weighted_per_decision(episodes),  # 1.411430 if finished episodes left the denominators.
        formulas.weighted_importance(episodes),
    ):
        assert statistic(CHANCES[None]) == pytest.approx(ex.VALUE)


def test_the_fitted_losses_have_the_best_potential_and_q_as_their_minima():
    log, episodes, states = ex.weighted(ALL)
    plain, multiples = _controls.shaping_terms(log, episodes)
    added = np.add.reduceat(multiples[:, None] * np.eye(2)[states], np.flatnonzero(log.data.starts))
    best = np.linalg.solve(added.T * CHANCES @ added, -added.T * CHANCES @ plain)
    assert_allclose(best, [0.158796, 3.406319], atol=1e-6)

    # The loss is linear in each row's squared features, so these weigh an episode by its probability.
    root = np.sqrt(CHANCES)[log.cells[0], None]
    scaled = formulas.Episodes(episodes.rewards * np.sqrt(CHANCES)[:, None], episodes.log_ratios, ex.GAMMA)
    parts = _controls.mrdr_losses(log, scaled, ex.BEHAVIOR[states], root * np.eye(2)[states])
    gram, score = (np.sum(terms, axis=0) for terms in zip(*parts, strict=True))
    table = np.linalg.lstsq(gram, score)[0].reshape(2, 2).T
    for q in (table[states], potential(best[states])):
        assert_allclose(
            moments(formulas.doubly_robust(episodes, ex.control(log, q))), [ex.VALUE, 0.420324], 2e-6
        )


def test_three_episodes():
    log, episodes, states = ex.weighted(ex.THREE_EPISODES)
    control, shaping = (
        ex.control(log, q) for q in (ex.ROUGH_Q[states], potential(ex.ROUGH_POTENTIAL[states]))
    )
    assert formulas.direct(episodes, control).value == pytest.approx(1.8)
    assert formulas.doubly_robust(episodes, control).value == pytest.approx(0.743085714)
    assert formulas.weighted_doubly_robust(episodes, control).value == pytest.approx(0.944871698)
    assert formulas.doubly_robust(episodes, shaping).value == pytest.approx(1.985142857)
    (returns,) = formulas.partial_returns(episodes, control)(np.ones((1, 3)))
    assert_allclose(returns, [1.8, 1.701333333, 1.036139303, 0.944871698])
    blend = _magic.blend(episodes, control, np.arange(3), 0.5, 1.2)
    assert_allclose([*blend, blend @ returns], [0.757963, 0, 0, 0.242037, 1.593027], atol=1e-5)


@pytest.mark.parametrize("log_ratio", [-3.0, 3.0])
def test_weighted_estimates_survive_weights_beyond_floating_point(log_ratio):
    log_ratios = np.full((2, 1000), log_ratio)
    log_ratios[0, 0] += np.log(3)
    episodes = formulas.Episodes(np.outer([1.0, 5.0], np.ones(1000)), log_ratios, 1.0)
    assert formulas.weighted_importance(episodes).value == pytest.approx(2000)
    assert formulas.weighted_per_decision(episodes).value == pytest.approx(2000)
    assert_allclose(episodes.effective_sizes, 1.6)


def test_the_logged_value_of_open_episodes_follows_kaplan_and_meier():
    """Of four episodes that pay 1 a step, one ends and one is lost after the first step."""
    lengths = np.array([1, 1, 2, 3])
    episodes = formulas.Episodes(1.0 * (np.arange(3) < lengths[:, None]), np.zeros((4, 3)), 1.0)
    value = formulas.logged_value(episodes, lengths, np.array([False, True, False, False])).value
    assert value == pytest.approx(1 + 3 / 4 + 3 / 4 / 2)


@pytest.mark.parametrize(("subjects", "repeats"), [(12, 1), (300, 5), (20_000, 1)])
def test_the_interval_of_a_mean_is_students_for_whole_subjects(subjects, repeats):
    rng = np.random.default_rng(0)
    values = stats.norm.ppf((np.arange(subjects) + 0.5) / subjects)
    statistic, ids = formulas.mean(np.tile(values, repeats)), np.tile(np.arange(subjects), repeats)
    found = _bootstrap.interval(
        statistic.value, _bootstrap.replicate([statistic], ids, rng)[0], 0.9, subjects
    )
    assert_allclose(found, stats.ttest_1samp(values, 0).confidence_interval(0.9), rtol=0.08)
