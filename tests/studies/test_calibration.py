"""A quick slice of the calibration study, and checks of the study itself."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from support import trial

import nested_q as nq
from benchmarks.calibration import measure, targets
from benchmarks.calibration.cells import PROBLEMS, Cell
from benchmarks.problems import GAMMA
from nested_q._studies import resumable
from nested_q.approximators import HierarchicalLinear


def fits(cell, data_sets):
    tasks = [asdict(cell) | {"seed": seed} for seed in range(500, 500 + data_sets)]
    return measure.as_table([task | measure.trial(**task) for task in tasks])


@pytest.mark.parametrize(
    "name", ["dosing", "difference 0.5", "linear Q*", "noise columns", "heavy tails", "lead 0.25"]
)
@pytest.mark.parametrize("group", [0, 1])
def test_q_star_solves_the_simulators_bellman_equation(name, group):
    problem, rng, samples = PROBLEMS[name], np.random.default_rng(0), 20_000
    for state in problem.queries()[::4]:
        for action, expected in enumerate(problem.optimal_q(state[None], group)[0]):
            following, rewards = problem.step(
                np.tile(state, (samples, 1)), np.full(samples, action), group, rng
            )
            returns = rewards + GAMMA * problem.optimal_q(following, group).max(1)
            assert returns.mean() == pytest.approx(expected, abs=4.5 * returns.std() / np.sqrt(samples))


@pytest.mark.parametrize(
    ("problem", "approximator", "data_sets"),
    [("dosing", "gp", 8), ("linear Q*", "linear", 12), ("dosing", "forest", 4), ("dosing", "neural", 3)],
)
def test_intervals_cover_without_being_wide(problem, approximator, data_sets):
    q = fits(Cell(problem, approximator), data_sets).query("quantity == 'q'")
    assert q.cover90.mean() > 0.75
    assert q.cover50.mean() < 0.8
    assert q.width90.mean() < 6 * np.sqrt(q.mse.mean())


def test_at_exact_ties_the_default_backup_covers_where_the_plain_maximum_does_not():
    default, plain = (fits(Cell("lead 0", "linear", variant), 12) for variant in ("default", "max"))
    assert default.query("quantity == 'q'").cover90.mean() > 0.75
    assert plain.query("quantity == 'q'").bias.mean() > default.query("quantity == 'q'").bias.mean() + 0.1
    assert default.warned.all()


def test_near_ties_warn_and_a_clear_lead_does_not():
    assert not fits(Cell("lead 1", "linear"), 1).warned.any()
    with pytest.warns(nq.NearTieWarning, match="of the states of group 'typical'"):
        nq.NFQI(HierarchicalLinear()).fit(trial(state=["site"]))


def test_groups_that_do_not_differ_share_their_data_and_their_policy():
    joint, separate = (
        fits(Cell("difference 0", "linear", variant), 6) for variant in ("default", "separate")
    )
    difference, own = joint.query("quantity == 'difference'"), "quantity == 'q' and group == 1"
    assert difference.cover90.mean() > 0.9
    assert difference.agreement.mean() > 0.95
    assert joint.query(own).mse.mean() < 0.75**2 * separate.query(own).mse.mean()


def test_a_run_that_was_cut_off_resumes(tmp_path):
    path, tasks, calls = tmp_path / "fits.jsonl", [{"n": n} for n in range(3)], []

    def square(n):
        calls.append(n)
        return {"square": n * n}

    resumable.run(square, tasks, path, jobs=1)
    path.write_text(path.read_text()[:-5])
    assert resumable.run(square, tasks, path, jobs=1) == [{"n": n, "square": n * n} for n in range(3)]
    assert calls == [0, 1, 2, 2]


def test_the_regret_of_always_giving_up_the_lead():
    problem = PROBLEMS["lead 0.5"]
    assert problem.regret(lambda states: problem.optimal_q(states, 0).argmax(1), 0, seed=0) == 0
    worst = problem.regret(lambda states: problem.optimal_q(states, 0).argmin(1), 0, seed=0)
    assert worst == pytest.approx(0.5 / (1 - GAMMA), rel=0.02)


def test_the_error_of_a_ratio_matches_its_spread_over_studies():
    rng = np.random.default_rng(0)
    shared = rng.exponential(size=(400, 200))
    tops, bottoms = shared + rng.exponential(size=shared.shape), shared + 1
    found = [targets.ratio(pd.Series(t), pd.Series(b), 1, 0.5) for t, b in zip(tops, bottoms, strict=True)]
    values, errors = np.transpose(found)
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)
