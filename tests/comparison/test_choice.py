import numpy as np
import pytest
from support import trial, trial_table

import nested_q as nq
from benchmarks.clinical_problems import PROBLEMS
from nested_q.approximators import GaussianProcess


def test_a_clinical_log_gets_the_model_of_its_transitions():
    ward = PROBLEMS["ward, random"]
    choice = nq.choose_model(ward.transitions(ward.log(300, seed=0), structured=True), gamma=ward.gamma)
    assert str(choice).startswith("Chose FactoredModel: on held-out rows")
    assert choice.model.support is True
    assert (ward.value(choice.model) > [0.6, 0.35]).all()


def test_held_out_rows_refute_a_model_that_cannot_follow_the_reward():
    rng, rows = np.random.default_rng(0), 3000
    states, following, actions = *rng.uniform(-1, 1, (2, rows, 1)), rng.integers(2, size=rows)
    rewards = np.sin(12 * states[:, 0]) * (2 * actions - 1) + rng.normal(0, 0.1, rows)
    data = nq.Transitions.from_arrays(states=states, next_states=following, actions=actions, rewards=rewards)
    choice, levels = nq.choose_model(data, gamma=0.5), (np.arange(-3, 3) + 0.5) * np.pi / 12
    assert choice.lead > 3
    assert isinstance(choice.model.approximator, GaussianProcess)
    assert choice.model.predict(levels).tolist() == (np.sin(12 * levels) > 0).tolist()


@pytest.mark.parametrize(
    ("columns", "settings", "reason"),
    [
        ({}, {"gamma": 0}, "single decisions"),
        ({}, {"gamma": 0.5, "scheme": "two-stage"}, "two-stage"),
        ({"state": ["level"], "group": ["kidney", "site"], "background": None}, {"gamma": 0.5}, "several"),
    ],
)
def test_what_the_model_does_not_suit_gets_the_gaussian_process(columns, settings, reason):
    choice = nq.choose_model(trial(trial_table(80), **columns), draws=16, **settings)
    assert isinstance(choice.model.approximator, GaussianProcess)
    assert reason in choice.reason
    assert np.isnan(choice.lead)


def test_settings_are_checked_first():
    with pytest.raises(ValueError, match="gamma"):
        nq.choose_model(trial(), gamma=2)
