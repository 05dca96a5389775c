"""Wrong propensities, lost rewards, lone episodes and frames of other libraries."""

import numpy as np
import ope_examples as ex
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from support import trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.ope import evaluate

LINEAR = {"approximator": HierarchicalLinear(), "draws": 8}
allow_poor_overlap = pytest.mark.filterwarnings("ignore::nested_q.OverlapWarning")


def evenly(n_actions):
    return lambda states, groups: np.full((len(states), n_actions), 1 / n_actions)


def decisions(intercepts, slopes, n=1500, seed=0):
    """One for each episode, by a multinomial logit. With its (row, action) probabilities."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    odds = np.exp(np.add(intercepts, np.outer(x, slopes)))
    chances = odds / odds.sum(1, keepdims=True)
    actions = (rng.random((n, 1)) > chances.cumsum(1)).sum(1)
    data = nq.Transitions.from_arrays(
        states=x, next_states=x, actions=actions, rewards=x * actions, terminals=np.ones(n, bool)
    )
    return data, chances


LOGITS = {
    "confounded": ([0, -0.8], [0, 1.2]),
    "balanced": ([0, 0], [0, 1]),
    "steep": ([0, 0], [0, 5]),
    "30 to 70": ([0, 0.85], [0, 0]),
    "rare": ([0, -3], [0, 0.5]),
    "three doses": ([0, 0, -1], [0, 1, 2]),
}


@allow_poor_overlap
@pytest.mark.parametrize("name", LOGITS)
def test_the_probability_of_one_action_is_told_from_that_of_the_logged_one(name):
    data, chances = decisions(*LOGITS[name])
    options = {"policy": evenly(chances.shape[1]), "estimators": "wis"}
    named = "probability of action {} in every row" if chances.shape[1] == 2 else r"P\(treated\)"
    for action in (0, 1):
        with pytest.raises(nq.DataError, match=named.format(action)):
            evaluate(data, behavior=chances[:, action], **options)
    with pytest.raises(nq.DataError, match="each column is that of its action"):
        evaluate(data, behavior=chances[:, ::-1], **options)


@allow_poor_overlap
@pytest.mark.parametrize("name", LOGITS)
@pytest.mark.parametrize("n", [40, 3000])
def test_true_propensities_are_accepted(name, n):
    data, chances = decisions(*LOGITS[name], n=n, seed=1)
    logged = chances[np.arange(n), data.actions].round(2).clip(0.01)
    for behavior, used in ((chances, chances[np.arange(n), data.actions]), (logged, logged)):
        found = evaluate(data, evenly(chances.shape[1]), behavior, estimators="wis")["value"].item()
        assert found == pytest.approx(np.average(data.rewards, weights=1 / used))


@pytest.mark.parametrize("name", ["confounded", "balanced", "30 to 70"])
def test_the_probability_of_treatment_is_refused_in_a_small_table(name):
    data, chances = decisions(*LOGITS[name], n=100)
    with pytest.raises(nq.DataError, match="probability of action 1 in every row"):
        nq.ope.assess(data, evenly(2), behavior=chances[:, 1])


def test_a_trials_propensities_are_accepted_where_weights_undo_one_arms_dropout():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(2000), "t": 0, "x": rng.normal(size=2000), "a": np.arange(2000) % 2})
    frame = frame.assign(r=frame["a"], w=1 + 1.5 * frame["a"])
    roles = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "r"}
    data = nq.Transitions.from_frame(
        frame[rng.random(2000) * frame["w"] < 1], weight={"censoring": "w"}, **roles
    )
    found = evaluate(data, evenly(2), np.full(len(data), 0.5), estimators="wis")
    assert found["value"].item() == pytest.approx(0.5, abs=0.03)
    with pytest.raises(nq.DataError, match="do not fit"):
        evaluate(data, evenly(2), np.full(len(data), 0.9), estimators="wis")


@pytest.mark.parametrize("has_next_state", [True, False])
def test_the_last_reward_of_a_truncated_episode_counts(has_next_state):
    """Every step pays 1, but the only step of half the episodes pays 5; the state cannot tell which."""
    rng, lengths = np.random.default_rng(0), np.tile([1, 2], 100)
    episodes = np.repeat(np.arange(200), lengths)
    is_cut, states = lengths[episodes] == 1, rng.normal(size=300)
    data = nq.Transitions.from_arrays(
        states=states,
        next_states=np.where(is_cut & (not has_next_state), np.nan, np.roll(states, -1)),
        actions=rng.integers(2, size=300),
        rewards=np.where(is_cut, 5.0, 1.0),
        episodes=episodes,
        last_rows="truncated",
    )
    options = {"gamma": 1, "extrapolate": True, "estimators": ["dr", "wdr"], **LINEAR}
    table = evaluate(data, evenly(2), evenly(2), **options)
    assert_allclose(table["value"], (5 + 1) / 2 + 1, atol=0.1)
    assert_allclose(table["difference"], 0, atol=0.1)


def test_a_model_that_knows_nothing_leaves_the_logged_rewards():
    log, episodes, _ = ex.weighted([((0, 1, 2), (1, 1)), ((1, 0), (0,))])
    assert_allclose(log.control(np.zeros(3), np.zeros(3)).residuals, episodes.rewards)


@allow_poor_overlap
@pytest.mark.parametrize(("lone", "behavior"), [("renal", None), ("typical", evenly(3))])
def test_a_group_of_one_episode_leaves_the_others_values_as_they_are(lone, behavior):
    frame = trial_table(40)
    others, one = frame[frame["kidney"] != lone], frame[frame["patient"] == "p" + "01"[lone == "typical"]]
    options = {"policy": evenly(3), "behavior": behavior, "horizon": 1, **LINEAR}
    with pytest.warns(nq.EvaluationWarning, match=f"Group '{lone}' has too few episodes"):
        table = evaluate(trial(pd.concat([others, one])), **options).set_index("group")
    expected = evaluate(trial(others, background=None), **options)
    assert_allclose(table.drop(lone)["value"], expected["value"], atol=1e-4)
    assert table.loc[lone, "value"].notna().sum() == (4 if behavior else 0)
    assert table.loc[lone, "lower"].isna().all()


def test_the_table_says_what_its_values_are_of():
    table = evaluate(ex.sample(200), evenly(2), ex.lookup(ex.BEHAVIOR), 0.8, 2, "wis")
    assert table.attrs["value"].endswith("evaluated policy over a horizon of 2 steps, gamma 0.8")


@allow_poor_overlap
@pytest.mark.parametrize("kind", [pl.DataFrame, pa.table], ids=["polars", "arrow"])
@pytest.mark.parametrize("labels", [(0, 1, 2), (0.0, 2.5, 10.0), ("a", "b", "c")], ids=str)
def test_frames_of_other_libraries_are_matched_by_name(kind, labels):
    made, chances = decisions(*LOGITS["three doses"], n=300)
    ids = np.random.default_rng(1).permutation(300)
    frame = {"id": ids, "t": 0 * ids, "x": made.states[:, 0], "a": np.take(labels, made.actions)}
    data = nq.Transitions.from_frame(
        kind(frame | {"r": made.rewards}), episode="id", time="t", state="x", action="a", reward="r"
    )

    def backwards(probabilities):
        return kind({str(labels[column]): probabilities[:, column] for column in (2, 0, 1)})

    def policy(states, groups):
        return backwards(np.tile([0.6, 0.3, 0.1], (len(states), 1)))

    logged = chances[np.arange(300), made.actions]
    terms = np.take([0.6, 0.3, 0.1], made.actions) / logged * made.rewards
    for part in (data, data.split(0.5)[1]):
        for behavior in (backwards(chances), kind({"p": logged}), kind({"p": logged})["p"]):
            found = evaluate(part, policy, behavior, estimators="is")["value"].item()
            assert found == pytest.approx(terms[part.positions].mean())
    with pytest.raises(nq.DataError, match="each of the 300 rows"):
        evaluate(data, policy, kind({"p": np.r_[logged, 0.5]})["p"], estimators="is")
