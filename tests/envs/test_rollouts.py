import gymnasium
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.envs import collect, score


def lake(copies=None, **options):
    options |= {"desc": ["SFG"], "is_slippery": False}
    return (
        gymnasium.make_vec("FrozenLake-v1", copies, **options)
        if copies
        else gymnasium.make("FrozenLake-v1", **options)
    )


@pytest.mark.parametrize("copies", [None, 4])
def test_a_policy_learned_from_the_log_walks_straight_to_the_goal(copies):
    envs = {"many": lake(copies), "few": lake(copies)}
    log = collect(envs, {"many": 30, "few": 9})
    assert log.groupby("group")["episode"].nunique().to_dict() == {"many": 30, "few": 9}
    assert_array_equal(log["terminal"], log["next_x0"] == 2)
    assert_array_equal(log["x0"][log["time"] > 0], log["next_x0"].shift()[log["time"] > 0])
    pd.testing.assert_frame_equal(log, collect(envs, {"many": 30, "few": 9}))
    roles = {name: name for name in ("episode", "time", "action", "reward", "group", "terminal")}
    data = nq.Transitions.from_frame(log, state="x0", next_state="next_x0", background="many", **roles)
    scores = score(envs, 3, nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(data), gamma=0.5)
    assert scores.to_dict("list") == {
        "group": ["many"] * 3 + ["few"] * 3,
        "steps": [2] * 6,
        "value": [0.5] * 6,
    }


def test_probabilities_are_followed_and_truncation_is_not_terminal():
    def policy(states, groups):
        assert set(groups) == {"a"}
        return np.tile([0.8, 0, 0, 0.2], (len(states), 1))

    log = collect({"a": lake(10)}, 20, policy, max_steps=50)
    assert (len(log), log["terminal"].any(), set(log["action"])) == (1000, False, {0, 3})
    assert np.mean(log["action"] == 3) == pytest.approx(0.2, abs=0.04)
    assert set(score({"a": lake()}, 2, policy)["steps"]) == {100}  # The environment's own limit.


@pytest.mark.parametrize("env", [gymnasium.make("Blackjack-v1"), gymnasium.make_vec("Blackjack-v1", 3)])
def test_composite_observations_are_flattened(env):
    assert (collect({0: env}, 5).filter(regex="^x").sum(axis=1) == 3).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({0: gymnasium.make("Pendulum-v1")}, 1), "must be Discrete"),
        (({0: lake()}, {1: 5}), "each of the groups"),
        (({0: lake()}, 0), "at least one episode"),
        (({0: lake()}, 1, lambda states, groups: np.ones((1, 4))), "add up to 1"),
        (({0: lake(), 1: gymnasium.make("CartPole-v1")}, 1), "same size"),
        (({0: lake(2, vector_kwargs={"autoreset_mode": "SameStep"})}, 1), "reset on the next step"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=message):
        collect(*arguments)
