"""A scikit-learn regressor in place of a function class."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import BaggingRegressor
from sklearn.exceptions import EfficiencyWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import DecisionTreeRegressor
from support import GAMMA, STATES, tabular, trial, trial_table, value_iteration

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.ope._fqe import Settings

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.EfficiencyWarning")


def test_a_tree_finds_what_dynamic_programming_does():
    data = tabular(repeats=(60, 40))
    with pytest.warns(EfficiencyWarning, match="DecisionTreeRegressor .* far slower"):
        model = nq.NFQI(DecisionTreeRegressor(), gamma=GAMMA, draws=6, backup="max").fit(data)
    for group in (0, 1):
        q = model.posterior(np.arange(STATES)[:, None], group)
        assert_allclose(q.mean, value_iteration(data, [group]), atol=0.08)
    assert q.interval().method.startswith("bootstrap")


def test_its_settings_are_the_models():
    model = nq.NFQI(DecisionTreeRegressor(max_depth=4), gamma=0, draws=2)
    stump = clone(model).set_params(approximator__max_depth=1).fit(trial())
    assert model.get_params()["approximator__max_depth"] == 4
    assert len(np.unique(stump.posterior(trial_table(), "typical").draws[0, :, 0])) == 2
    assert not hasattr(stump.approximator, "tree_")
    assert "DecisionTreeRegressor(max_depth=1)" in str(stump)


def test_saving_is_refused_and_the_remedy_works(tmp_path):
    model, path = nq.NFQI(Ridge(), gamma=0, draws=2).fit(trial()), tmp_path / "model.nq"
    path.write_text("older")
    with pytest.raises(nq.ModelFileError, match=r"fitted Ridge cannot be stored as data.*joblib\.dump"):
        model.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["older"]
    joblib.dump(model, path)
    assert_array_equal(joblib.load(path).posterior(trial_table()).draws, model.posterior(trial_table()).draws)


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_it_learns_the_dynamics():
    model = nq.NFQI(HierarchicalLinear(), gamma=0.3, draws=2, dynamics=Ridge(), max_iter=2)
    errors = model.fit(trial(trial_table(80), state="level")).dynamics_error_.query("quantity == 'reward'")
    assert (errors["rmse"] < errors["baseline"]).all()


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_it_is_compared():
    models = {"ridge": nq.NFQI(Ridge(), gamma=0, draws=2)}
    with pytest.warns(nq.FitWarning, match="far slower"):
        result = nq.compare(models, trial(state="level"), folds=2, policy_value=False)
    assert result.table["model"].tolist() == ["ridge", "ridge"]
    assert "failure" not in set(result.notes["kind"])


def test_fqe_takes_it():
    # An ensemble that has not been fitted has no truth value.
    assert Settings.checked(BaggingRegressor(), None).approximator.method.startswith("bootstrap")


@pytest.mark.parametrize("setting", ["approximator", "dynamics"])
def test_a_classifier_is_refused(setting):
    with pytest.raises(ValueError, match=f"^{setting} must be .* is a classifier"):
        nq.NFQI(Ridge()).set_params(**{setting: LogisticRegression()}).fit(trial())
