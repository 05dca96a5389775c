"""Last rows: which end their episodes, which are censored, and which are in doubt."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.envs import NestedDosing, collect

pytestmark = pytest.mark.filterwarnings("error::nested_q.DataWarning")
ROLES = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "r"}
EQUAL, UNEQUAL = np.full(300, 3), np.tile([1, 2, 3, 4, 4], 60)
INFERRED = "They count as terminal"


def visits(lengths, earlier, outcome, seed=0):
    """`earlier` and `outcome` give the rewards from a generator and the actions."""
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(len(lengths)), lengths)
    frame = pd.DataFrame({"id": ids, "x": rng.normal(size=len(ids)), "a": rng.integers(2, size=len(ids))})
    frame["t"] = frame.groupby("id").cumcount()
    frame["last"] = frame["t"] == lengths[ids] - 1
    return frame.assign(r=np.where(frame["last"], outcome(rng, frame["a"]), earlier(rng, frame["a"])))


def read(frame, **options):
    return nq.Transitions.from_frame(frame, **ROLES | options)


def zero(rng, a):
    return 0.0


def blank(rng, a):
    return np.nan


def score(rng, a):
    return rng.normal(-a, 1.0)


def death(rng, a):
    return -1.0 * (rng.random(len(a)) < 0.1 + 0.1 * a)


@pytest.mark.parametrize(
    ("lengths", "earlier", "outcome"),
    [
        (EQUAL, zero, score),
        (EQUAL, zero, death),
        (UNEQUAL, zero, score),
        (UNEQUAL, blank, score),
        (UNEQUAL, blank, death),
        (np.r_[4, EQUAL], zero, death),
        (EQUAL // 3, zero, death),
        (EQUAL[:3], zero, score),
    ],
)
def test_an_outcome_on_the_last_rows_ends_the_episodes(lengths, earlier, outcome):
    data = read(frame := visits(lengths, earlier, outcome))
    assert_array_equal(data.terminals, frame["last"])
    assert_array_equal(data.rewards, frame["r"].fillna(0))


@pytest.mark.parametrize(
    ("lengths", "earlier", "outcome"),
    [
        (EQUAL, lambda rng, a: -0.05 * a, death),
        (EQUAL, lambda rng, a: -5.0 * a, death),
        (EQUAL, lambda rng, a: rng.normal(size=len(a)), lambda rng, a: rng.normal(70, 10, len(a))),
        (UNEQUAL, lambda rng, a: -0.1 * rng.random(len(a)), score),
    ],
)
def test_an_outcome_among_step_costs_ends_them_with_a_notice(lengths, earlier, outcome):
    frame = visits(lengths, earlier, outcome)
    with pytest.warns(nq.DataWarning, match=INFERRED):
        assert_array_equal(read(frame).terminals, frame["last"])
    assert_array_equal(read(frame, last_rows="terminal").terminals, frame["last"])
    assert not read(frame, last_rows="truncated").terminals.any()


@pytest.mark.parametrize(("lengths", "survival"), [(UNEQUAL, 1), (EQUAL, 1), (EQUAL, 0), (EQUAL // 3, 0)])
def test_survivors_end_too_where_only_deaths_are_marked(lengths, survival):
    frame = visits(lengths, zero, lambda rng, a: death(rng, a) + survival)
    frame["died"] = frame["last"] & (frame["r"] < survival)
    with pytest.warns(nq.DataWarning, match=INFERRED):
        assert_array_equal(read(frame, terminal="died").terminals, frame["last"])


@pytest.mark.parametrize(("step", "outcome"), [(0, score), (0, lambda rng, a: 1.0), (2, score), (2, death)])
def test_dropouts_that_are_left_unmarked_stay_truncated(step, outcome):
    frame = visits(np.r_[[step + 1] * 30, EQUAL], zero, outcome)
    frame.loc[frame["id"] < 30, ["r", "last"]] = 0.0, False
    assert_array_equal(read(frame, terminal="last").terminals, frame["last"])


def test_the_effect_on_a_last_outcome_is_found_without_a_terminal_column():
    model = nq.NFQI(HierarchicalLinear(), gamma=1, draws=16).fit(read(visits(np.full(600, 1), zero, score)))
    assert model.posterior([0.0]).contrast(1, 0).mean == pytest.approx(-1, abs=0.25)


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (visits(UNEQUAL, zero, death), "may have ended, or been censored"),
        (visits(np.r_[EQUAL // 3, 2, 2], score, score), "302 of 304 rows are the last"),
    ],
)
def test_ends_that_may_be_censoring_are_refused(frame, cause):
    with pytest.raises(nq.DataError, match=f"{cause}.*last_rows="):
        read(frame)
    assert_array_equal(read(frame, last_rows="terminal").terminals, frame["last"])


def test_a_flag_that_is_blank_for_survivors_does_not_make_them_dropouts():
    with pytest.raises(nq.DataError, match=r"'r', row 0.*missing"):
        read(visits(EQUAL, blank, death).replace({"r": {0: np.nan}}))


def test_an_outcome_copied_to_every_visit_is_refused():
    frame = visits(UNEQUAL, zero, death)
    frame["r"] = frame.groupby("id")["r"].transform("last")
    with pytest.raises(nq.DataError, match="never changes within an episode"):
        read(frame, terminal="last")
    assert_array_equal(read(frame, terminal="last", real="r").rewards, frame["r"])


@pytest.mark.parametrize("lengths", [EQUAL, UNEQUAL, EQUAL - 1])
@pytest.mark.parametrize("reward", [score, death, lambda rng, a: rng.lognormal(0, 2.5, len(a))])
def test_a_log_that_is_cut_off_stays_truncated(lengths, reward):
    for seed in range(5):
        assert not read(visits(lengths, reward, reward, seed)).terminals.any()


def test_rewards_that_drift_are_no_outcome():
    frame = visits(EQUAL + 2, score, score)
    assert not read(frame.assign(r=frame["r"] + 8 * frame["t"])).terminals.any()
    log = collect({"typical": NestedDosing(0)}, 150, max_steps=4)
    assert not read(
        log, episode="episode", time="time", state="x0", action="action", reward="reward"
    ).terminals.any()


@pytest.mark.parametrize("terminal", [None, "last"])
@pytest.mark.parametrize("earlier", [zero, blank])
def test_blank_outcomes_are_censored_even_where_every_last_row_is_marked(terminal, earlier):
    frame = visits(UNEQUAL, earlier, score)
    is_lost = frame["last"] & ((frame["t"] < 3) | (frame["id"] == 3))
    with pytest.warns(nq.DataWarning, match="last row of 181 truncated"):
        data = read(frame.assign(r=frame["r"].mask(is_lost)), terminal=terminal)
    assert_array_equal(data.index, frame.index[~is_lost])
    assert_array_equal(data.terminals, frame["last"][~is_lost])
    assert data.usable.all()


def test_a_blank_where_others_end_early_with_an_outcome_is_refused():
    frame = visits(UNEQUAL, zero, score)
    frame.loc[2, "r"] = np.nan
    with pytest.raises(nq.DataError, match=r"'r', row 2.*If the patient dropped out"):
        read(frame, terminal="last")


def smart(n=3000):
    """The first treatment gains 0.3. Responders end early, and the treated drop out more, at either stage."""
    rng = np.random.default_rng(0)
    wide = pd.DataFrame({"x": rng.normal(size=n), "a1": rng.integers(2, size=n), "y1": rng.normal(1, 0.3, n)})
    wide["a2"] = np.where(rng.random(n) < 0.3, np.nan, rng.integers(2, size=n))
    wide["y"] = 2 + 0.3 * wide["a1"] + rng.normal(0, 0.3, n)
    for lost in (["a2", "y"], ["y"]):
        wide.loc[rng.random(n) < 0.05 + 0.25 * wide["a1"], lost] = np.nan
    return wide


@pytest.mark.parametrize("reward", ["y", ["y1", "y"]])
def test_blanks_after_dropout_do_not_count_as_zero(reward):
    with pytest.warns(nq.DataWarning, match="count as dropouts"):
        long = nq.wide_to_long(smart(), action=["a1", "a2"], reward=reward)
    roles = {name: name for name in ("episode", "action", "reward", "terminal")}
    with pytest.warns(nq.DataWarning, match="count as dropouts"):
        data = nq.Transitions.from_frame(long, time="stage", state="x", lags={"action": 1}, **roles)
    model = nq.NFQI(HierarchicalLinear(), gamma=1, horizon=2, draws=16).fit(data)
    assert model.posterior({"x": [0]}, stage=1).contrast(1, 0).mean == pytest.approx(0.3, abs=0.08)


def test_a_code_is_refused_before_a_sum_hides_it():
    with pytest.raises(nq.DataError, match="'y' holds -999"):
        nq.wide_to_long(smart().fillna({"y": -999}), action=["a1", "a2"], reward=["y1", "y"])
