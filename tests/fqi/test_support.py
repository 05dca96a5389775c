"""What the log supports, and a fit that keeps to it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import floats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from support import ACTIONS, GAMMA, QUICK, ROOT, STATES, tabular, value_iteration

import nested_q as nq
from benchmarks import opioid
from nested_q._usual_care.support import UsualCare
from nested_q.approximators import HierarchicalLinear
from nested_q.transitions._transitions import take

LEVELS = np.linspace(-1.5, 1.5, 7)


def doses(chance, rows=4000, seed=0):
    """Single decisions. A dose seems to pay the more the higher the level is."""
    rng = np.random.default_rng(seed)
    level, group = rng.uniform(-2, 2, rows), np.arange(rows) % 4 == 0
    dose = rng.random(rows) < chance(level, group)
    return nq.Transitions.from_arrays(
        states=level,
        next_states=level,
        actions=dose.astype(int),
        rewards=dose * (3 + level) + rng.normal(0, 0.3, rows),
        groups=group.astype(int),
        background=0,
    )


def withheld_when_high(level, group):
    """In the background, above a level of 0.75."""
    return np.where(group | (level < 0.75), 0.5, 0)


def fit(data, approximator=QUICK["linear"], **settings):
    return nq.NFQI(approximator, gamma=0, draws=16, **settings).fit(data)


@pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
def test_an_action_is_not_recommended_where_that_group_never_got_it(approximator):
    model = fit(doses(withheld_when_high), approximator, support=True)
    assert_array_equal(model.predict(LEVELS, 0), LEVELS < 0.75)
    assert model.predict(LEVELS, 1).all()


def test_without_the_setting_the_fit_warns_and_predict_marks():
    data = doses(withheld_when_high)
    with pytest.warns(nq.SupportWarning, match=r"in 3\d% of the states of group 0: .* support=True"):
        model = fit(data)
    marks = model.predict(pd.DataFrame({"x0": LEVELS}, index=list("abcdefg")), 0, marks=True)
    assert list(marks.index) == list("abcdefg")
    assert marks["action"].all()
    assert_array_equal(marks["supported"], LEVELS < 0.75)
    assert not marks["deferred"].any()


@pytest.mark.filterwarnings("error::nested_q.SupportWarning")
def test_a_randomized_log_and_support_false_give_no_warning():
    assert fit(doses(lambda *_: 0.5)).predict(LEVELS, 0, marks=True)["supported"].all()
    assert fit(doses(withheld_when_high), support=False).predict(LEVELS, 0).all()


def test_propensities_follow_the_habit_and_a_number_sets_the_least_one():
    data = doses(lambda level, _: expit(-2 * level))
    marks = fit(data, support=False).predict(LEVELS, 0, marks=True)
    assert_allclose(marks["propensity"], expit(-2 * LEVELS), atol=0.09)
    assert_array_equal(fit(data, support=0.38).predict(LEVELS, 0), expit(-2 * LEVELS) > 0.38)


def test_far_from_all_rows_it_defers_to_usual_care():
    marks = fit(doses(lambda *_: 0.2), support=True).predict([0.0, 50.0], 0, marks=True)
    assert marks["action"].tolist() == [1, 0]
    assert marks["deferred"].tolist() == [False, True]


def test_a_forbidden_action_stays_forbidden_where_it_alone_is_supported():
    model = fit(doses(withheld_when_high), support=True, forbid=[(0, ("x0", ">", 1))])
    assert model.predict([1.5], 0, marks=True).iloc[0][["action", "supported"]].tolist() == [1, False]


def test_the_backup_counts_on_supported_actions_alone():
    data = tabular(1, repeats=(300,))
    best, cells = value_iteration(data, [0]).argmax(1), (data.states[:, 0].astype(int), data.actions)
    allowed = np.ones((STATES, ACTIONS), bool)
    allowed[2, best[2]] = False
    data = take(data, allowed[cells] | (np.arange(len(data)) % 300 == 0))
    model = nq.NFQI(HierarchicalLinear(), gamma=GAMMA, support=True, backup="max", tol=1e-3).fit(data)
    expected, unrestricted = (value_iteration(data, [0], own)[allowed] for own in (allowed, True))
    assert np.abs(expected - unrestricted).max() > 0.2
    assert_allclose(model.posterior(range(STATES)).mean[allowed], expected, atol=0.03)


@given(arrays(float, (5, 3), elements=floats(0, 1)), arrays(bool, (5, 3)), arrays(bool, (5, 3)))
def test_narrowing_permits_nothing_new_and_leaves_an_action(propensities, supported, permitted):
    narrowed = UsualCare(propensities, supported).narrow(permitted)
    assert (narrowed <= permitted).all()
    assert_array_equal(narrowed.any(1), permitted.any(1))


def test_the_support_is_saved_and_a_file_without_one_says_so(tmp_path):
    model = fit(doses(withheld_when_high), support=True)
    model.save(tmp_path / "model.nq")
    loaded = nq.load(tmp_path / "model.nq")
    assert loaded.support is True
    assert loaded.predict(LEVELS, 0, marks=True).equals(model.predict(LEVELS, 0, marks=True))
    old = nq.load(ROOT / "tests/fixtures/version-1/linear.nq")
    with pytest.raises(ValueError, match="format 1"):
        old.predict(pd.DataFrame({"level": [0.0], "site": "north", "kidney": "renal"}), marks=True)


@pytest.mark.parametrize("support", [1, -0.1, "yes"])
def test_a_wrong_setting_is_named(support):
    with pytest.raises((ValueError, TypeError), match="support must be True, False or a probability"):
        fit(doses(withheld_when_high), support=support)


@pytest.mark.filterwarnings("ignore::nested_q.DataWarning")
def test_no_raise_is_recommended_at_the_highest_buprenorphine_doses(opioid_csv):
    frame = pd.read_csv(opioid_csv)
    data = opioid.transitions(frame)
    high = frame.query("medication == 'buprenorphine' and dose_mg >= 32")
    allowed = fit(data, support=True, q_range=(0, 1)).posterior(high).allowed
    assert allowed[:, data.action_labels.index("raise")].mean() < 0.03
