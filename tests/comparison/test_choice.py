import numpy as np
import pytest
from support import QUICK, trial, trial_table

import nested_q as nq
from benchmarks.clinical_problems import PROBLEMS
from nested_q.approximators import HierarchicalLinear
from nested_q.comparison import _choice
from nested_q.comparison._weights import Evidence

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.NearTieWarning")


@pytest.fixture
def quick_classes(monkeypatch):
    monkeypatch.setattr(_choice, "approximator", QUICK.__getitem__)


def test_a_clinical_log_gets_the_model_of_its_transitions(quick_classes):
    ward = PROBLEMS["ward, random"]
    choice = nq.choose_model(ward.transitions(ward.log(300, seed=0), structured=True), gamma=ward.gamma)
    assert str(choice).startswith("Chose factored: ")
    assert choice.model.support is True
    assert (ward.value(choice.model) > [0.6, 0.35]).all()


def test_held_out_rows_leave_out_the_classes_that_cannot_follow_the_reward():
    rng, rows = np.random.default_rng(0), 3000
    states, following, actions = *rng.uniform(-1, 1, (2, rows, 1)), rng.integers(2, size=rows)
    rewards = np.sin(12 * states[:, 0]) * (2 * actions - 1) + rng.normal(0, 0.1, rows)
    data = nq.Transitions.from_arrays(states=states, next_states=following, actions=actions, rewards=rewards)
    choice, levels = nq.choose_model(data, gamma=0.5), (np.arange(-3, 3) + 0.5) * np.pi / 12
    assert choice.weights["linear"] == 0
    assert choice.model.predict(levels).tolist() == (np.sin(12 * levels) > 0).tolist()


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_choose_model_compare_and_analyze_agree(quick_classes):
    table = trial_table(60)
    data = trial(table, state=["level"], group=["kidney", "site"], background=None)
    settings = {"gamma": 0.5, "support": 0.01, "draws": 32}
    choice, study = nq.choose_model(data, **settings), nq.analyze(data, repeats=1, **settings)
    classes = {"factored": nq.FactoredModel(), "linear": QUICK["linear"], "gp": QUICK["gp"]}
    found = nq.compare({name: nq.NFQI(one, **settings) for name, one in classes.items()}, data, folds=3)
    assert choice.weights.sum() == pytest.approx(1)
    assert choice.weights.to_dict() == pytest.approx(found.weights.to_dict())
    assert choice.weights.to_dict() == pytest.approx(study.comparison.weights.to_dict())
    assert np.allclose(choice.model.posterior(table).draws, study.model.posterior(table).draws)
    assert "weight" in str(found)


def test_an_error_in_the_level_of_q_costs_no_weight():
    """One class misses the large effect of the state, and the other the small one that decides the action."""
    rng, rows = np.random.default_rng(0), 4000
    x, a = rng.normal(size=(rows, 2)), rng.integers(2, size=rows)
    rewards = 5 * x[:, 0] + 0.3 * x[:, 1] * (2 * a - 1) + rng.normal(0, 0.5, rows)
    data = nq.Transitions.from_arrays(states=x, next_states=x, actions=a, rewards=rewards)
    models = {name: nq.NFQI(HierarchicalLinear(formula=name), gamma=0, draws=16) for name in ("x0", "x1")}
    found = nq.compare(models, data, folds=2, policy_value=False)
    assert set(found.best.values()) == {"x0"}
    assert found.weights["x1"] > 0.7


@pytest.mark.parametrize(("noise", "expected"), [(0.1, [0.7, 0.3, 0]), (1000, [1 / 3] * 3)])
def test_the_weights_are_the_true_mixture_or_else_even(noise, expected):
    rng, rows = np.random.default_rng(0), 500
    contrasts, codes = rng.normal(size=(3, rows)), np.arange(rows)
    surprises = [0.7, 0.3, 0] @ contrasts + rng.normal(0, noise, rows)
    evidence = Evidence(list("abc"), contrasts, surprises, np.ones(rows), codes, 0 * codes)
    assert evidence.weights().tolist() == pytest.approx(expected, abs=0.04)
    assert evidence.weights(without=codes).tolist() == pytest.approx([1 / 3] * 3, abs=0.01)


def test_settings_are_checked_first():
    with pytest.raises(ValueError, match="gamma"):
        nq.choose_model(trial(), gamma=2)
