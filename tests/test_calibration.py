"""A quick slice of the calibration study, and checks of the study itself."""

import numpy as np
import pandas as pd
import pytest
from calibration import run, targets
from calibration.cells import PROBLEMS, Cell
from calibration.problems import GAMMA
from support import trial

import nested_q as nq
from nested_q.approximators import HierarchicalLinear


def fits(cell, data_sets):
    return run.as_table([run.trial(cell, seed) for seed in range(500, 500 + data_sets)])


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
    assert not run.trial(Cell("lead 1", "linear"), 500)["warned"]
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
    path, cells = tmp_path / "fits.jsonl", [Cell("lead 1", "linear")]
    run.run(cells, path, first_seed=0, share=0.06, jobs=1)
    whole, first_line = run.read(path), path.read_text().splitlines()[0]
    path.write_text(path.read_text()[: len(first_line) + 40])
    run.run(cells, path, first_seed=0, share=0.06, jobs=1)
    assert path.read_text().splitlines()[0] == first_line
    assert whole.seed.nunique() == 3
    pd.testing.assert_frame_equal(run.read(path).drop(columns="seconds"), whole.drop(columns="seconds"))


def test_the_error_of_a_ratio_matches_its_spread_over_studies():
    rng = np.random.default_rng(0)
    shared = rng.exponential(size=(400, 200))
    tops, bottoms = shared + rng.exponential(size=shared.shape), shared + 1
    found = [targets.ratio(pd.Series(t), pd.Series(b), 1, 0.5) for t, b in zip(tops, bottoms, strict=True)]
    values, errors = np.transpose(found)
    assert errors.mean() == pytest.approx(values.std(), rel=0.1)
