"""Actions with structure borrow strength, and arbitrary codes do no harm."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK

import nested_q as nq
from nested_q.approximators import HierarchicalLinear

every_class = pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
pytestmark = pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
LEVELS = np.array([(first, second) for first in range(6) for second in range(6)])


def fit(approximator, effects, action):
    """Each of 36 actions is taken 12 times, with unit noise."""
    rng, taken = np.random.default_rng(1), np.tile(np.arange(36), 12)
    frame = pd.DataFrame(
        {"episode": range(len(taken)), "time": 0, "x": rng.normal(size=len(taken)), "end": True}
    )
    frame = frame.assign(number=taken, label=pd.Categorical(taken), reward=rng.normal(effects[taken]))
    frame[["dose 1", "dose 2"]], frame[["drug 1", "drug 2"]] = (
        LEVELS[taken],
        np.array([*"abcdef"])[LEVELS[taken]],
    )
    roles = {role: role for role in ("episode", "time", "reward")}
    return nq.NFQI(approximator, draws=48).fit(
        nq.Transitions.from_frame(frame, state="x", action=action, terminal="end", **roles)
    )


def error(approximator, effects, action):
    return np.std(fit(approximator, effects, action).posterior([0.0]).mean[0] - effects)


@every_class
def test_columns_and_order_cut_the_error_of_unrelated_labels(approximator):
    additive, smooth = np.array([1, -1, 0.5, 0, -0.7, 0.4])[LEVELS].sum(1), np.sin(np.arange(36) / 6)
    assert error(approximator, additive, ["drug 1", "drug 2"]) < 0.85 * error(approximator, additive, "label")
    assert error(approximator, smooth, "number") < 0.85 * error(approximator, smooth, "label")


@every_class
def test_a_structure_that_is_not_there_does_no_harm(approximator):
    arbitrary = np.random.default_rng(2).normal(size=36)
    assert error(approximator, arbitrary, ["dose 1", "dose 2"]) < 1.15 * error(
        approximator, arbitrary, "label"
    )


@every_class
def test_a_structured_fit_is_saved(approximator, tmp_path):
    model = fit(approximator, LEVELS.sum(1) / 3, ["dose 1", "drug 2"])
    model.save(tmp_path / "model.nq")
    assert_array_equal(nq.load(tmp_path / "model.nq").posterior([0.5]).draws, model.posterior([0.5]).draws)


def test_each_part_has_a_scale_of_its_own():
    model = fit(HierarchicalLinear(), LEVELS[:, 0] * 1.0, ["dose 1", "drug 2"])
    scales = model.to_arviz().posterior["scale"].mean(["chain", "draw"]).sel(component="shared").to_series()
    assert scales["action trend"] > 3 * scales[["action level", "action"]].max()
    assert_allclose(model.posterior([0.0]).contrast((5, "a"), (0, "a")).mean, 5, atol=0.4)
