"""Every source of rows takes every design, and gives the Q that a closed form has."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pyro.distributions import HalfNormal
from sklearn.linear_model import Ridge
from support import QUICK

import nested_q as nq
from nested_q._dynamics.table import Table
from nested_q.approximators import HierarchicalLinear

GAMMA, MEMORY, VISITS = 0.6, 0.5, 4
ROLES = {"episode": "id", "time": "t", "action": "a", "reward": "r", "state": "x"}
SOURCES = {
    "logged": {"approximator": HierarchicalLinear()},
    "logged and simulated": {"approximator": HierarchicalLinear(), "dynamics": HierarchicalLinear()},
    "simulated": {"approximator": nq.FactoredModel()},
}
each_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning", "ignore::nested_q.DataWarning")


def log(effects=1.0, n=800, gap=1):
    """x′ = x / 2 + effect · a + noise, and the reward is x. So a is worth d · effect / (1 − d / 2)."""
    rng = np.random.default_rng(0)
    x, visits = rng.normal(1, 1, n), []
    for visit in range(VISITS):
        a = rng.integers(2, size=n)
        visits.append(pd.DataFrame({"id": range(n), "t": gap * visit, "x": x, "a": a, "r": x}))
        x = MEMORY * x + effects * a + rng.normal(0, 0.5, n)
    return pd.concat(visits).sort_values(["id", "t"], ignore_index=True)


def worth(discount=GAMMA):
    return discount / (1 - discount * MEMORY)


def fitted(source, table, settings=(), **roles):
    data = nq.Transitions.from_frame(table, last_rows="truncated", **ROLES | roles)
    return nq.NFQI(**{"gamma": GAMMA, "draws": 16} | source | dict(settings)).fit(data)


def contrast(model, *group, **when):
    return np.diff(model.posterior([0.5, 1.5], *group, **when).mean).mean()


@each_source
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_stationary_log(source, device):
    assert contrast(fitted(source, log(), {"device": device})) == pytest.approx(worth(), rel=0.1)


@each_source
@pytest.mark.parametrize("share_stages", [False, True])
def test_stages(source, share_stages):
    model = fitted(source, log(), {"horizon": 3, "gamma": 1, "share_stages": share_stages})
    assert_allclose([contrast(model, stage=stage) for stage in (1, 2, 3)], [1.5, 1, 0], atol=0.15)


@each_source
def test_survey_weights(source):
    """The half in whom the action does nothing counts for a tenth."""
    table = log(np.arange(800) % 2).assign(w=lambda t: np.where(t.id % 2, 1.8, 0.2))
    assert contrast(fitted(source, table, weight={"survey": "w"})) == pytest.approx(0.9 * worth(), rel=0.12)


@each_source
def test_a_time_unit(source):
    assert contrast(fitted(source, log(gap=2), time_unit=1)) == pytest.approx(worth(GAMMA**2), rel=0.12)


@each_source
def test_several_group_columns(source):
    patients = np.arange(1200)
    table = log(1.0 + patients % 2 - 2 * (patients % 3 == 0), 1200)
    table = table.assign(renal=table.id % 2, site=np.where(table.id % 3, "north", "south"))
    model = fitted(source, table, group=["renal", "site"], background={"renal": 0, "site": "north"})
    found = [contrast(model, group) for group in ((0, "north"), (1, "north"), (0, "south"), (1, "south"))]
    assert_allclose(found, np.array([1, 2, -1, 0]) * worth(), atol=0.2)


@pytest.mark.parametrize("repeats", [False, True], ids=["simulated", "tabulated"])
def test_pessimism_settles_below_the_plain_value(repeats):
    table = log(n=150).round({"x": 0 if repeats else 9})
    plain, cautious = (fitted(SOURCES["simulated"], table, {"pessimism": one}) for one in (0, 2))
    assert isinstance(cautious.approximator_._q, Table) == repeats
    assert cautious.converged_
    assert (cautious.posterior([1.0]).mean < plain.posterior([1.0]).mean - 0.02).all()


REGRESSIONS = QUICK | {
    "formula": HierarchicalLinear(formula="x", by_action="1", priors={"noise": HalfNormal(1.0)}),
    "scikit-learn": Ridge(),
}


@pytest.mark.parametrize("regression", REGRESSIONS.values(), ids=REGRESSIONS)
def test_any_class_serves_in_the_model_of_a_step(regression, tmp_path):
    model = fitted({"approximator": nq.FactoredModel(regression)}, log(n=400))
    assert contrast(model) == pytest.approx(worth(), rel=0.25)
    if not isinstance(regression, Ridge):
        model.save(tmp_path / "model.nq")
        assert contrast(nq.load(tmp_path / "model.nq")) == pytest.approx(contrast(model))


def test_twelve_columns_that_move_apart_all_count():
    """An action lowers one pair of columns, and the reward is less the size of all."""
    rng, n = np.random.default_rng(0), 3000
    x, a = rng.normal(size=(n, 12)), rng.integers(6, size=n)
    following = 0.85 * x - np.eye(6)[a].repeat(2, 1) + rng.normal(0, 0.5, x.shape)
    data = nq.Transitions.from_arrays(
        states=x, next_states=following, actions=a, rewards=-abs(following).sum(1)
    )
    model = nq.NFQI(nq.FactoredModel(), gamma=0.5, draws=16).fit(data)
    assert model.predict(1.5 * np.eye(6).repeat(2, 1)).tolist() == list(range(6))


def test_earlier_steps_tell_what_the_last_action_does_to_a_final_outcome():
    """The outcome is the last level, with so much noise that its own 200 rows hardly show the effect."""
    rng, n, visits = np.random.default_rng(0), 200, []
    x, other = rng.normal(size=(2, n))
    for t in range(12):
        a = rng.integers(2, size=n)
        following = 0.8 * x + 0.5 * np.where(other > 0.3, a, -a) + rng.normal(0, 0.3, n)
        outcome = (t == 11) * (following + rng.normal(0, 1.5, n))
        visits.append(pd.DataFrame({"id": range(n), "t": t, "x": x, "z": other, "a": a, "r": outcome}))
        x, other = following, rng.normal(size=n)
    data = nq.Transitions.from_frame(pd.concat(visits), **ROLES | {"state": ["x", "z"]})
    model = nq.NFQI(nq.FactoredModel(), draws=16).fit(data)
    states = pd.DataFrame({"x": 0.0, "z": [-1.5, -0.5, 0.1, 0.5, 1.5]})
    for stage in (10, 12):
        assert model.predict(states, stage=stage).tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("unit", [1e-14, 1e9])
def test_the_unit_of_the_reward_changes_nothing(unit):
    table = log(n=100)
    plain, scaled = (fitted(SOURCES["simulated"], table.assign(r=table.r * one)) for one in (1, unit))
    assert contrast(scaled) / unit == pytest.approx(contrast(plain), rel=1e-3)
