"""What counts as independent, against the standard error of a mean of clustered rows."""

import numpy as np
import pytest

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

SUBJECTS, EPISODES, ROWS = 60, 4, 5


def clustered(people=SUBJECTS, **ids):
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(people, 1, 1)) + rng.normal(size=(people, EPISODES, ROWS))
    position, zeros = np.arange(rewards.size), np.zeros(rewards.size)
    return nq.Transitions.from_arrays(
        states=zeros,
        actions=zeros,
        rewards=rewards.ravel(),
        next_states=zeros,
        **{name: position // size for name, size in ids.items()},
    )


@pytest.mark.parametrize(
    ("perturbation", "ids", "rows_per_unit"),
    [
        ("row", {"episodes": ROWS}, 1),
        ("episode", {"episodes": ROWS}, ROWS),
        ("episode", {"episodes": ROWS, "subjects": ROWS * EPISODES}, ROWS * EPISODES),
    ],
)
def test_the_spread_is_the_standard_error_over_independent_units(perturbation, ids, rows_per_unit):
    data = clustered(**ids)
    model = nq.NFQI(HierarchicalLinear(), gamma=0, draws=1000, perturbation=perturbation).fit(data)
    means = data.rewards.reshape(-1, rows_per_unit).mean(1)
    assert model.posterior([0]).sd.item() == pytest.approx(means.std() / np.sqrt(len(means)), rel=0.08)


def test_too_few_subjects_fall_back_on_rows_and_say_so():
    data = clustered(3, episodes=ROWS * EPISODES)
    with pytest.warns(nq.FitWarning, match="too few episodes or subjects"):
        model = nq.NFQI(HierarchicalLinear(), gamma=0, draws=1000).fit(data)
    assert model.posterior([0]).sd.item() == pytest.approx(data.rewards.std() / np.sqrt(len(data)), rel=0.1)
