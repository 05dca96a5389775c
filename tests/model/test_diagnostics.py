import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import trial

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.model._diagnostics import return_range


def episodes(*rewards, ended=True):
    ids = np.repeat(np.arange(len(rewards)), [len(own) for own in rewards])
    zeros, ends = np.zeros(len(ids)), np.r_[np.diff(ids) > 0, True]
    return nq.Transitions.from_arrays(
        states=zeros,
        next_states=zeros,
        actions=zeros,
        rewards=np.concatenate(rewards),
        episodes=ids,
        terminals=ends & ended,
    )


@pytest.mark.parametrize(
    ("data", "gamma", "expected"),
    [
        (episodes([0], [1]), 0.9, (0, 1)),
        (episodes([0, 0, 0, 1], [0], [0, 0]), 0.9, (0, 1)),
        (episodes([0, 0, 0, 1], [-1], [0, 1]), 1, (-1, 1)),
        (episodes([0, 1], [1, 0]), 0.9, (0, 1.9)),
        (episodes([1, 1, 1, 1], [1], [1, 1]), 0.9, (1, 10)),
        (episodes([-1, -1, 5], [-1, 0]), 1, (-np.inf, 5)),
        (episodes([1, 2], [2, 1], ended=False), 0.5, (2, 4)),
    ],
    ids=["one decision", "survival", "win or lose", "two stages", "open-ended", "costs", "endless"],
)
def test_the_range_of_returns(data, gamma, expected):
    assert_allclose(return_range(data, gamma), expected)


def test_q_beyond_the_range_of_measured_rewards_warns():
    rng = np.random.default_rng(0)
    x, actions = rng.standard_t(3, size=500), rng.integers(2, size=500)
    data = nq.Transitions.from_arrays(
        states=x,
        next_states=x,
        actions=actions,
        rewards=np.tanh(9 * x + actions),
        terminals=np.ones(500, bool),
    )
    with pytest.warns(nq.FitWarning, match="allow only -1 to 1"):
        nq.NFQI(HierarchicalLinear(), gamma=0.9, draws=8).fit(data)


def test_the_summary_says_what_its_values_are_of():
    attrs = nq.NFQI(HierarchicalLinear(), gamma=0.5, draws=8).fit(trial()).summary(trial()).attrs
    assert attrs["value"].endswith("the optimal policy over an endless horizon, gamma 0.5")
