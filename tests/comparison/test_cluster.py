"""On a real Dask cluster on loopback."""

import os
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import LocalCluster
from support import ROOT, trial, trial_table

import nested_q as nq
from nested_q._studies.resumable import run
from nested_q._utils.parallel import on_cluster
from nested_q.approximators import HierarchicalLinear
from nested_q.cli import main


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests")
        with LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster:
            yield cluster.scheduler_address


class KillsItsWorkerOnce(HierarchicalLinear):
    def __init__(self, marker=None):
        super().__init__()
        self.marker = marker

    def prepare(self, design, rng):
        if not Path(self.marker).exists():
            Path(self.marker).touch()
            os._exit(1)
        super().prepare(design, rng)


def test_compare_gives_the_serial_result_when_a_worker_is_killed(address, tmp_path):
    def table(approximator, n_jobs):
        models = {"linear": nq.NFQI(approximator, gamma=0.5, draws=16)}
        found = nq.compare(models, trial(trial_table(160)), folds=3, policy_value=False, n_jobs=n_jobs)
        return found.table.drop(columns="seconds")

    with on_cluster(address):
        found = table(KillsItsWorkerOnce(str(tmp_path / "killed")), -1)
    assert (tmp_path / "killed").exists()
    pd.testing.assert_frame_equal(found, table(HierarchicalLinear(), 1), rtol=1e-6)


def test_the_calibration_study_gives_the_serial_result(address, tmp_path):
    from benchmarks.calibration.measure import as_table, trial

    tasks = [
        {"problem": "linear Q*", "approximator": "linear", "variant": "default", "seed": n} for n in (0, 1)
    ]
    with on_cluster(address):
        found = run(trial, tasks, tmp_path / "cluster.jsonl", -1)
    tables = (
        as_table(one).drop(columns="seconds")
        for one in (found, run(trial, tasks, tmp_path / "serial.jsonl", 1))
    )
    pd.testing.assert_frame_equal(*tables, rtol=1e-6)


def test_the_command_line_sends_its_fits_to_the_scheduler(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial_table(80).to_csv("table.csv")
    command = (
        "compare table.csv --episode patient --time week --state level --action dose --reward outcome "
        "--approximator linear --gamma 0.5 --draws 8 --folds 2 --no-policy-value"
    )
    CliRunner().invoke(main, f"{command} --jobs 1 --out serial.csv", catch_exceptions=False)
    monkeypatch.setattr(HierarchicalLinear, "prepare", None)  # So that no fit can succeed in this process.
    CliRunner().invoke(
        main, f"{command} --jobs 1 --scheduler {address} --out cluster.csv", catch_exceptions=False
    )
    pd.testing.assert_frame_equal(
        *(pd.read_csv(f"{n}.csv").drop(columns="seconds") for n in ("serial", "cluster"))
    )


@pytest.mark.filterwarnings("ignore::nested_q.FitWarning")
def test_an_analysis_on_the_cluster_gives_the_serial_verdict(address, monkeypatch):
    data = trial(trial_table(120))
    settings = {"gamma": 0.5, "candidates": {"linear": HierarchicalLinear()}, "draws": 8, "folds": 2}
    serial = nq.analyze(data, **settings)
    monkeypatch.setattr(HierarchicalLinear, "prepare", None)
    with on_cluster(address):
        found = nq.analyze(data, n_jobs=-1, **settings)
    pd.testing.assert_frame_equal(found.verdict, serial.verdict, rtol=1e-6)
    assert str(found.rule) == str(serial.rule)
