import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.transitions._leakage import leak

ROLES = {"episode": "id", "time": "t", "action": "a", "reward": "r", "terminal": "end"}


def table(n=600, actions=2, steps=1, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.normal(size=n) for name in ("x", "y", "r")})
    frame["id"], frame["t"] = np.divmod(np.arange(n), steps)
    return frame.assign(a=rng.integers(actions, size=n), u=rng.random(n), end=frame["t"] == steps - 1)


def transitions(frame, **options):
    state = [name for name in ("x", "y", "dose", "before") if name in frame]
    return nq.Transitions.from_frame(frame, state=state, **ROLES | options)


def found(frame, **options):
    data = transitions(frame, **options)
    return leak(data, lambda rows: np.ones((len(rows), len(data.action_labels))))


LEAKS = {
    "a dose or none": table().eval("dose = a * (200 + 600 * u)"),
    "a small table": table(70).eval("dose = a * (200 + 600 * u)"),
    "long episodes": table(steps=20).eval("dose = a * (200 + 600 * u)"),
    "bins of the dose": table(actions=5).eval("dose = a + u"),
    "only none stands out": table(actions=3).eval("dose = (a > 0) * (1 + u)"),
    "one of two drugs": table(actions=25).eval("dose = a // 5 + u"),
    "a name": table(actions=4).assign(dose=lambda f: np.array(list("cadb"))[f["a"]]),
    "a few wrong records": table(3000).eval("dose = (a == 1) != (u < 0.005)"),
    "a rare treatment": table(5000).eval("a = 1 * (u < 0.02)").eval("dose = 50 * a"),
    "a change of dose": table(actions=3).eval("before = 100 * u").eval("dose = before + 5 * (a - 1)"),
}


@pytest.mark.parametrize("name", LEAKS)
def test_the_column_that_gives_the_action_away_is_named(name):
    assert "'dose'" in found(LEAKS[name])
    assert "'x'" not in found(LEAKS[name])


def test_a_leak_in_one_group_is_found():
    frame = table(2000).eval("small = id < 150").eval("dose = u + a * small")
    assert "in group True" in found(frame, group="small", background=False)


@pytest.mark.parametrize("n", [60, 300, 5000])
@pytest.mark.parametrize("seed", range(5))
def test_doses_that_strongly_follow_the_state_are_no_leak(n, seed):
    frame = table(n, seed=seed)
    assert not found(frame.assign(a=frame["u"] < 1 / (1 + np.exp(-6 * frame["x"]))))
    assert not found(frame.assign(a=np.digitize(frame["x"] + 0.25 * frame["r"], [-1, -0.3, 0.3, 1])))
    assert not found(frame.assign(a=(frame["x"] > 0) != (frame["u"] < 0.05)))


def test_a_treatment_that_is_seldom_changed_is_no_leak():
    frame = table(6000, steps=30)
    frame["dose"] = (frame["id"] + (frame["u"] < 0.01).groupby(frame["id"]).cumsum()) % 2
    frame["a"] = frame.groupby("id")["dose"].shift(-1).fillna(frame["dose"])
    assert not found(frame)


def test_fit_and_evaluate_warn_unless_they_keep_to_the_cut():
    data = transitions(LEAKS["a dose or none"].eval("dose = 1.0 * a"))
    model = nq.NFQI(HierarchicalLinear(), draws=8)
    with pytest.warns(nq.FitWarning, match="gives the action away: in 100% of rows, 'dose' tells"):
        model.fit(data)
    model.set_params(forbid=[(1, ("dose", "<", 0.5)), (0, ("dose", ">", 0.5))]).fit(data)
    options = {"behavior": np.ones(len(data)), "estimators": "wis"}
    with pytest.warns(nq.EvaluationWarning) as caught:
        nq.ope.evaluate(data, lambda s, g: np.tile([0.0, 1.0], (len(s), 1)), **options)
    assert "gives the action away" in str(caught[0].message)
    nq.ope.evaluate(data, lambda s, g: np.c_[1 - s[:, 2], s[:, 2]], np.ones(len(data)), estimators="wis")
