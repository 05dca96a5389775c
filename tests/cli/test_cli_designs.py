"""The command line gives a designed study the fit that the library does."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import nested_q as nq
from benchmarks.trials import COLUMNS, Stages
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def test_fit_predict_and_evaluate_take_every_option_of_a_design(tmp_path):
    log, rng = Stages(((-0.2, 0.8), (0.2, -0.8))).log(300, 0), np.random.default_rng(0)
    log = log.assign(day=log["episode"] + log["stage"] * (3 + log["episode"] % 5), w=0.5 + log["episode"] % 2)
    log = log.assign(
        u=log["u"].where(log.index % 7 > 0), on=np.where(rng.random(600) < 0.9, "0|1", log["action"])
    )
    log.to_csv(table := tmp_path / "trial.csv", index=False)
    columns = [part for role, name in (COLUMNS | {"time": "day"}).items() for part in (f"--{role}", name)]
    design = "--state x,u --impute carry --lags action=1 --lags reward=mean --time-unit 7 --weight survey=w"
    design += (
        " --minimize --actions 0 --actions 1 --available on --horizon 2 --share-stages --approximator linear"
    )
    assert "a gain is a fall in reward" in run(
        "fit", table, *columns, *design.split(), "--out", tmp_path / "model.nq"
    )

    options = {"impute": "carry", "lags": {"action": 1, "reward": "mean"}, "time_unit": 7, "weight": "w"}
    options |= {"minimize": True, "available": "on", "time": "day", "state": ["x", "u"]}
    data = nq.Transitions.from_frame(log, **(COLUMNS | options))
    model = nq.NFQI(HierarchicalLinear(), horizon=2, share_stages=True).fit(data)
    run("predict", tmp_path / "model.nq", table, "--out", tmp_path / "q.csv")
    predicted, q = pd.read_csv(tmp_path / "q.csv"), model.posterior(log)
    assert predicted["mean"].to_numpy() == pytest.approx(q.mean.ravel(), abs=1e-4)
    assert np.array_equal(predicted["allowed"], q.allowed.ravel())

    run(
        "evaluate",
        tmp_path / "model.nq",
        table,
        *columns,
        "--weight",
        "w",
        "--folds",
        2,
        "--out",
        tmp_path / "v.csv",
    )
    expected = nq.ope.assess(
        data, nq.NFQI(HierarchicalLinear(), horizon=2, share_stages=True), folds=2
    ).verdict
    assert pd.read_csv(tmp_path / "v.csv")["gain"].item() == pytest.approx(expected["gain"].item(), abs=1e-3)


def test_a_study_that_ends_is_not_discounted_and_predict_reads_the_visit(tmp_path, monkeypatch):
    # The outcome, 4 on average, comes at the last of three visits, and each earlier one earns 1.
    monkeypatch.chdir(tmp_path)
    rng, visit = np.random.default_rng(0), np.tile([1, 2, 3], 60)
    log = pd.DataFrame({"id": np.arange(180) // 3, "week": 4 * visit, "x": rng.normal(size=180)})
    log = log.assign(a=rng.integers(2, size=180), y=1 + 3 * (visit == 3) + rng.normal(0, 0.01, 180))
    log.assign(end=visit == 3).to_csv("log.csv", index=False)
    roles = "--episode id --time week --state x --action a --reward y --terminal end --approximator linear"
    assert "gamma 1" in run(*f"fit log.csv {roles} --draws 16 --out m.nq".split())
    pd.DataFrame({"x": 0, "Week": [12, 4, 8]}).to_csv("new.csv", index=False)
    for stage, expected in (([], [4, 6, 5]), (["--stage", 2], [5, 5, 5])):
        assert "gamma 1" in run("predict", "m.nq", "new.csv", "--out", "q.csv", *stage)
        assert pd.read_csv("q.csv")["mean"].to_numpy() == pytest.approx(np.repeat(expected, 2), abs=0.05)
