import subprocess
import sys

import matplotlib.image
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from pyro.distributions import Gamma
from support import trial, trial_table

import nested_q as nq
from nested_q.approximators import HierarchicalLinear, RandomForest
from nested_q.cli import main

FIT = (
    "fit table.csv --episode patient --time week --state level,site --action dose --reward outcome "
    "--group kidney "
    "--background typical --terminal left --approximator linear --gamma 0.5 --out model.nq"
)
COMPARE = FIT.replace("fit", "compare").replace("linear", "linear,forest").replace("model.nq", "scores.csv")
PREDICT = "predict model.nq table.csv --out q.csv"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial_table().to_csv("table.csv", index=False)
    return tmp_path


def run(command, succeeds=True):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.output
    return result


def test_fit_and_predict_match_the_library():
    report, data, frame = run(FIT).stdout, trial(), trial_table()
    assert f"{data.usable.sum()} used, {(~data.usable).sum()} left out" in report
    model = nq.NFQI(HierarchicalLinear(), gamma=0.5).fit(data)
    for expected in ("Converged after", "90% pointwise", f"{model.summary(data).loc['renal', 'upper']:.4g}"):
        assert expected in report
    run(PREDICT)
    lines = pd.read_csv("q.csv")
    assert list(lines)[:7] == ["row", "action", "mean", "lower", "upper", "prob_best", "recommended"]
    assert_allclose(lines["lower"], model.posterior(frame).interval(0.9)[0].ravel(), atol=1e-4)
    chosen = lines[lines["recommended"]]
    assert (chosen["row"].tolist(), chosen["action"].tolist()) == (
        frame.index.tolist(),
        model.predict(frame).tolist(),
    )


def test_a_formula_and_priors_match_the_library():
    options = "--formula 'level * site' --by-group level --prior 'noise = Gamma(2, 4)' --coefficients c.csv"
    assert "Gamma(2, 4)" in run(f"{FIT} {options} --draws 16").stdout
    linear = HierarchicalLinear(formula="level * site", by_group="level", priors={"noise": Gamma(2.0, 4.0)})
    expected = nq.NFQI(linear, gamma=0.5, draws=16).fit(trial()).coefficients()
    pd.testing.assert_frame_equal(pd.read_csv("c.csv"), expected, atol=1e-3, check_dtype=False)


def test_fit_with_dynamics_reports_their_error():
    assert "change in level" in run(f"{FIT} --dynamics linear --draws 8").stdout
    assert isinstance(nq.load("model.nq").dynamics, HierarchicalLinear)


@pytest.mark.parametrize(("labels", "typed"), [((0, 1), "0"), ((0.0, 1.0), "0"), ((False, True), "false")])
def test_a_background_that_is_not_text(labels, typed):
    frame = trial_table()
    frame.assign(kidney=[labels[group == "renal"] for group in frame["kidney"]]).to_csv(
        "table.csv", index=False
    )
    run(FIT.replace("typical", typed))
    assert nq.load("model.nq").groups_ == labels


@pytest.mark.filterwarnings("ignore:Model .forest., fold 1. The fit gave some next states")
def test_compare_matches_the_library(folder):
    printed = run(
        COMPARE + " --draws 16 --folds 3 --jobs 1 --seed 3 --no-policy-value --report report.html"
    ).stdout
    classes = {"linear": HierarchicalLinear(), "forest": RandomForest()}
    models = {name: nq.NFQI(kind, gamma=0.5, draws=16, seed=3) for name, kind in classes.items()}
    expected = nq.compare(models, trial(), folds=3, seed=3, policy_value=False).table.drop(columns="seconds")
    pd.testing.assert_frame_equal(pd.read_csv("scores.csv").drop(columns="seconds"), expected, atol=1e-3)
    assert f"{expected['error'][0]:.3g}" in printed
    assert "Lowest error" in (folder / "report.html").read_text(encoding="utf-8")


def test_rules_and_forbidden_actions_with_labels_that_are_numbers():
    frame = trial_table().assign(dose=lambda table: table["dose"].map({"none": -1, "low": 0, "high": 10}))
    frame.to_csv("table.csv", index=False)
    run(FIT + " --forbid 10 level '<' -1.5 --forbid -1 kidney == renal --pessimism 0.5")
    model = nq.load("model.nq")
    assert model.forbid == [(10, ("level", "<", -1.5)), (-1, ("kidney", "==", "renal"))]
    assert model.pessimism == 0.5
    run(PREDICT + " --rule keep --usual 0 --level 0.8")
    chosen = pd.read_csv("q.csv").query("recommended")["action"]
    assert chosen.tolist() == model.predict(frame, rule="keep", usual=0, level=0.8).tolist()


def test_labels_stay_text():
    frame = trial_table().replace({"none": "None", "high": "=1+1", "north": "01"})
    frame.to_csv("table.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    run(FIT)
    frame[frame["site"] == "01"].to_csv("table.csv", index=False)
    run(PREDICT)
    assert set(pd.read_csv("q.csv", keep_default_na=False)["action"]) == {"None", "low", "'=1+1"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FIT.replace("level,", "levle,"), "no column 'levle'"),
        (FIT.replace("typical", "usual"), "background label 'usual'"),
        (FIT.replace("model.nq", "nowhere/model.nq"), "no folder nowhere"),
        (FIT.replace("model.nq", "table.csv"), "also an input"),
        (FIT + " --scheme both", "scheme must be one of"),
        (FIT + " --forbid high level '>' many", "Give a number"),
        (FIT + " --kernel rbf", "--kernel does not apply to --approximator linear"),
        (FIT + " --formula 'outcome ~ level'", "only the state's terms"),
        (FIT + " --prior 'scale=HalfNormal(1)'", "'group_scale', 'shared_scale'"),
        (FIT + " --prior 'noise=HalfNormal(-1)'", "with valid numbers"),
        (FIT + " --prior 'noise=Normal(0, 1)'", "HalfNormal(scale)"),
        (FIT.replace("linear", "gp") + " --coefficients c.csv", "needs --approximator linear"),
        (COMPARE.replace("forest", "tree"), "'tree' is not one of"),
        (COMPARE + " --report nowhere/report.html", "no folder nowhere"),
        (COMPARE + " --report scores.csv", "the same file"),
        ("predict table.csv table.csv --out q.csv", "not a nested-q model"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(command, message, folder):
    assert message in run(command, succeeds=False).stderr
    assert [path.name for path in folder.iterdir()] == ["table.csv"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        (b"kidney,week\n1,2\n1,2,3\n", "Expected 2 fields"),
        (b"a\n\xff\n", "UTF-8"),
        (b"kidney,Kidney ,kidney\n1,2,3\n", "2 columns"),
    ],
)
def test_unreadable_tables(content, message, folder):
    (folder / "table.csv").write_bytes(content)
    assert message in run(FIT, succeeds=False).stderr


@pytest.mark.filterwarnings("default::nested_q.FitWarning")
def test_warnings_are_plain_lines():
    result = run(FIT + " --max-iter 2")
    assert result.stderr.startswith("Warning: The joint fit has not converged")
    assert "NOT converged" in result.stdout


def test_help_loads_no_heavy_library():
    program = "import sys, nested_q.cli; assert not {'torch', 'numpy', 'joblib'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_demo():
    lines = [line.split() for line in run("demo --out demo.png").stdout.splitlines() if "ground " in line][1:]
    assert len(lines) == 8
    assert all(float(line[-4]) < (0.5 if "background" in line else 2) for line in lines)
    assert matplotlib.image.imread("demo.png").std() > 0


@pytest.mark.parametrize("approximator", ["linear", "neural", "gp", "forest"])
def test_the_opioid_trial(opioid_csv, approximator):
    frame = pd.read_csv(opioid_csv)
    frame[frame["patient"] < 500].to_csv("table.csv", index=False)
    run(
        "fit table.csv --episode patient --time week --state age,male,dose_mg,days_dosed,urine "
        "--action dose_change --reward clean_next_week --group medication --background buprenorphine "
        "--terminal left_care --gamma 0.9 "
        f"--approximator {approximator} --draws 32 --out model.nq"
    )
    run(PREDICT)
    values = pd.read_csv("q.csv").groupby("row")["mean"].max()
    by_screen = values.groupby(pd.read_csv("table.csv")["urine"]).mean()
    assert 10 > by_screen["negative"] > by_screen["positive"] + 0.3 > 0


EVALUATE = (
    "evaluate model.nq new.csv --episode patient --time week --action dose --reward outcome --terminal left "
    "--approximator linear --estimators pdis,dr --out values.csv"
)


@pytest.mark.filterwarnings("always::nested_q.EvaluationWarning")
def test_evaluate_matches_the_library(folder):
    run(FIT)
    frame = trial_table(120, seed=1).assign(chance=1 / 3)
    frame.to_csv("new.csv", index=False)
    result = run(
        f"{EVALUATE} --propensity chance --epsilon 0.2 --horizon 3 --extrapolate --estimators dr --plot p.png"
    )
    assert "horizon of 3 steps, gamma 0.5" in result.stdout
    assert matplotlib.image.imread("p.png").size
    policy, options = nq.ope.Policy(nq.load("model.nq"), epsilon=0.2), {"horizon": 3, "extrapolate": True}
    expected = nq.ope.evaluate(
        trial(frame), policy, frame["chance"], estimators="dr", approximator=HierarchicalLinear(), **options
    )
    pd.testing.assert_frame_equal(pd.read_csv("values.csv"), expected, check_dtype=False, atol=1e-4)


@pytest.mark.filterwarnings("always::nested_q.EvaluationWarning", "always::nested_q.FitWarning")
def test_evaluate_on_the_fitted_table_warns_or_holds_some_out():
    run(FIT)
    command = EVALUATE.replace("new.csv", "table.csv")
    assert "was fitted on" in run(command).stderr
    result = run(f"{command} --held-out 0.5")
    assert "was fitted on" not in result.stderr
    assert "Propensities: estimated" in result.stdout
    assert pd.read_csv("values.csv")["episodes"].tolist() == [15, 15, 5, 5]
    assert "no column 'p'" in run(f"{command} --propensity p", succeeds=False).stderr


def test_a_verdict_from_the_fitted_table_matches_the_library():
    run(FIT)
    trial_table(200, seed=1).to_csv("new.csv", index=False)
    command = EVALUATE.replace("--approximator linear --estimators pdis,dr ", "")
    expected = nq.ope.assess(trial(trial_table(200, seed=1)), nq.NFQI(HierarchicalLinear(), gamma=0.5))
    report = run(f"{command} --folds 3").stdout
    assert str(expected) in report
    assert "Markov check: no history" in report
    pd.testing.assert_frame_equal(pd.read_csv("values.csv"), expected.verdict, check_dtype=False, atol=1e-4)
    assert "against the other policy" in run(f"{command} --against model.nq").stdout
    assert (pd.read_csv("values.csv")["gain"] == 0).all()
    assert "--plot does not go with" in run(f"{command} --verdict --plot p.png", succeeds=False).stderr


def test_reproduce_ope_writes_errors_against_the_truth(folder, monkeypatch):
    from nested_q._studies import ope

    monkeypatch.setattr(ope, "TASKS", {name: ope.TASKS[name] for name in ("sparse gridworld", "glioma")})
    run("reproduce ope --quick --seeds 1 --jobs 1 --out results")
    assert {path.stem for path in folder.glob("results/*.png")} == {"by-episodes", "by-sparsity"}
    lines, errors = (pd.read_csv(f"results/{name}.csv") for name in ("estimates", "errors"))
    assert errors["estimator"].nunique() == 12
    assert_allclose(errors["mse"][:12], (lines["value"][:12] - 0.219714188) ** 2, atol=1e-8)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "pip install 'nested-q[dask]'" in run(f"{COMPARE} --scheduler 127.0.0.1:1", succeeds=False).stderr


def test_a_fit_loads_only_the_libraries_that_it_uses():
    program = (
        "import sys, nested_q.cli; nested_q.cli.main(sys.argv[1:], standalone_mode=False); "
        "assert not {'pyro', 'gpytorch', 'arviz', 'matplotlib', 'duckdb'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, *FIT.replace("linear", "forest").split(), "--draws", "4"]
    assert subprocess.run(command, check=False).returncode == 0


def test_the_automatic_choice_matches_the_library_and_predict_marks_the_support():
    trial_table(200).to_csv("table.csv", index=False)
    choice = nq.choose_model(trial(trial_table(200)), gamma=0.5)
    assert str(choice) in run(FIT.replace("linear", "auto")).stdout
    run(PREDICT)
    lines, marks = (
        pd.read_csv("q.csv").query("recommended"),
        choice.model.predict(trial_table(200), marks=True),
    )
    pd.testing.assert_frame_equal(lines[marks.columns].reset_index(drop=True), marks, atol=1e-5)


@pytest.mark.parametrize(("typed", "setting"), [("", True), ("off", False), ("0.2", 0.2)])
def test_support_is_typed_with_or_without_a_value(typed, setting):
    run(f"{FIT.replace('linear', 'factored')} --support {typed}")
    assert nq.load("model.nq").support == setting
