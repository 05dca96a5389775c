"""Several group columns in all that is built on a fit."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from factor_examples import ROLES, Ridge, clinics, crossed
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import nested_q as nq
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::nested_q.NearTieWarning", "ignore::nested_q.OverlapWarning")
GROUP = ("renal", "B")


def axes():
    return Figure().subplots()


@pytest.fixture(scope="module")
def model():
    return nq.NFQI(Ridge(), gamma=0).fit(crossed())


@pytest.fixture(scope="module")
def ragged():
    """("renal", "C") has one patient, and ("renal", "B") two."""
    frame = clinics().query("kidney == 'typical' or site == 'A' or patient < 11").copy()
    frame.loc[frame.patient == 2, "kidney"] = "renal"
    return crossed(frame)


def test_small_groups_stay_in_every_training_part(ragged):
    tests = []
    for train, test in ragged.folds(3):
        assert set(train.groups) == set(ragged.groups)
        tests += list(test.index)
    assert sorted(tests) == sorted(ragged.index[ragged.groups != ragged.group_labels.index(("renal", "C"))])
    with pytest.raises(nq.DataError, match="share their group"):
        crossed(group="patient", background=None).split()


def test_compare_scores_each_combination(ragged, tmp_path):
    models = {scheme: nq.NFQI(Ridge(), gamma=0, scheme=scheme) for scheme in ("joint", "pooled")}
    with pytest.warns(nq.FitWarning, match=r"\('renal', 'C'\) has too few.*not scored"):
        result = nq.compare(models, ragged, folds=3, policy_value=Ridge())
    assert list(result.best) == list(ragged.group_labels[:-1])
    assert result.best["typical", "C"] == "joint"
    assert result.table[["error", "value"]].notna().all(axis=None)
    assert f"Group {GROUP}" in repr(result)
    for plot in (nq.plots.comparison, nq.plots.calibration):
        assert str(GROUP) in plot(result, GROUP, ax=axes()).get_title()
    result.report(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("Lowest error") == 5


def test_a_policy_is_evaluated_at_a_new_site(model):
    frame = clinics(150, seed=1).replace({"site": {"A": "D"}}).query("week == 0").assign(left=True)
    options = {"behavior": np.full(len(frame), 0.5), "estimators": ["wis", "fqe"], "approximator": Ridge()}
    with pytest.raises(nq.DataError, match=r"'D' is unknown.*new_groups=True"):
        nq.ope.evaluate(crossed(frame), model, **options)
    table = nq.ope.evaluate(crossed(frame), nq.ope.Policy(model, new_groups=True), **options)
    followed = frame[model.predict(frame, new_groups=True) == frame.dose]
    expected, weighted = (
        followed.groupby(["kidney", "site"]).outcome.mean(),
        table.query("estimator == 'wis'"),
    )
    assert_allclose(weighted["value"], [expected[group] for group in weighted["group"]])
    assert table["value"].notna().all()
    assert str(GROUP) in nq.plots.evaluation(table, GROUP, ax=axes()).get_title()


@pytest.mark.parametrize("group", [GROUP, ("renal", None)])
def test_bands_show_the_groups_q(model, group):
    line = nq.plots.q_bands(model, crossed(), "level", group, ax=axes()).lines[0]
    assert_allclose(line.get_ydata(), model.posterior(line.get_xdata(), group).mean[:, 0])


def test_shap_parts_add_up_to_the_difference(model):
    pytest.importorskip("shap")
    found = nq.explain(model, crossed(), sample=2, reference=3)
    difference = model.group_difference(found.states, found.groups).mean
    assert_allclose(found.values["group"].sum(1) + found.base["group"], difference, atol=1e-9)
    assert found.to_shap("high", group=GROUP).shape == (2, 1)
    assert str(GROUP) in nq.plots.shap(found, GROUP, ax=axes()).get_title()


def test_dynamics_are_learned_by_combination(ragged):
    model = nq.NFQI(Ridge(), gamma=0.3, dynamics=Ridge(), draws=4, max_iter=21, tol=1).fit(ragged)
    errors = model.dynamics_error_.query("quantity == 'reward'")
    assert list(errors["group"]) == list(ragged.group_labels[:-1])
    assert errors["rmse"].mean() < 0.6 * errors["baseline"].mean()


def test_the_command_line_matches_the_library(tmp_path, monkeypatch):
    def run(command, status=0):
        result = CliRunner().invoke(main, command.split())
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    clinics().to_csv("old.csv", index=False)
    (new := clinics(seed=1).replace({"site": {"A": "D"}})).to_csv("new.csv", index=False)
    roles = " ".join(f"--{role} {name}" for role, name in ROLES.items())
    fit = f"fit old.csv {roles} --state level --group kidney --group site --gamma 0"
    fit += " --approximator linear --out m.nq"
    assert "names no level" in run(f"{fit} --background kidny=typical", 2)
    assert "twice for 'kidney'" in run(f"{fit} --background typical --background renal", 2)
    assert "its 3 levels are exchangeable" in run(f"{fit} --background kidney=typical")

    assert "--new-groups" in run("predict m.nq new.csv --out q.csv", 1)
    run("predict m.nq new.csv --new-groups --out q.csv")
    model = nq.NFQI(HierarchicalLinear(), gamma=0).fit(crossed())
    assert_allclose(
        pd.read_csv("q.csv")["mean"], model.posterior(new, new_groups=True).mean.ravel(), atol=1e-6
    )
    assert "site=C" in model.to_arviz().posterior["component"]

    run(f"evaluate m.nq new.csv {roles} --new-groups --estimators wis --out values.csv")
    assert pd.read_csv("values.csv").iloc[0][["group", "group_site"]].tolist() == ["typical,B", "B"]
