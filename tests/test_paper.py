"""The paper's presets, its simulator stop, and `nested-q reproduce cartpole`."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import GAMMA, STATES, tabular, value_iteration
from torch import nn

import nested_q as nq
from nested_q._studies import cartpole as study
from nested_q._studies.results import mean_and_margin
from nested_q.cli import main
from nested_q.model._estimator import fitted

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")


@pytest.fixture(scope="module")
def cartpole():
    return study.logged(5, 20, 10, seed=0)


@pytest.mark.parametrize(
    "scheme", ["joint", "two-stage", "background-first", "transfer", "pooled", "separate"]
)
def test_the_foreground_has_242_parameters_in_every_scheme(scheme, cartpole):
    phases = fitted(nq.paper.network(scheme, max_iter=1).fit(cartpole)).q.phases
    used = [network.get_state()["weights"].numel() for phase, network in phases if 1 in phase.components_of]
    as_published = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 5), nn.ReLU(), nn.Linear(5, 1))
    assert sum(used) == 2 * sum(weights.numel() for weights in as_published.parameters()) == 242


def test_the_network_matches_value_iteration_and_is_saved(tmp_path):
    data = tabular(2, (10, 10))
    model = nq.paper.network("background-first", gamma=GAMMA).fit(data)
    model.save(tmp_path / "model.nq")
    for group in (0, 1):
        q = nq.load(tmp_path / "model.nq").posterior(np.arange(STATES), group)
        assert_allclose(q.mean, value_iteration(data, [group]), atol=0.1)
        assert "no uncertainty" in q.interval(0.9).description


def test_the_linear_model_takes_one_action_everywhere(cartpole):
    model = nq.paper.linear(draws=8, max_iter=20).fit(cartpole)
    assert len(set(model.predict(cartpole.states, "foreground"))) == 1


class Scripted(gymnasium.Env):
    """Each episode lasts as long as the next of these numbers says."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (4,)), gymnasium.spaces.Discrete(2)

    def __init__(self, *lengths):
        self.lengths = iter(lengths)

    def reset(self, *, seed=None, options=None):
        self.left = next(self.lengths)
        return np.zeros(4), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(4), 0.0, self.left == 0, False, {}


def test_each_phase_stops_after_three_successes_in_a_row(cartpole):
    # The foreground's second episode fails on its very last step.
    envs = {"background": Scripted(9, 9, 1, 9, 9, 9), "foreground": Scripted(9, 5, 9, 9, 9)}
    stop = nq.paper.SimulatorStop(envs, steps=5)
    history = nq.paper.network().fit(cartpole, callbacks=[stop]).history_
    assert history.groupby("phase").size().to_dict() == {"shared": 6, "foreground": 5}
    assert stop.steps_taken == 10 * 5 + 1


def test_a_pooled_fit_must_succeed_in_both_groups_and_waits_after_a_failure(cartpole):
    envs = {"background": Scripted(*[9] * 4), "foreground": Scripted(1, 9, 9, 9)}
    stop = nq.paper.SimulatorStop(envs, steps=5, every=4)
    assert len(nq.paper.network("pooled").fit(cartpole, callbacks=[stop]).history_) == 10


def test_the_stop_tries_the_policy_that_predict_gives(cartpole):
    model = nq.paper.network(max_iter=30).fit(cartpole)
    quick = nq.paper._QuickPolicy(model).predict(cartpole.states, "foreground")
    assert len(set(quick)) == 2
    assert_array_equal(quick, model.predict(cartpole.states, "foreground"))


def test_the_study_fits_each_cell_once_a_seed_and_never_on_a_tuning_seed():
    tasks = list(study.tasks(10, quick=False))
    assert len({tuple(task.values()) for task in tasks}) == len(tasks) == 420  # As docs/cartpole.md says.
    assert min(task["seed"] for task in tasks) >= 1000


def test_margins_are_t_intervals():
    values = [1.0, 4.0, 2.0, 9.0]
    line = mean_and_margin(pd.DataFrame({"cell": 0, "steps": values}), ["cell"], "steps").iloc[0]
    assert line["mean"] + line["margin"] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval().high
    )


def test_reproduce_writes_every_figure_and_resumes(tmp_path):
    command = ["reproduce", "cartpole", "--quick", "--seeds", "1", "--jobs", "1", "--out", str(tmp_path)]
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    assert {path.stem for path in tmp_path.glob("*.png")} == {f"figure-{n}" for n in (1, 2, 3, 4, 5, 8, 9)}
    first, log = pd.read_csv(tmp_path / "steps.csv"), tmp_path / "fits.jsonl"
    assert first["steps"].between(1, 100).all()

    log.write_bytes(log.read_bytes()[:-20])  # As a kill during the last fit would leave it.
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 0
    second = pd.read_csv(tmp_path / "steps.csv")
    assert (first["seconds"] != second["seconds"]).sum() == len(study.GROUPS)
    pd.testing.assert_frame_equal(first.drop(columns="seconds"), second.drop(columns="seconds"))


@pytest.mark.parametrize("scheme", ["two-stage", "pooled"])
def test_the_quick_mean_is_the_networks_own_output(scheme, cartpole):
    q = fitted(nq.paper.network(scheme, max_iter=3).fit(cartpole)).q
    quick = q.quick_mean()(cartpole.states, cartpole.groups)
    assert_allclose(quick, q(cartpole.states, cartpole.groups)[0].cpu(), atol=1e-5)


def test_a_fit_that_starts_beyond_every_target_is_not_taken_as_converged():
    model = nq.paper.network(seed=3, q_range=(-1, 0), max_iter=20).fit(study.logged(5, 200, 50, seed=3))
    assert len(model.history_) == 2 * 20
