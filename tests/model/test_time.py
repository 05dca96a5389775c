"""The visit as an input, and the default discount."""

import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.approximators import GaussianProcess, HierarchicalLinear, RandomForest
from nested_q.envs import NestedDosing, NestedWard, collect, score
from nested_q.transitions._discount import default_gamma
from nested_q.transitions._time_effects import examined

ROLES = {"episode": "id", "time": "t", "action": "a", "reward": "r"}


def trial(visits=4, n=200, longer=0, seed=0):
    """Treatment costs 1 now and pays 2 at the next visit, so it is best at every visit but the last."""
    rng, x, rows = np.random.default_rng(seed), np.zeros(n), []
    lengths = visits + (np.arange(n) < longer)
    for t in range(lengths.max()):
        a, x = rng.integers(2, size=n), x + 0.3 * rng.normal(size=n)
        columns = {"id": range(n), "t": t, "x": x, "a": a, "r": 2 * x - a + 0.5 * rng.normal(size=n)}
        rows.append(pd.DataFrame(columns | {"done": t == lengths - 1})[t < lengths])
        x = 1.0 * a
    return pd.concat(rows, ignore_index=True)


def read(table, state="x"):
    return nq.Transitions.from_frame(
        table, state=state, terminal="done" if "done" in table else None, **ROLES
    )


def findings(data):
    return examined(data).schema.protocol.time_predicts


def test_each_effect_of_time_is_found_alone():
    rng = np.random.default_rng(0)
    table = trial(6).assign(x=rng.normal(size=1200), r=rng.normal(size=1200))
    endless, is_first = table.drop(columns="done"), table.t == 0
    assert findings(read(endless)) == ()
    assert findings(read(table)) == ("the ending",)
    assert findings(read(endless.assign(r=table.r + is_first))) == ("the reward",)
    assert findings(read(endless.assign(a=table.a | is_first))) == ("the action",)
    # No visit's mean reward differs here: only the action's effect does.
    turning = table.r + (2 * table.a - 1) * np.where(table.t < 3, 0.5, -0.5)
    assert findings(read(endless.assign(r=turning))) == ("the reward",)


@pytest.mark.parametrize("seed", range(3))
def test_a_state_that_drifts_and_acts_through_curves_is_no_effect_of_time(seed):
    dosing = NestedDosing().log(300, seed=seed)
    ward = collect({"all": NestedWard()}, 150, NestedWard().habit("mostly right"), max_steps=20, seed=seed)
    roles = {role: role for role in ("episode", "time", "action", "reward")}
    assert findings(nq.Transitions.from_frame(dosing, state="k", **roles)) == ()
    state = [f"x{column}" for column in range(7)]
    assert findings(nq.Transitions.from_frame(ward, state=state, terminal="terminal", **roles)) == ()


@pytest.mark.parametrize("longer", [0, 1, 20])
@pytest.mark.parametrize("kind", [nq.FactoredModel, HierarchicalLinear, RandomForest, GaussianProcess])
def test_a_constant_added_to_the_rewards_changes_no_policy(kind, longer):
    table = trial(3, 150, longer)
    plain, shifted = (
        nq.NFQI(kind(), draws=8).fit(read(table.assign(r=table.r + shift))) for shift in (0, 100)
    )
    assert np.mean(plain.predict(table) == shifted.predict(table)) > (0.97 if longer else 0.995)
    assert shifted.predict(table[table.t == 0]).mean() > 0.95
    assert shifted.predict(table[table.t == 2]).mean() < 0.05


def test_q_holds_the_level_of_each_visit_and_survives_saving(tmp_path):
    table = trial(n=400)
    model = nq.NFQI(nq.FactoredModel(), draws=8).fit(read(table.assign(r=table.r + 10)))
    model.save(tmp_path / "model.nq")
    states = pd.DataFrame({"x": 0.0, "t": range(4)})
    exact = [[42, 43], [31, 32], [20, 21], [10, 9]]
    for one in (model, nq.load(tmp_path / "model.nq")):
        assert (one.gamma_, one.uses_time_) == (1, True)
        np.testing.assert_allclose(one.posterior(states).mean, exact, atol=0.35)
        np.testing.assert_array_equal(one.posterior([0.0], stage=2).draws, one.posterior(states[1:2]).draws)
    with pytest.raises(nq.DataError, match="stage="):
        model.predict([0.0])


def test_states_with_no_time_get_the_middle_visit_if_the_best_action_is_the_same_at_all():
    table = trial(3).assign(r=lambda rows: rows.r + 3 * rows.a)
    model = nq.NFQI(HierarchicalLinear(), draws=16).fit(read(table))
    with pytest.warns(nq.DataWarning, match="taken to be at visit 2"):
        np.testing.assert_array_equal(model.posterior([0.0]).draws, model.posterior([0.0], stage=2).draws)


def test_a_stationary_model_needs_no_time_and_a_time_in_the_state_is_not_added_again():
    table = trial()
    model = nq.NFQI(HierarchicalLinear(), draws=8).fit(read(table.drop(columns="done")))
    assert (model.gamma_, model.uses_time_) == (0.9, False)
    assert model.predict([0.0]) == model.predict([0.0], stage=4) == 1
    own = nq.NFQI(nq.FactoredModel(), draws=8).fit(read(table.assign(r=table.r + 100), ["t", "x"]))
    assert own.predict([[0, 0.0], [2, 0.0], [3, 0.0]]).tolist() == [1, 1, 0]


def test_a_simulator_tells_the_visit_to_a_model_that_uses_it():
    log = collect({"all": NestedDosing()}, 60, max_steps=3).assign(terminal=lambda log: log.time == 2)
    roles = {role: role for role in ("episode", "time", "action", "reward", "terminal", "group")}
    model = nq.NFQI(HierarchicalLinear(), draws=8).fit(nq.Transitions.from_frame(log, state="x0", **roles))
    followed = collect({"all": NestedDosing()}, 5, nq.ope.Policy(model), max_steps=3)
    assert model.uses_time_
    assert (followed.action == model.predict(followed)).all()
    assert len(score({"all": NestedDosing()}, 5, model, max_steps=3)) == 5


@pytest.mark.parametrize("visits", [4, 8])
def test_one_more_row_changes_no_verdict(visits):
    table = trial(visits, longer=1).assign(r=lambda table: table.r + 100)
    even = table[table.t < visits].assign(done=lambda table: table.t == visits - 1)
    with_row, without = (
        nq.ope.assess(read(one), lambda states, _: np.tile([0.0, 1.0], (len(states), 1))).verdict.iloc[0]
        for one in (table, even)
    )
    width = without.upper - without.lower
    assert without.gain == pytest.approx(visits / 2 - 1, abs=width)
    assert with_row.gain == pytest.approx(without.gain, abs=width / 4)
    assert with_row.upper - with_row.lower == pytest.approx(width, rel=0.25)


def test_a_first_visit_that_differs_confounds_no_verdict():
    rng = np.random.default_rng(0)
    table = trial(6, 300).drop(columns="done").assign(x=rng.normal(size=1800))
    table["a"] = 1 * (rng.random(1800) < np.where(table.t == 0, 0.9, 0.2))
    table["r"] = rng.normal(size=1800) - 2 * (table.t == 0)
    line = nq.ope.assess(read(table), lambda states, _: np.tile([1.0, 0], (len(states), 1))).verdict.iloc[0]
    assert abs(line.gain) < 0.5  # Without the visit it is 1.5.
    assert line.lower < 0 < line.upper


def stays(reward, hazard=0.2, most=60):
    """Episodes that end by chance, or are cut off."""
    rng = np.random.default_rng(0)
    lengths = rng.geometric(hazard, 300)
    table = pd.DataFrame({"id": np.arange(300).repeat(lengths)})
    table = table.assign(t=table.groupby("id").cumcount(), done=table.id != table.id.shift(-1))
    table = table.assign(x=rng.normal(size=len(table)), a=rng.integers(2, size=len(table)))
    return table.assign(r=reward(table, rng))[table.t < most]


@pytest.mark.parametrize(
    ("table", "gamma"),
    [
        (trial(), 1),
        (trial(longer=1), 1),
        (trial(longer=40), 1),
        (trial().drop(columns="done"), 0.9),
        (stays(lambda table, rng: table.done * (rng.random(len(table)) < 0.8)), 1),
        (stays(lambda table, rng: table.x + table.done * rng.choice([-15, 15], len(table))), 1),
        (stays(lambda table, rng: table.x), 0.9),
        # Undiscounted, every policy would end in death.
        (stays(lambda table, rng: -1.0 * table.done, 0.02, 12), 0.9),
    ],
)
def test_only_a_study_with_an_end_is_undiscounted(table, gamma):
    assert default_gamma(read(table)) == gamma
    assert default_gamma(read(table), horizon=2) == 1


def test_every_function_takes_the_same_discount_and_prefers_survival():
    rng, rows = np.random.default_rng(0), []
    for patient in range(300):
        for t in range(200):
            early = int(rng.random() < 0.3)
            ends = rng.random() < (0.3 if early else 0.03)
            alive = ends and rng.random() < (0.6 if early else 0.95)
            rows.append((patient, t, rng.normal(), early, float(alive), ends))
            if ends:
                break
    table = pd.DataFrame(rows, columns=["id", "t", "x", "a", "r", "done"])
    data, linear = read(table), nq.NFQI(HierarchicalLinear(), draws=8)
    choice = nq.choose_model(data, support=False, draws=8)
    assert "The discount is 1" in str(choice)
    assert choice.model.predict(table).mean() < 0.05
    assert nq.compare({"linear": linear}, read(trial()), folds=2).values.attrs["gamma"] == 1
    assert nq.ope.assess(read(trial()), linear).models[0].gamma_ == 1
    even = lambda states, _: np.full((len(states), 2), 0.5)  # noqa: E731
    assert nq.ope.evaluate(read(trial()), even, estimators="is").attrs["gamma"] == 1
