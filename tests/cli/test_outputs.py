"""Paths are checked before the work, and nothing that fails after it loses a result."""

import errno
import io
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from support import trial_table

import nested_q as nq
from nested_q._utils.files import replacing
from nested_q.cli import main

TABLE = "table.csv --episode patient --time week --state level --action dose --reward outcome --terminal left"
FIT = f"fit {TABLE} --approximator linear --gamma 0.5 --draws 8 --out model.nq"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial_table().replace({"high": "≥ 高"}).to_csv("table.csv", index=False)
    return tmp_path


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "command",
    [
        *(f"analyze {TABLE} {flag}" for flag in ("--out", "--rule-out", "--report")),
        f"fit {TABLE} --out",
        f"{FIT} --coefficients",
        *(f"compare {TABLE} {flag}" for flag in ("--out", "--report")),
        f"different-rules {TABLE} --out",
        *(f"evaluate table.csv {TABLE} {flag}" for flag in ("--out", "--plot")),
        "predict table.csv table.csv --out",
        "wide-to-long table.csv --action dose --reward outcome --out",
        *(f"demo {flag}" for flag in ("--out", "--report")),
    ],
)
def test_every_output_is_checked_before_the_table_is_read(command, folder):
    (folder / "table.csv").write_bytes(b"\xff")
    (folder / "folder").mkdir()
    (folder / "link").symlink_to("gone/file")
    problems = {"nowhere/file": "no folder", "link": "no folder", "folder": "is a folder", "x.pdf": "End its"}
    if "--plot" in command or command == "demo --out":
        problems["x.csv"] = problems.pop("x.pdf")
    if "demo" not in command:
        (folder / "twin").hardlink_to("table.csv")
        problems["twin"] = "also an input"
    for path, problem in problems.items():
        assert problem in CliRunner().invoke(main, f"{command} {path}").stderr


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (f"{FIT} --checkpoint ./Model.nq", "the same file"),
        (f"{FIT} --checkpoint {os.devnull}", "must be a file"),
        ("reproduce ope --out table.csv", "it is a file"),
        ("mimic . --out x.json", "is not written"),
    ],
)
def test_other_paths_that_cannot_work(command, problem):
    assert problem in CliRunner().invoke(main, command).stderr


def test_a_failed_output_keeps_the_others_and_the_checkpoint(folder, monkeypatch):
    command = f"{FIT} --coefficients c.csv --checkpoint work"
    with monkeypatch.context() as patch:
        patch.setattr(nq.NFQI, "save", disk_full)
        failed = CliRunner().invoke(main, command)
    assert (failed.exit_code, "Converged" in failed.stdout) == (1, True)
    assert "Cannot write model.nq" in failed.stderr
    assert "--checkpoint work" in failed.stderr
    assert {path.name for path in folder.iterdir()} == {"table.csv", "c.csv", "work"}
    first = pd.read_csv("c.csv")
    assert CliRunner().invoke(main, command).exit_code == 0
    assert {path.name for path in folder.iterdir()} == {"table.csv", "c.csv", "model.nq"}
    pd.testing.assert_frame_equal(pd.read_csv("c.csv"), first)


@pytest.mark.filterwarnings("default::nested_q.FitWarning")
def test_a_checkpoint_that_cannot_be_written_does_not_stop_the_fit(folder, monkeypatch):
    (folder / "scratch").mkdir()
    begin = nq.model._estimator.begin
    monkeypatch.setattr(nq.model._estimator, "begin", lambda *a: shutil.rmtree("scratch") or begin(*a))
    assert "could not be written" in CliRunner().invoke(main, f"{FIT} --checkpoint scratch/work").stderr
    assert nq.load("model.nq").converged_


def test_output_that_windows_redirects_keeps_every_character(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    main(FIT.split(), standalone_mode=False)
    assert "≥ 高" in stream.buffer.getvalue().decode()


@pytest.mark.filterwarnings("default::nested_q.FitWarning")
def test_closed_pipes_lose_nothing(monkeypatch):
    for name in ("stdout", "stderr"):
        reader, writer = os.pipe()
        os.close(reader)
        monkeypatch.setattr(sys, name, os.fdopen(writer, "w"))
    main(f"{FIT} --max-iter 2 --coefficients c.csv".split(), standalone_mode=False)
    sys.stdout.close(), sys.stderr.close()
    assert len(nq.load("model.nq").history_) == 2
    assert "≥ 高" in pd.read_csv("c.csv")["action"].tolist()


def test_a_file_that_another_program_holds_is_written_beside_it(folder, monkeypatch):
    def locked(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", locked)
    old = (folder / "table.csv").read_bytes()
    with pytest.raises(PermissionError, match="The new file is"), replacing("table.csv") as stream:
        stream.write(b"new")
    assert sorted(path.read_bytes() for path in folder.iterdir()) == sorted([old, b"new"])
