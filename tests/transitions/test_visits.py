"""Each row's visit, in logs whose true visits are known, and in new rows."""

import warnings
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.transitions._stages import at_stages, staged, with_stages

pytestmark = pytest.mark.filterwarnings("ignore:.*(skips ahead|is uneven)")

UNEVEN, MONTHLY = [0, 28, 84, 168], [0, 28, 56, 84]
ROLES = {"episode": "id", "time": "t", "state": "x", "action": "a", "reward": "y", "terminal": "done"}


def study(plan=MONTHLY, missed=0, missed_first=0, window=0, drift=0, entry=1, gaps=None, form=None, n=200):
    """Treating pays at even visits, and costs at odd ones."""
    rng, shape = np.random.default_rng(0), (n, len(plan))
    times = plan + rng.integers(-window, window + 1, shape) + rng.integers(-drift, drift + 1, shape).cumsum(1)
    if gaps:
        times = np.c_[np.zeros(n), gaps(rng, (n, len(plan) - 1)).cumsum(1)]
    times = times + rng.integers(entry, size=(n, 1))
    patient, visit = np.nonzero(rng.random(shape) >= np.r_[missed_first, [missed] * (len(plan) - 2), 0])
    table = pd.DataFrame({"id": patient, "visit": visit, "t": times[patient, visit]})
    table = table.assign(x=rng.normal(size=len(table)), a=rng.integers(2, size=len(table)))
    table = table.assign(y=table["a"] * (-1) ** visit + rng.normal(0, 0.3, len(table)))
    return table.assign(done=visit == len(plan) - 1, t=form(table) if form else table["t"])


def dates(table):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(table["t"], "D")


def categories(table):
    return pd.Categorical.from_codes(table["visit"], ["start", "early", "mid", "end"], ordered=True)


def read(table, **changes):
    return nq.Transitions.from_frame(table, **(ROLES | changes))


def placed(data, rows):
    return (at_stages(rows, with_stages(data).schema, None, None)["(stage)"] - 1).tolist()


BY_TIME_ALONE = {
    "even": {"missed": 0.4},
    "mostly missed": {"plan": [0, 4, 8], "missed": 0.7},
    "uneven": {"plan": UNEVEN, "missed": 0.3},
    "first missed": {"missed": 0.2, "missed_first": 0.3},
    "first missed by half": {"plan": UNEVEN, "missed_first": 0.5},
    "long": {"plan": range(120), "missed": 0.1},
    "categories": {"missed": 0.3, "missed_first": 0.2, "form": categories},
    "shared dates": {"missed": 0.3, "missed_first": 0.2, "form": dates},
    "windows": {"missed": 0.3, "missed_first": 0.2, "window": 3},
    "uneven windows": {"plan": UNEVEN, "missed": 0.3, "window": 5},
    "narrow weeks": {"plan": range(0, 56, 7), "missed": 0.2, "window": 2},
}
BY_EARLIER_ROWS = {
    "staggered dates": {"missed": 0.4, "entry": 365, "form": dates},
    "staggered text": {"plan": UNEVEN, "missed": 0.3, "entry": 365, "form": lambda t: dates(t).astype(str)},
    "staggered windows": {"missed": 0.3, "entry": 365, "window": 3, "form": dates},
    "staggered, first missed": {"plan": UNEVEN, "missed_first": 0.2, "entry": 365, "form": dates},
    "drifting": {"plan": range(0, 560, 28), "missed": 0.1, "drift": 4},
    "two cohorts": {"plan": range(4), "entry": 2},
    "running clock": {"plan": range(4), "entry": 50},
    "hours": {"plan": range(8), "gaps": lambda rng, shape: rng.exponential(3, shape)},
    "whole hours": {"plan": range(8), "gaps": lambda rng, shape: rng.integers(1, 4, shape)},
    "early or late": {"plan": range(2), "gaps": lambda rng, shape: rng.choice([4, 8], shape)},
}


@pytest.mark.parametrize("name", BY_TIME_ALONE | BY_EARLIER_ROWS)
def test_each_row_has_its_true_visit_and_alone_gets_that_or_is_refused(name):
    table = study(**(BY_TIME_ALONE | BY_EARLIER_ROWS)[name]).sample(frac=1, random_state=0)
    data, latest = read(table), table[table["done"]]
    assert data.visits.tolist() == table["visit"][data.index].tolist()
    assert placed(data, table) == table["visit"].tolist()
    assert not data.schema.protocol.doubt
    if name in BY_TIME_ALONE:
        assert placed(data, table[["t"]]) == table["visit"].tolist()
    elif name == "early or late":
        with pytest.raises(nq.DataError, match="uses the visit"):
            placed(data, latest[latest["t"] == 8])
    else:
        with pytest.raises(nq.DataError, match=r"does not say which visit.*uses the visit"):
            placed(data, latest)


@pytest.mark.parametrize("unit", [28, "step"])
def test_a_time_unit_moves_no_visit(unit):
    table = study(missed=0.4)
    assert read(table, time_unit=unit).visits.tolist() == table["visit"].tolist()


def test_rows_from_arrays_keep_their_place_however_episodes_interleave():
    table = study(missed=0.4).sort_values("visit", kind="stable")
    x = table["x"].to_numpy()
    data = nq.Transitions.from_arrays(
        states=x, actions=table["a"].to_numpy(), rewards=x, next_states=x, episodes=table["id"].to_numpy()
    )
    assert data.visits.tolist() == table.sort_index().groupby("id").cumcount().tolist()


def test_a_very_late_visit_keeps_its_place_between_its_neighbours():
    table = study(window=2)
    table.loc[[1, 7], "t"] += 17
    data = read(table)
    assert data.visits.tolist() == placed(data, table) == table["visit"].tolist()


def with_extra_row(table, time):
    done = table["done"] & ((table["id"] > 0) | (time < table["t"].max()))
    extra = table[:1].assign(t=time, done=time > table["t"].max())
    return pd.concat([table.assign(done=done), extra], ignore_index=True)


def test_one_patients_further_visit_is_placed_and_its_time_is_not_kept():
    even = read(with_extra_row(study(), 112))
    assert placed(even, pd.DataFrame({"t": [112, 280]})) == [4, 10]
    uneven = read(table := with_extra_row(study(UNEVEN), 211))
    assert placed(uneven, table)[-1] == 4
    assert "211" not in str(asdict(uneven.schema.protocol))
    for time in (211, 50):
        with pytest.raises(nq.DataError, match=f"{time} is the time of no stage"):
            placed(uneven, pd.DataFrame({"t": [time]}))


def test_the_dates_of_four_patients_are_not_kept():
    protocol = read(study(form=dates).query("id < 4")).schema.protocol
    assert (protocol.visit_times, protocol.spacing, protocol.first_time) == ((0,), 28 * 86400, None)


def test_a_later_cohort_on_a_shared_calendar_starts_at_its_own_first_visit():
    table = study(missed=0.3, form=dates)
    later = table.assign(t=table["t"] + pd.Timedelta(days=364))
    assert placed(read(table), later) == table["visit"].tolist()
    with pytest.raises(nq.DataError, match="holds numbers, but held dates"):
        placed(read(table), study())


def test_doubt_refuses_stages_and_each_remedy_ends_it():
    model = nq.NFQI(HierarchicalLinear(), horizon=4, draws=8)
    extra, sparse = with_extra_row(study(), 35), study(range(0, 80, 4), missed=0.5)
    with pytest.raises(nq.DataError, match=r"no room for 1 of the rows \(row 800\)"):
        model.fit(read(extra))
    assert placed(read(extra), extra)[:4] == [0, 1, 2, 3]
    assert read(extra, time_unit="step").visits[:5].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(nq.DataError, match="half of the gaps are long"):
        model.fit(read(sparse))
    numbered = staged(read(sparse.assign(t=sparse["visit"] + 1)), 20)
    assert numbered.visits.tolist() == sparse["visit"].tolist()


def test_a_next_state_is_at_the_next_rows_stage_and_a_horizon_ends_what_leaps_over_it():
    table = study(missed=0.4)
    following = table.groupby("id")["visit"].shift(-1) + 1
    assert with_stages(read(table)).next_states[:, -1] == pytest.approx(following, nan_ok=True)
    assert staged(read(table), 2).terminals.tolist() == (following > 2)[table["visit"] < 2].tolist()
    # These next states are those of the visits without a row.
    own = with_stages(read(table.assign(later=table["x"] + 1), next_state="later"))
    assert (own.next_states[:, -1] == table["visit"] + 2)[~table["done"]].all()


@pytest.mark.parametrize("design", ["first missed", "staggered windows"])
def test_each_stage_learns_its_own_effect_despite_missed_visits(design, tmp_path):
    table = study(**(BY_TIME_ALONE | BY_EARLIER_ROWS)[design], n=2000)
    nq.NFQI(HierarchicalLinear(), gamma=1, horizon=4, draws=16).fit(read(table)).save(tmp_path / "model.nq")
    model = nq.load(tmp_path / "model.nq")
    assert model.predict(table).tolist() == (1 - table["visit"] % 2).tolist()
    # Only the third visit pays later on, for those who keep it.
    first = table[table["visit"] == 0]
    kept = first["id"].isin(table["id"][table["visit"] == 2]).groupby(first["a"]).mean().to_numpy()
    assert model.posterior({"x": [0]}, stage=1).mean[0] == pytest.approx(kept + np.arange(2), abs=0.08)


@pytest.mark.parametrize("design", [{"plan": UNEVEN}, {"window": 5}, {"entry": 365, "form": dates}])
def test_a_schedule_that_all_keep_is_quiet(design):
    with warnings.catch_warnings(action="error"):
        assert read(study(**design)).visits.max() == 3


@pytest.mark.parametrize("lags", [{"x": 1}, {"y": "mean"}])
@pytest.mark.parametrize("name", ["plain", "shared dates", "first missed", "hours"])
def test_history_needs_the_rows_from_the_first_on(name, lags):
    table = study(**(BY_TIME_ALONE | BY_EARLIER_ROWS).get(name, {}))
    data, first = read(table, lags=lags), table["visit"] == 0
    assert data.schema.parse(table) == pytest.approx(data.states)
    assert data.schema.parse(table[first]) == pytest.approx(data.states[first])
    assert data.schema.parse(data.schema.decode(data.states)[-1:]) == pytest.approx(data.states[-1:])
    for rows in (table[table["done"]], table[table["visit"] >= 2]):
        with pytest.raises(nq.DataError, match="recalls earlier rows"):
            data.schema.parse(rows)


def test_history_may_skip_a_visit_only_if_logged_patients_did():
    rows = study().query("id == 0 and visit != 2")
    with pytest.raises(nq.DataError, match="the visit before time 84 has no row"):
        read(study(), lags={"x": 1}).schema.parse(rows)
    assert read(study(missed=0.2), lags={"x": 1}).schema.parse(rows)[2, 1] == rows["x"].iloc[1]


def test_a_lone_date_is_a_first_visit_only_if_the_user_says_so():
    table = study(entry=365, form=dates)
    data = read(table, lags={"x": 1})
    with pytest.raises(nq.DataError, match="may not be the patient's first visit"):
        data.schema.parse(table[3:4])
    assert data.schema.parse(table[:1].assign(**{"(stage)": 1})) == pytest.approx(data.states[:1])


def test_a_blank_needs_the_rows_back_to_its_last_value():
    table = study().assign(x=lambda t: t["x"].where(t.index != 3))
    data = read(table, impute="carry")
    assert data.schema.parse(table[2:4])[:, 0].tolist() == [table["x"][2]] * 2
    for rows in ([3], [1, 3]):
        with pytest.raises(nq.DataError, match=r"the visit before time 84 has no row.*has blanks"):
            data.schema.parse(table.loc[rows])


def test_lags_and_horizons_beyond_their_limits_are_refused():
    table, evenly = study(), lambda states, _: np.full((len(states), 2), 0.5)
    with pytest.raises(ValueError, match="100,000 steps; the limit is 200"):
        read(table, lags=100_000)
    with pytest.raises(ValueError, match="600 columns; the limit is 500"):
        read(table, lags=dict.fromkeys(["x", "a", "y"], 200))
    data, model = read(table), nq.NFQI(HierarchicalLinear())
    for work in (
        lambda horizon: nq.NFQI(HierarchicalLinear(), horizon=horizon).fit(data),
        lambda horizon: nq.ope.assess(data, evenly, horizon=horizon),
        lambda horizon: nq.ope.evaluate(data, evenly, horizon=horizon),
        lambda horizon: nq.compare({"linear": model}, data, horizon=horizon),
    ):
        with pytest.raises(ValueError, match="limit of 2,000 steps"):
            work(2001)
