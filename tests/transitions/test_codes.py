"""Codes for missing values, honest long tails, and the limit on the state's width."""

import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

pytestmark = pytest.mark.filterwarnings("error::nested_q.DataWarning")
ROLES = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "r"}
N = 400
COLUMNS = {
    "lab": lambda rng: rng.normal(4, 0.5, N).round(1),
    "age": lambda rng: rng.integers(18, 70, N),
    "1 to 5": lambda rng: rng.integers(1, 6, N),
    "1 to 7": lambda rng: rng.integers(1, 8, N),
    "1 to 10": lambda rng: rng.integers(1, 11, N),
    "flag": lambda rng: rng.integers(2, size=N),
    "lognormal": lambda rng: rng.lognormal(1, 2, N).round(2),
    "cost": lambda rng: rng.lognormal(8, 2.5, N).round(),
    "Pareto": lambda rng: rng.pareto(1, N),
    "count": lambda rng: rng.negative_binomial(0.3, 0.3, N),
    "days": lambda rng: rng.lognormal(1, 1.2, N).round(),
    "dose": lambda rng: rng.lognormal(3, 1.5, N).round() * (rng.random(N) < 0.05),
    "narrow dose": lambda rng: rng.normal(100, 1, N) * (rng.random(N) < 0.5),
    "tripling dose": lambda rng: rng.choice([0, 1, 3, 9], N),
    "saturation": lambda rng: rng.choice([94, 95, 96, 99], N),
    "change": lambda rng: rng.standard_t(3, N).round(),
}


def table(**columns):
    return pd.DataFrame({"id": range(N), "t": 0, "x": 0.0, "a": np.arange(N) % 2, "r": 0.0} | columns)


def read(frame, **options):
    return nq.Transitions.from_frame(frame, **ROLES | options)


@pytest.mark.parametrize("role", ["x", "r"])
@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("lab", [999999]),
        ("lab", [-2147483648, -999, 998, 999]),
        ("lab", [np.float32(999.9)]),
        ("lab", [-999] * 300),
        ("age", [-9] * 3),
        ("1 to 10", [99]),
        ("1 to 10", [77, 88, 99]),
        ("1 to 5", [9]),
        ("1 to 5", [8, 9] * 10),
        ("1 to 7", [9] * 20),
        ("flag", [9] * 20),
        ("lognormal", [999999]),
        ("cost", [-999] * 2),
        ("cost", [9999] * 10),
    ],
)
def test_a_code_is_refused_until_it_is_declared_missing_or_real(kind, codes, role):
    values = np.r_[codes, COLUMNS[kind](np.random.default_rng(0))[len(codes) :]]
    frame, shown = table(**{role: values}), ", ".join(f"{code:.10g}"[:11] for code in np.unique(codes))
    shown = shown.replace("999.9000244", "999.9")
    with pytest.raises(nq.DataError, match=rf"'{role}' holds .* row 0.*missing={{'{role}': \[{shown}\]}}"):
        read(frame)
    data = read(frame, real=role)
    assert (data.rewards if role == "r" else data.states[:, 0]).tolist() == values.tolist()


@pytest.mark.parametrize(("kind", "value"), [("lab", 45), ("lab", 4321.5), ("age", [-1] * 5)])
def test_a_states_slipped_decimal_point_or_negative_age_is_refused(kind, value):
    values = np.r_[value, COLUMNS[kind](np.random.default_rng(0))][:N]
    with pytest.raises(nq.DataError, match=f"'x' holds {values[0]:g} in row 0"):
        read(table(x=values))
    assert read(table(r=values)).rewards[0] == values[0]


def test_an_unknown_dose_is_no_action():
    frame = table(a=np.tile([0, 10, 20, 999], N // 4))
    with pytest.raises(nq.DataError, match="'a' holds 999 in row 3"):
        read(frame)
    assert read(frame, real="a").action_labels == (0, 10, 20, 999)


@pytest.mark.parametrize("kind", COLUMNS)
def test_honest_columns_are_accepted(kind):
    columns = {f"x{seed}": COLUMNS[kind](np.random.default_rng(seed)) for seed in range(1000, 1020)}
    assert read(table(r=-columns["x1000"], **columns), state=list(columns)).states.shape == (N, 20)


@pytest.mark.parametrize("bonus", [10, 100, 1000])
def test_a_terminal_bonus_less_the_steps_cost_is_accepted(bonus):
    rows = np.arange(N)
    rewards = -1 - rows % 3 + bonus * (rows % 8 == 7)
    data = read(table(id=rows // 4, t=rows % 4, r=rewards), last_rows="terminal")
    assert data.rewards.max() == bonus - 1


@pytest.mark.parametrize("terminal", [None, "done"])
def test_decisions_whose_outcome_is_declared_missing_are_left_out(terminal):
    rng, frame = np.random.default_rng(0), table(done=True)
    is_refused = rng.random(N) < 0.02 + 0.25 * frame["a"]
    frame = frame.assign(x=rng.normal(size=N), r=np.where(is_refused, 9, rng.integers(2, 6, N) - frame["a"]))
    with pytest.warns(nq.DataWarning, match=f"last row of {is_refused.sum()} truncated"):
        data = read(frame, terminal=terminal, missing={"r": 9})
    model = nq.NFQI(HierarchicalLinear(), draws=16).fit(data)
    assert model.posterior([0.0]).contrast(1, 0).mean == pytest.approx(-1, abs=0.25)


def test_too_wide_a_state_is_refused():
    wide = np.zeros((2, 2001))
    with pytest.raises(nq.DataError, match="2,001 columns; the limit is 2,000"):
        nq.Transitions.from_arrays(states=wide, next_states=wide, actions=[0, 1], rewards=[0, 1])
    with pytest.raises(nq.DataError, match="2,001 columns; the limit"):
        read(table(), state=range(2001))
    names = list("uvwxyz")
    with pytest.raises(nq.DataError, match=r"2,400 columns with .* Merge categories of 'u'"):
        read(table(**dict.fromkeys(names, range(N))), state=names, categorical=names)
