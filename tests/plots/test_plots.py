"""Each plot must draw the model's own numbers."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from support import QUICK, trial, trial_table

import nested_q as nq
from nested_q import plots

MODEL = {"gamma": 0.5, "draws": 32}


@pytest.fixture(scope="module")
def fitted():
    data = trial(state=["level", "site", "week"])
    return nq.NFQI(QUICK["linear"], **MODEL).fit(data), data


@pytest.fixture
def ax():
    return Figure().subplots()


def test_q_bands(fitted, ax):
    assert plots.q_bands(*fitted, "level", "renal", at={"site": "west"}, level=0.8, ax=ax) is ax
    renal = trial_table().query("kidney == 'renal'")
    states = pd.DataFrame({"level": ax.lines[0].get_xdata(), "site": "west", "week": renal["week"].median()})
    assert renal["level"].min() <= states["level"].min() < states["level"].max() <= renal["level"].max()
    q = fitted[0].posterior(states, "renal")
    assert_allclose([line.get_ydata() for line in ax.lines], q.mean.T)
    edge = ax.collections[2].get_paths()[0].vertices[:, 1]
    assert_allclose(np.unique(edge), np.unique(np.array(q.interval(0.8))[:, :, 2]))
    assert "80% pointwise" in ax.get_title()
    assert [text.get_text().strip() for text in ax.get_legend().texts] == ["high", "low", "none"]


def test_an_outlier_does_not_stretch_a_sweep(fitted, ax):
    frame = trial_table(120).assign(level=lambda table: table["level"].round())
    frame.loc[0, "level"] = 1000
    plots.q_bands(fitted[0], trial(frame, state=["level", "site", "week"]), "level", "renal", ax=ax)
    assert set(ax.lines[0].get_xdata()) <= set(range(-3, 4))


def test_a_contrast_over_categories(fitted, ax):
    plots.contrast(*fitted, "site", "high", "low", "renal", at={"level": 0, "week": 1}, ax=ax)
    states = pd.DataFrame({"site": [text.get_text() for text in ax.get_xticklabels()], "level": 0, "week": 1})
    assert_allclose(
        ax.lines[0].get_ydata(), fitted[0].posterior(states, "renal").contrast("high", "low").mean
    )


def test_the_policy_map_marks_the_uncertain_cells(fitted, ax):
    plots.policy(*fitted, "level", "site", "renal", at={"week": 1}, ax=ax)
    mesh, hatching = ax.collections[:2]
    corners = mesh.get_coordinates()
    level, site = ((corners[1:, 1:] + corners[:-1, :-1]) / 2).reshape(-1, 2).T
    states = pd.DataFrame({"level": level, "site": np.array(["north", "south", "west"])[site.astype(int)]})
    q = fitted[0].posterior(states.assign(week=1), "renal")
    assert_array_equal(q.actions[mesh.get_array().ravel().astype(int)], q.recommend())
    uncertain = q.plausible().sum(1) > 1
    assert 0 < uncertain.mean() < 1
    assert_array_equal(~hatching.get_array().mask.ravel(), uncertain)


def test_convergence_on_a_new_figure(fitted):
    ax = plots.convergence(fitted[0])
    assert_allclose(ax.lines[0].get_ydata(), fitted[0].history_["error"])
    plt.close(ax.figure)


def test_comparison_calibration_and_shap(fitted):
    result = nq.compare(
        {name: nq.NFQI(QUICK[name], **MODEL) for name in ("linear", "forest")},
        trial(),
        folds=3,
        policy_value=False,
    )
    first, second, third = Figure().subplots(3)
    plots.comparison(result, "renal", ax=first)
    assert_allclose(
        first.lines[0].get_xdata().astype(float), result.table.query("group == 'renal'")["excess"]
    )
    plots.calibration(result, "renal", ax=second)
    assert_allclose(second.lines[0].get_ydata(), result.calibration.loc["renal", "forest"])
    explanation = nq.explain(*fitted, group="renal", sample=3, reference=3)
    plots.shap(explanation, action="high", ax=third)
    expected = explanation.importance("high")[["shared", "group"]].to_numpy().T.ravel()
    assert_allclose([bar.get_width() for bar in third.patches], expected)


@pytest.mark.filterwarnings("ignore::nested_q.EvaluationWarning")
def test_evaluation(fitted):
    table = nq.ope.evaluate(fitted[1], fitted[0], estimators=["pdis", "wis"], horizon=1)
    renal = table.query("group == 'renal'")
    for paired, columns in ((False, ["lower", "upper"]), (True, ["difference_lower", "difference_upper"])):
        ax = plots.evaluation(table, "renal", paired=paired, ax=Figure().subplots())
        assert_allclose(ax.lines[0].get_xdata(), renal["value"] - paired * renal["logged"])
        assert_allclose(np.array(ax.collections[0].get_segments())[:, :, 0], renal[columns])
    ax = plots.evaluation(
        table.assign(supported=table["estimator"] == "wis"), "renal", ax=Figure().subplots()
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["pdis (unsupported)", "wis"]
    ax.figure.draw_without_rendering()
    assert not ax.get_legend().get_window_extent().overlaps(ax.bbox)


def test_labels_are_never_typeset_or_hidden():
    bad = "$\\nonsense$"
    frame = trial_table().replace({"renal": bad, "high": bad, "low": "_low", "west": bad})
    data = trial(frame.rename(columns={"level": bad}), state=[bad, "site"])
    model, figure = nq.NFQI(QUICK["linear"], **MODEL).fit(data), Figure()
    panels = iter(figure.subplots(4))
    legend = plots.q_bands(model, data, "site", bad, ax=next(panels)).get_legend()
    plots.contrast(model, data, bad, bad, "_low", bad, at={"site": bad}, ax=next(panels))
    plots.policy(model, data, bad, "site", bad, ax=next(panels))
    plots.shap(nq.explain(model, data, sample=2, reference=2), bad, action=bad, ax=next(panels))
    figure.savefig(io.BytesIO())  # Typesetting would raise here.
    assert [text.get_text().strip() for text in legend.texts] == ["\\$\\nonsense\\$", "_low", "none"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("levle", "renal"), {}, "no state column 'levle'"),
        (("level", "renal"), {"at": {"age": 3}}, "no state column 'age'"),
        (("level", "renal"), {"at": {"level": 3}}, "not in two"),
        (("level", "renal"), {"at": {"site": "east"}}, "'east' is unknown"),
        (("level",), {}, "Say which group"),
    ],
)
def test_mistakes(fitted, arguments, options, message):
    with pytest.raises(nq.DataError, match=message):
        plots.q_bands(*fitted, *arguments, **options)


def test_contrasts_draws_each_model_on_one_scale_with_a_rug(fitted):
    model, data = fitted
    unfitted = nq.NFQI(QUICK["forest"], **MODEL)
    first, second = plots.contrasts(
        {"linear": model, "forest": unfitted}, data, "level", "high", "low", "renal"
    )
    alone = plots.contrast(model, data, "level", "high", "low", "renal")
    assert_array_equal(first.lines[0].get_ydata(), alone.lines[0].get_ydata())
    assert (first.get_ylim(), second.get_title()) == (second.get_ylim(), "forest")
    ticks, renal = np.array(second.collections[-1].get_segments())[:, 0, 0], data.states[data.groups == 1, 0]
    assert np.isin(ticks, renal).all()
    assert len(ticks) > 0.9 * min(len(renal), 200)
    assert not hasattr(unfitted, "history_")
    plt.close("all")


def test_captions_stay_out_of_the_plot_and_fit_a_journals_column(fitted):
    figure = Figure((3.3, 3.3), layout="constrained")
    ax = plots.q_bands(*fitted, "level", "renal", ax=figure.subplots())
    figure.savefig(io.BytesIO())
    for text in (ax.title, *ax.texts):
        box = text.get_window_extent()
        assert not box.overlaps(ax.get_window_extent())
        assert figure.bbox.contains(*box.min)
        assert figure.bbox.contains(*box.max)
