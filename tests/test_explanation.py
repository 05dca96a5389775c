import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from support import QUICK, trial, trial_table

import nested_q as nq
from benchmarks.trials import COLUMNS as STAGED
from benchmarks.trials import Stages


@pytest.fixture(scope="module")
def fitted():
    data = trial(trial_table(120))
    return nq.NFQI(QUICK["linear"], gamma=0.5, draws=16).fit(data), data


@pytest.mark.parametrize("extra_columns", [0, 8])
def test_a_linear_model_gives_the_closed_form(extra_columns):
    """A column's value is its slope times its distance from the group's mean, however small its unit."""
    frame = trial_table().assign(level=lambda table: 1e-12 * table["level"])
    extra = pd.DataFrame(np.random.default_rng(0).normal(size=(len(frame), extra_columns))).add_prefix(
        "noise"
    )
    frame, before = frame.join(extra), np.random.get_state()  # noqa: NPY002
    data, renal = trial(frame, state=["level", "site", *extra]), frame.query("kidney == 'renal'")
    model, states = nq.NFQI(QUICK["linear"], gamma=0.5, draws=16).fit(data), renal[:3]
    found, averaged = (
        nq.explain(model, data, states, reference=1000),
        states.assign(level=renal["level"].mean()),
    )
    for part, mean in (
        ("Q", lambda table: model.posterior(table).mean),
        ("shared", lambda table: model.posterior(table, "typical").mean),
        ("group", lambda table: model.group_difference(table).mean),
    ):
        assert_allclose(found.values[part][:, 0], mean(states) - mean(averaged), atol=1e-9)
    assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize("approximator", QUICK.values(), ids=QUICK)
def test_values_add_up_to_q(approximator):
    data = trial()
    model = nq.NFQI(approximator, gamma=0.5, draws=8).fit(data)
    found = nq.explain(model, data, sample=4, reference=5)
    assert found.groups.tolist() == ["typical"] * 4 + ["renal"] * 4
    q = model.posterior(trial_table().loc[found.states.index])
    assert_allclose(found.values["Q"].sum(1) + found.base["Q"], q.mean, atol=1e-5)
    assert not found.values["group"][:4].any()


def test_importance_and_export_use_the_users_names(fitted):
    found = nq.explain(*fitted, sample=20)
    table = found.importance("high", "none")
    assert table.loc["renal"].index.tolist() == ["level", "(stage)", "site"]
    exported = found.to_shap("high", "none", group="renal")
    assert exported.feature_names == ["level", "site", "(stage)"]
    assert_allclose(exported.abs.mean(0).values, table.loc["renal", "Q"][exported.feature_names])
    states = pd.DataFrame(exported.data, columns=exported.feature_names)
    contrast = fitted[0].posterior(states, "renal").contrast("high", "none")
    assert_allclose(exported.values.sum(1) + exported.base_values, contrast.mean)
    assert "level" in repr(found)
    assert "<table" in found._repr_html_()


def test_mistakes(fitted, monkeypatch):
    with pytest.raises(nq.DataError, match="no group 'liver'"):
        nq.explain(*fitted, group="liver")
    with pytest.raises(nq.DataError, match="no states"):
        nq.explain(*fitted, trial_table()[:0])
    with pytest.raises(nq.DataError, match="Expected Transitions"):
        nq.explain(fitted[0], trial_table())
    with pytest.raises(nq.DataError, match="no action None"):
        nq.explain(*fitted, sample=1).importance(baseline="low")
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(ImportError, match=r"pip install 'nested-q\[shap\]'"):
        nq.explain(*fitted)


def test_a_stage_is_explained_by_its_own_rows():
    data = nq.Transitions.from_frame(Stages(((0, 0), (0, 2))).log(200, 0), state=Stages.STATE, **STAGED)
    model = nq.NFQI(nq.approximators.HierarchicalLinear(), horizon=2, draws=8).fit(data)
    first, second = (
        nq.explain(model, data, stage=n, sample=9, reference=9).importance(1, 0)["Q"] for n in (1, 2)
    )
    assert second["all", "x"] > 1 > first.max()
